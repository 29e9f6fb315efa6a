"""Experts' delayed scales keep their owners, whoever saved them and however they are regrouped."""

import pickle

import pytest
import torch
from extra_state_fuzz import as_tensor
from older_states import archived, as_version_1, by_role, content_of
from training import assert_same_run, scales_of

import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling

KEYS = {"scale_fwd": 3, "amax_history_fwd": 3, "scale_bwd": 2, "amax_history_bwd": 2}  # roles


def trained(sizes, length=4):
    experts = te.GroupedLinear(len(sizes), 16, 16, device="cpu")
    with te.autocast(recipe=DelayedScaling(amax_history_len=length)):
        y = experts(torch.randn(sum(sizes), 16, requires_grad=True), sizes)
    y.square().sum().backward()
    return experts


def loaded(count, state):
    experts = te.GroupedLinear(count, 16, 16, device="cpu")
    experts.set_extra_state(state)
    return experts


FORMS = {
    "1.13": lambda content, n: archived(as_version_1(by_role(content, n))),
    "2.2": lambda content, n: as_tensor(pickle.dumps(by_role(content, n))),
    "2.3": lambda content, n: as_tensor(pickle.dumps(content)),
}


@pytest.mark.parametrize("version", FORMS)
@pytest.mark.parametrize("length", [1, 4])
@pytest.mark.parametrize("sizes", [[8], [3, 5], [0, 8], [8, 0, 0], [1, 2, 0, 3, 2, 0]], ids=str)
def test_each_version_of_nvidias_engine(version, length, sizes):
    experts = trained(sizes, length)
    twin = loaded(len(sizes), FORMS[version](content_of(experts), len(sizes)))
    assert_same_run(scales_of(twin), scales_of(experts))


def test_the_slots_of_an_mlp_keep_their_order():
    """Here they look like those of experts by role: its output is in FP8, and fc2 is zero."""
    content = content_of(trained([1, 1], length=1))
    content["scale_fwd"] = torch.tensor([2.0, 3, 4, 5, 1, 1])
    mlp = te.LayerNormMLP(16, 16, device="cpu")
    mlp.set_extra_state(archived(as_version_1(content)))
    assert mlp.fp8_meta["scaling_fwd"].scale.tolist() == [2, 3, 4, 5, 1, 1]


def regrouped(ranks, count, says_so=True):
    """The state that Megatron gives to a rank with the first `count` of their experts."""
    saved = [pickle.loads(rank.get_extra_state().numpy().tobytes()) for rank in ranks]
    content = saved[0] if says_so else content_of(ranks[0])
    for key, roles in KEYS.items():
        pieces = torch.cat([each[key].unflatten(-1, (roles, -1)) for each in saved], -1)
        content[key] = pieces[..., :count].flatten(-2).clone()
    content["extra_fp8_variables"]["num_gemms"] = count
    return as_tensor(pickle.dumps(content))


@pytest.mark.parametrize(
    ("each", "count", "says_so"),
    [(1, 4, True), (2, 2, True), (2, 6, True), (3, 6, True), (1, 3, False), (4, 8, False)],
)
def test_a_rank_that_takes_over_whole_groups(each, count, says_so):
    ranks = [trained([2] * each) for _ in range(count // each)]
    want = [torch.cat(parts, -1) for parts in zip(*map(scales_of, ranks))]
    assert_same_run(scales_of(loaded(count, regrouped(ranks, count, says_so))), want)


@pytest.mark.parametrize(("each", "count"), [(2, 1), (4, 2), (2, 3)])
def test_a_rank_that_gets_part_of_a_group_starts_afresh(each, count):
    experts = trained([2] * count)
    with pytest.warns(UserWarning, match=f"for {each} experts together.* of {count}. They start"):
        experts.set_extra_state(regrouped([trained([2] * each) for _ in range(2)], count))
    assert {value for slots in scales_of(experts) for value in slots.flatten().tolist()} == {0, 1}


def test_slots_in_no_known_order_are_kept_with_a_warning():
    state = regrouped([trained([2] * 4)], 2, says_so=False)
    with pytest.warns(UserWarning, match="seem to be mixed among experts"):
        experts = loaded(2, state)
    content = pickle.loads(state.numpy().tobytes())
    assert_same_run(scales_of(experts), [content[key] for key in KEYS])


@pytest.mark.parametrize("number", [0, -2, 2**900, "2", 2.0], ids=lambda n: str(n)[:4])
def test_an_impossible_number_of_gemms_is_refused(number):
    content = content_of(trained([1, 1]))
    content["extra_fp8_variables"]["gemms_when_saved"] = number
    with pytest.raises(ValueError, match="its gemms_when_saved is"):
        loaded(2, as_tensor(pickle.dumps(content)))
