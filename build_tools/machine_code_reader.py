"""The AMD kernels inside a library: what each one uses, and which instructions it has."""

from __future__ import annotations

import functools
import re
import struct
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from . import machine

_BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"


class ReadError(Exception):
    """The machine code cannot be read. The message is for the user."""


@dataclass(frozen=True)
class Kernel:
    target: str
    name: str  # with its template arguments, and no namespaces
    wave_size: int
    lds_bytes: int
    scratch_bytes: int
    dynamic_stack: bool
    vgprs: int
    vgpr_spills: int
    sgpr_spills: int
    instructions: Counter[str]  # by mnemonic

    def count(self, pattern: str) -> int:
        """How many instructions start with this regular expression."""
        return sum(n for mnemonic, n in self.instructions.items() if re.match(pattern, mnemonic))


@functools.cache
def _tool(name: str) -> str:
    """The compiler's own comes first: an older disassembler would not know every target."""
    compiler = machine.hip_compiler()
    own = machine.output_of(compiler, f"-print-prog-name={name}") if compiler else ""
    found = machine.first_program(own, name)
    if not found:
        raise ReadError(f"{name} was not found. Set ROCM_PATH, or use build_tools/with-rocm.sh.")
    return found


def _run(tool: str, *arguments: str) -> str:
    result = subprocess.run([_tool(tool), *arguments], capture_output=True, text=True)
    if result.returncode:
        raise ReadError(f"{_tool(tool)} failed: {result.stderr.strip()}")
    return result.stdout


def code_objects(library: bytes) -> Iterator[tuple[str, bytes]]:
    """Each target's ELF file for each source file. LLVM 19's tools cannot unpack a library."""
    for bundle in re.finditer(_BUNDLE, library):
        (entries,), at = struct.unpack_from("<Q", library, bundle.end()), bundle.end() + 8
        for _ in range(entries):
            offset, size, length = struct.unpack_from("<3Q", library, at)
            triple, start = library[at + 24 : at + 24 + length].decode(), bundle.start() + offset
            at += 24 + length
            if target := re.search(r"-amdhsa-+(gfx\w+)", triple):
                yield target[1], library[start : start + size]


def _short_names(files: list[str]) -> dict[str, str]:
    """`rope_kernel<Half, 256>` for each mangled name."""
    names = {}
    listings = (_run("llvm-objdump", "--syms", *flag, *files) for flag in ([], ["--demangle"]))
    for mangled, plain in zip(*(re.findall(r" F \.text\t\w+ (.*)", text) for text in listings)):
        bare = re.sub(r"\.(protected|hidden) |void |\(anonymous namespace\)::|\w+::", "", plain)
        bare = re.sub(r"\(\w+\)(?=\d)", "", bare)  # the value of an enum comes with a cast
        names[mangled.split()[-1]] = bare.partition("(")[0].replace("> >", ">>")
    return names


def _instructions(files: list[str]) -> dict[str, Counter[str]]:
    parts = re.split(r"^\w+ <(\S+)>:$", _run("llvm-objdump", "-d", *files), flags=re.MULTILINE)
    bodies = (Counter(re.findall(r"^\t(\w+)", body, re.MULTILINE)) for body in parts[2::2])
    return dict(zip(parts[1::2], bodies))


def _kernels_in(target: str, files: list[str]) -> Iterator[Kernel]:
    names, instructions = _short_names(files), _instructions(files)
    notes = _run("llvm-readelf", "--notes", *files)
    for entry in re.split(r"^  -(?= \.)", notes, flags=re.MULTILINE)[1:]:
        # Deeper lines describe arguments, which have a `.name` of their own.
        fields = dict(re.findall(r"^    \.(\w+): +(\S+)", "   " + entry, re.MULTILINE))
        yield Kernel(
            target,
            name=names[fields["name"]],
            wave_size=int(fields["wavefront_size"]),
            lds_bytes=int(fields["group_segment_fixed_size"]),
            scratch_bytes=int(fields["private_segment_fixed_size"]),
            dynamic_stack=fields["uses_dynamic_stack"] == "true",
            vgprs=int(fields["vgpr_count"]),
            vgpr_spills=int(fields["vgpr_spill_count"]),
            sgpr_spills=int(fields["sgpr_spill_count"]),
            instructions=instructions[fields["name"]],
        )


def read_kernels(library: Path) -> list[Kernel]:
    """Every kernel of a library or an object file, for every target."""
    files: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for number, (target, code) in enumerate(code_objects(library.read_bytes())):
            Path(folder, str(number)).write_bytes(code)
            files.setdefault(target, []).append(f"{folder}/{number}")
        return [kernel for target in files for kernel in _kernels_in(target, files[target])]
