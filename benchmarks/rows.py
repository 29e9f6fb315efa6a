"""The rows: who runs each, at which size, and what it has to reach.

A contender is "who variant". "ours" and "vendor" are the two engines, and take the same code.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

FP8 = ("delayed", "current", "block")
LIMITS = {"copy": "bytes", "GEMM limit, bf16": "bf16", "GEMM limit, FP8": "fp8"}


class Size(NamedTuple):
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    sequence: int
    batch: int


class Target(NamedTuple):
    """Our figure over the best peer's is at most `bound`. With no peers, the figure itself is."""

    ours: str
    peers: Sequence[str]
    bound: float | None  # None only compares
    metric: str = "us"
    speed: bool = False  # turns it over: the peer's time over ours is at least `bound`


class Row(NamedTuple):
    name: str
    builder: str  # a function of who, the variant and `arguments`, which returns a Case
    arguments: tuple[Any, ...]
    contenders: Sequence[str] = ("ours",)
    targets: Sequence[Target] = ()
    calls: int = 10  # in a round
    group: str = ""  # "layers" and "kernels" have commands of their own
    kind: str = "torch"  # of process: also "jax", "triton", or "cpu" for PyTorch with no GPU
    in_turns: bool = True  # False if the contenders would not fit in memory together


def faster(ours: str, *peers: str, by: float | None = 1.0) -> Target:
    return Target(ours, peers, by, speed=True)


def than_vendor(*variants: str, by: float | None = 1.0) -> list[Target]:
    return [faster(f"ours {each}", f"vendor {each}", by=by) for each in variants]


def engines(*variants: str) -> list[str]:
    return [f"{who} {each}" for who in ("ours", "vendor") for each in variants]


def fit(tiny: bool, *sizes: int) -> tuple[int, ...]:
    """A ragged size stays ragged."""
    return tuple(min(n, 128 + n % 128) if tiny else n for n in sizes)


def layer_rows(tiny: bool, sizes: dict[str, Size]) -> Iterator[Row]:
    row, both = partial(Row, group="layers"), engines("bf16", *FP8, "mxfp8")
    bounds = {"ours bf16": 1.3, "ours delayed": 2.0}
    targets = [Target(ours, ["nn.Linear"], bound) for ours, bound in bounds.items()]
    yield row("linear 128", "layer_cases.linear", (128,) * 3, [*both, "nn.Linear"], targets, 100)
    shape, targets = fit(tiny, 8192, 4096, 14336), than_vendor("bf16", *FP8, by=None)
    yield row("linear 4096x14336", "layer_cases.linear", shape, [*both, "nn.Linear"], targets)
    splits = [16, 48] if tiny else [128, 384, 256, 256] * 16
    targets = than_vendor("bf16", by=3) + than_vendor(*FP8, by=5)
    yield row("64 experts", "layer_cases.experts", (splits, *fit(tiny, 2048, 1536)), both, targets)

    def layer(name: str, targets: list[Target], *more: str) -> Row:
        everyone = [*both, *more, "eager", "compile", "torchao"]
        return row(f"{name} layer", "layer_cases.layers", (sizes[name],), everyone, targets)

    yield layer("small", than_vendor(*FP8, by=3))
    targets = [faster(f"ours {each}", peer) for each in FP8 for peer in ("compile", "ours bf16")]
    yield layer("llama1b", than_vendor(*FP8, by=3) + targets)
    lean = "ours delayed recomputed"
    targets = [*than_vendor("bf16"), faster("ours bf16", "compile"), *than_vendor(*FP8, by=1.05)]
    targets += [Target(f"ours {each}", (), 1089, "held_mib") for each in FP8]
    yield layer("llama8b", [*targets, Target(lean, (), 817, "held_mib")], lean)


