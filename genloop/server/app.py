"""Builds the server's ASGI application from its middleware and routes."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from genloop import Model
from genloop.frontend import ModelHandle
from genloop.server.guards import api_for_path, guard_middleware
from genloop.server.interface import Api, ApiError, GenerationRoute, QueryRoute
from genloop.server.metrics import ResponseCounter
from genloop.server.protocols import completions, messages, responses, tokens
from genloop.server.protocols.completions_replies import ChatWriter, CompletionWriter, openai_error
from genloop.server.protocols.messages_replies import MessageWriter, anthropic_error
from genloop.server.protocols.responses_replies import ResponseWriter
from genloop.server.service import Service
from genloop.server.settings import ServerSettings
from genloop.server.wire import error_response, json_response

OPENAI = Api(
    routes=[
        GenerationRoute("/v1/chat/completions", completions.parse_chat_request, ChatWriter),
        GenerationRoute("/v1/completions", completions.parse_completion_request, CompletionWriter),
        GenerationRoute("/v1/responses", responses.parse_request, ResponseWriter),
        QueryRoute("/v1/responses/input_tokens", responses.count_tokens),
        QueryRoute("/tokenize", tokens.tokenize),
        QueryRoute("/detokenize", tokens.detokenize),
    ],
    error_body=openai_error,
)

ANTHROPIC = Api(
    routes=[
        GenerationRoute("/v1/messages", messages.parse_request, MessageWriter),
        QueryRoute("/v1/messages/count_tokens", messages.count_tokens),
    ],
    error_body=anthropic_error,
    key_header="x-api-key",
)

APIS = [OPENAI, ANTHROPIC]  # On an unknown path, errors have the first API's format.

# OpenAI and Anthropic store state between requests at these routes, and this server does not.
_STATEFUL_PATHS = ("/v1/responses/", "/v1/conversations", "/v1/files", "/v1/messages/batches")


def make_app(model: Model, settings: ServerSettings) -> FastAPI:
    service = Service(ModelHandle(model), settings, APIS)
    middleware = [
        Middleware(ResponseCounter, metrics=service.metrics),
        *guard_middleware(settings, APIS),
    ]
    app = FastAPI(openapi_url=None, middleware=middleware)
    app.state.service = service
    card = {
        "id": settings.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "genloop",
        "context_length": model.context_length,
        "max_model_len": model.context_length,  # As vLLM names it.
        # Anthropic's clients read these.
        "type": "model",
        "display_name": settings.name,
        "created_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "lifecycle": "active",
    }

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    async def handle_error(http: Request, error: ApiError | HTTPException) -> Response:
        if isinstance(error, HTTPException):
            message = f"There is no {http.method} {http.scope['path']:.100}. The routes are: "
            if http.scope["path"].startswith(_STATEFUL_PATHS):
                message = f"This server stores nothing. {message}"
            error = ApiError(error.status_code, message + _route_names(app))
        return error_response(http.scope, api_for_path(http.scope["path"], APIS), error)

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        content, kind = service.metrics.render()
        return Response(content, media_type=kind)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card], "has_more": False})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name != settings.name:
            raise ApiError(404, f"The model here is {settings.name}.", "model_not_found")
        return json_response(card)

    @app.get("/tokenizer_info")
    async def tokenizer() -> Response:
        return json_response(tokens.tokenizer_info(service.served))

    for api in APIS:
        for route in api.routes:
            app.routes.append(Route(route.path, _Endpoint(service, route), methods=["POST"]))
    return app


@dataclass(frozen=True)
class _Endpoint:
    """The ASGI application for one POST route.

    A request must count toward the concurrency limit until its reply is fully sent. An ordinary
    Starlette handler returns before the reply is sent, so this class sends the reply itself.
    """

    service: Service
    route: GenerationRoute | QueryRoute

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.service.respond(self.route, scope, receive, send)


def _route_names(app: FastAPI) -> str:
    routes = (route for route in app.routes if isinstance(route, Route))
    names = (f"{method} {r.path_format}" for r in routes for method in r.methods or ())
    return ", ".join(names) + "."
