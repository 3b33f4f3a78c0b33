"""The server's guards and limits: no client may hurt another."""

import asyncio
import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPResponse

import httpx
import pytest
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st

import genloop
from genloop.api.model import runtime_of
from genloop.server import bodies
from genloop.server.admission import SMALL_BODY_BYTES
from genloop.server.app import APIS, make_app
from genloop.server.running import Server
from genloop.server.settings import ServerSettings
from genloop.server.sites import normalise_origin
from support import package, shared_model

NAME, PATH = "edge-split-gqa", "/v1/completions"
SHORT = {"prompt": "hi", "max_tokens": 1}
ENDLESS = {"prompt": "hi", "max_tokens": 1900, "ignore_eos": True}
POST_PATHS = [route.path for api in APIS for route in api.routes]


def in_process(**settings):
    app = make_app(shared_model(NAME), ServerSettings(NAME, **settings))
    return TestClient(app, base_url="http://127.0.0.1:8000")


@contextmanager
def listening(**settings):
    """Run a real server on loopback in a thread, and yield a client of it."""
    server = Server(shared_model(NAME), ServerSettings(NAME, **settings))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                client.server = server
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def upload(port, data, length=None, path=PATH):
    """Yield a connection that has sent `data`, as the start of a body of `length` bytes."""
    with socket.create_connection(("127.0.0.1", port), 60) as connection:
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}"
        connection.sendall(head.encode() + b"\r\n\r\n" + data)
        yield connection


def status_of(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status


def metric(client, name):
    found = re.search(rf"^genloop_{re.escape(name)} (\S+)", client.get("/metrics").text, re.M)
    return float(found[1]) if found else 0


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


PROXY = {"Host": "llm.example", "X-Forwarded-For": "192.0.2.7"}


@pytest.mark.parametrize(
    ("headers", "is_allowed"),
    [
        *(
            ({"Host": host}, True)
            for host in "localhost LOCALHOST.:1 [::1]:80 app.localhost host.docker.internal".split()
        ),
        ({"Host": "upstream"}, True),  # What nginx sends by default.
        ({"Host": "evil.example:8000"}, False),
        ({"Host": "localhost.evil.example"}, False),
        ({"Host": "127.0.0.1.evil.example"}, False),
        ({"Host": "evil.example."}, False),
        ({"Origin": "http://localhost:3000"}, True),
        ({"Origin": "http://[::1]:3000"}, True),
        ({"Origin": "vscode-webview://abc"}, True),
        ({"Origin": "https://evil.example"}, False),
        ({"Origin": "http://localhost.evil.example"}, False),
        ({"Origin": "http://192.0.2.7"}, False),
        ({"Origin": "null"}, False),
        ({"Origin": "http://["}, False),
        (PROXY, True),
        *(
            ({"Host": "evil.example", name: "192.0.2.7"}, False)
            for name in ("X-Forwarded-For", "Via")
        ),
        (PROXY | {"Origin": "https://llm.example"}, True),
        (PROXY | {"Origin": "https://evil.example"}, False),
        (PROXY | {"Origin": "http://llm.example"}, False),  # A page that imitates a proxy.
        ({"Origin": "https://llm.example", "Sec-Fetch-Site": "same-origin"}, True),
        ({"Origin": "http://evil.example", "Sec-Fetch-Site": "same-origin"}, False),
        ({"Origin": "https://evil.example", "Sec-Fetch-Site": "cross-site"}, False),
    ],
    ids=str,
)
def test_a_keyless_loopback_server_refuses_strangers_pages(headers, is_allowed):
    client = in_process(is_loopback=True, allowed_hosts=["llm.example"])
    response = client.get("/v1/models", headers=headers)
    assert response.status_code == (200 if is_allowed else 403)
    assert is_allowed or "--allow-" in response.json()["error"]["message"]


def test_a_request_as_nginx_sends_it_gets_a_stream_that_nginx_does_not_buffer():
    body = json.dumps(SHORT | {"stream": True})
    request = f"POST {PATH} HTTP/1.0\r\nHost: llm.example\r\nContent-Length: {len(body)}\r\n\r\n"
    with (
        listening(is_loopback=True, allowed_hosts=["llm.example"]) as client,
        socket.create_connection(("127.0.0.1", client.base_url.port), 60) as connection,
        HTTPResponse(connection) as response,
    ):
        connection.sendall((request + body).encode())
        response.begin()
        assert (response.status, response.getheader("X-Accel-Buffering")) == (200, "no")
        assert b"data: [DONE]" in response.read()


def test_a_key_a_network_address_or_a_flag_lets_other_sites_in():
    headers = {"Host": "llm.example:1", "Origin": "http://ui.example", "Authorization": "Bearer k"}
    named = {"allowed_hosts": ["LLM.example"], "allowed_origins": ["http://ui.example"]}
    for settings, status in (
        ({"is_loopback": False}, 200),
        ({"api_key": "k"}, 200),
        (named, 200),
        ({"allowed_hosts": ["*"], "allowed_origins": ["*"]}, 200),
        (named | {"allowed_hosts": []}, 403),
        (named | {"allowed_origins": ["http://ui.example:81"]}, 403),
    ):
        client = in_process(**{"is_loopback": True} | settings)
        assert client.post(PATH, json=SHORT, headers=headers).status_code == status, settings


def test_an_allowed_page_gets_cors_headers_even_on_errors():
    origin, name = normalise_origin("HTTPS://ui.example:443/"), "access-control-allow-origin"
    client = in_process(is_loopback=True, api_key="k", allowed_origins=[origin])
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-api-key",
    }
    page, stranger = {"Origin": "https://ui.example"}, {"Origin": "https://evil.example"}
    preflight, refusal = (
        client.options(PATH, headers=page | asking),
        client.post(PATH, headers=page),
    )
    assert [(r.status_code, r.headers[name]) for r in (preflight, refusal)] == [
        (200, origin),
        (401, origin),
    ]
    assert name not in client.options(PATH, headers=stranger | asking).headers
    with pytest.raises(genloop.ArgumentError, match="scheme"):
        normalise_origin("ui.example")


