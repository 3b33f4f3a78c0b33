"""The flags that several commands share: one for each load option and generation option."""

import functools
import inspect
import json
import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from genloop.cli.terminal import note
from genloop_models.errors import ArgumentError, ModelError

if TYPE_CHECKING:
    from genloop import Model

Command = Callable[..., None]
Given = dict[str, Any]

_MODEL_HELP = "A folder, a .gguf or .onnx file, a Hugging Face Hub id, or ollama:NAME."
SPECULATE_HELP = "ngram, a draft model, or off. Default: the --drafter or MTP head, if any."
# For a command that has an argument of its own. The others use `takes_model`.
ModelOption = Annotated[str, typer.Option("--model", "-m", help=_MODEL_HELP)]

# Each option's type, help, and flag where that is not its name.
LOADING: dict[str, tuple[Any, ...]] = {
    "provider": (str, "auto, hip, migraphx, cuda, webgpu or cpu."),
    "cache_mode": (str, "auto, inplace or swap."),
    "rewrite": (bool, "Rewrite the graph at load time (the default), or run it as exported."),
    "prefill_chunk": (int, "Tokens per prefill step."),
    "threads": (int, "CPU threads."),
    "precision": (
        str,
        "fp32, fp16, bf16, int8 or int4: what to convert to, or which variant to take.",
    ),
    "kv_precision": (str, "int8 stores the KV cache in 8 bits, where the provider can."),
    "fused_decode": (bool, "Insist on genloop's own decode kernels, or do without them."),
    "device_id": (int, "Which of the provider's devices."),
    "ep_library": (str, "The path of a provider plugin.", "--ep-library", "-epl"),
    "prefix_cache_bytes": (int, "The limit on idle cache memory. 0 turns prefix reuse off."),
    "max_cache_bytes": (int, "The limit on all KV cache memory. By default, whatever is free."),
    "drafter": (str, "The model's Gemma 4 assistant, to draft with: a folder or a Hub id."),
    "adapter": (str, "A PEFT LoRA adapter to merge into the checkpoint: a folder or a Hub id."),
    "provider_options": (
        list[str],
        "KEY=VALUE, for the provider. May be repeated.",
        "--provider-option",
        "--provider-options",
    ),
    "session_options": (
        list[str],
        "KEY=VALUE, for onnxruntime's sessions. May be repeated.",
        "--session-option",
        "--session-options",
    ),
}
KEYED = ("provider_options", "session_options")  # Dicts, whose flags give one entry each.
GENERATING: dict[str, tuple[Any, ...]] = {
    "max_new_tokens": (int, "The most tokens to generate."),
    "min_new_tokens": (int, "No stop token before this many."),
    "timeout": (float, "End an answer after this many seconds."),
    "temperature": (float, "0 is greedy."),
    "top_k": (int, "Sample from this many tokens. 0 is off."),
    "top_p": (float, "Sample from the tokens that make up this much probability."),
    "min_p": (float, "Drop tokens this much less likely than the best."),
    "repetition_penalty": (float, "1 is off."),
    "presence_penalty": (float, "Taken once from the logit of each generated token."),
    "frequency_penalty": (float, "Taken for each time that a token was generated."),
    "logit_bias": (list[str], "ID=AMOUNT. May be repeated."),
    "seed": (int, "Makes sampling repeatable."),
    "stop": (list[str], "Stop before this text. May be repeated."),
    "stop_token_ids": (list[int], "Stop at this token too. May be repeated.", "--stop-token-id"),
    "ignore_eos": (bool, "Go on past stop tokens.", "--ignore-eos"),
    "logprobs": (int, "Report log-probabilities, with this many alternatives."),
    "prompt_logprobs": (int, "The same for the prompt's tokens."),
    "thinking": (bool, "Turn the model's reasoning on or off."),
    "tools": (str, "A JSON list of tool schemas, or a file that holds one."),
    "tool_choice": (str, "auto, none, required, or the name of the one tool to call."),
    "parallel_tool_calls": (bool, "Allow several calls in one answer (the default), or only one."),
    "json_schema": (str, "A JSON schema for the answer, or a file that holds one."),
    "regex": (str, "A regular expression for the answer."),
    "grammar": (str, "A Lark grammar for the answer, or a file that holds one."),
    "images": (list[str], "An image file. May be repeated.", "--image"),
    "audio": (list[str], "An audio file of up to 30 s. May be repeated."),
    "speculate": (str, SPECULATE_HELP),
    "cache_salt": (str, "Share cached prefixes only with requests that have this salt."),
    "raw": (bool, "Complete the prompt as it is, with no chat template.", "--raw"),
    "allow_special_tokens": (
        bool,
        "Read control-token spellings as tokens.",
        "--allow-special-tokens",
    ),
    "continue_final_message": (
        bool,
        "Go on with the last message, which is the assistant's.",
        "--continue-final-message",
    ),
    "chat_template_kwargs": (str, "A JSON object of variables for the chat template, or a file."),
}


