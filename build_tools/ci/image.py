"""Build and push the image of the GPU workflows, unless the registry has it.

Usage: python -m build_tools.ci.image REPOSITORY [ARGUMENT=VALUE ...]. It prints the image's name.
"""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Sequence

from ..cache import digest
from ..tables import ROOT

CONTEXT = ROOT / ".github/scripts"
DOCKERFILE = CONTEXT / "Dockerfile.ci.deps"
ABSENT = re.compile(r"manifest unknown|no such manifest|name unknown", re.IGNORECASE)


def defaults() -> dict[str, str]:
    return dict(re.findall(r'^ARG (\w+)="?(.*?)"?$', DOCKERFILE.read_text(), re.MULTILINE))


def changed_arguments(given: Sequence[str]) -> dict[str, str]:
    """Docker would only warn of a misspelt name, and build the default image under another tag."""
    known, changed = defaults(), {}
    for argument in given:
        name, equals, value = argument.partition("=")
        if not equals or name not in known:
            sys.exit(f"The argument is {argument!r}, expected NAME=VALUE with one of {[*known]}.")
        changed[name] = value
    return {name: value for name, value in sorted(changed.items()) if value != known[name]}


def tag(changed: dict[str, str]) -> str:
    """It changes with any argument, and with any file that the build can read."""
    files = (file.read_bytes() for file in sorted(CONTEXT.iterdir()))
    rocm = (defaults() | changed)["ROCM_VERSION"]
    return f"rocm{rocm}-{digest(repr(changed), *files)[:12]}"


def exists(image: str) -> bool:
    """A registry that does not answer is an error: the build takes hours, and could not push."""
    asked = subprocess.run(["docker", "manifest", "inspect", image], capture_output=True, text=True)
    if asked.returncode and not ABSENT.search(asked.stderr):
        sys.exit(f"The registry did not say whether it has {image}: {asked.stderr.strip()}")
    return asked.returncode == 0


def ensure(repository: str, given: Sequence[str]) -> str:
    changed = changed_arguments(given)
    image = f"{repository.lower()}:{tag(changed)}"
    if not exists(image):
        options = [f"--build-arg={name}={value}" for name, value in changed.items()]
        build = ["build", f"--file={DOCKERFILE}", f"--tag={image}", *options, str(CONTEXT)]
        for command in (build, ["push", image]):
            if subprocess.run(["docker", *command], stdout=sys.stderr).returncode:
                sys.exit(f"`docker {command[0]}` failed for {image}.")
    return image


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    print(ensure(sys.argv[1], sys.argv[2:]))
