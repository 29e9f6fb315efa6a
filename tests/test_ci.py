"""The scripts of the workflows, with stand-ins for docker, pip and the cards."""

import os
import re
import subprocess
import sys

import pytest

from build_tools import environment, machine
from build_tools.ci import gpu, image
from build_tools.tables import ROOT


@pytest.fixture
def program(tmp_path, monkeypatch):
    """`calls = program(name, script)` puts one on PATH, which records its arguments."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)

    def make(name, script=""):
        log = tmp_path / f"{name}.log"
        log.touch()
        (tmp_path / name).write_text(f'#!/bin/sh\necho "$*" >>{log}\n{script}\n')
        (tmp_path / name).chmod(0o755)
        return lambda: log.read_text().splitlines()

    return make


def docker_build(folder, **given):
    """Follow the Dockerfile's ARG, FROM, COPY and RUN lines in a folder. Return the base image."""
    path = {"PATH": f"{folder}:{os.environ['PATH']}"}
    outer, arguments, base = {}, {}, None

    def bash(command):
        options = {"cwd": folder, "env": path | arguments, "capture_output": True, "text": True}
        return subprocess.run(["bash", "-uc", command], check=True, **options).stdout.strip()

    text = image.DOCKERFILE.read_text().replace("\\\n", "")
    for word, rest in re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE):
        if word == "ARG":
            name, equals, default = rest.partition("=")
            arguments[name] = given.get(name) or (
                bash(f"echo {default}") if equals else outer[name]
            )
        elif word == "FROM":
            base, outer, arguments = bash(f"echo {rest}"), arguments, {}
        elif word == "COPY":
            (folder / rest.split()[0]).symlink_to(image.CONTEXT / rest.split()[0])
        elif word == "RUN":
            bash(rest)
    return base


AMD = "https://repo.radeon.com/rocm/manylinux"
LINUX = "manylinux_2_28_x86_64.whl"


# AMD's names have changed between releases.
@pytest.mark.parametrize(
    ("given", "base", "folder", "version", "abi"),
    [
        ("", "7.2_ubuntu24.04_py3.12_pytorch_release_2.10.0", "7.2", "0.8.0%2Brocm7.2.0", "cp312"),
        (
            "ROCM_VERSION=7.2.1 JAX_VERSION=0.8.2 TORCH_VERSION=2.9.1",
            "7.2.1_ubuntu24.04_py3.12_pytorch_release_2.9.1",
            *("7.2.1", "0.8.2%2Brocm7.2.1", "cp312"),
        ),
        (
            "ROCM_VERSION=7.1.1 JAX_VERSION=0.7.1 PYTHON_VERSION=3.11 BASE_IMAGE=own",
            *("own", "7.1.1", "0.7.1", "cp311"),
        ),
    ],
)
def test_wheel_names_follow_the_arguments(given, base, folder, version, abi, program, tmp_path):
    program("python3")
    arguments = dict(argument.split("=") for argument in given.split())
    assert docker_build(tmp_path, **arguments).removeprefix("rocm/pytorch:rocm") == base
    assert (tmp_path / "jax-requirements.txt").read_text().split() == [
        f"{AMD}/rocm-rel-{folder}/jax_rocm7_pjrt-{version}-py3-none-{LINUX}",
        f"{AMD}/rocm-rel-{folder}/jax_rocm7_plugin-{version}-{abi}-{abi}-{LINUX}",
        f"jax=={version[:5]}",
        f"jaxlib=={version[:5]}",
        "flax>=0.12",
    ]


