"""Mirrors the structs of `source/step.cuh` as NumPy types, so that the host can fill them in."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from genloop_models.planning.draft_plan import KEPT_DRAFTS

MOST_TOKENS = 8  # In one pass through the kernels.
CANDIDATES = 128
GUESSED_DRAWS = 10  # The device may use this many random numbers to guess the next token.
MOST_PENALTIES = 16384

C_TYPES = {
    "uint8": "u8",
    "float16": "Half",
    "bfloat16": "BFloat",
    "float32": "float",
    "int32": "int",
    "int64": "long long",
}

PENALTY = np.dtype([("id", "i4"), ("amount", "f4")])
RESULT = np.dtype(
    [
        *((name, "i4") for name in ("id", "position", "found", "unused")),
        ("ids", "i4", CANDIDATES),
        ("logits", "f4", CANDIDATES),
    ]
)


@dataclass(frozen=True)
class Records:
    """The layouts of the C++ structs that the host exchanges with the kernels.

    The layouts depend on the model's number of KV cache tensors, and on the width and type of its
    hidden state.
    """

    group_tensors: tuple[int, ...]  # How many cache tensors each group has.
    hidden_dtype: str = "float16"
    hidden_width: int = 8

    @property
    def definitions(self) -> str:
        """The C++ constants and types that must be defined before `step.cuh`."""
        numbers = {
            "GROUPS": len(self.group_tensors),
            "TENSORS": sum(self.group_tensors),
            "HIDDEN_WIDTH": self.hidden_width,
            "MOST_TOKENS": MOST_TOKENS,
            "MOST_DRAFTS": KEPT_DRAFTS,
            "CANDIDATES": CANDIDATES,
            "GUESSED_DRAWS": GUESSED_DRAWS,
            "MOST_PENALTIES": MOST_PENALTIES,
        }
        lines = [f"constexpr int {name} = {value};" for name, value in numbers.items()]
        return "\n".join([*lines, f"typedef {C_TYPES[self.hidden_dtype]} Hidden;"])

    @cached_property
    def hidden_row(self) -> np.dtype[Any]:
        storage = {"bfloat16": "uint16"}.get(self.hidden_dtype, self.hidden_dtype)
        return np.dtype((storage, (self.hidden_width,)))

    @cached_property
    def step(self) -> np.dtype[Any]:
        token = [
            *((name, "i4") for name in ("id", "position", "fresh", "unused")),
            ("rows", "i4", (len(self.group_tensors), 2)),
            ("caches", "u8", (sum(self.group_tensors),)),
        ]
        addresses = ((name, "u8") for name in ("logits", "results", "hidden"))
        return np.dtype(
            [("count", "i4"), ("drafted", "i4"), *addresses, ("tokens", token, (MOST_TOKENS,))]
        )

    @cached_property
    def request(self) -> np.dtype[Any]:
        guess = [
            ("temperature", "f4"),
            ("top_k", "i4"),
            *((name, "f4") for name in ("top_p", "min_p", "repetition_penalty")),
            ("penalised", "i4"),
            ("uniforms", "f4", (GUESSED_DRAWS,)),
        ]
        return np.dtype(
            [
                ("step", self.step),
                ("guesses", guess, (MOST_TOKENS,)),
                ("guessed", "i4", (MOST_TOKENS, 2)),
                ("hidden", self.hidden_row),
                ("penalties", PENALTY, (MOST_TOKENS, MOST_PENALTIES)),
            ]
        )

    @property
    def carried_bytes(self) -> int:
        rows = (MOST_TOKENS + 1) * self.hidden_row.itemsize
        return rows + 4 * KEPT_DRAFTS + MOST_TOKENS * RESULT.itemsize
