"""Adam and AdamW."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._backend.reference.multi_tensor import with_remainder
from .._checks import FLOATS, check_choice
from ..tensor import QuantizedTensor
from ._base import FusedOptimizer, Group, evaluate, shard_for, sharded_as
from ._lists import Row, check_like, check_range, launch, local, one_number
from ._states import SCALED, narrowed, remainder_of, widened

_MOMENTS, _MASTER = ("exp_avg", "exp_avg_sq"), "master_param"
_STORED = (*FLOATS, torch.uint8, torch.int16)


class FusedAdam(FusedOptimizer):
    """AdamW, or Adam with an L2 penalty if not `adam_w_mode`, in one launch for many parameters.

    Parameters are float32, float16, bfloat16, or quantized if there are `master_weights`. Their
    states have their shapes, and the `*_dtype`s: float16 and uint8 (FP8) come with a scale for each
    tensor. `store_param_remainders` keeps only the low 16 bits of a bfloat16 parameter's float32
    master. `use_decoupled_grad` reads `param.decoupled_grad`, which may have any of those dtypes.
    `capturable` keeps each group's `lr` and `step` on the device, for graphs and for a `GradScaler`
    that does not synchronize.
    """

    _ATTRIBUTES = (
        *("adam_w_mode", "capturable", "master_weights", "use_decoupled_grad"),
        *("master_weight_dtype", "exp_avg_dtype", "exp_avg_sq_dtype", "store_param_remainders"),
        *("_scales", "_step_supports_amp_scaling"),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        set_grad_none: bool | None = None,
    ) -> None:
        super()._check_group({"amsgrad": amsgrad})
        if master_weights:
            check_choice("master_weight_dtype", master_weight_dtype, (torch.float32, torch.float16))
        check_choice("exp_avg_dtype", exp_avg_dtype, (*FLOATS, torch.uint8))
        check_choice("exp_avg_sq_dtype", exp_avg_sq_dtype, (*FLOATS, torch.uint8))
        self.adam_w_mode, self.use_decoupled_grad = adam_w_mode, use_decoupled_grad
        self.capturable = self._step_supports_amp_scaling = capturable
        self.master_weights, self.master_weight_dtype = master_weights, master_weight_dtype
        self.exp_avg_dtype, self.exp_avg_sq_dtype = exp_avg_dtype, exp_avg_sq_dtype
        self.store_param_remainders = (
            store_param_remainders and master_weights and master_weight_dtype == torch.float32
        )
        # Apart from `state`, all of whose tensors Megatron takes to have the parameter's shape.
        self._scales: dict[tuple[Tensor, str], Tensor] = {}
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay}, set_grad_none)

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters, with options of their own."""
        super().add_param_group(param_group)
        self._place_numbers(param_group, param_group["params"])

    def initialize_state(self, param: Tensor, store_param_remainders: bool) -> None:
        """Zero a parameter's moments, and take its master weight from its present values.

        For a bfloat16 parameter, `store_param_remainders` must be what the optimizer was given.
        """
        if param.dtype == torch.bfloat16 and self.master_weights:
            check_choice(
                "store_param_remainders", store_param_remainders, [self.store_param_remainders]
            )
        self.state[param].clear()
        self._complete_state(param)

    def get_unscaled_state(
        self, param: Tensor, state_name: str, skip_unscale: bool = False
    ) -> Tensor:
        """This rank's part of a state, in float32. Remainders stay int16, and with `skip_unscale`
        bfloat16 stays too. `state_name` is "exp_avg", "exp_avg_sq" or "master_param"."""
        check_choice("state_name", state_name, self.state.get(param) or self._names())
        if state_name not in self.state.get(param, ()):
            raise KeyError(f"The parameter has no {state_name} yet. Call initialize_state first.")
        stored = local(self.state[param][state_name])
        if skip_unscale and stored.dtype == torch.bfloat16:
            return stored
        return widened(stored, self._scales.get((param, state_name)))

    @torch.no_grad()
    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        """Store a state that has the form of `get_unscaled_state`'s."""
        check_choice("state_name", state_name, self._names())
        values, scale_inv = self._as_stored(param, state_name, unscaled_state)
        state, key = self.state[param], (param, state_name)
        # In place, where a graph may hold the address.
        if state_name in state and state[state_name].dtype == values.dtype:
            local(state[state_name]).copy_(values)
        else:
            state[state_name] = sharded_as(param, values)
        if scale_inv is not None:
            self._scales.setdefault(key, scale_inv).copy_(scale_inv)

    def state_dict(self) -> dict[str, Any]:
        """The states are as `get_unscaled_state` gives them, so any dtypes can load them."""

        def unscale(_: Any, saved: dict[str, Any]) -> None:
            for key, param in self._saved_params(saved).items():
                if state := saved["state"].get(key):
                    saved["state"][key] = state | {
                        name: sharded_as(param, self.get_unscaled_state(param, name))
                        for name in self._names()
                        if name in state and state[name].dtype != torch.float32
                    }

        with self.register_state_dict_post_hook(unscale, prepend=True):
            return super().state_dict()

    @torch._disable_dynamo
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, **scaler: Any) -> Any:
        """Update the parameters that have a gradient. Returns what `closure` does.

        `step(grad_scaler=s)` is `s.step(optimizer)`. The keyword has no place in the signature,
        where it would make `GradScaler` use a deprecated protocol.
        """
        for name in scaler:
            check_choice("The keyword", name, ("grad_scaler",))
        loss = evaluate(closure)
        if scaler.get("grad_scaler") is not None:
            scaler["grad_scaler"].step(self)
            return loss
        gradients = [list(self._gradients(group)) for group in self.param_groups]
        for group, of_group in zip(self.param_groups, gradients):
            self._prepare(group, of_group)
        on_device = self._from_scaler()
        for group, of_group in zip(self.param_groups, gradients):
            self._step_group(group, of_group, on_device)
        return loss

    def _names(self) -> tuple[str, ...]:
        return (*_MOMENTS, _MASTER) if self.master_weights else _MOMENTS

    def _dtype_of(self, param: Tensor, name: str) -> torch.dtype:
        if name != _MASTER:
            return getattr(self, f"{name}_dtype")
        plain = param.dtype == torch.bfloat16 and not isinstance(local(param), QuantizedTensor)
        return torch.int16 if self.store_param_remainders and plain else self.master_weight_dtype

    def _as_stored(self, param: Tensor, name: str, value: Any) -> tuple[Tensor, Tensor | None]:
        value, dtype = shard_for(name, value, param), self._dtype_of(param, name)
        if value.dtype == torch.int16 and dtype != torch.int16:
            if name != _MASTER or param.dtype != torch.bfloat16:
                raise TypeError(f"{name} is int16, which is only for a bfloat16's remainders.")
            value = with_remainder(local(param).detach(), value)
        elif value.dtype != torch.int16 and dtype == torch.int16:
            value = remainder_of(value)
        return narrowed(value, dtype)

    def _complete_state(self, param: Tensor) -> None:
        shard = local(param).detach()
        for name in self._names():
            if name in self.state[param]:
                continue
            dtype = self._dtype_of(param, name)
            if name != _MASTER or dtype == torch.int16:
                zeros = torch.zeros(shard.shape, dtype=dtype, device=shard.device)
                self.state[param][name] = sharded_as(param, zeros)
                if dtype in SCALED:
                    self._scales[param, name] = zeros.new_ones((), dtype=torch.float32)
            elif isinstance(shard, QuantizedTensor):
                self.set_scaled_state(param, name, shard.dequantize(dtype=torch.float32))
            else:
                self.set_scaled_state(param, name, shard)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if not isinstance(group["lr"], Tensor):  # to read one would synchronize
            check_range("lr", group["lr"])
        elif group["lr"].numel() != 1:
            raise ValueError(f"lr has shape {list(group['lr'].shape)}, expected one element.")
        if len(group["betas"]) != 2:
            raise ValueError(f"betas is {group['betas']}, expected two numbers.")
        for beta in group["betas"]:
            check_range("A beta", beta, 1)
        check_range("eps", group["eps"])
        check_range("weight_decay", group["weight_decay"])

    def _place_numbers(self, group: Group, params: list[Tensor]) -> None:
        """Give a group an `lr`, and a `step` if it has one, of the kind that it steps with."""
        for name, dtype, shape in (("lr", torch.float32, ()), ("step", torch.int32, (1,))):
            if name not in group:
                continue
            if self.capturable and params:
                number = torch.as_tensor(group[name], dtype=dtype, device=params[0].device)
                group[name] = number.reshape(shape).clone()
            elif name == "step":
                group[name] = int(group[name])

    def _prepare(self, group: Group, gradients: list[tuple[Tensor, Tensor]]) -> None:
        """Make the states that are missing, and check the others."""
        on_gpu = gradients and gradients[0][1].is_cuda
        capturing = on_gpu and torch.cuda.is_current_stream_capturing()
        if capturing and not self.capturable:
            raise RuntimeError("A graph would repeat one step number. Pass capturable=True.")
        names = self._names()
        for param, grad in gradients:
            if not self.master_weights and isinstance(local(param), QuantizedTensor):
                raise RuntimeError(
                    f"A parameter is a {type(local(param)).__name__}, in which small updates would "
                    "be lost. Pass master_weights=True."
                )
            state = self.state[param]
            if "step" not in group or not all(name in state for name in names):
                if capturing:
                    raise RuntimeError("A graph would reset the states. Step once before capture.")
                self._complete_state(param)
            for name in names:
                check_like(name, local(state[name]), grad, _STORED)
        if len(gradients) < len(group["params"]):  # a checkpoint must not depend on which ran
            for param in group["params"]:
                if param.requires_grad and not self.state[param]:
                    self._complete_state(param)

    def _from_scaler(self) -> dict[str, Tensor]:
        """The op's operands for what a `GradScaler` leaves on a capturable optimizer."""
        found_inf, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        operands = {}
        if isinstance(found_inf, Tensor):
            operands["skip"] = (found_inf != 0).int()
        if scale is not None:
            if self.use_decoupled_grad:
                raise RuntimeError("GradScaler looks for overflow in .grad, not .decoupled_grad.")
            operands["inv_scale"] = scale.double().reciprocal().float()
        return operands

    def _step_group(
        self, group: Group, gradients: list[tuple[Tensor, Tensor]], on_device: dict[str, Tensor]
    ) -> None:
        """An empty group counts its steps too, as it may have parameters on another rank."""
        if not (self.capturable and isinstance(group.get("step"), Tensor)):
            group["step"] = int(group.get("step", 0))
            if self.capturable:
                devices = (p.device for each in (group, *self.param_groups) for p in each["params"])
                device = next(devices, None)
                group["step"] = torch.full((1,), group["step"], dtype=torch.int32, device=device)
        skip = on_device.get("skip")
        group["step"] += 1 if skip is None else 1 - skip.to(group["step"].device)

        batches = defaultdict(list)
        for param, grad in gradients:
            batches[grad.device].append((param, grad))
        for device, batch in batches.items():
            self._update(batch, self._operands(group, device, on_device))

    def _operands(
        self, group: Group, device: torch.device, on_device: dict[str, Tensor]
    ) -> dict[str, Any]:
        operands = {name: group[name] for name in ("eps", "weight_decay", "bias_correction")}
        operands |= dict(zip(("beta1", "beta2"), group["betas"]), decoupled=self.adam_w_mode)
        operands |= {name: tensor.to(device).view(1) for name, tensor in on_device.items()}
        for name, dtype in (("lr", torch.float32), ("step", torch.int32)):
            operands[name] = group[name]
            if isinstance(group[name], Tensor):
                operands[f"device_{name}"] = one_number(name, group[name], dtype, device)
                operands[name] = 0
        return operands

    def _update(self, batch: list[tuple[Tensor, Tensor]], operands: dict[str, Any]) -> None:
        """Scaled states and quantized weights need their new amax before they can be stored. They
        are widened for one parameter at a time, which bounds the memory that this takes."""
        names, rows = self._names(), []
        for param, grad in batch:
            shard, state = local(param), self.state[param]
            states = {name: local(state[name]) for name in names}
            scaled = [name for name in names if states[name].dtype in SCALED]
            if not scaled and not isinstance(shard, QuantizedTensor):
                rows.append(_row(grad, shard, *states.values()))
                continue
            states |= {name: self.get_unscaled_state(param, name) for name in scaled}
            launch("adam", [_row(grad, shard, *states.values())], **operands)
            for name in scaled:
                self.set_scaled_state(param, name, states[name])
            if isinstance(shard, QuantizedTensor):
                quantizer = shard._quantizer or shard._default_quantizer()
                quantizer.update_quantized(states[_MASTER], shard, noop_flag=operands.get("skip"))
                torch.autograd.graph.increment_version(shard)
        launch("adam", rows, **operands)

    def _adopt_group(self, group: Group, params: list[Tensor], states: dict[Tensor, Any]) -> None:
        self._check_group(group)
        decoupled = group.pop("decoupled_weight_decay", self.adam_w_mode)
        if group["weight_decay"] and bool(decoupled) != bool(self.adam_w_mode):
            raise ValueError(
                f"The state dict has decoupled_weight_decay={decoupled}, "
                f"but adam_w_mode is {self.adam_w_mode}. Make them agree."
            )
        steps = {int(states[p]["step"]) for p in params if "step" in states.get(p, ())}
        if len(steps) > 1:
            message = f"A group's parameters have taken {sorted(steps)} steps."
            warnings.warn(f"{message} They all go on from the largest count.", stacklevel=2)
        if steps:
            group["step"] = max(steps)
        self._place_numbers(group, params)

    def _loaded_attributes(self, states: dict[Tensor, Any]) -> dict[str, Any]:
        """A master weight that is missing is taken from its parameter at the next step."""
        own: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)
        scales = {}
        for param, state in states.items():
            if any(v is not None for v in state.values()) and not state.keys() >= {*_MOMENTS}:
                raise ValueError(f"A saved state has {list(state)}, expected {list(_MOMENTS)}.")
            for name in self._names():
                if state.get(name) is not None:
                    values, scale_inv = self._as_stored(param, name, state[name])
                    own[param][name] = sharded_as(param, values)
                    if scale_inv is not None:
                        scales[param, name] = scale_inv
        return {"state": own, "_scales": scales}


def _row(grad: Tensor, param: Tensor, m: Tensor, v: Tensor, master: Tensor | None = None) -> Row:
    """The op's `grad`, `param`, moments, `copy` and `remainder`."""
    if master is None:
        return grad, param, m, v, None, None
    if master.dtype == torch.int16:
        return grad, param, m, v, None, master.view(torch.bfloat16)
    if isinstance(param, QuantizedTensor):
        return grad, master, m, v, None, None
    if param.dtype == torch.float32:  # it leads: in NVIDIA's checkpoints its master is stale
        return grad, param, m, v, master, None
    return grad, master, m, v, param, None
