"""Text as bytes, split for training and for held-out loss. Knows no framework."""

from __future__ import annotations

import codecs
import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.uint8]

VOCABULARY = 256
_PIECES, _HELD_OUT_EVERY = 100, 10
_MOST_HELD_OUT_TOKENS = 1 << 16
_MARKS = (  # UTF-32 first: its little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class TextError(Exception):
    """The text cannot be used, for a reason that its user can mend."""


@dataclass(frozen=True)
class Corpus:
    """A text, ready for a model that reads `sequence` bytes and predicts each next one."""

    name: str
    digest: str
    sequence: int
    train: Tokens  # [bytes]
    held_out: Tokens  # [windows, sequence + 1]

    def batch(self, size: int, seed: int, step: int) -> Tokens:
        """Return [size, sequence + 1]. The arguments decide it, so resuming needs no state."""
        last = len(self.train) - self.sequence
        starts = np.random.default_rng([seed, step]).integers(last, size=size)
        return self.train[starts[:, None] + np.arange(self.sequence + 1)]

    def prompt(self) -> bytes:
        """Return a few held-out words for the model to continue."""
        words = self.held_out[0].tobytes().split()[1:]
        return b" ".join(words)[:24] or self.held_out[0, :24].tobytes()


def load_corpus(path: Path | None, sequence: int) -> Corpus:
    """Read `path`, or else Python's own help topics, and hold out a tenth from all over it."""
    name = "Python's help topics" if path is None else str(path)
    text = read_text(path)
    least = _HELD_OUT_EVERY * (sequence + 1) + _PIECES
    if len(text) < least:
        raise TextError(f"{name} has {len(text)} bytes, but this model needs at least {least}")
    pieces = np.array_split(np.frombuffer(text, np.uint8), _PIECES)
    held = range(_HELD_OUT_EVERY // 2, _PIECES, _HELD_OUT_EVERY)
    train = np.concatenate([piece for i, piece in enumerate(pieces) if i not in held])
    held_out = _windows(np.concatenate([pieces[i] for i in held]), sequence + 1)
    return Corpus(name, hashlib.sha256(text).hexdigest()[:16], sequence, train, held_out)


def read_text(path: Path | None) -> bytes:
    """The text in `path`, or else Python's own help topics."""
    return _help_topics() if path is None else _read(path)


def printable(sample: bytes) -> str:
    """Decode what a model wrote, which may be any bytes, into text that is safe on a terminal."""
    text = sample.decode("utf-8", errors="replace")
    return "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text)


def _windows(tokens: Tokens, width: int) -> Tokens:
    windows = tokens[: len(tokens) // width * width].reshape(-1, width)
    count = min(len(windows), _MOST_HELD_OUT_TOKENS // width)
    return windows[np.linspace(0, len(windows) - 1, count).astype(int)]


def _help_topics() -> bytes:
    from pydoc_data.topics import topics

    # Topics repeat each other's paragraphs, which would put training text in the held-out set.
    paragraphs = (part for key in sorted(topics) for part in topics[key].split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs)).encode()


def _read(path: Path) -> bytes:
    """UTF-16 and UTF-32 with a byte-order mark become UTF-8. Other bytes are learnt as they are."""
    try:
        text = path.read_bytes()
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from None
    encoding = next((name for mark, name in _MARKS if text.startswith(mark)), None)
    if encoding is not None:
        try:
            text = text.decode(encoding).encode()
        except UnicodeDecodeError as error:
            raise TextError(f"{path} starts as {encoding} but is not: {error.reason}") from None
    return text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
