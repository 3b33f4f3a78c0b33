"""The inputs, buffers and results of one forward pass on the fused GPU kernels."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.fused.model import FusedModel
from genloop.decoder.inputs import GpuSamplingParams
from genloop.decoder.prediction import Logits, StepOutputs
from genloop.kernels.structs import MAX_PASS_TOKENS, MAX_PENALTIES, PENALTY_DTYPE, RESULT_DTYPE
from genloop_kv import Block, RowLocation, SequenceCache
from genloop_models.planning.draft_plan import MAX_DRAFTS


class InputToken(NamedTuple):
    """One input token of a forward pass, with its position and its sequence's KV cache."""

    cache: SequenceCache
    position: int
    id: int  # The id -1 - n stands for the assistant's nth draft token, counted from 0.


class Submission:
    """The buffers and GPU events for one forward pass on the fused kernels.

    `FusedRunner` keeps a few instances and reuses them in rotation.
    """

    def __init__(self, model: FusedModel) -> None:
        self._model, self._gpu, layouts = model, model.gpu, model.layouts
        self._request = self._allocate_pinned(layouts.request, 1)
        # These views are made once, since the device may be idle while a request is written.
        tokens = self._request["step"]["tokens"][0]
        self._request_num_tokens = self._request["step"]["num_tokens"]
        self._words = tokens.view(np.int32).reshape(MAX_PASS_TOKENS, -1)  # Id, position, fresh, ...
        self._rows, self._caches = tokens["rows"], tokens["caches"]
        self._address = self._request.ctypes.data
        self.results = self._allocate_pinned(RESULT_DTYPE, MAX_DRAFTS)
        hidden_size = MAX_PASS_TOKENS * layouts.hidden_width
        hidden = self._allocate_pinned(layouts.hidden_row.base, hidden_size)
        self.hidden = hidden.reshape(MAX_PASS_TOKENS, -1)
        self._logits = self._gpu.allocate(model.logits_bytes)
        addresses = self._logits.address, self.results.ctypes.data, hidden.ctypes.data
        for name, address in zip(("logits", "results", "hidden"), addresses, strict=True):
            self._request["step"][name] = address
        self._begun, self._done = self._gpu.new_event(), self._gpu.new_event()
        self.num_tokens = 0  # For a draft, this counts the tokens that it makes.
        self.blocks: list[Block] = []  # Held so that they are not freed under the kernels.
        # Outputs whose logits are still in `_logits`.
        self.unread_outputs: weakref.ref[StepOutputs] | None = None

    def launch_setup(
        self,
        tokens: Sequence[InputToken],
        gpu_sampling: Sequence[GpuSamplingParams] = (),
        num_previous_rows: int = 0,
        hidden: NDArray[Any] | None = None,
        for_assistant: bool = False,
    ) -> None:
        """Send a forward pass's token ids, positions and KV cache addresses to the GPU.

        Normally the ids and positions come from `tokens`. To start a pass before the host has
        sampled, set `num_previous_rows` to the number of tokens per sequence in the previous step.
        The GPU then samples from that step's logits, with each sequence's `gpu_sampling` settings,
        and `tokens` supplies only the KV caches.

        Set `for_assistant` if the pass runs Gemma's assistant draft model. `hidden` is the target
        model's hidden state from which the draft starts.
        """
        if self.unread_outputs and (outputs := self.unread_outputs()):
            outputs.logits()  # They are about to be overwritten.
        self.unread_outputs, self.num_tokens, fresh = None, 0, 0
        headers, places = [], []
        for index, (cache, position, id_) in enumerate(tokens):
            fresh = fresh + 1 if index and cache is tokens[index - 1].cache else 1
            headers.append((id_, position, fresh))
            if fresh == 1:
                places.append([cache.locations[group] for group in range(len(cache.locations))])
                self._write_cache_places(index, places[-1])
            else:
                self._words[index] = self._words[index - 1]
        self._words[: len(tokens), :3] = headers
        self.blocks = [place.block for own in places for place in own]
        self._request_num_tokens[0] = len(tokens)
        for index, params in enumerate(gpu_sampling):
            self._write_sampling_params(index, params)
        if hidden is not None:
            self._request["hidden"] = hidden
        self._model.launch_setup(self._address, len(tokens), num_previous_rows, for_assistant)
        self._gpu.record_event(self._begun)

    def launch_forward(self, num_tokens: int) -> None:
        self.num_tokens = num_tokens
        self._model.launch_forward(num_tokens)
        self._gpu.record_event(self._done)

    def draft_up_to(self, num_drafts: int) -> None:
        """Queue more steps of the draft model, until the draft has `num_drafts` tokens."""
        if num_drafts > self.num_tokens:
            self._model.launch_draft(num_drafts - self.num_tokens)
            self.num_tokens = num_drafts
            self._gpu.record_event(self._done)

    def matches_input(self, tokens: Sequence[InputToken]) -> bool:
        """Return whether the GPU guessed `tokens` correctly.

        To start this forward pass early, the GPU guessed which tokens the host would sample.
        """
        self._gpu.wait(self._begun)
        sampled: list[list[int]] = self._request["sampled"][0, : len(tokens)].tolist()
        return sampled == [[token.id, token.position] for token in tokens]

    def wait(self) -> float:
        """Wait for the forward pass to finish, and return its GPU time in seconds."""
        self._gpu.wait(self._done)
        return self._gpu.seconds_between(self._begun, self._done)

    def read_logits(self, first: int, vocab_size: int, staging: NDArray[np.uint8]) -> Logits:
        """Download this forward pass's logits, starting from the token at index `first`.

        `staging` is a pinned host buffer to copy through.
        """
        place, rows = self._model.logits_ref, self.num_tokens - first
        read = staging[: rows * place.buffer.row_bytes]
        self._gpu.read(self._logits.address + first * place.buffer.row_bytes, read)
        padded = read.view(np.float32).reshape(rows, -1)
        return padded[:, place.start : place.start + vocab_size].copy()

    def _write_cache_places(self, index: int, places: Sequence[RowLocation]) -> None:
        self._rows[index] = [(place.start, place.pitch) for place in places]
        self._caches[index] = [address for place in places for address in place.block.addresses[0]]

    def _write_sampling_params(self, index: int, params: GpuSamplingParams) -> None:
        penalties = np.frombuffer(params.penalties, PENALTY_DTYPE)[-MAX_PENALTIES:]
        self._request["penalties"][0, index, : len(penalties)] = penalties
        settings = params.temperature, params.top_k, params.top_p, params.min_p
        rest = params.repetition_penalty, len(penalties), params.uniforms
        self._request["gpu_sampling"][0, index] = *settings, *rest

    def _allocate_pinned(self, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
        return self._gpu.allocate_pinned(dtype.itemsize * count).view(dtype)
