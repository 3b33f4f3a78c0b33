"""The same script through onnxruntime-genai and through the compatibility module."""

import json

import numpy as np
import pytest

import genloop.compat.genai as compat
from genloop import BusyError, ModelError, load
from genloop.decoder.decoder import Decoder
from support import (
    assert_close,
    cases,
    cold_logits,
    copy_package,
    package,
    random_tokens,
    shared_model,
)

NAME = "gemma2-oga-gqa"


def generator_for(og, name=NAME, **search):
    config = og.Config(str(package(name)))
    config.overlay('{"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}')
    model = og.Model(config)
    params = og.GeneratorParams(model)
    params.set_search_options(**{"do_sample": False, "max_length": 90} | search)
    return og.Generator(model, params), og.Tokenizer(model)


def run(generator):
    steps = []
    while not generator.is_done():
        generator.generate_next_token()
        steps.append(generator.get_next_tokens().tolist())
    return steps


@pytest.mark.parametrize("name", [NAME, "moe-attention", "moe-gqa", "dense-oga-windowed"])
@pytest.mark.parametrize("search", [{}, {"repetition_penalty": 1.5, "min_length": 90}])
def test_a_script_gives_ogas_tokens(oga, name, search):
    shared_model(name, rewrite=False)  # Skips where OGA cannot run the package either.

    def script(og):
        generator, tokenizer = generator_for(og, name, **search)
        prompt = tokenizer.apply_chat_template(json.dumps(cases(name)["chat"]["messages"]))
        generator.append_tokens(tokenizer.encode(prompt))
        return prompt, run(generator), generator.get_sequence(0).tolist(), generator.token_count()

    assert script(compat) == script(oga)


def test_a_padded_batch_gives_ogas_tokens(oga):
    def script(og):
        generator, tokenizer = generator_for(og, batch_size=2, max_length=40)
        generator.append_tokens(tokenizer.encode_batch(["keep it text", "tell"]))
        return run(generator)

    assert script(compat) == script(oga)


def test_a_stop_token_is_returned_but_does_not_join_the_sequence(oga):
    def script(og):
        generator, _ = generator_for(og)
        generator.append_tokens([2, 200])
        generator.set_logits(np.eye(512, dtype=np.float32)[None, 106:107])
        steps = run(generator)
        generator.append_tokens([201])
        return steps, generator.get_sequence(0).tolist(), generator.is_done()

    assert script(compat) == script(oga) == ([[106]], [2, 200, 201], False)


@pytest.mark.parametrize("short", [[0, 0, 2, 200], [2, 200, 0, 0]])
def test_padding_stays_out_through_appends_and_deep_rewinds(short):
    generator, _ = generator_for(compat, batch_size=2, min_length=90)

    def check():
        rows = ([token for token in generator.get_sequence(i).tolist() if token] for i in (0, 1))
        assert_close(generator.get_logits()[:, 0], [cold_logits(NAME, ids) for ids in rows])

    generator.append_tokens([short, [2, 201, 202, 203]])
    run(generator)
    generator.rewind_to(11)
    check()
    generator.append_tokens([[0, 204], [205, 206]])
    generator.generate_next_token()
    check()
    generator.rewind_to(4)
    check()
    with pytest.raises(IndexError):
        generator.get_sequence(5)


def test_guidance_goes_on_from_a_rewind():
    model = compat.Model(package(NAME))
    params = compat.GeneratorParams(model)
    params.set_guidance("regex", "ABCDEFGH")
    generator = compat.Generator(model, params)
    generator.append_tokens([2])
    run(generator)
    generator.rewind_to(3)
    run(generator)
    assert compat.Tokenizer(model).decode(generator.get_sequence(0)) == "ABCDEFGH"


def test_the_logits_of_the_last_run():
    model, tokens = compat.Model(package(NAME)), random_tokens(30)
    params = compat.GeneratorParams(model)
    params.set_search_options(batch_size=2)
    generator = compat.Generator(model, params)
    generator.append_tokens([tokens, [0] * 5 + tokens[:25]])
    logits = generator.get_output("logits")
    assert (logits.shape, logits[1, :5].any()) == ((2, 30, 512), False)
    assert_close(logits[0, 19], cold_logits(NAME, tokens[:20]))
    assert_close(logits[1, 24], cold_logits(NAME, tokens[:20]))
    generator.generate_next_token()
    assert_close(generator.get_output("logits"), logits)
    assert_close(generator.get_logits(), generator.get_output("logits"))
    with pytest.raises(compat.NotSupportedError, match="hidden_states"):
        generator.get_output("hidden_states")


def test_a_bad_tokenizer_is_reported_only_when_it_is_needed(tmp_path):
    (copy_package(NAME, tmp_path / "model") / "tokenizer.json").write_text("{}")
    model = compat.Model(tmp_path / "model")
    generator = compat.Generator(model, compat.GeneratorParams(model))
    generator.append_tokens([2, 200])
    assert_close(generator.get_logits(), cold_logits(NAME, [2, 200]))
    with pytest.raises(ModelError, match=r"tokenizer\.json"):
        compat.Tokenizer(model)


def test_an_encoder_decoder_is_named(tmp_path):
    (tmp_path / "genai_config.json").write_text('{"model": {"encoder": {"filename": "e.onnx"}}}')
    with pytest.raises(compat.NotSupportedError, match="encoder-decoder"):
        compat.Model(tmp_path)
    with pytest.raises(ModelError, match="encoder-decoder"):
        load(tmp_path)


def test_the_log_goes_to_a_callback_or_a_file(tmp_path):
    lines = []
    compat.set_log_callback(lines.append)
    compat.set_log_options(enabled=True, generate_next_token=True)
    compat.Model(package(NAME))
    compat.set_log_options(filename=str(tmp_path / "log"))
    compat.Model(package(NAME))
    compat.set_log_options(enabled=False, filename="")
    assert "Running on cpu" in lines[0]
    assert (tmp_path / "log").read_text("utf-8") == "".join(lines)


def test_a_generator_in_use_is_refused(monkeypatch):
    generator, _ = generator_for(compat)
    monkeypatch.setattr(Decoder, "forward", lambda *_: generator.rewind_to(0))
    with pytest.raises(BusyError):
        generator.append_tokens([2])


def test_guidance_and_the_token_stream():
    model = compat.Model(package(NAME))
    params, stream = compat.GeneratorParams(model), compat.Tokenizer(model).create_stream()
    params.set_guidance("regex", "日😀")
    generator = compat.Generator(model, params)
    generator.append_tokens([2])
    assert [text for (token,) in run(generator) if (text := stream.decode(token))] == ["日", "😀"]


@pytest.mark.parametrize(
    ("use", "named"),
    [
        (lambda: generator_for(compat, num_beams=4), "beam search"),
        (lambda: compat.Adapters(None), "adapters"),
        (lambda: compat.Audios.open("a.wav"), "audio"),
        (lambda: generator_for(compat)[0].set_active_adapter(None, "a"), "adapters"),
        (lambda: compat.Config(package(NAME)).overlay('{"model": {"type": "x"}}'), "model.type"),
    ],
)
def test_what_is_not_supported_is_named(use, named):
    with pytest.raises(compat.NotSupportedError, match=named):
        use()
