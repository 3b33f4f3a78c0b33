"""Gemma 4's assistants: their drafts are transformers', and answers are the same without them."""

import json
import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
import safetensors.numpy
from fastapi.testclient import TestClient

import genloop
from assistants import (
    ASSISTANTS,
    DENSE,
    EDGE,
    TARGETS,
    Reference,
    always_drafting,
    check_drafts,
    check_with_reference,
    lossless_pair,
    propose,
    random_assistant,
)
from derived import onnx_community
from genloop.api.model import runtime_of
from genloop.engine.direct import compute_pending
from genloop.providers.table import PROVIDERS
from genloop.runtime.loading import LoadOptions
from genloop.runtime.runtime import Runtime
from genloop.server.app import make_app
from genloop.server.settings import ServerSettings
from support import (
    DATA,
    assert_close,
    case_images,
    cases,
    copy_package,
    counting_tokens,
    edit_json,
    fresh_model,
    package,
    random_tokens,
    sequence_of,
    shared_model,
)

MOBIUS = ASSISTANTS / "edge-mobius"
GREEDY = {"max_new_tokens": 48, "temperature": 0}


def paired(assistant=EDGE, load=shared_model, **options):
    return load(TARGETS[assistant], drafter=assistant, precision="fp32", prefill_chunk=8, **options)


def plan_for(monkeypatch, target):
    """Let the CPU run the graphs that another provider would get."""
    settings = LoadOptions.plan_options
    monkeypatch.setattr(
        LoadOptions, "plan_options", lambda *a: replace(settings(*a), capabilities=target)
    )


@pytest.fixture
def drafting():
    with always_drafting():
        yield


# The drafts


@pytest.mark.parametrize("assistant", [EDGE, DENSE], ids=lambda path: path.name)
def test_drafts_are_those_of_transformers(assistant):
    for name in cases(assistant):
        assert check_drafts(paired(assistant), assistant, name) > 0.95


