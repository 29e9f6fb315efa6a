"""Recipes: how the inputs, weights and gradients of matrix products are quantized."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import KW_ONLY, InitVar, dataclass
from enum import Enum
from typing import Any, NamedTuple

from .._checks import check_choice, check_size
from .._formats import PLAIN, Cast, Fp4Cast, Fp8, Scaling
from .._policy import Factory, History, Policy, intern

__all__ = [
    "CustomRecipe",
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "MMParams",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "QParams",
    "Recipe",
]

_BACKWARD_OVERRIDE = os.getenv("NVTE_BACKWARD_OVERRIDE") or None


class _FormatHelper(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(Enum):
    """The encodings to use. HYBRID is E4M3 forward and E5M2 for gradients.

    The values are the OCP maxima. A card with FNUZ formats uses those, whose E4M3 ends at 240.
    """

    E2M1 = _FormatHelper(6, 6)
    E4M3 = _FormatHelper(448, 448)
    E5M2 = _FormatHelper(57344, 57344)
    HYBRID = _FormatHelper(448, 57344)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return Format, (self.value,)  # some Pythons pickle a getattr call, which readers refuse


@dataclass(frozen=True)
class MMParams:
    """Options of one GEMM. Without the split accumulator, FP8 sums may be kept less exactly."""

    use_split_accumulator: bool = True
    _is_open = False  # nobody chose it, so JAX may follow its own default


@dataclass(frozen=True)
class QParams:
    """Options for quantizing one tensor. The last three are FP4's, and FP8 recipes refuse them."""

    power_2_scale: bool = False
    amax_epsilon: float = 0.0
    random_hadamard_transform: bool = False
    stochastic_rounding: bool = False
    fp4_2d_quantization: bool = False


_EXACT, _FAST = MMParams(use_split_accumulator=True), MMParams(use_split_accumulator=False)
_OPEN = MMParams(use_split_accumulator=True)
object.__setattr__(_OPEN, "_is_open", True)
_QUANTIZED = ("fp8_quant_fwd_inp", "fp8_quant_fwd_weight", "fp8_quant_bwd_grad")
_FP4_QUANTIZED = ("fp4_quant_fwd_inp", "fp4_quant_fwd_weight", "fp4_quant_bwd_grad")


class Recipe:
    """The base of recipes. A field is checked when it is set, and counts from the next autocast."""

    fp8_format: Format
    fp8_dpa: bool
    fp8_mha: bool
    backward_override: str | None
    _policy: Policy

    @classmethod
    def delayed(cls) -> bool:
        return issubclass(cls, DelayedScaling)

    @classmethod
    def float8_current_scaling(cls) -> bool:
        return issubclass(cls, Float8CurrentScaling)

    @classmethod
    def float8_per_tensor_scaling(cls) -> bool:
        return cls.delayed() or cls.float8_current_scaling()

    @classmethod
    def float8_block_scaling(cls) -> bool:
        return issubclass(cls, Float8BlockScaling)

    @classmethod
    def mxfp8(cls) -> bool:
        return issubclass(cls, MXFP8BlockScaling)

    @classmethod
    def nvfp4(cls) -> bool:
        return issubclass(cls, NVFP4BlockScaling)

    @classmethod
    def custom(cls) -> bool:
        return issubclass(cls, CustomRecipe)

    def __post_init__(self) -> None:
        check_choice("fp8_format", self.fp8_format, (Format.E4M3, Format.HYBRID))
        overrides = (None,) if self.delayed() else (None, "high_precision", "dequantized")
        check_choice("backward_override", self.backward_override, overrides)
        casts = (self._cast(role) for role in range(3))
        fast = tuple(not gemm.use_split_accumulator for gemm in self._gemms())
        attention = bool(self.fp8_dpa or self.fp8_mha)
        rest = (self._history(), self.backward_override, attention, *self._beyond_fp8())
        self.__dict__["_policy"] = intern(*casts, fast, *rest)

    def __setattr__(self, name: str, value: object) -> None:
        if "_policy" not in self.__dict__:
            return super().__setattr__(name, value)
        changed = object.__new__(type(self))  # a refused value leaves this recipe as it was
        changed.__setstate__({**self.__dict__, name: value})
        return self.__dict__.update(changed.__dict__)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_policy"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        Recipe.__post_init__(self)

    def _format(self, role: int) -> Fp8:
        return Fp8.E5M2 if role == 2 and self.fp8_format is Format.HYBRID else Fp8.E4M3

    def _cast(self, role: int) -> Cast:
        """For the input (0), the weight (1) or the output gradient (2)."""
        raise TypeError("Recipe is a base class. Use DelayedScaling or another of its subclasses.")

    def _gemms(self) -> tuple[MMParams, MMParams, MMParams]:
        return _EXACT, _EXACT, _EXACT

    def _history(self) -> History | None:
        return None

    def _beyond_fp8(self) -> tuple[Any, ...]:
        """The optional fields of its policy."""
        return ()


