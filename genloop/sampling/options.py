"""Defines the generation options, with a default and a validator for each."""

import difflib
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray

from genloop.text.messages import Media
from genloop.text.tool_calls.tools import ToolPolicy, json_copy, normalise_tool_choice, tool_schemas
from genloop_models.errors import ArgumentError
from genloop_models.media.clips import is_samples_and_rate

LogitsProcessor = Callable[[list[int], NDArray[np.float32]], NDArray[np.float32]]
# Takes an option's name and value. Returns the value to keep, or raises an error that names it.
Validator = Callable[[str, Any], Any]

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024

_SCHEMA_KEYWORDS = frozenset(
    """$ref additionalProperties allOf anyOf const enum exclusiveMaximum exclusiveMinimum format
    items maxItems maxLength maximum minItems minLength minimum multipleOf not oneOf pattern
    patternProperties prefixItems properties required type""".split()
)


def invalid_value_error(name: str, expected: str, value: object) -> ArgumentError:
    """Build the ArgumentError for an invalid value of the option `name`.

    `expected` describes the valid values, as in "True or False".
    """
    return ArgumentError(f"{name} must be {expected}, not {value!r:.60}.")


def validate_int(name: str, value: object, minimum: int = 0, maximum: int = (1 << 63) - 1) -> int:
    """Validate the option `name`, whose value must be an integer from `minimum` to `maximum`."""
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not minimum <= int(value) <= maximum
    ):
        span = f"from {minimum} to {maximum:,}" if maximum < 1 << 62 else f"of at least {minimum}"
        raise invalid_value_error(name, f"a whole number {span}", value)
    return int(value)


def _float_validator(minimum: float, maximum: float) -> Validator:
    def check(name: str, value: Any) -> float:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not (is_number and minimum <= value <= maximum):
            raise invalid_value_error(name, f"a number from {minimum:g} to {maximum:g}", value)
        return float(value)

    return check


def validate_bool(name: str, value: object) -> bool:
    """Validate the option `name`, whose value must be True or False."""
    if not isinstance(value, bool | np.bool_):
        raise invalid_value_error(name, "True or False", value)
    return bool(value)


