"""A check that repeated requests get the same answers, to the last bit of their logits."""

from support import random_tokens


def check_repeats(model, **options):
    """Check that repeated requests reuse their whole prompt and get the same log-probabilities.

    The prompts share beginnings, and the answers run past a tiny model's window.
    """
    start = random_tokens(21)
    prompts = [start + random_tokens(count, count) for count in (19, 1, 2)] + [start[:5]]
    options = {"max_new_tokens": 40, "ignore_eos": True, "logprobs": 1, "seed": 5} | options
    first = [model.generate(prompt, temperature=1, **options) for prompt in prompts]
    # A next turn takes over its chat's cache.
    prompts.append(prompts[0] + first[0].token_ids + [200, 201])
    first.append(model.generate(prompts[-1], temperature=1, **options))
    for prompt, expected in [*zip(prompts, first, strict=True)] * 2:
        again = model.generate(prompt, temperature=1, **options)
        assert again.usage.cached_tokens == len(prompt)
        assert again.logprobs == expected.logprobs
