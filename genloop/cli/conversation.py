"""The conversation of `genloop chat`: its turns and its slash commands."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from rich.console import Console

from genloop import ArgumentError, Model
from genloop.cli.display import format_statistics, show_plain
from genloop.cli.markdown import show_markdown
from genloop.cli.terminal import format_table, note
from genloop.frontend import MEDIA_NOUNS, ModelHandle, belongs_in_history, is_saved_file
from genloop.text.messages import Media
from genloop_models.package.media import MediaKind

COMMANDS = {
    "/help": ("", "Show this list"),
    "/system": ("[TEXT]", "Set the system prompt, or show it"),
    "/retry": ("", "Answer the last message again"),
    "/undo": ("", "Take back the last message and its answer"),
    "/reset": ("", "Start over, keeping the system prompt"),
    "/set": ("[OPTION [VALUE]]", "Set an option, put it back to its default, or list them"),
    "/think": ("[on|off]", "Turn reasoning on or off"),
    "/image": ("FILE", "Send an image with the next message"),
    "/audio": ("FILE", "Send an audio clip with the next message"),
    "/save": ("FILE", "Save the conversation with its cache"),
    "/load": ("FILE", "Load a saved conversation"),
    "/exit": ("", "Leave, as Ctrl-D does"),
}
_ALIASES = {"/?": "/help", "/bye": "/exit", "/quit": "/exit", "/clear": "/reset"}
_COMMAND = re.compile(r"(/[a-z?]+)(?:\s+(.*))?", re.S)


def _unquote_path(text: str) -> str:
    """Remove the quoting from a file path that the user entered.

    A terminal adds quotes or backslashes when a file is dragged into its window.
    """
    if os.sep == "\\" or text.startswith(('"', "'")):
        return text.strip("\"'")
    return re.sub(r"\\(\W)", r"\1", text)


class TerminalChat:
    """A chat session that prints the model's replies to the terminal.

    Each slash command `/name` is handled by the method `_do_name`.
    """

    def __init__(self, model: Model, system: str | None, options: dict[str, Any]) -> None:
        self._model_handle, self._chat = ModelHandle(model), model.chat(system, trim=True)
        self._options = dict(options)
        self._attached: list[Media] = []  # Media to send with the next message.
        self._console = Console(highlight=False) if sys.stdout.isatty() else None
        for path in self._options.pop("images", ()):
            self._do_image(path)
        for path in self._options.pop("audio", ()):
            self._do_audio(path)

    def handle_input(self, entry: str) -> None:
        """Handle one input from the user, which is either a message or a slash command.

        The /exit command raises EOFError.
        """
        if not (match := _COMMAND.fullmatch(entry.strip())):
            if self._stream_answer(entry, self._attached):
                self._attached = []
            return
        name, argument = _ALIASES.get(match[1], match[1]), match[2] or ""
        if name not in COMMANDS:
            raise ArgumentError(f"{name} is not a command. /help lists them.")
        if COMMANDS[name][0] == "FILE" and not (argument := _unquote_path(argument)):
            raise ArgumentError(f"{name} needs a file's path.")
        getattr(self, f"_do_{name[1:]}")(argument)

    def _stream_answer(self, message: Any, attached: list[Media]) -> bool:
        """Send a message with its attachments, and print the model's reply as it is generated.

        Return whether the message and the reply were kept in the chat history.
        """
        dropped = self._chat.dropped_turns
        images = [item.source for item in attached if item.kind == "image"]
        audio = [item.source for item in attached if item.kind == "audio"]
        stream = self._chat.stream(message, images=images, audio=audio, **self._options)
        result = show_markdown(stream, self._console) if self._console else show_plain(stream)
        if count := self._chat.dropped_turns - dropped:
            note(f"The context was full, so the oldest {count} turn(s) were dropped.")
        line = format_statistics(result, self._model_handle.max_sequence_length)
        if self._console:
            self._console.print(f"{line}\n", style="dim", markup=False)
        else:
            note(line)
        return belongs_in_history(result)

    def _pop_last_turn(self) -> list[dict[str, Any]]:
        """Remove and return the user's last message and everything after it."""
        messages = self._chat.messages
        start = max((i for i, m in enumerate(messages) if m["role"] == "user"), default=None)
        if start is None:
            raise ArgumentError("There is no message yet.")
        turn, messages[start:] = messages[start:], []
        return turn

    def _do_help(self, argument: str) -> None:
        note(format_table((f"{name} {usage}", text) for name, (usage, text) in COMMANDS.items()))
        note('For several lines: paste them, press Alt-Enter between them, or put them in """.')

    def _do_system(self, text: str) -> None:
        messages = self._chat.messages
        has_one = int(bool(messages) and messages[0]["role"] == "system")
        if text:
            messages[:has_one] = [{"role": "system", "content": text}]
            note("The system prompt is set.")
        else:
            note(messages[0]["content"] if has_one else "There is no system prompt.")

    def _do_retry(self, argument: str) -> None:
        turn, was_kept = self._pop_last_turn(), False
        try:
            was_kept = self._stream_answer(turn[0], [])
        finally:
            self._chat.messages += [] if was_kept else turn

    def _do_undo(self, argument: str) -> None:
        self._pop_last_turn()
        note("The last turn is taken back.")

    def _do_reset(self, argument: str) -> None:
        self._chat.messages[:] = [m for m in self._chat.messages[:1] if m["role"] == "system"]
        self._attached = []
        note("The conversation is cleared.")

    def _do_set(self, argument: str) -> None:
        if not argument:
            note(format_table(self._options.items()) or "Every option has its default.\n", end="")
            return
        name, text = [*re.split(r"\s*=\s*|\s+", argument, maxsplit=1), ""][:2]
        name = name.lstrip("-").replace("-", "_")
        try:
            value = json.loads(text or "null")
        except (ValueError, RecursionError):
            value = text
        if name in ("images", "audio", "raw", "system"):
            raise ArgumentError(f"{name} cannot be set in a chat. /help lists the commands.")
        changed = self._options | {name: value}
        self._model_handle.validate_options(changed)
        self._options = {key: setting for key, setting in changed.items() if setting is not None}
        note(f"{name} is {'back to its default' if value is None else value}.")

    def _do_think(self, argument: str) -> None:
        if argument not in ("", "on", "off"):
            raise ArgumentError("/think takes on or off.")
        wanted = argument == "on" if argument else not self._options.get("thinking")
        self._options["thinking"] = wanted
        note(f"Thinking is {'on' if wanted else 'off'}.")

    def _do_image(self, path: str) -> None:
        self._attach("image", path)

    def _do_audio(self, path: str) -> None:
        self._attach("audio", path)

    def _attach(self, kind: MediaKind, path: str) -> None:
        self._attached.append(self._model_handle.load_attachment(Media(kind, path), self._attached))
        note(f"The {MEDIA_NOUNS[kind]} will go with your next message.")

    def _do_save(self, path: str) -> None:
        if (file := Path(path).expanduser()).exists() and not is_saved_file(file):
            raise ArgumentError(f"{path} exists and is not a saved chat. Choose another name.")
        self._chat.save(path)
        note(f"Saved to {path}.")

    def _do_load(self, path: str) -> None:
        self._chat = self._model_handle.restore_chat_with_trim(path)
        note(f"Loaded {len(self._chat.messages)} messages.")

    def _do_exit(self, argument: str) -> None:
        raise EOFError
