"""The types that pass between the server and a protocol. `app.py` lists the protocols.

A protocol only translates. The server checks the client, reads the body within its limits, runs
the answers and counts the response, in the same way for every route.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from genloop.frontend import ModelHandle
from genloop.results import Chunk, Result
from genloop.server.settings import ServerSettings
from genloop.text.codec import Codec
from genloop.text.tokenizer import Tokenizer

Body = dict[str, Any]


class ApiError(Exception):
    """An HTTP error response. Each protocol formats it in its own way."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        self.param = param  # The field that is at fault.


@dataclass(frozen=True)
class Call:
    """An HTTP request for generation, translated from any protocol to prompts and options.

    Each prompt is answered `choices` times.
    """

    prompts: list[Any]
    options: Body
    stream: bool
    fields: Any  # The request as its protocol read it, for the writer of the reply.
    ignored: list[str]  # The fields that were given but have no effect, which the reply names.
    sender: list[Any]  # Calls share cached prefixes only if these values are equal.
    choices: int = 1


@dataclass(frozen=True)
class Served:
    """The served model, its tokenizer and the server's settings, as passed to a protocol."""

    handle: ModelHandle
    settings: ServerSettings
    codec: Codec

    @property
    def tokenizer(self) -> Tokenizer:
        return self.codec.tokenizer


class Event(NamedTuple):
    """A server-sent event. `data` is sent as it is if it is text, and otherwise as JSON."""

    data: Body | str
    name: str | None = None


class Writer(Protocol):
    """Writes the reply to one `Call`, either as one JSON body or as a stream of events."""

    def whole(self, results: list[Result]) -> Body:
        """Return the body of a reply that is not streamed."""

    def opening(self, prompt_tokens: list[int]) -> Iterable[Event]:
        """Return a stream's first events, given each answer's prompt length, or [0] if unknown."""

    def heartbeat(self) -> Iterable[Event]:
        """Return events that add nothing, to show the client that a quiet stream is alive.

        An SSE comment would not do, since some clients reset their timeout only on events.
        """

    def events(self, index: int, chunk: Chunk) -> Iterable[Event]:
        """Return the events for one chunk of the answer with this index."""

    def closing(self, results: list[Result]) -> Iterable[Event]:
        """Return a stream's last events, once every answer has ended."""

    def failure(self, error: ApiError) -> Iterable[Event]:
        """Return the last events of a stream that fails after its HTTP status was sent."""


@dataclass(frozen=True)
class AnswerRoute:
    """A POST route that generates. `read` translates its body, in a worker thread."""

    path: str
    read: Callable[[Body, Served], Call]
    writer: Callable[[Call, Served], Writer]


@dataclass(frozen=True)
class QueryRoute:
    """A POST route that generates nothing, such as one that counts tokens.

    `reply` runs in a worker thread.
    """

    path: str
    reply: Callable[[Body, Served], Body]


@dataclass(frozen=True)
class Api:
    """A protocol: its routes, its error format, and the header that carries its API key."""

    routes: Sequence[AnswerRoute | QueryRoute]
    error_body: Callable[[ApiError], Body]
    key_header: str | None = None  # It holds the bare key. A bearer token is always accepted too.
