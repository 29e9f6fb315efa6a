"""Context parallelism against one rank. Every rank makes the whole problem, and takes its share."""

import contextlib
import itertools
import random
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from ranks import collectives
from training import strict_backend
from triton_attention import DEVICE, only_triton

import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from transformer_engine.common import recipe
from transformer_engine.pytorch._selftest.attention import TOLERANCES
from transformer_engine.pytorch._selftest.check import relative_error

BALANCED, UNBALANCED = te.CPLoadBalancingStrategy


def ways(group):
    """Each cp_comm_type, with its cp_group. All ranks call this together."""
    found = dict.fromkeys(("p2p", "all_gather", "a2a"), group)
    if group.size() == 4:
        pairs = ([[0, 1], [2, 3]], [[0, 2], [1, 3]])
        found["a2a+p2p"] = [dist.new_subgroups_by_enumeration(each)[0] for each in pairs]
    return found


def share(rooms, group, strategy=BALANCED):
    """This rank's tokens, from the room that each sequence has."""
    tokens, rank = torch.arange(sum(rooms)), group.rank()
    if strategy is UNBALANCED:
        return tokens.tensor_split(group.size())[rank].to(DEVICE)
    chunks = [each.tensor_split(2 * group.size()) for each in tokens.split(rooms)]
    return torch.cat([torch.cat((each[rank], each[-1 - rank])) for each in chunks]).to(DEVICE)


def _offsets(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)


def _summed(x, group):
    x = x.to("cpu", torch.float64, copy=True)
    dist.all_reduce(x, group=group)
    return x


def draw(seed, **fixed):
    pick = random.Random(seed)

    def sometimes(*options):
        return pick.choice(options) if pick.random() < 0.3 else None

    big = DEVICE == "cuda"
    chunks = [3, 64, 150] if big else [1, 3, 5]
    chunk = pick.choice(chunks)
    case = SimpleNamespace(
        seed=seed,
        dtype=pick.choice([torch.float16, torch.bfloat16 if big else torch.float32]),
        layout=pick.choice(["bshd", "sbhd", "thd"]),
        strategy=sometimes(UNBALANCED) or BALANCED,
        heads=pick.choice([(4, 4), (4, 2), (4, 1), (12, 3)]),
        sizes=pick.choice([(64, 64), (128, 64)] if big else [(8, 8), (8, 4)]),
        chunks=(chunk, sometimes(*chunks) or chunk),
        mask_type=pick.choice(["no_mask", "causal", "causal", "causal_bottom_right"]),
        window=sometimes((0, 0), (2, 3), (2 * chunk, 0), (-1, chunk), (3 * chunk, -1)),
        diagonal=pick.choice([True, False]),
        padded=pick.choice([True, False]),
        hidden=sometimes("bhqk", "11qk", "1h1k"),
        bias_type=sometimes("pre_scale_bias", "post_scale_bias", "alibi") or "no_bias",
        bias=pick.choice(["bhqk", "1hqk", "b1qk", "b11k", "1hq1"]),
        softcap=sometimes(2.0) or 0.0,
        softmax_type=sometimes("off-by-one", "learnable") or "vanilla",
        max_logit=bool(sometimes(True)),
        recompute=bool(sometimes(True)),
    )
    vars(case).update(fixed)
    return case


def _side(case, tag, chunk, group, pick):
    """The tokens' shape, which of them are real, this rank's, and the arguments that say so."""
    unit = 2 * group.size()
    rooms = [unit * chunk] * 2 if case.layout != "thd" else [unit * chunk, 0, unit, 2 * unit]
    lengths = [
        pick.choice([room, pick.randint(0, room)]) if case.padded else room for room in rooms
    ]
    real = [torch.arange(room) < length for room, length in zip(rooms, lengths)]
    call = {f"cu_seqlens_{tag}": _offsets(lengths)} if case.padded or case.layout == "thd" else {}
    if case.layout != "thd":
        real = torch.stack(real, int(case.layout == "sbhd"))
        return real, share(rooms[:1], group, case.strategy), call
    if case.padded:
        call[f"cu_seqlens_{tag}_padded"] = _offsets(rooms)
        real, rooms = [*real, torch.zeros(unit, dtype=torch.bool)], [*rooms, unit]  # and a tail
    if case.seed % 2:
        call[f"max_seqlen_{tag}"] = max(lengths)
    return torch.cat(real), share(rooms, group, case.strategy), call