@pytest.mark.parametrize("path", POST_PATHS)
def test_every_route_has_every_guard_and_its_own_form_of_error(path):
    local = in_process(is_loopback=True, max_body_bytes=2_000_000)
    responses = {
        401: in_process(api_key="k").post(path, json={}),
        403: local.post(path, json={}, headers={"Origin": "https://evil.example"}),
        413: local.post(path, content=iter([b" " * 1_000_001] * 2)),
        400: local.post(path, content=b'{"unknown": [' + b"[]," * bodies.MAX_JSON_OBJECTS + b"0]}"),
    }
    assert [response.status_code for response in responses.values()] == list(responses)
    assert "strings, lists and objects" in responses[400].text
    forms = {response.json().get("type") for response in responses.values()}
    assert forms == {"error" if path.startswith("/v1/messages") else None}


def test_each_refusal_is_logged_as_one_line_with_its_route_and_cause(caplog):
    caplog.set_level("INFO", "genloop.server")
    client = in_process(is_loopback=True)
    client.post(PATH, json=SHORT), client.post(PATH, json=SHORT | {"temperature": -1})
    client.get("/health", headers={"Origin": "null"}), client.get("/a%0Ab%1B")
    lines = [record.getMessage() for record in caplog.records if record.name == "genloop.server"]
    starts = [
        "POST /v1/completions: 400 temperature",
        "GET /health: 403",
        r"GET /a\nb\x1b: 404",
    ]
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts
    assert "null" in lines[1] and all(line.isprintable() for line in lines)


