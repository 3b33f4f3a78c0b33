"""Coding agents' tasks, in the shapes of request that Codex CLI and Anthropic's agents send."""

import json
import shutil
from itertools import count

import anthropic
import pytest
from fastapi.testclient import TestClient

from genloop.server.app import make_app
from genloop.server.settings import ServerSettings
from random_checkpoints import random_checkpoint
from support import DATA, QWEN_CHECKPOINT, fresh_model
from templates import FAMILIES, QWEN_35, TURN_END, Q, package_speaking, tokens

pytestmark = pytest.mark.logs_warnings

CHUNK, STEPS = 32, 20
EDIT = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "content": {"type": "string"}},
    "required": ["path", "content"],
}
CONTENT = "colour = 'blue'\nshade = 'the deepest that there is'"  # More tokens than a chunk.


def gemma_step(number, name):
    opener = "" if number else "<|channel>thought\n"  # The current template writes later ones.
    return (
        f"{opener}Step {number}.\n<channel|>I will edit it.\n<|tool_call>call:{name}"
        f"{{path:{Q}{number}.py{Q},content:{Q}{CONTENT}{Q}}}<tool_call|><|tool_response>"
    )


def earlier_gemma_step(number, name):
    return "<|channel>thought\n" * bool(number) + gemma_step(number, name)


def qwen_step(number, name):
    return (
        f"Step {number}.\n</think>\n\nI will edit it.\n\n<tool_call>\n<function={name}>\n"
        f"<parameter=path>\n{number}.py\n</parameter>\n<parameter=content>\n{CONTENT}\n"
        "</parameter>\n</function>\n</tool_call>"
    )


# The first two have sliding windows, and the last has recurrent state.
MODELS = {
    "Gemma-4": (FAMILIES["Gemma-4"], DATA / "checkpoints" / "gemma4-edge", gemma_step),
    "Gemma-4, earlier": (
        FAMILIES["Gemma-4, earlier"],
        DATA / "checkpoints" / "gemma4-edge",
        earlier_gemma_step,
    ),
    "Qwen3.5": (QWEN_35, QWEN_CHECKPOINT, qwen_step),
}


class Scripted:
    """A server whose model writes scripted answers, and a client that records their tokens."""

    def __init__(self, model, write_step):
        self.model, self.write_step = model, write_step
        settings = ServerSettings("tiny", options={"logits_processors": [self._follow_script]})
        self.client = TestClient(make_app(model, settings))

    def ask(self, route, body, script):
        """Send a request that `script` answers, and return the events of the streamed reply."""
        self._script, self.prompt = [*tokens(self.model, script), TURN_END], None
        reply = self.client.post(route, json=body | {"model": "tiny", "stream": True})
        assert reply.status_code == 200, reply.text
        lines = (line for line in reply.text.splitlines() if line.startswith("data: {"))
        return [json.loads(line.removeprefix("data: ")) for line in lines]

    def _follow_script(self, so_far, logits):
        self.prompt = self.prompt or list(so_far)
        self.computed = list(so_far)
        logits[self._script[len(so_far) - len(self.prompt)]] = float("inf")
        return logits


@pytest.fixture(scope="module", params=MODELS)
def scripted(request, tmp_path_factory):
    family, like, write_step = MODELS[request.param]
    folder = tmp_path_factory.mktemp("agents")
    config = json.loads((like / "config.json").read_text("utf-8"))
    for part in ("vision_config", "audio_config"):
        config.pop(part, None)
    (folder / "config.json").write_text(json.dumps(config), "utf-8")
    checkpoint = random_checkpoint(folder / "model", folder, max_position_embeddings=8192)
    package = package_speaking(family, folder / "text")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(package / name, checkpoint)
    with fresh_model(checkpoint, precision="fp32", prefill_chunk=CHUNK) as model:
        scripted = Scripted(model, write_step)
        with scripted.client:
            yield scripted


