#!/usr/bin/env bash
# jax-requirements.sh ROCM PYTHON JAX [WHEELS]: print pip's requirements for JAX on ROCm.
# WHEELS is another folder with AMD's file names and a final /, or the requirements themselves.
set -euo pipefail

die() { echo "jax-requirements: $*" >&2; exit 2; }

[ $# -ge 3 ] || die "usage: $0 ROCM PYTHON JAX [WHEELS]"
rocm=$1 python=$2 jax=$3 wheels=${4:-}
[[ $python =~ ^3\.[0-9]+$ ]] || die "PYTHON_VERSION is '$python', expected one such as 3.12"
[[ $jax =~ ^[0-9]+\.[0-9]+\.[0-9]+$ ]] || die "JAX_VERSION is '$jax', expected one such as 0.8.0"
[[ $rocm =~ ^([0-9]+)\.([0-9]+)(\.([0-9]+))?$ ]] ||
  die "ROCM_VERSION is '$rocm', expected one such as 7.2 or 7.2.1"
major=${BASH_REMATCH[1]} minor=${BASH_REMATCH[2]} patch=${BASH_REMATCH[4]:-0}

if [[ -z $wheels || $wheels = */ ]]; then
  # A folder's name leaves out a patch level of 0, and a file's does not. Before 7.2 files had none.
  release=$major.$minor.$patch
  folder=${wheels:-https://repo.radeon.com/rocm/manylinux/rocm-rel-${release%.0}/}
  version=$jax
  ((major * 100 + minor < 702)) || version+=%2Brocm$release
  abi=cp${python/./}
  echo "${folder}jax_rocm${major}_pjrt-$version-py3-none-manylinux_2_28_x86_64.whl"
  echo "${folder}jax_rocm${major}_plugin-$version-$abi-$abi-manylinux_2_28_x86_64.whl"
else
  read -ra listed <<<"$wheels"
  printf '%s\n' "${listed[@]}"
fi
printf '%s\n' "jax==$jax" "jaxlib==$jax" "flax>=0.12"
