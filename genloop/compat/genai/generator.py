"""Implements onnxruntime-genai's `GeneratorParams` and `Generator` with genloop's engine."""

import json
import threading
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.api.generator import lock_or_raise
from genloop.api.model import runtime_of
from genloop.compat.genai.config import Model
from genloop.compat.genai.tokenizer import pad_id
from genloop.compat.genai.unsupported import PartlySupported, raise_unsupported
from genloop.engine.direct import all_logits, compute_pending, next_logits
from genloop.engine.sequence import Sequence, common_prefix_length
from genloop.runtime.prompts import checked_token_ids
from genloop.sampling.options import validate_int
from genloop_models.errors import ArgumentError, GenloopError

_DEFAULTS: dict[str, Any] = {
    "batch_size": 1,
    "chunk_size": 0,
    "diversity_penalty": 0,
    "do_sample": False,
    "early_stopping": True,
    "length_penalty": 1,
    "max_length": 0,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "past_present_share_buffer": False,
    "random_seed": -1,
    "repetition_penalty": 1,
    "temperature": 1,
    "top_k": 50,
    "top_p": 0,
}
_UNSUPPORTED_OPTIONS = {
    "num_beams": "beam search",
    "num_return_sequences": "beam search",
    "no_repeat_ngram_size": "n-gram blocking",
}
_GUIDANCE = {"json_schema": "json_schema", "regex": "regex", "lark_grammar": "grammar"}


class GeneratorParams(PartlySupported):
    """The settings for a `Generator`, under the names that onnxruntime-genai uses.

    "Search options" control sampling and length. "Guidance" constrains the output to a JSON schema,
    a regular expression or a grammar.
    """

    def __init__(self, model: Model) -> None:
        self.search = _DEFAULTS | {k: v for k, v in model.search.items() if k in _DEFAULTS}
        self.search["max_length"] = self.search["max_length"] or model.handle.model.context_length
        self.guidance: dict[str, Any] = {}

    def set_search_options(self, **options: Any) -> None:
        for name in options.keys() - _DEFAULTS.keys():
            raise ArgumentError(f"{name} is not a search option. They are: {', '.join(_DEFAULTS)}.")
        changed = self.search | {key: value for key, value in options.items() if value is not None}
        _refuse_unsupported(changed)
        self.search = changed

    def get_search_options(self) -> dict[str, Any]:
        return dict(self.search)

    def set_guidance(self, type: str, data: str, enable_ff_tokens: bool = False) -> None:
        if type not in _GUIDANCE:
            raise ArgumentError(
                f"The type of guidance must be one of {', '.join(_GUIDANCE)}, not {type!r}."
            )
        try:
            self.guidance = {_GUIDANCE[type]: json.loads(data) if type == "json_schema" else data}
        except ValueError as cause:
            raise ArgumentError(f"The schema is not valid JSON: {cause}") from None