def message(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


CODEX_TOOLS = [
    {"type": "function", "name": "run", "strict": False, "parameters": {"type": "object"}},
    {
        "type": "namespace",
        "name": "files",
        "description": "For the project.",
        "tools": [{"type": "function", "name": "edit", "strict": False, "parameters": EDIT}],
    },
    {"type": "web_search", "external_web_access": False},
]


def codex_turns(scripted):
    """Yields each turn's cached tokens, and its call's name and arguments."""
    items = [message("developer", "Work."), message("user", "In /a."), message("user", "Paint it.")]
    for number in count():
        body = {
            "input": items,
            "tools": CODEX_TOOLS,
            "reasoning": {"summary": "auto"},
            "include": ["reasoning.encrypted_content"],
            "store": False,
            "client_metadata": {"turn": str(number)},
        }
        script = scripted.write_step(number, "files__edit")
        response = scripted.ask("/v1/responses", body, script)[-1]["response"]
        *_, call = response["output"]
        assert (call["namespace"], response["ignored_fields"]) == ("files", ["tools[2].web_search"])
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Done."}
        items += [*response["output"], result]
        cached = response["usage"]["input_tokens_details"]["cached_tokens"]
        yield cached, call["name"], json.loads(call["arguments"])


def anthropic_turns(scripted):
    turns = [{"role": "user", "content": "Paint it."}]
    for number in count():
        system = [f"x-anthropic-billing-header: version=1; sum={number:05};", "Work."]
        body = {
            "system": [{"type": "text", "text": text} for text in system],
            "messages": turns,
            "tools": [{"name": "edit", "input_schema": EDIT}],
            "thinking": {"type": "adaptive"},
            "max_tokens": 32_000,
        }
        events = scripted.ask("/v1/messages", body, scripted.write_step(number, "edit"))
        thought, text, call = (e["content_block"] for e in events if "content_block" in e)
        for block, key in ((thought, "thinking"), (text, "text"), (call, "partial_json")):
            block[key] = "".join(event.get("delta", {}).get(key, "") for event in events)
        call["input"] = json.loads(call.pop("partial_json"))
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": "Done."}
        turns += [
            {"role": "assistant", "content": [thought, text, call]},
            {"role": "user", "content": [result | {"cache_control": {"type": "ephemeral"}}]},
        ]
        yield events[-2]["usage"]["cache_read_input_tokens"], call["name"], call["input"]


@pytest.mark.parametrize("turns", [codex_turns, anthropic_turns])
def test_each_turn_of_a_task_computes_only_what_is_new(scripted, turns):
    held = None
    for number, (cached, *call) in zip(range(STEPS), turns(scripted), strict=False):
        assert call == ["edit", {"path": f"{number}.py", "content": CONTENT}]
        if held:
            assert (scripted.prompt[: len(held)], cached) == (held, len(held))
        held = scripted.computed


@pytest.fixture
def create(openai_client):
    def call(given="hello", **fields):
        return openai_client.responses.create(model="any", input=given, **fields)

    return call


def function(name):
    return {"type": "function", "name": name, "parameters": {"type": "object"}, "strict": False}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"Of {name}.", "tools": list(tools)}


def test_tools_of_one_name_are_told_apart_by_their_namespaces(server, create):
    tools = [
        function("go"),
        namespace("a", function("go"), function("up")),
        namespace("b", function("go")),
    ]
    server.says("".join(f"<|tool_call>call:{n}{{}}<tool_call|>" for n in ("go", "b__go", "up")))
    calls = [(call.namespace, call.name) for call in create(tools=tools).output]
    assert calls == [(None, "go"), ("b", "go"), ("a", "up")]
    assert server.model.decode(server.prompt).count("Of a.") == 1
    server.says(None)
    only_b = {"type": "allowed_tools", "mode": "required", "tools": [tools[2]]}
    for choice, expected in (({"type": "function", "name": "up"}, "a"), (only_b, "b")):
        (call,) = create(tools=tools, tool_choice=choice, parallel_tool_calls=False).output
        assert call.namespace == expected


def test_tools_that_an_item_adds_can_be_called(create):
    more = {"type": "additional_tools", "role": "developer", "tools": [function("go")]}
    given = [more, {"role": "user", "content": "hello"}]
    (call,) = create(given, tool_choice={"type": "function", "name": "go"}).output
    assert call.name == "go"


def test_a_custom_tool_takes_free_text(server, create):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "PATCH.*"}
    tools = [{"type": "custom", "name": "patch", "format": grammar}]
    written = f'<|tool_call>call:patch{{input:{Q}PATCH "a"\n{Q}}}<tool_call|>'
    server.says(written)
    events = list(create(tools=tools, stream=True))
    assert "PATCH.*" in server.model.decode(server.prompt)
    (call,) = events[-1].response.output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", 'PATCH "a"\n')
    assert [e.delta for e in events if e.type.endswith("input.delta")] == [call.input]
    assert events[-1].response.ignored_fields == ["tools[0].format"]
    held = [*server.prompt, *tokens(server.model, written)]
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done."}
    server.says(".")
    create([{"role": "user", "content": "hello"}, call, result], tools=tools)
    assert server.prompt[: len(held)] == held


@pytest.mark.parametrize(
    "system",
    [
        "x-anthropic-billing-header: sum=1;\nWork.",
        [
            {"type": "text", "text": text}
            for text in ("x-anthropic-billing-header: sum=2;", "Work.")
        ],
    ],
)
def test_the_billing_line_is_left_out_of_the_system_prompt_alone(server, anthropic_client, system):
    asked = [{"role": "user", "content": "x-anthropic-billing-header: what is it?"}]
    server.says(".")
    anthropic_client.messages.create(model="any", messages=asked, system=system, max_tokens=1)
    assert server.prompt == server.model.encode(asked, system="Work.")


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_context_is_refused_in_the_words_that_agents_know(
    server, anthropic_client, stream
):
    def refusal(text):
        with pytest.raises(anthropic.BadRequestError) as raised:
            anthropic_client.messages.create(
                model="any",
                messages=[{"role": "user", "content": text}],
                max_tokens=1,
                stream=stream,
            )
        return raised.value.body["error"]["message"]

    length = len(server.model.encode("!" * 3000))
    assert refusal("!" * 3000).startswith(f"prompt is too long: {length} tokens > 2048 maximum.")
    assert refusal("!" * 300_000).startswith("prompt is too long: The prompt has 300,")
