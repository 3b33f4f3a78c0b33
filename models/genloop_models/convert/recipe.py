"""Everything about a precision and a provider that changes the converted package."""

from dataclasses import dataclass
from typing import Literal, get_args

from genloop_models.capabilities import Capabilities, ExpertKernel, Precision
from genloop_models.errors import ArgumentError


@dataclass(frozen=True)
class Recipe:
    precision: Precision
    dtype: Literal["float32", "float16"]  # Of activations, and of weights that stay floats.
    experts: ExpertKernel
    has_attention: bool  # Whether the provider runs ONNX's `Attention`.

    @classmethod
    def choose(cls, precision: Precision, target: Capabilities) -> "Recipe":
        if precision not in get_args(Precision):
            raise ArgumentError(
                f"The precision must be one of {', '.join(get_args(Precision))}, not {precision!r}."
            )
        dtype = target.activations
        if precision in ("fp32", "fp16"):
            dtype = "float32" if precision == "fp32" else "float16"
        if dtype not in target.dtypes:
            raise ArgumentError(
                f"The {target.name} provider cannot compute in {dtype}. Choose another precision, "
                f"such as {target.default_precision}."
            )
        return cls(precision, dtype, target.experts, _runs(target, "Attention"))

    @property
    def bits(self) -> int | None:
        return {"int8": 8, "int4": 4}.get(self.precision)


def _runs(target: Capabilities, operator: str) -> bool:
    banned = {rule.operator for rule in target.rules if rule.condition == "being used"}
    return operator not in banned and (target.operators is None or operator in target.operators)
