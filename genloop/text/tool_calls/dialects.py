"""Tables of the syntax that each model family uses for tool calls and for reasoning.

A tool-call syntax is called a "dialect", and is one row of `DIALECTS`. That row is all that is
needed to parse calls, to write calls into a prompt, and to enforce calls with a grammar.
docs/internals/templates.md says how to add a dialect.
"""

from typing import Literal, NamedTuple


class LiteralSyntax(NamedTuple):
    """A syntax that writes a tool call's arguments as literals, as in `(city="Oslo", days=3)`."""

    brackets: str  # The two characters around the arguments.
    assign: str  # Between an argument's name and its value.
    colon: str  # The same, in an object that is an argument's value.
    comma: str
    keywords: tuple[str, str, str]  # For true, false and null.
    # Goes around a string, which then has no escapes. Keys are then bare and sorted. If `quote` is
    # empty, strings and the keys of objects are quoted as in JSON.
    quote: str = ""


class TagSyntax(NamedTuple):
    """A syntax that wraps each argument of a tool call in XML-like tags.

    An example is `<parameter=city>Oslo</parameter>`. A string value is written without quotes. Any
    other value is written as JSON.
    """

    pattern: str  # One argument, with `$key` and `$value`.
    json_pattern: str = ""  # For a value that is not a string, if that has other tags.


# "json" is a JSON object. With "json call" the name is in a JSON object too, whose keys may come in
# any order.
ArgumentSyntax = Literal["json", "json call"] | LiteralSyntax | TagSyntax


class Dialect(NamedTuple):
    """A model family's syntax for tool calls.

    The text from `opener` to `closer` is a "block", and holds one or more calls. `call_pattern` is
    the pattern of one call, such as `call:$name$arguments`.

    A pattern must have the placeholders `$name` and `$arguments`. A pattern may also have `$id` for
    the call's id, and `$any` for text to skip. White space in a pattern is written as given, but is
    optional when parsing.
    """

    name: str
    opener: str  # Empty if the calls simply begin the output.
    call_pattern: str
    closer: str  # Empty if the block runs to the end of the output, or to the next opener.
    argument_syntax: ArgumentSyntax
    separator: str | None = None  # Between the calls of a block. None if a block has one call.
    brackets: str = ""  # Two characters that go around a block's calls.
    between_blocks: str | None = ""  # None if the output has only one block.
    # These variants are never written, and are accepted only in a call to a tool that was offered.
    other_openers: tuple[str, ...] = ()
    other_call_patterns: tuple[str, ...] = ()
    bare_prefixes: tuple[str, ...] = ()  # One of these starts a block that has no opener.

    @property
    def sorts_keys(self) -> bool:
        """Whether the model's template prints the keys of arguments in alphabetical order."""
        return isinstance(self.argument_syntax, LiteralSyntax) and bool(self.argument_syntax.quote)


class ReasoningSyntax(NamedTuple):
    """A model family's delimiters for reasoning, such as `<think>` and `</think>`."""

    opener: str
    closer: str
    label: str = ""  # A word after the opener that is not part of the reasoning.
    enabling_token: str = ""  # A token with which the prompt asks for reasoning.
    can_open_anywhere: bool = False  # Otherwise the opener counts only before the response text.
    # These are for a model, such as gpt-oss, whose output is a series of messages with headers.
    header: tuple[str, str] | None = None  # What begins and ends a header.
    next_message: str = ""  # Between a closer and the next header.
    answer_header: str = ""  # The header of the final response text.
    preamble_header: str = ""  # The header of text that comes before a call.

    def unclosed_reasoning(self, text: str) -> str | None:
        """If `text` starts with `<think>` and has no `</think>`, return what follows the tag.

        Otherwise return None. The actual tags depend on the model family.
        """
        if not text.startswith(self.opener) or self.closer in text:
            return None
        return text.removeprefix(self.opener).removeprefix(self.label).lstrip()


GEMMA_LITERALS = LiteralSyntax("{}", ":", ":", ",", ("true", "false", "null"), quote='<|"|>')
PYTHON_LITERALS = LiteralSyntax("()", "=", ": ", ", ", ("True", "False", "None"))

_CALL_OBJECT = '{"name": "$name", "arguments": $arguments}'
_OBJECT_STARTS = ('{"name"', '{"type"', '{"parameters"', '{"arguments"', "{ ", "{\n")
_DEEPSEEK_OPENER, _DEEPSEEK_CLOSER = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_DSML_CALL = '\n<｜DSML｜invoke name="$name">\n$arguments</｜DSML｜invoke>\n'
_DSML_TAGS = TagSyntax(
    '<｜DSML｜parameter name="$key" string="true">$value</｜DSML｜parameter>\n',
    '<｜DSML｜parameter name="$key" string="false">$value</｜DSML｜parameter>\n',
)


def _json_list_dialect(
    name: str, opener: str, closer: str, bare_prefixes: tuple[str, ...] = ()
) -> Dialect:
    dialect = Dialect(name, opener, _CALL_OBJECT, closer, "json call", ", ", "[]", None)
    return dialect._replace(bare_prefixes=bare_prefixes)


def _single_block_dialect(
    name: str, opener: str, call: str, closer: str, arguments: ArgumentSyntax
) -> Dialect:
    return Dialect(name, opener, call, closer, arguments, separator="", between_blocks=None)


# The default, for a model whose template and tokenizer show no dialect.
HERMES = Dialect(
    "Hermes JSON",
    "<tool_call>",
    f"\n{_CALL_OBJECT}\n",
    "</tool_call>",
    "json call",
    between_blocks="\n",
)

