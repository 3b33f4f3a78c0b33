"""The server, put together: guards, then the protocols' routes and those that they share."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from genloop import Model
from genloop.server.guards import Guard, api_of
from genloop.server.interface import AnswerRoute, QueryRoute
from genloop.server.metrics import CountResponses
from genloop.server.protocol import ApiError
from genloop.server.protocols.tokens import tokenizer_info
from genloop.server.routes import APIS
from genloop.server.service import Service
from genloop.server.settings import Settings
from genloop.server.wire import error_response, json_response

# The routes at which OpenAI and Anthropic keep things between requests.
_STORED = ("/v1/responses/", "/v1/conversations", "/v1/files", "/v1/messages/batches")


def make_app(model: Model, settings: Settings) -> FastAPI:
    service = Service(model, settings)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        service.driver.start()
        yield
        await asyncio.to_thread(service.driver.stop)

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    # The last to be added is the first to see a request.
    app.add_middleware(Guard, settings, APIS)
    app.add_middleware(CountResponses, service.metrics)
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
    async def explain(http: Request, error: ApiError | HTTPException) -> Response:
        if isinstance(error, HTTPException):
            message = f"There is no {http.method} {http.scope['path']:.100}. The routes are: "
            if http.scope["path"].startswith(_STORED):
                message = f"This server stores nothing. {message}"
            error = ApiError(error.status_code, message + _route_names(app))
        return error_response(api_of(http.scope["path"], APIS), error)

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
        return json_response(tokenizer_info(model))

    def endpoint(route: AnswerRoute | QueryRoute) -> Callable[[Request], Awaitable[Response]]:
        async def respond(http: Request) -> Response:
            return await service.respond(route, http)

        return respond

    for api in APIS:
        for route in api.routes:
            app.post(route.path)(endpoint(route))
    return app


def _route_names(app: FastAPI) -> str:
    routes = (route for route in app.routes if isinstance(route, APIRoute))
    return (
        ", ".join(f"{method} {r.path_format}" for r in routes for method in r.methods or ()) + "."
    )
