"""Parses the configurations that `genloop bench` compares, which are called arms.

Each `--arm NAME:KEY=VALUE,...` flag defines one arm. Alternatively, repeating `--ep-library PATH`
defines one arm for each execution provider plugin.
"""

import difflib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from genloop.cli import flags
from genloop_models.errors import ArgumentError

# A comma begins a new setting only before KEY=, so a value may be a list such as 0,1.
_SEPARATOR = re.compile(r",\s*(?=[A-Za-z_][\w.-]*=)")
_ENV_VAR_KEY = re.compile(r"env\.(.+)|([A-Z][A-Z0-9_]*)")
# A benchmark gives every arm the same prompt, and an answer of the same length.
_FIXED_KEYS = ("max_new_tokens", "min_new_tokens", "ignore_eos", "raw", "system", "images", "audio")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


@dataclass
class ArmOverrides:
    """One configuration for `genloop bench` to measure, which is called an arm.

    It holds only this arm's own settings, which override the flags that apply to all arms.
    """

    name: str
    model: str | None = None
    load_args: flags.FlagValues = field(default_factory=dict)
    options: flags.FlagValues = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)


def parse_arms(specs: Sequence[str], ep_libraries: Sequence[str]) -> list[ArmOverrides]:
    """Return the configurations ("arms") for `genloop bench` to measure.

    Each `--arm` value in `specs` defines one arm. With no `--arm`, there is a single default arm.

    `ep_libraries` holds the `--ep-library` paths. One path sets the default provider plugin for all
    arms. Two or more paths define one arm each, and cannot be combined with `--arm`.
    """
    if len(ep_libraries) > 1 and specs:
        raise ArgumentError(
            "Give several -epl or --arm, not both. An arm names its library as ep_library=PATH."
        )
    if len(ep_libraries) > 1:
        named = zip(_name_libraries(ep_libraries), ep_libraries, strict=True)
        return [ArmOverrides(name, load_args={"ep_library": library}) for name, library in named]
    arms = [parse_arm(spec) for spec in specs] or [ArmOverrides("genloop")]
    for arm in arms if ep_libraries else ():
        arm.load_args.setdefault("ep_library", ep_libraries[0])
    return arms


def parse_arm(spec: str) -> ArmOverrides:
    """Parse one benchmark configuration (an "arm"), such as `serial:threads=1`."""
    name, _, settings = spec.partition(":")
    if not name or "=" in name:
        raise ArgumentError(
            f"--arm takes NAME:KEY=VALUE,... such as one:threads=1, or a name alone, not {spec!r}."
        )
    arm = ArmOverrides(name)
    try:
        for setting in _SEPARATOR.split(settings.strip()) if settings.strip() else ():
            key, equals, value = setting.partition("=")
            if not equals:
                raise ArgumentError(f"{setting!r} is not KEY=VALUE.")
            _apply_setting(arm, key, value)
        arm.options = flags.parse_options(arm.options)
    except ArgumentError as cause:
        raise ArgumentError(f"In --arm {name}: {cause}") from None
    return arm


def _apply_setting(arm: ArmOverrides, key: str, value: str) -> None:
    """Store one KEY=VALUE setting from an --arm flag in `arm`.

    The key is `model`, an environment variable, an argument of `genloop.load`, or a generation
    option.
    """
    head, dot, entry = key.partition(".")
    name = head.replace("-", "_")
    keyed = next((known for known in flags.DICT_OPTIONS if name in (known, known[:-1])), None)
    if variable := _ENV_VAR_KEY.fullmatch(key):
        arm.environment[variable[1] or variable[2]] = value
    elif keyed and entry:
        arm.load_args.setdefault(keyed, {})[entry] = value
    elif keyed:
        raise ArgumentError(f"Write {keyed}.KEY=VALUE.")
    elif key == "model":
        arm.model = os.path.expanduser(value)  # noqa: PTH111  It may be a Hub id.
    elif name in _FIXED_KEYS:
        raise ArgumentError(f"{name} is the same for every arm, and bench sets it.")
    elif name in flags.LOAD_FLAGS and not dot:
        arm.load_args[name] = _parse_value(name, flags.LOAD_FLAGS[name].value_type, value)
    elif name in flags.GENERATION_FLAGS and not dot:
        kind = flags.GENERATION_FLAGS[name].value_type
        if item_kinds := get_args(kind):
            arm.options.setdefault(name, []).append(_parse_value(name, item_kinds[0], value))
        else:
            arm.options[name] = _parse_value(name, kind, value)
    else:
        keys = ["model", *flags.LOAD_FLAGS, *flags.GENERATION_FLAGS]
        close = difflib.get_close_matches(name, keys, 1)
        advice = f" Did you mean {close[0]}?" if close else ""
        raise ArgumentError(
            f"{key!r} is not model, a load argument, a generation option, provider_options.KEY, "
            f"session_options.KEY or env.NAME.{advice}"
        )


def _parse_value(name: str, value_type: type, text: str) -> Any:
    if name == "ep_library":
        return os.path.expanduser(text)  # noqa: PTH111  A shell leaves ~ alone after NAME:KEY=.
    try:
        return _BOOLEANS[text.lower()] if value_type is bool else value_type(text)
    except (KeyError, ValueError):
        expected = {bool: "true or false", int: "a whole number"}.get(value_type, "a number")
        raise ArgumentError(f"{name} takes {expected}, not {text!r:.60}.") from None


def _name_libraries(libraries: Sequence[str]) -> list[str]:
    """Name each library by the part of its path that differs from the other paths.

    For example, old/ep.so and new/ep.so become "old" and "new". If the names would not be distinct,
    the libraries are numbered instead.
    """
    paths = [Path(library).absolute().parts for library in libraries]
    start = len(os.path.commonprefix(paths))  # noqa: RUF071  These are lists of whole parts.
    rests = [parts[start:] for parts in paths]
    end = len(os.path.commonprefix([rest[::-1] for rest in rests]))  # noqa: RUF071
    names = ["/".join(rest[: len(rest) - end]) for rest in rests]
    if all(names) and len(set(names)) == len(names):
        return names
    return [f"library {number}" for number in range(1, len(names) + 1)]