def test_unknown_routes_and_refusals_are_counted_without_labels_of_their_own():
    client = in_process(is_loopback=True)
    client.get("/nowhere"), client.post("/elsewhere"), client.get(PATH), client.get("/health")
    client.get("/health", headers={"Host": "evil.example"})
    text = client.get("/metrics").text
    counts = re.findall(r'^genloop_http_responses_total{status="(\d+)"} (\d+)', text, re.M)
    assert dict(counts) == {"404": "2", "405": "1", "403": "1"}


TEXTS = st.text('\\",[]{}aé\n', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers() | TEXTS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS, inner, max_size=4),
    max_leaves=12,
)


def counted(value):
    """Count a JSON value's strings, lists and objects, and separately its commas."""
    if not isinstance(value, list | dict):
        return int(isinstance(value, str)), 0
    inner = [*map(counted, [*value, *value.values()] if isinstance(value, dict) else value)]
    return 1 + sum(n for n, _ in inner), max(len(value) - 1, 0) + sum(n for _, n in inner)


@given(VALUES, st.integers(1, 9), st.booleans())
def test_values_are_counted_wherever_the_text_is_sliced(value, step, is_ascii):
    *_, last = bodies.count_json_values(json.dumps(value, ensure_ascii=is_ascii), step)
    assert last == counted(value)


