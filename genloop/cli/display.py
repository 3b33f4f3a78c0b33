"""Prints a streaming completion as plain text, and formats its statistics.

Ctrl-C stops the generation.
"""

import json
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from genloop.cli.terminal import note, write
from genloop.results import Result, ToolCall

if TYPE_CHECKING:
    from genloop.api.streams import Stream


def show_plain(stream: "Stream") -> Result:
    """Print a completion as plain text while it is generated.

    The text goes to stdout, and any reasoning goes to stderr. Return the stream's final result.
    """
    last, is_reasoning = "\n", False
    with cancel_on_ctrl_c(stream):
        for chunk in stream:
            if is_reasoning and (chunk.text or chunk.tool_calls):
                note("")
            is_reasoning = bool(chunk.reasoning) or (
                is_reasoning and not (chunk.text or chunk.tool_calls)
            )
            note(chunk.reasoning, end="")
            text = chunk.text + "".join(f"{format_tool_call(call)}\n" for call in chunk.tool_calls)
            write(text)
            last = text or last
    write("" if last.endswith("\n") else "\n")
    note("\n" if is_reasoning else "", end="")
    assert stream.result is not None
    return stream.result


def format_statistics(result: Result, context_length: int) -> str:
    """Return a one-line summary of a completion's speed, context use and finish reason."""
    usage, timings = result.usage, result.timings
    used = usage.prompt_tokens + usage.generated_tokens
    parts = [
        f"{usage.generated_tokens:,} tokens at {timings.decode_tokens_per_s:.1f} tokens/s",
        f"first in {timings.first_token_s:.2f} s",
        f"context {used:,}/{context_length:,}"
        + f" ({usage.cached_tokens:,} reused)" * bool(usage.cached_tokens),
    ]
    if usage.drafted_tokens:
        parts.append(f"{usage.accepted_tokens:,} of {usage.drafted_tokens:,} drafts accepted")
    ending = {
        "length": ["stopped at the length limit"],
        "timeout": ["stopped at the time limit"],
        "cancelled": ["stopped"],
    }
    return f"[{', '.join(parts + ending.get(result.finish_reason, []))}]"


def format_tool_call(call: ToolCall) -> str:
    return json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)


@contextmanager
def cancel_on_ctrl_c(stream: "Stream") -> Iterator[None]:
    """Make Ctrl-C cancel the stream after the current step, keeping all that was generated.

    A second Ctrl-C raises KeyboardInterrupt at once. The stream is closed on exit.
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
