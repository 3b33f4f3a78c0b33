"""Small chat templates in the manner of real ones, and tiny models that have them."""

import os
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

from genloop.api.model import runtime_of
from support import copy_package, edit_json, forcing, fresh_model, package

TURN_END = 106
_PACKAGE = "gemma2-oga-gqa"


@dataclass(frozen=True)
class Family:
    """A made-up model family: its chat template, and the tokens that its tokenizer adds."""

    template: str
    special: str = ""  # The control tokens that its tokenizer has, apart from those of a turn.
    added: str = ""  # Its other added tokens.
    call: str = ""  # How it writes a call of `find` with `place` Oslo and `days` 3.


def chat(calls, declared="{{ tools | tojson }}", result="{{ m.content }}", before="", prompt=""):
    """Return a template of turns, in which `calls` prints the calls of the message `m`."""
    return (
        before + "{{ bos_token }}{% if tools %}<|turn>tools:" + declared + "<turn|>{% endif %}"
        "{% for m in messages %}<|turn>{{ m.role }}:"
        "{% if m.role == 'tool' %}" + result + "{% else %}{{ m.content }}{% endif %}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<turn|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn>assistant:" + prompt + "{% endif %}"
    )


def each_call(body, between=""):
    return (
        "{% for c in m.tool_calls %}{% set f = c.function %}" + body + "{% if not loop.last %}"
        f"{between}{{% endif %}}{{% endfor %}}"
    )


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


