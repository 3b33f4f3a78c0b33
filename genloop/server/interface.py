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
from genloop.text.codec import TextCodec
from genloop.text.tokenizer import Tokenizer

Body = dict[str, Any]


class ApiError(Exception):
    """An exception that is sent to the client as an HTTP error response.

    `code` is OpenAI's error code, such as "invalid_api_key". `param` is the request field at fault.
    """

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        self.param = param


@dataclass(frozen=True)
class ParsedRequest:
    """An HTTP request for generation, translated to genloop's prompts and options.

    Each prompt gets `num_choices` completions.
    """

    prompts: list[Any]
    options: Body
    stream: bool
    request: Any  # The validated request in its protocol's schema, for the `ReplyWriter`.
    ignored_fields: list[str]  # The reply lists these for the client.
    client_identity: list[Any]  # Requests share cached prefixes only if these values are equal.
    num_choices: int = 1


@dataclass(frozen=True)
class ServedModel:
    """The model that is being served, with its tokenizer and the server's settings."""

    handle: ModelHandle
    settings: ServerSettings
    codec: TextCodec

    @property
    def tokenizer(self) -> Tokenizer:
        return self.codec.tokenizer


class ServerSentEvent(NamedTuple):
    """A server-sent event. `data` is encoded as JSON, unless it is already a string."""

    data: Body | str
    name: str | None = None


class ReplyWriter(Protocol):
    """Formats the reply to one generation request, as a JSON body or as server-sent events."""

    def full_body(self, results: list[Result]) -> Body:
        """Return the body of a reply that is not streamed."""

    def start_events(self, prompt_lengths: list[int]) -> Iterable[ServerSentEvent]:
        """Return the first events of a streamed reply.

        `prompt_lengths` has the prompt's length for each completion. If the stream has to open
        before the prompts are tokenized, `prompt_lengths` is `[0]`.
        """

    def heartbeat_events(self) -> Iterable[ServerSentEvent]:
        """Return events with no content, which show the client that the stream is still alive.

        An SSE comment would not be enough, since some clients reset their timeout only on events.
        """

    def chunk_events(self, index: int, chunk: Chunk) -> Iterable[ServerSentEvent]:
        """Return the events for one chunk of the request's completion number `index`."""

    def end_events(self, results: list[Result]) -> Iterable[ServerSentEvent]:
        """Return a stream's last events, once every completion has ended."""

    def error_events(self, error: ApiError) -> Iterable[ServerSentEvent]:
        """Return the last events of a stream that fails after its HTTP status was sent."""


@dataclass(frozen=True)
class GenerationRoute:
    """A POST route that generates completions, with the two callbacks that define its protocol.

    `parse` translates the request's JSON body to prompts and options. `make_writer` creates the
    object that formats the reply. Both run in a worker thread.
    """

    path: str
    parse: Callable[[Body, ServedModel], ParsedRequest]
    make_writer: Callable[[ParsedRequest, ServedModel], ReplyWriter]


@dataclass(frozen=True)
class QueryRoute:
    """A POST route that needs no generation, such as a route for counting tokens.

    `handler` computes the response's body from the request's body, and runs in a worker thread.
    """

    path: str
    handler: Callable[[Body, ServedModel], Body]


@dataclass(frozen=True)
class Api:
    """An HTTP API that the server offers, such as OpenAI's or Anthropic's."""

    routes: Sequence[GenerationRoute | QueryRoute]
    error_body: Callable[[ApiError], Body]
    key_header: str | None = None  # A header for the API key. A bearer token always works too.
