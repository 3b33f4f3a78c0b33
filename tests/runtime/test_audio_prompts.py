"""Audio in prompts, against transformers, and through each front end."""

import base64
import json
import os
import shutil

import numpy as np
import pytest
import safetensors.numpy
import soundfile
from fastapi.testclient import TestClient

import genloop
from genloop.api.model import runtime_of
from genloop.server.app import make_app
from genloop.server.settings import ServerSettings
from genloop_models.media import clips
from sounds import (
    DENSE,
    EDGE,
    MIXED,
    MOBIUS,
    A,
    B,
    audio_cases,
    clip,
    exact_model,
    expected_features,
    features,
    resampled,
    written,
)
from support import (
    DATA,
    assert_close,
    check_case,
    copy_package,
    counting_tokens,
    edit_json,
    fresh_model,
    shared_model,
)

PICTURE = DATA / "images" / "rgb.png"
(CASE, _), (TWO_CLIPS, _) = audio_cases(EDGE)
QUESTION = CASE["messages"][0]["content"][1]["text"]
GREEDY = {"temperature": 0, "max_new_tokens": 8}
INLINE = {
    "type": "input_audio",
    "input_audio": {"data": base64.b64encode(A.read_bytes()).decode(), "format": "wav"},
}


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]


def answer(model):
    return model.decode(CASE["generated_ids"][:8])


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("folder", [EDGE, DENSE, MOBIUS, *MIXED], ids=lambda folder: folder.name)
@pytest.mark.parametrize("options", [{}, {"prefill_chunk": 7}, {"rewrite": False}], ids=str)
def test_features_and_tokens_are_transformers(folder, options):
    model = exact_model(folder, **options)
    for name in "ab":
        assert_close(features(model, clip(folder, f"{name}.wav")), expected_features(folder, name))
    for case, paths in audio_cases(folder):
        check_case(model, case, audio=paths)
        if "messages" in case:
            assert model.encode(case["messages"], audio=paths) == case["prompt_ids"]


@pytest.mark.parametrize(("precision", "limit"), [("fp16", 0.003), ("int8", 0.04), ("int4", 0.04)])
def test_other_precisions_stay_near(precision, limit):
    with fresh_model(EDGE, precision=precision) as model:
        assert relative_error(features(model, A), expected_features(EDGE, "a")) < limit
        assert model.generate(QUESTION, audio=A, **GREEDY).usage.prompt_tokens == 62


@pytest.mark.parametrize("folder", [EDGE, DENSE], ids=lambda folder: folder.name)
def test_the_same_sound_as_stereo_flac_gives_nearly_the_same_features(folder):
    samples = resampled(soundfile.read(clip(folder, "a.wav"))[0], 44_100)
    flac = written(np.stack([1.1 * samples, 0.9 * samples], axis=1), 44_100, "FLAC")
    error = relative_error(features(exact_model(folder), flac), expected_features(folder, "a"))
    assert error < 0.02


def test_every_way_to_give_a_clip_is_the_same_prompt():
    model, samples = exact_model(EDGE), soundfile.read(A)
    url = f"data:audio/wav;base64,{INLINE['input_audio']['data']}"
    for prompt, audio in (
        (QUESTION, A),
        (QUESTION, samples),
        (asking({"type": "audio"}), [samples[0]]),
        (asking(INLINE), None),
        (asking({"type": "audio", "audio": samples[0]}), None),
        (asking({"type": "audio", "path": str(A)}), None),
        (asking({"type": "audio_url", "audio_url": {"url": url}}), None),
    ):
        assert model.generate(prompt, audio=audio, **GREEDY).text == answer(model)


def test_images_and_clips_keep_their_places():
    model = exact_model(EDGE)

    def markers(prompt, **media):
        return [token for token in model.encode(prompt, **media) if token in (505, 506)]

    assert markers("Hi", audio=[A, B], images=PICTURE) == [505, 506, 506]
    parts = asking({"type": "audio"}, {"type": "image"}, {"type": "audio"})
    assert markers(parts, audio=[A, B], images=PICTURE) == [506, 505, 506]
    assert model.encode([2, 508], audio=np.zeros(400)) == [2, 506, 508, 510]
    assert model.encode([2, 506, 508, 510], audio=np.zeros(400)) == [2, 506, 508, 510]


def test_a_clip_is_computed_in_chunks_and_never_in_the_graph_for_images():
    model = fresh_model(MIXED[1], precision="fp32", prefill_chunk=8)
    with counting_tokens(model) as counts:
        model.generate("Hi", audio=A, max_new_tokens=1)
    assert max(counts) == 8
    assert (
        "images"
        in runtime_of(model).plan.programs.keys() - runtime_of(model).decoder._runners.keys()
    )


def test_a_prefix_is_reused_by_the_content_of_its_clip():
    model, samples = fresh_model(MOBIUS), soundfile.read(A)[0]

    def ask(audio):
        return model.generate(QUESTION, audio=audio, **GREEDY)

    assert ask(A).usage.cached_tokens == 0
    again = ask(written(samples, 16_000, "FLAC"))
    assert (again.usage.cached_tokens, again.text) == (62, answer(model))
    samples[-200] += 0.01  # The token ids are the same.
    assert ask(samples).usage.cached_tokens <= CASE["prompt_ids"].index(508)


