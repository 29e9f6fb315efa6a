"""The activation stage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...common._activations import ACTIVATIONS
from ...common._checks import check_choice
from ...common._op_table import Activation
from .operand import Operand
from .run import Run
from .stage import Saved, Stage, Step


@dataclass(frozen=True)
class Activate(Stage):
    """The fields are the activation attributes of the op table."""

    kind: Activation
    gated: bool
    alpha: float
    limit: float
    offset: float
    taped = True

    def output_width(self, width: int) -> int:
        return width // 2 if self.gated else width

    def attributes(self) -> tuple[Any, ...]:
        return self.kind, self.gated, self.alpha, self.limit, self.offset

    def plan(self, step: Step) -> None:
        step.own = self.attributes()

    def forward(
        self, run: Run, step: Step, x: Operand, parameters: Sequence[Any]
    ) -> tuple[Operand, Saved]:
        y, sink = run.sink(x.plain, (*x.shape[:-1], self.output_width(step.width)), step.y)
        run.ops.activation_forward(x.plain, *step.own, *sink)
        return y, (x.plain,)

    def backward(
        self, run: Run, step: Step, dy: Operand, saved: list[Any]
    ) -> tuple[Any, Sequence[Any]]:
        if (x := saved.pop()) is None:  # the next stage has done it. See remade.py
            return dy, ()
        dx, sink = run.sink(x, x.shape, step.dx)
        run.ops.activation_backward(dy.plain, x, *step.own, *sink)
        return dx, ()


_CLAMP_FIELDS = {"limit": "limit", "alpha": "alpha", "glu_linear_offset": "offset"}


def activation_stage(name: str, params: Mapping[str, float] | None) -> Activate:
    check_choice("activation", name, ACTIVATIONS)
    if not params:
        return Activate(*ACTIVATIONS[name])
    if name != "clamped_swiglu":
        raise ValueError(f"activation_params is {params!r}, but {name!r} takes no parameters.")
    for key in params:
        check_choice("A key of activation_params", key, _CLAMP_FIELDS)
    fields: dict[str, Any] = {_CLAMP_FIELDS[key]: float(value) for key, value in params.items()}
    stage = Activate(*ACTIVATIONS[name]._replace(**fields))
    if not stage.limit > 0:
        raise ValueError(f"activation_params has the limit {stage.limit}, expected one above 0.")
    return stage
