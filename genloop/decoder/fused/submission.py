"""The inputs, buffers and results of one forward pass on the fused GPU kernels."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.fused.model import FusedModel
from genloop.decoder.inputs import Guess
from genloop.decoder.prediction import Logits, StepOutputs
from genloop.kernels.records import MOST_PENALTIES, MOST_TOKENS, PENALTY, RESULT
from genloop_kv import Block, Cache, Place
from genloop_models.planning.draft_plan import KEPT_DRAFTS


class Token(NamedTuple):
    """One input token of a forward pass, with its position and its sequence's KV cache."""

    cache: Cache
    position: int
    id: int  # The id -1 - n stands for the assistant's nth draft token, counted from 0.


class Submission:
    """The buffers and GPU events for one forward pass on the fused kernels.

    `FusedRunner` keeps a few instances and reuses them in rotation.
    """

    def __init__(self, model: FusedModel) -> None:
        self._model, self._gpu, records = model, model.gpu, model.records
        self._request = self._pinned(records.request, 1)
        # These views are made once, since the device may be idle while a request is written.
        tokens, self._count = self._request["step"]["tokens"][0], self._request["step"]["count"]
        self._words = tokens.view(np.int32).reshape(MOST_TOKENS, -1)  # Id, position, fresh, ...
        self._rows, self._caches = tokens["rows"], tokens["caches"]
        self._address = self._request.ctypes.data
        self.results = self._pinned(RESULT, KEPT_DRAFTS)
        hidden = self._pinned(records.hidden_row.base, MOST_TOKENS * records.hidden_width)
        self.hidden = hidden.reshape(MOST_TOKENS, -1)
        self._logits = self._gpu.allocate(model.logits_bytes)
        addresses = self._logits.address, self.results.ctypes.data, hidden.ctypes.data
        for name, address in zip(("logits", "results", "hidden"), addresses, strict=True):
            self._request["step"][name] = address
        self._begun, self._done = self._gpu.new_event(), self._gpu.new_event()
        self.count = 0  # The number of its tokens, or of the draft tokens that it makes.
        self.blocks: list[Block] = []  # Held so that they are not freed under the kernels.
        # Outputs whose logits are still in `_logits`.
        self.unread: weakref.ref[StepOutputs] | None = None

    def begin(
        self,
        tokens: Sequence[Token],
        guesses: Sequence[Guess] = (),
        guessed_from: int = 0,
        hidden: NDArray[Any] | None = None,
        for_assistant: bool = False,
    ) -> None:
        """Set up the inputs of a forward pass on the GPU.

        Without `guesses`, the pass runs on `tokens`. With `guesses`, which are each sequence's
        sampling settings, the GPU samples the input tokens from the previous pass's logits.
        `tokens` then only identifies the sequences, and `guessed_from` is how many rows of logits
        the previous pass gave for each sequence.

        `for_assistant` says that Gemma's assistant draft model runs next, rather than the main
        model. `hidden` is the hidden state that the draft model starts from.
        """
        if self.unread and (outputs := self.unread()):
            outputs.logits()  # They are about to be overwritten.
        self.unread, self.count, fresh = None, 0, 0
        heads, places = [], []
        for index, (cache, position, id_) in enumerate(tokens):
            fresh = fresh + 1 if index and cache is tokens[index - 1].cache else 1
            heads.append((id_, position, fresh))
            if fresh == 1:
                places.append([cache.places[group] for group in range(len(cache.places))])
                self._write_places(index, places[-1])
            else:
                self._words[index] = self._words[index - 1]
        self._words[: len(tokens), :3] = heads
        self.blocks = [place.block for own in places for place in own]
        self._count[0] = len(tokens)
        for index, guess in enumerate(guesses):
            self._write_guess(index, guess)
        if hidden is not None:
            self._request["hidden"] = hidden
        self._model.begin(self._address, len(tokens), guessed_from, for_assistant)
        self._gpu.mark(self._begun)

    def compute(self, count: int) -> None:
        self.count = count
        self._model.compute(count)
        self._gpu.mark(self._done)

    def draft_up_to(self, count: int) -> None:
        """Queue more steps of the draft model, until the draft has `count` tokens."""
        if count > self.count:
            self._model.draft(count - self.count)
            self.count = count
            self._gpu.mark(self._done)

    def began_with(self, tokens: Sequence[Token]) -> bool:
        """Return whether the GPU's guess of this forward pass's input matches `tokens`.

        A forward pass that is queued ahead of time samples its own input tokens on the GPU. This
        method waits for that guess, and then compares both ids and positions.
        """
        self._gpu.wait(self._begun)
        guessed: list[list[int]] = self._request["guessed"][0, : len(tokens)].tolist()
        return guessed == [[token.id, token.position] for token in tokens]

    def wait(self) -> float:
        """Wait for the forward pass to finish, and return its GPU time in seconds."""
        self._gpu.wait(self._done)
        return self._gpu.seconds_between(self._begun, self._done)

    def logits(self, first: int, vocab_size: int, staging: NDArray[np.uint8]) -> Logits:
        """Download this forward pass's logits, starting from the token at index `first`.

        `staging` is a pinned host buffer to copy through.
        """
        place, rows = self._model.logits, self.count - first
        read = staging[: rows * place.buffer.row_bytes]
        self._gpu.read(self._logits.address + first * place.buffer.row_bytes, read)
        padded = read.view(np.float32).reshape(rows, -1)
        return padded[:, place.start : place.start + vocab_size].copy()

    def _write_places(self, index: int, places: Sequence[Place]) -> None:
        self._rows[index] = [(place.start, place.pitch) for place in places]
        self._caches[index] = [address for place in places for address in place.block.addresses[0]]

    def _write_guess(self, index: int, guess: Guess) -> None:
        penalties = np.frombuffer(guess.penalties, PENALTY)[-MOST_PENALTIES:]
        self._request["penalties"][0, index, : len(penalties)] = penalties
        settings = guess.temperature, guess.top_k, guess.top_p, guess.min_p
        rest = guess.repetition_penalty, len(penalties), guess.uniforms
        self._request["guesses"][0, index] = *settings, *rest

    def _pinned(self, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
        return self._gpu.allocate_pinned(dtype.itemsize * count).view(dtype)