Q = '<|"|>'
# Like Gemma-4's, it prints only a few of a schema's keywords.
GEMMA_MACROS = (
    "{% macro value(v) %}{% if v is string %}" + Q + "{{ v }}" + Q + "{% elif v is mapping %}"
    "{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ '' if loop.last else ',' }}"
    "{% endfor %}}{% elif v is sequence %}[{% for x in v %}{{ value(x) }}"
    "{{ '' if loop.last else ',' }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "{% macro schema(s) %}{{ s.type | upper }}{{ '?' if s.nullable }}{{ s.description }}"
    "{% if s.properties %}({% for k, p in s.properties.items() if k != 'description' %}"
    "{{ k }}={{ schema(p) }};{% endfor %}){% endif %}{{ s.required | join('!') }}"
    "{% if s['items'] is mapping %}[{{ schema(s['items']) }}]{% endif %}{% endmacro %}"
)
ALTERNATES = (
    "{% for m in messages if m.role not in ('system', 'tool') and not m.tool_calls %}"
    + refuse("(m.role == 'user') != (loop.index0 is even)")
    + "{% endfor %}"
)
ARGUMENTS = '{"place": "Oslo", "days": 3}'
OBJECT = f'{{"name": "find", "arguments": {ARGUMENTS}}}'
THINK = "<think> </think>"
DEEPSEEK = "<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜>"
HERMES = chat(each_call("<tool_call>\n{{ f | tojson }}\n</tool_call>"))
QWEN_CALLS = each_call(
    "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
# `now.asked` is the index of the user's last message. Only reasoning after it is printed.
LAST_QUESTION = (
    "{% set now = namespace(asked=-1, is_open=false, role='') %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set now.asked = loop.index0 %}{% endif %}{% endfor %}"
)
GEMMA_TURNS = """
{%- macro body(content) %}{% if content is string %}{{ content | trim }}{% else %}
    {%- for p in content %}{{ p.text | trim if p.type == 'text' else '<|image|>' }}{% endfor %}
{%- endif %}{% endmacro %}
{{- bos_token }}
{%- if tools or enable_thinking %}<|turn>system:{{ '<|think|>' if enable_thinking }}
    {%- for t in tools or [] %}{{ t.function.name }} {{ t.function.description }}
        {{- ' ' ~ schema(t.function.parameters or {}) }}
    {%- endfor %}<turn|>
{%- endif %}
{%- for m in messages %}{% if m.role != 'tool' %}
    {%- set at, next = loop.index0, namespace(role='', results=[]) %}
    {%- for later in range(at + 1, messages | length) %}{% if not next.role %}
        {%- if messages[later].role != 'tool' %}{% set next.role = messages[later].role %}
        {%- elif m.tool_calls %}{% set next.results = next.results + [messages[later]] %}{% endif %}
    {%- endif %}{% endfor %}
    {%- if not m.role == now.role == 'assistant' %}<|turn>{{ m.role }}:{% endif %}
    {%- if m.reasoning and at > now.asked and (is_current or m.tool_calls) %}
        {{- '<|channel>thought\\n' ~ m.reasoning ~ '\\n<channel|>' }}
    {%- endif %}
    {%- for c in m.tool_calls %}
        {{- '<|tool_call>call:' ~ c.function.name ~ value(c.function.arguments) }}<tool_call|>
    {%- endfor %}
    {%- for r in next.results %}{% set parts = [] if r.content is string else r.content %}
        {{- '<|tool_response>' ~ (parts | join(attribute='text') if parts else r.content) }}
        {{- '<tool_response|>' }}
        {%- for p in parts if is_current and p.type == 'image' %}<|image|>{% endfor %}
    {%- endfor %}
    {{- body(m.content) }}
    {%- set now.role = m.role %}{% set now.is_open = m.tool_calls and (next.results or 'waiting') %}
    {%- if now.is_open == 'waiting' %}<|tool_response>
    {%- elif is_current and m.role == next.role == 'assistant' %}
    {%- elif m.content or not next.results or (is_current and next.role) %}<turn|>{% endif %}
{%- endif %}{% endfor %}
{%- if add_generation_prompt and not now.is_open %}<|turn>assistant:
{%- elif add_generation_prompt and is_current and enable_thinking and now.is_open != 'waiting' %}
    {{- '<|channel>thought\\n' }}
{%- endif %}"""


def gemma(is_current):
    """Return a family that behaves as Gemma-4's template does, from July 2026 or before it.

    Both versions print calls, their results and then the message's text, all in one turn, which
    text closes. They add no generation prompt after a call, sort arguments, and scan forward from
    every message. The earlier one closes each answer without opening the next, and drops a result's
    images.
    """
    return Family(
        f"{GEMMA_MACROS}{LAST_QUESTION}{{% set is_current = {is_current} %}}{GEMMA_TURNS}",
        f"<|tool_call> <tool_call|> {Q} <|channel> <channel|> <|tool_response> <tool_response|> "
        "<|think|>",
        call=f"<|tool_call>call:find{{days:3,place:{Q}Oslo{Q}}}<tool_call|>",
    )


# Like Qwen3.5's, it takes a system message only at the start, and opens a thought for the model.
QWEN_35 = Family(
    LAST_QUESTION + "{% if tools %}<|turn>tools:{{ tools | tojson }}<turn|>{% endif %}"
    "{% for m in messages %}"
    + refuse("m.role == 'system' and not loop.first")
    + "<|turn>{{ m.role }}:{% if m.role == 'assistant' and loop.index0 > now.asked %}"
    "<think>\n{{ m.reasoning_content | trim }}\n</think>\n\n{% endif %}{{ m.content | trim }}"
    "{{ '\n\n' if m.content and m.tool_calls }}" + QWEN_CALLS + "<turn|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn>assistant:<think>\n"
    "{{ '\n</think>\n\n' if enable_thinking is false }}{% endif %}",
    added=f"<tool_call> </tool_call> {THINK}",
)

FAMILIES = {
    "Gemma-4": gemma(is_current=True),
    "Gemma-4, earlier": gemma(is_current=False),
    "Hermes JSON": Family(
        HERMES,
        added=f"<tool_call> </tool_call> {THINK}",
        call=f"<tool_call>\n{OBJECT}\n</tool_call>",
    ),
    "Hermes JSON, spelt": Family(HERMES, call=f"<tool_call>\n{OBJECT}\n</tool_call>"),
    "Qwen XML": Family(
        chat(QWEN_CALLS),
        added=f"<tool_call> </tool_call> {THINK}",
        call="<tool_call>\n<function=find>\n<parameter=place>\nOslo\n</parameter>\n"
        "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
    ),
    "GLM": Family(
        chat(
            each_call(
                "<tool_call>{{ f.name }}{% for k, v in f.arguments.items() %}<arg_key>{{ k }}"
                "</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>"
            )
        ),
        added="<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        call="<tool_call>find\n<arg_key>place</arg_key>\n<arg_value>Oslo</arg_value>"
        "<arg_key>days</arg_key><arg_value>3</arg_value></tool_call>",
    ),
    "Llama-3 JSON": Family(
        chat(
            refuse("m.tool_calls | length > 1 or m.content")
            + each_call('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
        ),
        "<|python_tag|>",
        call=f'{{"name": "find", "parameters": {ARGUMENTS}}}',
    ),
    "Mistral list": Family(
        chat(
            "[TOOL_CALLS]["
            + each_call(refuse("c.id | length != 9") + "{{ dict(f, id=c.id) | tojson }}", ", ")
            + "]",
            result=refuse("m.tool_call_id | length != 9") + "{{ m.tool_call_id }}={{ m.content }}",
            before=ALTERNATES,
        ),
        "[TOOL_CALLS]",
        call=f"[TOOL_CALLS][{OBJECT}]",
    ),
    "Mistral [ARGS]": Family(
        chat(each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")),
        "[TOOL_CALLS] [ARGS] [THINK] [/THINK]",
        call=f"[TOOL_CALLS]find[ARGS]{ARGUMENTS}",
    ),
    "LFM2": Family(
        chat(
            "<|tool_call_start|>["
            + each_call(
                "{{ f.name }}({% for k, v in f.arguments.items() %}{{ k }}={{ v | pprint }}"
                "{{ '' if loop.last else ', ' }}{% endfor %})",
                ", ",
            )
            + "]<|tool_call_end|>"
        ),
        "<|tool_call_start|> <|tool_call_end|>",
        call='<|tool_call_start|>[find(place="Oslo", days=3)]<|tool_call_end|>',
    ),
    # It declares no tools, joins the arguments as text, and prints calls only with no content.
    "DeepSeek-V3.1": Family(
        chat(
            "{% if m.content is none %}<｜tool▁calls▁begin｜>"
            + each_call(
                "<｜tool▁call▁begin｜>{{ f.name + '<｜tool▁sep｜>' + f.arguments }}"
                "<｜tool▁call▁end｜>"
            )
            + "<｜tool▁calls▁end｜>{% endif %}",
            declared="",
        ).replace("{% else %}{{ m.content }}", "{% else %}{{ m.content or '' }}"),
        added=f"{DEEPSEEK} <｜tool▁sep｜> {THINK}",
        call=f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>find<｜tool▁sep｜>{ARGUMENTS}"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "gpt-oss": Family(
        "{% if tools %}<|start|>tools<|message|>{{ tools | tojson }}<|end|>{% endif %}"
        "{% for m in messages %}{% if m.tool_calls %}"
        + refuse("m.content and m.thinking")
        + "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}"
        "<|end|>{% endif %}{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions."
        "{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
        "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}"
        "<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
        "<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|> <|return|>",
        call=f"<|channel|>commentary to=functions.find <|constrain|>json<|message|>{ARGUMENTS}",
    ),
    "Hermes JSON, declared only": Family(
        chat("", declared="{{ tools | tojson }} Write <tool_call>...</tool_call>."),
        call=f"<tool_call>\n{OBJECT}\n</tool_call>",
    ),
    # Like Gemma-3's, it knows no tools, and wants the user and the assistant to take turns.
    "Hermes JSON, undeclared": Family(
        chat(
            "",
            declared="",
            before=refuse("'tool' in messages | map(attribute='role')") + ALTERNATES,
        ),
        call=f"<tool_call>\n{OBJECT}\n</tool_call>",
    ),
}
FIND = {
    "name": "find",
    "description": "Finds things.",
    "parameters": {
        "type": "object",
        "properties": {"place": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["place"],
    },
}


def package_speaking(family, folder):
    """Write a tiny package with the family's template and tokenizer, and return its folder."""
    return _give_family(copy_package(_PACKAGE, folder), family)


def _give_family(folder, family):
    """Write the family's template, and a tokenizer of its markers and single characters."""

    def retrain(tokenizer):
        vocabulary = {id_: text for text, id_ in tokenizer["model"]["vocab"].items()}
        kept = [t for t in tokenizer["added_tokens"] if t["id"] in (0, 1, 2, 3, 105, TURN_END)]
        for token in tokenizer["added_tokens"]:
            if token not in kept:
                vocabulary[token["id"]] = f"unused{token['id']}"
        markers = [(text, True) for text in family.special.split()]
        markers += [(text, False) for text in family.added.split()]
        for id_, (text, special) in enumerate(markers, 5):
            vocabulary[id_] = text
            kept.append(kept[0] | {"id": id_, "content": text, "special": special})
        tokenizer["model"] |= {
            "vocab": {text: id_ for id_, text in vocabulary.items()},
            "merges": [],
        }
        tokenizer["added_tokens"] = sorted(kept, key=lambda token: token["id"])

    shutil.copy(package(_PACKAGE) / "tokenizer.json", folder)
    edit_json(folder / "tokenizer.json", retrain)
    (folder / "chat_template.jinja").write_text(family.template, "utf-8")
    return folder


@cache
def _shared_folder():
    """Return the folder that `speaking` loads every family from, so that it is planned once."""
    return copy_package(_PACKAGE, Path(mkdtemp(dir=os.environ["GENLOOP_CACHE"])) / "model")


@cache
def speaking(family):
    """Return a loaded model of a `Family`, or of the one in `FAMILIES` with that name."""
    return fresh_model(_give_family(_shared_folder(), FAMILIES.get(family, family)))


def codec_of(model):
    return runtime_of(model).codec


def tokens(model, text):
    """Encode text with its markers as tokens, except between two `¦`, where they are characters."""
    tokenizer, ids = codec_of(model).tokenizer, []
    for index, part in enumerate(text.split("¦")):
        for piece in part if index % 2 else [part]:
            ids += tokenizer.encode(piece)
    return ids


def saying(model, text):
    """Return options under which the model writes this text, and then stops."""
    return forcing(tokens(model, text))


def shown(model, prompt, **options):
    """Return the text of the prompt that the model would see, with its control tokens."""
    return codec_of(model).tokenizer.decode(model.encode(prompt, **options), skip_special=False)
