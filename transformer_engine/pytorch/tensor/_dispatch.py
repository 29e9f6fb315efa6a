"""What PyTorch's operators do to a quantized tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from . import _views
from ._storage import BuiltInStorage, Quantized

_aten = torch.ops.aten
_DENSE = (None, torch.preserve_format, torch.contiguous_format)


def dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if args and isinstance(args[0], Quantized):
        handler = _HANDLERS.get(func)
        if handler is None and func.is_view:
            handler = _view
        elif handler is None and torch.Tag.inplace_view in func.tags:
            handler = _change_layout
        result = NotImplemented if handler is None else handler(func, *args, **kwargs)
        if result is not NotImplemented:
            return result
    return _on_values(func, args, kwargs)


def _on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run it on dequantized values, and quantize again what it wrote to."""
    plain: dict[int, Tensor] = {}

    def values_of(tensor: Any) -> Tensor:
        if id(tensor) not in plain:
            plain[id(tensor)] = tensor._dequantized(False, tensor.dtype)
        return plain[id(tensor)]

    plain_args, plain_kwargs = tree_map_only(Quantized, values_of, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    written = [x for x in tree_leaves(_written(func, args, kwargs)) if isinstance(x, Quantized)]
    if written and func.namespace == "c10d":
        torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    for tensor in written:
        tensor.quantize_(values_of(tensor))
    return result


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    if func.namespace == "c10d":  # whose schemas do not say that they write to their first operand
        return [args[0]] if func._opname.endswith("_") else []
    arguments = func._schema.arguments
    given = {**dict(zip((a.name for a in arguments), args, strict=False)), **kwargs}
    return [given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]


def _view(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    # In inference mode an operator that may or may not copy, such as reshape, arrives whole.
    if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return func.decompose(x, *args, **kwargs)

    def view_like(layout: Tensor) -> Tensor:
        if layout.dtype != x.dtype or layout.is_neg():
            raise RuntimeError(
                f"{func} needs the bits of {x.dtype} values, which a {type(x).__name__} does not "
                "hold. Call dequantize() first."
            )
        return x._view(layout)

    return tree_map_only(Tensor, view_like, func(_views.stand_in(x), *args, **kwargs))


def _change_layout(func: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    if func.overloadpacket is not _aten.set_:
        layout = _views.stand_in(x)
        func(layout, *args, **kwargs)
        if _views.layout_of(layout) == _views.layout_of(x):
            return x
    raise RuntimeError(
        f"{func} would change the layout of a {type(x).__name__} in place. Take a view instead, or "
        "assign to its data."
    )


def _copy(func: Any, x: Any, source: Any, non_blocking: bool = False) -> Any:
    if isinstance(source, Quantized):
        if x._whole is None and source.shape == x.shape and x._takes_bytes(source):  # type: ignore[attr-defined]
            return x
        source = source._dequantized(False, torch.float32)
        values = torch.empty(x.shape, dtype=torch.float32, device=x.device)
    else:
        values = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    x.quantize_(values.copy_(source, non_blocking and not x.is_cpu))
    return x


def _keeps_kind(x: Any, options: dict[str, Any]) -> bool:
    """Whether a copy with these options is quantized as `x` is."""
    has_own_data = x._whole is None or x._operand is not None
    same_values = options.get("dtype") in (None, x.dtype)
    dense = options.get("memory_format") in _DENSE and options.get("layout") in (None, x.layout)
    return has_own_data and same_values and dense


def _duplicate(func: Any, x: Any, *args: Any, **options: Any) -> Any:
    if not _keeps_kind(x, options):
        return NotImplemented
    placement = {k: v for k, v in options.items() if k not in ("dtype", "memory_format")}
    result = x._copied(lambda tensor: func(tensor, *args, **placement))
    if func is _aten._to_copy.default:
        result._arrive()
    return result


def _empty_like(func: Any, x: Any, **options: Any) -> Any:
    """Zeros, since a write to a part would share its scale with whatever the rest held."""
    # PyTorch's own functions, such as dropout, keep their noise in an `empty_like`, which must not
    # be rounded. Their calls differ from a user's: they set a memory format, or no `pin_memory`.
    if "pin_memory" not in options or options.get("memory_format") == torch.contiguous_format:
        return NotImplemented
    leaves_meta = x.is_meta and torch.device(options.get("device") or "meta").type != "meta"
    if leaves_meta or not isinstance(x, BuiltInStorage):
        return NotImplemented
    return _duplicate(_aten.zeros_like.default, x, **options)


def _new_zeros(func: Any, x: Any, *args: Any, **options: Any) -> Any:
    zeros = func(torch.empty(0, dtype=x.dtype, device=x.device), *args, **options)
    # This is how FSDP2 makes room for a rank's part of a parameter.
    return x._as_shard(zeros) if getattr(x, "_is_param", False) else zeros


def _is_pinned(func: Any, x: Any, *args: Any) -> bool:
    return all(func(tensor, *args) for tensor in x._memory())


def _record_stream(func: Any, x: Any, stream: Any) -> None:
    for tensor in x._memory():
        func(tensor, stream)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    _aten.detach.default: lambda func, x: x._alias(),
    _aten.copy_.default: _copy,
    _aten.clone.default: _duplicate,
    _aten._to_copy.default: _duplicate,
    _aten._pin_memory.default: _duplicate,
    _aten.empty_like.default: _empty_like,
    _aten.new_zeros.default: _new_zeros,
    _aten.is_pinned.default: _is_pinned,
    _aten.record_stream.default: _record_stream,
}
