"""The fields of chat and text completions, the prompt's log-probabilities, and the tokenizer."""

import json
from itertools import accumulate

import pytest

from genloop.server.protocols import envelope, logprobs

pytestmark = pytest.mark.usefixtures("server")

HELLO = [{"role": "user", "content": "hello"}]
TEXT = "The café sat"


def tool(name, **x):
    parameters = {"type": "object", "properties": {"x": x or {"enum": [1, 2]}}, "required": ["x"]}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


@pytest.fixture
def chat(http):
    def call(**fields):
        reply = http.post(
            "/v1/chat/completions", json={"messages": HELLO, "max_tokens": 60} | fields
        )
        assert reply.status_code == 200, reply.text
        return reply.json()

    return call


@pytest.fixture
def complete(http):
    def call(**fields):
        reply = http.post("/v1/completions", json={"prompt": TEXT, "temperature": 0} | fields)
        assert reply.status_code == 200, reply.text
        if not fields.get("stream"):
            return reply.json()["choices"]
        *events, _ = (line.removeprefix("data: ") for line in reply.text.split("\n\n") if line)
        return [json.loads(event)["choices"][0] for event in events]

    return call


def message(reply):
    return reply["choices"][0]["message"]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_with_logprobs_scores_the_prompt(server, complete, max_tokens):
    score, fields = (
        server.model.score(TEXT),
        {"echo": True, "logprobs": 1, "max_tokens": max_tokens},
    )
    length = len(score.token_ids)
    for choice in (*complete(**fields), *complete(prompt=[score.token_ids] * 2, n=2, **fields)):
        columns = choice["logprobs"]
        assert {len(column) for column in columns.values()} == {length + max_tokens}
        assert (columns["token_logprobs"][0], columns["top_logprobs"][0]) == (None, None)
        assert columns["token_logprobs"][1:length] == pytest.approx(score.logprobs, abs=1e-4)
        # The BOS is not in the text, and half of a character takes no room in it.
        shown = [server.model.decode(score.token_ids[:end]).rstrip("�") for end in range(length)]
        assert columns["text_offset"][:length] == [len(text) for text in shown]
        assert columns["text_offset"][length:][:1] == [len(TEXT)][:max_tokens]
        assert choice["text"].startswith(TEXT)
        # A greedy token is its row's best, which is how harnesses tell.
        pairs = list(zip(columns["token_logprobs"], columns["top_logprobs"], strict=True))
        assert all(own == max(top.values()) for own, top in pairs[length:])
        assert any(own < max(top.values()) for own, top in pairs[1:length])
    (whole,), streamed = complete(**fields), complete(stream=True, **fields)
    *_, joined = accumulate(choice["logprobs"]["text_offset"] for choice in streamed)
    assert joined == whole["logprobs"]["text_offset"]


def test_prompt_logprobs_have_vllms_form(server, chat, complete):
    (choice,) = complete(prompt_logprobs=2, max_tokens=1)
    reply = chat(prompt_logprobs=2, max_tokens=1, n=2)
    for rows, ids in (
        (choice["prompt_logprobs"], server.model.encode(TEXT, raw=True)),
        (reply["prompt_logprobs"], server.model.encode(HELLO)),
    ):
        own = [row[str(token)] for row, token in zip(rows[1:], ids[1:], strict=True)]
        expected = server.model.score(ids).logprobs
        assert [entry["logprob"] for entry in own] == pytest.approx(expected, abs=1e-4)
        for row, entry in zip(rows[1:], own, strict=True):
            assert {other["rank"] for other in row.values()} == {1, 2, entry["rank"]}
        assert rows[0] is None


def test_too_many_prompt_logprobs_are_refused_before_any_is_computed(server, http, monkeypatch):
    monkeypatch.setattr(logprobs, "MAX_PROMPT_LOGPROBS", 39)
    scoring = {"prompt": [5] * 10, "messages": HELLO, "prompt_logprobs": 2, "n": 2}
    for path in ("/v1/completions", "/v1/chat/completions"):
        assert "the limit is 39" in http.post(path, json=scoring).json()["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"choice": ['"é."']}},
        {"structured_outputs": {"regex": '"é[.]"'}},
        {"structured_outputs": {"json": {"const": "é."}}},
        {"structured_outputs": {"grammar": 'root ::= "\\"é.\\""'}},
        {"guided_choice": ['"é."']},
        {"guided_regex": '"é[.]"'},
        {"guided_json": '{"const": "é."}'},
        {"guided_grammar": 'start: "\\"é.\\""'},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": "é."}}}},
    ],
)
def test_each_field_for_a_format_holds_on_both_routes(chat, complete, fields):
    assert message(chat(**fields))["content"] == complete(**fields)[0]["text"] == '"é."'


def test_thousands_of_choices_are_taken_but_a_long_grammar_in_gbnf_is_not(http, chat):
    choices = [f"item {index}" for index in range(3000)]
    assert message(chat(guided_choice=choices))["content"] in choices
    rules = "".join(f"r{index} ::= r{index + 1}\n" for index in range(3000))
    reply = http.post("/v1/completions", json={"prompt": "a", "guided_grammar": rules})
    assert "may have 256 rules" in reply.json()["error"]["message"]


