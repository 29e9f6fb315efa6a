"""Every module under every recipe, compiled whole, against its eager run.

    python tests/compile_sweep.py [--backend aot_eager] [--mode reduce-overhead] [--dynamic]
        [--modules NAME ...] [--recipes NAME ...] [--triton]

Inductor takes several minutes for them all, so the tests run only a few.
"""

import argparse
import itertools
import sys
import time

import torch
from torch._dynamo.utils import counters
from training import RECIPES, error, scales_of

import transformer_engine.pytorch as te
from transformer_engine.common import recipe
from transformer_engine.pytorch.quantization import DelayedScalingRequest


def _mixed(role):
    if role.name.endswith("fc2"):
        return te.MXFP8Quantizer(te.DType.kFloat8E4M3)
    return DelayedScalingRequest(amax_history_len=4)


ALL_RECIPES = {
    "plain": None,
    **RECIPES,
    "fp8 attention": recipe.Float8CurrentScaling(fp8_dpa=True),
    "dequantized": recipe.MXFP8BlockScaling(backward_override="dequantized"),
    "nvfp4": recipe.NVFP4BlockScaling(),
    "custom": recipe.CustomRecipe(_mixed),
}


def _alone(model, x):
    return model(x)


def _experts(model, x):
    rows = x.shape[0] * x.shape[1]
    first = (x[..., 0] > 0).sum()
    return model(x.view(rows, -1), torch.stack([first, first * 0, rows - first]))


def _attention(model, x, **options):
    q = x.unflatten(-1, (2, 16))
    return model(q, q.flip(-1), q * 2, **options)


def _padded(model, x):
    lengths = x.shape[0] - torch.arange(x.shape[1], device=x.device)
    mask = torch.arange(x.shape[0], device=x.device) >= lengths[:, None]
    return _attention(model, x, attention_mask=mask[:, None, None])


def _packed(model, x):
    offsets = torch.arange(x.shape[1] + 1, device=x.device, dtype=torch.int32) * x.shape[0]
    options = {"cu_seqlens_q": offsets, "cu_seqlens_kv": offsets}
    options |= {"max_seqlen_q": 90, "max_seqlen_kv": 90}
    return _attention(model, x.flatten(0, 1), **options)


def _rotated(model, x):
    angles = torch.arange(90.0, device=x.device)[:, None] * torch.arange(16, device=x.device) / 50
    return model(x, rotary_pos_emb=angles[:, None, None])


def _operations(**place):
    ops = te.ops
    layers = (ops.Linear(32, 64, **place), ops.SwiGLU(), ops.Linear(32, 32, **place))
    return ops.Sequential(ops.LayerNorm(32, **place), *layers)


def _with(kind, *args, **options):
    return lambda **place: kind(*args, **options, **place)


def _attention_with(**options):
    return lambda device: te.DotProductAttention(2, 16, **options)


_FUSED = {"fuse_wgrad_accumulation": True}
_LLAMA = {"normalization": "RMSNorm", "activation": "swiglu", "num_gqa_groups": 1, "bias": False}

# How to build each, and how to call it on [sequence, batch, 32].
MODULES = {
    "linear": (_with(te.Linear, 32, 40), _alone),
    "split": (_with(te.Linear, 32, 64, parameters_split=("a", "b")), _alone),
    "layernorm": (_with(te.LayerNorm, 32), _alone),
    "rmsnorm": (_with(te.RMSNorm, 32, zero_centered_gamma=True), _alone),
    "norm linear": (
        _with(te.LayerNormLinear, 32, 32, return_layernorm_output=True, return_bias=True),
        lambda model, x: sum(model(x)),
    ),
    "mlp": (_with(te.LayerNormMLP, 32, 48, activation="geglu"), _alone),
    "recomputed mlp": (_with(te.LayerNormMLP, 32, 48, checkpoint=True), _alone),
    "experts": (_with(te.GroupedLinear, 3, 32, 48), _experts),
    "operations": (_operations, _alone),
    "attention": (_attention_with(), _attention),
    "padded": (_attention_with(attn_mask_type="padding"), _padded),
    "packed": (_attention_with(attn_mask_type="padding_causal", qkv_format="thd"), _packed),
    "window": (_attention_with(window_size=(3, 0), softmax_type="off-by-one"), _attention),
    "multihead": (_with(te.MultiheadAttention, 32, 2, attention_dropout=0.0), _rotated),
    "layer": (_with(te.TransformerLayer, 32, 48, 2, attention_dropout=0.0, **_LLAMA), _rotated),
    "decoder": (
        _with(te.TransformerLayer, 32, 48, 2, attention_dropout=0.0, layer_type="decoder"),
        lambda model, x: model(x, encoder_output=x[1:] * 2),
    ),
    "main_grad": (_with(te.LayerNormMLP, 32, 40, **_FUSED), _alone),
    "only main_grad": (
        _with(te.Linear, 32, 48, bias=False, **_FUSED),
        lambda model, x: model(x.detach()) + x[..., :1],
    ),
    "experts' main_grad": (_with(te.GroupedLinear, 3, 32, 48, **_FUSED), _experts),
}


