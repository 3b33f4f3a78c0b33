"""The base classes of the request schemas.

A known field may be honoured, refused with an error, or accepted with no effect. Unknown fields are
ignored, so that clients written for newer APIs or other servers still work. The reply lists the
ignored fields in `ignored_fields`.
"""

import logging
import re
import reprlib
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from genloop.server.interface import ApiError, Body

logger = logging.getLogger("genloop")

T = TypeVar("T")

FailFastList = Annotated[list[T], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0, lt=1 << 63)]

NEEDS_STATE = "needs stored state, and this server stores nothing. Send everything in the request"

# Metadata that vendors and their clients attach to messages. It means nothing to the model.
_METADATA_FIELDS = frozenset(
    """id status phase caller created_by annotations logprobs citations cache_control
    prompt_cache_breakpoint parsed parsed_arguments parsed_output""".split()
)
_MAX_IGNORED_FIELDS = 64  # The most that are named in one reply, and in the whole log.
_logged: set[str] = set()


class RequestPart(BaseModel):
    """The base schema of any JSON object in a request. A null field counts as left out."""

    model_config = ConfigDict(strict=True, extra="allow")

    # Fields that fail the request, with the reason, since ignoring them would give a wrong reply.
    REFUSED: ClassVar[Mapping[str, str]] = {}
    # Undeclared fields that are not reported as ignored. INERT ones never affect the output.
    # NEUTRAL ones are listed with the value that asks for what the server does anyway.
    INERT: ClassVar[Collection[str]] = _METADATA_FIELDS
    NEUTRAL: ClassVar[Mapping[str, object]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, reason in cls.REFUSED.items():
            if data.get(name) and data[name] != cls.NEUTRAL.get(name):
                raise unsupported_error(name, reason)
        return {name: value for name, value in data.items() if value is not None}

    @classmethod
    def from_body(cls, body: Body) -> Self:
        """Validate a body against this schema, or raise a 400 error that names the bad field."""
        try:
            return cls.model_validate(body)
        except ValidationError as cause:
            raise _to_api_error(cause.errors()[0], body) from None

    def ignored_fields(self) -> Iterator[str]:
        """Yield the path of each field that the server ignores, including nested fields."""
        for name, value in (self.model_extra or {}).items():
            is_neutral = value in ([], {}, "") or value == self.NEUTRAL.get(name)
            if not (is_neutral or name in self.INERT or name in self.REFUSED):
                yield name
        values = [(name, getattr(self, name)) for name in type(self).model_fields]
        for name, value in values:
            if isinstance(value, RequestPart):
                yield from (f"{name}.{inner}" for inner in value.ignored_fields())
        for name, value in values:  # Lists come last, since a reply names only the first few.
            if value and isinstance(value, list) and isinstance(value[0], RequestPart):
                for index, item in enumerate(value):
                    yield from (f"{name}[{index}].{inner}" for inner in item.ignored_fields())


class VendorOnly(RequestPart):
    """A tool or an input item that only OpenAI's or Anthropic's own servers can handle.

    Web search is an example. This server reports such an object as ignored.
    """

    type: str

    def ignored_fields(self) -> Iterator[str]:
        yield self.type


class RequestFields(RequestPart):
    """The base schema of a JSON object of settings, such as a request body or `stream_options`."""

    # Metadata such as `id` is expected on a message, but here it is reported as ignored.
    INERT: ClassVar[Collection[str]] = ()

    def explicit_fields(self, *names: str) -> Body:
        """Return a dict of the fields among `names` that the client explicitly set."""
        return {name: getattr(self, name) for name in names if name in self.model_fields_set}


class ClientFields(RequestFields):
    """The request fields that identify a client to the prefix cache.

    Requests share cached prefixes only if these fields are equal. `user` and `safety_identifier`
    are OpenAI's fields, and `cache_salt` is vLLM's.
    """

    cache_salt: str | None = None
    user: Any = None
    safety_identifier: Any = None

    @property
    def client_identity(self) -> list[Any]:
        return [self.cache_salt, self.user, self.safety_identifier]


def or_vendor_only(supported: Any, vendor_type_pattern: str) -> PlainValidator:
    """Return a pydantic validator that tolerates objects which this server cannot handle.

    Some objects, such as a web search tool, work only on OpenAI's or Anthropic's servers. An object
    is parsed as `VendorOnly` if its "type" matches the regex `vendor_type_pattern`. Any other
    object must fit one of the schemas in the union `supported`.
    """
    adapter = TypeAdapter[Any](Annotated[supported, Field(discriminator="type")])

    def validate(value: Any) -> Any:
        kind = value.get("type") if isinstance(value, dict) else None
        if isinstance(kind, str) and len(kind) < 100 and re.fullmatch(vendor_type_pattern, kind):
            return VendorOnly.model_validate(value)
        return adapter.validate_python(value)

    return PlainValidator(validate)


def unsupported_error(name: str, reason: str) -> ApiError:
    return ApiError(400, f"{name} {reason}.", "unsupported_parameter", name)


def accept_string_as(part_type: str) -> BeforeValidator:
    """Return a pydantic validator that accepts a string in place of a list of content parts.

    The string becomes `[{"type": part_type, "text": string}]`.
    """
    return BeforeValidator(
        lambda value: [{"type": part_type, "text": value}] if isinstance(value, str) else value
    )


def report_ignored(request: RequestFields, unapplied: Collection[str] = ()) -> list[str]:
    """Return the names of the request fields that had no effect, for the reply to list.

    The names are those in `request.ignored_fields()`, plus any that the caller passes in
    `unapplied`. Few clients show the list to the user, so each new name is also logged.
    """
    ignored = (*unapplied, *request.ignored_fields())
    names = [f"{name:.80}" for name in islice(ignored, _MAX_IGNORED_FIELDS)]
    for name in names:
        kind = re.sub(r"\[\d+\]", "", name)  # A message's index changes from turn to turn.
        if kind not in _logged and len(_logged) < _MAX_IGNORED_FIELDS:
            _logged.add(kind)
            logger.warning("A client sent the field %a, which has no effect here.", name)
    return names


def _error_path(error: ErrorDetails, value: Any) -> Iterator[int | str]:
    """Yield the keys and indexes that lead to a validation error in the request body `value`.

    pydantic's own path has extra steps, which name the union member that it tried. For a bad image
    block, it gives `("content", 0, "image", "source")`, whereas this function yields "content", 0,
    "source".
    """
    may_be_tag = True
    for number, step in enumerate(error["loc"], 1):
        is_last = number == len(error["loc"])
        if isinstance(value, dict):
            is_tag = may_be_tag and not is_last and step == value.get("type")
            is_real = (step in value and not is_tag) or (is_last and error["type"] == "missing")
        else:
            is_real = isinstance(value, list) and isinstance(step, int)
        if is_real:
            yield step
            value = value.get(step) if isinstance(value, dict) else value[step]
        may_be_tag = is_real


def _to_api_error(error: ErrorDetails, body: Body) -> ApiError:
    path = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in _error_path(error, body))
    where = f"{path.removeprefix('.'):.200}"
    if error["type"] == "missing":
        message = f"{where} is required."
    elif error["type"] == "union_tag_invalid":
        found, known = error["ctx"]["tag"], error["ctx"]["expected_tags"]
        message = f"{where} has the type {found!r:.60}, which is not supported. It may be {known}."
    else:
        message = f"{where} is {reprlib.repr(error['input']):.60}. {error['msg']}."
    return ApiError(400, message, param=where)
