"""An attention call with a KV cache: what it asks of a back end, and where its tokens stand."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from ._dense import Result
from ._request import Extent, Request, check_mask, length_of, make_request, mask_type_of
from ._sequences import check_indices, free_to_read
from ._step import is_capturing, may_be_replayed
from .inference import InferenceParams

if TYPE_CHECKING:
    from .dot_product_attention import DotProductAttention

Options = dict[str, Any]  # the keywords of `make_request`
_FEWEST_KEYS = 64


class StepQueries:
    """The tokens of this step as a module gets them: in which rows, and at which positions."""

    def __init__(self, params: InferenceParams, extent: Extent, options: Options) -> None:
        if not isinstance(params, InferenceParams):
            found = type(params).__name__
            raise TypeError(f"inference_params is a {found}, expected an InferenceParams")
        shape = [extent.queries]
        if extent.batch is not None:
            shape.insert(extent.qkv_format.find("b"), extent.batch)
        self.step = params._admit(extent.qkv_format, shape, extent.device)
        self.params, self.extent = params, extent
        # A graph serves later steps too, so it may rely on nothing that the host knows of this one.
        self.general = may_be_replayed(extent.device)
        self.padding: Tensor | None = None  # bool [b, s], if a mask says where the tokens are
        self.rows, self.widest = extent.batch or 0, extent.queries
        if extent.batch is None:
            self._size_packed(length_of("max_seqlen_q", options["max_seqlen_q"]))
        self._check_offsets(options)
        self.offsets = params.cu_seqlens_q[: self.rows + 1]

    def _size_packed(self, widest: int | None) -> None:
        params, step = self.params, self.step
        self.rows = params.max_batch_size if self.general else max(step.sequences, 1)
        if widest is None:
            widest = min(params.max_ctx_len, self.extent.queries) if self.general else step.widest
        elif widest < step.widest:
            raise ValueError(
                f"max_seqlen_q is {widest}, but step_dict has a count of {step.widest}"
            )
        self.widest = widest

    def _check_offsets(self, options: Options) -> None:
        """Callers give offsets as they do in training, but the lengths are those of `pre_step`."""
        offsets, starts = options["cu_seqlens_q"], options["cu_seqlens_q_padded"]
        if starts is not None and starts is not offsets:
            raise ValueError(
                "cu_seqlens_q_padded is not for inference_params; pack the sequences with no gaps"
            )
        if offsets is not None:
            check_indices("cu_seqlens_q", offsets, None, self.extent.device)
            if free_to_read(offsets):
                ours = self.params.cu_seqlens_q[: self.step.sequences + 1].tolist()
                if offsets.tolist()[: len(ours) - 1] != ours[:-1]:  # the last may take in padding
                    raise ValueError(f"cu_seqlens_q is {offsets}, but step_dict gives {ours}")

    def reach(self) -> int:
        """The rows that a RoPE table needs. Compiled code leaves a short one to give NaN."""
        return 0 if torch.compiler.is_compiling() else self.step.longest

    def positions(self) -> Tensor:
        """Each token's position, as the `rope` op takes it. Padding has one of a real token."""
        params, width = self.params, self.extent.queries
        if self.extent.batch is None:
            known = params._packed_positions[:width]
            return (known if len(known) == width else F.pad(known, (0, width - len(known))))[
                :, None
            ]
        positions = params._last_positions[: self.rows, None]
        if width != 1:
            if self.padding is None:
                places = torch.arange(width, device=positions.device)
            else:
                places = ((~self.padding).cumsum(1) - 1).clamp(min=0)
            positions = positions.minimum(params.pre_step_seqlens[: self.rows, None] + places)
        return positions if self.extent.qkv_format == "bshd" else positions.T.contiguous()


