"""The options of a generation, checked once."""

import difflib
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.text.messages import Media
from genloop.text.tool_calls.tools import ToolUse, checked_tool_choice, json_copy, tool_schemas
from genloop_models.errors import ArgumentError
from genloop_models.media.clips import is_samples_and_rate

LogitsProcessor = Callable[[list[int], NDArray[np.float32]], NDArray[np.float32]]

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024

_SCHEMA_KEYWORDS = frozenset(
    """$ref additionalProperties allOf anyOf const enum exclusiveMaximum exclusiveMinimum format
    items maxItems maxLength maximum minItems minLength minimum multipleOf not oneOf pattern
    patternProperties prefixItems properties required type""".split()
)


@dataclass(frozen=True)
class Options:
    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    timeout: float | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logits_processors: Sequence[LogitsProcessor] = ()
    system: str | None = None
    thinking: bool | None = None
    tools: Sequence[dict[str, Any]] = ()
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    grammar: str | None = None
    images: Sequence[Any] = ()
    audio: Sequence[Any] = ()
    speculate: Any = None
    cache_salt: str | None = field(default=None, repr=False)
    raw: bool = False
    allow_special_tokens: bool = False
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def media(self) -> list[Media]:
        images = [Media("image", source) for source in self.images]
        return images + [Media("audio", source) for source in self.audio]

    @property
    def tool_use(self) -> ToolUse:
        return ToolUse.of(self.tools, self.tool_choice, self.parallel_tool_calls)

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1 or self.top_p == 0

    @property
    def is_constrained(self) -> bool:
        return self.has_format or self.tool_use.is_required

    @property
    def has_format(self) -> bool:
        return any(rule is not None for rule in (self.json_schema, self.regex, self.grammar))

    def updated(self, given: Mapping[str, Any], vocab_size: int) -> "Options":
        """These options with others laid over them. None means "not given"."""
        for name in given.keys() - _CHECKS.keys():
            close = difflib.get_close_matches(str(name), NAMES, 1)
            advice = (
                f"Did you mean {close[0]}?" if close else f"The options are {', '.join(NAMES)}."
            )
            raise ArgumentError(f"{name!r:.60} is not an option. {advice}")
        checked = {k: _CHECKS[k](k, value) for k, value in given.items() if value is not None}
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
            # The one that was given overrules the other, which is a default.
            limit = least if "min_new_tokens" in checked else most
            options = replace(options, min_new_tokens=limit, max_new_tokens=limit)
        if options.tool_use.is_required and options.raw:
            raise ArgumentError("tool_choice cannot require a call with raw, which reads none.")
        if options.system and options.raw:
            raise ArgumentError("system needs the chat template, which raw leaves out.")
        if (
            sum(rule is not None for rule in (options.json_schema, options.regex, options.grammar))
            > 1
        ):
            raise ArgumentError("Give only one of json_schema, regex and grammar.")
        return options


def _wrong(name: str, expected: str, value: object) -> ArgumentError:
    return ArgumentError(f"{name} must be {expected}, not {value!r:.60}.")


def whole_number(name: str, value: object, least: int = 0, most: int = (1 << 63) - 1) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not least <= int(value) <= most
    ):
        span = f"from {least} to {most:,}" if most < 1 << 62 else f"of at least {least}"
        raise _wrong(name, f"a whole number {span}", value)
    return int(value)


def _real(least: float, most: float) -> Callable[[str, object], float]:
    def check(name: str, value: Any) -> float:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not (is_number and least <= value <= most):
            raise _wrong(name, f"a number from {least:g} to {most:g}", value)
        return float(value)

    return check


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise _wrong(name, "True or False", value)
    return bool(value)


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise _wrong(name, "text", value)
    return value


