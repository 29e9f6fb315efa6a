"""Attention by AMD's libraries."""

from .call import Call, Operands


def accept(library: str, x: Operands, call: Call) -> str:
    return "it has no JAX adapter"
