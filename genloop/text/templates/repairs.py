"""Functions that rewrite a chat history for templates that would reject or misprint it.

Each function is called a "repair". A repair takes normalised messages, and returns messages with
the same meaning.
"""

import json
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass

from genloop.text.messages import (
    REASONING_KEYS,
    Message,
    as_parts,
    group_with_tool_results,
    join_contents,
)
from genloop.text.templates.probes import CallFormat
from genloop.text.tool_calls.calls import write_calls
from genloop.text.tool_calls.dialects import Dialect, ReasoningSyntax
from genloop.text.tool_calls.schemas import without_keys

Render = Callable[[list[Message]], str]

NO_RESULT = "No result."


def has_text_and_calls(message: Message) -> bool:
    return bool(message["content"]) and "tool_calls" in message


def add_missing_results(messages: list[Message]) -> list[Message]:
    """Add a placeholder result, "No result.", for tool calls that were never answered.

    That happens when the user interrupts an agent, for example. A message is left alone if any of
    its calls has a result.
    """
    repaired = []
    for message, results in group_with_tool_results(messages):
        for call in () if results else message.get("tool_calls", ()):
            link = {"tool_call_id": call["id"], "name": call["function"]["name"]}
            results.append({"role": "tool", "content": NO_RESULT} | link)
        repaired += [message, *results]
    return repaired


def split_parallel_calls(messages: list[Message]) -> list[Message]:
    """Give each parallel tool call its own assistant message, with its result right after it."""
    repaired = []
    for message, results in group_with_tool_results(messages):
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            repaired += [message, *results]
            continue
        for call in calls:
            repaired.append(message | {"tool_calls": [call]})
            if results and results[0].get("tool_call_id") == call["id"]:
                repaired.append(results.pop(0))
            message = {"role": "assistant", "content": ""}
        repaired += results
    return repaired


def split_text_from_calls(messages: list[Message]) -> list[Message]:
    """Split each assistant message in two if it has both text and tool calls. The calls go last."""
    repaired = []
    for message in messages:
        if has_text_and_calls(message):
            repaired.append(without_keys(message, "tool_calls"))
            message = without_keys(message, *REASONING_KEYS) | {"content": ""}
        repaired.append(message)
    return repaired


def write_calls_as_text(messages: list[Message], dialect: Dialect) -> list[Message]:
    """Move each message's tool calls into its text, writing them in the syntax `dialect`."""
    repaired = []
    for message in messages:
        if "tool_calls" in message:
            functions = [call["function"] for call in message["tool_calls"]]
            text = write_calls([(f["name"], f["arguments"]) for f in functions], dialect)
            content = join_contents(message["content"], text)
            message = without_keys(message, "tool_calls") | {"content": content}
        repaired.append(message)
    return repaired


def results_to_user_role(messages: list[Message]) -> list[Message]:
    """Turn each tool result into a message from the user."""
    return [_result_as_user_message(m) if m["role"] == "tool" else m for m in messages]


def orphan_results_to_user_role(messages: list[Message]) -> list[Message]:
    """Turn orphan tool results (those with no preceding call) into user messages."""
    repaired = []
    for message, results in group_with_tool_results(messages):
        exchange = [message, *results]
        repaired += exchange if "tool_calls" in message else results_to_user_role(exchange)
    return repaired


def later_system_to_user_role(messages: list[Message]) -> list[Message]:
    """Turn each system message into a user message, unless it begins the conversation."""
    later = [m | {"role": "user"} if m["role"] == "system" else m for m in messages[1:]]
    return messages[:1] + later


def merge_system_into_user(messages: list[Message]) -> list[Message]:
    """Move the system prompt to the start of the user's first message."""
    system, *rest = messages
    if system["role"] != "system":
        return messages
    if rest and rest[0]["role"] == "user":
        content = join_contents(system["content"], rest[0]["content"])
        return [rest[0] | {"content": content}, *rest[1:]]
    return [system | {"role": "user"}, *rest]


def alternate_roles(messages: list[Message]) -> list[Message]:
    """Make the user's and the assistant's messages alternate.

    Adjacent messages of the same role are merged. If the assistant would speak first, an empty user
    message is inserted.
    """
    repaired: list[Message] = []
    for message in _merge_adjacent(messages, ("system", "user", "assistant")):
        if message["role"] == "assistant" and (not repaired or repaired[-1]["role"] == "system"):
            repaired.append({"role": "user", "content": ""})
        repaired.append(message)
    return repaired


