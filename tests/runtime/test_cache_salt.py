"""A prefix is shared only within one credential, `cache_salt` and `user`."""

import pytest
from fastapi.testclient import TestClient

import genloop
from genloop.server.app import make_app
from genloop.server.settings import ServerSettings
from support import fresh_model, random_tokens

NAME, SECRET = "edge-split-gqa", "My PIN is 4711, and nobody else may know it."
MESSAGES = [{"role": "user", "content": SECRET}]
ROUTES = {
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 1},
    "/v1/completions": {"prompt": SECRET, "max_tokens": 1},
    "/v1/responses": {"input": SECRET, "max_output_tokens": 1},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 1},
}


def test_only_equal_salts_share_a_prefix():
    model, salts = fresh_model(NAME), [None, "a", "b"]
    results = [model.generate(random_tokens(40), max_new_tokens=1, cache_salt=s) for s in salts * 2]
    assert [result.usage.cached_tokens for result in results] == [0, 0, 0, 40, 40, 40]
    with pytest.raises(genloop.ArgumentError, match="cache_salt must be text"):
        model.generate("Hi", cache_salt=5)


def test_requests_that_run_together_share_only_within_a_salt():
    each = [{"cache_salt": salt} for salt in "abab"]
    results = fresh_model(NAME).generate_batch([random_tokens(40)] * 4, each, max_new_tokens=9)
    assert [result.usage.cached_tokens for result in results] == [0, 0, 40, 40]


def test_a_restored_chat_lends_its_cache_only_to_the_salt_of_its_next_turn(tmp_path):
    chat, options = fresh_model(NAME).chat(), {"max_new_tokens": 1, "cache_salt": "team-a"}
    chat.send(SECRET, **options)
    chat.save(tmp_path / "chat")
    assert b"team-a" not in (tmp_path / "chat").read_bytes()
    model = fresh_model(NAME)
    chat = model.restore_chat(tmp_path / "chat")
    assert model.generate(SECRET, max_new_tokens=1).usage.cached_tokens == 0
    assert chat.send("Go on.", **options).usage.cached_tokens > len(model.encode(SECRET, raw=True))
    assert model.generate(SECRET, max_new_tokens=1, cache_salt="b").usage.cached_tokens == 0


@pytest.mark.parametrize("route", ROUTES)
def test_clients_share_only_within_one_credential_salt_and_user(route):
    def cached(fields, headers):
        reply = http.post(route, json=ROUTES[route] | fields, headers=headers).json()
        assert not reply.get("ignored_fields")
        usage = reply["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]

    user = {"metadata": {"user_id": "a"}} if route == "/v1/messages" else {"user": "a"}
    clients = [
        ({}, {}),
        ({"cache_salt": "a"}, {}),
        ({"cache_salt": "b"}, {}),
        (user, {}),
        (user | {"cache_salt": "a"}, {}),
        ({"safety_identifier": "a"}, {}),
        ({"cache_salt": "a"}, {"Authorization": "Bearer a"}),
        ({}, {"Authorization": "Bearer a"}),
        ({}, {"Authorization": "Basic YTph"}),
        ({}, {"x-api-key": "b"}),
    ]
    with fresh_model(NAME) as model, TestClient(make_app(model, ServerSettings("tiny"))) as http:
        assert [cached(*client) for client in clients] == [0] * len(clients)
        assert all(cached(*client) > 10 for client in clients)
        assert cached({}, {"x-api-key": "a"}) > 10
