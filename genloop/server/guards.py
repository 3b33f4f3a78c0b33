"""Who may use the server. These checks come before routing, so no route can be without them."""

import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from genloop.server.interface import Api
from genloop.server.protocol import ApiError
from genloop.server.settings import Settings
from genloop.server.wire import error_response


def api_of(path: str, apis: Sequence[Api]) -> Api:
    """The protocol with a route at or above this path, or else the first."""
    owners = (api for api in apis for r in api.routes if f"{path}/".startswith(f"{r.path}/"))
    return next(owners, apis[0])


class Guard:
    """ASGI middleware that refuses a request without the server's key."""

    def __init__(self, app: ASGIApp, settings: Settings, apis: Sequence[Api]) -> None:
        self._app, self._settings, self._apis = app, settings, apis

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            try:
                if scope["path"] != "/health":
                    self._require_key(Headers(scope=scope))
            except ApiError as error:
                app = error_response(api_of(scope["path"], self._apis), error)
        await app(scope, receive, send)

    def _require_key(self, headers: Headers) -> None:
        if not (key := self._settings.api_key):
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        names = [api.key_header for api in self._apis if api.key_header]
        offered = [
            token if scheme.lower() == "bearer" else "",
            *(headers.get(n, "") for n in names),
        ]
        if not any(hmac.compare_digest(given.encode(), key.encode()) for given in offered):
            ways = " or in ".join(["as a bearer token", *names])
            raise ApiError(401, f"Send the server's API key {ways}.", "invalid_api_key")