def merge_assistant_messages(messages: list[Message]) -> list[Message]:
    """Merge adjacent messages from the assistant."""
    return _merge_adjacent(messages, ("assistant",))


def add_tools_to_system(
    messages: list[Message], tools: list[Message], dialect: Dialect
) -> list[Message]:
    """Add the tools' schemas to the system prompt, with an example of a call."""
    lines = [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
    example = write_calls([("NAME", {"ARGUMENT": "VALUE"})], dialect)
    guide = "\n".join(["You can call these tools:", *lines, "To call one, write:", example])
    return _append_system_text(messages, guide)


def add_documents_to_system(messages: list[Message], documents: object) -> list[Message]:
    """Add the documents to the system prompt, as one line of JSON each."""
    listed = documents if isinstance(documents, list) else [documents]
    lines = [json.dumps(document, ensure_ascii=False) for document in listed]
    return _append_system_text(messages, "\n".join(["You can use these documents:", *lines]))


@dataclass(frozen=True)
class PreambleInserter:
    """Works around chat templates that mishandle an assistant's text before its tool calls.

    A model may write "Let me check." (a preamble) and then call a tool. Some templates drop the
    preamble, and Gemma-4's prints it after the tool results. This class renders the chat without
    preambles, and then inserts each one into the prompt just before its calls.
    """

    anchor: str  # What the template prints where a message's calls begin.
    before: str = ""  # What the model writes around the text.
    after: str = ""

    @classmethod
    def for_format(
        cls, call_format: CallFormat, reasoning: ReasoningSyntax
    ) -> "PreambleInserter | None":
        """Create an inserter for a model's chat format, or return None if none would work.

        The inserter puts an assistant's text just before its tool calls in a rendered prompt. It
        needs a known tag, such as `<tool_call>`, to find where the calls begin.
        """
        if not (call_format.prints_calls and call_format.is_known and call_format.dialect.opener):
            return None
        if reasoning.header:
            anchor = reasoning.next_message
            return cls(anchor, anchor + reasoning.preamble_header, reasoning.closer)
        return cls(call_format.dialect.opener)

    def render(self, messages: list[Message], render: Render) -> str:
        """Render a prompt in which an assistant's text comes before its tool calls.

        Some chat templates drop or misplace that text, so it is spliced into the rendered prompt.
        """
        tag = f"tag{uuid.uuid4().hex}"  # Put in a tool's name, to locate its call in the output.
        texts = {str(i): m["content"] for i, m in enumerate(messages) if has_text_and_calls(m)}
        tagged = [
            _tag_first_call(message, f"{tag}{i}_") if str(i) in texts else message
            for i, message in enumerate(messages)
        ]
        pieces = re.split(rf"{tag}(\d+)_", render(tagged))  # Odd pieces are message indexes.
        for at in range(1, len(pieces), 2):
            earlier, anchor, call = pieces[at - 1].rpartition(self.anchor)
            if anchor and (text := texts.pop(pieces[at], None)):
                pieces[at - 1] = earlier + self.before + text + self.after + anchor + call
        return "".join(pieces[::2])


def _tag_first_call(message: Message, tag: str) -> Message:
    first, *rest = message["tool_calls"]
    function = first["function"] | {"name": tag + first["function"]["name"]}
    return message | {"content": "", "tool_calls": [first | {"function": function}, *rest]}


def _append_system_text(messages: list[Message], text: str) -> list[Message]:
    system, *rest = messages
    if system["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [system | {"content": join_contents(system["content"], text)}, *rest]


def _result_as_user_message(result: Message) -> Message:
    opener, content, closer = "<tool_response>\n", result["content"], "\n</tool_response>"
    if isinstance(content, str):
        return {"role": "user", "content": opener + content + closer}
    return {"role": "user", "content": [*as_parts(opener), *content, *as_parts(closer)]}


def _merge_adjacent(messages: list[Message], roles: tuple[str, ...]) -> list[Message]:
    merged: list[Message] = []
    for message in messages:
        last = merged[-1] if merged else {}
        if last.get("role") == message["role"] in roles and "tool_calls" not in last:
            content = join_contents(last["content"], message["content"])
            merged[-1] = last | message | {"content": content}
        else:
            merged.append(message)
    return merged