def is_supported(module, name):
    """Experts whose GEMMs are not all alike FP8 ones read their sizes on the host."""
    return not (module.startswith("experts") and name == "nvfp4")


def _train(module, name, device, wrap, lengths):
    build, call = MODULES[module]
    torch.manual_seed(1)
    model, trace = build(device=device), []
    parameters = list(model.parameters())
    for p in parameters if getattr(model, "fuse_wgrad_accumulation", False) else ():
        p.main_grad = torch.ones_like(p)
    forward = wrap(lambda x: call(model, x))
    for step, length in enumerate(lengths):
        torch.manual_seed(step)
        torch.compiler.cudagraph_mark_step_begin()
        x = (torch.randn(length, 3, 32, device=device) * (1 + step)).requires_grad_()
        with te.autocast(enabled=name != "plain", recipe=ALL_RECIPES[name]):
            y = forward(x)
        y.square().sum().backward()
        grads = [t for p in parameters for t in (p.grad, getattr(p, "main_grad", None))]
        results = (y, x.grad, *grads, *scales_of(model))
        trace += [t.detach().clone() for t in results if t is not None]
        model.zero_grad()
    return trace


def compare(module, name, device, dynamic, **options):
    """The largest relative error over three steps, and the number of graphs that were compiled."""
    torch._dynamo.reset()
    counters.clear()
    # Up to 128 rows, and a multiple of 16 rows, may each have a graph of their own.
    lengths = (50, 90, 45) if dynamic else (10, 10, 10)

    def compiled(function):
        return torch.compile(function, fullgraph=True, dynamic=dynamic, **options)

    with torch._inductor.config.patch(fallback_random=True):
        got = _train(module, name, device, compiled, lengths)
    want = _train(module, name, device, lambda function: function, lengths)
    errors = [0.0 if torch.equal(a, b) else error(a, b) for a, b in zip(got, want, strict=True)]
    return torch.tensor(errors).max().item(), counters["stats"]["unique_graphs"]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--mode")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--modules", nargs="+", choices=MODULES, default=MODULES)
    parser.add_argument("--recipes", nargs="+", choices=ALL_RECIPES, default=ALL_RECIPES)
    parser.add_argument("--triton", action="store_true", help="attention by our kernels alone")
    args = parser.parse_args()
    if not args.triton:
        return sweep(args)
    from triton_attention import only_triton

    with only_triton():
        return sweep(args)


def sweep(args):
    device, failures = "cuda" if torch.cuda.is_available() else "cpu", 0
    options = {"backend": args.backend, "mode": args.mode}
    for module, name in itertools.product(args.modules, args.recipes):
        if not is_supported(module, name):
            continue
        start = time.perf_counter()
        try:
            worst, graphs = compare(module, name, device, args.dynamic, **options)
            # Inductor's own kernels round differently, which can move a value by a step of FP8.
            limit = 0 if args.backend != "inductor" else 1e-4 if name == "plain" else 0.05
            good, note = worst <= limit and graphs == 1, f"error {worst:.1e}, {graphs} graphs"
        except Exception as failure:
            good, note = False, f"{type(failure).__name__}: {str(failure)[:300]!r}"
        failures += not good
        seconds = time.perf_counter() - start
        print(
            f"{'ok  ' if good else 'FAIL'} {module}, {name}: {note} ({seconds:.0f} s)", flush=True
        )
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
