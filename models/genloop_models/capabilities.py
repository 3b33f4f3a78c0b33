"""What an execution provider can run, as data. Rewrites and conversion choose from it."""

from dataclasses import dataclass
from typing import Literal

Precision = Literal["fp32", "fp16", "int8", "int4"]


@dataclass(frozen=True)
class Rule:
    """A use of an operator that a provider rejects or silently miscomputes.

    Operators of the `com.microsoft` domain are written `com.microsoft.Name`. The rule is broken
    by an `attribute` whose value is not in `allowed`, by using `input` or `output` (positions),
    or, where `input_types` is given, by an `input` of one of those ONNX element types.
    """

    operator: str
    consequence: str
    attribute: str | None = None
    allowed: tuple[int | float | str, ...] = ()
    default: int | float | str | None = None  # The attribute's value where a node omits it.
    input: int | None = None
    input_types: tuple[str, ...] = ()
    output: int | None = None


@dataclass(frozen=True)
class Capabilities:
    name: str
    dtypes: frozenset[str] = frozenset({"float32", "float16"})
    # Conversion: the type of activations beside quantised weights, and the default precision.
    activations: Literal["float32", "float16"] = "float32"
    default_precision: Precision = "fp32"
    # Every operator that it runs, for a provider that takes the whole graph or nothing.
    operators: frozenset[str] | None = None
    rules: tuple[Rule, ...] = ()
