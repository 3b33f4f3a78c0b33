import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import genloop
import lossless
from genloop_models.files import atomic_path
from support import (
    DATA,
    assert_close,
    cold_logits,
    copy_package,
    counting_tokens,
    fresh_model,
    random_tokens,
    shared_model,
)

NAME = "gemma2-oga-gqa"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A saved generator's path, and the tokens that the generator produced after it was saved."""
    generator = shared_model(NAME, prefill_chunk=8).generator(
        temperature=1, seed=3, repetition_penalty=1.3, max_new_tokens=25, ignore_eos=True
    )
    generator.append(random_tokens(60))
    for _ in range(5):
        generator.step()
    generator.save(path := tmp_path_factory.mktemp("saved") / "state é.safetensors")
    return path, [generator.step() for _ in range(20)]


@pytest.mark.parametrize(
    "mode", [{}, {"cache_mode": "swap", "prefill_chunk": 3}, {"rewrite": False}]
)
def test_a_restored_generator_goes_on_as_the_original_did(saved, tmp_path, mode):
    model = fresh_model(copy_package(NAME, tmp_path / "moved"), **mode)
    generator = model.restore(saved[0])
    with counting_tokens(model) as computed:
        assert [generator.step() for _ in range(20)] == saved[1]
    assert generator.finish_reason == "length"
    # The unmodified graph needs rows that a window had dropped.
    assert sum(computed) == (84 if "rewrite" in mode else 20)


def test_files_of_format_version_1_open():
    model = shared_model(NAME)
    generator = model.restore(DATA / "saved" / "generator-1.safetensors")
    assert generator.tokens[:40] == random_tokens(40)
    with counting_tokens(model) as computed:
        assert_close(generator.logits(), cold_logits(NAME, generator.tokens))
    assert sum(computed) == 1
    chat = model.restore_chat(DATA / "saved" / "chat-1.safetensors")
    assert [message["content"] for message in chat.messages[:2]] == ["Be brief.", "hello"]
    assert chat.send("more", max_new_tokens=1).usage.cached_tokens > 20


def test_what_an_earlier_converter_saved_from_a_checkpoint_opens_whole():
    model = fresh_model(DATA / "checkpoints" / "gemma4-edge")
    generator = model.restore(DATA / "saved" / "checkpoint-generator-1.safetensors")
    fresh = model.generator(temperature=1, seed=3, ignore_eos=True)
    fresh.append(random_tokens(40))
    assert generator.tokens == [*random_tokens(40), 51, 92, 313]
    # Int8 kernels round differently on each kind of CPU, so this one may draw three other tokens.
    for _ in range(3):
        fresh.step()
    fresh.rewind(40)
    fresh.append(generator.tokens[40:])
    with counting_tokens(model) as computed:
        logits = generator.logits()
    assert sum(computed) == 1
    assert np.linalg.norm(logits - fresh.logits()) < 0.05 * np.linalg.norm(logits)
    assert generator.step() == fresh.step()  # The seed's stream goes on too.

    model = fresh_model(DATA / "checkpoints" / "gemma4-moe", precision="int4")
    chat = model.restore_chat(DATA / "saved" / "checkpoint-chat-1.safetensors")
    assert [message["role"] for message in chat.messages] == ["system", "user", "assistant"]
    assert chat.messages[1]["content"][0]["image"].size == (97, 61)
    assert chat.send("more", max_new_tokens=1).usage.cached_tokens > 70


def test_another_checkpoint_is_told_by_its_rows(tmp_path):
    path = DATA / "saved" / "checkpoint-generator-1.safetensors"
    with pytest.warns(genloop.GenloopWarning, match="another precision or fine-tune"):
        generator = fresh_model(DATA / "checkpoints" / "gemma4-edge", precision="int4").restore(
            path
        )
    assert generator.tokens[:40] == random_tokens(40)
    same_shapes = lossless.write_checkpoint("gemma4-edge", tmp_path, 4)
    for other in (same_shapes, DATA / "checkpoints" / "gemma4-dense", "edge-split-gqa"):
        with pytest.raises(genloop.ArgumentError, match="saved from another model"):
            fresh_model(other).restore(path)


