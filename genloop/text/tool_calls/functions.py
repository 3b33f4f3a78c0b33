"""Derives JSON schemas from Python functions and types.

Importing this module imports Pydantic, which is slow to load.
"""

import inspect
import re
import typing
from collections.abc import Callable
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from genloop.text.tool_calls.schemas import (
    Schema,
    force_single_type,
    inline_references,
    map_children,
    without_keys,
)
from genloop_models.errors import ArgumentError

_SECTION = re.compile(r"^(Args|Arguments|Parameters|Returns|Raises|Yields):\s*$", re.M)
# The formats of strings that llguidance can follow.
_FORMATS = "date date-time duration email hostname ipv4 ipv6 time uri uuid".split()


def function_schema(function: Callable[..., Any]) -> Schema:
    """Build a tool's schema from a function's signature and its Google-style docstring."""
    name = getattr(function, "__name__", type(function).__name__)
    try:
        parameters = inspect.signature(function, eval_str=True).parameters.values()
    except (NameError, TypeError, ValueError) as cause:
        raise ArgumentError(f"The signature of the tool {name} cannot be read: {cause}.") from None
    # A class would inherit its base's docstring, and that of Pydantic's BaseModel is pages long.
    docstring = function.__doc__ if inspect.isclass(function) else inspect.getdoc(function)
    summary, *sections = _SECTION.split(inspect.cleandoc(docstring or ""))
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    adapters: list[Any] = [(p.name, "validation", _adapter(p, name)) for p in named]
    found, definitions = pydantic.TypeAdapter.json_schemas(
        adapters, schema_generator=_ToolSchemaGenerator
    )
    schema: Schema = {
        "type": "object",
        "properties": {p.name: found[p.name, "validation"] for p in named},
        "required": [p.name for p in named if p.default is p.empty],
    }
    schema = force_single_type(inline_references(schema | definitions))
    for parameter in named:
        if note := _parameter_description(parameter, "".join(sections[1:2])):
            schema["properties"][parameter.name]["description"] = note
    return {"name": name, "description": summary.strip(), "parameters": schema}


def type_schema(annotation: Any, option_name: str) -> Schema:
    """Return the JSON schema of a Python type such as `list[Model]`, for constrained decoding.

    `option_name` names the generation option that supplied the type, for error messages.
    """
    expected = "a dict, or a type that Pydantic can describe"
    fault = f"{option_name} must be {expected}, not {annotation!r:.60}."
    if isinstance(annotation, pydantic.BaseModel):
        annotation = type(annotation)
    if isinstance(annotation, str):  # Pydantic would evaluate it.
        raise ArgumentError(fault)
    try:
        if _has_own_schema(annotation):
            return _drop_unenforceable(annotation.model_json_schema())
        adapter = annotation
        if not isinstance(adapter, pydantic.TypeAdapter):
            adapter = pydantic.TypeAdapter(annotation)
        return _drop_unenforceable(adapter.json_schema(schema_generator=_GrammarSchemaGenerator))
    except (pydantic.PydanticUserError, TypeError, NameError, AttributeError) as cause:
        reason = str(cause).partition("\n")[0].partition(". ")[0]
        raise ArgumentError(f"{fault} {reason:.200}") from None


def _has_own_schema(annotation: Any) -> bool:
    """Return whether a class has a `model_json_schema` method other than Pydantic's default."""
    method = inspect.getattr_static(annotation, "model_json_schema", None)
    return method not in (None, vars(pydantic.BaseModel)["model_json_schema"])


def _drop_unenforceable(schema: Schema) -> Schema:
    """Copy a Pydantic-generated schema, dropping the keywords that llguidance cannot enforce."""
    # "uniqueItems" can go, since a set drops repeats anyway.
    schema = map_children(without_keys(schema, "uniqueItems"), _drop_unenforceable)
    if "discriminator" in schema and "oneOf" in schema:
        schema = without_keys(schema, "discriminator", "oneOf") | {"anyOf": schema["oneOf"]}
    return schema if schema.get("format") in _FORMATS else without_keys(schema, "format")