@pytest.mark.parametrize(
    ("target", "mode", "assistant", "drafter"),
    [
        ("edge-split-gqa", "auto", EDGE, MOBIUS),
        ("edge-split-gqa", "swap", EDGE, MOBIUS / "model.onnx"),
        ("edge-split-attention", "auto", EDGE, EDGE),
        ("edge-split-attention", "swap", EDGE, EDGE),
        ("dense-oga-windowed", "auto", DENSE, DENSE),
        ("dense-oga-windowed", "swap", DENSE, DENSE),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_exports_of_either(target, mode, assistant, drafter, drafting):
    with fresh_model(target, drafter=drafter, cache_mode=mode, prefill_chunk=8) as model:
        assert check_drafts(model, assistant, "window") > 0.95
        case = cases(assistant)["window_x5"]
        result = model.generate(case["prompt_ids"], **GREEDY)
        assert result.token_ids == case["generated_ids"]
        assert 0 < result.usage.accepted_tokens < result.usage.drafted_tokens


def test_the_layout_of_onnx_community(tmp_path):
    with fresh_model(onnx_community(tmp_path, suffixes=[""]), drafter=EDGE) as model:
        assert check_drafts(model, EDGE, "window", steps=20) > 0.95


@pytest.mark.parametrize("assistant", [EDGE, DENSE], ids=lambda path: path.name)
def test_the_hidden_state_is_that_of_transformers(assistant):
    case = cases(assistant)["window_x5"]
    with paired(assistant).generator(temperature=0, speculate=False) as generator:
        generator.append(case["prompt_ids"])
        states = [(generator.step(), sequence_of(generator).last_hidden)[1] for _ in range(44)]
    assert_close(np.array(states)[[0, 21, 43]], case["target_hidden"])


@pytest.mark.parametrize("assistant", [EDGE, DENSE], ids=lambda path: path.name)
def test_verified_and_rejected_rows_leave_later_drafts_right(assistant, monkeypatch):
    """With four drafts in each round, it accepts exactly as many as transformers' layers do."""
    model, case = paired(assistant), cases(assistant)["window"]
    proposer, rounds = runtime_of(model).drafter, {}
    real = proposer.propose

    def recorded(sequence, count):
        step = len(sequence.tokens) - len(case["prompt_ids"]) - 1
        return rounds.setdefault(step, real(sequence, count))

    monkeypatch.setattr(proposer, "propose", recorded)
    with always_drafting(4):
        result = model.generate(case["prompt_ids"], **GREEDY)
    assert result.token_ids == case["generated_ids"]
    assert all(draft == case["draft_ids"][step][: len(draft)] for step, draft in rounds.items())
    assert result.usage.accepted_tokens == case["acceptance"]["accepted"]


def test_a_round_of_any_length_continues_the_shorter_ones():
    with paired().generator(speculate=False) as generator:
        generator.append(random_tokens(20))
        generator.step()
        longest = propose(paired(), sequence_of(generator), 15)
        assert len(longest) == 15
        for count in (0, 1, 2, 7):
            assert propose(paired(), sequence_of(generator), count) == longest[:count]


@pytest.mark.parametrize(
    ("like", "text", "changes"),
    [
        (EDGE, {"num_attention_heads": 3}, {"num_centroids": 8, "centroid_intermediate_top_k": 1}),
        (EDGE, {"num_hidden_layers": 1, "layer_types": ["full_attention"]}, {}),
        (DENSE, {"hidden_size": 24, "num_attention_heads": 2}, {"use_ordered_embeddings": True}),
        (DENSE, {"hidden_size": 80, "num_attention_heads": 6}, {"tie_word_embeddings": False}),
    ],
)
def test_other_sizes(like, text, changes, tmp_path):
    assistant = random_assistant(tmp_path / "assistant", like, text, **changes)
    with fresh_model(TARGETS[like], drafter=assistant, precision="fp32") as model:
        assert check_with_reference(model, assistant, TARGETS[like]) > 0.8


def test_a_target_with_experts_and_images_that_look_ahead(drafting):
    target = DATA / "checkpoints" / "gemma4-moe"
    case, reference = cases(target)["image"], Reference(DENSE, target)
    with fresh_model(target, drafter=DENSE, precision="fp32") as model:
        assert "images" in runtime_of(model).plan.programs
        generator = model.generator(temperature=0, images=case_images(case))
        generator.append(case["prompt_ids"])
        compared = 0
        for token in case["generated_ids"][:8]:
            assert generator.step() == token
            compared += reference.check(model, sequence_of(generator))
        assert compared > 24


def test_a_negative_layer_scalar(tmp_path):
    assistant = copy_package(EDGE, tmp_path / "assistant")
    tensors = safetensors.numpy.load_file(assistant / "model.safetensors")
    tensors["model.layers.1.layer_scalar"] *= -1
    safetensors.numpy.save_file(tensors, assistant / "model.safetensors")
    with fresh_model("edge-split-gqa", drafter=assistant) as model:
        assert check_with_reference(model, assistant, TARGETS[EDGE]) > 0.9


@pytest.mark.parametrize(
    ("like", "precision", "near_tie"),
    [(EDGE, "int4", 0.001), (DENSE, "int4", 0.001), (EDGE, "fp16", 0.03)],
    ids=lambda value: getattr(value, "name", value),
)
def test_precisions(like, precision, near_tie, tmp_path):
    target, assistant = lossless_pair(tmp_path, like, 4)
    options = LoadOptions("cpu", threads=1, precision=precision, rounds_activations=False)
    with genloop.Model(Runtime(target, replace(options, drafter=assistant))) as model:
        assert check_with_reference(model, assistant, target, near_tie, steps=30) > 0.2


@pytest.mark.parametrize("provider", ["cuda", "hip", "webgpu"])
@pytest.mark.parametrize("assistant", [EDGE, DENSE], ids=lambda path: path.name)
def test_the_graphs_of_other_providers(provider, assistant, monkeypatch, tmp_path, cli):
    """The CPU runs them. HIP's conversion stores the table and the final norm scaled."""
    for source, name in ((TARGETS[assistant], "target"), (assistant, "drafter")):
        flags = "--provider", provider, "--precision", "fp32", "-o", tmp_path / name
        assert cli("convert", source, *flags)[0] == 0
    plan_for(monkeypatch, PROVIDERS[provider].capabilities)
    with fresh_model(tmp_path / "target", drafter=tmp_path / "drafter") as model:
        assert check_drafts(model, assistant, "window", steps=20) > 0.95
        assert provider == "hip" or not runtime_of(model).decoder.drafter._step.why_uncaptured


def test_a_drafter_of_another_float_type_than_its_target(tmp_path, cli):
    assert cli("convert", DENSE, "--provider", "cpu", "-p", "fp16", "-o", tmp_path / "half")[0] == 0
    with fresh_model("dense-oga-windowed", drafter=tmp_path / "half") as model:
        assert check_drafts(model, DENSE, "window", near_tie=0.05) > 0.5


def test_the_first_format_of_a_converted_assistant_still_loads():
    with fresh_model("edge-split-gqa", drafter=ASSISTANTS / "edge-converted-1") as model:
        assert check_drafts(model, EDGE, "window", near_tie=0.02) > 0.5


# The answers


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7, "top_k": 4, "seed": 3},
        {"temperature": 0, "repetition_penalty": 1.3, "logprobs": 2},
        {"temperature": 0, "regex": "[a-m ]{60}"},
    ],
    ids=["sampled", "penalised", "constrained"],
)
def test_answers_are_the_same_without_it(options, drafting):
    options = options | {"max_new_tokens": 48, "ignore_eos": "regex" not in options}
    prompt = cases(DENSE)["window"]["prompt_ids"]
    drafted = paired(DENSE).generate(prompt, **options)
    plain = paired(DENSE).generate(prompt, speculate=False, **options)
    assert drafted.token_ids == plain.token_ids
    assert drafted.usage.drafted_tokens > 0 == plain.usage.drafted_tokens