def test_a_drafter_changes_no_answer_about_a_clip(tmp_path):
    """The drafter's own target is given the audio encoder of a model of the same width."""
    target = copy_package(DATA / "checkpoints" / "gemma4-edge", tmp_path / "target")
    tensors, hearing = (
        safetensors.numpy.load_file(f / "model.safetensors") for f in (target, EDGE)
    )
    tensors |= {name: tensor for name, tensor in hearing.items() if "audio" in name}
    safetensors.numpy.save_file(tensors, target / "model.safetensors")
    settings = json.loads((EDGE / "config.json").read_bytes())["audio_config"]
    edit_json(target / "config.json", lambda config: config.update(audio_config=settings))
    with fresh_model(target, precision="fp32", drafter=DATA / "assistants" / "edge") as model:
        drafted, plain = (
            model.generate([2, 200, 508, 210], audio=A, max_new_tokens=32, speculate=speculate)
            for speculate in (None, False)
        )
    assert drafted.token_ids == plain.token_ids
    assert drafted.usage.accepted_tokens > 0


def test_a_generator_is_rewound_and_saved_with_its_clips(tmp_path):
    model, ids = exact_model(EDGE), TWO_CLIPS["prompt_ids"]
    generator = check_case(model, TWO_CLIPS, audio=[B, A])
    generator.rewind(30)  # Within the second clip.
    inside = generator.logits()
    generator.save(tmp_path / "inside")
    assert_close(model.restore(tmp_path / "inside").logits(), inside)
    generator.rewind(2)
    generator.append(ids[2:])
    assert_close(generator.logits(), TWO_CLIPS["prompt_logits"])
    generator.save(tmp_path / "whole")
    restored = exact_model(EDGE, prefill_chunk=7).restore(tmp_path / "whole")
    assert [restored.step() for _ in range(8)] == TWO_CLIPS["generated_ids"][:8]
    restored.rewind(30)
    assert_close(restored.logits(), inside)


def test_a_chat_keeps_its_clip_when_the_file_goes(tmp_path):
    chat = exact_model(EDGE).chat()
    path = shutil.copy(A, tmp_path)
    chat.send(QUESTION, audio=path, images=PICTURE, **GREEDY)
    (tmp_path / "a.wav").unlink()
    chat.save(tmp_path / "chat")
    restored = fresh_model(EDGE, precision="fp32").restore_chat(tmp_path / "chat")
    result = restored.send("More", **GREEDY)
    assert result.token_ids == chat.send("More", **GREEDY).token_ids
    assert result.usage.cached_tokens > 62


def test_saved_files_of_each_format_version_open():
    model = exact_model(MOBIUS)
    with_audio = model.restore_chat(DATA / "saved" / "audio-chat-2.safetensors")
    np.testing.assert_array_equal(with_audio.messages[0]["content"][0]["audio"], clips.load_clip(B))
    assert with_audio.send("More", max_new_tokens=1).usage.cached_tokens > 16
    # The release loaded this package without its audio encoder, and hashed it so.
    released = model.restore_chat(DATA / "saved" / "audio-package-chat-1.safetensors")
    assert released.send("More", audio=B, max_new_tokens=1).usage.cached_tokens > 8


@pytest.mark.parametrize(
    ("prompt", "audio", "message"),
    [
        ([2, 508, 508, 200], None, "no audio clips were given"),
        ([2, 508, 508, 200], A, "2 audio placeholders for 1 audio clips of 30 tokens"),
        (asking({"type": "audio"}), None, r"content\[0\] has no audio"),
        (asking({"type": "input_audio", "input_audio": "a.wav"}), None, "needs data"),
        (asking({"type": "input_audio", "input_audio": {"data": str(A)}}), None, "base64|damaged"),
        ("Hi", [A] * 65, "65 audio clips; the limit is 64"),
    ],
)
def test_bad_prompts_are_named(prompt, audio, message):
    with pytest.raises(genloop.ArgumentError, match=message):
        exact_model(EDGE).generate(prompt, audio=audio)


def test_clips_that_cannot_fit_are_refused_from_their_headers(monkeypatch):
    monkeypatch.delattr(clips._AudioFile, "decode")
    with pytest.raises(genloop.TooLongError, match="context holds 2,048"):
        exact_model(EDGE).generate("Hi", audio=[written(np.zeros(240_000), 8000, "FLAC")] * 3)


