"""Damaged `_extra_state`s. For a longer run than the tests': `python extra_state_fuzz.py COUNT`.

With `--atheris FOLDER -runs=COUNT` instead, libFuzzer makes the inputs and keeps them there.
"""

import pickle
import pickletools
import random
import sys
import time
from pathlib import Path

import torch

from transformer_engine.pytorch._scaling import extra_state

_HERE = Path(__file__).parent
_CODES = [opcode.code.encode("latin-1") for opcode in pickletools.opcodes]
_NUMBERS = [b"\0\0\0\0", b"\xff\xff\xff\x7f", b"\xff" * 8, b"\0\0\xc0\x7f", b"\0\0\x80\xff"]
_VALUES = [
    pickle.dumps(value, 2)[2:-1]
    for value in (None, True, -1, 0, 7, 2**62, 2**900, 1e300, float("nan"), "", "fnuz", (), [], {})
]


def seeds():
    """Our states and NVIDIA's, of up to three GEMMs."""
    ours = torch.load(_HERE / "data" / "format-1.pt")["state_dict"]
    leaves = torch.utils._pytree.tree_leaves(
        [ours, torch.load(_HERE / "parity/data/checkpoints.pt")]
    )
    states = [t for t in leaves if isinstance(t, torch.Tensor) and t.dtype == torch.uint8]
    return [bytes(t.tolist()) for t in states if t.numel()]


def _pieces(raw):
    starts = [position for _, _, position in pickletools.genops(raw)]
    return [raw[a:b] for a, b in zip(starts, [*starts[1:], len(raw)])]


def mutations(count, seed, sources=None):
    """Most keep the opcodes whole, or little would get past the first check."""
    draw, corpus = random.Random(seed), [_pieces(raw) for raw in sources or seeds()]
    for _ in range(count):
        pieces = list(draw.choice(corpus))
        for _ in range(draw.choice((1, 1, 1, 2, 5))):
            i = draw.randrange(len(pieces))
            piece, at = pieces[i], draw.randrange(len(pieces[i]) or 1)
            number = draw.choice(_NUMBERS)
            pieces[i] = draw.choice(
                (
                    b"",
                    piece * draw.choice((2, 50)),
                    piece + draw.choice(_CODES),
                    draw.choice(_VALUES),
                    draw.choice(draw.choice(corpus)),
                    piece[:at] + draw.randbytes(1) + piece[at + 1 :],
                    piece[:at] + number + piece[at + len(number) :],
                )
            )
        raw = b"".join(pieces)
        yield raw[: draw.randrange(len(raw))] if draw.random() < 0.05 else raw


def as_tensor(raw):
    return torch.frombuffer(bytearray(raw), dtype=torch.uint8) if raw else extra_state.empty()


def accepts(raw):
    """It must be refused by name, or be a usable state that survives being saved again."""
    given = as_tensor(raw) if isinstance(raw, bytes) else raw
    for gemms in (1, 2, 3):
        try:
            state = extra_state.read(given, gemms, "layer._extra_state")
        except ValueError as error:
            assert str(error).startswith("layer._extra_state") and len(str(error)) < 1000
            assert not isinstance(error.__cause__, (MemoryError, RecursionError))
            if " has shape " in str(error):
                continue
            return False
        if state is not None:
            assert all(
                ((s.scale > 0) & s.scale.isfinite()).all() for s in (state.forward, state.backward)
            )
            saved = extra_state.write(state)
            assert torch.equal(extra_state.write(extra_state.read(saved, gemms, "again")), saved)
        return True
    return False


def run(count, seed):
    """How many were accepted, and the most CPU seconds that one took."""
    accepted, slowest = 0, 0.0
    for raw in mutations(count, seed):
        start = time.process_time()
        accepted += accepts(raw)
        slowest = max(slowest, time.process_time() - start)
    return accepted, slowest


def _under_atheris():
    import atheris

    from transformer_engine.pytorch._scaling import inert_pickle

    for owner in (extra_state, inert_pickle, inert_pickle.Reader):
        for function in vars(owner).values():
            if hasattr(function, "__code__"):
                atheris.instrument_func(function)
    folder = Path(sys.argv[2])
    folder.mkdir(exist_ok=True)
    for i, raw in enumerate(seeds()):
        (folder / f"seed-{i}").write_bytes(raw)
    atheris.Setup([sys.argv[0], *sys.argv[2:]], lambda raw: accepts(raw) and None)
    atheris.Fuzz()


if __name__ == "__main__":
    if sys.argv[1] == "--atheris":
        _under_atheris()
    print("accepted, and seconds of the slowest:", *run(int(sys.argv[1]), seed=1))