def test_images(drafting):
    case = cases(TARGETS[EDGE])["image"]
    result = paired().generate(case["prompt_ids"], images=case_images(case), **GREEDY)
    assert result.token_ids == case["generated_ids"]
    assert result.usage.accepted_tokens > 0


def test_rewinds_saved_generators_and_reused_prefixes(drafting, tmp_path):
    case, reference = cases(EDGE)["window_x5"], Reference(EDGE, TARGETS[EDGE])
    prompt, answer = case["prompt_ids"], case["generated_ids"]

    def check_next(generator, count):
        start = len(generator.tokens) - len(prompt)
        for token in answer[start : start + count]:
            assert generator.step() == token
            reference.check(model, sequence_of(generator))

    with paired(load=fresh_model) as model:
        generator = model.generator(temperature=0)
        generator.append(prompt)
        check_next(generator, 40)
        for kept in (38, 3):  # Within the window's buffer, and far behind it.
            generator.rewind(len(prompt) + kept)
            assert propose(model, sequence_of(generator)) == []
            check_next(generator, 6)
        generator.save(tmp_path / "state")
        check_next(model.restore(tmp_path / "state"), 8)

        model.generate(prompt, **GREEDY)
        again = model.generate([*prompt, *answer[:9]], max_new_tokens=39, temperature=0)
        assert again.token_ids == answer[9:]
        assert min(again.usage.cached_tokens, again.usage.accepted_tokens) > 0


def test_a_saved_generator_remembers_that_drafting_was_off(drafting, tmp_path):
    generator = paired().generator(speculate=False)
    generator.append(random_tokens(9))
    generator.save(tmp_path / "state")
    restored = paired().restore(tmp_path / "state")
    restored.logits()
    with counting_tokens(paired()) as counts:
        for _ in range(4):
            restored.step()
    assert counts == [1, 1, 1]