class _MeasuredRecipe(Recipe):
    """A recipe whose float32 scales come from the values at hand.

    Assign a `QParams` to `fp8_quant_fwd_inp`, `fp8_quant_fwd_weight` or `fp8_quant_bwd_grad` to
    treat that tensor differently.
    """

    fp8_gemm_fprop: MMParams
    fp8_gemm_dgrad: MMParams
    fp8_gemm_wgrad: MMParams

    def __getattr__(self, name: str) -> QParams:
        if name not in _QUANTIZED:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return QParams(power_2_scale=self._powers_of_two())

    def _powers_of_two(self) -> bool:
        raise NotImplementedError

    def _measured(self, role: int, scaling: Scaling) -> Cast:
        name = _QUANTIZED[role]
        params = getattr(self, name)
        if not isinstance(params, QParams) or not params.amax_epsilon >= 0:
            raise ValueError(f"{name} is {params!r}, expected QParams with amax_epsilon >= 0.")
        if params != QParams(params.power_2_scale, params.amax_epsilon):
            raise ValueError(f"{name} sets an FP4 option, which an FP8 recipe cannot honour.")
        return Cast(scaling, self._format(role), bool(params.power_2_scale), params.amax_epsilon)

    def _gemms(self) -> tuple[MMParams, MMParams, MMParams]:
        for name in ("fp8_gemm_fprop", "fp8_gemm_dgrad", "fp8_gemm_wgrad"):
            check_choice(name, getattr(self, name), (_EXACT, _FAST))
        return self.fp8_gemm_fprop, self.fp8_gemm_dgrad, self.fp8_gemm_wgrad


@dataclass
class DelayedScaling(Recipe):
    """One scale for each tensor, from the amaxes of earlier steps: `max / amax / 2**margin`.

    `amax_compute_algo` is "max", "most_recent" or a function of the [length, slots] history.
    `scaling_factor_compute_algo(amax, old_scale, fp8_max, recipe)` replaces the formula.
    `reduce_amax` takes the maximum over the `amax_reduction_group` of `autocast`.
    The keyword-only arguments have no effect; training frameworks still pass them.
    """

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str | Callable[..., Any] = "max"
    scaling_factor_compute_algo: Callable[..., Any] | None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = _BACKWARD_OVERRIDE
    _: KW_ONLY
    interval: InitVar[object] = None
    override_linear_precision: InitVar[object] = None
    device: InitVar[object] = None
    params_dtype: InitVar[object] = None

    def __post_init__(self, *_obsolete: object) -> None:
        super().__post_init__()

    def _cast(self, role: int) -> Cast:
        return Cast(Scaling.TENSOR, self._format(role))

    def _gemms(self) -> tuple[MMParams, MMParams, MMParams]:
        return _FAST, _OPEN, _OPEN

    def _history(self) -> History:
        check_size("amax_history_len", self.amax_history_len)
        if not isinstance(self.margin, int | float) or not abs(self.margin) < 64:
            raise ValueError(f"margin is {self.margin!r}, expected a number between -64 and 64.")
        if not callable(self.amax_compute_algo):
            check_choice("amax_compute_algo", self.amax_compute_algo, ("max", "most_recent"))
        formula = self.scaling_factor_compute_algo
        if formula is not None and not callable(formula):
            raise TypeError(f"scaling_factor_compute_algo is {formula!r}, expected a function.")
        return History(
            self.amax_history_len, self.margin, self.amax_compute_algo, formula, self.reduce_amax
        )


