"""Random mixes of attention's options, against the definition in float64."""

import itertools
import random
import warnings
from types import SimpleNamespace

import torch
from attention_formulas import attended, exact
from triton_attention import DEVICE

import transformer_engine.pytorch as te
from transformer_engine.common._environment import environment
from transformer_engine.pytorch._selftest.attention import TOLERANCES
from transformer_engine.pytorch._selftest.check import relative_error


def draw(seed, **fixed):
    pick, big = random.Random(seed), DEVICE == "cuda"

    def sometimes(*options):
        return pick.choice(options) if pick.random() < 0.3 else None

    lengths = [1, 7, 64, 130, 256, 333, 520] if big else [1, 7, 32, 45, 70, 130]
    sizes = [8, 16, 24, 33, 64, 72, 96, 128, 128, 192, 256] if big else [4, 16, 20]
    size, sq = pick.choice(sizes), pick.choice(lengths)
    case = SimpleNamespace(
        seed=seed,
        dtype=pick.choice(
            [torch.float16, torch.bfloat16] * 2 * big + [torch.float16, torch.float32]
        ),
        layout=pick.choice(["bshd", "sbhd", "thd"]),
        batch=pick.choice([1, 2, 3] if big else [1, 2]),
        heads=pick.choice([(4, 4), (6, 2), (5, 1), (18, 3)] if big else [(2, 2), (2, 1), (3, 1)]),
        sizes=(size, sometimes(*sizes) or size),
        lengths=(sq, pick.choice([sq, pick.choice(lengths)])),
        mask_type=pick.choice(["no_mask", "causal", "causal_bottom_right"]),
        window=sometimes((0, 0), (5, 3), (40, 0), (-1, 9), (70, -1), (200, 150)),
        diagonal=pick.choice([True, False]),
        padding=pick.choice([None, "offsets", "left", "holes"]),
        hidden=sometimes("bhqk", "b1qk", "11qk", "1h1k"),
        bias_type=pick.choice(["no_bias", "no_bias", "pre_scale_bias", "post_scale_bias", "alibi"]),
        bias=pick.choice(["bhqk", "1hqk", "b1qk", "11qk", "b11k", "1hq1"]),
        wide_bias=pick.choice([True, False]),
        softcap=sometimes(2.0, 50.0, 1e5) or 0.0,
        softmax_type=sometimes("off-by-one", "learnable") or "vanilla",
        scale=sometimes(0.05, -0.1),
        dropout=sometimes(0.1, 0.5) or 0.0,
        max_logit=bool(sometimes(True)),
        memory=pick.choice(["dense", "dense", "sliced", "odd", "transposed"]),
        deterministic=bool(sometimes(True)),
    )
    vars(case).update(fixed)
    return case