def test_caches_in_a_batch_or_parked_are_moved_first():
    model, chosen = paired(), [cases(EDGE)[name] for name in ("window", "short", "chat")]
    engine = runtime_of(model).engine
    sequences = [engine.new_sequence() for _ in chosen]
    for sequence, case in zip(sequences, chosen, strict=True):
        sequence.extend(case["prompt_ids"])
    for step in range(2):
        compute_pending(engine, sequences)
        for sequence, case in zip(sequences, chosen, strict=True):
            sequence.append(case["generated_ids"][step])
    assert all(sequence.cache.is_batched for sequence in sequences)
    sequences[0].cache.compact()
    for sequence, case in zip(sequences, chosen, strict=True):
        assert propose(model, sequence) == case["draft_ids"][1]


def test_batches_whose_last_answer_goes_on_alone(drafting):
    chosen = [cases(EDGE)[name] for name in ("short", "chat", "window_x5")]
    lengths = [{"max_new_tokens": count} for count in (5, 12, 48)]
    results = paired().generate_batch([c["prompt_ids"] for c in chosen], lengths, temperature=0)
    for result, case, length in zip(results, chosen, lengths, strict=True):
        assert result.token_ids == case["generated_ids"][: length["max_new_tokens"]]
    assert results[-1].usage.accepted_tokens > 0


def test_drafting_neither_writes_nor_copies_the_cache():
    with paired().generator(speculate=False) as generator:
        generator.append(random_tokens(30))
        generator.step()
        cache = sequence_of(generator).cache

        def state():
            buffers = (own[0] for p in cache.locations.values() for own in p.block.buffers.values())
            return cache.stats(), [buffer.handle.tobytes() for buffer in buffers]

        before = state()
        assert len(propose(paired(), sequence_of(generator))) == 4
        assert state() == before


def test_the_command_line_drafts_unless_told_not_to(cli, drafting):
    flags = "-m", package("edge-split-gqa"), "--provider", "cpu", "--drafter", EDGE, "--json"
    flags += "--max-new-tokens", 12, "--ignore-eos", "--temperature", 0
    drafted, plain = (
        json.loads(cli("generate", "Hello", *flags, *more)[1])
        for more in ([], ["--speculate", "off"])
    )
    assert drafted["token_ids"] == plain["token_ids"]
    assert drafted["usage"]["drafted_tokens"] > 0 == plain["usage"]["drafted_tokens"]


def test_the_server_drafts(drafting):
    body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 12, "temperature": 0}
    answers = []
    for options in ({}, {"speculate": False}):
        settings = ServerSettings("model", None, options=options)
        with TestClient(make_app(paired(), settings), base_url="http://127.0.0.1") as client:
            with counting_tokens(paired()) as counts:
                reply = client.post("/v1/chat/completions", json=body | {"ignore_eos": True})
            answers.append(reply.json()["choices"])
            assert (counts[-6:] == [1] * 6) == bool(options)
    assert answers[0] == answers[1]


# What is refused


