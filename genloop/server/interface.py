"""The types that pass between the server and a protocol, such as OpenAI's or Anthropic's API.

A protocol only translates requests and replies. The server does the rest in the same way for every
route: it authenticates the client, reads the body within limits, runs generation and records
metrics. `app.py` lists the protocols.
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
    """An exception that is sent to the client as an HTTP error response.

    Each protocol, such as OpenAI's or Anthropic's, has its own format for the error's body.
    """

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        self.param = param  # The field that is at fault.


@dataclass(frozen=True)
class Call:
    """An HTTP request for generation, translated to genloop's prompts and options.

    Each prompt gets `choices` completions.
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
    """The model that is being served, with its tokenizer and the server's settings."""

    handle: ModelHandle
    settings: ServerSettings
    codec: Codec

    @property
    def tokenizer(self) -> Tokenizer:
        return self.codec.tokenizer


class Event(NamedTuple):
    """A server-sent event.

    If `data` is a string, it is sent unchanged. Otherwise `data` is encoded as JSON.
    """

    data: Body | str
    name: str | None = None


class Writer(Protocol):
    """Formats the reply to one generation request, as a JSON body or as server-sent events."""

    def whole(self, results: list[Result]) -> Body:
        """Return the body of a reply that is not streamed."""

    def opening(self, prompt_tokens: list[int]) -> Iterable[Event]:
        """Return the first events of a streamed reply.

        `prompt_tokens` has the prompt's length for each completion. If the stream has to open
        before the prompts are tokenized, `prompt_tokens` is `[0]`.
        """

    def heartbeat(self) -> Iterable[Event]:
        """Return events with no content, which show the client that the stream is still alive.

        An SSE comment would not be enough, since some clients reset their timeout only on events.
        """

    def events(self, index: int, chunk: Chunk) -> Iterable[Event]:
        """Return the events for one chunk of a completion.

        `index` says which of the request's completions the chunk belongs to.
        """

    def closing(self, results: list[Result]) -> Iterable[Event]:
        """Return a stream's last events, once every completion has ended."""

    def failure(self, error: ApiError) -> Iterable[Event]:
        """Return the last events of a stream that fails after its HTTP status was sent."""


@dataclass(frozen=True)
class AnswerRoute:
    """A POST route that generates completions.

    `read` translates the request's body to prompts and options, and runs in a worker thread.
    `writer` creates the object that formats the reply.
    """

    path: str
    read: Callable[[Body, Served], Call]
    writer: Callable[[Call, Served], Writer]


@dataclass(frozen=True)
class QueryRoute:
    """A POST route that needs no generation, such as a route for counting tokens.

    `reply` computes the response's body from the request's body, and runs in a worker thread.
    """

    path: str
    reply: Callable[[Body, Served], Body]


@dataclass(frozen=True)
class Api:
    """An HTTP API that the server offers, such as OpenAI's or Anthropic's.

    An API consists of its routes, its error format, and the header that carries the API key.
    """

    routes: Sequence[AnswerRoute | QueryRoute]
    error_body: Callable[[ApiError], Body]
    key_header: str | None = None  # It holds the bare key. A bearer token is always accepted too.
