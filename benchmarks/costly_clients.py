"""The other clients of the server soak: one that is careless, and one that watches /health.

They take only a port, and connect to it on loopback.
"""

import base64
import io
import json
import socket
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache
from http.client import HTTPConnection, HTTPResponse
from threading import Barrier, Event

import psutil
from PIL import Image

LOOPBACK = "127.0.0.1"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
Outcomes = Counter[tuple[str, int]]  # By the kind of request and the status of its reply.


def watch_health(port: int, server_id: int, start: Barrier, is_over: Event) -> tuple[float, float]:
    """The slowest reply in seconds, and the most memory that the server had, in MiB."""
    slowest, peak, server = 0.0, 0, psutil.Process(server_id)
    start.wait(120)
    while not is_over.wait(0.02):
        started = time.perf_counter()
        if (status := _request(port, "/health")) != 200:
            raise RuntimeError(f"/health gave {status}")
        slowest = max(slowest, time.perf_counter() - started)
        peak = max(peak, server.memory_info().rss)
    return slowest, peak / 2**20


def send_all(port: int, start: Barrier, is_over: Event) -> Outcomes:
    """Each kind of costly request in turn with no pause, and stalled uploads beside them."""
    outcomes = Outcomes()
    _png()
    start.wait(120)
    with ThreadPoolExecutor(1) as pool:
        stalls = pool.submit(_keep_stalling, port, is_over)
        while not is_over.is_set():
            for kind, send in _kinds(port).items():
                outcomes[kind, send()] += 1
    return outcomes + stalls.result()


@contextmanager
def stalled_upload(port: int, size: int) -> Iterator[socket.socket]:
    with socket.create_connection((LOOPBACK, port), 60) as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size + 1000}\r\n\r\n"
        connection.sendall(head.encode())
        connection.sendall(_spaces(size))
        yield connection


def _keep_stalling(port: int, is_over: Event) -> Outcomes:
    def stall(_: int) -> tuple[str, int]:
        with stalled_upload(port, 30_000_000) as connection, HTTPResponse(connection) as response:
            response.begin()
            return "A stalled upload of 30 MB, one of 20", response.status

    outcomes = Outcomes()
    with ThreadPoolExecutor(20) as pool:
        while not is_over.is_set():
            outcomes.update(pool.map(stall, range(20)))
    return outcomes


def _kinds(port: int) -> dict[str, Callable[[], int]]:
    def chat(content: object = "hello", **fields: object) -> Callable[[], int]:
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 4} | fields
        return lambda: _request(port, CHAT, json.dumps(body).encode())

    def repeated(start: str, unit: str, count: int, end: str) -> Callable[[], int]:
        return lambda: _request(port, COMPLETIONS, f"{start}{unit * count}{end}".encode())

    ignored, endless = '{"prompt": "hi", "max_tokens": 4, "user": ', "((a{1000}){1000}){1000}"
    wide = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(10_000)}}
    return {
        "A regex for a billion letters, n=4": chat(regex=endless, n=4),
        "The same after a first letter, n=4": chat(regex=f"[bc]{endless}", n=4),
        "A schema of 10,000 properties": chat(json_schema=wide),
        "A prompt of 3 million ids": repeated('{"prompt": [', "123,", 3_000_000, "1]}"),
        "A prompt of 16 MiB of text": repeated('{"prompt": "', "word", 4 << 20, '"}'),
        "An ignored text of 26 MiB": repeated(ignored + '"', "a", 26 << 20, '"}'),
        "An ignored list of 26 MiB": repeated(ignored + "[", "[],", (26 << 20) // 3, "0]}"),
        "A new 3500×3500 PNG, n=16": chat([_picture()], n=16),
        "64 such PNGs": chat([_picture() for _ in range(64)]),
        "A foreign Origin": lambda: _request(port, CHAT, b"{}", Origin="https://page.example"),
        "A foreign Host": lambda: _request(port, CHAT, b"{}", Host="page.example"),
        "An unknown route": lambda: _request(port, f"/{uuid.uuid4()}"),
    }


def _picture() -> dict[str, object]:
    """Bytes after a PNG's end make it a file that the server has not seen."""
    encoded = base64.b64encode(_png() + uuid.uuid4().bytes).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}


@cache
def _png() -> bytes:
    Image.new("RGB", (3500, 3500), "teal").save(data := io.BytesIO(), "PNG")
    return data.getvalue()


@cache
def _spaces(size: int) -> bytes:
    return b" " * size


def _request(port: int, path: str, body: bytes | None = None, **headers: str) -> int:
    with closing(HTTPConnection(LOOPBACK, port, timeout=120)) as connection:
        connection.request("POST" if body else "GET", path, body, headers)
        response = connection.getresponse()
        response.read()
        return response.status