def _shared(
    target: str, flags: dict[str, tuple[Any, ...]], omit: Collection[str]
) -> Callable[[Command], Command]:
    """Replace a command's `target` parameter with flags, and pass it those that were given."""
    names = [name for name in flags if name not in omit]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(**arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in names}
            given = {name: value for name, value in given.items() if value not in (None, [])}
            given |= {name: _entries(name, given[name]) for name in KEYED if name in given}
            command(**arguments, **{target: given})

        parameters = _parameters_but(command, target)
        for name in names:
            kind, text, *spelling = flags[name]
            option = typer.Option(*spelling, help=text, show_default=False)
            parameters.append(_optional(name, kind, option))
        return _with_parameters(gather, parameters)

    return decorate


def takes_model(
    default: str | None = None,
    spellings: Sequence[str] = ("--model", "-m"),
    text: str = _MODEL_HELP,
) -> Callable[[Command], Command]:
    """Fill a command's `model` parameter from its one argument, or else from a flag."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def choose(model_argument: str | None, model: str | None, **arguments: Any) -> None:
            given = {name for name in (model_argument, model) if name is not None}
            if len(given) > 1:
                raise ArgumentError(f"Give one model, not both {model_argument} and {model}.")
            if not given and default is None:
                raise typer.BadParameter(f"Give a model, as an argument or with {spellings[0]}.")
            command(model=given.pop() if given else default, **arguments)

        full_text = f"{text} Default: {default}." if default else text
        argument = typer.Argument(metavar="MODEL", help=full_text, show_default=False)
        option = typer.Option(*spellings, help="The same as MODEL.", show_default=False)
        both = [_optional("model_argument", str, argument), _optional("model", str, option)]
        return _with_parameters(choose, [*both, *_parameters_but(command, "model")])

    return decorate


def _parameters_but(command: Command, name: str) -> list[inspect.Parameter]:
    own = inspect.signature(command).parameters.values()
    return [p.replace(kind=p.KEYWORD_ONLY) for p in own if p.name != name]


def _optional(name: str, kind: Any, declaration: Any) -> inspect.Parameter:
    annotation = cast(Any, Annotated)[kind | None, declaration]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _with_parameters(command: Command, parameters: list[inspect.Parameter]) -> Command:
    """Typer reads a command's flags from its signature."""
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _entries(name: str, texts: list[str]) -> dict[str, str]:
    entries = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise ArgumentError(f"{LOADING[name][2]} takes KEY=VALUE, not {text!r:.60}.")
        entries[key] = value
    return entries


def load_flags(*omit: str) -> Callable[[Command], Command]:
    return _shared("loading", LOADING, omit)


def generation_flags(*omit: str) -> Callable[[Command], Command]:
    return _shared("options", GENERATING, omit)


def read_options(given: Given) -> Given:
    """Turn what flags can only spell as text into the options' own types, and check them."""
    from genloop.sampling.options import Options

    options = dict(given)
    for name in options.keys() & {"tools", "json_schema", "grammar", "chat_template_kwargs"}:
        options[name] = text = _text_or_file(options[name], name)
        if name != "grammar":
            try:
                options[name] = json.loads(text)
            except (ValueError, RecursionError) as cause:
                if text == given[name]:
                    fault = f"{name} is neither a file nor valid JSON"
                else:
                    fault = f"The {name} file {given[name]} is not valid JSON"
                raise ArgumentError(f"{fault}: {cause}.") from None
    if options.get("speculate") == "off":
        options["speculate"] = False
    if "logit_bias" in options:
        try:
            pairs = (entry.split("=") for entry in options["logit_bias"])
            options["logit_bias"] = {int(token): float(amount) for token, amount in pairs}
        except ValueError:
            raise ArgumentError("--logit-bias takes ID=AMOUNT, such as 198=-5.") from None
    Options().updated(options, vocab_size=1 << 62)
    return options


def open_model(source: str, loading: Given) -> "Model":
    from genloop import load

    model = load(source, **loading)
    device, plan = model._runtime.device, model._runtime.plan
    precision = plan.precision + (" with an int8 cache" if plan.has_int8_cache else "")
    if (adapter := model._runtime.package.adapter) and "adapter" in loading:
        source += f" with the adapter {adapter.name}"
    elif adapter:
        source += " with its adapter merged"
    note(f"Running on {model.provider} ({device.description}): {source}, in {precision}")
    return model


def with_draft_model(options: Given, loading: Given) -> Given:
    from genloop import load

    if options.get("speculate") in (None, False, "ngram"):
        return options
    shared = ("provider", "threads", "device_id", "ep_library", *KEYED)
    device = {name: value for name, value in loading.items() if name in shared}
    try:
        return options | {"speculate": load(options["speculate"], **device)}
    except ModelError as cause:
        raise ModelError(
            f"--speculate takes ngram, off or a draft model. {cause} A --drafter or an MTP head "
            "drafts without this flag."
        ) from None


def _text_or_file(value: str, name: str) -> str:
    from genloop_models.files import decode_text

    # A grammar may begin with a "//" comment, which Windows would look up as a network path.
    # os.path is used because Path raises on text that is too long for a name.
    if "\n" not in value and os.path.isfile(value):  # noqa: PTH113
        return decode_text(Path(value).read_bytes(), f"The {name} file {value}", ArgumentError)
    if re.fullmatch(r"[^\s\"]+\.(json|lark|txt)", value):
        raise ArgumentError(f"The {name} file {value} does not exist.")
    return value
