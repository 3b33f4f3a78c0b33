"""Middleware that checks each request's origin and API key.

The checks run before routing, so they cover every route.
"""

import hmac
from collections.abc import Callable, Sequence

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from genloop.server.interface import Api, ApiError
from genloop.server.settings import ServerSettings
from genloop.server.sites import require_known_site
from genloop.server.wire import error_response


def api_for_path(path: str, apis: Sequence[Api]) -> Api:
    """Return the API, such as OpenAI's or Anthropic's, that a URL path belongs to.

    A path belongs to an API if the path is one of the API's routes, or is below such a route. Any
    other path belongs to the first API in `apis`.
    """
    owners = (api for api in apis for r in api.routes if f"{path}/".startswith(f"{r.path}/"))
    return next(owners, apis[0])


class Guard:
    """ASGI middleware that refuses a request if a check raises `ApiError`."""

    def __init__(self, app: ASGIApp, check: Callable[[Scope], None], apis: Sequence[Api]) -> None:
        self._app, self._check, self._apis = app, check, apis

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            try:
                self._check(scope)
            except ApiError as error:
                app = error_response(scope, api_for_path(scope["path"], self._apis), error)
        await app(scope, receive, send)


def guard_middleware(settings: ServerSettings, apis: Sequence[Api]) -> list[Middleware]:
    """Return the list of middleware that checks every request.

    The order is the `Origin` and `Host` check, then CORS, then the API key. CORS comes before the
    key because a browser's preflight request carries no key.
    """

    def check_site(scope: Scope) -> None:
        require_known_site(scope, settings)

    def check_key(scope: Scope) -> None:
        if settings.api_key and scope["path"] != "/health":
            _require_key(Headers(scope=scope), settings.api_key, apis)

    cors = Middleware(
        CORSMiddleware,
        allow_origins=settings.allowed_origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["Retry-After"],
    )
    return [
        Middleware(Guard, check=check_site, apis=apis),
        *([cors] if settings.allowed_origins else []),
        Middleware(Guard, check=check_key, apis=apis),
    ]


def client_api_keys(headers: Headers, apis: Sequence[Api]) -> list[str]:
    """Return every API key that a client sent, as a bearer token or in a header like `x-api-key`.

    If the `Authorization` header is not a bearer token, the whole header counts as a key, such as
    "Authorization: Basic abc".
    """
    authorization = headers.get("authorization", "")
    scheme, _, token = authorization.partition(" ")
    keys = {headers.get(api.key_header, "") for api in apis if api.key_header}
    if scheme.lower() == "bearer":
        keys.add(token)
    elif authorization:
        keys.add(f"Authorization: {authorization}")
    return sorted(keys - {""})


def _require_key(headers: Headers, key: str, apis: Sequence[Api]) -> None:
    offered = client_api_keys(headers, apis)
    if not any(hmac.compare_digest(given.encode(), key.encode()) for given in offered):
        names = [api.key_header for api in apis if api.key_header]
        ways = " or in ".join(["as a bearer token", *names])
        raise ApiError(401, f"Send the server's API key {ways}.", "invalid_api_key")
