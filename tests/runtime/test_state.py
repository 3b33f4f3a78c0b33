"""Recurrent and convolution state. test_reuse.py's property test runs on these models too."""

import json
from itertools import count

import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import genloop
from genloop.api.model import runtime_of
from genloop.providers.table import ORT_VERSION
from genloop.speculation.policy import Speculator
from support import (
    DATA,
    HYBRID_PACKAGES,
    LFM2,
    QWEN,
    QWEN_MOBIUS,
    assert_close,
    cases,
    check_case,
    cold_logits,
    copy_package,
    counting_tokens,
    edit_json,
    forcing,
    fresh_model,
    intercepting_forward,
    interrupt_at,
    random_tokens,
    sequence_of,
    shared_model,
)

CHUNK = 8
each_package = pytest.mark.parametrize("name", HYBRID_PACKAGES, ids=lambda path: path.name)


@each_package
@pytest.mark.parametrize(
    ("chunk", "mode"),
    [(1, {}), (7, {}), (2048, {}), (CHUNK, {"cache_mode": "swap"}), (CHUNK, {"rewrite": False})],
)
def test_tokens_and_logits_are_those_of_transformers(name, chunk, mode):
    model = shared_model(name, prefill_chunk=chunk, **mode)
    for case in (cases(name)["tiny"], cases(name)["long"]):
        generator = check_case(model, case)
        generator.rewind(len(case["prompt_ids"]))
        assert_close(generator.logits(), case["prompt_logits"])


def test_state_is_updated_in_place_and_decoding_allocates_none():
    model = shared_model(QWEN, prefill_chunk=2048)
    generator = model.generator(ignore_eos=True, speculate=False)
    generator.append(random_tokens(5))
    before, (view,) = generator.cache.stats(), sequence_of(generator).cache.views(1)[1:]
    for _ in range(50):
        generator.step()
    assert generator.cache.stats() == before
    assert view.past_arena == view.present_arena


@pytest.mark.parametrize("name", [LFM2, QWEN], ids=lambda path: path.name)
def test_after_a_long_history_a_turn_or_a_retry_computes_at_most_a_chunk_more(name, tmp_path):
    model, chunk = fresh_model(name, prefill_chunk=32), 32
    reply = model.encode("keep it " * 20, raw=True)[1:]
    chat, held = model.chat(), []

    def recomputed(text):
        """How many tokens were computed although the last turn had computed them."""
        prompt = model.encode([*chat.messages, {"role": "user", "content": text}])
        common = next(
            (i for i, (a, b) in enumerate(zip(prompt, held, strict=False)) if a != b),
            min(len(prompt), len(held)),
        )
        with counting_tokens(model) as computed:
            result = chat.send(text, speculate=False, **forcing(reply))
        assert sum(computed) - len(reply) == len(prompt) - result.usage.cached_tokens
        held[:] = prompt + result.token_ids[:-1]
        return common - result.usage.cached_tokens

    recomputed(model.decode(random_tokens(3000))[:1150])
    while len(held) < 1800:
        assert recomputed("tell me the answer " * 5) <= chunk
    last = chat.messages[-2]["content"]
    del chat.messages[-2:]
    assert recomputed(last) <= CHUNK  # A retry.
    chat.messages[-1]["content"] = chat.messages[-1]["content"][:-9]  # As a template may trim it.
    assert recomputed("why") <= chunk
    chat.save(tmp_path / "chat")
    runtime_of(model).prefixes.clear()
    chat = model.restore_chat(tmp_path / "chat")
    del chat.messages[-2:]
    assert recomputed("why") <= chunk


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(1, 20), st.integers(0, 10)), min_size=1, max_size=2))
def test_until_checkpoints_are_thinned_every_length_is_within_a_chunk_of_one(turns):
    generator = shared_model(QWEN, prefill_chunk=CHUNK).generator(ignore_eos=True)
    for appended, generated in turns:
        generator.append(random_tokens(appended, generated))
        for _ in range(generated):
            generator.step()
    sequence = sequence_of(generator)
    for length in range(sequence.num_computed + 1):
        assert length - CHUNK <= sequence.resume_point(length) <= length


