"""Keeps web pages away from a loopback server that has no API key.

A web page can make a browser post to 127.0.0.1, so unknown sites in `Origin` are refused. A page
can also read the replies, by pointing its own domain at 127.0.0.1 (DNS rebinding). The `Host`
header then names that domain, so unknown domains in `Host` are refused too.
"""

import ipaddress
import re
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope

from genloop.server.interface import ApiError
from genloop.server.settings import ServerSettings
from genloop_models.errors import ArgumentError

_PROXY_HEADERS = """forwarded via x-forwarded-for x-forwarded-host x-forwarded-proto
    x-real-ip""".split()
# Nobody can register these domains. For example, containers call their host host.docker.internal.
_PRIVATE_DOMAINS = (".localhost", ".internal")


def normalise_origin(text: str) -> str:
    """Validate a web origin, and return it in the form that a browser sends.

    The wildcard "*", which allows any origin, is also accepted.
    """
    origin = text.lower().rstrip("/")
    if origin not in ("*", "null") and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/?#*\s]+", origin):
        raise ArgumentError(
            f"An origin is a scheme, a host and any port, such as https://chat.example:8443, or "
            f"else *. It cannot be {text!r:.60}."
        )
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


def require_known_site(scope: Scope, settings: ServerSettings) -> None:
    """Raise a 403 error if a remote website may have made the user's browser send this request.

    The `Origin` and `Host` headers are checked, but only on a loopback server with no API key. The
    user can trust more sites with `--allow-origin` and `--allow-host`.
    """
    # A key already keeps web pages out, and a server on a network cannot know its own host names.
    if settings.api_key or not settings.is_loopback:
        return
    headers = Headers(scope=scope)
    host, origin = headers.get("host", "").lower(), headers.get("origin")
    if origin is not None and not _is_known_origin(origin.lower(), scope, settings):
        raise ApiError(
            403,
            f"A web page from {origin:.100} may not use this server. To let it, start the server "
            f"with --allow-origin {origin:.100}.",
            "origin_not_allowed",
        )
    # Proxy headers do not exempt a request, since a page that uses DNS rebinding can send them too.
    if not _is_known_host(name := _hostname(host), settings):
        raise ApiError(
            403,
            f"This server does not answer to the name {host:.100}. If it should, start it with "
            f"--allow-host {name:.100}, or with --api-key.",
            "host_not_allowed",
        )


def _is_known_origin(origin: str, scope: Scope, settings: ServerSettings) -> bool:
    if not {"*", origin}.isdisjoint(settings.allowed_origins):
        return True
    scheme, separator, place = origin.partition("://")
    if scheme not in ("http", "https"):
        # Other schemes are desktop apps or extensions. Any page can send "null", which has none.
        return bool(separator)
    name = _hostname(place)
    address = _parse_ip(name)
    if f".{name}".endswith(".localhost") or (address and address.is_loopback):
        return True
    # Allow a page behind the same proxy as this server. Only a proxy can have served it over TLS.
    headers = Headers(scope=scope)
    if scheme == "https" and headers.get("sec-fetch-site") == "same-origin":
        return True  # The browser sets this header, so it holds even if the proxy rewrote `Host`.
    # By default nginx adds no header, but it speaks HTTP/1.0, which no browser does.
    is_proxied = scope["http_version"] == "1.0" or any(key in headers for key in _PROXY_HEADERS)
    fronts = (headers.get(key, "").lower() for key in ("host", "x-forwarded-host"))
    return is_proxied and scheme == "https" and bool(name) and name in map(_hostname, fronts)


def _is_known_host(name: str, settings: ServerSettings) -> bool:
    """Return whether the server accepts this host name in a `Host` header.

    The check guards against DNS rebinding, which needs a name in public DNS. IP addresses, names
    without a dot, `*.localhost` and `*.internal` are therefore always accepted. Any other name must
    be allowed by `settings.allowed_hosts`.
    """
    if "." not in name or name.endswith(_PRIVATE_DOMAINS) or _parse_ip(name):
        return True
    return not {"*", name}.isdisjoint(_hostname(host) for host in settings.allowed_hosts)


def _hostname(host: str) -> str:
    """Return the lower-case name in a `host[:port]` string."""
    try:
        return (urlsplit(f"//{host}").hostname or host).removesuffix(".")
    except ValueError:
        return host


def _parse_ip(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
