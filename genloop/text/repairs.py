"""Ways to put a history for a template that would refuse it, or drop a part of it.

Each takes normalised messages, and returns others that say the same.
"""

import json
from typing import Any

from genloop.text.calls import write_calls
from genloop.text.dialects import Dialect
from genloop.text.messages import REASONING_KEYS, steps
from genloop.text.schemas import without
from genloop.text.template import Message


def one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Each of several calls gets a message of its own, which its result follows."""
    repaired = []
    for message, results in steps(messages):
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


def text_before_calls(messages: list[Message]) -> list[Message]:
    """What the assistant said along with its calls gets a message of its own."""
    repaired = []
    for message in messages:
        if message["content"] and "tool_calls" in message:
            repaired.append(without(message, "tool_calls", *REASONING_KEYS))
            message = message | {"content": ""}
        repaired.append(message)
    return repaired


def calls_as_text(messages: list[Message], dialect: Dialect) -> list[Message]:
    """Calls join their message's content, as the model wrote them."""
    repaired = []
    for message in messages:
        if "tool_calls" in message:
            functions = [call["function"] for call in message["tool_calls"]]
            text = write_calls([(f["name"], f["arguments"]) for f in functions], dialect)
            content = _joined(message["content"], text)
            message = without(message, "tool_calls") | {"content": content}
        repaired.append(message)
    return repaired


def results_from_user(messages: list[Message]) -> list[Message]:
    """The results of tools become messages from the user."""
    return [
        {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if message["role"] == "tool"
        else message
        for message in messages
    ]


def later_system_from_user(messages: list[Message]) -> list[Message]:
    """Each system message but the first message of all becomes one from the user."""
    return messages[:1] + [
        message | {"role": "user"} if message["role"] == "system" else message
        for message in messages[1:]
    ]


def system_in_first_turn(messages: list[Message]) -> list[Message]:
    """The system prompt begins the user's first message."""
    system, *rest = messages
    if system["role"] != "system":
        return messages
    if rest and rest[0]["role"] == "user":
        return [rest[0] | {"content": _joined(system["content"], rest[0]["content"])}, *rest[1:]]
    return [system | {"role": "user"}, *rest]


def alternating(messages: list[Message]) -> list[Message]:
    """Messages of one role that follow each other become one, and the user speaks first."""
    repaired: list[Message] = []
    for message in messages:
        role = message["role"]
        last = repaired[-1] if repaired else {"role": "system"}
        if role == "assistant" and last["role"] == "system":
            repaired.append({"role": "user", "content": ""})
        elif repaired and role == last["role"] != "tool" and "tool_calls" not in last:
            repaired.pop()
            message = last | message | {"content": _joined(last["content"], message["content"])}
        repaired.append(message)
    return repaired


def tools_in_system_prompt(
    messages: list[Message], tools: list[Message], dialect: Dialect
) -> list[Message]:
    """The system prompt lists the tools, and shows how to call one."""
    lines = [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
    example = write_calls([("NAME", {"ARGUMENT": "VALUE"})], dialect)
    guide = "\n".join(["You can call these tools:", *lines, "To call one, write:", example])
    system, *rest = messages
    if system["role"] != "system":
        return [{"role": "system", "content": guide}, *messages]
    return [system | {"content": _joined(system["content"], guide)}, *rest]


def _joined(first: Any, second: Any) -> Any:
    """Two contents, each text or a list of parts, as one."""
    if not (first and second):
        return first or second
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    return [*_parts(first), *_parts(second)]


def _parts(content: Any) -> list[Message]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)
