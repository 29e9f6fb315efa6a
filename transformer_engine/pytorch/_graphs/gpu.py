"""All that graphs ask of `torch.cuda`."""

from __future__ import annotations

import contextlib
import gc
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Generator, Tensor

from ..distributed._rng import get_all_rng_states

# By their pool. The allocator of pinned memory still points to them, and no call tells it to stop.
_spoiled: dict[Any, Any] = {}


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def generators(device: torch.device) -> list[Generator]:
    """Those that work on this device may draw from."""
    default = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *default, *get_all_rng_states().values()]


@contextlib.contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured. Warm-up runs here too, since libraries set
    themselves up for each stream."""
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(torch.cuda.Stream()):
                yield
        finally:
            torch.cuda.synchronize()


@contextlib.contextmanager
def _on_the_capturing_stream() -> Iterator[None]:
    """The autograd node of a stored view keeps the stream that it was made on. That spoils a
    capture, unless PyTorch can move it."""
    override = getattr(torch.autograd.graph, "set_override_stale_capture_stream", None)
    with contextlib.ExitStack() as stack:
        if override is not None:
            stack.callback(override, torch._C._override_stale_capture_stream())
            override(True)
        yield


@contextlib.contextmanager
def capturing(pool: Any) -> Iterator[Any]:
    """Gives the graph of what is launched inside, on a side stream."""
    if pool in _spoiled:
        raise RuntimeError(
            f"A capture into the pool {pool} has failed, and PyTorch cannot use it again. "
            "Get another from torch.cuda.graph_pool_handle."
        )
    graph, capture = _new_capture(pool)
    with _without_collection(), _on_the_capturing_stream():
        capture.__enter__()
        try:
            yield graph
        except BaseException:
            with contextlib.suppress(RuntimeError):  # which only points to the first error
                _end(graph, capture, pool)
            raise
        _end(graph, capture, pool)


def _new_capture(pool: Any) -> tuple[Any, Any]:
    graph = torch.cuda.CUDAGraph()
    for generator in get_all_rng_states().values():
        if has_graphs(generator.device):
            graph.register_generator_state(generator)
    # In the default mode, any thread that waits for a stream spoils the capture, as JAX's does.
    stream = torch.cuda.current_stream()
    return graph, torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local")


def _end(graph: Any, capture: Any, pool: Any) -> None:
    """After a spoiled capture, PyTorch 2.11's allocator and generators take it to be going on. No
    random number can then be drawn until another capture has ended."""
    try:
        capture.__exit__(None, None, None)
    except RuntimeError:
        with contextlib.suppress(AttributeError, RuntimeError):  # where PyTorch has done it
            torch._C._cuda_endAllocateToPool(device := torch._C._cuda_getDevice(), pool)
            torch._C._cuda_releasePool(device, pool)
            _spoiled[pool] = graph
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            with _new_capture(None)[1]:
                pass
        raise


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Destroying another graph would spoil a capture."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


def replay(graph: Any, stream: Any = None, event: Any = None) -> None:
    """On `stream`, the current one then waits for `event`, or else for the whole graph."""
    if stream is None or stream == (current := torch.cuda.current_stream()):
        return graph.replay()
    stream.wait_stream(current)
    with torch.cuda.stream(stream):
        graph.replay()
    return current.wait_stream(stream) if event is None else current.wait_event(event)


def borrowed(tensor: Any) -> Any:
    """The same memory, which the allocator may give out again once `tensor` is gone."""
    if type(tensor) is not Tensor or not tensor.numel():
        return tensor
    own = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        own.data_ptr(), tensor.device, own.nbytes()
    )
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