def _adapter(parameter: inspect.Parameter, function_name: str) -> pydantic.TypeAdapter[Any]:
    kind = Any if parameter.annotation is parameter.empty else parameter.annotation
    try:
        adapter = pydantic.TypeAdapter[Any](_with_descriptions(kind))
        adapter.json_schema()  # Some types, such as Callable, fail only here.
    except pydantic.PydanticUserError as cause:
        raise ArgumentError(
            f"The type of {function_name}({parameter.name}), {kind}, has no JSON form. Give the "
            "tool's schema."
        ) from cause
    return adapter


def _with_descriptions(annotation: Any) -> Any:
    """Convert each string in an `Annotated` type to a Pydantic field description.

    Pydantic would otherwise ignore the string in `Annotated[int, "A note."]`.
    """
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (None, typing.Literal) or "Annotated" not in repr(annotation):
        return annotation
    if origin is typing.Annotated:
        inner, *notes = arguments
        fields = [pydantic.Field(description=n) if isinstance(n, str) else n for n in notes]
        return origin[_with_descriptions(inner), *fields]
    generic: Any = origin if hasattr(origin, "__class_getitem__") else typing.Union
    return generic[tuple(map(_with_descriptions, arguments))]


def _parameter_description(parameter: inspect.Parameter, args_section: str) -> str:
    pattern = rf"^([ \t]+){parameter.name}(?: \(.*?\))?:(.*(?:\n\1[ \t]+.*)*)"
    note = re.search(pattern, args_section, re.M)
    return " ".join(note[2].split()) if note else ""


class _ToolSchemaGenerator(GenerateJsonSchema):
    """Generates a tool's schema without the keywords that would only lengthen the prompt."""

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value

    def generate_inner(self, schema: Any) -> Schema:
        if schema["type"] == "enum":  # Its metadata would add the class's name and docstring.
            schema = without_keys(schema, "metadata")
        generated = super().generate_inner(schema)
        if "prefixItems" in generated:
            generated.setdefault("items", generated["prefixItems"][0])
        no_ops = [k for k in ("items", "additionalProperties") if generated.get(k) in ({}, True)]
        generated = without_keys(generated, "uniqueItems", *no_ops)
        return {key: generated[key] for key in sorted(generated, key=lambda key: key != "type")}

    def enum_schema(self, schema: Any) -> Schema:
        values = super().enum_schema(schema)["enum"]
        return {"enum": values}


class _GrammarSchemaGenerator(GenerateJsonSchema):
    """Generates the JSON schema of a Python type, for constrained decoding.

    The schema differs from Pydantic's usual one in two ways. It avoids features that a grammar
    cannot enforce, such as regex lookaheads. It is also stricter where the model could otherwise
    write invalid values: for example, `dict[int, str]` allows only integer keys.
    """

    def decimal_schema(self, schema: Any) -> Schema:
        """Allow a Decimal only as a JSON number.

        The regex for its string form needs a lookahead, which llguidance does not support.
        """
        return dict(super().decimal_schema(schema)["anyOf"][0])

    def uuid_schema(self, schema: Any) -> Schema:
        digit, version = "[0-9a-f]", schema.get("version")
        if not version:
            return super().uuid_schema(schema)
        groups = f"{digit}{{8}}-{digit}{{4}}-{version}{digit}{{3}}-[89ab]{digit}{{3}}-{digit}{{12}}"
        return {"type": "string", "pattern": f"^{groups}$"}

    def dict_schema(self, schema: Any) -> Schema:
        """Return the JSON schema of a dict type, in a form that a grammar can enforce.

        If the keys are an enum, each allowed key is listed in `properties`. If the keys are
        integers, a regex in `patternProperties` matches the keys.
        """
        generated = super().dict_schema(schema)
        keys: Schema = {}
        if "keys_schema" in schema:
            keys = self.resolve_ref_schema(self.generate_inner(schema["keys_schema"]))
        generated.pop("propertyNames", None)
        values = generated.get("additionalProperties", True)
        if listed := keys.get("enum") or ([keys["const"]] if "const" in keys else None):
            generated["properties"] = dict.fromkeys(map(str, listed), values)
        elif keys.get("type") == "integer":
            generated["patternProperties"] = {"^-?(0|[1-9][0-9]*)$": values}
        if generated.keys() & {"properties", "patternProperties"}:
            generated["additionalProperties"] = False
        return generated
