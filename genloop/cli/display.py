"""Showing an answer as it streams, as plain text. Ctrl-C stops it."""

import json
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from genloop.api.streams import Stream
from genloop.cli.terminal import note, write
from genloop.results import Result, ToolCall


def show_plain(stream: Stream) -> Result:
    """The answer on standard output, and the reasoning on standard error."""
    last, is_reasoning = "\n", False
    with stopped_by_interrupt(stream):
        for chunk in stream:
            if is_reasoning and (chunk.text or chunk.tool_calls):
                note("")
            is_reasoning = bool(chunk.reasoning) or (
                is_reasoning and not (chunk.text or chunk.tool_calls)
            )
            note(chunk.reasoning, end="")
            text = chunk.text + "".join(f"{call_text(call)}\n" for call in chunk.tool_calls)
            write(text)
            last = text or last
    write("" if last.endswith("\n") else "\n")
    note("\n" if is_reasoning else "", end="")
    assert stream.result is not None
    return stream.result


def call_text(call: ToolCall) -> str:
    return json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)


@contextmanager
def stopped_by_interrupt(stream: Stream) -> Iterator[None]:
    """Ctrl-C ends the answer between two steps, with all that was generated shown and kept.

    A second Ctrl-C does not wait for the step.
    """

    def cancel(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stream.cancel()

    is_main = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGINT, cancel) if is_main else None
    try:
        with stream:
            yield
    finally:
        if is_main:
            signal.signal(signal.SIGINT, previous)