def check(case, group, comm_type, cp_group, kernels=contextlib.nullcontext):
    torch.manual_seed(case.seed)
    pick, dim = random.Random(case.seed), int(case.layout == "bshd")
    is_self = case.chunks[0] == case.chunks[1]
    real_q, rows, call = _side(case, "q", case.chunks[0], group, pick)
    real_k, columns, more = (real_q, rows, {})
    if not is_self:
        real_k, columns, more = _side(case, "kv", case.chunks[1], group, pick)
    call |= more | {"core_attention_bias_type": case.bias_type}
    call["checkpoint_core_attention"] = case.recompute

    def random_tensor(real, *shape):
        x = torch.randn(*real.shape, *shape).masked_fill(~real[..., None, None], torch.nan)
        return x.to(DEVICE, case.dtype)

    def grid(letters):
        full = (2, heads, real_q.shape[dim], real_k.shape[dim])
        return torch.randn([1 if letter == "1" else n for letter, n in zip(letters, full)])

    (heads, groups), (size, size_v) = case.heads, case.sizes
    whole = {
        "query_layer": random_tensor(real_q, heads, size),
        "key_layer": random_tensor(real_k, groups, size),
        "value_layer": random_tensor(real_k, groups, size_v),
    }
    shares = {
        "query_layer": (dim, rows),
        "key_layer": (dim, columns),
        "value_layer": (dim, columns),
    }
    if case.bias_type == "alibi":
        whole["alibi_slopes"] = torch.rand(heads).to(DEVICE) / 16
    elif case.layout == "thd":
        call["core_attention_bias_type"] = "no_bias"
    elif case.bias_type != "no_bias":
        whole["core_attention_bias"] = grid(case.bias).to(DEVICE)
    if case.hidden and case.layout != "thd":
        whole["attention_mask"] = (grid(case.hidden) > 0.5).to(DEVICE)
    for name in ("core_attention_bias", "attention_mask"):
        if name in whole and whole[name].shape[2] > 1:
            shares[name] = (2, rows)
    module = te.DotProductAttention(
        heads, case.sizes, groups, qkv_format=case.layout, attn_mask_type=case.mask_type,
        window_size=case.window, bottom_right_diagonal=case.diagonal, softcap=case.softcap,
        attention_type="self" if is_self else "cross", softmax_type=case.softmax_type,
        return_max_logit=case.max_logit,
    ).to(DEVICE)  # fmt: skip
    sinks = {name: torch.nn.init.normal_(p) for name, p in module.named_parameters()}
    dout = torch.randn(*real_q.shape, heads * size_v).to(DEVICE, case.dtype)

    def step(tensors, dout):
        tensors = {
            name: x.detach().requires_grad_(x.is_floating_point()) for name, x in tensors.items()
        }
        leaves = {name: x for name, x in tensors.items() if x.requires_grad} | sinks
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "attention_mask is not causal")
            result = module(**tensors, **call)
        out, largest = result if case.max_logit else (result, None)
        found = torch.autograd.grad(out, list(leaves.values()), dout)
        return dict(zip(leaves, found), out=out), largest

    def part(name, x):
        return x.index_select(*shares[name]) if name in shares else x

    shares["out"] = (dim, rows)
    with pytest.MonkeyPatch.context() as patch:
        for switch in ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN"):
            patch.setenv(switch, "0")
        wide = {name: x.float() if x.is_floating_point() else x for name, x in whole.items()}
        want, want_largest = step(wide, dout.float())
    module.set_context_parallel_group(cp_group, None, None, comm_type, case.strategy)
    with kernels():
        got, largest = step({name: part(name, x) for name, x in whole.items()}, part("out", dout))
    assert got["out"].dtype == case.dtype
    for name, x in got.items():
        if name in shares:
            x = torch.zeros_like(want[name]).index_copy(*shares[name], x.float())
        # All but dv can be a sum that cancels, of terms as large as dv's.
        least = max(0.1, want["value_layer"].norm().item())
        error = relative_error(_summed(x, group), want[name].cpu().double(), least_norm=least)
        assert error <= TOLERANCES[case.dtype], f"{name} is off by {error:.1e}: {comm_type}, {case}"
    if case.max_logit:
        torch.testing.assert_close(largest.float(), want_largest, rtol=0.01, atol=0.01)


