"""Ways to put a history for a template that would refuse it, or drop a part of it.

Each takes normalised messages, and returns others that say the same.
"""

import json

from genloop.text.messages import REASONING_KEYS, as_parts, joined, steps
from genloop.text.templates.template import Message
from genloop.text.tool_calls.calls import write_calls
from genloop.text.tool_calls.dialects import Dialect
from genloop.text.tool_calls.schemas import without

NO_RESULT = "No result."


def has_text_and_calls(message: Message) -> bool:
    return bool(message["content"]) and "tool_calls" in message


def result_for_each_call(messages: list[Message]) -> list[Message]:
    """Calls that nothing answers, as after an interruption, get results that say so."""
    repaired = []
    for message, results in steps(messages):
        for call in () if results else message.get("tool_calls", ()):
            link = {"tool_call_id": call["id"], "name": call["function"]["name"]}
            results.append({"role": "tool", "content": NO_RESULT} | link)
        repaired += [message, *results]
    return repaired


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
    """What the assistant thought and said before its calls gets a message of its own."""
    repaired = []
    for message in messages:
        if has_text_and_calls(message):
            repaired.append(without(message, "tool_calls"))
            message = without(message, *REASONING_KEYS) | {"content": ""}
        repaired.append(message)
    return repaired


def calls_as_text(messages: list[Message], dialect: Dialect) -> list[Message]:
    """Calls join their message's content, as the model wrote them."""
    repaired = []
    for message in messages:
        if "tool_calls" in message:
            functions = [call["function"] for call in message["tool_calls"]]
            text = write_calls([(f["name"], f["arguments"]) for f in functions], dialect)
            content = joined(message["content"], text)
            message = without(message, "tool_calls") | {"content": content}
        repaired.append(message)
    return repaired


def results_from_user(messages: list[Message]) -> list[Message]:
    """The results of tools become messages from the user."""
    return [_from_user(message) if message["role"] == "tool" else message for message in messages]


def stray_results_from_user(messages: list[Message]) -> list[Message]:
    """Results that follow no call, as when a client has cut the history, come from the user."""
    repaired = []
    for message, results in steps(messages):
        step = [message, *results]
        repaired += step if "tool_calls" in message else results_from_user(step)
    return repaired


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
        return [rest[0] | {"content": joined(system["content"], rest[0]["content"])}, *rest[1:]]
    return [system | {"role": "user"}, *rest]


def alternating(messages: list[Message]) -> list[Message]:
    """Messages of one role that follow each other become one, and the user speaks first."""
    repaired: list[Message] = []
    for message in _merged(messages, ("system", "user", "assistant")):
        if message["role"] == "assistant" and (not repaired or repaired[-1]["role"] == "system"):
            repaired.append({"role": "user", "content": ""})
        repaired.append(message)
    return repaired


def joined_answers(messages: list[Message]) -> list[Message]:
    """Messages of the assistant that follow each other become one."""
    return _merged(messages, ("assistant",))


def tools_in_system_prompt(
    messages: list[Message], tools: list[Message], dialect: Dialect
) -> list[Message]:
    """The system prompt lists the tools, and shows how to call one."""
    lines = [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
    example = write_calls([("NAME", {"ARGUMENT": "VALUE"})], dialect)
    guide = "\n".join(["You can call these tools:", *lines, "To call one, write:", example])
    return _with_system_text(messages, guide)


def documents_in_system_prompt(messages: list[Message], documents: object) -> list[Message]:
    """The system prompt holds the documents, one on each line."""
    listed = documents if isinstance(documents, list) else [documents]
    lines = [json.dumps(document, ensure_ascii=False) for document in listed]
    return _with_system_text(messages, "\n".join(["You can use these documents:", *lines]))


def _with_system_text(messages: list[Message], text: str) -> list[Message]:
    system, *rest = messages
    if system["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [system | {"content": joined(system["content"], text)}, *rest]


def _from_user(result: Message) -> Message:
    opener, content, closer = "<tool_response>\n", result["content"], "\n</tool_response>"
    if isinstance(content, str):
        return {"role": "user", "content": opener + content + closer}
    return {"role": "user", "content": [*as_parts(opener), *content, *as_parts(closer)]}


def _merged(messages: list[Message], roles: tuple[str, ...]) -> list[Message]:
    merged: list[Message] = []
    for message in messages:
        last = merged[-1] if merged else {}
        if last.get("role") == message["role"] in roles and "tool_calls" not in last:
            merged[-1] = last | message | {"content": joined(last["content"], message["content"])}
        else:
            merged.append(message)
    return merged
