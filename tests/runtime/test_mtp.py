"""Drafting with Qwen3.5's multi-token prediction head."""

import numpy as np
import onnxruntime as ort
import pytest

import genloop
from genloop.api.model import runtime_of
from genloop.engine.direct import next_logits
from genloop.engine.step import StepResult
from genloop.providers.table import ORT_VERSION
from support import (
    QWEN,
    QWEN_CHECKPOINT,
    assert_close,
    cases,
    check_case,
    copy_package,
    edit_json,
    fresh_model,
    random_tokens,
    sequence_of,
    shared_model,
)


@pytest.fixture(scope="module")
def converted():
    with pytest.warns(genloop.GenloopWarning, match="vision encoder is not converted"):
        return fresh_model(QWEN_CHECKPOINT, precision="fp32", prefill_chunk=7)


def about_to_draft(model, tokens):
    """Return a sequence whose last token has just been chosen, and is not computed yet."""
    engine = runtime_of(model).engine
    sequence = engine.new_sequence()
    sequence.extend(tokens[:-1])
    next_logits(engine, sequence)
    sequence.append(tokens[-1])
    return sequence


def head_logits(model, sequence):
    return runtime_of(model).mtp.predict(sequence)[0].logits()


def fresh_head_logits(tokens):
    """Return the MTP head's logits after these tokens, computed without any earlier cache."""
    model = shared_model(QWEN, prefill_chunk=2048)
    runtime_of(model).mtp._caches.clear()
    return head_logits(model, about_to_draft(model, tokens))


def test_the_head_of_an_export_and_of_a_checkpoint_give_the_reference_logits(converted):
    for model in (shared_model(QWEN, prefill_chunk=7), converted):
        for case in cases(QWEN).values():
            sequence = about_to_draft(model, [*case["prompt_ids"], case["generated_ids"][0]])
            assert_close(head_logits(model, sequence), case["mtp_logits"])
            assert runtime_of(model).mtp.propose(sequence, 3)[0] == case["mtp_logits"].argmax()
        check_case(model, cases(QWEN)["chat"])


@pytest.mark.skipif(ORT_VERSION < (1, 32), reason="the graph keeps its MRotaryEmbedding")
def test_later_drafts_are_those_of_the_head_run_without_a_cache():
    model, tokens = shared_model(QWEN, prefill_chunk=7), random_tokens(20)
    sequence, head = about_to_draft(model, tokens), ort.InferenceSession(QWEN / "mtp.onnx")
    ids, hidden, empty = tokens[1:], sequence.hidden.rows[:19], np.zeros((1, 1, 0, 32), np.float32)
    for _ in range(4):
        feeds = {f"past_key_values.0.{kind}": empty for kind in ("key", "value")}
        feeds |= {"input_ids": [ids], "hidden_states": hidden[None]}
        feeds |= {"attention_mask": [[1] * len(ids)], "position_ids": [[list(range(len(ids)))]] * 3}
        logits, own = head.run(["logits", "hidden_states_out"], feeds)
        ids, hidden = [*ids, int(logits[0, -1].argmax())], np.concatenate([hidden, own[0, -1:]])
    assert runtime_of(model).mtp.propose(sequence, 4) == ids[-4:]


def test_the_head_follows_drafts_rewinds_and_saving(tmp_path):
    model = shared_model(QWEN, prefill_chunk=7)
    generator = model.generator(temperature=1, seed=1, ignore_eos=True)
    generator.append(random_tokens(30))
    for length in (40, 33, 9):
        for _ in range(12):
            generator.step()
        generator.rewind(length)
        if length == 33:
            generator.save(tmp_path / "saved")
            generator = model.restore(tmp_path / "saved")
        generator.append(random_tokens(3, length))
        generator.step()
        assert_close(
            head_logits(model, sequence_of(generator)), fresh_head_logits(generator.tokens)
        )


def test_the_head_follows_batches_and_reused_prefixes_and_reads_only_what_is_new(monkeypatch):
    model, prompts = fresh_model(QWEN, prefill_chunk=16), [random_tokens(n, n) for n in (70, 50)]
    runtime, options = runtime_of(model), {"max_new_tokens": 12, "ignore_eos": True}
    result = model.generate_batch(prompts, **options)[1]
    tokens, read, run = prompts[1] + result.token_ids, [], runtime.mtp.head.run
    monkeypatch.setattr(runtime.mtp.head, "run", lambda w: read.append(len(w[0].tokens)) or run(w))
    for turn in range(2):
        tokens += random_tokens(5, turn)
        request = runtime.new_request(tokens, runtime.resolve_options(options))
        runtime.scheduler.submit(request)
        runtime.scheduler.run_until(lambda request=request: request.is_finished)
        assert request.num_cached_tokens == len(tokens) - 6
        tokens = list(request.sequence.tokens)
        read.clear()
        assert_close(head_logits(model, request.sequence), fresh_head_logits(tokens))
    assert sum(read) <= 5 + 12


def test_it_drafts_by_default_and_is_reported():
    model = fresh_model(QWEN)
    options = {"max_new_tokens": 40, "ignore_eos": True}
    assert model.generate([300], **options).usage.drafted_tokens > 0
    assert model.generate([301], speculate=False, **options).usage.drafted_tokens == 0


@pytest.mark.logs_warnings
def test_a_head_that_fails_costs_only_its_drafts(monkeypatch, caplog):
    model = fresh_model(QWEN)
    head = runtime_of(model).mtp.head
    error = genloop.ProviderError("no kernel for the head")
    monkeypatch.setattr(head, "run", lambda works: [StepResult(works[0], error=error)])
    check_case(model, cases(QWEN)["short"])
    assert sum(str(error) in record.message for record in caplog.records) == 1


def test_a_head_that_is_turned_off_or_does_not_fit_is_left_out(tmp_path):
    folder = copy_package(QWEN, tmp_path / "model")
    path = folder / "genai_config.json"
    edit_json(path, lambda config: config["model"]["mtp"].update(filename="model.onnx"))
    with pytest.warns(genloop.GenloopWarning, match="MTP head"):
        check_case(fresh_model(folder), cases(QWEN)["short"])
    edit_json(path, lambda config: config["model"]["mtp"].update(enabled=False))
    assert runtime_of(fresh_model(folder)).mtp is None


@pytest.mark.filterwarnings("ignore:.*vision encoder is not converted")
@pytest.mark.parametrize(
    "change", [{"mtp_num_hidden_layers": 2}, {"mtp_use_dedicated_embeddings": True}]
)
def test_a_head_that_cannot_be_converted_is_left_out_with_a_warning(tmp_path, change):
    folder = copy_package(QWEN_CHECKPOINT, tmp_path / "model")
    edit_json(folder / "config.json", lambda config: config["text_config"].update(change))
    with pytest.warns(genloop.GenloopWarning, match="MTP head of .* is not converted"):
        assert runtime_of(fresh_model(folder)).mtp is None


def test_inspect_says_whether_a_head_drafts(cli):
    assert "MTP head" in cli("inspect", QWEN)[1]
    assert "MTP head" not in cli("inspect", QWEN, "--no-rewrite")[1]