def check_mixes(group, types, seeds, kernels=contextlib.nullcontext, **fixed):
    for seed, (comm_type, cp_group) in zip(seeds, itertools.cycle(types.items())):
        check(draw(seed, **fixed), group, comm_type, cp_group, kernels)


def check_slopes_of_far_keys(group):
    """Their distances would multiply the rounding error of the output."""
    far = {"chunks": (64, 1), "mask_type": "no_mask", "window": None, "bias_type": "alibi"}
    far |= {"dtype": torch.float16, "heads": (1, 1), "softmax_type": "vanilla", "layout": "bshd"}
    for kernels in (contextlib.nullcontext, only_triton):
        check(draw(1, **far), group, "p2p", group, kernels)


def _operands(group, tokens=16, size=16, dtype=torch.float32):
    torch.manual_seed(group.rank())
    return [torch.randn(tokens, 2, 4, size).to(DEVICE, dtype).requires_grad_() for _ in range(3)]


def check_dropout(group, types):
    """Unit values copy out the weights. The kernels drop what the reference does."""
    tokens = 8 * group.size()
    q, k, _ = _operands(group, 8, tokens)
    v = torch.eye(tokens, device=DEVICE)[share([tokens], group), None, None].expand(-1, 2, 4, -1)
    v, dout = v.clone().requires_grad_(), torch.randn(8, 2, 4 * tokens).to(DEVICE)

    def step(module):
        torch.manual_seed(0)
        out = module(q, k, v, checkpoint_core_attention=True)
        return out, *torch.autograd.grad(out, (q, k, v), dout)

    for comm_type, cp_group in types.items():
        options = {"attn_mask_type": "no_mask", "cp_group": cp_group, "cp_comm_type": comm_type}
        module = te.DotProductAttention(4, tokens, attention_dropout=0.5, **options)
        out, *gradients = step(module)
        kept = out != 0
        assert 0.4 < kept.float().mean() < 0.6
        torch.testing.assert_close(out, 2 * kept * module.eval()(q, k, v), rtol=1e-3, atol=1e-5)
        # The output is linear in v, so both passes dropped the same weights only if this holds.
        products = torch.stack(((out * dout).sum(), (gradients[2] * v).sum())).detach()
        assert torch.isclose(*_summed(products, group), rtol=1e-3, atol=1e-3)
        if comm_type == "p2p":
            blocks = kept.view(8, 8, -1, 4).permute(2, 0, 1, 3).flatten(1)
            assert len(blocks.unique(dim=0)) == len(blocks)
            with only_triton():
                fused = step(module.train())
            with pytest.MonkeyPatch.context() as patch:
                for switch in ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN"):
                    patch.setenv(switch, "0")
                torch.testing.assert_close(fused, step(module), rtol=1e-3, atol=1e-4)


