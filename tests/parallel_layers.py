"""Tensor and sequence parallelism, as one rank of a group sees it."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import collectives
from training import MODES, RECIPES, error, scales_of

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch import distributed

# A shard has its own amax. With scales that are powers of two, it still rounds as the whole does.
EXACT = {**RECIPES, "current": recipe.Float8CurrentScaling(use_power_2_scales=True)}
EXACT["nvfp4"] = recipe.NVFP4BlockScaling(disable_stochastic_rounding=True)


def under(mode, group):
    return te.autocast(mode != "plain", recipe=EXACT.get(mode), amax_reduction_group=group)


def own(tensor, group, dim=0):
    return tensor.chunk(group.size(), dim)[group.rank()]


def shard(name, whole, part, group):
    if whole.shape == part.shape:
        return whole
    if "fc1" in name:  # each half of the gate is split
        return torch.cat([own(half, group) for half in whole.chunk(2)])
    return own(whole, group, part.partition_dim)


def slots_of(mine, whole):
    """Those in use, of scales or of amax histories. The others must agree that they are not."""
    pairs = list(zip(mine.unbind(-1), whole.unbind(-1), strict=True))
    assert all(a.any() == b.any() for a, b in pairs)
    return [(a, b) for a, b in pairs if b.any()]


def check_layer(group, mode, sequence_parallel, dtype=torch.float32, wrap=lambda layer: layer):
    torch.manual_seed(0)
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "activation": "swiglu"}
    options |= {"fuse_qkv_params": True, "device": "cpu", "params_dtype": dtype}
    given = {"tp_size": group.size()} if mode == "plain" else {"tp_group": group}
    parallel = {"set_parallel_mode": True, "sequence_parallel": sequence_parallel, **given}
    whole = te.TransformerLayer(128, 128, 8, 4, **options)
    part = te.TransformerLayer(128, 128, 8, 4, **parallel, **options)
    if "tp_size" in given:
        part.set_tensor_parallel_group(group)
    call = {"rotary_pos_emb": te.RotaryPositionEmbedding(16)(16).cpu()}
    call["core_attention_bias_type"] = "alibi" if mode == "plain" else "no_bias"
    pairs = [(name, p, part.get_parameter(name)) for name, p in whole.named_parameters()]
    for name, p, mine in pairs:
        p.data += 0.1 * torch.randn_like(p)
        mine.data.copy_(shard(name, p, mine, group))

    x, dy = torch.randn(2, 16, 2, 128, dtype=dtype)
    want = under(mode, group)(whole)(x.requires_grad_(), **call)
    want.backward(dy)
    tokens = (lambda t: own(t, group)) if sequence_parallel else (lambda t: t)
    own_x = tokens(x).detach().requires_grad_()
    got = under(mode, group)(wrap(part))(own_x, **call)
    got.backward(tokens(dy))

    results = {"y": (got, tokens(want)), "dx": (own_x.grad, tokens(x.grad))}
    for name, p, mine in pairs:
        if getattr(mine, "sequence_parallel", False):
            dist.all_reduce(mine.grad, group=group)
        results[name] = (mine.grad, shard(name, p.grad, mine, group))
    for i, pair in enumerate(zip(scales_of(part), scales_of(whole), strict=True)):
        results |= {f"slot {n} of scales {i}": (a, b) for n, (a, b) in enumerate(slots_of(*pair))}
    # In FP8 a last bit can flip a rounding.
    tolerance = 0.05 if mode != "plain" else 1e-5 if dtype == torch.float32 else 0.02
    for name, (got, want) in results.items():
        assert error(got, want) < tolerance, (mode, sequence_parallel, name, error(got, want))


def check_layers(group):
    for mode, sequence_parallel in itertools.product(MODES, [False, True]):
        check_layer(group, mode, sequence_parallel)
    for sequence_parallel in (False, True):
        check_layer(group, "plain", sequence_parallel, torch.bfloat16)


def check_compiled_layer(group):
    def compiled(layer):
        return torch.compile(layer, fullgraph=True, backend="aot_eager")

    check_layer(group, "delayed", True, wrap=compiled)


def check_gathering(group, chosen, tokens, in_fp8):
    """Each projection gives, bit for bit, what it gives when it is handed the whole sequence."""
    for mode in ("column", "row"):
        torch.manual_seed(group.rank())
        options = {"bias": False, "device": "cpu"}
        parallel = {"tp_group": group, "sequence_parallel": True, "parallel_mode": mode}
        part = te.Linear(40, 24, **parallel, **options)
        alone = te.Linear(part.in_features, part.out_features, **options)
        alone.load_state_dict(part.state_dict())
        torch.manual_seed(0)
        for step in range(2):
            sizes = torch.arange(1.0, group.size() * tokens + 1)[:, None, None] * (1 + step)
            x, dy = (torch.randn(len(sizes), 1, n) * sizes for n in alone.weight.shape[::-1])
            own_x = (own(x, group) if mode == "column" else x).clone().requires_grad_()
            with collectives() as sent:
                with te.autocast(recipe=chosen, amax_reduction_group=group):
                    y = part(own_x)
                y.backward(dy if mode == "column" else own(dy, group))
            with te.autocast(recipe=chosen, amax_reduction_group=group):
                want = alone(x.requires_grad_())
            want.backward(dy)
            assert torch.equal(*((y, want) if mode == "column" else (own_x.grad, x.grad)))
            assert torch.equal(part.weight.grad, alone.weight.grad)
            gathers = [(size, dtype) for name, dtype, size in sent if "all_gather" in name]
            largest = max(gathers, key=lambda gather: gather[0])[1]
            assert largest == (torch.uint8 if in_fp8 else torch.float32), (chosen, tokens, sent)


def check_gathers(group):
    unshared = recipe.DelayedScaling(reduce_amax=False)
    for chosen in (RECIPES["delayed"], unshared, RECIPES["current"]):
        check_gathering(group, chosen, 7, True)
    for mode, block in (("block", 128), ("mxfp8", 32)):
        check_gathering(group, RECIPES[mode], block, True)
        check_gathering(group, RECIPES[mode], 7, False)


def check_overlap(group):
    """The same results as without, from a part of the sequence for each rank."""
    parallel = {"tp_group": group, "sequence_parallel": True, "set_parallel_mode": True}
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "device": "cpu", **parallel}

    def run(layer, mode, tokens):
        torch.manual_seed(group.rank())
        x = torch.randn(tokens // 8, 8, 32, requires_grad=True)
        with collectives() as sent:
            y = under(mode, group)(layer)(x)
            grads = torch.autograd.grad(y.square().sum(), [*layer.parameters(), x])
        counts = [sum(name == kind for name, *_ in sent) for kind in ("broadcast_", "reduce_")]
        return [y, *grads], [count // group.size() for count in counts]

    def compare(build, mode, tokens, counts):
        results = []
        for overlaps in (False, True):
            torch.manual_seed(0)
            layer = build()
            if overlaps:
                te.initialize_ub([tokens * group.size(), 32], group.size())
            results.append(run(layer, mode, tokens))
            te.destroy_ub()
        (want, none), (got, found) = results
        assert (none, found) == ([0, 0], counts), (mode, tokens, none, found)
        assert max(map(error, got, want)) < (1e-5 if mode == "plain" else 0.02), (mode, tokens)

    def layer(**more):
        return lambda: te.TransformerLayer(32, 64, 4, ub_tp_comm_overlap=True, **options, **more)

    compare(layer(), "plain", 8, [4, 2])
    compare(layer(ub_overlap_rs_dgrad=True), "delayed", 16, [4, 4])
    compare(layer(ub_overlap_rs=False), "current", 16, [4, 0])
    compare(layer(save_memory=True), "delayed", 16, [4, 2])
    compare(layer(), "delayed", 8, [0, 0])  # a part would not be aligned
    compare(layer(ub_overlap_rs_dgrad=True), "nvfp4", 16, [0, 0])
    for mode in ("block", "mxfp8"):
        compare(layer(ub_overlap_rs_dgrad=True), mode, 128, [0, 4])


def check_bad_sizes(group):
    size, parallel = group.size(), {"tp_group": group, "sequence_parallel": True, "device": "cpu"}
    with pytest.raises(ValueError, match="out_features"):
        te.Linear(8, size + 1, parallel_mode="column", **parallel)
    with pytest.raises(ValueError, match="first dimension of inp"):
        te.Linear(8, 8, parallel_mode="row", **parallel)(torch.ones(size + 1, 8 // size))
    uneven = own(torch.ones(2 * size - 1, 8), group)
    with pytest.raises(ValueError, match="Pad the sequence"):
        te.LayerNormMLP(8, 8, set_parallel_mode=True, **parallel)(uneven)
    with pytest.raises(ValueError, match="Pad the sequence"):
        distributed.gather_along_first_dim(uneven, group)
    with pytest.raises(RuntimeError, match="same number of classes"):
        te.parallel_cross_entropy(uneven.T, torch.zeros(8).long(), dist_process_group=group)


def check_tools(group):
    torch.manual_seed(0)
    logits, target = torch.randn(5, 2, 12, requires_grad=True), torch.randint(12, (5, 2))
    target[0, 0] = -100
    want = F.cross_entropy(logits.flatten(0, 1), target.flatten(), label_smoothing=0.1)
    got = te.parallel_cross_entropy(own(logits, group, 2), target, 0.1, True, group)
    torch.testing.assert_close(got, want)
    grads = [own(torch.autograd.grad(loss, logits)[0], group, 2) for loss in (got, want)]
    torch.testing.assert_close(*grads)

    x = torch.randn(8, 4)
    whole, work = distributed.gather_along_first_dim(own(x, group), group, async_op=True)
    work.wait()
    summed, _ = distributed.reduce_scatter_along_first_dim(x, group)
    assert torch.equal(whole, x) and torch.allclose(summed, own(x, group) * group.size())

    for reentrant in (False, True):
        leaf, options = x.clone().requires_grad_(), {"use_reentrant": reentrant, "tp_group": group}
        y = te.checkpoint(torch.sin, leaf * 2, distribute_saved_activations=True, **options)
        with collectives() as sent:
            y.sum().backward()
        assert torch.equal(leaf.grad, 2 * torch.cos(2 * x))
        assert [size for *_, size in sent] == [x.numel() // group.size()]
