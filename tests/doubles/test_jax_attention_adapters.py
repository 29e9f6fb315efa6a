"""JAX's attention through the FFI handlers, the adapters and the doubles of AMD's libraries."""

import contextlib

import pytest
from jax_attention_cases import Case, compile_for_tests
from jax_fixtures import cpu_as

from transformer_engine.common._environment import environment

from .attention_machine import LIBRARIES, with_attention

BASE = Case("bfloat16", queries=40, keys=40)
CALLS = {"ck": ("mha_fwd", "mha_bwd"), "aotriton": ("attn_fwd", "attn_bwd")}


@contextlib.contextmanager
def on(card, only=None):
    with with_attention(card, only) as machine, cpu_as(card, "native"):
        yield machine


def passes(machine, library):
    return [len(machine.take(call)) for call in CALLS[library]]


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    "case",
    [
        BASE.but(mask_type="causal_bottom_right", keys=24, d=20, dv=32, softmax_type="learnable"),
        BASE.but(mask_type="no_mask", groups=4, keys=21, bias="1h1k", dv=24).dropping(0.25),
        BASE.but(sequences="ids", window=(4, 0), softmax_type="off_by_one"),
        BASE.but(dtype="float16", sequences="mask", mask_type="padding"),
    ],
)
def test_a_library_serves_both_passes(library, case):
    with on("gfx942", library) as machine:
        case.check()
        assert all(passes(machine, library))


def test_ck_takes_packed_keys_that_lie_otherwise():
    case = BASE.but(sequences="offsets", mask_type="padding_causal_bottom_right", keys=56)
    with on("gfx90a", "ck") as machine:
        case.check()
        assert passes(machine, "ck") == [1, 1]


def test_a_mask_may_be_one_key_narrower_than_the_window():
    """As MaxText's is."""
    case = BASE.but(sequences="mask", window=(4, 0))
    mask = ~case.layout()[1]
    with on("gfx942", "ck") as machine:
        case.check(lambda x, dout, _: case.train(x, dout, mask, window_size=[5, 0]))
        assert passes(machine, "ck") == [1, 1]


def test_what_spans_cannot_say_never_reaches_the_library():
    fitting, crowded = BASE.but(sequences="ids"), BASE.but(sequences="scattered")
    with on("gfx942", "ck") as machine:
        train = compile_for_tests(fitting.train, *fitting.inputs(), fitting.layout()[0])
        for case, calls in ((fitting, [1, 1]), (crowded, [0, 0])):
            case.assert_right(train(*case.inputs(), case.layout()[0]))
            assert passes(machine, "ck") == calls


@pytest.mark.parametrize(
    ("sequences", "variables", "assembly"),
    [
        ("whole", {}, [True, True]),
        ("whole", {"NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0"}, [True, False]),
        ("ids", {}, [True, False]),
        ("whole", {"NVTE_FUSED_ATTN": "0"}, []),
    ],
)
def test_the_assembly_comes_first(sequences, variables, assembly):
    case = BASE.but(batch=1, queries=144, keys=144, d=128, dv=128, scale=0.1, sequences=sequences)
    with on("gfx950") as machine, environment(**variables):
        case.check()
        calls = [entry for call in CALLS["ck"] for entry in machine.take(call)]
    assert [entry["assembly"] for entry in calls] == assembly


def test_each_step_of_a_striped_ring_goes_to_ck():
    case = BASE.but(sequences="ids", window=(9, 0)).split("ring", True)
    with on("gfx942", "ck") as machine:
        case.check(lambda *arguments: case.train_mapped(*arguments, shards=2))
        assert passes(machine, "ck") == [4, 4]