# Of dialects that share an opener, the first is taken when the template prints no calls.
DIALECTS = [
    HERMES,
    Dialect(
        "Qwen XML",
        "<tool_call>",
        "\n<function=$name>\n$arguments</function>\n",
        "</tool_call>",
        TagSyntax("<parameter=$key>\n$value\n</parameter>\n"),
        between_blocks="\n",
    ),
    Dialect(
        "GLM",
        "<tool_call>",
        "$name\n$arguments",
        "</tool_call>",
        TagSyntax("<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n"),
        between_blocks="\n",
    ),
    Dialect(
        "Llama-3 JSON",
        "",
        '{"name": "$name", "parameters": $arguments}',
        "",
        "json call",
        between_blocks=None,
        other_openers=("<|python_tag|>",),
        bare_prefixes=_OBJECT_STARTS,
    ),
    _json_list_dialect("Mistral list", "[TOOL_CALLS]", ""),
    Dialect(
        "Mistral [ARGS]",
        "[TOOL_CALLS]",
        "$name[ARGS]$arguments",
        "",
        "json",
        other_call_patterns=("$name$arguments",),
    ),
    Dialect("Mistral [CALL_ID]", "[TOOL_CALLS]", "$name[CALL_ID]$id[ARGS]$arguments", "", "json"),
    Dialect(
        "LFM2",
        "<|tool_call_start|>",
        "$name$arguments",
        "<|tool_call_end|>",
        PYTHON_LITERALS,
        separator=", ",
        brackets="[]",
        between_blocks=None,
    ),
    _json_list_dialect("LFM2 JSON", "<|tool_call_start|>", "<|tool_call_end|>"),
    _single_block_dialect(
        "DeepSeek-R1",
        _DEEPSEEK_OPENER,
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
        _DEEPSEEK_CLOSER,
        "json",
    ),
    _single_block_dialect(
        "DeepSeek-V3.1",
        _DEEPSEEK_OPENER,
        "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
        _DEEPSEEK_CLOSER,
        "json",
    ),
    _single_block_dialect(
        "DeepSeek-V3.2",
        "<｜DSML｜function_calls>",
        _DSML_CALL,
        "</｜DSML｜function_calls>",
        _DSML_TAGS,
    ),
    _single_block_dialect(
        "DeepSeek-V4", "<｜DSML｜tool_calls>", _DSML_CALL, "</｜DSML｜tool_calls>", _DSML_TAGS
    ),
    Dialect(
        "gpt-oss",
        "<|channel|>commentary ",
        "to=functions.$name <|constrain|>json<|message|>$arguments",
        "",
        "json",
        between_blocks=None,
        other_openers=("<|channel|>analysis ",),
        other_call_patterns=("to=functions.$name$any<|message|>$arguments",),
        bare_prefixes=("to=functions.",),
    ),
    _single_block_dialect(
        "Kimi-K2",
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>$arguments"
        "<|tool_call_end|>",
        "<|tool_calls_section_end|>",
        "json",
    ),
    _single_block_dialect(
        "MiniMax-M2",
        "<minimax:tool_call>",
        '\n<invoke name="$name">\n$arguments</invoke>\n',
        "</minimax:tool_call>",
        TagSyntax('<parameter name="$key">$value</parameter>\n'),
    ),
    Dialect(
        "Seed-OSS",
        "<seed:tool_call>",
        "\n<function=$name>\n$arguments</function>\n",
        "</seed:tool_call>",
        TagSyntax("<parameter=$key>$value</parameter>\n"),
        between_blocks="\n",
    ),
    Dialect("<function=> JSON", "<function=", "$name>$arguments", "</function>", "json"),
    Dialect(
        "Command",
        "<|START_ACTION|>",
        '{"tool_call_id": "$id", "tool_name": "$name", "parameters": $arguments}',
        "<|END_ACTION|>",
        "json call",
        separator=", ",
        brackets="[]",
        between_blocks=None,
    ),
    _json_list_dialect("Granite-3", "<|tool_call|>", ""),
    _json_list_dialect("Phi-4", "<|tool_call|>", "<|/tool_call|>"),
    _json_list_dialect("Nemotron", "<TOOLCALL>", "</TOOLCALL>"),
    _json_list_dialect("<tool_calls> list", "<tool_calls>", "</tool_calls>"),
    _json_list_dialect("JSON list", "", "", bare_prefixes=("[{", "[\n")),
    Dialect(
        "Python list",
        "",
        "$name$arguments",
        "",
        PYTHON_LITERALS,
        separator=", ",
        brackets="[]",
        between_blocks=None,
        other_openers=("<|python_tag|>",),
        bare_prefixes=("[$name(",),
    ),
    Dialect(
        "Gemma-4",
        "<|tool_call>",
        "call:$name$arguments",
        "<tool_call|>",
        GEMMA_LITERALS,
        other_call_patterns=(":$name$arguments", "$name$arguments"),
        bare_prefixes=("call:$name",),
    ),
]

# The default, for a model whose template and tokenizer show no other.
THINK = ReasoningSyntax("<think>", "</think>")

REASONING_SYNTAXES = [
    ReasoningSyntax(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        can_open_anywhere=True,
        header=("<|channel|>", "<|message|>"),
        next_message="<|start|>assistant",
        answer_header="<|channel|>final<|message|>",
        preamble_header="<|channel|>commentary<|message|>",
    ),
    ReasoningSyntax("<seed:think>", "</seed:think>"),
    ReasoningSyntax("<|START_THINKING|>", "<|END_THINKING|>"),
    ReasoningSyntax("[THINK]", "[/THINK]"),
    THINK,
    ReasoningSyntax(
        "<|channel>",
        "<channel|>",
        label="thought",
        enabling_token="<|think|>",
        can_open_anywhere=True,
    ),
]
