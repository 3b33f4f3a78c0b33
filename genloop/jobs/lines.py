"""Reads a batch job's input lines, and generates a completion for each line."""

import hashlib
import io
import json
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from genloop import ArgumentError, GenloopError, Model, ModelError, Stream
from genloop.frontend import ModelHandle, read_to_end
from genloop.jobs.fields import ALIASES, is_ignored_key, prompt_and_options
from genloop_models.files import parse_json_number

OutputRecord = dict[str, Any]


@dataclass(frozen=True)
class InputLine:
    """One line of a batch job's input file."""

    number: int
    text: str
    digest: str  # Of the text and the job's settings, so that a changed job is never resumed.


def read_input(path: Path, settings: object) -> tuple[list[InputLine], list[str]]:
    """Read a batch job's JSON Lines input file.

    Return the non-blank lines, and the names of any unknown JSON keys that the job will ignore.

    `settings` holds the job-wide values that affect completions, such as the model's name and the
    temperature. Each line's `digest` is a hash of its text and `settings`. A resumed job compares
    digests to check that neither has changed.
    """
    job = json.dumps(settings, sort_keys=True)

    def item_at(number: int, text: str) -> InputLine:
        digest = hashlib.sha256(f"{job}{text}".encode(errors="surrogatepass")).hexdigest()
        return InputLine(number, text, digest[:12])

    try:
        content = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        encoding = json.detect_encoding(content)
        # An invalid byte fails only the line that holds it.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        with io.TextIOWrapper(io.BytesIO(content), encoding, errors) as lines:
            stripped = (line.strip().lstrip("\ufeff") for line in lines)
            items = [item_at(number, text) for number, text in enumerate(stripped, 1) if text]
    except (OSError, UnicodeError) as cause:
        raise ArgumentError(f"{path} cannot be read: {cause}") from None
    ignored = set[str]()
    for item in items:
        try:
            ignored |= {key for key in _parse(item) if is_ignored_key(key)}
        except ArgumentError:
            continue  # `generate_records` reports the error, as this line's output.
    return items, sorted(ignored)


def generate_records(
    input_lines: Iterable[InputLine], model: Model, default_options: Mapping[str, Any]
) -> Iterator[OutputRecord]:
    """Generate a completion for each input line of a batch job, and yield the results in order.

    Several batches' worth of lines are queued at a time, so the model stays busy with later lines
    while a slow line holds up the output.
    """
    handle = ModelHandle(model)
    handle.prepare([[0]], default_options)  # A bad flag fails the whole job, not every line.
    started: deque[tuple[OutputRecord, Stream | None]] = deque()
    for item in input_lines:
        record: OutputRecord = {"line": item.number, "input": item.digest}
        try:
            fields = _parse(item)
            record |= {"id": fields["id"]} if "id" in fields else {}
            started.append((record, handle.enqueue(*prompt_and_options(fields, default_options))))
        except (ArgumentError, ModelError) as error:  # A template may fail on one line alone.
            started.append((record | {"error": str(error)}, None))
        if len(started) >= 4 * handle.max_batch:
            yield _wait_for_record(*started.popleft(), model)
    while started:
        yield _wait_for_record(*started.popleft(), model)


def _parse(input_line: InputLine) -> OutputRecord:
    try:
        input_line.text.encode()
        fields = json.loads(input_line.text, parse_float=parse_json_number)
    except UnicodeError:
        raise ArgumentError("It is not UTF-8 text. Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as cause:
        raise ArgumentError(f"It is not valid JSON: {getattr(cause, 'msg', cause)}.") from None
    if not isinstance(fields, dict):
        raise ArgumentError('It must be a JSON object, such as {"prompt": "Hello"}.')
    return {ALIASES.get(key, str(key)): value for key, value in fields.items() if value is not None}


def _wait_for_record(record: OutputRecord, stream: Stream | None, model: Model) -> OutputRecord:
    """Wait for one input line's completion, and return `record` with the result or error added.

    If the line was invalid, `stream` is None and `record` already holds the error. Values that vary
    between runs (timings, tool call ids and cache hits) are left out, so that a rerun writes an
    identical file.
    """
    if stream is None:
        return record
    try:
        result = read_to_end(stream)
    except GenloopError as error:
        # Test the device with a tiny request. If that raises too, the job ends without recording
        # this line as failed, so a resumed job tries the line again.
        model.generate([0], max_new_tokens=1)
        return record | {"error": str(error)}
    calls = [{"name": call.name, "arguments": call.arguments} for call in result.tool_calls]
    optional = {
        "reasoning": result.reasoning,
        "tool_calls": calls,
        "logprobs": [asdict(entry) for entry in result.logprobs or ()],
        "prompt_logprobs": [asdict(entry) for entry in result.prompt_logprobs or ()],
    }
    usage = {"prompt_tokens": result.usage.prompt_tokens, "generated_tokens": len(result.token_ids)}
    always = {"text": result.text, "finish_reason": result.finish_reason, "usage": usage}
    present = {key: value for key, value in optional.items() if value}
    return record | always | present | {"token_ids": result.token_ids}
