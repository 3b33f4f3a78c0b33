"""Every package against transformers' logits, in every mode."""

import pytest

from genloop.api.model import runtime_of
from support import (
    GEMMA_PACKAGES,
    PACKAGES,
    WINDOW,
    assert_close,
    cases,
    check_case,
    cold_logits,
    fresh_model,
    random_tokens,
    text_cases,
)

MODES = {"auto": {}, "swap": {"cache_mode": "swap"}, "unmodified": {"rewrite": False}}
# Any two of a package, a mode and a prefill chunk come together in at least one run.
RUNS = [
    (name, [*MODES][(row + column) % len(MODES)], chunk)
    for row, name in enumerate(PACKAGES)
    for column, chunk in enumerate([1, 7, WINDOW, 2048])
]


@pytest.mark.parametrize(("name", "mode", "chunk"), RUNS)
def test_tokens_and_logits_match_before_and_after_rewinds(name, mode, chunk):
    with fresh_model(name, prefill_chunk=chunk, **MODES[mode]) as model:
        for case in text_cases(name):
            generator = check_case(model, case)
        case = max(text_cases(name), key=lambda case: len(case["prompt_ids"]))
        tokens = case["prompt_ids"] + case["generated_ids"][:-1]
        generator.rewind(0)
        generator.append(tokens)
        for count in (1, WINDOW - 1, WINDOW + 1, len(tokens)):
            generator.rewind(len(tokens) - count)
            generator.append(tokens[-count:])
            assert_close(generator.logits(), case["last_logits"])
        generator.rewind(len(case["prompt_ids"]))
        assert_close(generator.logits(), case["prompt_logits"])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", [name for name in PACKAGES if "image" in cases(name)])
def test_images_are_never_split_by_a_chunk(name, mode):
    with fresh_model(name, prefill_chunk=4, **MODES[mode]) as model:
        case = cases(name)["image"]
        generator = check_case(model, case)
        generator.rewind(len(case["prompt_ids"]))
        assert_close(generator.logits(), case["prompt_logits"])


@pytest.mark.parametrize("name", GEMMA_PACKAGES)
def test_long_decoding_allocates_only_for_full_layers(name):
    with fresh_model(name, cache_mode="inplace") as model:
        groups = runtime_of(model).plan.groups
        assert {group.retention for group in groups} == {"window", "full"}
        generator = model.generator(temperature=0, ignore_eos=True, logit_bias={507: -100})
        generator.append(random_tokens(5))
        cache = generator._sequence.cache
        windows = {g: cache.locations[g].block for g, group in enumerate(groups) if group.window}
        before = generator.cache.stats().allocations
        for _ in range(min(1000, model.context_length - 5)):
            generator.step()
        assert all(cache.locations[group].block is block for group, block in windows.items())
        full_tensors = sum(len(group.tensors) for group in groups if not group.window)
        assert generator.cache.stats().allocations - before <= 3 * full_tensors
        assert_close(generator.logits(), cold_logits(name, generator.tokens))
