"""One server on loopback, whose model says what a test tells it to, and the vendors' clients.

The clients check each reply and event against their own types. `test_server.py` uses them with a
server process too.
"""

import base64
import io
import socket
import threading

import anthropic
import httpx
import openai
import pytest
import uvicorn
from PIL import Image

from genloop.server.app import make_app
from genloop.server.settings import ServerSettings
from support import forcing, fresh_model

KEY = "sesame"


class Server:
    def __init__(self, model, url):
        self.model, self.url = model, url
        self.settings = ServerSettings(
            "tiny", KEY, options={"logits_processors": [self.follow_script]}
        )
        self.prompt = []  # The token ids of the last prompt.
        self.says(None)

    def says(self, text):
        """Set the next answer's text. Given an exception, raise that at its third token."""
        self._script, self._steps = text, 0
        if isinstance(text, str):
            (self._force,) = forcing(self.model.encode(text, raw=True)[1:])["logits_processors"]

    def follow_script(self, tokens, logits):
        if not self._steps:
            self.prompt = tokens
        self._steps += 1
        if isinstance(self._script, Exception) and self._steps == 3:
            raise self._script
        return self._force(tokens, logits) if isinstance(self._script, str) else logits


@pytest.fixture(scope="module")
def running():
    with fresh_model("edge-split-gqa") as model, socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = Server(model, f"http://127.0.0.1:{listener.getsockname()[1]}")
        app = make_app(model, server.settings)
        web = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        thread = threading.Thread(target=web.run, args=([listener],))
        thread.start()
        yield server
        web.should_exit = True
        thread.join()


@pytest.fixture
def server(running):
    running.says(None)
    return running


@pytest.fixture(scope="module")
def openai_client(running):
    options = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{running.url}/v1", **options) as client:
        yield client


@pytest.fixture(scope="module")
def anthropic_client(running):
    options = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=running.url, **options) as client:
        yield client


@pytest.fixture(scope="module")
def http(running):
    with httpx.Client(base_url=running.url, headers={"x-api-key": KEY}, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def png():
    """A small PNG image, in base 64."""
    Image.new("RGB", (60, 20), "blue").save(data := io.BytesIO(), "PNG")
    return base64.b64encode(data.getvalue()).decode()