def _real_tokens(case, length, pick):
    """For each sequence, the indices of its tokens."""
    if case.padding is None:
        return [torch.arange(length)] * case.batch
    counts = [
        pick.choice([length, pick.randint(0, length), length // 2]) for _ in range(case.batch)
    ]
    if case.padding == "offsets" or case.layout == "thd":
        return [torch.arange(count) for count in counts]
    if case.padding == "left":
        return [torch.arange(length - count, length) for count in counts]
    return [torch.randperm(length)[:count].sort().values for count in counts]


def _offsets(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)


class Side:
    """The queries or the keys. `tokens[b]` indexes sequence b in a tensor of `shape`."""

    def __init__(self, case, length, pick):
        self.real = real = _real_tokens(case, length, pick)
        self.length, self.offsets, self.starts = length, _offsets(map(len, real)), None
        if case.layout == "thd":
            rooms = [len(each) + 3 * (case.padding == "holes") for each in real]
            self.starts = _offsets(rooms) if case.padding == "holes" else None
            self.shape = (sum(rooms) + 5 * (case.padding is not None),)
            self.tokens = [(sum(rooms[:b]) + each,) for b, each in enumerate(real)]
        else:
            order = 1 if case.layout == "bshd" else -1
            self.shape = (case.batch, length)[::order]
            self.tokens = [(b, each)[::order] for b, each in enumerate(real)]
        self.mask = torch.ones(case.batch, 1, 1, length, dtype=torch.bool)
        for b, each in enumerate(real):
            self.mask[b, 0, 0, each] = False

    def random(self, *shape):
        """Padding is NaN."""
        x = torch.full((*self.shape, *shape), torch.nan)
        for tokens in self.tokens:
            x[tokens] = torch.randn_like(x[tokens])
        return x


def _placed(x, case):
    """On the device, with the strides that the case asks for."""
    x = x.to(DEVICE, case.dtype)
    if case.memory == "transposed":
        x = x.transpose(0, -1).contiguous().transpose(0, -1)
    elif case.memory != "dense":
        margin = 8 if case.memory == "sliced" else 1
        x = torch.nn.functional.pad(x, (margin, margin), value=torch.nan)[..., margin:-margin]
    return x.detach().requires_grad_()


def _shape(letters, *sizes):
    return [1 if letter == "1" else size for letter, size in zip(letters, sizes)]


def _arguments(case, queries, keys):
    (heads, _), packed = case.heads, case.layout == "thd"
    call, scores = {"core_attention_bias_type": case.bias_type}, (case.batch, heads, *case.lengths)
    if packed or case.padding == "offsets":
        call |= {"cu_seqlens_q": queries.offsets, "cu_seqlens_kv": keys.offsets}
        call |= {"cu_seqlens_q_padded": queries.starts, "cu_seqlens_kv_padded": keys.starts}
        if case.bias_type.endswith("scale_bias") or case.seed % 2:
            call |= {"max_seqlen_q": queries.length, "max_seqlen_kv": keys.length}
    if not packed and case.padding in ("left", "holes"):
        call["attention_mask"] = (queries.mask.to(DEVICE), keys.mask.to(DEVICE))
    elif case.hidden:
        full = (1, heads, *queries.shape, *keys.shape) if packed else scores
        call["attention_mask"] = (torch.rand(_shape(case.hidden, *full)) < 0.4).to(DEVICE)
    if case.bias_type == "alibi":
        slopes = torch.rand(_shape(case.bias, *scores[:2])) / 16
        call["alibi_slopes"] = slopes.to(DEVICE).requires_grad_()
    elif case.bias_type != "no_bias":
        dtype = torch.float32 if case.wide_bias else case.dtype
        bias = torch.randn(_shape(case.bias, *scores))
        call["core_attention_bias"] = bias.to(DEVICE, dtype).requires_grad_()
    return call


def _module(case):
    return te.DotProductAttention(
        case.heads[0],
        case.sizes,
        case.heads[1],
        attention_dropout=case.dropout,
        qkv_format=case.layout,
        attn_mask_type=case.mask_type,
        window_size=case.window,
        bottom_right_diagonal=case.diagonal,
        softcap=case.softcap,
        attention_type="cross",
        softmax_scale=case.scale,
        softmax_type=case.softmax_type,
        return_max_logit=case.max_logit,
    ).to(DEVICE)


def _kept(case, attend, q, k, v, queries, keys):
    """Each sequence's [h, sq, skv] survivors. Equal weights and unit values copy them out."""
    size, parts = v.shape[-1], []
    for first in range(0, keys.length, size):
        probe = torch.zeros(v.shape)
        for tokens, real in zip(keys.tokens, keys.real):
            places = torch.arange(len(real))[:, None, None]
            probe[tokens] = (places == first + torch.arange(size)).float()
        out = attend(_placed(torch.zeros(q.shape), case), k, _placed(probe, case))[0]
        parts.append(out.detach().cpu().unflatten(-1, (-1, size)) != 0)
    kept = torch.cat(parts, -1)
    return [kept[a].transpose(0, 1)[..., : len(b)] for a, b in zip(queries.tokens, keys.real)]


def _expected(case, leaves, mask, queries, keys, kept):
    heads, causal = case.heads[0], "causal" in case.mask_type
    left, right = case.window or (-1, -1)
    options = {
        "window": (left, 0 if causal else right),
        "bottom_right": case.mask_type.endswith("right") if causal else case.diagonal,
        "scale": case.scale,
        "softcap": case.softcap,
        "sinks": torch.zeros(heads) if case.softmax_type == "off-by-one" else leaves.get("sinks"),
        "largest": [torch.full((heads,), -torch.inf, dtype=torch.float64)],
    }
    out = torch.zeros(*queries.shape, heads * case.sizes[1], dtype=torch.float64)
    for b, (rows, columns) in enumerate(zip(queries.tokens, keys.tokens)):

        def part(x, i=queries.real[b], j=keys.real[b], b=b):
            return x.expand(case.batch, heads, *case.lengths)[b][:, i][:, :, j]

        if isinstance(mask, torch.Tensor) and case.layout == "thd":
            whole = mask.cpu()[0].expand(heads, *queries.shape, *keys.shape)
            options["hidden"] = whole[:, rows[0]][:, :, columns[0]]
        elif isinstance(mask, torch.Tensor):
            options["hidden"] = part(mask.cpu())
        if "core_attention_bias" in leaves:
            options[case.bias_type.split("_")[0]] = part(leaves["core_attention_bias"])
        if "alibi_slopes" in leaves:
            options["slopes"] = leaves["alibi_slopes"].expand(case.batch, heads)[b]
        if kept:
            options["factors"] = kept[b] / (1 - case.dropout)
        out[rows] = attended(leaves["q"][rows], *(leaves[x][columns] for x in "kv"), **options)
    return out, torch.stack(options["largest"]).amax(0)


def check(case, twice=False):
    """With `twice`, the gradients are those that can be differentiated again."""
    torch.manual_seed(case.seed)
    pick = random.Random(case.seed)
    queries, keys = (Side(case, length, pick) for length in case.lengths)
    (heads, groups), (size, size_v) = case.heads, case.sizes
    shapes = (queries, heads, size), (keys, groups, size), (keys, groups, size_v)
    leaves = {x: _placed(side.random(*shape), case) for x, (side, *shape) in zip("qkv", shapes)}
    module, call = _module(case), _arguments(case, queries, keys)
    leaves |= {name: x for name, x in call.items() if getattr(x, "requires_grad", False)}
    if case.softmax_type == "learnable":
        leaves["sinks"] = torch.nn.init.normal_(module.softmax_offset)
    cotangent = torch.randn(*queries.shape, heads * size_v).to(case.dtype)

    def attend(*operands):
        torch.manual_seed(case.seed + 1)
        result = module(*operands, **call)
        return result if case.max_logit else (result, None)

    operands = [leaves[x] for x in "qkv"]
    variables = {"NVTE_ALLOW_NONDETERMINISTIC_ALGO": str(1 - case.deterministic)}
    with environment(**variables), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "attention_mask is not causal")
        out, largest = attend(*operands)
        inputs = list(leaves.values())
        got = [out, *torch.autograd.grad(out, inputs, cotangent.to(DEVICE), create_graph=twice)]
        kept = _kept(case, attend, *operands, queries, keys) if case.dropout else None
    wide = dict(zip(leaves, exact(*leaves.values())))
    want, want_largest = _expected(case, wide, call.get("attention_mask"), queries, keys, kept)
    wanted = [want, *torch.autograd.grad(want, list(wide.values()), cotangent.double())]
    # The gradient of a bias or a sink can be a sum that cancels, of terms as large as dv's.
    least = {name: 0.1 if name in "qkv" else max(0.1, wanted[3].norm()) for name in leaves}
    if wanted[1].norm() < 1e-9:  # each query sees one key, and the terms of dq and dk cancel too
        terms = wanted[3].norm() * abs(module.softmax_scale) * size_v**0.5
        least |= dict.fromkeys("qk", max(0.1, terms))
    for name, a, b in zip(["out", *leaves], got, wanted, strict=True):
        assert a.shape == b.shape and a.dtype == leaves.get(name, out).dtype, (name, case)
        error = relative_error(a, b, least_norm=least.get(name, 0.1))
        assert error <= TOLERANCES[case.dtype], f"{name} is off by {error:.1e} in {case}"
    if case.max_logit:
        torch.testing.assert_close(largest.cpu().double(), want_largest, rtol=0.01, atol=0.01)
