"""A launch that goes straight to its compiled kernel is the one that Triton would have made."""

import pytest
import torch
from conftest import GPUS, cpu_as
from training import assert_same_run, under

import transformer_engine.pytorch as te
from transformer_engine.common._environment import environment
from transformer_engine.pytorch._backend import triton_replay
from transformer_engine.pytorch._backend.flash import launch as flash
from transformer_engine.pytorch._backend.triton_launch import Launch

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _afresh():
    triton_replay._known.cache_clear()


class Kernel:
    """Stands in for a kernel, and for what is compiled from it."""

    arg_names = ("x", "more", "size", "TILE")

    def __init__(self):
        self.replays = []

    def __getitem__(self, grid):
        if len(grid) == 1:
            return lambda *arguments, **constants: self
        return lambda *arguments: self.replays.append((grid, arguments))


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(triton_replay, "_is_current_gpu", lambda device: True)
    return Kernel()


def planner(kernel, use=lambda y: y.view(torch.uint8)):
    def plan(arch, x, others, gain):
        yield Launch(kernel, 0, [x], {})
        yield Launch(kernel, len(x), [x, (use(others[0]), (gain, None)), len(x)], {"TILE": 8})

    return plan


def test_the_third_call_has_only_its_addresses_filled_in(kernel):
    plan, calls = planner(kernel), [(torch.ones(4), [torch.ones(2)], 0.5) for _ in range(3)]
    for operands in calls:
        triton_replay.run(plan, operands, CPU)
    x, (y,), _ = calls[-1]
    assert kernel.replays == [((4, 1, 1), (x.data_ptr(), (y.data_ptr(), (0.5, None)), 4, None))]


@pytest.mark.parametrize(
    "other",
    [
        lambda: (torch.ones(5), [torch.ones(2)], 0.5),
        lambda: (torch.ones(4).int(), [torch.ones(2)], 0.5),
        lambda: (torch.ones(8)[::2], [torch.ones(2)], 0.5),
        lambda: (torch.ones(4), [torch.ones(3)[1:]], 0.5),
        lambda: (torch.ones(4), [torch.ones(2)], 0.25),
    ],
)
def test_a_call_of_another_kind_is_planned(kernel, other):
    plan = planner(kernel)
    for _ in range(2):
        triton_replay.run(plan, (torch.ones(4), [torch.ones(2)], 0.5), CPU)
    triton_replay.run(plan, other(), CPU)
    assert not kernel.replays


def test_a_launch_that_has_a_tensor_of_its_own_is_always_planned(kernel):
    plan = planner(kernel, torch.clone)
    for _ in range(4):
        triton_replay.run(plan, (torch.ones(4), [torch.ones(2)], 0.5), CPU)
    assert not kernel.replays


def test_an_interpreted_launch_is_always_planned(kernel):
    started, operands = [], (torch.ones(4), [torch.ones(2)], 0.5)
    plan = planner(kernel)
    for _ in range(4):
        triton_replay.run(plan, operands, CPU, lambda launch, device: started.append(launch))
    assert len(started) == 4


def test_kinds_that_do_not_come_again_hold_a_steady_amount(kernel):
    plan, held = planner(kernel), []
    for gain in range(1500):
        triton_replay.run(plan, (torch.ones(4), [torch.ones(2)], gain), CPU)
        held.append(triton_replay._known.cache_info().currsize)
    assert len(set(held[300:])) == 1


def test_operands_that_were_one_tensor_and_are_two(kernel):
    plan, x, y = planner(kernel), torch.ones(4), torch.ones(4)
    for other in (x, x, x, y, y, y):
        triton_replay.run(plan, (x, [other], 0.5), CPU)
    assert [arguments[1][0] for _, arguments in kernel.replays] == [x.data_ptr(), y.data_ptr()]


def test_attention_in_the_interpreter_has_the_tiles_of_the_card_that_the_cpu_follows(monkeypatch):
    seen = []
    monkeypatch.setitem(flash._PLANS, "forward", lambda arch, *_: seen.append(arch.name) or ())
    with cpu_as("gfx942"):
        flash.run("forward", (torch.ones(1),))
    assert seen == ["gfx942"]


def experts():
    layer = te.GroupedLinear(3, 128, 256, params_dtype=torch.bfloat16)
    return layer, lambda x, step: layer(x, [100 + step, 0, 156 - step])


def packed_attention():
    layer = te.MultiheadAttention(
        128, 4, num_gqa_groups=2, qkv_format="thd", attn_mask_type="padding_causal"
    ).bfloat16()

    def call(x, step):
        offsets = torch.tensor([0, 40 + step, 256], dtype=torch.int32, device="cuda")
        return layer(x, cu_seqlens_q=offsets, max_seqlen_q=256)

    return layer, call


@pytest.mark.skipif(not GPUS, reason="only a GPU has compiled kernels")
@pytest.mark.parametrize("mode", ["plain", "delayed", "current", "mxfp8"])
@pytest.mark.parametrize("build", [experts, packed_attention])
def test_replays_equal_planned_launches(build, mode, monkeypatch):
    def run():
        torch.manual_seed(1)
        (layer, call), trace = build(), []
        for step in range(4):
            x = torch.randn(256, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
            with under(mode), environment(NVTE_ALLOW_NONDETERMINISTIC_ALGO="0"):
                y = call(x, step)
            trace += [y, *torch.autograd.grad(y, [x, *layer.parameters()], y.detach())]
        return trace

    got, planned, start = run(), [], Launch.run
    monkeypatch.setattr(Launch, "run", lambda *a: planned.append(a[0].kernel) or start(*a))
    assert_same_run(got, run())
    assert not planned
    monkeypatch.setattr(triton_replay, "_is_current_gpu", lambda device: False)
    assert_same_run(got, run())
    assert planned