def cross_request(queries: StepQueries, options: Options) -> Request:
    """Cross-attention caches nothing. This completes its `options` with the step's lengths."""
    if queries.extent.batch is None:
        for_keys = options["cu_seqlens_kv"]
        rows = len(for_keys) - 1 if isinstance(for_keys, Tensor) else queries.rows
        if rows < queries.step.sequences:
            raise ValueError(
                f"cu_seqlens_kv has {rows} sequences, but step_dict has {queries.step.sequences}"
            )
        offsets = queries.params.cu_seqlens_q[: rows + 1]
        options.update(cu_seqlens_q=offsets, cu_seqlens_q_padded=None, max_seqlen_q=queries.widest)
    request = make_request(queries.extent, **options)
    if request.left >= 0 or request.right >= 0 or request.bias_type == "alibi":
        raise NotImplementedError(
            "With inference_params, cross-attention takes no causal mask type, window or ALiBi"
        )
    if request.queries.padding is not None:
        queries.padding = request.queries.padding[:, 0, 0]
    return request


class CachedCall(StepQueries):
    """Self-attention over the cache. Making one checks everything and stores nothing."""

    def __init__(
        self,
        params: InferenceParams,
        module: DotProductAttention,
        extent: Extent,
        dtype: torch.dtype,
        options: Options,
    ) -> None:
        super().__init__(params, extent, options)
        params._check_heads((*module._heads[1], module._heads[2][1]), dtype)
        if extent.keys != extent.queries:
            raise ValueError(
                f"There are {extent.queries} queries and {extent.keys} keys, but with "
                "inference_params, both are the step's new tokens"
            )
        self.layer, self.writer = module.layer_number, id(module)
        if params._writers.get(self.layer, self.writer) != self.writer:
            raise ValueError(
                f"Two modules have layer_number {self.layer}, so they would share one KV cache; "
                "give each layer its own"
            )
        self.miscounted: Tensor | None = None  # bool [b], where a mask contradicts step_dict
        mask_type = mask_type_of("attn_mask_type", options["attn_mask_type"])
        mask = self._take_padding(options["attention_mask"], mask_type)
        bias = options["core_attention_bias"]
        # With no past, the new keys are all there is, and every back end can read those.
        self.direct = mask is None and bias is None and not (self.general or params._custom)
        self.direct = self.direct and not self.step.has_past
        self.request = self._request({**options, "attention_mask": mask}, "causal" in mask_type)

    def _is_full(self) -> bool:
        """Whether step_dict counts every token of the input, and all rows are alike."""
        step = self.step
        return step.even and step.sequences == self.rows and step.widest == self.extent.queries

    def _take_padding(self, mask: Any, mask_type: str) -> Any:
        """Record a mask that says where the new tokens are, or return one that hides scores."""
        if mask is None:
            return None
        if self.extent.batch is None:
            raise ValueError("With inference_params, 'thd' takes no attention_mask")
        if isinstance(mask, Tensor):
            if mask_type == "arbitrary" or mask.ndim != 4 or mask.shape[1:3] != (1, 1):
                return mask
            if not self.general and self._is_full() and mask.shape[3] == self.step.longest:
                return mask  # the padding is counted, so it is in the cache, to be hidden there
            mask = (mask,)
        elif not isinstance(mask, (tuple, list)) or len(mask) != 2:
            return mask  # for make_request to refuse
        wrong = [self._miscounted(each) for each in mask]
        width = self.extent.queries
        self.padding = mask[0][:, 0, 0, mask[0].shape[3] - width :].expand(self.rows, width)
        wrong.append((~self.padding).sum(1) != self.offsets.diff())
        self.miscounted = torch.stack(wrong).any(0)
        if free_to_read(self.miscounted) and self.miscounted.any():
            raise ValueError(
                f"attention_mask leaves row {int(self.miscounted.nonzero()[0])} with another "
                "count of tokens than step_dict gave it"
            )
        return None

    def _miscounted(self, mask: Tensor) -> Tensor:
        """A padding mask covers this step, or all the steps so far."""
        width = self.extent.queries
        columns = mask.shape[-1] if isinstance(mask, Tensor) and mask.ndim else 0
        check_mask(mask, (self.rows, 1, 1, max(columns, width)), self.extent, False)
        if columns < width:
            raise ValueError(f"attention_mask covers {columns} tokens, but the input has {width}")
        totals = self.params.cu_seqlens_kv[: self.rows + 1]
        return (~mask[:, 0, 0]).sum(1) != (self.offsets if columns == width else totals).diff()

    def _request(self, options: Options, causal: bool) -> Request:
        extent, offsets = self.extent._replace(self_attention=False), self.offsets
        if self.direct:
            totals, longest = offsets, self.widest
        else:
            totals, longest = self.params.cu_seqlens_kv[: self.rows + 1], self._longest(options)
            extent = extent._replace(keys=longest * (self.rows if extent.batch is None else 1))
        bare = self.direct and extent.batch is not None and self._is_full()
        options.update(
            attn_mask_type="causal_bottom_right" if causal else "arbitrary",
            bottom_right_diagonal=True,
            cu_seqlens_q=None if bare else offsets,
            cu_seqlens_kv=None if bare else totals,
            cu_seqlens_q_padded=None,
            cu_seqlens_kv_padded=None,
            max_seqlen_q=self.widest,
            max_seqlen_kv=longest,
        )
        request = make_request(extent, **options)
        request.padded = not bare
        if self.padding is not None:
            request.queries.padding = self.padding[:, None, None]
            request.keys.padding = request.queries.padding if self.direct else None
        return request

    def _longest(self, options: Options) -> int:
        """How many keys of each row a back end is to look at. This cuts a mask and a bias to it."""
        most = longest = self.params.max_sequence_length
        if not self.general:  # in few sizes, since a library may build a plan for each
            longest = min(most, max(_FEWEST_KEYS, 1 << (self.step.longest - 1).bit_length()))
        needed = most if is_capturing(self.extent.device) else self.step.longest
        names = ("attention_mask", "core_attention_bias")
        over_keys = [name for name in names if _columns(options[name]) != 1]
        for name in over_keys:
            if _columns(options[name]) < needed:
                raise ValueError(
                    f"{name} covers {_columns(options[name])} keys, but the cache can have {needed}"
                )
            longest = min(longest, _columns(options[name]))
        options.update({name: options[name][..., :longest] for name in over_keys})
        return longest

    def run(
        self, attend: Callable[[Tensor, Tensor, Tensor, Request], Result], *operands: Tensor
    ) -> Result:
        """Store the step's keys and values, and `attend` to all."""
        request = self.request
        with torch.no_grad():
            q, k, v = (x.detach() for x in operands)
            cached = self._store(k, v)
            out, max_logit = attend(q, *((k, v) if self.direct else cached), request)
            if self.miscounted is not None:  # only the device knows, so the output has to say so
                out = out.masked_fill(self._laid_out(self.miscounted[:, None, None]), math.nan)
        sources = (*operands, request.bias, request.slopes, request.sinks)
        if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in sources):
            out = _NoBackward.apply(out, *sources)
        return out, max_logit

    def _laid_out(self, x: Tensor) -> Tensor:
        """From [b, s, ...] to the call's format."""
        return x if self.extent.qkv_format == "bshd" else x.transpose(0, 1)

    def _store(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        params, layout = self.params, self.extent.qkv_format
        if self.padding is not None:
            real_first = self.padding.byte().argsort(dim=1, stable=True)
            order = self._laid_out(real_first[:, :, None, None])
            k, v = (x.take_along_dim(order, layout.find("s")) for x in (k, v))
        k, v = params.step(self.layer, k, v, layout)[:2]
        params._writers[self.layer] = self.writer
        if not self.direct:
            self.point_to_cache(k)
        return k, v

    def point_to_cache(self, cached_keys: Tensor) -> None:
        keys = self.request.keys
        keys.pages = self.params._pages(self.rows)
        assert keys.longest is not None
        keys.longest = min(keys.longest, keys.pages.shape[1] * cached_keys.shape[1])


def _columns(x: object) -> int:
    """The size of the dimension of keys; 1 broadcasts."""
    return x.shape[-1] if isinstance(x, Tensor) and x.ndim else 1


class _NoBackward(torch.autograd.Function):
    """The cache has no history, so a gradient would silently lack the earlier steps' share."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *sources: Tensor | None) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError(
            "Attention with inference_params has no backward pass; generate under torch.no_grad()"
        )