def test_a_retry_stays_cheap_after_an_answer_of_more_checkpoints_than_are_kept():
    model, prompt = fresh_model(LFM2, prefill_chunk=CHUNK), random_tokens(100)
    first = model.generate(prompt, max_new_tokens=25 * CHUNK, ignore_eos=True)
    again = model.generate(prompt, max_new_tokens=5)
    assert (again.usage.cached_tokens, again.token_ids) == (100, first.token_ids[:5])


@pytest.mark.parametrize("rewound", [0, 30])
def test_a_restored_generator_goes_on_without_recomputing_its_prompt(tmp_path, rewound):
    model = shared_model(QWEN, prefill_chunk=CHUNK)
    generator = model.generator()
    generator.append(random_tokens(100))
    generator.rewind(100 - rewound)
    generator.save(tmp_path / "saved")
    with counting_tokens(model) as computed:
        logits = model.restore(tmp_path / "saved").logits()
    assert_close(logits, cold_logits(QWEN, generator.tokens))
    assert sum(computed) <= CHUNK


def test_a_stored_file_with_state_opens_whole():
    model = shared_model(QWEN, prefill_chunk=CHUNK)
    with counting_tokens(model) as computed:
        generator = model.restore(DATA / "hybrid" / "generator.safetensors")
        assert_close(generator.logits(), cold_logits(QWEN, random_tokens(20)))
    assert sum(computed) == CHUNK
    assert len(sequence_of(generator).hidden.rows) >= 20


def test_a_shared_beginning_is_computed_once_together_and_reused_later():
    model, document = fresh_model(QWEN), random_tokens(50)
    prompts = [document + random_tokens(40, seed) for seed in range(1, 5)]
    results = model.generate_batch(prompts[:3], max_new_tokens=1)
    results.append(model.generate(prompts[3], max_new_tokens=1))
    assert [result.usage.cached_tokens for result in results] == [0, 50, 50, 50]
    assert [r.token_ids for r in results] == [[cold_logits(QWEN, p).argmax()] for p in prompts]


@pytest.mark.parametrize("name", [LFM2, "gemma2-oga-gqa"], ids=["state", "windows"])
def test_a_scored_prompt_is_reused_as_any_other_is(name):
    prompt, reused = random_tokens(120), []
    for scoring in (None, 0):
        model = fresh_model(name, prefill_chunk=CHUNK)
        model.generate(prompt, max_new_tokens=80, ignore_eos=True, prompt_logprobs=scoring)
        results = [model.generate(prompt[:n], max_new_tokens=1) for n in (120, 100)]
        reused.append([result.usage.cached_tokens for result in results])
        assert results[1].token_ids == [cold_logits(name, prompt[:100]).argmax()]
    assert reused[0] == reused[1]
    assert min(reused[1]) > 0


def test_checkpoints_make_way_before_whole_prefixes_do():
    model = fresh_model(QWEN_MOBIUS, prefill_chunk=CHUNK, prefix_cache_bytes=(limit := 600_000))
    prompts = [random_tokens(120, seed) for seed in range(5)]
    for prompt in prompts:
        model.generate(prompt, max_new_tokens=2)
        assert runtime_of(model).prefixes.nbytes <= limit
    assert model.generate(prompts[0], max_new_tokens=1).usage.cached_tokens == 120


@each_package
def test_each_request_of_a_ragged_batch_gives_what_it_gives_alone(name):
    prompts = [random_tokens(length, length) for length in (1, 9, 17, 41)]
    each = [{"max_new_tokens": 25 - 5 * index, "ignore_eos": True} for index in range(4)]
    model, plain = (
        shared_model(name, prefill_chunk=7),
        shared_model(name, rewrite=False, prefill_chunk=CHUNK),
    )
    with counting_tokens(model, by_row=True) as rows:
        results = model.generate_batch(prompts, each)
    assert max(rows) >= 3
    for prompt, options, result in zip(prompts, each, results, strict=True):
        assert result.token_ids == plain.generate(prompt, **options).token_ids


