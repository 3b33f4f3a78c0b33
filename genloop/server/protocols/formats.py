"""Parses the request fields for structured output, such as a JSON schema or a grammar.

OpenAI's, vLLM's and genloop's own fields are all accepted.
"""

import json
from typing import Annotated, Any, ClassVar

from pydantic import Field

from genloop.sampling.grammars import MAX_GRAMMAR_CHARACTERS
from genloop.server.interface import Body
from genloop.server.protocols.envelope import FailFastList, RequestFields
from genloop_models.errors import ArgumentError

ANY_OBJECT = {"type": "object"}

# The time to convert a GBNF grammar grows with its rules times its characters.
_MAX_GBNF_RULES, _MAX_GBNF_CHARACTERS = 256, 1 << 15

Choices = Annotated[FailFastList[str], Field(max_length=1 << 14)]
GrammarText = Annotated[str, Field(max_length=MAX_GRAMMAR_CHARACTERS)]


class StructuredOutputs(RequestFields):
    NEUTRAL: ClassVar = dict.fromkeys(
        ("disable_any_whitespace", "disable_additional_properties"), False
    )

    json_: Any = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: GrammarText | None = None


class OutputFormatFields(RequestFields):
    response_format: dict[str, Any] = Field(default_factory=dict)
    json_schema: Any = None
    regex: Any = None
    grammar: Any = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: GrammarText | None = None

    def format_options(self) -> tuple[Body, list[str]]:
        """Convert the request's structured output fields to generation options.

        Return the options, and the names of the fields that were ignored. For example,
        `guided_regex` is ignored if `response_format` gives a schema, and `guided_choice` is
        ignored if it is an empty list.
        """
        options, unapplied = self.explicit_fields("json_schema", "regex", "grammar"), []
        if (schema := self._response_schema()) is not None:
            if options.get("json_schema", schema) != schema:
                unapplied.append("json_schema")
            options["json_schema"] = schema
        outputs = self.structured_outputs
        any_object = ANY_OBJECT if outputs.json_object else None
        for name, value, translate in (
            ("structured_outputs.json", outputs.json_, _schema_option),
            ("structured_outputs.json_object", any_object, _schema_option),
            ("structured_outputs.regex", outputs.regex, _regex_option),
            ("structured_outputs.choice", outputs.choice, _choice_option),
            ("structured_outputs.grammar", outputs.grammar, _grammar_option),
            ("guided_json", self.guided_json, _schema_option),
            ("guided_regex", self.guided_regex, _regex_option),
            ("guided_choice", self.guided_choice, _choice_option),
            ("guided_grammar", self.guided_grammar, _grammar_option),
        ):
            if (value and options) or value == []:
                unapplied.append(name)
            elif value:
                options = translate(value)
        return options, unapplied

    def _response_schema(self) -> Any:
        match self.response_format:
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return schema
            case {"type": "json_schema", "json_schema": dict(spec)} if spec.get("schema") is None:
                return ANY_OBJECT
            case {"type": "json_object"}:
                return ANY_OBJECT
        if self.response_format.get("type", "text") != "text":
            raise ArgumentError(
                "response_format must be text, json_object, or json_schema with its settings."
            )
        return None


def _schema_option(schema: Any) -> Body:
    """Return the option `{"json_schema": schema}`, parsing the schema first if it is JSON text."""
    if isinstance(schema, str) and len(schema) <= MAX_GRAMMAR_CHARACTERS:
        try:
            schema = json.loads(schema)
        except (ValueError, RecursionError) as cause:
            raise ArgumentError(f"The schema is not valid JSON: {cause!s:.200}") from None
    return {"json_schema": schema}


def _regex_option(pattern: Any) -> Body:
    return {"regex": pattern}


def _choice_option(choices: Any) -> Body:
    """Return the generation option that constrains the output to one of the strings in `choices`.

    The option is a Lark grammar such as `CHOICE: "yes" | "no"`. The upper-case name makes `CHOICE`
    a terminal, which avoids the parser's limit on the number of alternatives in a rule.
    """
    return {"grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, choices))}


def _grammar_option(source: Any) -> Body:
    """Return the option `{"grammar": source}`, converting a GBNF grammar to Lark's syntax first."""
    from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

    if is_lark_syntax(source):
        return {"grammar": source}
    if source.count("::=") > _MAX_GBNF_RULES or len(source) > _MAX_GBNF_CHARACTERS:
        raise ArgumentError(
            f"A grammar in GBNF may have {_MAX_GBNF_RULES} rules and {_MAX_GBNF_CHARACTERS:,} "
            "characters. Write a larger one in Lark's syntax."
        )
    try:
        return {"grammar": gbnf_to_lark(source)}
    except Exception as cause:  # The converter has no class of error of its own.
        raise ArgumentError(f"The grammar is neither Lark nor GBNF: {cause!s:.200}") from None
