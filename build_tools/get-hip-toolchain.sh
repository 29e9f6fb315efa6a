#!/usr/bin/env bash
# Set up a HIP compiler and the ROCm headers and libraries on Debian 12 (x86_64),
# with no AMD GPU and no ROCm install.
#
#   vars=$(build_tools/get-hip-toolchain.sh TARGET) && eval "$vars"
#
# Clang comes from the system's own Debian release (root is needed if it is missing).
# The ROCm packages come from Debian experimental; apt checks their signatures, and
# they are only unpacked under TARGET, never installed. Progress goes to stderr and
# the "export" lines to stdout. A second run reuses what TARGET holds.
#
# DEBIAN_MIRROR overrides the mirror, which is otherwise the one apt already uses.
# ROCM_SUITE names another suite, for the day these packages move out of experimental.
set -euo pipefail

llvm=22
rocm_series=7.2
suite=${ROCM_SUITE:-experimental}

say() { echo "get-hip-toolchain: $*" >&2; }
die() { say "$*"; exit 1; }

[[ $# = 1 && $1 != -* ]] || die "usage: $0 TARGET"
[ "$(uname -m)" = x86_64 ] || die "only x86_64 is supported"
target=$(realpath -m -- "$1")
case $target in *[!A-Za-z0-9_./+-]*) die "TARGET may hold only letters, digits and _ . / + -" ;; esac
mkdir -p "$target"/{done,bin,apt/lists/partial,apt/cache/archives/partial,apt/none}

llvm_bin=/usr/lib/llvm-$llvm/bin
rocm=$target/usr
libdir=$rocm/lib/x86_64-linux-gnu
bitcode=$rocm/lib/llvm-$llvm/lib/clang/$llvm/amdgcn/bitcode
runtime=$target/runtime/usr/lib/x86_64-linux-gnu

system_packages=({clang,lld,llvm,clang-tools}-"$llvm" "libclang-rt-$llvm-dev"
                 libdrm2 libdrm-amdgpu1 libnuma1 libelf1)
missing=()
for p in "${system_packages[@]}"; do
  [ "$(dpkg-query -W -f '${db:Status-Status}' "$p" 2>/dev/null)" = installed ] || missing+=("$p")
done
if [ ${#missing[@]} -gt 0 ]; then
  [ "$(id -u)" = 0 ] || die "install these as root first: ${missing[*]}"
  say "installing ${missing[*]}"
  apt-get -qq update >&2
  DEBIAN_FRONTEND=noninteractive apt-get -qq install -y --no-install-recommends "${missing[@]}" >&2
fi

# An apt with its own source list and state, so the system's apt never sees these suites.
private_apt() {
  apt-get -qq -o Dir::Etc::sourcelist="$target/apt/sources.list" \
    -o Dir::Etc::sourceparts="$target/apt/none" -o Dir::State::lists="$target/apt/lists" \
    -o Dir::State::status=/dev/null -o Dir::Cache="$target/apt/cache" \
    -o Acquire::Languages=none -o Acquire::Retries=3 "$@" >&2
}

system_mirror() {
  # shellcheck disable=SC2016  # apt expands it
  apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p
}

indexed=0
read_index() {
  [ $indexed = 0 ] || return 0
  local mirror=${DEBIAN_MIRROR:-$(system_mirror)} s
  if [ -z "$mirror" ] && [ "$(id -u)" = 0 ]; then
    apt-get -qq update >&2
    mirror=$(system_mirror)
  fi
  [ -n "$mirror" ] || die "no Debian mirror found: run apt-get update or set DEBIAN_MIRROR"
  for s in $(printf '%s\n' "$suite" sid | sort -u); do
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $s main"
  done >"$target/apt/sources.list"
  private_apt update --error-on=any
  indexed=1
}

# unpack PACKAGE SUITE FOLDER [TAR OPTIONS]
unpack() {
  local package=$1 from=$2 into=$3 scratch=$target/apt/download version
  shift 3
  [ ! -e "$target/done/$package" ] || return 0
  read_index
  rm -rf "$scratch"
  mkdir -p "$scratch" "$into"
  [ "$(id -u)" != 0 ] || chown _apt "$scratch"  # apt downloads as this user
  (cd "$scratch" && private_apt download "$package/$from")
  version=$(dpkg-deb -f "$scratch"/*.deb Version)
  say "$package $version"
  if [ "$into" = "$target" ] && [[ $version != "$rocm_series".* ]]; then
    say "warning: this script is tested with ROCm $rocm_series"
  fi
  dpkg-deb --fsys-tarfile "$scratch"/*.deb | tar -x --no-same-owner -C "$into" "$@"
  rm -rf "$scratch"
  echo "$version" >"$target/done/$package"
}

for p in libamdhip64-dev libamdhip64-7 rocm-device-libs-$llvm libhsa-runtime-dev \
         libhsa-runtime64-1 libamd-comgr-dev libamd-comgr3 libhipblaslt-dev \
         libhipblas-common-dev hipify-perl; do
  unpack "$p" "$suite" "$target"
done
unpack libhipblaslt1 "$suite" "$target" --wildcards '*/libhipblaslt.so*'

# These ROCm libraries need a newer C and C++ runtime than Debian 12 has. It stays in a
# folder of its own, off the link path, and only hip-run uses it.
for p in libc6 libstdc++6 libgcc-s1; do
  unpack "$p" sid "$target/runtime"
done

# Clang and CMake look for these files where AMD's own layout has them.
mkdir -p "$rocm/lib/cmake/hip-lang"
echo "include(\"$libdir/cmake/hip-lang/hip-lang-config.cmake\")" \
  >"$rocm/lib/cmake/hip-lang/hip-lang-config.cmake"
ln -sfn x86_64-linux-gnu/libamdhip64.so "$rocm/lib/libamdhip64.so"
mkdir -p "$rocm/amdgcn"
ln -sfn "$bitcode" "$rocm/amdgcn/bitcode"

# The linker flag lets a program link although Debian 12's C library lacks some symbols
# that libamdhip64 uses. Undefined symbols in the project's own objects stay errors.
cat >"$target/hip.cfg" <<CONFIG
--rocm-path=$rocm
--rocm-device-lib-path=$bitcode
-Wl,--allow-shlib-undefined
CONFIG
cat >"$target/bin/hip-clang++" <<WRAPPER
#!/bin/sh
exec $llvm_bin/clang++ --config=$target/hip.cfg "\$@"
WRAPPER

cat >"$target/bin/hip-run" <<WRAPPER
#!/bin/sh
# hip-run PROGRAM [ARGS]: start an ELF program so that it can load the ROCm libraries.
program=\$(command -v "\${1:?usage: hip-run PROGRAM [ARGS]}") || { echo "hip-run: \$1 not found" >&2; exit 127; }
shift
exec $runtime/ld-linux-x86-64.so.2 --library-path "$runtime:$libdir\${LD_LIBRARY_PATH:+:\$LD_LIBRARY_PATH}" "\$program" "\$@"
WRAPPER
chmod +x "$target/bin/hip-clang++" "$target/bin/hip-run"

cat <<VARIABLES
export ROCM_PATH=$rocm
export HIP_PATH=$rocm
export HIP_PLATFORM=amd
export HIPCXX=$target/bin/hip-clang++
export HIP_DEVICE_LIB_PATH=$bitcode
export CMAKE_PREFIX_PATH=$rocm\${CMAKE_PREFIX_PATH:+:\$CMAKE_PREFIX_PATH}
export PATH=$target/bin:$rocm/bin:$llvm_bin:\$PATH
VARIABLES