def test_models_with_no_audio_encoder_say_so_and_do_the_rest(tmp_path):
    trimmed = copy_package(MOBIUS, tmp_path / "trimmed")
    shutil.rmtree(trimmed / "audio_encoder")
    stripped = copy_package(DENSE, tmp_path / "stripped")
    tensors = safetensors.numpy.load_file(stripped / "model.safetensors")
    del tensors["model.embed_audio.embedding_projection.weight"]
    safetensors.numpy.save_file(tensors, stripped / "model.safetensors")
    with pytest.warns(genloop.GenloopWarning, match="no weights for its audio encoder"):
        converted = fresh_model(stripped, precision="fp32")
    released = shared_model(DATA / "released" / "converted")
    for model in (fresh_model(trimmed), converted, released):
        assert model.generate("Hi", **GREEDY).token_ids
        with pytest.raises(genloop.ArgumentError, match="has no audio encoder"):
            model.generate("Hi", audio=A)


def test_a_package_with_no_media_settings_is_known_by_its_encoders(cli, tmp_path):
    """As mobius exports the 12B model."""
    cli("convert", MIXED[1], "-o", tmp_path / "package", "--precision", "fp32", "--provider", "cpu")
    for name in ("audio_feature_extraction", "image_processor", "processor_config"):
        (tmp_path / "package" / f"{name}.json").unlink()
    bare, whole = (
        model.generate("Hi", images=PICTURE, audio=A, logprobs=1, cache_salt="own", **GREEDY)
        for model in (fresh_model(tmp_path / "package"), exact_model(MIXED[1]))
    )
    assert (bare.usage.prompt_tokens, bare.logprobs) == (whole.usage.prompt_tokens, whole.logprobs)


@pytest.mark.parametrize("folder", MIXED, ids=lambda folder: folder.name)
def test_onnxruntime_genai_still_opens_a_converted_package(oga, folder):
    assert oga.Model(
        str(runtime_of(exact_model(folder)).package.folder)
    ).create_multimodal_processor()


def test_the_commands_take_audio(cli, tmp_path):
    flags = "-m", MOBIUS, "--provider", "cpu", "--max-new-tokens", 8
    text = answer(exact_model(EDGE))
    assert json.loads(cli("generate", QUESTION, "--audio", A, "--json", *flags)[1])["text"] == text

    script = f"/audio absent.wav\n/audio {A}\n{QUESTION}\n/save {tmp_path / 'chat'}\n"
    assert "absent.wav does not exist" in cli("chat", *flags, stdin=script.encode())[2]
    assert exact_model(MOBIUS).restore_chat(tmp_path / "chat").messages[1]["content"] == text

    lines = [{"messages": asking(INLINE)}, {"prompt": QUESTION, "audio": str(A)}]
    lines += [{"prompt": "Hi", "audio": [str(PICTURE)]}]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    cli("batch", tmp_path / "in", "-o", tmp_path / "out", *flags)
    first, second, third = map(json.loads, (tmp_path / "out").read_bytes().splitlines())
    assert first["text"] == second["text"] == text
    assert "none of these formats" in third["error"]

    assert json.loads(cli("inspect", MOBIUS, "--json")[1])["media"] == ["image", "audio"]


def test_a_clip_may_be_the_whole_question(cli):
    flags = "-m", MOBIUS, "--provider", "cpu", "--max-new-tokens", 8, "--json"
    printed = cli("generate", "--audio", A, *flags, stdin=b"")[1]
    alone = [{"role": "user", "content": [INLINE]}]
    assert json.loads(printed)["text"] == exact_model(MOBIUS).generate(alone, **GREEDY).text


def test_a_clip_in_a_chat_is_named_as_in_a_shell_and_waits_through_a_retry(
    cli, tmp_path, monkeypatch
):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    shutil.copy(B, tmp_path / "my clip.wav")
    typed = '"~/my clip.wav"' if os.name == "nt" else r"~/my\ clip.wav"
    script = f"one\n/audio {typed}\n/retry\ntwo\n/retry\n/save ~/chat\n"
    flags = "-m", MOBIUS, "--provider", "cpu", "--max-new-tokens", 2
    assert cli("chat", *flags, stdin=script.encode())[0] == 0
    first, _, second, _ = exact_model(MOBIUS).restore_chat(tmp_path / "chat").messages
    assert first["content"] == "one"
    assert [part["type"] for part in second["content"]] == ["audio", "text"]


def test_the_server_takes_inline_audio_and_opens_no_path():
    model = exact_model(EDGE)
    cut = base64.b64encode(A.read_bytes()[:9000]).decode()
    with TestClient(make_app(model, ServerSettings("edge"))) as client:

        def ask(part):
            body = {"messages": asking(part), "max_tokens": 8, "temperature": 0}
            return client.post("/v1/chat/completions", json=body)

        assert ask(INLINE).json()["choices"][0]["message"]["content"] == answer(model)
        for part, message in (
            ({"type": "audio", "audio": str(A)}, "opens nothing"),
            ({"type": "input_audio", "input_audio": {"data": cut}}, "truncated"),
        ):
            reply = ask(part)
            assert (reply.status_code, message in reply.text) == (400, True)
        content = [INLINE, {"type": "input_text", "text": QUESTION}]
        body = {"input": [{"role": "user", "content": content}], "max_output_tokens": 8}
        reply = client.post("/v1/responses", json=body | {"temperature": 0}).json()
        assert reply["output"][0]["content"][0]["text"] == answer(model)
