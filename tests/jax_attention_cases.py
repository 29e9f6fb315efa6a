"""Seeded mixes of attention's options, and their results from the formula in float64."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from transformer_engine.jax import attention
from transformer_engine.jax.attention import ReorderStrategy, SequenceDescriptor, fused_attn

TOLERANCES = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}  # of a result's norm
MASK_TYPES = ("no_mask", "padding", "causal", "padding_causal", "padding_causal_bottom_right")
SEQUENCES = ("whole", "lengths", "offsets", "ids", "scattered", "mask", "random mask")


@dataclass
class Case:
    """`sequences` says how the rows are filled, and how attention learns of that."""

    dtype: str = "float32"
    batch: int = 2
    queries: int = 24
    keys: int = 24
    heads: int = 4
    groups: int = 2
    d: int = 16
    dv: int = 16
    mask_type: str = "causal"
    window: tuple | None = None
    sequences: str = "whole"
    same: bool = True  # the keys lie as the queries do, if they are as many
    segments: int = 3
    bias: str = ""  # which axes it has, such as "1hqk"
    bias_type: str = "post_scale_bias"
    softmax_type: str = "vanilla"
    scale: float = 0.3
    seed: int = 0
    options: dict = field(default_factory=dict)  # for fused_attn

    @property
    def packed(self):
        return self.sequences in ("offsets", "ids", "scattered")

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def _side(self, length, salt):
        """The ids of the tokens, and the starts and lengths of the sequences."""
        rng = np.random.default_rng([self.seed, salt])
        count = 1 if self.sequences in ("whole", "lengths", "mask", "random mask") else 3
        edges = np.sort(rng.integers(0, length + 1, (self.batch, count, 2)).reshape(-1, 2 * count))
        starts, ends = edges[:, ::2], edges[:, 1::2]
        starts[0, 1:] = ends[0, :-1]  # no gaps in one row
        if self.sequences in ("whole", "lengths", "random mask") or "bottom" in self.mask_type:
            starts[:, 0] = 0
        if self.sequences in ("whole", "random mask"):
            ends[:] = length
        index = np.arange(length)[:, None]
        inside = (starts[:, None] <= index) & (index < ends[:, None])
        ids = inside @ np.arange(1, count + 1)
        if self.sequences == "scattered":
            ids = rng.permuted(ids, axis=1)
        return ids, starts, ends - starts

    def layout(self):
        """The argument `sequence_descriptor`, and which scores are visible, [b, 1 or h, q, k]."""
        queries = self._side(self.queries, 0)
        same = self.same and self.queries == self.keys
        keys = queries if same else self._side(self.keys, 1)

        def both(function):
            return function(*queries) if same else (function(*queries), function(*keys))

        def ranks(ids, *_):
            return np.tril(ids[:, :, None] == ids[:, None]).sum(2) - 1

        def places(ids, *_):
            counts = (ids[:, :, None] == ids[:, None]).sum(2)
            counted = np.arange(ids.shape[1])[None] if self.sequences == "mask" else ranks(ids)
            return counted - counts * ("bottom" in self.mask_type)

        seen = ((queries[0][:, :, None] == keys[0][:, None]) & (keys[0][:, None] > 0))[:, None]
        if self.sequences == "random mask":
            shape = (self.batch, (1, self.heads)[self.seed % 2], self.queries, self.keys)
            seen = np.random.default_rng(self.seed).random(shape) < 0.6
            seen[..., -1, -1] = True  # or the last tokens would count as padding
        described = {
            "whole": lambda: None,
            "lengths": lambda: SequenceDescriptor.from_seqlens(both(lambda i, s, n: n[:, 0])),
            "offsets": lambda: SequenceDescriptor.from_seqlens_and_offsets(
                both(lambda i, s, n: np.where(n > 0, n, -1)),
                both(lambda i, s, n: np.c_[np.where(n > 0, s, -1), np.full(len(s), -1)]),
            ),
        }.get(
            self.sequences,
            lambda: SequenceDescriptor.from_segment_ids_and_pos(both(lambda i, *_: i), both(ranks)),
        )
        descriptor = (~seen).astype(np.uint8) if "mask" in self.sequences else described()
        ahead = places(*keys)[:, None, None] - places(*queries)[:, None, :, None]
        left, right = self.window or (-1, -1)
        right = 0 if "causal" in self.mask_type else right
        in_band = ((left < 0) | (ahead >= -left)) & ((right < 0) | (ahead <= right))
        return descriptor, seen & in_band

    def inputs(self):
        """What has a gradient, by name, and the gradient of the output."""
        rng = np.random.default_rng(self.seed)
        sizes = {"b": self.batch, "h": self.heads, "q": self.queries, "k": self.keys, "1": 1}
        sizes |= {"g": self.groups, "d": self.d, "v": self.dv}
        axes = {"q": "bqhd", "k": "bkgd", "v": "bkgv", "dout": "bqhv", "bias": self.bias}
        arrays = {
            name: rng.standard_normal([sizes[axis] for axis in each]).astype(jnp.dtype(self.dtype))
            for name, each in axes.items()
            if each
        }
        if self.softmax_type == "learnable":
            arrays["offset"] = rng.standard_normal((1, self.heads, 1, 1), np.float32)
        return arrays, arrays.pop("dout")

    def attend(self, x, descriptor, **more):
        arguments = {
            "seed": None,
            "attn_bias_type": self.bias_type if self.bias else "no_bias",
            "attn_mask_type": self.mask_type,
            "qkv_layout": "thd_thd_thd" if self.packed else "bshd_bshd_bshd",
            "softmax_type": self.softmax_type,
            "scaling_factor": self.scale,
            "dropout_probability": 0.0,
            "is_training": True,
            "max_segments_per_seq": self.segments if self.packed else 1,
            "window_size": self.window,
            "softmax_offset": x.get("offset"),
        }
        qkv = x["q"], x["k"], x["v"]
        return fused_attn(qkv, x.get("bias"), descriptor, **arguments | self.options | more)

    def train(self, x, dout, descriptor, **more):
        """The output and the gradients, by name."""
        out, pull_back = jax.vjp(lambda x: self.attend(x, descriptor, **more), x)
        return {"out": out, **pull_back(dout)[0]}

    def expected(self, kept=1.0):
        """What `train` should give. `kept` is dropout's factor for each score."""
        x, dout = jax.tree.map(lambda a: a.astype(np.float64), self.inputs())
        k, v = (x[name].repeat(self.heads // self.groups, 2) for name in "kv")
        factor = self.scale if self.bias_type == "pre_scale_bias" else 1
        logits = np.einsum("bqhd,bkhd->bhqk", x["q"], k) * self.scale + x.get("bias", 0) * factor
        powers = np.exp(logits) * self.layout()[1]
        sink = np.exp(x.get("offset", 0)) * (self.softmax_type != "vanilla")
        total = np.maximum(powers.sum(3, keepdims=True) + sink, 1e-300)
        weights, dweights = powers / total, np.einsum("bqhd,bkhd->bhqk", dout, v) * kept
        mean = (weights * dweights).sum(3, keepdims=True)
        dlogits = weights * (dweights - mean)

        def over_queries(scores, rows):
            each = np.einsum("bhqk,bqhd->bkhd", scores, rows)
            return each.reshape(self.batch, self.keys, self.groups, -1, each.shape[3]).sum(3)

        results = {
            "out": np.einsum("bhqk,bkhd->bqhd", weights * kept, v),
            "q": np.einsum("bhqk,bkhd->bqhd", dlogits, k) * self.scale,
            "k": over_queries(dlogits, x["q"]) * self.scale,
            "v": over_queries(weights * kept, dout),
        }
        for name, full in (("bias", dlogits * factor), ("offset", -sink / total * mean)):
            if name in x:
                axes = tuple(axis for axis, size in enumerate(x[name].shape) if size == 1)
                results[name] = full.sum(axes, keepdims=True)
        return results

    def assert_right(self, results, kept=1.0):
        expected, seen = self.expected(kept), self.layout()[1]
        assert results.keys() == expected.keys()
        for name, want in expected.items():
            got = np.asarray(results[name], np.float64)
            # Where the terms of a gradient cancel, their rounding errors do not.
            norm = max(np.linalg.norm(want), 0.25 * np.linalg.norm(expected["out"]))
            assert got.shape == want.shape
            assert np.linalg.norm(got - want) <= TOLERANCES[self.dtype] * norm, (name, self)
        blind, unseen = ~seen.any((1, 3)), ~seen.any((1, 2))
        for name, idle in {"out": blind, "q": blind, "k": unseen, "v": unseen}.items():
            assert not np.asarray(results[name])[idle].any(), (name, self)

    def kept(self):
        """Dropout's factor for each score, [b, h, q, k], read off uniform weights."""
        x = self.inputs()[0]
        eye = np.eye(self.keys, self.dv, dtype=x["v"].dtype)[:, None]
        x |= {"q": 0 * x["q"], "v": np.broadcast_to(eye, x["v"].shape)}
        arguments = x, self.layout()[0]
        kept = np.asarray(compile_for_tests(self.attend, *arguments)(*arguments) != 0)
        return kept.swapaxes(1, 2)[..., : self.keys] / (1 - self.options["dropout_probability"])

    def check(self, train=None):
        arguments = (*self.inputs(), self.layout()[0])
        results = compile_for_tests(train or self.train, *arguments)(*arguments)
        self.assert_right(results, self.kept() if "dropout_probability" in self.options else 1.0)

    def reordered(self, tree, shards, inverse=False):
        """With all that runs along the sequence in the load-balancing order, or back out of it."""
        reorder = getattr(attention, "inverse_" * inverse + "reorder_causal_load_balancing")
        order = ReorderStrategy.Striped if self.packed else ReorderStrategy.DualChunkSwap
        stripe = self.options.get("stripe_size")
        if not self.options.get("context_parallel_causal_load_balanced"):
            return tree
        return jax.tree.map(
            lambda x: reorder(x, order, shards, 1, stripe) if self.along_sequence(x) else x, tree
        )

    def along_sequence(self, x):
        return x.shape[1:2] == (self.queries,)

    def dropping(self, rate):
        return self.but(
            options=self.options | {"dropout_probability": rate, "seed": np.uint32([0, 7])}
        )

    def split(self, strategy, balanced, **options):
        """Under context parallelism over the axis "cp"."""
        options |= {"context_parallel_axis": "cp", "context_parallel_strategy": strategy}
        return self.but(options=options | {"context_parallel_causal_load_balanced": balanced})

    def train_mapped(self, x, dout, descriptor, shards=4):
        """Context parallelism on one device, with `vmap` in place of a mesh."""

        def attend(x, descriptor):
            tree = self.reordered((x, descriptor), shards)
            axes = jax.tree.map(lambda a: 1 if self.along_sequence(a) else None, tree)
            tree = jax.tree.map(
                lambda a: (
                    a.reshape(len(a), shards, -1, *a.shape[2:]) if self.along_sequence(a) else a
                ),
                tree,
            )
            out = jax.vmap(self.attend, axes, 1, axis_name="cp")(*tree)
            return self.reordered(jax.lax.collapse(out, 1, 3), shards, inverse=True)

        out, pull_back = jax.vjp(lambda x: attend(x, descriptor), x)
        return {"out": out, **pull_back(dout)[0]}


def compile_for_tests(function, *arguments, **options):
    """In full float32, and with little optimization, as compiling takes longer than running."""
    quick = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else {}
    with jax.default_matmul_precision("highest"):
        return jax.jit(function, **options).lower(*arguments).compile(quick)


def random_case(seed, dtypes=tuple(TOLERANCES), lengths=(1, 7, 24, 40, 64)):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    queries, d = pick(*lengths), pick(8, 20, 32, 64)
    heads, groups = pick((1, 1), (4, 4), (4, 2), (3, 1))
    sequences = SEQUENCES[seed % len(SEQUENCES)]
    return Case(
        dtype=pick(*dtypes),
        batch=pick(1, 2, 3),
        queries=queries,
        keys=pick(queries, queries, pick(*lengths)),
        heads=heads,
        groups=groups,
        d=d,
        dv=pick(d, d, d, 16),
        mask_type=pick(*MASK_TYPES),
        window=pick(None, None, None, (5, 0), (17, -1), (3, 4), (0, 0)),
        sequences=sequences,
        same=pick(True, True, False),
        segments=pick(3, 3, 3, 4, 2),
        bias=pick("", "", "", "", "", "1hqk", "bhqk", "b1qk", "111k"),
        bias_type=pick("post_scale_bias", "pre_scale_bias"),
        softmax_type=pick("vanilla", "vanilla", "off_by_one", "learnable"),
        scale=pick(d**-0.5, 0.2),
        seed=seed,
    )
