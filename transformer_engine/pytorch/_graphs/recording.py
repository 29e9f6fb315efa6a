"""One sample's passes. The same code warms them up and captures them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .._core import plan as planning
from .._core.postponed import results_of
from . import gpu
from .arguments import Arguments, kind_of
from .pool import Graph, Pool, next_place
from .scales import Scaling, StillRegion
from .target import FIRST, Target
from .untouched import Untouched
from .weights import Addresses, CachedWeights, weights_of


class Options(NamedTuple):
    allow_unused_input: bool
    caches_weights: bool
    retains_graph: bool
    reuses_buffers: bool
    clones_grads: bool


class Session(NamedTuple):
    """What the samples of one call share, in one round of warm-up or in the capture."""

    untouched: Untouched
    spare: dict[Any, list[Tensor]]  # buffers that earlier passes have finished with
    pool: Pool | None  # None in warm-up
    first: bool  # what to pass as is_first_microbatch
    # PyTorch frees a stream's BLAS workspace with any graph of that stream, so all live together.
    graphs: list[Any]

    @contextlib.contextmanager
    def launching(self) -> Iterator[Any]:
        with gpu.capturing(self.pool.handle) if self.pool else contextlib.nullcontext() as graph:
            self.graphs.append(graph)
            yield Graph(graph, next_place())


class Late(NamedTuple):
    """The weight gradients that one call of a module postponed."""

    module: Any
    leaves: Sequence[Tensor]
    graph: Graph
    grads: Sequence[Tensor | None]
    marked: list[Any]


def _leaves_under(outputs: Sequence[Tensor]) -> list[Tensor]:
    nodes = [output.grad_fn for output in outputs]
    leaves, seen = [output for output in outputs if output.is_leaf], set()
    while nodes:
        node: Any = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            leaves += [node.variable] if hasattr(node, "variable") else []
            nodes += [following for following, _ in node.next_functions]
    return leaves


def _take_marks(leaves: Sequence[Any]) -> list[Any]:
    """The weights that were just marked for Megatron, as a replay must mark them again."""
    marked = [leaf for leaf in leaves if getattr(leaf, "grad_added_to_main_grad", False)]
    for leaf in marked:
        leaf.grad_added_to_main_grad = False
    return marked


class Recording:
    def __init__(
        self, target: Target, args: Any, kwargs: Any, options: Options, device: torch.device
    ) -> None:
        self.target, self.options, self.device = target, options, device
        self.takes_first = target.takes_first(args, kwargs)
        kwargs = {name: value for name, value in kwargs.items() if name != FIRST}
        self.arguments = Arguments(args, kwargs, target.ordered)
        self.samples = self.arguments.tensors_of(args, kwargs)
        module = target.module
        self.differentiable = torch.is_grad_enabled() and (module is None or module.training)
        self.modules: dict[Any, None] = dict.fromkeys(() if module is None else module.modules())
        # The modules that is_first_microbatch reaches, and the weights whose main_grad it clears.
        self.given_first: dict[Any, list[Any]] = {}
        self.backward_graph: Graph | None = None
        self.late: list[Late] = []
        self.parameters: list[Tensor] = []

    def meet(self, module: Any, untouched: Untouched) -> None:
        for each in module.modules():
            self.modules[each] = None
            untouched.protect_module(each)

    def forward(self, session: Session) -> None:
        self.inputs = [self._buffer(session, sample) for sample in self.samples]
        self._prepare_modules(session)
        args, kwargs = self.arguments.around(self.inputs)
        kwargs |= {FIRST: session.first} if self.takes_first else {}
        versions = [buffer._version for buffer in self.inputs]
        caches = {m: m._cached_weights for m in self.modules if hasattr(m, "_cached_weights")}
        call = self.target.given if self.target.ordered else self.target.eager

        self.target.run_hooks("forward_pre_hooks")
        self._region = StillRegion()
        with (
            torch.set_grad_enabled(self.differentiable),
            self._region.under(self.target.autocast()) as frame,
            self._watching_plans(session.untouched) as plans,
            session.launching() as self.forward_graph,
        ):
            leaves, self.output_spec = pytree.tree_flatten(call(*args, **kwargs))
        self.target.run_hooks("forward_hooks")

        self.output_leaves = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.output_places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self.outputs = [leaves[i] for i in self.output_places]
        self.written = [i for i, b in enumerate(self.inputs) if b._version != versions[i]]
        self.scaling = Scaling(self._region, frame)
        self._note_caches(session, caches, plans)

    def _prepare_modules(self, session: Session) -> None:
        for module in self.modules:
            session.untouched.protect_module(module)
            if hasattr(module, "_cached_weights") and not self.options.caches_weights:
                module._cached_weights = (None, None)  # so the graph casts them itself

    def _note_caches(self, session: Session, before: dict[Any, Any], plans: dict[Any, Any]) -> None:
        kept = {m for m, cache in before.items() if m._cached_weights is cache}
        if session.first and self.takes_first:
            self.given_first = {
                m: [w for w in weights_of(m, p).values() if m.fuse_wgrad_accumulation]
                for m, p in plans.items()
                if m not in kept and m._cached_weights[0]
            }
        self.caches = [
            CachedWeights(m, p) for m, p in plans.items() if m in kept and p.setting.caches_weights
        ]

    @contextlib.contextmanager
    def _watching_plans(self, untouched: Untouched) -> Iterator[dict[Any, Any]]:
        """Gives the modules that can cache weights and that run, with their plans."""
        plans: dict[Any, Any] = {}

        def note(plan: planning.Plan, owners: Sequence[Any]) -> planning.Plan:
            for owner in owners:
                self.meet(owner, untouched)
                if hasattr(owner, "_cached_weights"):
                    own = [gemm for gemm, its in zip(plan.gemms, owners) if its is owner]
                    plans[owner] = plan._replace(gemms=tuple(own)) if len(owners) > 1 else plan
            return plan

        planning.observers = (*planning.observers, note)
        try:
            yield plans
        finally:
            planning.observers = tuple(each for each in planning.observers if each is not note)

    def _buffer(self, session: Session, sample: Tensor) -> Tensor:
        """The graph's own, so that samples are never written to and may be shared."""
        spare = session.spare.get(kind_of(sample))
        with torch.no_grad(), torch.inference_mode(False):
            buffer = spare.pop().detach() if spare else torch.empty_like(sample)
            buffer.copy_(sample.detach())
        return buffer.requires_grad_(sample.requires_grad and self.differentiable)

    def backward(self, session: Session) -> None:
        self.differentiated = [self.differentiable and o.requires_grad for o in self.outputs]
        roots = [output for output, needed in zip(self.outputs, self.differentiated) if needed]
        self.output_grads = [self._buffer(session, _zero_like(root)) for root in roots]
        self._postponed: list[tuple[Any, Any]] = []
        if roots:
            self._differentiate(session, roots)
        self._autograd_graph = roots if self.options.retains_graph and session.pool else None
        self.outputs = [output.detach() for output in self.outputs]

    def _differentiate(self, session: Session, roots: list[Tensor]) -> None:
        reached = {id(leaf): leaf for leaf in _leaves_under(roots)}
        # A reentrant checkpoint hides its parameters until the backward pass.
        known = {id(p): p for m in self.modules for p in m.parameters(recurse=False)} | reached
        own = {id(buffer) for buffer in self.inputs}
        leaves = [leaf for key, leaf in known.items() if key not in own and leaf.requires_grad]
        session.untouched.protect_leaves(leaves)
        backlogs = {m: len(m._backlog.passes) for m in self.modules if _postpones(m)}

        self.target.run_hooks("backward_pre_hooks")
        with (
            torch.autocast(roots[0].device.type, enabled=False),
            self._region.for_compiled_code(),
            session.launching() as self.backward_graph,
        ):
            torch.autograd.backward(roots, self.output_grads, self.options.retains_graph)
        self.target.run_hooks("backward_hooks")

        self.marked = _take_marks(leaves)
        self.parameters = [p for p in leaves if id(p) in reached or p.grad is not None]
        self.grads = [tensor.grad for tensor in (*self.inputs, *self.parameters)]
        for tensor in (*self.inputs, *self.parameters):
            tensor.grad = None
        self.parameters = session.untouched.owners_of(self.parameters)
        for module, count in backlogs.items():
            passes = module._backlog.passes
            self._postponed += reversed(
                [(module, passes.pop()) for _ in range(len(passes) - count)]
            )
        self._check_inputs_were_used()

    def _check_inputs_were_used(self) -> None:
        for index, (buffer, grad) in enumerate(zip(self.inputs, self.grads)):
            if buffer.requires_grad and grad is None and not self.options.allow_unused_input:
                raise RuntimeError(
                    f"The sample's {self.arguments.label(index)} requires a gradient, but no "
                    "output depends on it. Set allow_unused_input=True if that is meant."
                )

    def weight_gradients(self, session: Session) -> None:
        self.late = [
            self._late(session, module, tensors, jobs)
            for module, (tensors, jobs) in self._postponed
        ]

    def finish(self, session: Session) -> None:
        """Postponed jobs live until a chunk's are all captured, so they replay in any order."""
        self._postponed = []
        if self.options.reuses_buffers:
            for buffer in (*self.inputs, *self.output_grads):
                session.spare.setdefault(kind_of(buffer), []).append(buffer)
        if session.pool:
            self._siblings = session.graphs
            self._settle(session.pool)

    def _late(self, session: Session, module: Any, tensors: Any, jobs: Any) -> Late:
        with session.launching() as graph:
            weights, grads = results_of(tensors, jobs)
            leaves = list({id(leaf): leaf for leaf in _leaves_under(weights)}.values())
            # The parts of a joined weight are reached now, while its autograd graph is valid.
            found = torch.autograd.grad(weights, leaves, grads, allow_unused=True) if leaves else ()
        return Late(module, session.untouched.owners_of(leaves), graph, found, _take_marks(tensors))

    def _settle(self, pool: Pool) -> None:
        self.pool, self.samples = pool, []
        self.addresses = Addresses(self.modules)
        self.modes = [module.training for module in self.modules]
        self.torch_autocast = torch_autocast_of(self.device)
        backward = (self.backward_graph or self.forward_graph).place
        lasts = self.options.retains_graph and not self.options.reuses_buffers
        self.span = (self.forward_graph.place, math.inf if lasts else backward)
        self.late_span = (backward, next_place())
        if self.options.reuses_buffers:  # each replay's results are copied at once
            self.outputs = [gpu.borrowed(output) for output in self.outputs]
            if self.backward_graph:
                copied = len(self.grads if self.options.clones_grads else self.inputs)
                self.grads[:copied] = [gpu.borrowed(grad) for grad in self.grads[:copied]]


def torch_autocast_of(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def _postpones(module: Any) -> bool:
    return getattr(module, "_backlog", None) is not None


def _zero_like(tensor: Tensor) -> Tensor:
    return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
