"""`genloop chat`: reads the user's messages, from a terminal or from a pipe."""

import sys
from collections.abc import Iterator

import typer

from genloop import DEFAULT_MODEL, GenloopError
from genloop.cli import flags
from genloop.cli.terminal import note

_QUOTES = '"""'


@flags.add_model_argument(DEFAULT_MODEL)
@flags.add_load_flags()
@flags.add_generation_flags("raw", "logprobs", "prompt_logprobs", "continue_final_message")
def chat(model: str, options: flags.FlagValues, load_args: flags.FlagValues) -> None:
    """Chat with a model.

    Type /help in the chat to list its commands.
    """
    from genloop.cli.conversation import COMMANDS, TerminalChat

    options = flags.parse_options(options)
    is_interactive = sys.stdin.isatty() and sys.stdout.isatty()
    system, failures = options.pop("system", None), 0
    with flags.open_model(model, load_args) as loaded:
        conversation = TerminalChat(loaded, system, flags.load_draft_model(options, load_args))
        if is_interactive:
            note("Send a message, or /help. Ctrl-C stops an answer and Ctrl-D leaves.")
        lines = _interactive_lines(list(COMMANDS)) if is_interactive else _piped_lines()
        for entry in _group_lines(lines):
            try:
                conversation.handle_input(entry)
            except GenloopError as error:
                note(f"error: {error}")
                failures += 1
            except KeyboardInterrupt:
                if not is_interactive:
                    raise
            except EOFError:
                break
    raise typer.Exit(int(failures > 0 and not is_interactive))


def _group_lines(lines: Iterator[str]) -> Iterator[str]:
    """Group input lines into chat messages and slash commands.

    Each line is normally one entry. Lines between triple quotes are joined into a single entry.
    Blank entries are skipped.
    """
    for line in lines:
        if line.startswith(_QUOTES):
            line = line.removeprefix(_QUOTES)
            while not line.rstrip().endswith(_QUOTES) and (more := next(lines, None)) is not None:
                line += f"\n{more}"
            line = line.rstrip().removesuffix(_QUOTES)
        if line.strip():
            yield line.strip("\n")


def _piped_lines() -> Iterator[str]:
    """Yield the lines of piped stdin. The encoding is detected, as PowerShell may write UTF-16."""
    import io
    import json

    from genloop_models.errors import ArgumentError

    data = sys.stdin.buffer
    head = data.peek(4) if isinstance(data, io.BufferedReader) else b""
    try:
        lines = io.TextIOWrapper(data, json.detect_encoding(head))
        yield from (line.rstrip("\n") for line in lines)
    except UnicodeError:
        raise ArgumentError(
            "Standard input is not UTF-8 or UTF-16 text. Save it as UTF-8."
        ) from None


def _interactive_lines(commands: list[str]) -> Iterator[str]:
    """Yield each input that the user types at the interactive prompt.

    The prompt keeps a history, and offers tab completion for the slash commands in `commands`.
    """
    from prompt_toolkit import PromptSession
    from prompt_toolkit.completion import WordCompleter
    from prompt_toolkit.history import FileHistory, History, InMemoryHistory
    from prompt_toolkit.key_binding import KeyBindings

    from genloop_models.files import cache_dir

    path = cache_dir() / "chat_history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
        history: History = FileHistory(path)
    except OSError:
        history = InMemoryHistory()
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession(
        ">>> ",
        history=history,
        key_bindings=keys,
        completer=WordCompleter(commands, sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        prompt_continuation="... ",
    )
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
