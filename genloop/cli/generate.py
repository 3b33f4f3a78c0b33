"""`genloop generate`: generates a completion for one prompt."""

import json
import os
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from genloop import DEFAULT_MODEL
from genloop.cli import flags
from genloop.cli.display import format_statistics, show_plain
from genloop.cli.terminal import note
from genloop_models.errors import ArgumentError


@flags.add_load_flags("prefix_cache_bytes")
@flags.add_generation_flags("continue_final_message")
def generate(
    prompt: Annotated[
        str | None, typer.Argument(help="The prompt. If omitted, it is read from standard input.")
    ] = None,
    model: flags.ModelOption = DEFAULT_MODEL,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the whole result as JSON.")
    ] = False,
    *,
    options: flags.FlagValues,
    load_args: flags.FlagValues,
) -> None:
    """Generate a completion for one prompt."""
    options = flags.parse_options(options)
    text = _read_prompt(prompt, has_media=bool(options.get("audio") or options.get("images")))
    if _is_model_folder(text):
        note(f"warning: {text} is taken as the prompt. Give a model with -m.")
    with flags.open_model(model, load_args | {"prefix_cache_bytes": 0}) as loaded:
        options = flags.load_draft_model(options, load_args)
        if as_json or options.keys() & {"logprobs", "prompt_logprobs"}:
            result = loaded.generate(text, **options)
            print(json.dumps(asdict(result)))
        else:
            result = show_plain(loaded.stream(text, **options))
    note(format_statistics(result, loaded.context_length))
    if result.finish_reason == "cancelled":
        raise typer.Exit(130)


def _is_model_folder(prompt: str) -> bool:
    """Return whether the prompt is the path of a model folder, which suggests a forgotten -m."""
    # Windows would take a prompt that begins with slashes for a network share, and contact it.
    if not prompt or prompt.replace("\\", "/").startswith(("//", "/??")):
        return False
    return any(os.path.isfile(f"{prompt}/{n}") for n in ("config.json", "genai_config.json"))  # noqa: PTH113


def _read_prompt(prompt: str | None, has_media: bool) -> str:
    """Return the prompt from the command-line argument or from stdin.

    An empty prompt is an error, unless the request has images or audio (`has_media`).
    """
    from genloop_models.files import decode_text

    if prompt is None and sys.stdin.isatty():
        if has_media:
            return ""
        raise ArgumentError("Give a prompt as an argument, or on standard input.")
    if prompt is None or prompt == "-":
        prompt = decode_text(sys.stdin.buffer.read(), "Standard input", ArgumentError).rstrip("\n")
    if not prompt and not has_media:
        raise ArgumentError("The prompt is empty.")
    return prompt
