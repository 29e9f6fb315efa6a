"""How a module runs its chain, and keeps its scaling state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.modules import module as torch_module

from .._checks import check_choice
from .._checks import prepared_input as prepared_input
from .._core.dense import MainGrads
from .._core.function import apply_eagerly
from .._core.operand import Operand
from .._core.plan import Chain
from .._core.postponed import Backlog, Postponed
from .._core.stage import Setting
from .._scaling import extra_state
from .._scaling.scaler import Scaler
from .._scaling.start import start
from .._scaling.state import ScalingState
from ..tensor._edges import Edges


def is_watched(*modules: torch.nn.Module) -> bool:
    """Whether something would miss a call of one of them, were it fused away."""
    for module in modules:
        if (
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or "forward" in module.__dict__
            or module._compiled_call_impl is not None
        ):
            return True
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


class StatelessModule(torch.nn.Module):
    """A module with an empty `_extra_state`. A state dict may lack that key, as torch.nn's do."""

    def get_extra_state(self) -> Tensor:
        return extra_state.empty()

    def set_extra_state(self, state: Any) -> None:
        """Nothing is kept: what other engines save here is for features that they alone have."""

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, strict: bool, missing: Any, *rest: Any
    ) -> None:
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *rest)
        if f"{prefix}_extra_state" in missing:
            missing.remove(f"{prefix}_extra_state")


class ChainModule(StatelessModule):
    """A module whose forward pass is one chain, which follows its attributes."""

    _CHAIN_ATTRIBUTES: ClassVar[frozenset[str]] = frozenset()
    _chain: Chain

    def _build_chains(self) -> None:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._CHAIN_ATTRIBUTES or "_chain" not in self.__dict__:
            return super().__setattr__(name, value)
        previous, self.__dict__[name] = getattr(self, name, None), value
        try:
            return self._build_chains()
        except Exception:
            self.__dict__[name] = previous
            raise


class _Meta(dict[str, Any]):
    """A view of a scaler. Megatron sets "recipe" before it loads a state, and reads it back."""

    def __init__(self, scaler: Scaler) -> None:
        state, self._scaler = scaler.state, scaler
        super().__init__(fp8_checkpoint=state is not None, num_gemms=scaler.gemms)
        if state is not None:
            self.update(recipe=state.recipe, scaling_fwd=state.forward, scaling_bwd=state.backward)
        if scaler.announced is not None:
            self.update(recipe=scaler.announced)

    def __setitem__(self, key: str, value: Any) -> None:
        if key != "recipe":
            raise TypeError(f"fp8_meta[{key!r}] cannot be set. Load a state dict instead.")
        self._scaler.announced = value
        self.update(recipe=value)