@pytest.mark.parametrize("mode", [{}, {"cache_mode": "swap"}])
def test_a_rejected_draft_is_undone_in_one_step_and_changes_no_token(mode):
    model, case = shared_model(LFM2, prefill_chunk=CHUNK, **mode), cases(LFM2)["chat"]
    # The first two are mostly wrong, and so have their own state rewound. The last is always right.
    draft_models = shared_model(QWEN, prefill_chunk=7), fresh_model(DATA / "families" / "lfm2")
    for draft_model in (*draft_models, shared_model(LFM2, prefill_chunk=7)):
        generator = model.generator(temperature=0, speculate=draft_model)
        generator.append(case["prompt_ids"])
        with counting_tokens(model) as steps:
            assert [generator.step() for _ in range(48)] == case["generated_ids"]
        assert len(steps) <= 48
    assert len(steps) < 20


def test_drafts_that_are_accepted_in_part_leave_the_right_state(monkeypatch):
    model, case = shared_model(QWEN, prefill_chunk=2048), cases(QWEN)["short"]
    whole, right = case["prompt_ids"] + case["generated_ids"], count()
    generator = model.generator(temperature=0)

    def draft(speculator, sequence, room):
        return [*whole[len(sequence.tokens) :][: next(right) % 4], 0, 0]

    generator.append(case["prompt_ids"])
    monkeypatch.setattr(Speculator, "draft", draft)
    with counting_tokens(model) as steps:
        assert [generator.step() for _ in range(47)] == case["generated_ids"][:-1]
    assert_close(generator.logits(), case["last_logits"])
    assert steps[:8] == [3, 2, 4, 3, 5, 4, 6, 5]  # Each draft, then what it left to redo.


@pytest.mark.parametrize("mode", [{}, {"cache_mode": "swap"}])
def test_ctrl_c_at_any_line_leaves_a_generator_correct_and_loses_little(mode):
    model = shared_model(QWEN, prefill_chunk=CHUNK, **mode)
    for line_number in count(0, 211):
        generator = model.generator(ignore_eos=True)
        generator.append(random_tokens(34))

        def work(generator=generator):
            generator.step(), generator.step(), generator.step()
            generator.append(random_tokens(10, 1))
            generator.rewind(33)
            generator.step()

        was_interrupted = interrupt_at(line_number, work)
        assert_close(generator.logits(), logits := cold_logits(QWEN, generator.tokens))
        assert generator.step() == logits.argmax()
        if not was_interrupted:
            break
    assert line_number > 1000


@pytest.mark.logs_warnings
def test_a_batched_step_that_fails_after_writing_state_resumes_from_checkpoints():
    model, prompts = fresh_model(LFM2, prefill_chunk=CHUNK), [random_tokens(n, n) for n in (60, 61)]
    batches = count()

    def failing_once(step, forward):
        predictions = forward(step)
        if len(step.caches) > 1 and next(batches) == 5:
            raise RuntimeError("lost")
        return predictions

    expected = [shared_model(LFM2, prefill_chunk=7).generate(p, max_new_tokens=20) for p in prompts]
    with intercepting_forward(model, failing_once), counting_tokens(model) as computed:
        results = model.generate_batch(prompts, max_new_tokens=20)
    assert [r.token_ids for r in results] == [r.token_ids for r in expected]
    assert 0 < sum(computed) - (60 + 61 + 2 * 19) <= 2 * CHUNK


def edited(name, folder, edit):
    """A copy of a package, whose graph `edit` has changed."""
    folder = copy_package(name, folder)
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    edit(model.graph)
    onnx.save(model, folder / "model.onnx")
    return folder


def axes(graph, part):
    values = (value for value in (*graph.input, *graph.output) if part in value.name)
    return [value.type.tensor_type.shape.dim for value in values]


def test_state_that_no_known_operator_takes_is_found_by_its_name_and_swapped(tmp_path):
    def spell_out(graph):
        for node in [node for node in graph.node if node.op_type == "CausalConvWithState"]:
            past, node.input[3] = node.input[3], f"{node.name}/past"
            graph.node.insert(0, onnx.helper.make_node("Identity", [past], [node.input[3]]))

    model = fresh_model(edited(LFM2, tmp_path / "model", spell_out))
    assert runtime_of(model).plan.groups[-1].update == "swap"
    check_case(model, cases(LFM2)["short"])
    with pytest.raises(genloop.ArgumentError, match=r"impossible for the state past\.0\.conv"):
        fresh_model(tmp_path / "model", cache_mode="inplace")


