"""Makes prompts of an exact number of tokens, for benchmarks and checks."""

from collections.abc import Callable

import numpy as np

PASSAGE = (
    "The lighthouse keeper kept two logs. One was for the harbour office, and held the wind, the "
    "swell and the hour at which the lamp was lit. The other was her own. In it she wrote down "
    "which birds had come, what the ferryman had said about the price of coal, and how many steps "
    "she could climb before resting. Years later a historian found both in a trunk. He had come "
    "for the weather, and stayed all winter for the rest. "
)


def text_prompt(
    encode: Callable[[str], list[int]], length: int, template: str = "{input}"
) -> list[int]:
    """Return a prose prompt of exactly `length` tokens.

    The prose is `PASSAGE`, repeated as often as needed. It replaces `{input}` in `template`.
    """
    before, after = (encode(part) if part else [] for part in template.split("{input}"))
    passage = encode(PASSAGE)
    body = passage * (length // len(passage) + 1)
    return (before + body[: max(length - len(before) - len(after), 0)] + after)[-length:]


def random_prompt(vocab_size: int, length: int, seed: int) -> list[int]:
    """Return a prompt of `length` random token ids.

    The ids come from the middle of the vocabulary, since special tokens lie at both ends.
    """
    ids = np.random.default_rng(seed).integers(vocab_size // 4, vocab_size * 3 // 4, length)
    return [int(id_) for id_ in ids]