@dataclass
class Float8CurrentScaling(_MeasuredRecipe):
    """One scale for each tensor, from its own amax. Keeps no state, and reads each tensor twice."""

    use_power_2_scales: bool = os.getenv("NVTE_FP8_CURRENT_SCALING_POWER_2_SCALES") == "1"
    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams = _FAST
    fp8_gemm_dgrad: MMParams = _OPEN
    fp8_gemm_wgrad: MMParams = _OPEN
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = _BACKWARD_OVERRIDE

    def _powers_of_two(self) -> bool:
        return self.use_power_2_scales

    def _cast(self, role: int) -> Cast:
        return self._measured(role, Scaling.CURRENT)


@dataclass
class Float8BlockScaling(_MeasuredRecipe):
    """A scale for each 1 x 128 (dim 1) or 128 x 128 (dim 2) block.

    Scales are powers of two unless `use_f32_scales`.
    """

    use_f32_scales: bool = os.getenv("NVTE_FP8_BLOCK_SCALING_FP32_SCALES") == "1"
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_gemm_fprop: MMParams = _EXACT
    fp8_gemm_dgrad: MMParams = _EXACT
    fp8_gemm_wgrad: MMParams = _EXACT
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = _BACKWARD_OVERRIDE

    def _powers_of_two(self) -> bool:
        return not self.use_f32_scales

    def _cast(self, role: int) -> Cast:
        name = ("x_block_scaling_dim", "w_block_scaling_dim", "grad_block_scaling_dim")[role]
        check_choice(name, getattr(self, name), (1, 2))
        square = getattr(self, name) == 2
        return self._measured(role, Scaling.BLOCK_2D if square else Scaling.BLOCK_1D)


@dataclass
class MXFP8BlockScaling(Recipe):
    """A power-of-two scale, rounded up, for each 32 values (OCP microscaling).

    `enable_2d_quantization` gives weights one scale for 32 x 32 values. `margin` must be 0.
    """

    margin: int = 0
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = _BACKWARD_OVERRIDE
    enable_2d_quantization: bool = False

    def _cast(self, role: int) -> Cast:
        check_choice("margin", self.margin, (0,))
        square = role == 1 and self.enable_2d_quantization
        return Cast(Scaling.MX_2D if square else Scaling.MX_1D, self._format(role))


_SCOPES = {"none": (), "activations": (0,), "weights": (1,), "all": (0, 1)}