class GemmModule(ChainModule):
    """A module with matrix products, which follow `autocast`."""

    _GEMMS = 1
    name: str | None
    fuse_wgrad_accumulation: bool
    _backlog: Backlog | None = None  # with delay_wgrad_compute
    _weight_format: Any = None  # if it was built under quantized_model_init

    def __init__(self) -> None:
        super().__init__()
        self._scaler = Scaler(self._GEMMS)
        self._cached_weights: tuple[Any, list[Operand] | None] = (None, None)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cached_weights": (None, None)}

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        self._cached_weights = (None, None)
        return super()._apply(*arguments, **options)

    @property
    def fp8_meta(self) -> dict[str, Any]:
        """Once delayed scaling has run: "recipe", and "scaling_fwd" and "scaling_bwd", each with
        a float32 `scale` [slots] and `amax_history` [length, slots]."""
        return _Meta(self._scaler)

    @property
    def fp8(self) -> bool:
        """Whether its latest eager call ran in FP8."""
        return self._scaler.enabled

    @property
    def fp8_calibration(self) -> bool:
        """Whether its latest eager call was calibrating."""
        return self._scaler.calibrating

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Checks `num_gemms`. The scaling state itself is made by the first call or load."""
        check_choice("num_gemms", num_gemms, (self._scaler.gemms,))

    def need_backward_dw(self) -> bool:
        """Whether it was built with `delay_wgrad_compute`."""
        return self._backlog is not None

    def backward_dw(self) -> None:
        """With `delay_wgrad_compute`, add the weight gradients that the oldest backward pass left
        out, to `grad` or `main_grad`. Call it once for each."""
        if self._backlog is not None:
            self._backlog.finish_oldest()

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], object]) -> None:
        """Have `backward_dw` end by calling `hook()`."""
        if self._backlog is None:
            raise RuntimeError("The hook would never run, since delay_wgrad_compute is False.")
        self._backlog.hooks.append(hook)

    def get_extra_state(self) -> Tensor:
        """Delayed scaling's state as a uint8 tensor, which is empty if there is none."""
        return extra_state.write(self._scaler.state)

    def set_extra_state(self, state: Any) -> None:
        """Load what `get_extra_state` gave, here or in NVIDIA's engine."""
        loaded = self._read_state(state, "_extra_state")
        current, self._scaler.announced = self._scaler.state, None
        if loaded is not None:
            self._scaler.state = loaded if current is None else current.take(loaded)
        elif current is not None:
            current.reset()

    def _read_state(self, saved: object, name: str) -> ScalingState | None:
        return extra_state.read(saved, self._GEMMS, name, self._roles()[0] != "linear")

    def _load_from_state_dict(self, *arguments: Any) -> None:
        def check(state_dict: Any, prefix: str, *rest: Any) -> None:
            name = f"{prefix}_extra_state"
            self._read_state(state_dict.get(name), name)

        self._cached_weights = (None, None)
        # Fail before weights change, but after other hooks: Megatron's joins its experts' states.
        with self._register_load_state_dict_pre_hook(check):
            super()._load_from_state_dict(*arguments)

    def _roles(self) -> tuple[str, tuple[str, ...]]:
        """What a custom recipe is told: the kind of module, and a name for each GEMM."""
        return "linear", (self.name or "",)

    def _run(
        self, chain: Chain, tensors: Sequence[Any], first: bool | None, edges: Edges | None = None
    ) -> Any:
        """`tensors` are the input, then each stage's parameters. `first`: is_first_microbatch."""
        if not torch.compiler.is_compiling():
            return self._run_eagerly(chain, tensors, first, edges)
        from . import _compiled

        # A graph cannot write to `main_grad`, leave work for later, or hold quantized tensors.
        quantized = edges is not None or self._weight_format is not None
        if self.fuse_wgrad_accumulation or self._backlog is not None or quantized:
            return _compiled.run_outside_graph(self, chain, tensors, first, edges)
        if first and self._cached_weights[0] is not None:
            self._cached_weights = (None, None)
        return _compiled.run(self, chain, tensors)

    def _run_eagerly(
        self, chain: Chain, tensors: Sequence[Any], first: bool | None, edges: Edges | None
    ) -> Any:
        call = start((self,), chain, tensors, first is not None)
        if self._backlog is not None:
            call.postponed = Postponed(self._backlog, (None, *tensors[1:]))
        if self.fuse_wgrad_accumulation:
            call.main_grads = MainGrads.of(call.plan.gemms, tensors, accumulate=first is not True)
        if first is not None:
            call.weight_cache = self._weight_cache(call.plan.setting, first)
        if edges is not None and call.plan.setting.enabled:
            return edges.around(call, tensors)
        return apply_eagerly(call, *tensors)

    def _weight_cache(self, setting: Setting, first: bool) -> list[Operand] | None:
        """The FP8 weights for a call to use, or an empty list for it to fill."""
        key = (setting.policy, setting.dtype, setting.device, torch.is_inference_mode_enabled())
        if first or (setting.caches_weights and self._cached_weights[0] != key):
            self.__dict__["_cached_weights"] = (key, [])
        return self._cached_weights[1] if setting.caches_weights else None

    def _named(self, names: Sequence[str]) -> list[Any]:
        own = self._parameters  # quicker than the attributes, where they are there
        return [own[name] if name in own else getattr(self, name) for name in names]
