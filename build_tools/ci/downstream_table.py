"""The projects that downstream.py tests with, and how.

Commands run in bash, in a copy of the checkout with a .venv of its own. PIN is such as "==1.2", or
empty for the latest release. VERSION is "1.2" or "latest". SOURCE is where a branch is cloned.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..tables import PINS

PIP = "python -m pip install --quiet --upgrade"
PYTEST = "python -m pytest --quiet"
SELFTEST = "python -m transformer_engine selftest"


@dataclass(frozen=True)
class Project:
    repository: str
    release: str  # installs a release; empty if releases are only tags
    branch: str  # installs from SOURCE
    version: str  # prints what was installed, and fails if a test would only skip it
    test: str  # empty if nothing can be tested without a GPU
    gpu_test: str = ""
    default: str = "==latest"
    tag: str = ""  # of a release, with {} for its version


def imported(module: str) -> str:
    return f"python -c 'import {module} as module; print(module.__version__)'"


def client(repository: str, package: str, module: str, options: str = "") -> Project:
    return Project(
        f"https://github.com/{repository}",
        f'{PIP} {options} "{package}$PIN"',
        f'{PIP} {options} "$SOURCE"',
        imported(module),
        f"{PYTEST} tests/test_clients.py -k {module}",
    )


def attention_library(repository: str, release: str, branch: str, **more: str) -> Project:
    """The commands leave an AITER in ../aiter. The copy's pin is moved, so that it is tried."""
    path = "export NVTE_AITER_PATH=$PWD/../aiter"
    return Project(
        f"https://github.com/{repository}",
        release,
        branch,
        f"{path}; python -m build_tools.aiter.repin",
        f"{path}; build_tools/with-rocm.sh {PYTEST} tests/test_build_aiter.py; "
        "make doubles ARGS='-q -k attention'; make hip NVTE_ROCM_ARCH=gfx942",
        f"{path}; make build; {SELFTEST} --only attention/aiter --only attention/ck",
        **more,
    )


_UNPACK = f"{PIP} --no-deps --no-compile --only-binary=:all: --target ../aiter"
_CK = "../aiter/aiter_meta/3rdparty/composable_kernel"
_FLASH = f"FLASH_ATTENTION_FORCE_BUILD=TRUE {PIP} --no-build-isolation"
_TORCH_TESTS = "modules,scaling,transformer,attention,checkpoints,compile,ops,optimizers"

PROJECTS = {
    # It asks for Python 3.12. On older ones only the tests can import it, so pip gives its version.
    "megatron": replace(
        client(
            "NVIDIA/Megatron-LM", "megatron-core", "megatron", "--no-deps --ignore-requires-python"
        ),
        version="python -m pip show megatron-core | sed -n 's/^Version: //p'",
    ),
    "accelerate": client("huggingface/accelerate", "accelerate", "accelerate"),
    "lightning": client("Lightning-AI/pytorch-lightning", "lightning", "lightning"),
    "peft": client("huggingface/peft", "peft", "peft"),
    "transformers": replace(
        client("huggingface/transformers", "transformers", "transformers"),
        test=f"{PYTEST} tests/test_convert_hf.py",
    ),
    "flash-attention": Project(
        "https://github.com/Dao-AILab/flash-attention",
        f'{_FLASH} "flash-attn$PIN"',
        f'{_FLASH} "$SOURCE"',
        imported("flash_attn"),
        test="",
        gpu_test=f"{SELFTEST} --only attention/flash-attn",
    ),
    "aiter": attention_library(
        "ROCm/aiter", f'{_UNPACK} --pre "amd-aiter$PIN"', 'mv "$SOURCE" ../aiter'
    ),
    "ck": attention_library(
        "ROCm/composable_kernel",
        "",
        f'{_UNPACK} {PINS["aiter"]["requirement"]}; rm -r {_CK}; mv "$SOURCE" {_CK}',
        default="@develop",
        tag="rocm-{}",
    ),
    # The core is the checkout's, and is not built again.
    "pytorch": Project(
        "https://github.com/pytorch/pytorch",
        'python -m build_tools.environment "$VERSION"',
        'if [ -e /dev/kfd ]; then (cd "$SOURCE" && python tools/amd_build/build_amd.py); fi; '
        f'{PIP} "$SOURCE"',
        imported("torch"),
        f"{PYTEST} tests/test_{{{_TORCH_TESTS}}}.py",
        SELFTEST,
    ),
}
