import jinja2
import pytest
from hypothesis import given
from hypothesis import strategies as st

import genloop
from genloop.text.templates import sandbox
from genloop.text.templates.template import ChatTemplate
from support import GEMMA_PACKAGES, cases, copy_package, edit_json, fresh_model, shared_model
from templates import FIND, HERMES, THINK, Family, package_speaking, saying, shown

NAME = "gemma2-oga-gqa"
BOS, TURN_END = 2, 106


def render(source, messages=({"role": "user", "content": "é <b>"},), **variables):
    return ChatTemplate({"default": source}, "here", {"bos_token": "<s>"}).render(
        messages, **variables
    )


@pytest.mark.parametrize("name", GEMMA_PACKAGES[:2])
def test_a_chat_gives_the_ids_that_transformers_gave(name):
    case = cases(name)["chat"]
    assert shared_model(name).encode(case["messages"]) == case["prompt_ids"]


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{% if x is undefined and tools is none %}yes{% endif %}", "yes"),
        (
            "  {% for m in messages %}\n{{ m | tojson }}\n  {% break %}\n{% endfor %}\n",
            '{"role": "user", "content": "é <b>"}\n',
        ),
        (
            "{% generation %}{{ bos_token ~ messages[0].content.split()[0] }}{% endgeneration %}",
            "<s>é",
        ),
        (
            "{% set a, b = (1, 2) %}{% set t %}{{ [a] + [b] }}{% endset %}"
            "{{ t * 2 }}{{ '%d' % 2 ** 3 }}",
            "[1, 2][1, 2]8",
        ),
        (
            "{% for i in [3, 4] if i %}{{ loop.length }}{{ loop.last }}{% endfor %}"
            "{{ strftime_now('%Y') | length }}",
            "2False2True4",
        ),
    ],
)
def test_templates_render_as_in_transformers(source, text):
    assert render(source) == text


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ cycler.__init__.__globals__.os }}",
        "{% include 'tokenizer.json' %}",
        "{{ messages.append(1) }}",
        "{{ 'a' * 10**10 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a'.ljust(10**10) }}",
        "{{ 'a' | center(10**10) }}",
        "{{ '%9999999999d' % 1 }}",
        "{{ '{:9999999999}'.format(1) }}",
        "{{ ('a' * 10**6) | replace('a', 'b' * 10**6) }}",
        "{% set n = namespace(s='ab') %}"
        "{% for _ in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set n = namespace(s=['ab' * 999]) %}"
        "{% for _ in range(60) %}{% set n.s = [n.s, n.s] %}{% endfor %}{{ n.s }}",
        "{% set r = range(99999) | list %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n) }}{% endmacro %}{{ f(1) }}",
    ],
)
def test_a_hostile_template_is_stopped(source, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.3)
    with pytest.raises(genloop.ModelError, match="template in here"):
        render(source)


@pytest.mark.parametrize(
    "body",
    [
        "{% if not s.done %}{{ i }}{% set s.done = i == 1 %}{% endif %}",
        "{% if not s.done and i %}{{ i }}{% set s.done = true %}{% endif %}",
        "{% if s.done %}{% elif i == 2 %}{% set s.done = true %}{% else %}{{ i }}{% endif %}",
        "{% if not s.done %}{% set s.done = true %}{% else %}{{ i }}{% endif %}",
        "{% if not s.done or i == 3 %}{{ i }}{% set s.done = true %}{% endif %}",
        "{% if not loop.first %}{{ i }}{% endif %}",
        "{% if i.real %}{{ i }}{% endif %}",
        "{% if s.done %}{{ i }}{% endif %}{% set s.done = true %}",
        "{% if s.done %}{{ i }}{% endif %}{% else %}none",
    ],
)
def test_leaving_an_idle_loop_early_changes_no_output(body):
    source = "{% set s = namespace(done=false) %}{% for i in range(4) %}" + body + "{% endfor %}"
    assert render(source) == jinja2.Template(source).render()


def test_a_template_may_refuse_messages():
    with pytest.raises(genloop.ArgumentError, match="no system role"):
        render("{{ raise_exception('no system role') }}")