def check_layer(group, types):
    """With RoPE. Per-tensor scales differ from rank to rank, but powers of two round alike."""
    rooms, fp8 = [64, 32], recipe.Float8CurrentScaling(use_power_2_scales=True)
    for (comm_type, cp_group), layout, quantized in zip(
        [*types.items()] * 2,
        itertools.cycle(("sbhd", "thd", "bshd")),
        [False, True, True, False] * 2,
    ):
        torch.manual_seed(0)
        layer = te.TransformerLayer(
            64, 64, 4, 2, hidden_dropout=0, attention_dropout=0, attn_input_format=layout,
            params_dtype=torch.float32 if quantized else torch.bfloat16, device=DEVICE,
            init_method=lambda w: torch.nn.init.normal_(w, std=0.15),
        )  # fmt: skip
        shape = {"sbhd": (64, 2), "bshd": (2, 64), "thd": (96,)}[layout]
        x, dout = torch.randn(2, *shape, 64).to(DEVICE, layer.layernorm_mlp.fc1_weight.dtype)
        call = {"rotary_pos_emb": te.RotaryPositionEmbedding(16).to(DEVICE)(64)}
        call |= {"cu_seqlens_q": _offsets(rooms)} if layout == "thd" else {}
        mine = int(layout == "bshd"), share(rooms if layout == "thd" else [64], group)

        def step(x, dout, layer=layer, call=call, quantized=quantized):
            with te.autocast(quantized, recipe=fp8):
                out = layer(x.requires_grad_(), **call)
            return out, *torch.autograd.grad(out, (x, *layer.parameters()), dout)

        want = step(x.clone(), dout)
        layer.set_context_parallel_group(cp_group, None, None, comm_type)
        got = step(x.index_select(*mine), dout.index_select(*mine))
        for number, (a, b) in enumerate(zip(got, want)):
            a, b = (a, b.index_select(*mine)) if number < 2 else (_summed(a, group), b)
            error = relative_error(
                a.cpu(), b.cpu().double(), least_norm=0.1 * want[1].norm().item()
            )
            assert error < 0.02, (comm_type, layout, quantized, number, error)


def check_special_cases(group, types):
    q, k, v = _operands(group)
    rows, keys = share([16 * group.size()], group), torch.arange(16 * group.size(), device=DEVICE)
    for comm_type, cp_group in types.items():
        module = te.DotProductAttention(4, 16, cp_group=cp_group, cp_comm_type=comm_type)
        want = module(q, k, v)
        with collectives() as sent:
            module(q, k, v)
        # Megatron's mask, which says again that it is causal.
        with warnings.catch_warnings(), collectives() as sent_with_mask:
            warnings.simplefilter("error")
            assert torch.equal(module(q, k, v, (keys > rows[:, None])[None, None]), want)
        assert max(n for *_, n in sent_with_mask) == max(n for *_, n in sent)
        # One that only rank 0 can see to hide more.
        module._masks_are_causal = None
        with pytest.warns(UserWarning, match="not causal"):
            out = module(q, k, v, ((keys > rows[:, None]) | (rows[:, None] == 0))[None, None])
        assert torch.equal(out[0] == 0, torch.full_like(out[0], group.rank() == 0).bool())
        # A bias that swallows the scores leaves equal weights, and must not swallow their sum.
        bias = {"core_attention_bias": torch.full((1,), -1e9, device=DEVICE)}
        out = module(q, k, v, core_attention_bias_type="post_scale_bias", **bias)
        flat = module(q * 0, k, v)
        both = [(y, *torch.autograd.grad(y.sum(), v)) for y in (out, flat)]
        torch.testing.assert_close(*both, rtol=1e-3, atol=1e-4)
        with te.autocast(recipe=recipe.DelayedScaling(fp8_dpa=True, reduce_amax=False)):
            assert 0.005 < relative_error(module(q, k, v), want) < 0.1
        for empty in ((q[:0], k[:0], v[:0]), (q[:, :0], k[:, :0], v[:, :0]), (q, k[:0], v[:0])):
            out = module(*empty)
            assert out.shape == (*empty[0].shape[:2], 64) and not out.any()
            assert not torch.autograd.grad(out.sum(), q)[0].any()
        module.set_context_parallel_group(None, None, None)
        assert torch.equal(module(q, k, v), te.DotProductAttention(4, 16)(q, k, v))


