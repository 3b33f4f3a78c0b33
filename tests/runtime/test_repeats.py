"""A request that is repeated gets the same answer, and still reuses its prefix."""

import json
from itertools import cycle, product

import pytest
from fastapi.testclient import TestClient

import assistants
import fusing
import genloop
import host_gpu
import lossless
from genloop.server.app import make_app
from genloop.server.settings import ServerSettings
from genloop.speculation.policy import DraftPolicy
from repeats import check_repeats
from support import (
    HYBRID_PACKAGES,
    PACKAGES,
    counting_tokens,
    fresh_model,
    package,
    random_tokens,
    shared_model,
)

NAME = "gemma2-oga-gqa"
FORMS = "What is {}?", "Write a poem about {}.", "Explain {} to a child.", "{}", "List facts on {}:"
TOPICS = "rain,the Roman empire,a black hole,tea,chess,jazz,an octopus,inflation,DNA,the Moon"
PROMPTS = [form.format(topic) for form, topic in product(FORMS, TOPICS.split(","))]
SAMPLING = [{"temperature": 0}, {"temperature": 0.9, "seed": 7}]


@pytest.mark.parametrize("name", [*PACKAGES, *HYBRID_PACKAGES], ids=lambda n: package(n).name)
@pytest.mark.parametrize("options", [{}, {"prefill_chunk": 8}, {"cache_mode": "swap"}], ids=str)
def test_every_kind_of_cache_repeats_its_logits(name, options):
    check_repeats(fresh_model(name, **options))


def test_hip_repeats_its_logits(on_hip):
    check_repeats(on_hip("edge-split-gqa"))


@pytest.mark.skipif(not host_gpu.COMPILER, reason="the host build needs g++, on Linux")
def test_the_fused_kernels_repeat_their_logits(tmp_path):
    folder = lossless.write_checkpoint("mistral", tmp_path, 4)
    with fusing.load("host", folder, precision="int4") as model:
        check_repeats(model, max_new_tokens=4)


def test_drafts_are_repeated_whatever_the_timings(monkeypatch):
    model, lengths = fresh_model(NAME), cycle([3, 0, 1, 5, 2, 0, 7])
    with assistants.always_drafting(), monkeypatch.context() as patch:
        patch.setattr(DraftPolicy, "best_length", lambda _, __, most: min(next(lengths), most))
        check_repeats(model, speculate=shared_model(NAME), top_k=2)


def test_scoring_a_prompt_does_not_change_its_next_answer():
    model, prompt = fresh_model(NAME), random_tokens(21)
    first, _, again = (
        model.generate(prompt, max_new_tokens=3, logprobs=1, prompt_logprobs=scoring)
        for scoring in (None, 0, None)
    )
    assert again.logprobs == first.logprobs


@pytest.mark.parametrize("name", [NAME, HYBRID_PACKAGES[0]], ids=["windows", "state"])
def test_equal_prompts_that_arrive_together_are_computed_in_one_step(name):
    model = fresh_model(name)
    with counting_tokens(model) as computed:
        results = model.generate_batch([random_tokens(30)] * 3, max_new_tokens=1, logprobs=1)
    assert computed == [30]
    assert results[0].logprobs == results[1].logprobs == results[2].logprobs


def test_on_the_cpu_a_prompts_logits_do_not_depend_on_where_it_was_cut(default_model):
    with genloop.load(default_model, provider="cpu", threads=1) as model:
        ids, found = model.encode(" ".join(PROMPTS[:20])), []
        for cut in (1, 24, 25, len(ids) - 2, len(ids) - 1):
            options = {"max_new_tokens": 1, "logprobs": 5, "cache_salt": str(cut)}
            model.generate(ids[:cut], **options)
            found.append(model.generate(ids, **options))
            assert found[-1].usage.cached_tokens == cut
    assert all(result.logprobs == found[0].logprobs for result in found)


@pytest.mark.parametrize("sampling", SAMPLING, ids=["greedy", "seeded"])
def test_fifty_prompts_have_one_answer_each_in_python_and_the_server(default_model, sampling):
    """Fifty are more than the prefix cache holds, so each round begins by computing them again."""

    def served(prompt, stream):
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 8, **sampling}
        reply = http.post("/v1/chat/completions", json=body | {"stream": stream})
        if not stream:
            return reply.json()["choices"][0]["message"]["content"]
        events = [json.loads(x[5:]) for x in reply.text.splitlines() if x.startswith("data: {")]
        return "".join(event["choices"][0]["delta"].get("content") or "" for event in events)

    def in_python(prompt, stream):
        if stream:
            return "".join(c.text for c in model.stream(prompt, max_new_tokens=8, **sampling))
        return model.generate(prompt, max_new_tokens=8, **sampling).text

    answers = {prompt: set() for prompt in PROMPTS}
    with (
        genloop.load(default_model, provider="cpu", threads=1) as model,
        TestClient(make_app(model, ServerSettings("default"))) as http,
    ):
        for ask, order in ((in_python, 1), (served, -1)):
            for prompt in PROMPTS[::order]:
                answers[prompt] |= {ask(prompt, stream) for stream in (False, True, False)}
    assert len(answers) == 50
    assert {prompt: texts for prompt, texts in answers.items() if len(texts) != 1} == {}