def kernel_rows(tiny: bool) -> Iterator[Row]:
    def row(name: str, builder: str, *arguments: Any, target: Target | None = None) -> Row:
        targets, who = ([target], ["ours", *target.peers]) if target else ([], ["ours"])
        return Row(name, builder, arguments, who, targets, 4, "kernels")

    wide, narrow = fit(tiny, 16384, 8192), fit(tiny, 16384, 4096)
    close, level = Target("ours", ["vendor"], 1.02), faster("ours", "vendor")
    yield row("cast, delayed", "kernel_cases.cast", wide, "delayed", False, target=close)
    for how in ("delayed", "current", "1x128", "128x128", "mxfp8"):
        target = level._replace(bound=None) if how in ("128x128", "mxfp8") else level
        name = f"cast and transpose, {how}"
        yield row(name, "kernel_cases.cast", wide, how, True, target=target)
    for option in ("bias gradient", "float32"):
        yield row(f"cast and transpose, delayed, {option}", "op_cases.cast", wide, option)
    yield row("transpose", "op_cases.transpose", wide)
    yield row("dequantize", "kernel_cases.dequantize", wide)

    best = ("vendor", "eager", "compile", "liger")
    norms = {("RMSNorm", 4096, back): Target("ours", best, 1.02) for back in (False, True)}
    norms["RMSNorm", 17389, False] = faster("ours", *best, by=1.15)
    norms["RMSNorm", 17389, True] = faster("ours", *best, by=1.5)
    for kind in ("RMSNorm", "LayerNorm"):
        for width in (128, 4096, 17389):
            shape = fit(tiny, 16384 if width > 128 else 1 << 19, width)
            for back, way in ((False, "forward"), (True, "both ways")):
                name, goal = f"{kind} {width}, {way}", norms.get((kind, width, back))
                yield row(name, "kernel_cases.norm", kind, shape, back, target=goal)
    yield row("RMSNorm 4096 to FP8, delayed", "op_cases.norm_to_fp8", narrow)

    shape = fit(tiny, 8192, 14336)
    swiglu = row("SwiGLU, both ways", "kernel_cases.swiglu", shape, target=close)
    yield swiglu._replace(contenders=[*swiglu.contenders, "compile"])
    for how in ("bf16", "delayed", "1x128"):
        for way in ("forward", "backward"):
            yield row(f"SwiGLU {way}, {how}", "op_cases.swiglu", shape, how, way)
    yield row("bias, dropout and add", "op_cases.dropout", narrow)
    yield row("RoPE", "op_cases.rope", fit(tiny, 4, 4096, 8, 4, 128))
    for dtype in ("bf16", "float32"):
        for form in ("plain", "masked", "causal", "backward"):
            shape = fit(tiny, 2, 16, 2048, 2048)
            yield row(f"softmax 2048, {form}, {dtype}", "op_cases.softmax", shape, form, dtype)

    shape, quicker = fit(tiny, 64, 4096, 1024), faster("ours", "vendor", "eager", by=1.05)
    for kind in ("float32", "bf16 and master weights", "bf16 and remainders"):
        goal = quicker if kind == "float32" else None
        adam = row(f"Adam 268M, {kind}", "kernel_cases.adam", shape, kind, target=goal)
        yield adam._replace(calls=10)
    for kind in ("scale", "L2 norm"):
        yield row(f"multi-tensor {kind}", "kernel_cases.listed", shape, kind)._replace(calls=10)


def gemm_rows(tiny: bool) -> Iterator[Row]:
    """The 8B layer's products, as m, n and k."""
    shapes = {"qkv": (8192, 6144, 4096), "proj": (8192, 4096, 4096), "fc1": (8192, 28672, 4096)}
    shapes |= {"fc2": (8192, 4096, 14336), "fc1 weight gradient": (28672, 4096, 8192)}
    routes = ("ours Triton", "ours BLASLt", "ours per-tensor BLASLt")
    for kind, by in (("block", 0.8), ("mxfp8", None)):
        targets = [faster(routes[0], routes[1], by=by), faster(routes[0], routes[2], by=None)]
        for name, shape in shapes.items():
            arguments = (fit(tiny, *shape), kind, "gradient" in name)
            yield Row(f"GEMM {kind}, {name}", "op_cases.gemm", arguments, routes, targets, 2)