class Generator(PartlySupported):
    """Generates a batch of sequences token by token, as onnxruntime-genai's `Generator` does.

    It follows that library's conventions: `min_length` and `max_length` include the prompt, and the
    stop token that ends generation is not added to the sequence.
    """

    def __init__(self, model: Model, params: GeneratorParams) -> None:
        search = params.search
        self._runtime, self._pad_id = runtime_of(model.handle.model), pad_id(model)
        _refuse_unsupported(search)
        if params.guidance:
            model.require_codec("guidance")
        self._engine = self._runtime.engine
        self._max_length = min(int(search["max_length"]), self._runtime.context_length)
        self._min_length = int(search["min_length"])
        given = {
            "temperature": search["temperature"] if search["do_sample"] else 0,
            "top_k": int(search["top_k"]),
            "top_p": search["top_p"] or 1,
            "min_p": 0,
            "repetition_penalty": search["repetition_penalty"],
            "raw": True,
        }
        options = self._runtime.resolve_options(given | params.guidance)
        seed = int(search["random_seed"])
        self._rows = [
            self._runtime.new_generation(
                replace(options, seed=None if seed < 0 else seed + row), self._engine.new_sequence()
            )
            for row in range(validate_int("batch_size", int(search["batch_size"]), 1))
        ]
        self._padded_rows: list[list[int]] = [[] for _ in self._rows]
        self._pad_indices: list[set[int]] = [set() for _ in self._rows]  # Into `_padded_rows`.
        self._next_tokens = [self._pad_id] * len(self._rows)
        self._last_positions = range(0)  # The positions that were computed last, for `get_output`.
        self._scoring_sequences: dict[int, Sequence] = {}
        self._is_terminated = False
        self._lock = threading.Lock()

    def append_tokens(self, tokens: Any) -> None:
        flat = checked_token_ids(np.ravel(tokens), self._runtime.vocab_size)
        width, extra = divmod(len(flat), len(self._rows))
        with lock_or_raise(self._lock):
            if extra or not width or self.token_count() + width > self._max_length:
                raise ArgumentError(
                    f"{len(flat):,} tokens cannot be added to {len(self._rows)} sequence(s) of "
                    f"{self.token_count():,}: max_length is {self._max_length:,}."
                )
            rows = [flat[first : first + width] for first in range(0, len(flat), width)]
            for padded, pads, row in zip(self._padded_rows, self._pad_indices, rows, strict=True):
                pads.update(len(padded) + index for index in self._find_padding(row))
                padded += row
            self._sync_engine(starts_new_answer=True)
            self._next_tokens = [row[-1] for row in rows]
            self._compute_pending()
            self._last_positions = range(self.token_count() - width, self.token_count())

    def generate_next_token(self) -> None:
        with lock_or_raise(self._lock):
            if self.is_done():
                raise GenloopError("Generation is done. Append tokens or rewind to go on.")
            self._compute_pending()
            picked = [
                None if row.finish_reason else row.sample_and_append().token_ids[0]
                for row in self._rows
            ]
            self._next_tokens = [self._pad_id if token is None else token for token in picked]
            if all(row.finish_reason == "stop" for row in self._rows):
                return
            for index, sequence in enumerate(self._padded_rows):
                if picked[index] is None:
                    self._pad_indices[index].add(len(sequence))
                sequence.append(self._next_tokens[index])

    def is_done(self) -> bool:
        is_full = self.token_count() >= self._max_length
        return self._is_terminated or is_full or all(row.finish_reason for row in self._rows)

    def token_count(self) -> int:
        return len(self._padded_rows[0])

    def get_next_tokens(self) -> NDArray[np.int32]:
        return np.array(self._next_tokens, np.int32)

    def get_sequence(self, index: int) -> NDArray[np.int32]:
        if not 0 <= index < len(self._rows):
            raise IndexError(f"There is no sequence {index} in a batch of {len(self._rows)}.")
        return np.array(self._padded_rows[index], np.int32)

    def rewind_to(self, length: int) -> None:
        with lock_or_raise(self._lock):
            length = validate_int("length", length, 0, self.token_count())
            self._padded_rows = [sequence[:length] for sequence in self._padded_rows]
            self._pad_indices = [{at for at in pads if at < length} for pads in self._pad_indices]
            self._sync_engine(starts_new_answer=False)
            self._last_positions = range(max(length - 1, 0), length)

    def get_logits(self) -> NDArray[np.float32]:
        with lock_or_raise(self._lock):
            self._compute_pending()
            return np.array([[next_logits(self._engine, row.sequence)] for row in self._rows])

    def get_output(self, name: str) -> NDArray[np.float32]:
        """Return the logits of the last forward pass, with shape (batch, positions, vocabulary).

        `name` must be "logits". Padding positions get zeros.

        The call is slow. genloop normally keeps only the last position's logits, so it has to run
        the model again.
        """
        if name != "logits":
            raise_unsupported(f"The output {name}", "access to a graph's tensors")
        with lock_or_raise(self._lock):
            run, size = self._last_positions, self._runtime.vocab_size
            logits = np.zeros((len(self._rows), len(run), size), np.float32)
            for row, padding in enumerate(self._pad_indices):
                padded = self._padded_rows[row][: run.stop]
                tokens = [token for at, token in enumerate(padded) if at not in padding]
                if columns := [at - run.start for at in run if at not in padding]:
                    logits[row, columns] = self._recompute_logits(row, tokens, len(columns))
            return logits

    def set_logits(self, logits: Any) -> None:
        values = np.array(logits, np.float32)
        if values.size != len(self._rows) * self._runtime.vocab_size:
            raise ArgumentError(
                f"Logits of shape {values.shape} do not fit this batch and vocabulary."
            )
        with lock_or_raise(self._lock):
            self._compute_pending()
            for row, scores in zip(self._rows, values.reshape(len(self._rows), -1), strict=True):
                row.sequence.replace_logits(scores)

    def set_runtime_option(self, name: str, value: str) -> None:
        if name != "terminate_session":
            raise_unsupported(f"The option {name}", "its profiler (use `genloop bench --profile`)")
        self._is_terminated = value == "1"

    def _recompute_logits(
        self, row_index: int, tokens: list[int], num_positions: int
    ) -> NDArray[np.float32]:
        """Compute the logits at the last `num_positions` positions of a batch row's `tokens`.

        This uses a separate KV cache for the row, so that generation is not disturbed.
        """
        if row_index not in self._scoring_sequences:
            self._scoring_sequences[row_index] = self._engine.new_sequence()
        sequence, before = self._scoring_sequences[row_index], tokens[:-num_positions]
        sequence.truncate(common_prefix_length(np.array(sequence.tokens), np.array(before)))
        sequence.extend(tokens[len(sequence.tokens) :])
        last = np.empty((0, self._runtime.vocab_size), np.float32)
        for rows in all_logits(self._engine, sequence):
            last = np.concatenate([last, rows])[-num_positions:]
        return last

    def _find_padding(self, tokens: list[int]) -> list[int]:
        """Return the positions of the leading and trailing pad tokens in one sequence of a batch.

        A batch of size 1 needs no padding, so any pad tokens in it are treated as real input.
        """
        real = [index for index, token in enumerate(tokens) if token != self._pad_id] or [-1]
        outside = [index for index in range(len(tokens)) if not real[0] <= index <= real[-1]]
        return outside if len(self._rows) > 1 else []

    def _sync_engine(self, starts_new_answer: bool) -> None:
        """Bring genloop's engine up to date with `_padded_rows`, after an append or a rewind.

        The engine gets each row's tokens without the padding, and each row's sampler is restarted.
        With `starts_new_answer`, the tokens generated so far become part of the prompt.
        """
        for row, padded, pads in zip(self._rows, self._padded_rows, self._pad_indices, strict=True):
            tokens = [token for at, token in enumerate(padded) if at not in pads] or padded
            sequence = row.sequence
            sequence.truncate(common_prefix_length(np.array(sequence.tokens), np.array(tokens)))
            if starts_new_answer or len(tokens) > len(sequence.tokens):
                sequence.extend(tokens[len(sequence.tokens) :])
            # onnxruntime-genai's length limits include the prompt, while genloop's do not.
            before_answer = len(padded) - row.num_generated
            most = self._max_length - before_answer
            least = min(max(self._min_length - before_answer, 0), most)
            row.options = replace(row.options, min_new_tokens=least, max_new_tokens=most)
            row.restart()

    def _compute_pending(self) -> None:
        if not self.token_count():
            raise ArgumentError("The generator has no tokens yet. Call append_tokens first.")
        going = [row.sequence for row in self._rows if row.finish_reason != "stop"]
        compute_pending(self._engine, going)
        if self._last_positions.stop != (length := self.token_count()):
            self._last_positions = range(length - 1, length)


def _refuse_unsupported(search: dict[str, Any]) -> None:
    for name, feature in _UNSUPPORTED_OPTIONS.items():
        if search[name] != _DEFAULTS[name]:
            raise_unsupported(f"{name}={search[name]}", feature)