def validate_str(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise invalid_value_error(name, "text", value)
    return value


def _validate_logit_bias(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise invalid_value_error(name, "a mapping from token ids to numbers", value)
    bias = {}
    for token, amount in value.items():
        # JSON's keys are always strings.
        is_digits = isinstance(token, str) and token.isdecimal() and len(token) < 19
        token_id = validate_int(f"Each id in {name}", int(token) if is_digits else token)
        is_ban = isinstance(amount, float) and amount == -math.inf
        bias[token_id] = (
            -math.inf if is_ban else _float_validator(-1e30, 1e30)(f"{name}[{token}]", amount)
        )
    return bias


def _validate_stop_strings(name: str, value: object) -> tuple[str, ...]:
    stops = tuple(value) if isinstance(value, list | tuple | set) else (value,)
    if len(stops) > MAX_STOPS or not all(
        isinstance(s, str) and 0 < len(s) <= MAX_STOP_LENGTH for s in stops
    ):
        expected = f"up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters"
        raise invalid_value_error(name, expected, value)
    return stops


def _validate_stop_ids(name: str, value: object) -> tuple[int, ...]:
    if not isinstance(value, list | tuple | set) or len(value) > MAX_STOPS:
        raise invalid_value_error(name, f"a list of up to {MAX_STOPS} token ids", value)
    return tuple(validate_int(f"Each of {name}", token) for token in value)


def _validate_template_kwargs(name: str, value: object) -> Any:
    if not isinstance(value, Mapping):
        raise invalid_value_error(name, "a mapping from names to JSON values", value)
    if taken := [key for key in ("messages", "tools") if key in value]:
        raise ArgumentError(f"{name} cannot set {taken[0]}. Give them in their own place.")
    validate_bool("add_generation_prompt", value.get("add_generation_prompt", True))
    return json_copy(value, name)


def _normalise_media(name: str, value: Any) -> tuple[Any, ...]:
    """Normalise the value of the `images` or `audio` option to a tuple.

    An `(array, sample rate)` pair counts as a single audio clip.
    """
    is_several = isinstance(value, list | tuple) and not is_samples_and_rate(value)
    return tuple(value) if is_several else (value,)


def _validate_processors(name: str, value: object) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple) or not all(map(callable, value)):
        raise invalid_value_error(name, "a list of functions (token_ids, logits) -> logits", value)
    return tuple(value)


def _validate_json_schema(name: str, value: Any) -> Any:
    """Return a JSON schema, given either a schema or a Python type that Pydantic can describe."""
    if not isinstance(schema := value, Mapping):
        from genloop.text.tool_calls.functions import type_schema  # Pydantic is slow to import.

        return json_copy(type_schema(value, name), name)
    if isinstance(schema.get("schema"), Mapping) and _SCHEMA_KEYWORDS.isdisjoint(schema):
        schema = schema["schema"]  # OpenAI's response_format wraps a schema like this.
    if schema and _SCHEMA_KEYWORDS.isdisjoint(schema):
        expected = 'a JSON schema that constrains something, with "type" for one'
        raise invalid_value_error(name, expected, schema)
    return json_copy(schema, name)


_validate_num_logprobs = partial(validate_int, maximum=1 << 20)


def field_validators(options_class: type) -> dict[str, Validator]:
    """Return the validator of each field of the dataclass `options_class`, by field name.

    A field declares its validator as `Annotated[type, validator]`. Other fields are left out.
    """
    hints = get_type_hints(options_class, include_extras=True)
    return {
        name: get_args(hint)[1] for name, hint in hints.items() if get_origin(hint) is Annotated
    }


@dataclass(frozen=True)
class RequestOptions:
    """The validated options of one generation request.

    `GenerationOptions` documents the fields. Each field is annotated with a validator, which
    `with_overrides` applies to a caller's value.
    """

    max_new_tokens: Annotated[int | None, validate_int] = None
    min_new_tokens: Annotated[int, validate_int] = 0
    timeout: Annotated[float | None, _float_validator(0, 1e9)] = None
    temperature: Annotated[float, _float_validator(0, 1e9)] = 0.0
    top_k: Annotated[int, validate_int] = 0
    top_p: Annotated[float, _float_validator(0, 1)] = 1.0
    min_p: Annotated[float, _float_validator(0, 1)] = 0.0
    repetition_penalty: Annotated[float, _float_validator(1e-6, 1e9)] = 1.0
    presence_penalty: Annotated[float, _float_validator(-1e9, 1e9)] = 0.0
    frequency_penalty: Annotated[float, _float_validator(-1e9, 1e9)] = 0.0
    logit_bias: Annotated[Mapping[int, float], _validate_logit_bias] = field(default_factory=dict)
    seed: Annotated[int | None, partial(validate_int, maximum=(1 << 64) - 1)] = None
    stop: Annotated[Sequence[str], _validate_stop_strings] = ()
    stop_token_ids: Annotated[Sequence[int], _validate_stop_ids] = ()
    ignore_eos: Annotated[bool, validate_bool] = False
    logprobs: Annotated[int | None, _validate_num_logprobs] = None
    prompt_logprobs: Annotated[int | None, _validate_num_logprobs] = None
    logits_processors: Annotated[Sequence[LogitsProcessor], _validate_processors] = ()
    system: Annotated[str | None, validate_str] = None
    thinking: Annotated[bool | None, validate_bool] = None
    tools: Annotated[Sequence[dict[str, Any]], lambda _, value: tool_schemas(value)] = ()
    tool_choice: Annotated[str | dict[str, Any], lambda _, value: normalise_tool_choice(value)] = (
        "auto"
    )
    parallel_tool_calls: Annotated[bool, validate_bool] = True
    json_schema: Annotated[dict[str, Any] | None, _validate_json_schema] = None
    regex: Annotated[str | None, validate_str] = None
    grammar: Annotated[str | None, validate_str] = None
    images: Annotated[Sequence[Any], _normalise_media] = ()
    audio: Annotated[Sequence[Any], _normalise_media] = ()
    # `Runtime.resolve_options` checks this, and replaces a draft model or None with a `Proposer`.
    speculate: Annotated[object, lambda _, value: value] = None
    cache_salt: Annotated[str | None, validate_str] = field(default=None, repr=False)
    raw: Annotated[bool, validate_bool] = False
    allow_special_tokens: Annotated[bool, validate_bool] = False
    continue_final_message: Annotated[bool, validate_bool] = False
    chat_template_kwargs: Annotated[Mapping[str, Any], _validate_template_kwargs] = field(
        default_factory=dict
    )

    @property
    def media(self) -> list[Media]:
        images = [Media("image", source) for source in self.images]
        return images + [Media("audio", source) for source in self.audio]

    @property
    def tool_use(self) -> ToolPolicy:
        return ToolPolicy.from_options(self.tools, self.tool_choice, self.parallel_tool_calls)

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1 or self.top_p == 0

    @property
    def is_constrained(self) -> bool:
        """Whether decoding must follow a grammar.

        That is the case with `json_schema`, `regex`, `grammar` or a required tool call.
        """
        return self.has_response_format or self.tool_use.is_required

    @property
    def has_response_format(self) -> bool:
        """Whether the completion must follow a JSON schema, a regex or a grammar."""
        return any(rule is not None for rule in (self.json_schema, self.regex, self.grammar))

    def with_overrides(
        self, overrides: Mapping[str, Any], vocab_size: int = 1 << 62
    ) -> "RequestOptions":
        """Return a copy of these options, overridden by the values in `overrides`.

        Each given value is validated first. A value of None is ignored. Token ids must be below
        `vocab_size`, which can be left out if no model is loaded yet.
        """
        for name in overrides.keys() - _VALIDATORS.keys():
            close = difflib.get_close_matches(str(name), OPTION_NAMES, 1)
            names = ", ".join(OPTION_NAMES)
            advice = f"Did you mean {close[0]}?" if close else f"The options are {names}."
            raise ArgumentError(f"{name!r:.60} is not an option. {advice}")
        checked = {k: _VALIDATORS[k](k, v) for k, v in overrides.items() if v is not None}
        options = replace(self, **checked)
        for name in ("logit_bias", "stop_token_ids"):
            if outside := [token for token in getattr(options, name) if token >= vocab_size]:
                raise ArgumentError(f"{name} names {outside[0]}; ids run to {vocab_size - 1}.")
        least, most = options.min_new_tokens, options.max_new_tokens
        if most is not None and least > most:
            if ("min_new_tokens" in checked) == ("max_new_tokens" in checked):
                raise ArgumentError(
                    f"min_new_tokens is {least}, which is more than max_new_tokens, {most}."
                )
            # Only one of the two was given, and it overrules the default of the other.
            limit = least if "min_new_tokens" in checked else most
            options = replace(options, min_new_tokens=limit, max_new_tokens=limit)
        if options.tool_use.is_required and options.raw:
            raise ArgumentError("tool_choice cannot require a call with raw, which reads none.")
        if options.system and options.raw:
            raise ArgumentError("system needs the chat template, which raw leaves out.")
        if (options.json_schema, options.regex, options.grammar).count(None) < 2:
            raise ArgumentError("Give only one of json_schema, regex and grammar.")
        return options


_VALIDATORS = field_validators(RequestOptions)
OPTION_NAMES = list(_VALIDATORS)