def test_with_one_converter_the_fingerprint_decides(tmp_path):
    checkpoint = DATA / "checkpoints" / "gemma4-edge"
    generator = fresh_model(checkpoint, precision="int8").generator()
    generator.append(random_tokens(20))
    generator.save(tmp_path / "state")
    with pytest.raises(genloop.ArgumentError, match="'int8'.*'fp32'"):
        fresh_model(checkpoint, precision="fp32").restore(tmp_path / "state")


def test_a_restored_chat_reuses_its_cache(tmp_path):
    chat = fresh_model(NAME).chat(system="Be brief.")
    first = chat.send("hello " * 20, max_new_tokens=5)
    chat.save(tmp_path / "chat")
    restored = fresh_model(NAME).restore_chat(tmp_path / "chat")
    assert restored.messages == chat.messages
    again = restored.send("more", max_new_tokens=5)
    assert again.token_ids == chat.send("more", max_new_tokens=5).token_ids
    assert again.usage.cached_tokens >= first.usage.prompt_tokens


def test_the_wrong_file_is_refused_by_name(saved, tmp_path):
    tuned = copy_package(NAME, tmp_path / "tuned")
    weights = bytearray((tuned / "model.onnx.data").read_bytes())
    weights[300_000] ^= 1
    (tuned / "model.onnx.data").write_bytes(weights)
    with pytest.raises(genloop.ArgumentError, match="state é.safetensors .* another model"):
        fresh_model(tuned).restore(saved[0])
    with pytest.raises(genloop.ArgumentError, match="holds a generator"):
        shared_model(NAME).restore_chat(saved[0])
    with safetensors.safe_open(saved[0], "numpy") as file:
        metadata = file.metadata() | {"version": "99"}
    safetensors.numpy.save_file(safetensors.numpy.load_file(saved[0]), tmp_path / "newer", metadata)
    with pytest.raises(genloop.ArgumentError, match="version 99"):
        shared_model(NAME).restore(tmp_path / "newer")


@settings(max_examples=150)
@given(st.data())
def test_any_damage_is_refused_or_harmless(saved, data):
    content = bytearray(saved[0].read_bytes())
    at = data.draw(st.integers(0, 3000) | st.integers(0, len(content) - 1))
    content[at:] = (
        b""
        if data.draw(st.booleans())
        else bytes([data.draw(st.integers(0, 255))]) + content[at + 1 :]
    )
    (path := saved[0].with_name("damaged")).write_bytes(content)
    try:
        generator = shared_model(NAME).restore(path)
    except genloop.ArgumentError as error:
        assert str(path) in str(error)
    else:
        assert [generator.step() for _ in range(3)] == saved[1][:3]


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    (path := tmp_path / "state").write_text(json.dumps("old"))

    def fill_disk(tensors, scratch, metadata):
        Path(scratch).write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", fill_disk)
    with pytest.raises(genloop.GenloopError, match="is unchanged: No space"):
        shared_model(NAME).generator().save(path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], '"old"')


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such permissions")
def test_a_private_file_stays_private_when_it_is_replaced(tmp_path):
    (path := tmp_path / "state").touch(0o600)
    with atomic_path(path) as scratch:
        scratch.write_text("new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)


def test_functions_must_be_given_again(tmp_path):
    model = shared_model(NAME)
    model.generator(logits_processors=[lambda _, logits: logits]).save(tmp_path / "state")
    with pytest.raises(genloop.ArgumentError, match="logits_processors"):
        model.restore(tmp_path / "state")
    assert model.restore(tmp_path / "state", logits_processors=[]).tokens == []


def test_weights_that_changed_since_loading_are_not_vouched_for(tmp_path):
    folder = copy_package(NAME, tmp_path / "model")
    generator = fresh_model(folder).generator()
    generator.append(random_tokens(30))
    weights = np.fromfile(folder / "model.onnx.data", np.float32)
    (weights * np.float32(0.9)).tofile(tmp_path / "tuned")
    try:
        (tmp_path / "tuned").replace(folder / "model.onnx.data")
    except PermissionError:
        pytest.skip("this system does not let a file in use be replaced")
    generator.save(tmp_path / "state")
    with pytest.warns(genloop.GenloopWarning, match="files changed"):
        restored = fresh_model(folder).restore(tmp_path / "state")
    assert_close(restored.logits(), cold_logits(folder, random_tokens(30)))