@dataclass
class NVFP4BlockScaling(Recipe):
    """4-bit values, with an E4M3 scale for each 16 and a float32 one for the tensor. PyTorch only.

    The results are exact on every device, but it is slower than bfloat16: no FP4 GEMM is used.

    Weights are scaled by 16 x 16 blocks, gradients are rounded stochastically, and the factors of
    the weight's gradient take a random Hadamard transform; `disable_*` turn these off. So does a
    `QParams` assigned to `fp4_quant_fwd_inp`, `fp4_quant_fwd_weight` or `fp4_quant_bwd_grad`.
    `row_scaled_activation` gives each row of an input a float32 scale. In the tensors that
    `nvfp4_4over6` names ("weights", "activations", "all"), a block's amax becomes 4 or 6, whichever
    has the smaller `nvfp4_4over6_err_mode`; `nvfp4_4over6_e4m3_use_256` says in which of those the
    scales leave room for that.
    """

    disable_rht: bool = os.getenv("NVTE_NVFP4_DISABLE_RHT") == "1"
    disable_stochastic_rounding: bool = os.getenv("NVTE_NVFP4_DISABLE_STOCHASTIC_ROUNDING") == "1"
    disable_2d_quantization: bool = os.getenv("NVTE_NVFP4_DISABLE_2D_QUANTIZATION") == "1"
    row_scaled_activation: bool = False
    nvfp4_4over6: str = "none"
    nvfp4_4over6_e4m3_use_256: str = "all"
    nvfp4_4over6_err_mode: str = "MAE"
    fp4_format: Format = Format.E2M1
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = _BACKWARD_OVERRIDE

    def __getattr__(self, name: str) -> QParams:
        if name not in _FP4_QUANTIZED:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        role = _FP4_QUANTIZED.index(name)
        return QParams(
            random_hadamard_transform=role != 1 and not self.disable_rht,
            stochastic_rounding=role == 2 and not self.disable_stochastic_rounding,
            fp4_2d_quantization=role == 1 and not self.disable_2d_quantization,
        )

    def _cast(self, role: int) -> Cast:
        return PLAIN

    def _fp4_cast(self, role: int) -> Fp4Cast:
        name = _FP4_QUANTIZED[role]
        params = getattr(self, name)
        if not isinstance(params, QParams) or params.power_2_scale or params.amax_epsilon:
            raise ValueError(f"{name} is {params!r}, expected QParams with only FP4 options.")
        by_row = role == 0 and bool(self.row_scaled_activation)
        if by_row and params.fp4_2d_quantization:
            raise ValueError(f"row_scaled_activation is set, but {name} has 16 x 16 blocks.")
        chooses = role in _SCOPES[self.nvfp4_4over6]
        return Fp4Cast(
            square=bool(params.fp4_2d_quantization),
            stochastic=bool(params.stochastic_rounding),
            hadamard=bool(params.random_hadamard_transform),
            by_row=by_row,
            four_or_six=self.nvfp4_4over6_err_mode if chooses else None,
            largest_scale=256
            if chooses and role in _SCOPES[self.nvfp4_4over6_e4m3_use_256]
            else 448,
        )

    def _beyond_fp8(self) -> tuple[Any, ...]:
        check_choice("fp4_format", self.fp4_format, (Format.E2M1,))
        check_choice("fp8_format", self.fp8_format, (Format.E4M3,))
        check_choice("nvfp4_4over6", self.nvfp4_4over6, _SCOPES)
        check_choice("nvfp4_4over6_e4m3_use_256", self.nvfp4_4over6_e4m3_use_256, _SCOPES)
        check_choice("nvfp4_4over6_err_mode", self.nvfp4_4over6_err_mode, ("MAE", "MSE"))
        return (tuple(self._fp4_cast(role) for role in range(3)),)


@dataclass
class CustomRecipe(Recipe):
    """`qfactory(role)` chooses how each tensor of each linear layer is quantized. PyTorch only.

    It gets a `QuantizerRole`, and returns a `Quantizer` or a `DelayedScalingRequest`. Its answers
    are kept, so they must depend on the role alone. `quantization_alignment` is the default of
    `Fp8Padding`. `fp8_format` has no effect; training frameworks read it.
    """

    qfactory: Callable[..., Any]
    fp8_format: Format = Format.HYBRID
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = _BACKWARD_OVERRIDE
    quantization_alignment: int = 128

    def _cast(self, role: int) -> Cast:
        return PLAIN

    def _beyond_fp8(self) -> tuple[Any, ...]:
        if not callable(self.qfactory):
            raise TypeError(f"qfactory is {self.qfactory!r}, expected a function of a role.")
        check_size("quantization_alignment", self.quantization_alignment)
        return (), Factory(self.qfactory, self.quantization_alignment)