@pytest.mark.parametrize(
    ("target", "drafter", "options", "reason"),
    [
        ("edge-split-gqa", DENSE, {}, "KV heads in sliding layers is 2, not 1"),
        ("dense-oga-windowed", MOBIUS, {}, "KV heads in sliding layers is 1, not 2"),
        ("gemma2-oga-gqa", EDGE, {}, "Gemma 4.*'gemma2'"),
        ("edge-split-gqa", EDGE, {"rewrite": False}, "hidden state.*rewrite"),
    ],
)
def test_a_pair_that_does_not_fit_is_refused_by_name(target, drafter, options, reason):
    names = re.escape(f"{drafter} cannot draft for {package(target)}")
    with pytest.raises(genloop.ArgumentError, match=f"{names}.*{reason}"):
        fresh_model(target, drafter=drafter, **options)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"backbone_hidden_size": 96}, "hidden size is 96, not 64"),
        ({"vocab_size": 1024}, "vocabulary size is 1024, not 512"),
        ({"global_head_dim": 64}, "head size in full layers is 64, not 32"),
        ({"sliding_window": 8}, "sliding window is 8, not 16"),
        ({"num_centroids": 33}, "num_centroids is 33; genloop needs a divisor"),
        ({"centroid_intermediate_top_k": 33}, "top_k is 33; genloop needs a whole number"),
        ({"enable_moe_block": True}, "enable_moe_block is true"),
        ({"intermediate_size": 64}, r"gate_proj.* has shape \[96, 32\]"),
        ({"model_type": "llama"}, "is of type 'llama', and must be of type gemma4_assistant"),
    ],
)
@pytest.mark.parametrize("source", [EDGE, MOBIUS], ids=lambda path: path.name)
def test_a_changed_configuration_is_refused(source, changes, reason, tmp_path):
    def change(config):
        (config if changes.keys() <= config.keys() else config["text_config"]).update(changes)

    edit_json((drafter := copy_package(source, tmp_path / "drafter")) / "config.json", change)
    with pytest.raises(genloop.GenloopError, match=reason):
        fresh_model("edge-split-gqa", drafter=drafter)


@pytest.mark.parametrize("source", [EDGE, MOBIUS, MOBIUS / "model.onnx"])
def test_an_assistant_is_not_a_model(source):
    with pytest.raises(genloop.ModelError, match="assistant.*drafter"):
        fresh_model(source)


def test_a_compiled_target_is_refused(tmp_path):
    target = copy_package(DATA / "compiled" / "version-2", tmp_path / "compiled")
    edit_json(target / "config.json", lambda config: config.update(model_type="gemma4_text"))
    with pytest.raises(genloop.ArgumentError, match="compiled package"):
        fresh_model(target, drafter=EDGE)


@pytest.mark.parametrize(
    ("operator", "reason"),
    [("Div", "hidden state cannot be reached"), ("Mul", "embedding table cannot be reached")],
)
def test_a_target_that_cannot_be_followed_is_refused(operator, reason, tmp_path):
    """The first node of this kind follows the head, or the lookup. Another is put before it."""
    target = copy_package("dense-oga-windowed", tmp_path / "target")
    model = onnx.load(target / "model.onnx", load_external_data=False)
    at, node = next((i, n) for i, n in enumerate(model.graph.node) if n.op_type == operator)
    model.graph.node.insert(at, onnx.helper.make_node("Neg", node.input[:1], ["negated"]))
    model.graph.node[at + 1].input[0] = "negated"
    onnx.save(model, target / "model.onnx")
    with pytest.raises(genloop.ArgumentError, match=reason):
        fresh_model(target, drafter=DENSE)


def test_damaged_assistants_are_refused(tmp_path):
    assistant = copy_package(EDGE, tmp_path / "assistant")
    tensors = safetensors.numpy.load_file(assistant / "model.safetensors")
    tensors["masked_embedding.token_ordering"][5] = 512
    safetensors.numpy.save_file(tensors, assistant / "model.safetensors")
    with pytest.raises(genloop.ModelError, match="outside its vocabulary"):
        fresh_model("edge-split-gqa", drafter=assistant)
    (assistant / "model.safetensors").unlink()
    with pytest.raises(genloop.ModelError, match=r"has neither \*\.safetensors nor model\.onnx"):
        fresh_model("edge-split-gqa", drafter=assistant)

    newer = copy_package(ASSISTANTS / "edge-converted-1", tmp_path / "newer")
    model = onnx.load(newer / "assistant.onnx", load_external_data=False)
    onnx.helper.set_model_props(model, {"genloop.assistant_format": "2"})
    onnx.save(model, newer / "assistant.onnx")
    with pytest.raises(genloop.ModelError, match="version '2'"):
        fresh_model("edge-split-gqa", drafter=newer)
