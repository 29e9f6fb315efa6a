"""Replaying modules as HIP or CUDA graphs."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..common.recipe import Recipe
from ._backend.device import current_device
from ._checks import check_recipe
from ._graphs import gpu, schedule
from ._graphs.capture import capture
from ._graphs.graphed import Graphed
from ._graphs.recording import Options, Recording
from ._graphs.target import Target
from ._scaling.state import state_for
from .quantization import get_default_recipe

__all__ = ["make_graphed_callables"]

_capturing = False


def make_graphed_callables(
    modules: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    sample_kwargs: Any = None,
    fp8_enabled: bool | tuple[bool, ...] | None = None,
    fp8_calibrating: bool | None = None,
    fp8_recipe: Recipe | None = None,
    fp8_group: Any = None,
    fp8_weight_caching: bool | None = None,
    enabled: bool | tuple[bool, ...] | None = None,
    calibrating: bool | None = None,
    recipe: Recipe | None = None,
    amax_reduction_group: Any = None,
    cache_quantized_params: bool | None = None,
    _order: Sequence[float] | None = None,
    _num_layers_per_chunk: int | Sequence[int] | None = None,
    pool: Any = None,
    retain_graph_in_backward: bool = False,
    _reuse_graph_input_output_buffers: bool = False,
    clone_param_grads_on_return: bool = True,
    pre_warmup_hook: Callable[[], object] | None = None,
    post_warmup_hook: Callable[[], object] | None = None,
    capture_time_hooks: Sequence[dict[str, Any] | None] | None = None,
) -> Any:
    """Capture the forward and backward passes of a module or function, or of each in a tuple.

    A module comes back with its `forward` replaced, and a function as a new callable. Calls give
    what eager calls would under `autocast(enabled, calibrating, recipe, amax_reduction_group)`.
    On the CPU they are eager. `fp8_*` are the older names of arguments.

    Args:
        sample_args, sample_kwargs: A call's arguments, or a tuple with those of each callable.
            Later calls may differ only in the values of tensors on the GPU.
        num_warmup_iters: Runs before the capture, at least one. They leave no trace.
        allow_unused_input: An input may require a gradient and get none.
        enabled: One for all callables, or a tuple. It is False by default.
        cache_quantized_params: Quantize weights only in calls with `is_first_microbatch=True`.
        _order, _num_layers_per_chunk: A pipeline's schedule, in Megatron's form. There is then a
            sample, and a callable in the result, for each layer and microbatch.
        pool: From `torch.cuda.graph_pool_handle`, to share memory with other graphs.
        retain_graph_in_backward: Allow several backward passes for one call.
        _reuse_graph_input_output_buffers: Microbatches that do not overlap share their buffers.
        clone_param_grads_on_return: If False, hooks and `torch.autograd.grad` get tensors that
            the next replay overwrites.
        pre_warmup_hook, post_warmup_hook: Called once, with no arguments.
        capture_time_hooks: For each callable, `{"forward_pre_hooks": {key: hook}}`, and likewise
            "forward_hooks", "backward_pre_hooks" and "backward_hooks". `hook(callable)` runs
            around each pass of the warm-up and the capture, outside the graph.
    """
    enabled = _renamed("fp8_enabled", fp8_enabled, "enabled", enabled)
    calibrating = _renamed("fp8_calibrating", fp8_calibrating, "calibrating", calibrating)
    recipe = _renamed("fp8_recipe", fp8_recipe, "recipe", recipe)
    group = _renamed("fp8_group", fp8_group, "amax_reduction_group", amax_reduction_group)
    caches = _renamed(
        "fp8_weight_caching", fp8_weight_caching, "cache_quantized_params", cache_quantized_params
    )
    if not isinstance(num_warmup_iters, int) or num_warmup_iters < 0:
        raise ValueError(f"num_warmup_iters is {num_warmup_iters!r}, expected a count.")
    if _order is None and (_reuse_graph_input_output_buffers or _num_layers_per_chunk is not None):
        raise ValueError("_reuse_graph_input_output_buffers and _num_layers_per_chunk need _order.")

    single, ordered = not isinstance(modules, tuple), _order is not None
    if single:
        modules, sample_args = (modules,), (sample_args,)
        sample_kwargs = None if sample_kwargs is None else (sample_kwargs,)
    setting = (enabled, bool(calibrating), recipe, group)
    targets = _targets(modules, setting, capture_time_hooks, ordered)
    if _order is None:
        plan = schedule.in_sequence(len(targets))
    else:
        plan = schedule.pipelined(_order, _num_layers_per_chunk, len(targets))
    samples = _samples([targets[i] for i in plan.callables], sample_args, sample_kwargs)

    device, recordings = _device_of(samples), []
    if gpu.has_graphs(device):
        memory = (retain_graph_in_backward, _reuse_graph_input_output_buffers)
        options = Options(allow_unused_input, bool(caches), *memory, clone_param_grads_on_return)
        recordings = [Recording(*sample, options, device) for sample in samples]
        was_capturing = _set_capturing(True)
        try:
            capture(recordings, plan, num_warmup_iters, pool, (pre_warmup_hook, post_warmup_hook))
        finally:
            _set_capturing(was_capturing)
    recorded: list[Any] = recordings or [None] * len(samples)
    results = [_result(*sample, recording) for sample, recording in zip(samples, recorded)]
    return results[0] if single else tuple(results)


def _renamed(old_name: str, old: Any, name: str, value: Any) -> Any:
    if old is None:
        return value
    if value is not None:
        raise ValueError(f"{old_name} and {name} are both given. Pass only {name}.")
    warnings.warn(f"{old_name} is now called {name}.", DeprecationWarning, stacklevel=3)
    return old


def _one_for_each(name: str, values: Any, count: int, what: str) -> Sequence[Any]:
    if not isinstance(values, tuple | list) or len(values) != count:
        found = (
            len(values) if isinstance(values, tuple | list) else f"a {type(values).__name__} for"
        )
        raise ValueError(f"{name} has {found} entries, expected {count}: one for each {what}.")
    return values


def _targets(
    modules: Sequence[Any], setting: tuple[Any, ...], hooks: Any, ordered: bool
) -> list[Target]:
    enabled, calibrating, recipe, group = setting
    count = len(modules)
    if not count or (not ordered and len({id(module) for module in modules}) < count):
        raise ValueError("modules is empty or has one twice. For microbatches, give an _order.")
    check_recipe(recipe)
    recipe = get_default_recipe() if recipe is None else copy.copy(recipe)  # fields may change
    if enabled is None or isinstance(enabled, bool):
        enabled = [bool(enabled)] * count
    enabled = _one_for_each("enabled", enabled, count, "module")
    hooks = _one_for_each("capture_time_hooks", hooks or [None] * count, count, "module")
    return [
        Target(module, (bool(on), calibrating, recipe, group), own, ordered)
        for module, on, own in zip(modules, enabled, hooks)
    ]


def _samples(targets: list[Target], args: Any, kwargs: Any) -> list[tuple[Target, Any, Any]]:
    count, what = len(targets), "module and microbatch" if targets[0].ordered else "module"
    args = _one_for_each("sample_args", args, count, what)
    kwargs = _one_for_each("sample_kwargs", [{}] * count if kwargs is None else kwargs, count, what)
    for positional, named in zip(args, kwargs):
        if not isinstance(positional, tuple | list) or not isinstance(named, dict):
            raise TypeError(
                f"A sample has a {type(positional).__name__} in sample_args and a "
                f"{type(named).__name__} in sample_kwargs, expected a tuple and a dict."
            )
    return list(zip(targets, args, kwargs))


def _device_of(samples: list[tuple[Target, Any, Any]]) -> torch.device:
    leaves = pytree.tree_leaves([sample[1:] for sample in samples])
    leaves += [p for t, _, _ in samples if t.module is not None for p in t.module.parameters()]
    devices = {leaf.device for leaf in leaves if isinstance(leaf, Tensor)} or {current_device()}
    gpus = sorted(filter(gpu.has_graphs, devices), key=str)
    if len(gpus) > 1:
        raise ValueError(f"The modules and samples are on {gpus}, expected one GPU.")
    return gpus[0] if gpus else devices.pop()


def _result(target: Target, args: Any, kwargs: Any, recording: Recording | None) -> Any:
    graphed, module = Graphed(target, target.takes_first(args, kwargs), recording), target.module
    if module is None or target.ordered:
        return graphed
    module.forward = graphed
    for name in ("backward_dw", "reset"):
        if not hasattr(type(module), name):
            setattr(module, name, getattr(graphed, name))
    return module


def _set_capturing(capturing: bool) -> bool:
    global _capturing
    previous, _capturing = _capturing, capturing
    return previous


def is_graph_capturing() -> bool:
    """Whether `make_graphed_callables`, or a framework that says so, is warming up or capturing."""
    return _capturing


def set_capture_start() -> None:
    """Make `is_graph_capturing` true."""
    _set_capturing(True)


def set_capture_end() -> None:
    """Make `is_graph_capturing` false."""
    _set_capturing(False)


def _with_scales(modules: Iterable[torch.nn.Module]) -> list[Any]:
    return [m for module in modules for m in module.modules() if hasattr(m, "_scaler")]


def save_fp8_tensors(modules: Iterable[torch.nn.Module], recipe: Recipe | None) -> list[Any] | None:
    """A copy of the modules' delayed scales and histories, or None if `recipe` has none."""
    check_recipe(recipe)
    if recipe is None or not (recipe.delayed() or recipe.custom()):
        return None
    return [copy.deepcopy(module._scaler.state) for module in _with_scales(modules)]


def restore_fp8_tensors(modules: Iterable[torch.nn.Module], fp8_tensors: list[Any] | None) -> None:
    """Put back what `save_fp8_tensors` gave, at the addresses that the scales have now."""
    if fp8_tensors is None:
        return
    scalers = [module._scaler for module in _with_scales(modules)]
    saved = _one_for_each("fp8_tensors", fp8_tensors, len(scalers), "module with scales")
    for scaler, state in zip(scalers, saved):
        now = scaler.state
        if state is None and now is not None:
            now.reset()
        elif state is not None:
            state = copy.deepcopy(state)
            if now is not None and now.key is not None:
                state = state_for(state, scaler.gemms, *now.key)
            scaler.state = state if now is None else now.take(state)
