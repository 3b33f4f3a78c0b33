"""Validates the caller's provider and session options, and converts their values to strings."""

import difflib
from collections.abc import Mapping

import onnxruntime as ort

from genloop_models.errors import ArgumentError

OptionValues = Mapping[str, str | int | float | bool]

# The session options that are attributes of onnxruntime's `SessionOptions`. Every other one is a
# configuration entry, and has a dot in its name.
BOOLEAN_OPTIONS = ("enable_cpu_mem_arena", "enable_mem_pattern")
INTEGER_OPTIONS = ("intra_op_num_threads", "inter_op_num_threads", "log_severity_level")
OPTIMIZATION_LEVELS = {
    name: getattr(ort.GraphOptimizationLevel, name)
    for name in ort.GraphOptimizationLevel.__members__
}
_ATTRIBUTES = (*BOOLEAN_OPTIONS, *INTEGER_OPTIONS, "graph_optimization_level")
_LONGEST_KEY, _LONGEST_VALUE = 1024, 2048  # onnxruntime raises a bare error for longer ones.


def stringify_options(argument_name: str, options: object) -> dict[str, str]:
    """Validate a dict of options, and convert the values to strings.

    Booleans become "1" and "0". `argument_name` is the dict's name, for error messages.
    """
    if options is None:
        return {}
    if not isinstance(options, Mapping):
        raise ArgumentError(f"{argument_name} must be a dict, not {options!r:.60}.")
    texts = {}
    for key, value in options.items():
        if not isinstance(key, str) or not 0 < len(key) <= _LONGEST_KEY:
            raise ArgumentError(f"The keys of {argument_name} must be names, not {key!r:.60}.")
        text = str(int(value) if isinstance(value, bool) else value)
        if not isinstance(value, str | int | float) or len(text) > _LONGEST_VALUE:
            raise ArgumentError(
                f"{argument_name}[{key!r:.60}] must be a number, True, False or text of up to "
                f"{_LONGEST_VALUE:,} characters, not {value!r:.60}."
            )
        texts[key] = text
    return texts


def checked_session_options(options: object) -> dict[str, str]:
    """Validate session options, since onnxruntime would silently ignore a misspelt one."""
    texts = stringify_options("session_options", options)
    for key, text in texts.items():
        if key in BOOLEAN_OPTIONS:
            texts[key] = {"true": "1", "false": "0"}.get(text.lower(), text)
            _require(texts[key] in ("0", "1"), key, "true or false", text)
        elif key in INTEGER_OPTIONS:
            _require(text.isdecimal(), key, "a whole number", text)
        elif key == "graph_optimization_level":
            levels = ", ".join(OPTIMIZATION_LEVELS)
            _require(text in OPTIMIZATION_LEVELS, key, f"one of {levels}", text)
        elif "." not in key:
            close = difflib.get_close_matches(key, _ATTRIBUTES, 1)
            advice = (
                f"Did you mean {close[0]}?"
                if close
                else f"They are {', '.join(_ATTRIBUTES)}, and onnxruntime's entries with a dot in "
                "their names, such as session.intra_op.allow_spinning."
            )
            raise ArgumentError(f"{key!r:.60} is not a session option. {advice}")
    return texts


def _require(is_valid: bool, key: str, expected: str, text: str) -> None:
    if not is_valid:
        raise ArgumentError(f"The session option {key} must be {expected}, not {text!r:.60}.")
