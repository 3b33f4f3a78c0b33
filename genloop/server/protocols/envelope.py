"""The base of every request's model. It accounts for each field that a client sends.

A field is honoured, or refused by name, or known to have no bearing on the answer. Any other is
named in the reply as ignored, so that a client with a newer or another server's fields still works.
"""

import logging
import reprlib
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from genloop.server.protocol import ApiError, Body

logger = logging.getLogger("genloop")

T = TypeVar("T")

# A list that is checked only as far as its first fault.
Items = Annotated[list[T], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0, lt=1 << 63)]

NEEDS_STATE = "needs stored state, and this server stores nothing. Send everything in the request"
NOT_SUPPORTED = "is not supported"

_MOST_NAMES = 64  # Of ignored fields: in one reply, and in the whole log.
_logged: set[str] = set()


class Part(BaseModel):
    """An object in a request. A null is the same as a field that is left out."""

    model_config = ConfigDict(strict=True)

    # The fields that cannot be honoured and that no answer could stand in for, with the reason.
    REFUSED: ClassVar[Mapping[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, reason in cls.REFUSED.items():
            if given.get(name):
                raise refusal(name, reason)
        return {name: value for name, value in given.items() if value is not None}


class Envelope(Part):
    """A request, or a group of its settings."""

    model_config = ConfigDict(extra="allow")

    # Fields that are not declared, and are not worth naming as ignored: those with no bearing on
    # the answer, and those with the value that asks for what the server does anyway.
    INERT: ClassVar[Collection[str]] = ()
    NEUTRAL: ClassVar[Mapping[str, object]] = {}

    @classmethod
    def read(cls, body: Body) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as cause:
            raise _explained(cause.errors()[0], body) from None

    def unused(self) -> Iterator[str]:
        """The names of the fields, here and in groups of settings, that nothing reads."""
        for name, value in (self.model_extra or {}).items():
            is_neutral = value in ([], {}, "") or value == self.NEUTRAL.get(name)
            if not (is_neutral or name in self.INERT or name in self.REFUSED):
                yield name
        for name in type(self).model_fields:
            if isinstance(group := getattr(self, name), Envelope):
                yield from (f"{name}.{inner}" for inner in group.unused())

    def given(self, *names: str) -> Body:
        """Those of these fields that the client sent."""
        return {name: getattr(self, name) for name in names if name in self.model_fields_set}


def refusal(name: str, reason: str) -> ApiError:
    return ApiError(400, f"{name} {reason}.", "unsupported_parameter", name)


def text_as(kind: str) -> BeforeValidator:
    """For content that is either a list of parts or text, which stands for one part."""
    return BeforeValidator(
        lambda content: [{"type": kind, "text": content}] if isinstance(content, str) else content
    )


def report_ignored(request: Envelope, overruled: Collection[str] = ()) -> list[str]:
    """The names for the reply. Few clients show them, so each is also logged, the first time."""
    names = [f"{name:.60}" for name in islice((*overruled, *request.unused()), _MOST_NAMES)]
    for name in names:
        if name not in _logged and len(_logged) < _MOST_NAMES:
            _logged.add(name)
            logger.warning("A client sent the field %a, which has no effect here.", name)
    return names


def _steps(fault: ErrorDetails, value: Any) -> Iterator[int | str]:
    """The way to a fault in the request. pydantic's own also names each member of a union."""
    may_be_tag = True
    for number, step in enumerate(fault["loc"], 1):
        is_last = number == len(fault["loc"])
        if isinstance(value, dict):
            is_tag = may_be_tag and not is_last and step == value.get("type")
            is_real = (step in value and not is_tag) or (is_last and fault["type"] == "missing")
        else:
            is_real = isinstance(value, list) and isinstance(step, int)
        if is_real:
            yield step
            value = value.get(step) if isinstance(value, dict) else value[step]
        may_be_tag = is_real


def _explained(fault: ErrorDetails, body: Body) -> ApiError:
    path = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in _steps(fault, body))
    where = f"{path.removeprefix('.'):.200}"
    if fault["type"] == "missing":
        message = f"{where} is required."
    elif fault["type"] == "union_tag_invalid":
        found, known = fault["ctx"]["tag"], fault["ctx"]["expected_tags"]
        message = f"{where} has the type {found!r:.60}, which {NOT_SUPPORTED}. It may be {known}."
    else:
        message = f"{where} is {reprlib.repr(fault['input']):.60}. {fault['msg']}."
    return ApiError(400, message, param=where)
