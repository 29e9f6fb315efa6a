"""Permutation, padding and the router, against their formulas under autograd."""

import pytest
import torch
import torch.nn.functional as F
from training import capturing, under

import transformer_engine.pytorch as te
from transformer_engine.pytorch import router


def assert_same_function(ours, formula, *tensors):
    """In the outputs and the gradients."""
    results = []
    for function in (ours, formula):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        outputs = function(*leaves)
        live = [y for y in outputs if y.is_floating_point()]
        ramps = [torch.arange(y.numel()).view(y.shape).cos().to(y) for y in live]
        results.append((*outputs, *torch.autograd.grad(live, leaves, ramps)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("tokens", "spare"), [(11, 0), (11, 3), (11, -2), (0, 0)])
def test_permute_by_mask(tokens, spare, device):
    mask = torch.rand(tokens, 6, device=device) < 0.4
    rows = int(mask.sum()) + spare
    expert, token = (index[:rows] for index in mask.T.nonzero(as_tuple=True))

    def ours(x, probs):
        y, moved, places = te.moe_permute_with_probs(x, probs, mask.int(), rows)
        return y, moved, te.moe_unpermute(y.sin(), places, probs, x.shape, pad_offsets=None)

    def formula(x, probs):
        y, moved, extra = x[token], probs[token, expert], max(spare, 0)
        merged = torch.zeros_like(x).index_add(0, token, y.sin() * moved[:, None])
        return F.pad(y, (0, 0, 0, extra)), F.pad(moved, (0, extra)), merged

    x = torch.randn(20, tokens, device=device).T
    assert_same_function(ours, formula, x, torch.rand(tokens, 6, device=device))


def test_permute_by_index_leaves_out_negative_experts(device):
    index = torch.tensor([[2, 0], [-1, 2], [0, 1]], device=device)
    x = torch.arange(1.0, 4, device=device)[:, None]
    y, places = te.moe_permute(x, index, -1, map_type="index")
    assert y.flatten().tolist() == [1, 3, 3, 1, 2, 0]
    assert te.moe_unpermute(y, places, map_type="index").flatten().tolist() == [2, 2, 6]


def test_permute_with_padding(device):
    mask = torch.tensor([[1, 0, 1], [1, 0, 0], [1, 0, 0]], device=device).bool()
    x, probs = torch.arange(1.0, 4, device=device)[:, None], torch.full((3, 3), 0.5, device=device)
    y, moved, places, offsets, sizes = te.moe_permute_and_pad_with_probs(
        x, probs, mask, mask.sum(0), 2
    )
    assert y.flatten().tolist() == [1, 2, 3, 0, 1, 0] and torch.equal(moved, y.flatten().sign() / 2)
    assert offsets.tolist() == [0, 1, 1] and sizes.tolist() == [4, 0, 2]
    assert te.moe_unpermute(y, places, pad_offsets=offsets).flatten().tolist() == [2, 2, 3]
    assert te.moe_permute_and_pad_with_probs(x, probs, mask, mask.sum(0), 1)[3] is None


@pytest.mark.parametrize("sizes", [[3, 0, 5, 1], [0, 0, 0, 0]])
def test_sort_chunks(sizes, device):
    order = [2, 3, 1, 0]
    given = [torch.tensor(values, device=device) for values in (sizes, order)]
    assert_same_function(
        lambda x, probs: te.moe_sort_chunks_by_index_with_probs(x, probs, *given),
        lambda *both: [torch.cat([t.split(sizes)[i] for i in order]) for t in both],
        torch.randn(sum(sizes), 20, device=device),
        torch.rand(sum(sizes), device=device, dtype=torch.float64),
    )


@pytest.mark.parametrize(("mode", "step"), [("plain", 16), ("mxfp8", 32)])
def test_padding_follows_the_recipe(mode, step, device):
    sizes, pad, unpad = [3, 0, 32, 17], te.Fp8Padding(4), te.Fp8Unpadding(4)

    def ours(x):
        with under(mode):
            padded, padded_sizes = pad(x, sizes)
            assert padded_sizes == [step, 0, 32, 32]
            return padded, unpad(padded * 2, sizes)

    def formula(x):
        return torch.cat([F.pad(p, (0, 0, 0, -len(p) % step)) for p in x.split(sizes)]), x * 2

    assert_same_function(ours, formula, torch.randn(52, 1, device=device))


SCORES = {
    "softmax": lambda x: x.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda x: F.softplus(x).sqrt(),
}


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(("topk", "early"), [(1, True), (3, False), (3, True)])
def test_router(score, topk, early, device):
    def ours(logits):
        chosen = router.fused_topk_with_score_function(
            logits, topk, early, None, None, 2.0, score, None
        )
        return *chosen, *router.fused_compute_score_for_moe_aux_loss(logits, topk, score)

    def formula(logits):
        scores = SCORES[score](logits)
        chosen = scores >= scores.topk(topk).values[..., -1:]
        normalized = not early if score == "softmax" else topk > 1
        probs = F.normalize(scores * chosen, 1, -1) if normalized else scores * chosen
        return 2 * probs, chosen, chosen, F.normalize(scores, 1, -1)

    assert_same_function(ours, formula, torch.randn(2, 7, 10, device=device))


def test_other_forms_of_the_routing_map(device):
    logits = torch.tensor([[0, 5, 0, 0, 0, 0, 0, 0, 0, 7.0]], device=device)
    options = (logits, 2, False, None, None, None, "softmax", None)
    assert router.fused_topk_with_score_function(*options, "bitmap_u8")[1].tolist() == [[2, 2]]
    indices = torch.empty(1, 2, dtype=torch.int16, device=device)
    assert router.fused_topk_with_score_function(*options, topk_indices=indices)[1] is indices
    assert indices.tolist() == [[1, 9]]


def test_an_even_load_costs_the_coefficient(device):
    probs, counts = torch.full((8, 4), 0.25, device=device), torch.full((4,), 4, device=device)
    for total in (8, torch.tensor(8, device=device)):
        assert router.fused_moe_aux_loss(probs, counts, total, 4, 2, 0.5) == 0.5
    assert router.fused_moe_aux_loss(probs[:0], counts * 0, 0, 4, 2, 0.5) == 0


@pytest.mark.parametrize("total", [lambda x: 2 * len(x), lambda x: torch.tensor([2 * len(x)])])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_auxiliary_loss(total, compiled, device):
    counts = torch.tensor([5, 0, 9, 2], device=device)

    def ours(probs):
        return [router.fused_moe_aux_loss(probs, counts, total(probs), 8, 2, 30.0)]

    def formula(probs):
        return [(probs * counts).sum() * 8 * 30 / (2 * (2 * len(probs)) ** 2)]

    if compiled:
        ours = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((7, "default"), (9, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_same_function(ours, formula, torch.rand(4, tokens, device=device).T)


def test_routing_compiles_as_one_graph(device):
    def block(x, logits):
        probs, mask = router.fused_topk_with_score_function(
            logits, 2, False, None, None, None, "softmax", None
        )
        y, places = te.moe_permute(x, mask, 2 * len(x))
        counts, order = mask.sum(0), torch.arange(3, -1, -1, device=device)
        y = te.moe_sort_chunks_by_index(y, counts, order)
        return [te.moe_unpermute(y.sin(), places, probs)]

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_function(compiled, block, *(torch.randn(9, n, device=device) for n in (20, 4)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("mode", ["plain", "current"])
def test_a_captured_block_follows_new_routes(mode):
    """A capture fails if anything waits for the GPU."""
    experts = te.GroupedLinear(4, 32, 24)
    x, logits = torch.randn(30, 32, device="cuda"), torch.randn(30, 4, device="cuda")

    def step():
        options = (2, False, None, None, None, "softmax", None)
        probs, mask = router.fused_topk_with_score_function(logits, *options)
        tokens, places = te.moe_permute(x, mask, 60)
        with under(mode):
            y = te.moe_unpermute(experts(tokens, mask.sum(0)), places, probs)
        return y.detach(), *torch.autograd.grad(y.square().sum(), list(experts.parameters()))

    step()
    with capturing(graph := torch.cuda.CUDAGraph()):
        captured = step()
    logits.normal_()
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)


X, MASK, PLACES = torch.ones(3, 8), torch.ones(3, 2), torch.arange(6).int().view(3, 2)


def route(topk=2, groups=None, group_topk=None, score="softmax", bias=None):
    router.fused_topk_with_score_function(X, topk, False, groups, group_topk, None, score, bias)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: te.moe_permute(X, MASK[:2], 4), r"routing_map has shape \[2, 2\]"),
        (lambda: te.moe_permute(X, MASK, 6, map_type="list"), "map_type"),
        (lambda: te.moe_unpermute(X, PLACES), "inp has 3 rows"),
        (lambda: te.moe_unpermute(X, PLACES, X), "merging_probs has shape"),
        (lambda: te.moe_unpermute(X, PLACES, restore_shape=(4, 8)), "restore_shape"),
        (lambda: te.moe_permute_and_pad_with_probs(X, MASK, MASK, [3, 2], 4), "tokens_per_expert"),
        (lambda: te.moe_sort_chunks_by_index(X, [1, 1], [1, 0]), "adds up to 2"),
        (lambda: te.moe_sort_chunks_by_index(X, [1, 2], [1, 1]), "sorted_index"),
        (lambda: te.Fp8Padding(2)(X, [1, 1]), "adds up to 2"),
        (lambda: te.Fp8Unpadding(2)(X, [1, 2]), "adds up to 32"),
        (lambda: router.fused_moe_aux_loss(X, X[0], X[0], 8, 2, 1.0), "total_num_tokens"),
        (lambda: route(topk=9), "topk is 9"),
        (lambda: route(groups=3, group_topk=1), "num_groups"),
        (lambda: route(topk=3, groups=4, group_topk=1), "group_topk is 1"),
        (lambda: route(score="tanh"), "score_function"),
        (lambda: route(bias=X[0]), "expert_bias"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
