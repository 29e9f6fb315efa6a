"""`CustomRecipe`: what its factory says of a module, as a policy."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...common import _policy
from ...common._formats import PLAIN, Cast, Fp8, Scaling
from ...common._policy import Policy
from ...common.recipe import DelayedScaling, Format
from .._collectives import group_of
from .._tracing import assume_constant
from .region import Frame

_TENSORS = ("input", "weight", "grad_output")
_MOST_KEPT = 4


@dataclass(frozen=True)
class QuantizerRole:
    """What the factory of a `CustomRecipe` is asked about.

    `module_type` is "linear" or "grouped_linear", and `tensor_type` "input", "weight" or
    "grad_output". `name` is the module's, with ".fc1" or ".fc2" for the two layers of an MLP.
    """

    module_type: str = ""
    tensor_type: str = ""
    name: str = ""

    def __str__(self) -> str:
        given = ", ".join(f"{key}={value}" for key, value in vars(self).items() if value)
        return f"QuantizerRole({given})"


@dataclass(frozen=True)
class QuantizerRequest:
    """The base of what a factory returns for a quantizer whose state the module is to keep."""


@dataclass(frozen=True)
class DelayedScalingRequest(QuantizerRequest):
    """Asks for delayed scaling, with `DelayedScaling`'s options. One module's must be equal."""

    fp8_format: Format = Format.HYBRID
    margin: int = 0
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[..., Any] = "max"
    scaling_factor_compute_algo: Callable[..., Any] | None = None
    reduce_amax: bool = True


def _delayed(request: DelayedScalingRequest) -> Policy:
    return DelayedScaling(**vars(request), backward_override=None)._policy


def _rounding(answer: Any, role: QuantizerRole) -> Any:
    """A cast, if that says all there is to the answer; else the quantizer."""
    if isinstance(answer, DelayedScalingRequest):
        return _delayed(answer).casts[_TENSORS.index(role.tensor_type)]
    if not (callable(answer) and hasattr(answer, "set_usage")):
        raise TypeError(
            f"qfactory returned {answer!r} for {role}, expected a Quantizer or a "
            "DelayedScalingRequest. For no quantization, return an IdentityQuantizer."
        )
    if hasattr(answer, "qgemm"):
        raise NotImplementedError(
            f"qfactory returned a {type(answer).__name__} with a qgemm method, which would not be "
            "called. Remove it: the dequantized values are multiplied."
        )
    # A subclass may behave differently.
    cast = answer._as_cast() if "_as_cast" in vars(type(answer)) else None
    return answer if cast is None else cast


def _gemm_policy(casts: Sequence[Any], recipe: Policy, history: _policy.History | None) -> Policy:
    rest = (history, recipe.backward_override, recipe.fp8_attention)
    families = {cast.scaling.family if isinstance(cast, Cast) else None for cast in casts}
    if families in ({"tensor"}, {"block"}, {"mx"}) and {c.format for c in casts[:2]} == {Fp8.E4M3}:
        return _policy.intern(*casts, (families == {"tensor"}, False, False), *rest)
    fields = (PLAIN, PLAIN, PLAIN, (False,) * 3, *rest, tuple(casts))
    if all(isinstance(cast, tuple) for cast in casts):
        return _policy.intern(*fields)
    return Policy("", *fields)


def _ask(recipe: Policy, kind: str, names: tuple[str, ...]) -> Policy:
    assert recipe.factory is not None
    roles = [QuantizerRole(kind, tensor, name) for name in names for tensor in _TENSORS]
    with torch.inference_mode(False):  # what a quantizer keeps outlives an evaluation
        answers = [recipe.factory.function(role) for role in roles]
    casts = [_rounding(answer, role) for answer, role in zip(answers, roles)]
    delayed = {_delayed(a) for a in answers if isinstance(a, DelayedScalingRequest)}
    if len(delayed) > 1:
        raise ValueError(f"qfactory returned unequal DelayedScalingRequests for {names[0]!r}.")
    if delayed and recipe.backward_override is not None:
        raise ValueError("backward_override is set, which a DelayedScalingRequest does not allow.")
    whole = delayed.pop() if delayed else replace(recipe, factory=None)
    gemms = [_gemm_policy(casts[i : i + 3], recipe, whole.history) for i in range(0, len(casts), 3)]
    scalings = {getattr(cast, "scaling", None) for cast in casts}
    if len(set(gemms)) == 1 and (whole.history is None or scalings == {Scaling.TENSOR}):
        return gemms[0]
    key = repr([gemm.key for gemm in gemms]) if all(gemm.key for gemm in gemms) else ""
    mixed = replace(whole, key=key, per_gemm=tuple(gemms), fp8_attention=recipe.fp8_attention)
    return _policy.BY_KEY.setdefault(key, mixed) if key else mixed


def keep(kept: dict[Any, Any], key: Any, answers: Any) -> None:
    """Quantizers may have state, which must outlive an evaluation under another recipe. But a
    program may also make a factory for each step, so only the last few to be used stay."""
    kept.pop(key, None)
    kept[key] = answers
    if len(kept) > _MOST_KEPT:
        del kept[next(iter(kept))]


def _resolved(recipe: Policy, kind: str, names: tuple[str, ...], own: dict[Any, Policy]) -> Policy:
    """Plain data is shared by all modules of these names. Quantizers stay in a module's `own`."""
    assert recipe.factory is not None
    shared, key = recipe.factory.policies, (recipe, kind, names)
    policy = shared.get(key) or own.get(key) or _ask(*key)
    if policy.key:
        shared[key] = policy
    else:
        keep(own, key, policy)
    return policy


def frame_with(frame: Frame, policy: Policy) -> Frame:
    frame = copy.copy(frame)
    shares = policy.history is not None and policy.history.reduce
    frame.policy, frame.group = policy, group_of(frame.process_group) if shares else None
    return frame


def resolved(frame: Frame, scaler: Any, kind: str, names: tuple[str, ...]) -> Frame:
    """For a frame whose policy has a factory: the one for a chain with GEMMs of these names."""
    assert frame.policy is not None
    return frame_with(frame, _resolved(frame.policy, kind, names, scaler.custom))


def resolved_key(recipe_key: str, kind: str, names: tuple[str, ...]) -> str:
    """For compiled code: the key of that policy, or "" if it must run outside the graph."""
    policy = _resolved(_policy.BY_KEY[recipe_key], kind, names, {})
    return policy.key if policy.is_uniform or kind == "linear" else ""


assume_constant(resolved_key)
