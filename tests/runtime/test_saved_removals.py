"""Whatever its history, a saved file holds nothing that its chat or generator no longer has."""

import json
from functools import cache

import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from support import (
    LFM2,
    QWEN,
    assert_close,
    cold_logits,
    fresh_model,
    package,
    random_tokens,
    shared_model,
)

# Windows that genloop moves, windows that the graph moves, convolution state, and an MTP head.
MODELS = [package("gemma2-oga-gqa"), package("dense-oga-windowed"), LFM2, QWEN]
every_model = pytest.mark.parametrize("name", MODELS, ids=lambda path: path.name)
SHORT = {"max_new_tokens": 4, "temperature": 0}
WHOLE = {"chat_template_kwargs": {"add_generation_prompt": False}}
SECRET = "7391 8264"


def histories(*actions):
    steps = st.tuples(st.sampled_from(actions), st.integers(0, 1000))
    return st.lists(steps, min_size=3, max_size=8)


def stored(path):
    """Return a saved file's tensors, and its description of the sequence."""
    with safetensors.safe_open(path, "numpy") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return tensors, json.loads(file.metadata()["state"])["sequence"]


def saved_tokens(path):
    return stored(path)[0].get("tokens", np.zeros(0, int)).tolist()


@cache
def fresh_rows(name, tokens):
    """Compute tokens from scratch, and return each cache tensor's name, first position and rows."""
    with shared_model(name).generator() as fresh:
        fresh.append(tokens)
        return [(tensor, at, rows.copy()) for tensor, at, rows in fresh._sequence.cache.export()]


def assert_rows_are_of_its_tokens(name, path):
    """Check that every cache row in a file is what the file's own tokens give afresh."""
    tensors, layout = stored(path)
    if layout is None:
        assert not tensors
        return
    tokens = tensors.pop("tokens").tolist()
    assert len(tensors.pop("hidden", ())) <= layout["length"] <= len(tokens)
    copies = {"cache": (layout["length"], layout["starts"])}
    for at, starts in layout.get("checkpoints", {}).items():
        copies[f"checkpoint/{at}"] = int(at), starts
    for prefix, (length, starts) in copies.items():
        assert length <= len(tokens)
        if not length:
            continue
        for tensor, start, expected in fresh_rows(name, tuple(tokens[:length])):
            if tensor not in starts:  # A checkpoint leaves out the layers that keep every row.
                continue
            rows = tensors.pop(f"{prefix}/{tensor}")
            assert starts[tensor] + rows.shape[1] == length
            both = length - max(start, starts[tensor])
            assert_close(rows[:, -both:], expected[:, -both:])
    assert not tensors


@every_model
@settings(max_examples=20)
@given(histories("append", "step", "rewind", "rewind", "reload"))
def test_a_generators_file_has_only_its_tokens_and_their_rows(name, tmp_path, actions):
    model, path = shared_model(name, prefill_chunk=8), tmp_path / "state"
    drafts = {} if name == QWEN else {"speculate": "ngram"}
    generator = model.generator(temperature=0, ignore_eos=True, **drafts)
    generator.append(random_tokens(10) * 4)
    for action, number in actions:
        if action == "append":
            generator.append(random_tokens(1 + number % 20, number))
        elif action == "step":
            for _ in range(number % 9):
                generator.step()
        elif action == "rewind":
            generator.rewind(max(len(generator.tokens) - number % 30, 1))
        generator.save(path)
        assert saved_tokens(path) == generator.tokens
        assert_rows_are_of_its_tokens(name, path)
        if action == "reload":
            generator = model.restore(path)
    assert_close(model.restore(path).logits(), cold_logits(name, generator.tokens))


@every_model
@settings(max_examples=15)
@given(histories("send", "send", "undo", "edit", "drop first", "reset", "reload"))
def test_a_chats_file_has_only_its_messages_and_their_rows(name, tmp_path, actions):
    model, path = shared_model(name, prefill_chunk=8), tmp_path / "chat"
    chat = model.chat(trim=True)
    chat.send(SECRET, **SHORT)
    for action, number in actions:
        if action == "send":
            chat.send(f"pin {number}", **SHORT)
        elif action == "edit" and chat.messages:
            chat.messages[number % len(chat.messages)]["content"] = f"edited {number}"
        elif action in ("undo", "drop first", "reset"):
            del chat.messages[
                {"undo": slice(-2, None), "drop first": slice(2)}.get(action, slice(None))
            ]
        chat.save(path)
        tokens = saved_tokens(path)
        rendered = model.encode(chat.messages, **WHOLE) if chat.messages else []
        assert tokens == rendered[: len(tokens)]
        assert_rows_are_of_its_tokens(name, path)
        if action == "reload":
            chat = model.restore_chat(path)


@pytest.mark.parametrize("command", ["/undo", "/reset"])
def test_a_password_that_was_taken_back_is_not_saved(cli, tmp_path, command):
    before, after = tmp_path / "before", tmp_path / "after"
    typed = f"hello\n{SECRET}\n/save {before}\n{command}\n/save {after}\n"
    flags = "--provider", "cpu", "--max-new-tokens", 2, "--system", "Be brief."
    assert cli("chat", MODELS[0], *flags, stdin=typed.encode())[0] == 0
    texts = [shared_model(MODELS[0]).decode(saved_tokens(path)) for path in (before, after)]
    assert [SECRET in text for text in texts] == [True, False]
    assert ("hello" in texts[1]) == (command == "/undo")


def test_a_replaced_image_is_not_saved_although_its_tokens_are_the_same(tmp_path):
    chat = fresh_model("edge-split-gqa").chat()
    chat.send("what?", images=[Image.new("RGB", (48, 48), "red")], **SHORT)
    chat.save(tmp_path / "before")
    chat.messages[0]["content"][0]["image"] = Image.new("RGB", (48, 48), "blue")
    chat.save(tmp_path / "after")
    assert ["features/0" in stored(tmp_path / n)[0] for n in ("before", "after")] == [True, False]


@pytest.mark.parametrize("thinking", [None, True])
def test_what_is_left_of_a_chat_is_still_reused(tmp_path, thinking):
    chat = fresh_model(MODELS[0]).chat(system="Be brief.")
    first = chat.send("hello " * 9, thinking=thinking, **SHORT)
    chat.send(SECRET, thinking=thinking, **SHORT)
    del chat.messages[-2:]
    chat.save(tmp_path / "chat")
    restored = fresh_model(MODELS[0]).restore_chat(tmp_path / "chat")
    again = restored.send("more", thinking=thinking, **SHORT)
    assert again.usage.cached_tokens >= first.usage.prompt_tokens
    assert again.token_ids == chat.send("more", thinking=thinking, **SHORT).token_ids