def attention_rows(tiny: bool, size: Size) -> Iterator[Row]:
    main = ["ours", "ours triton", "ours triton FP8", "vendor", "cudnn", "flash2"]
    options = ("dropout", "softcap", "softcap window", "packed", "mask")
    targets = [Target("ours", ["cudnn"], 1.03), faster("ours triton", "flash2")]
    for back, way in ((False, "forward"), (True, "both ways")):
        case = ("kernel_cases.attention", (size._replace(sequence=16 if tiny else 8192), back))
        yield Row(f"attention, {way}", *case, main, targets)
        yield Row(f"attention options, {way}", *case, [f"ours triton {x}" for x in options])


def growth_row(name: str, size: Size, *recipes: str, kind: str = "torch") -> Row:
    """Time may be a tenth over its share, since the larger run finds less in the caches."""
    everyone, targets, bounds = [], [], ((11, "us"), (10, "peak_mib"))
    for recipe in recipes:
        base, *larger = (f"ours {recipe}{x}" for x in ("", " 10x tokens", " 10x layers"))
        everyone += [base, *larger]
        targets += [Target(each, [base], *bound) for each in larger for bound in bounds]
    return Row(name, "layer_cases.layers", (size,), everyone, targets, 2, kind=kind)


def model_rows(tiny: bool, size: Size) -> Iterator[Row]:
    model = (size if tiny else size._replace(batch=4), *((2, 256) if tiny else (16, 128256)))
    everyone = [*engines("bf16", *FP8), "eager", "compile", "torchao"]
    targets = than_vendor("bf16", *FP8, by=None)
    targets += [faster("ours delayed", "compile", "torchao", by=None)]
    yield Row("llama1b training", "layer_cases.train", model, everyone, targets, 2, in_turns=False)
    everyone = ["ours", "ours graph", "vendor", "eager"]
    targets = [faster(ours, "vendor", "eager", by=None) for ours in everyone[:2]]
    yield Row("llama1b decoding", "layer_cases.decode", model, everyone, targets)
    yield growth_row("llama1b growth", model[0], "bf16", "delayed")


def all_rows(tiny: bool) -> list[Row]:
    sizes = {
        "llama8b": Size(4096, 14336, 32, 8, 4096, 2),
        "llama1b": Size(2048, 8192, 32, 8, 2048, 2),
        "small": Size(768, 2048, 12, 4, 512, 2),
        "cpu": Size(256, 768, 4, 2, 128, 8),
    }
    if tiny:
        sizes = dict.fromkeys(sizes, Size(128, 128, 2, 1, 32, 2))
    rows = []
    for name, kind in LIMITS.items():
        shape = fit(tiny, 16384 if kind == "bytes" else 8192, 8192)
        rows += [Row(name, "op_cases.limit", (shape, kind), ["eager"], (), 4, "kernels")]
    rows += [*layer_rows(tiny, sizes), *kernel_rows(tiny)]
    for row in (*gemm_rows(tiny), *attention_rows(tiny, sizes["llama8b"])):
        rows += [row._replace(kind="triton") if tiny else row]  # a CPU has to interpret its kernels
    rows += model_rows(tiny, sizes["llama1b"])
    everyone = [*engines("bf16", "delayed", "current"), "ours block", "ours mxfp8", "flax"]
    targets = than_vendor("bf16", "delayed", "current")
    flax = Row("Flax layer", "flax_cases.layer", (sizes["llama8b"],), everyone, targets, kind="jax")

    everyone = [f"ours {each}" for each in ("float32", "bf16", *FP8, "mxfp8")]
    targets = [Target(each, everyone[:1], 2.5) for each in everyone[2:]]
    rows += [flax, Row("CPU step", "cpu_cases.example_step", (), everyone, targets, 4, kind="cpu")]
    rows += [growth_row("CPU growth", sizes["cpu"], "delayed", kind="cpu")]
    targets = [Target("ours", (), 500_000)]
    return [*rows, Row("CPU import", "cpu_cases.importing", (), ["ours"], targets, kind="cpu")]