def test_a_required_call_among_allowed_tools_relaxes_keywords(chat):
    unique = tool("pick", type="array", items={"enum": [1]}, maxItems=1, uniqueItems=True)
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [unique]}}
    reply = chat(tools=[tool("move"), unique], tool_choice=choice, parallel_tool_calls=False)
    assert [call["function"]["name"] for call in message(reply)["tool_calls"]] == ["pick"]


def test_fields_that_change_the_prompt(server, chat, complete):
    whole, bare = server.model.encode(HELLO), server.model.score(HELLO).token_ids
    assert len(bare) < len(whole)
    for ask, fields, expected in (
        (chat, {"add_generation_prompt": False}, bare),
        (chat, {"chat_template_kwargs": {"add_generation_prompt": False}}, bare),
        (chat, {"chat_template_kwargs": {"bos_token": ""}}, whole),
        (chat, {"reasoning_effort": "high"}, server.model.encode(HELLO, thinking=True)),
        (complete, {"add_special_tokens": False}, server.model.encode(TEXT, raw=True)[1:]),
    ):
        server.says(".")
        ask(**fields)
        assert server.prompt == expected


def test_fields_that_change_what_is_returned(server, chat):
    bang = server.model.encode("!", raw=True)[-1]
    for fields, expected in (
        ({}, ("hm", "a! b")),
        ({"stop_token_ids": [bang]}, ("hm", "a!")),
        ({"stop": "!"}, ("hm", "a")),
        ({"stop": "!", "include_stop_str_in_output": True}, ("hm", "a!")),
        ({"include_reasoning": False}, (None, "a! b")),
    ):
        server.says("<|channel>thought\nhm<channel|>a! b")
        answer = message(chat(**fields))
        assert (answer.get("reasoning"), answer["content"]) == expected


@pytest.mark.logs_warnings
def test_a_field_with_no_effect_is_named_in_the_reply_and_logged_once(
    http, chat, caplog, monkeypatch
):
    monkeypatch.setattr(envelope, "_logged", set())
    harmless = {"user": "me", "store": False, "bad_words": [], "length_penalty": 1.0, "min_p": None}
    assert "ignored_fields" not in chat(max_tokens=1, tools=[tool("move")] * 2, **harmless)
    fields = {
        "max_tokens": 1,
        "regex": "a",
        "guided_choice": ["b"],
        "tools": [tool("move", type="string"), tool("move")],
        "continue_final_message": True,
        "top_logprobs": 3,
        "use_beam_search": True,
        "stream_options": {"new": 1},
    }
    names = """guided_choice continue_final_message tools[0] top_logprobs use_beam_search
        stream_options.new""".split()
    assert chat(**fields)["ignored_fields"] == names
    stream = http.post("/v1/chat/completions", json=fields | {"messages": HELLO, "stream": True})
    assert stream.text.count(json.dumps(names)) == 1
    assert [record.args[0] for record in caplog.records if record.name == "genloop"] == names

    strict = {"tools": [{"name": "move", "strict": True}], "max_tokens": 1}
    assert chat(**strict)["ignored_fields"] == ["tools.strict"]
    assert "ignored_fields" not in chat(tool_choice="required", **strict)
    thinking = {"type": "enabled", "budget_tokens": 1024}
    asking = {"messages": HELLO, "max_tokens": 1, "thinking": thinking}
    assert http.post("/v1/messages", json=asking).json()["ignored_fields"] == [
        "thinking.budget_tokens"
    ]
    asking = {"input": "hello", "max_output_tokens": 1, "store": True, "text": {"verbosity": "low"}}
    assert http.post("/v1/responses", json=asking).json()["ignored_fields"] == [
        "store",
        "text.verbosity",
    ]


def test_the_tokenizers_routes(server, http):
    model, text = server.model, "a<turn|> é"
    ids = model.encode(text, raw=True)
    assert http.post("/tokenize", json={"prompt": text}).json() == {
        "count": len(ids),
        "max_model_len": model.context_length,
        "tokens": ids,
        "token_strs": None,
    }
    bare = {"prompt": text, "add_special_tokens": False, "return_token_strs": True}
    reply = http.post("/tokenize", json=bare).json()
    assert (reply["tokens"], reply["token_strs"][1]) == (ids[1:], "<turn|>")
    assert http.post("/detokenize", json={"tokens": ids[1:]}).json() == {"prompt": text}
    assert http.post("/tokenize", json=bare | {"prompt": ""}).json()["count"] == 0
    chatting = {"messages": HELLO, "tools": [tool("move")]}
    assert http.post("/tokenize", json=chatting).json()["tokens"] == model.encode(
        HELLO, tools=[tool("move")]
    )
    assert http.post("/detokenize", json={"tokens": [model.vocab_size]}).status_code == 400
    assert http.get("/tokenizer_info").json()["bos_token"] == "<bos>"


def test_openais_stream_helper_gets_each_choices_logprobs_once(openai_client):
    fields = {"model": "any", "messages": HELLO, "n": 3, "max_tokens": 4, "logprobs": True}
    with openai_client.chat.completions.stream(**fields, extra_body={"ignore_eos": True}) as stream:
        list(stream)
        choices = stream.current_completion_snapshot.choices
    assert [(c.message.role, len(c.logprobs.content)) for c in choices] == [("assistant", 4)] * 3


@pytest.mark.logs_warnings
def test_an_empty_list_of_choices_is_named_as_ignored(chat):
    assert chat(guided_choice=[], max_tokens=1)["ignored_fields"] == ["guided_choice"]