@pytest.mark.parametrize(
    ("wheels", "first"),
    [
        ("/mirror/", f"/mirror/jax_rocm7_pjrt-0.8.0%2Brocm7.2.0-py3-none-{LINUX}"),
        ("jax-rocm7-pjrt==0.9.1 jax-rocm7-plugin==0.9.1", "jax-rocm7-pjrt==0.9.1"),
    ],
)
def test_other_wheels_and_flash_attention(wheels, first, program, tmp_path):
    calls = program("python3", f'echo "${{GPU_ARCHS:-}}" >>{tmp_path}/archs')
    docker_build(tmp_path, JAX_WHEELS=wheels, FLASH_ATTN_VERSION="main", GPU_ARCHS="gfx942,gfx950")
    assert (tmp_path / "jax-requirements.txt").read_text().splitlines()[0] == first
    assert calls()[1].endswith("/flash-attention@main") and "-r jax-requirements.txt" in calls()[2]
    assert (tmp_path / "archs").read_text().splitlines()[1] == "gfx942;gfx950"


@pytest.mark.parametrize("name", ["ROCM_VERSION", "PYTHON_VERSION", "JAX_VERSION"])
def test_a_bad_version_stops_the_build(name, program, tmp_path):
    program("python3")
    with pytest.raises(subprocess.CalledProcessError) as stopped:
        docker_build(tmp_path, **{name: "312"})
    assert f"{name} is '312', expected" in stopped.value.stderr


def registry(answer):
    return f'if [ "$1" = manifest ]; then echo "{answer}" >&2; exit 1; fi'


def test_an_image_that_exists_is_not_built(program):
    calls = program("docker")
    name = image.ensure("host/Owner/ci", [])
    assert re.fullmatch(r"host/owner/ci:rocm7\.2-\w{12}", name)
    assert calls() == [f"manifest inspect {name}"]


def test_a_missing_image_is_built_and_pushed(program):
    calls = program("docker", registry("manifest unknown"))
    name = image.ensure("ci", ["JAX_VERSION=0.8.2"])
    _, build, push = calls()
    assert f"--tag={name} --build-arg=JAX_VERSION=0.8.2 " in build and push == f"push {name}"


@pytest.mark.parametrize(
    ("script", "given", "said", "called"),
    [
        (registry("i/o timeout"), [], "did not say .* i/o timeout", 1),
        (registry("no such manifest") + "; exit 1", [], "`docker build` failed", 2),
        ("", ["ROCM=7.1"], "'ROCM=7.1', expected NAME=VALUE", 0),
    ],
)
def test_nothing_is_pushed_after_a_fault(script, given, said, called, program):
    calls = program("docker", script)
    with pytest.raises(SystemExit, match=said):
        image.ensure("ci", given)
    assert len(calls()) == called


def test_the_tag_follows_the_arguments_and_the_files(tmp_path, monkeypatch):
    def tag(*given):
        return image.tag(image.changed_arguments(given))

    default = tag()
    assert tag("ROCM_VERSION=7.2", "GPU_ARCHS=gfx90a;gfx942;gfx950") == default
    assert len({default, *(tag(f"{name}=1") for name in image.defaults())}) == 10
    monkeypatch.setattr(image, "CONTEXT", tmp_path)
    (tmp_path / image.DOCKERFILE.name).write_text(image.DOCKERFILE.read_text())
    assert tag() != default


CARDS = {
    "torch": """
from types import SimpleNamespace as Stub
cards = [Stub(gcnArchName=f"{{arch}}:sramecc+:xnack-") for arch in {archs}]
cuda = Stub(device_count=cards.__len__, get_device_properties=cards.__getitem__)
version, ones = Stub(hip="7.2"), lambda *_, device: Stub(item=int)
""",
    "jax": """
from types import SimpleNamespace as Stub
cards = [Stub(platform="gpu", compute_capability=arch) for arch in {archs}]
devices = lambda: cards or [Stub(platform="cpu")]
device_put = lambda *_: Stub(block_until_ready=int)
""",
}


