"""The prompt's log-probabilities, which the scheduler takes during prefill."""

import numpy as np
import pytest

from support import WINDOW, cold_logits, counting_tokens, fresh_model, random_tokens, shared_model

NAME = "edge-split-gqa"


@pytest.mark.parametrize("name", [NAME, "moe-static-attention", "gemma2-oga-gqa"])
@pytest.mark.parametrize("new_tokens", [0, 3])
def test_they_are_those_of_the_unmodified_graph_even_when_the_prompt_is_cached(name, new_tokens):
    model, prompt = shared_model(name, prefill_chunk=8), random_tokens(2 * WINDOW + 3)
    plain = model.generate(prompt, max_new_tokens=3, temperature=0, ignore_eos=True)
    result = model.generate(
        prompt, max_new_tokens=new_tokens, temperature=0, ignore_eos=True, prompt_logprobs=2
    )
    assert (result.token_ids, result.finish_reason) == (plain.token_ids[:new_tokens], "length")
    assert [entry.token_id for entry in result.prompt_logprobs] == prompt[1:]
    for position in (1, 8, 9, WINDOW + 1, len(prompt) - 1):
        logits = cold_logits(name, prompt[:position]).astype(np.float64)
        expected, entry = logits - np.logaddexp.reduce(logits), result.prompt_logprobs[position - 1]
        order = np.argsort(-expected).tolist()
        assert entry.logprob == pytest.approx(expected[prompt[position]], abs=1e-3)
        assert [token for token, _ in entry.top] == order[:2]
        assert entry.rank == 1 + order.index(prompt[position])


def test_a_prompt_of_one_token_has_none():
    assert (
        shared_model(NAME).generate([7], max_new_tokens=0, prompt_logprobs=0).prompt_logprobs == []
    )


def test_steps_hold_few_logits_and_other_answers_go_on_between_them(monkeypatch):
    monkeypatch.setattr("genloop.engine.limits._SCORING_LOGITS_BYTES", 1)  # Two rows to a step.
    with fresh_model(NAME) as model, counting_tokens(model) as counts:
        other = model.stream([200], max_new_tokens=5, ignore_eos=True)
        next(other)
        scored = model.stream(random_tokens(41), max_new_tokens=2, prompt_logprobs=0)
        assert (len(list(other)), scored.prefill_progress) == (4, (8, 41))
        first, second = scored
    assert (max(counts), len(first.prompt_logprobs), second.prompt_logprobs) == (2, 40, None)


def test_equal_prompts_that_arrive_together_are_each_scored():
    model, prompt = shared_model(NAME, prefill_chunk=8), random_tokens(40, seed=3)
    results = model.generate_batch([prompt] * 2, max_new_tokens=1, prompt_logprobs=0)
    for result in results:
        logprobs = [entry.logprob for entry in result.prompt_logprobs]
        assert logprobs == pytest.approx(model.score(prompt).logprobs, abs=1e-4)