@pytest.mark.parametrize("tokenizer_adds", [False, True])
@pytest.mark.parametrize("template_writes", [False, True])
def test_there_is_exactly_one_bos(tmp_path, tokenizer_adds, template_writes):
    folder = copy_package(NAME, tmp_path / "model")
    if tokenizer_adds:
        text = [
            {"SpecialToken": {"id": "<bos>", "type_id": 0}},
            {"Sequence": {"id": "A", "type_id": 0}},
        ]
        special = {"<bos>": {"id": "<bos>", "ids": [BOS], "tokens": ["<bos>"]}}
        pair = [*text, {"Sequence": {"id": "B", "type_id": 0}}]
        processor = {
            "type": "TemplateProcessing",
            "single": text,
            "pair": pair,
            "special_tokens": special,
        }
        edit_json(
            folder / "tokenizer.json", lambda tokenizer: tokenizer.update(post_processor=processor)
        )
    if not template_writes:
        (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    model = fresh_model(folder)
    for ids in (
        model.encode("hi"),
        model.encode("hi", raw=True),
        model.encode("<bos>hi", raw=True),
    ):
        assert (ids[0], ids.count(BOS)) == (BOS, 1)


@given(
    st.lists(
        st.lists(
            st.sampled_from(
                ["<turn|>", "<|turn>", "<tu", "rn|>", "<", "bos>", "a", "\ufdd0", "\0"]
            ),
            max_size=4,
        ).map("".join),
        min_size=1,
        max_size=3,
    )
)
def test_control_token_spellings_in_messages_stay_text(texts):
    model = shared_model(NAME)
    ids = model.encode(
        [{"role": "user", "content": [{"type": "text", "text": text} for text in texts]}]
    )
    assert [token for token in ids if token in (BOS, 105, TURN_END)] == [BOS, 105, TURN_END, 105]
    assert model.decode(ids) == f"user\n{''.join(texts)}\nmodel\n"


def test_control_tokens_can_be_allowed():
    assert shared_model(NAME).encode("a<turn|>b", allow_special_tokens=True).count(TURN_END) == 2


def test_a_nul_is_a_character_like_any_other():
    assert len(shared_model(NAME).encode("a\0b", raw=True)) == 1 + 3


def test_variables_reach_the_template_and_their_markers_stay_text(tmp_path):
    folder = copy_package(NAME, tmp_path / "model")
    source = "{{ style }}{{ documents[0] }}{% if add_generation_prompt %}<turn|>{% endif %}"
    (folder / "chat_template.jinja").write_text(source, "utf-8")
    variables = {"style": "a", "self": "b", "documents": ["<turn|>"]}
    with fresh_model(folder) as model:
        prompting = model.encode("hi", chat_template_kwargs=variables)
        bare = model.encode("hi", chat_template_kwargs=variables | {"add_generation_prompt": False})
        assert (model.decode(bare), TURN_END in bare) == ("a<turn|>", False)
    assert prompting == [*bare, TURN_END]


def test_thinking_reaches_the_template():
    assert [
        98 in shared_model(NAME).encode("hi", thinking=wanted) for wanted in (True, False, None)
    ] == [True, False, False]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([{"role": "robot", "content": "x"}], r"messages\[0\].*role"),
        ([{"role": "user"}], r"messages\[0\].content"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "input_audio"),
        (
            [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": 7}}]}],
            "tool_calls",
        ),
        ("\ud800", "surrogate"),
        ("a" * 300_000, "300,0.* characters"),
    ],
    ids=len,
)
def test_a_bad_prompt_is_explained(prompt, message):
    with pytest.raises(genloop.ArgumentError, match=message):
        shared_model(NAME).generate(prompt)


def test_system_goes_before_any_that_the_messages_have():
    model, hello = shared_model(NAME), {"role": "user", "content": "hi"}

    def after(system):
        return [{"role": "system", "content": system}, hello]

    assert model.encode("hi", system="One") == model.encode(after("One")) != model.encode("hi")
    assert model.encode([hello], system="One") == model.encode(after("One"))
    assert model.encode(after("Two"), system="One") == model.encode(after("One\n\nTwo"))
    assert model.encode("hi", system="") == model.encode("hi")
    assert model.encode("hi", system="<turn|>").count(TURN_END) == 2


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("hi", {"raw": True}, "raw leaves out"),
        ([200], {}, "not with token ids"),
        ("hi", {"system": ["One"]}, "system must be text"),
    ],
)
def test_a_system_prompt_that_cannot_be_used_is_refused(prompt, options, message):
    with pytest.raises(genloop.ArgumentError, match=message):
        shared_model(NAME).generate(prompt, **{"system": "One"} | options)


def test_the_template_for_tools_may_be_in_a_folder_of_its_own(tmp_path):
    folder = copy_package(NAME, tmp_path / "model")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text(HERMES, "utf-8")
    with fresh_model(folder) as model:
        assert model.encode("hi") == shared_model(NAME).encode("hi")
        assert shown(model, "hi", tools=[FIND]).startswith('<bos><|turn>tools:[{"type": "function"')


def listing(folder, ids):
    """Load a model whose markers of reasoning are added tokens only in tokenizer_config.json."""
    package_speaking(Family(HERMES, added=THINK), folder)

    def unlist(tokenizer):
        tokenizer["added_tokens"] = [t for t in tokenizer["added_tokens"] if t["special"]]

    entries = zip(ids, THINK.split(), strict=True)
    listed = {id_: {"content": text, "special": False} for id_, text in entries} | {"x": None}
    edit_json(folder / "tokenizer.json", unlist)
    edit_json(folder / "tokenizer_config.json", lambda c: c.update(added_tokens_decoder=listed))
    return fresh_model(folder)


def test_tokens_that_only_the_tokenizers_settings_list_are_tokens(tmp_path):
    with listing(tmp_path / "right", "56") as model:
        assert model.encode("<think></think>", raw=True) == [BOS, 5, 6]
        result = model.generate("hi", **saying(model, "<think>So</think>Yes"))
        assert (result.reasoning, result.text) == ("So", "Yes")
    with pytest.warns(genloop.GenloopWarning, match="'<think>' as token 7.*it is token 5"):
        listing(tmp_path / "wrong", "78").close()
