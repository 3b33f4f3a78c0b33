"""Mirrors the structs of `source/step.cuh` as NumPy types, so that the host can fill them in."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from genloop_models.planning.draft_plan import MAX_DRAFTS

MAX_PASS_TOKENS = 8  # In one forward pass. A longer step takes several.
NUM_CANDIDATES = 128  # How many of the likeliest next tokens the GPU reports.
MAX_GPU_DRAWS = 10  # The device may use this many random numbers to guess the next token.
MAX_PENALTIES = 16384

C_TYPES = {
    "uint8": "u8",
    "float16": "Half",
    "bfloat16": "BFloat",
    "float32": "float",
    "int32": "int",
    "int64": "long long",
}

PENALTY_DTYPE = np.dtype([("id", "i4"), ("amount", "f4")])
RESULT_DTYPE = np.dtype(
    [
        *((name, "i4") for name in ("id", "position", "num_candidates", "unused")),
        ("ids", "i4", NUM_CANDIDATES),
        ("logits", "f4", NUM_CANDIDATES),
    ]
)


@dataclass(frozen=True)
class StructLayouts:
    """The layouts of the C++ structs that the host exchanges with the kernels.

    The layouts depend on the model's number of KV cache tensors, and on the width and type of its
    hidden state.
    """

    tensors_per_group: tuple[int, ...]  # A group is the layers whose KV caches keep the same rows.
    hidden_dtype: str = "float16"
    hidden_width: int = 8

    @property
    def cpp_definitions(self) -> str:
        """The C++ constants and types that must be defined before `step.cuh`."""
        numbers = {
            "GROUPS": len(self.tensors_per_group),
            "TENSORS": sum(self.tensors_per_group),
            "HIDDEN_WIDTH": self.hidden_width,
            "MAX_PASS_TOKENS": MAX_PASS_TOKENS,
            "MAX_DRAFTS": MAX_DRAFTS,
            "NUM_CANDIDATES": NUM_CANDIDATES,
            "MAX_GPU_DRAWS": MAX_GPU_DRAWS,
            "MAX_PENALTIES": MAX_PENALTIES,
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
            ("rows", "i4", (len(self.tensors_per_group), 2)),
            ("caches", "u8", (sum(self.tensors_per_group),)),
        ]
        addresses = ((name, "u8") for name in ("logits", "results", "hidden"))
        return np.dtype(
            [
                ("num_tokens", "i4"),
                ("num_drafted", "i4"),
                *addresses,
                ("tokens", token, (MAX_PASS_TOKENS,)),
            ]
        )

    @cached_property
    def request(self) -> np.dtype[Any]:
        sampling_params = [
            ("temperature", "f4"),
            ("top_k", "i4"),
            *((name, "f4") for name in ("top_p", "min_p", "repetition_penalty")),
            ("num_penalties", "i4"),
            ("uniforms", "f4", (MAX_GPU_DRAWS,)),
        ]
        return np.dtype(
            [
                ("step", self.step),
                ("gpu_sampling", sampling_params, (MAX_PASS_TOKENS,)),
                ("sampled", "i4", (MAX_PASS_TOKENS, 2)),
                ("hidden", self.hidden_row),
                ("penalties", PENALTY_DTYPE, (MAX_PASS_TOKENS, MAX_PENALTIES)),
            ]
        )

    @property
    def carried_bytes(self) -> int:
        rows = (MAX_PASS_TOKENS + 1) * self.hidden_row.itemsize
        return rows + 4 * MAX_DRAFTS + MAX_PASS_TOKENS * RESULT_DTYPE.itemsize