def check_compiled(group, types):
    q, k, v = _operands(group)
    for comm_type, cp_group in types.items():
        module = te.DotProductAttention(4, 16, cp_group=cp_group, cp_comm_type=comm_type)
        torch.compiler.reset()
        outputs = [
            each(q, k, v) for each in (torch.compile(module, backend=strict_backend), module)
        ]
        both = [(y, *torch.autograd.grad(y, (q, k, v), y.detach())) for y in outputs]
        torch.testing.assert_close(*both, rtol=1e-3, atol=1e-4)


def check_ring_keeps_only_its_own_keys(group):
    saved, operands = [], _operands(group, 64)
    for comm_type in ("p2p", "all_gather"):
        module = te.DotProductAttention(4, 16, cp_group=group, cp_comm_type=comm_type)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes), print):
            module(*operands)
    assert sum(saved) < 2 * 4.2 * operands[0].nbytes  # q, k, v, the output and the log-sums


def check_bad_calls(group):
    """Each raises on every rank."""
    ranks, packed = group.size(), {"qkv_format": "thd"}

    def attend(x, **call):
        return te.DotProductAttention(4, 16, cp_group=group)(x, x, x, **call)

    x = _operands(group)[0]
    with pytest.raises(ValueError, match="expected the same on each"):
        attend(x[: 16 - 2 * (group.rank() == 1)])
    with pytest.raises(ValueError, match="two equal chunks"):
        attend(x[:15])
    with pytest.raises(ValueError, match=f"expected multiples of {2 * ranks}"):
        attend(x[:, 0], cu_seqlens_q=_offsets([ranks, 15 * ranks]), **packed)
    with pytest.raises(ValueError, match="core_attention_bias has shape"):
        attend(
            x, core_attention_bias_type="post_scale_bias", core_attention_bias=x.new_ones(16, 16)
        )
    mask = torch.zeros(2, 1, 1, 16, dtype=torch.bool, device=DEVICE)
    with pytest.raises(NotImplementedError, match="no padding mask"):
        attend(x, attention_mask=mask, attn_mask_type="padding")
    with pytest.raises(NotImplementedError, match="in 'thd' takes no"):
        attend(x[:, 0], attention_mask=mask, cu_seqlens_q=_offsets([16 * ranks]), **packed)
    with pytest.raises(NotImplementedError, match="inference_params"):
        attend(x, inference_params=object())
    for error, options in (
        ("heads on a rank", {"cp_comm_type": "a2a"}),
        ("a pair of groups", {"cp_comm_type": "a2a+p2p"}),
        ("cp_global_ranks", {"cp_global_ranks": [0]}),
    ):
        with pytest.raises(ValueError, match=error):
            te.DotProductAttention(3, 16, cp_group=group, **options)
    if DEVICE == "cuda":  # after the first call, only the device knows
        module = te.DotProductAttention(4, 16, cp_group=group, **packed)
        for lengths in ([16 * ranks], [ranks, 15 * ranks], [1 << 20], [-8, 8]):
            out = module(x[:, 0], x[:, 0], x[:, 0], cu_seqlens_q=_offsets(lengths))
            assert (out.isfinite() if lengths == [16 * ranks] else out.isnan()).all()


def check_partitioned_indices(group):
    rooms = [2 * group.size() * n for n in (3, 0, 1, 2)]
    found = tex.thd_get_partitioned_indices(_offsets(rooms), sum(rooms), group.size(), group.rank())
    assert found.dtype == torch.int32 and found.tolist() == share(rooms, group).tolist()
    with pytest.raises(ValueError, match="expected multiples"):
        tex.thd_get_partitioned_indices(_offsets(rooms), sum(rooms) + 1, group.size(), 0)


def check_context(group, mixes):
    types = ways(group)
    check_mixes(group, types, range(mixes))
    if DEVICE == "cpu":  # a GPU has run the kernels already
        check_mixes(group, {"p2p": group}, range(3), only_triton, heads=(2, 1))
    check_slopes_of_far_keys(group)
    check_dropout(group, types)
    check_layer(group, types)
    check_special_cases(group, types)
    check_ring_keeps_only_its_own_keys(group)
    check_bad_calls(group)
    check_partitioned_indices(group)
