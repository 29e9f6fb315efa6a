#!/usr/bin/env bash
# Lint the shell scripts, the workflows and the Dockerfile. A linter that is not on PATH is taken
# from conda-forge. Not every mirror has hadolint, so its absence fails only with LINT_STRICT=1.
set -euo pipefail
cd "$(dirname "$0")/.."
linters=$PWD/.toolchain/linters
PATH=$PATH:$linters/shellcheck/bin:$linters/actionlint/bin:$linters/hadolint/bin

provide() {
  command -v "$1" >/dev/null && return
  local why="micromamba, which would fetch it, is not installed either"
  if command -v micromamba >/dev/null; then
    micromamba create -qy -p "$linters/$1" --override-channels -c conda-forge "$1" >&2 && return
    why="micromamba could not get it"
  fi
  echo "NOT CHECKED by $1. Put it on PATH: it is not installed, and $why" >&2
  return 1
}

shopt -s nullglob
status=0
provide shellcheck && shellcheck .ci/run {.github/scripts,build_tools,tests/*}/*.sh || status=1
provide actionlint && actionlint -config-file .github/actionlint.yaml .github/workflows/*.yml ||
  status=1
if provide hadolint; then
  hadolint .github/scripts/Dockerfile.ci.deps || status=1
elif [ "${LINT_STRICT:-}" = 1 ]; then
  status=1
fi
exit $status