@pytest.fixture
def leg(tmp_path, monkeypatch, program):
    """Runs a leg of two gfx942 with the cards given. Returns its status and its make commands."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", "gfx908")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "build_tools").mkdir()
    (tmp_path / "transformer_engine.py").write_text("import sys; print('ran', *sys.argv[1:])")

    def run(make="", **seen):
        for name, source in CARDS.items():
            (tmp_path / f"{name}.py").write_text(source.format(archs=seen.get(name, TWO)))
        calls = program("with-rocm.sh", f'[ -z "$PYTORCH_ROCM_ARCH" ] || exit 9\n{make}')
        (tmp_path / "with-rocm.sh").rename(tmp_path / "build_tools/with-rocm.sh")
        return gpu.main(["gfx942", "2", "3"]), calls()

    return run


TWO = ["gfx942"] * 2


def test_a_leg_runs_its_level(leg):
    assert leg() == (0, ["make test LEVEL=3 ARGS="])


def test_a_leg_runs_the_selftest_after_failed_tests(leg, capfd):
    assert leg(make="exit 2")[0] == 1
    said = capfd.readouterr().out
    assert "ran selftest --device=cuda:1" in said and "| selftest | passed |" in said


@pytest.mark.parametrize(("module", "framework"), [("torch", "PyTorch"), ("jax", "JAX")])
@pytest.mark.parametrize(
    ("cards", "said"),
    [
        ([], "sees no GPU"),
        (["gfx942"], "sees gfx942"),
        (["gfx942", "gfx90a"], "sees gfx942"),
        ("1 / 0", "cannot use the cards: ZeroDivisionError"),
    ],
)
def test_a_leg_without_its_cards_fails(module, framework, cards, said, leg, capfd):
    assert leg(**{module: cards}) == (1, [])
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith(f"{framework} {said}")


@pytest.mark.parametrize(
    ("version", "flavour", "arguments"),
    [
        ("2.9.1", "rocm7.2", f"torch==2.9.1 --index-url {environment.TORCH_INDEX}/rocm7.2"),
        ("nightly", "cpu", f"-U --pre torch --index-url {environment.TORCH_INDEX}/nightly/cpu"),
        ("latest", "cuda", "--upgrade torch"),
    ],
)
def test_pytorch_comes_from_the_index_for_the_machine(version, flavour, arguments, monkeypatch):
    monkeypatch.delenv("TORCH_INDEX_URL", raising=False)
    assert environment.torch_arguments(version, flavour) == arguments.split()
    monkeypatch.setenv("TORCH_INDEX_URL", "file:///mirror")
    assert environment.torch_arguments(version, flavour)[-2:] == ["--index-url", "file:///mirror"]


def test_pip_shows_its_errors_and_not_its_noise(tmp_path, program, capsys, monkeypatch):
    (tmp_path / "bin").symlink_to(tmp_path)
    program("python", f"echo 'Location {environment.NOISE}' >&2; echo 'ERROR: no' >&2; exit 1")
    monkeypatch.setattr(machine, "nvidia_cards", lambda: ["sm_90"])
    with pytest.raises(SystemExit, match=r"This failed: .* pip install torch"):
        environment.Environment(tmp_path).install_torch()
    assert capsys.readouterr().err == "ERROR: no\n"


def test_the_workflows_name_only_targets_that_exist():
    workflows = "".join(file.read_text() for file in ROOT.glob(".github/workflows/*.yml"))
    listed = ",".join(re.findall(r"target: \[(.*)\]", workflows)).split(",")
    named = {*re.findall(r"run: make ([a-z-]+)", workflows), *(each.split()[0] for each in listed)}
    targets = re.findall(r"^([a-z-]+):.*## ", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert {"lint", "test", "test-hip", "test-gpu", "downstream"} <= named <= set(targets)


def test_skipped_tests_show_their_reason(tmp_path):
    (tmp_path / "test_it.py").write_text("import pytest\ndef test(): pytest.skip('for this')")
    command = [sys.executable, "-m", "pytest", "-c", ROOT / "pyproject.toml", tmp_path]
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert "for this" in subprocess.check_output(command, env=variables, text=True)