def test_a_body_is_counted_before_it_is_parsed(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(json, "loads")
        for encoding in ("utf-8", "utf-16"):
            with pytest.raises(genloop.TooLongError, match="context holds 2,048"):
                bodies.parse_body(('{"prompt":[' + "5," * 3_000_000 + "5]}").encode(encoding), 2048)
    with pytest.raises(genloop.ArgumentError, match="digits"):
        bodies.parse_body(b'{"seed": ' + b"9" * 4000 + b"}", 2048)
    prose = {"prompt": "a, [b] " * 400_000, "top_p": 0.5, "seed": -7}
    assert bodies.parse_body(json.dumps(prose).encode("utf-8-sig"), 2048) == prose


def test_a_large_reply_is_the_same_as_a_small_one(monkeypatch):
    body = {"prompt": "hi é", "max_tokens": 3, "logprobs": 3, "echo": True, "n": 2}
    small = in_process().post(PATH, json=body).json()["choices"]
    monkeypatch.setattr("genloop.server.service._MANY_LOGPROBS", 0)
    monkeypatch.setattr("genloop.server.wire._MAX_WRITE_CHARACTERS", 7)
    large = in_process().post(PATH, json=body).json()["choices"]
    assert [(c["text"], c["logprobs"]["tokens"]) for c in large] == [
        (c["text"], c["logprobs"]["tokens"]) for c in small
    ]


def test_a_timeout_is_a_length_limit_to_a_client():
    client = in_process(options={"timeout": 0})
    assert client.post(PATH, json=ENDLESS).json()["choices"][0]["finish_reason"] == "length"
    assert '"finish_reason": "length"' in client.post(PATH, json=ENDLESS | {"stream": True}).text


def test_uploads_count_against_the_limits():
    with (
        listening(max_batch=1, max_queue=9, max_body_bytes=400_000) as client,
        ExitStack() as stack,
    ):

        def stall(size):
            return stack.enter_context(upload(client.base_url.port, b" " * size, 400_000))

        for _ in range(8):
            stall(399_000)
        wait_until(lambda: metric(client, "body_bytes") == 8 * 399_000)
        assert status_of(stall(399_000)) == 429
        assert client.post(PATH, json=SHORT).status_code == 200
        stall(1), stall(1)
        wait_until(lambda: metric(client, "seats_taken") == 10)
        assert [client.post(path, json=SHORT).status_code for path in POST_PATHS] == [429] * len(
            POST_PATHS
        )
        stack.close()
        wait_until(lambda: metric(client, "seats_taken") == metric(client, "body_bytes") == 0)


def test_a_stalled_or_trickling_upload_times_out():
    with listening(body_timeout=0.2) as client:
        port = client.base_url.port
        with upload(port, b" " * 100_000, 200_000) as stalled, upload(port, b"{", 9999) as slow:
            while metric(client, 'http_responses_total{status="408"}') < 2:
                with suppress(OSError):
                    slow.sendall(b" ")
                time.sleep(0.02)
            assert status_of(stalled) == 408
        assert metric(client, "seats_taken") == 0


def test_large_bodies_share_one_rate(monkeypatch):
    monkeypatch.setattr(bodies, "_BYTES_PER_SECOND", 2e6)
    body = SHORT | {"user": " " * (SMALL_BODY_BYTES + 300_000)}
    with listening() as client, ThreadPoolExecutor() as pool:
        started = time.monotonic()
        replies = list(pool.map(lambda _: client.post(PATH, json=body), range(4)))
        assert time.monotonic() - started > 0.5
    assert [reply.status_code for reply in replies] == [200] * 4


def test_answers_that_outlast_a_shutdown_end_with_an_error():
    slowly = {"logits_processors": [lambda ids, logits: (time.sleep(0.05), logits)[1]]}
    with listening(shutdown_timeout=0.1, options=slowly) as client, ThreadPoolExecutor() as pool:
        bodies = ENDLESS, ENDLESS | {"stream": True}
        whole, streamed = (pool.submit(client.post, PATH, json=body) for body in bodies)
        scheduler = runtime_of(shared_model(NAME)).scheduler
        wait_until(
            lambda: [r.generation.num_generated > 1 for r in scheduler.running] == [True] * 2
        )
        client.server.should_exit = True
        assert whole.result().status_code == 503
        assert "shutting down" in streamed.result().text
        assert scheduler.running == []


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to handle")
def test_the_command_checks_sites_and_exits_past_half_a_body():
    flags = "--port", "0", "--provider", "cpu", "--threads", "1"
    flags += "--body-timeout", "999", "--shutdown-timeout", "999"
    flags += "--allow-origin", "http://ui.example", "--allow-host", "llm.example"
    command = [sys.executable, "-m", "genloop", "serve", str(package(NAME)), *flags]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process,
        ExitStack() as stack,
    ):
        stack.callback(process.kill)
        url = next(m[0] for line in process.stderr if (m := re.search(r"http://[\d.:]+", line)))
        client = stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=60))
        known = {"Origin": "http://ui.example", "Host": "llm.example"}
        for stranger, status in ({}, 200), ({"Host": "a.example"}, 403), ({"Origin": "null"}, 403):
            assert client.get("/v1/models", headers=known | stranger).status_code == status
        stalled = stack.enter_context(upload(client.base_url.port, b'{"pro', 100))
        wait_until(lambda: metric(client, "seats_taken") == 1)
        process.send_signal(signal.SIGTERM)
        assert status_of(stalled) == 503
        assert process.wait(60) in (0, -signal.SIGTERM)
        notes = process.stderr.read()
        assert "Traceback" not in notes
        assert len(re.findall("GET /v1/models: 403 .*--allow-host a.example", notes)) == 1


def test_a_client_that_reads_nothing_loses_its_slot_and_its_answers():
    app = make_app(shared_model(NAME), ServerSettings(NAME, reply_timeout=0.05))
    messages = [{"type": "http.request", "body": json.dumps(ENDLESS | {"stream": True}).encode()}]

    async def receive():
        return messages.pop() if messages else await asyncio.Future()

    async def send(message):
        if message["type"] == "http.response.body":
            await asyncio.Future()

    scope = {"type": "http", "method": "POST", "path": PATH, "headers": [], "query_string": b""}
    asyncio.run(asyncio.wait_for(app(scope, receive, send), 60))
    client = TestClient(app)
    assert metric(client, 'answers_total{finish_reason="cancelled"}') == 1
    assert metric(client, "seats_taken") == metric(client, "active_cache_bytes") == 0


def test_the_client_is_the_one_to_close_an_idle_connection():
    """A request is lost if it is sent just as the server closes its connection."""
    server = Server(shared_model(NAME), ServerSettings(NAME))
    assert server.config.timeout_keep_alive > 2 * httpx.Limits().keepalive_expiry
