"""Builds the flags that commands share, from the keyword arguments in `api/keywords.py`."""

import ast
import functools
import inspect
import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast, get_args, get_origin

import typer

from genloop.api import keywords
from genloop.api.keywords import Flag
from genloop.cli.terminal import note
from genloop_models.errors import ArgumentError, ModelError

if TYPE_CHECKING:
    from genloop import Model

Command = Callable[..., None]
FlagValues = dict[str, Any]  # The values of the flags that the user gave, by their options' names.

_MODEL_HELP = "A folder, a .gguf or .onnx file, a Hugging Face Hub id, or ollama:NAME."
# For a command whose positional argument is not the model. The others use `add_model_argument`.
ModelOption = Annotated[str, typer.Option("--model", "-m", help=_MODEL_HELP)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _flags_of(typed_dict: type) -> dict[str, Flag]:
    """Return the command-line `Flag` for each key of the TypedDict `typed_dict`.

    A key of type `int | None` gets `Flag(int)`. A key can choose its own flag instead, as in
    `Annotated[str, Flag(...)]`. Keys marked `Flag(None)` are left out.
    """
    flags = {}
    for name, hint in typed_dict.__annotations__.items():
        parts = get_args(hint) or (hint,)
        flags[name] = parts[-1] if isinstance(parts[-1], Flag) else Flag(parts[0])
    return {name: flag for name, flag in flags.items() if flag.value_type}


def _docstrings() -> Iterator[tuple[str, str]]:
    """Yield each option's name and docstring, by parsing the source of `api/keywords.py`.

    Python does not keep the docstrings of attributes at run time.
    """
    for node in ast.parse(inspect.getsource(keywords)).body:
        for pair in pairwise(node.body) if isinstance(node, ast.ClassDef) else ():
            match pair:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    yield name, text


LOAD_FLAGS = _flags_of(keywords.LoadArguments)
GENERATION_FLAGS = _flags_of(keywords.GenerationOptions)
DICT_OPTIONS = ("provider_options", "session_options")  # Dicts, whose flags give one entry each.
_FLAGS, _DOCSTRINGS = LOAD_FLAGS | GENERATION_FLAGS, dict(_docstrings())


def help_for(option_name: str) -> str:
    """Return the --help text for an option in `api/keywords.py`.

    The text is the first paragraph of the option's docstring. Option names in that paragraph are
    rewritten as flags, so `top_k` becomes --top-k.
    """
    flag, summary = _FLAGS[option_name], _DOCSTRINGS[option_name].partition("\n\n")[0]
    summary = re.sub(r"`(\w+)`", _as_flag, summary)
    repeats = "May be repeated." if get_origin(flag.value_type) is list else ""
    return " ".join(f"{summary} {flag.extra_help} {repeats}".split())


def _as_flag(quoted: re.Match[str]) -> str:
    return "--" + quoted[1].replace("_", "-") if quoted[1] in _FLAGS else quoted[1]


def _add_flags(parameter_name: str, option_names: Collection[str]) -> Callable[[Command], Command]:
    """Return a decorator that adds a flag to a command for each option in `option_names`.

    The command receives the user's values as one dict, in the parameter named `parameter_name`.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(**arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in option_names}
            given = {name: value for name, value in given.items() if value not in (None, [])}
            given |= {k: _parse_key_values(k, given[k]) for k in DICT_OPTIONS if k in given}
            command(**arguments, **{parameter_name: given})

        parameters = _parameters_except(command, parameter_name)
        for name in option_names:
            flag = _FLAGS[name]
            option = typer.Option(*flag.names.split(), help=help_for(name), show_default=False)
            parameters.append(_optional_parameter(name, flag.value_type, option))
        return _set_signature(gather, parameters)

    return decorate


def add_model_argument(
    default: str | None = None,
    flag_names: Sequence[str] = ("--model", "-m"),
    help_text: str = _MODEL_HELP,
) -> Callable[[Command], Command]:
    """Return a decorator that lets a command take `model` as a positional argument or as a flag.

    Without a `default`, the user must give a model.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def choose(model_argument: str | None, model: str | None, **arguments: Any) -> None:
            given = {name for name in (model_argument, model) if name is not None}
            if len(given) > 1:
                raise ArgumentError(f"Give one model, not both {model_argument} and {model}.")
            if not given and default is None:
                raise typer.BadParameter(f"Give a model, as an argument or with {flag_names[0]}.")
            command(model=given.pop() if given else default, **arguments)

        full_text = f"{help_text} Default: {default}." if default else help_text
        argument = typer.Argument(metavar="MODEL", help=full_text, show_default=False)
        option = typer.Option(*flag_names, help="The same as MODEL.", show_default=False)
        both = [
            _optional_parameter("model_argument", str, argument),
            _optional_parameter("model", str, option),
        ]
        return _set_signature(choose, [*both, *_parameters_except(command, "model")])

    return decorate


def _parameters_except(command: Command, name: str) -> list[inspect.Parameter]:
    own = inspect.signature(command).parameters.values()
    return [p.replace(kind=p.KEYWORD_ONLY) for p in own if p.name != name]


def _optional_parameter(name: str, value_type: Any, declaration: Any) -> inspect.Parameter:
    annotation = cast(Any, Annotated)[value_type | None, declaration]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _set_signature(command: Command, parameters: list[inspect.Parameter]) -> Command:
    """Replace a command's signature, from which Typer builds the command's flags."""
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _parse_key_values(option_name: str, arguments: list[str]) -> dict[str, str]:
    """Parse the KEY=VALUE arguments of a repeated flag, such as --session-option, into a dict."""
    entries = {}
    for text in arguments:
        key, equals, value = text.partition("=")
        if not (key and equals):
            flag = LOAD_FLAGS[option_name].names
            raise ArgumentError(f"{flag} takes KEY=VALUE, not {text!r:.60}.")
        entries[key] = value
    return entries


def add_load_flags(*omit: str) -> Callable[[Command], Command]:
    """Return a decorator that adds the arguments of `genloop.load` to a command as flags.

    The arguments named in `omit` get no flag. The command receives the user's values as one dict,
    in its `load_args` parameter.
    """
    return _add_flags("load_args", [name for name in LOAD_FLAGS if name not in omit])


def add_generation_flags(*omit: str) -> Callable[[Command], Command]:
    """Return a decorator that adds the generation options to a command as flags.

    The options named in `omit` get no flag. The command receives the user's values as one dict, in
    its `options` parameter.
    """
    return _add_flags("options", [name for name in GENERATION_FLAGS if name not in omit])


def parse_options(flag_values: FlagValues) -> FlagValues:
    """Convert the values of command-line flags to validated generation options.

    Some values need parsing: inline JSON, the name of a file to read, or the ID=AMOUNT pairs of
    --logit-bias.
    """
    from genloop.sampling.options import RequestOptions

    options = dict(flag_values)
    for name in options.keys() & {"tools", "json_schema", "grammar", "chat_template_kwargs"}:
        options[name] = text = _text_or_file(options[name], name)
        if name != "grammar":
            try:
                options[name] = json.loads(text)
            except (ValueError, RecursionError) as cause:
                if text == flag_values[name]:
                    fault = f"{name} is neither a file nor valid JSON"
                else:
                    fault = f"The {name} file {flag_values[name]} is not valid JSON"
                raise ArgumentError(f"{fault}: {cause}.") from None
    if options.get("speculate") == "off":
        options["speculate"] = False
    if "logit_bias" in options:
        try:
            pairs = (entry.split("=") for entry in options["logit_bias"])
            options["logit_bias"] = {int(token): float(amount) for token, amount in pairs}
        except ValueError:
            raise ArgumentError("--logit-bias takes ID=AMOUNT, such as 198=-5.") from None
    RequestOptions().with_overrides(options)
    return options


def open_model(source: str, load_args: FlagValues) -> "Model":
    """Call `genloop.load`, and print the model's provider, device and precision to stderr."""
    from genloop import load
    from genloop.frontend import ModelHandle

    model = load(source, **load_args)
    handle = ModelHandle(model)
    precision = handle.precision + (" with an int8 cache" if handle.has_int8_cache else "")
    if (adapter := handle.package.adapter) and "adapter" in load_args:
        source += f" with the adapter {adapter.name}"
    elif adapter:
        source += " with its adapter merged"
    note(f"Running on {model.provider} ({handle.device_description}): {source}, in {precision}")
    return model


def load_draft_model(options: FlagValues, load_args: FlagValues) -> FlagValues:
    """Load the draft model that --speculate names, if there is one.

    Return `options` with the loaded model in place of its name. The draft model runs on the main
    model's device, which is read from `load_args`.
    """
    from genloop import load

    if options.get("speculate") in (None, False, "ngram"):
        return options
    shared = ("provider", "threads", "device_id", "ep_library", *DICT_OPTIONS)
    device = {name: value for name, value in load_args.items() if name in shared}
    try:
        return options | {"speculate": load(options["speculate"], **device)}
    except ModelError as cause:
        raise ModelError(
            f"--speculate takes ngram, off or a draft model. {cause} A --drafter or an MTP head "
            "drafts without this flag."
        ) from None


def _text_or_file(value: str, option_name: str) -> str:
    """Return the text of the file that `value` names, or `value` itself if it is literal text."""
    from genloop_models.files import decode_text

    # A grammar may begin with a "//" comment, which Windows would look up as a network path.
    # os.path is used because Path raises on text that is too long for a name.
    if "\n" not in value and os.path.isfile(value):  # noqa: PTH113
        data = Path(value).read_bytes()
        return decode_text(data, f"The {option_name} file {value}", ArgumentError)
    if re.fullmatch(r"[^\s\"]+\.(json|lark|txt)", value):
        raise ArgumentError(f"The {option_name} file {value} does not exist.")
    return value