@pytest.mark.parametrize(
    ("operator", "past"),
    [("GroupQueryAttention", "past_key_values.2.key"), ("CausalConvWithState", "past.3.conv")],
)
def test_a_layer_whose_result_is_never_read_is_refused(tmp_path, operator, past):
    def bypass(graph):
        last = [node for node in graph.node if node.op_type == operator][-1]
        for node in (node for node in graph.node if last.output[0] in node.input):
            node.input[list(node.input).index(last.output[0])] = last.input[0]

    with pytest.raises(genloop.ModelError, match=f"logits do not depend on {past}"):
        fresh_model(edited(LFM2, tmp_path / "model", bypass))


def test_an_export_with_a_window_of_states_runs_without_it(tmp_path):
    def widen(graph):
        for attribute in (a for n in graph.node for a in n.attribute if a.name == "state_window"):
            attribute.i = 4
        for sizes in axes(graph, ".conv"):
            sizes.insert(0, onnx.TensorShapeProto.Dimension(dim_value=4))

    check_case(fresh_model(edited(LFM2, tmp_path / "model", widen)), cases(LFM2)["short"])


@pytest.mark.parametrize(
    ("part", "axis", "size", "message"),
    [
        ("input_ids", 1, {"dim_value": 16}, "16 tokens.*recurrent state"),
        ("past.0.conv", 2, {"dim_param": "any"}, "the state past.0.conv is"),
    ],
)
def test_state_that_cannot_be_kept_rightly_is_refused_at_load(tmp_path, part, axis, size, message):
    def resize(graph):
        axes(graph, part)[0][axis].CopyFrom(onnx.TensorShapeProto.Dimension(**size))

    with pytest.raises(genloop.ModelError, match=message):
        fresh_model(edited(LFM2, tmp_path / "model", resize))


def test_a_gpu_export_that_normalises_inside_attention_runs_and_batches(tmp_path):
    def fuse_norms(graph):
        made = {name: node for node in graph.node for name in node.output}
        (attention,) = (node for node in graph.node if node.op_type == "GroupQueryAttention")
        norms = [made[made[name].input[0]] for name in attention.input[:2]]
        attention.input[:2] = [made[norm.input[0]].input[0] for norm in norms]
        attention.input.extend(["", "", *(norm.input[1] for norm in norms)])
        attention.attribute.append(onnx.helper.make_attribute("qk_norm_epsilon", 1e-5))

    model = fresh_model(edited(LFM2, tmp_path / "model", fuse_norms))
    check_case(model, cases(LFM2)["short"])
    with counting_tokens(model, by_row=True) as rows:
        model.generate_batch([[200], [201]], max_new_tokens=3, ignore_eos=True)
    assert max(rows) == 2


@pytest.mark.skipif(ORT_VERSION < (1, 32), reason="the graph keeps its MRotaryEmbedding")
def test_three_rows_of_positions_reach_a_use_that_is_not_recognised(tmp_path):
    def obscure(graph):
        for node in (node for node in graph.node if node.op_type == "MRotaryEmbedding"):
            node.input[1] = "copied"
        graph.node.insert(0, onnx.helper.make_node("Abs", ["position_ids"], ["copied"]))

    folder = edited(QWEN, tmp_path / "model", obscure)
    edit_json(folder / "genai_config.json", lambda config: config["model"].pop("mtp"))
    check_case(fresh_model(folder), cases(QWEN)["short"])


@each_package
@pytest.mark.parametrize("provider", ["cuda", "hip"])
def test_inspect_shows_the_state_and_which_gpus_may_update_it_in_place(cli, name, provider):
    facts = json.loads(cli("inspect", name, "--provider", provider, "--json")[1])
    in_place = {tuple(s["shape"]) for s in facts["state"] if s["update"] == "inplace"}
    assert in_place == ({(4, 16, 16)} if provider == "hip" and name != LFM2 else set())
    assert len(facts["state"]) == (3 if name == LFM2 else 6)
    assert (facts["problems"], facts["graph_capture"]) == ([], provider == "cuda")