def _bias(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise _wrong(name, "a mapping from token ids to numbers", value)
    bias = {}
    for token, amount in value.items():
        is_digits = isinstance(token, str) and token.isdecimal() and len(token) < 19  # JSON's keys.
        token_id = whole_number(f"Each id in {name}", int(token) if is_digits else token)
        is_ban = isinstance(amount, float) and amount == -math.inf
        bias[token_id] = -math.inf if is_ban else _real(-1e30, 1e30)(f"{name}[{token}]", amount)
    return bias


def _stops(name: str, value: object) -> tuple[str, ...]:
    stops = tuple(value) if isinstance(value, list | tuple | set) else (value,)
    if len(stops) > MAX_STOPS or not all(
        isinstance(s, str) and 0 < len(s) <= MAX_STOP_LENGTH for s in stops
    ):
        raise _wrong(name, f"up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters", value)
    return stops


def _stop_ids(name: str, value: object) -> tuple[int, ...]:
    if not isinstance(value, list | tuple | set) or len(value) > MAX_STOPS:
        raise _wrong(name, f"a list of up to {MAX_STOPS} token ids", value)
    return tuple(whole_number(f"Each of {name}", token) for token in value)


def _template_variables(name: str, value: object) -> Any:
    if not isinstance(value, Mapping):
        raise _wrong(name, "a mapping from names to JSON values", value)
    if taken := [key for key in ("messages", "tools") if key in value]:
        raise ArgumentError(f"{name} cannot set {taken[0]}. Give them in their own place.")
    flag("add_generation_prompt", value.get("add_generation_prompt", True))
    return json_copy(value, name)


def _sources(name: str, value: Any) -> tuple[Any, ...]:
    is_several = isinstance(value, list | tuple) and not is_samples_and_rate(value)
    return tuple(value) if is_several else (value,)


def _processors(name: str, value: object) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple) or not all(map(callable, value)):
        raise _wrong(name, "a list of functions (token_ids, logits) -> logits", value)
    return tuple(value)


def _schema(name: str, value: Any) -> Any:
    if not isinstance(schema := value, Mapping):
        from genloop.text.tool_calls.functions import describe_type  # Pydantic is slow to import.

        return json_copy(describe_type(value, name), name)
    if isinstance(schema.get("schema"), Mapping) and _SCHEMA_KEYWORDS.isdisjoint(schema):
        schema = schema["schema"]  # As OpenAI's response_format wraps it.
    if schema and _SCHEMA_KEYWORDS.isdisjoint(schema):
        raise _wrong(name, 'a JSON schema that constrains something, with "type" for one', schema)
    return json_copy(schema, name)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "max_new_tokens": whole_number,
    "min_new_tokens": whole_number,
    "timeout": _real(0, 1e9),
    "temperature": _real(0, 1e9),
    "top_k": whole_number,
    "top_p": _real(0, 1),
    "min_p": _real(0, 1),
    "repetition_penalty": _real(1e-6, 1e9),
    "presence_penalty": _real(-1e9, 1e9),
    "frequency_penalty": _real(-1e9, 1e9),
    "logit_bias": _bias,
    "seed": lambda name, value: whole_number(name, value, 0, (1 << 64) - 1),
    "stop": _stops,
    "stop_token_ids": _stop_ids,
    "ignore_eos": flag,
    "logprobs": lambda name, value: whole_number(name, value, 0, 1 << 20),
    "prompt_logprobs": lambda name, value: whole_number(name, value, 0, 1 << 20),
    "logits_processors": _processors,
    "system": _text,
    "thinking": flag,
    "tools": lambda name, value: tool_schemas(value),
    "tool_choice": lambda name, value: checked_tool_choice(value),
    "parallel_tool_calls": flag,
    "json_schema": _schema,
    "regex": _text,
    "grammar": _text,
    "images": _sources,
    "audio": _sources,
    "speculate": lambda name, value: value,  # Only the model can tell whether a draft fits it.
    "cache_salt": _text,
    "raw": flag,
    "allow_special_tokens": flag,
    "continue_final_message": flag,
    "chat_template_kwargs": _template_variables,
}
NAMES = [option.name for option in fields(Options)]
