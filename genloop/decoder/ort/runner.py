"""Runs one decoder graph on onnxruntime, over the KV cache."""

import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from genloop.decoder.inputs import ForwardBatch
from genloop.decoder.ort.arena import ArenaShrinker
from genloop.decoder.ort.binding import Binding
from genloop.decoder.ort.capture import CapturedStep, CapturingSession
from genloop.decoder.ort.outputs import OutputBuffers
from genloop.decoder.prediction import Prediction
from genloop.providers.device import Device, SessionConfig
from genloop.providers.memory import DeviceTensor
from genloop_kv import GroupView, Memory
from genloop_models.package.weights import SerialisedGraph
from genloop_models.planning.plan import Plan, Program

_MAX_BINDINGS = 32
_MAX_CAPTURED_STEP_TOKENS = 8
_USES_BEFORE_CAPTURE = 2  # Capturing costs several steps, so a shape must first prove recurrent.

_Shape = tuple[int, int, int]  # A step's sequences, its new tokens, and its rows of logits.


class OrtRunner(CapturingSession[Binding]):
    """Runs one of a decoder's ONNX graphs in an onnxruntime session.

    Steps with the same tensor shapes and buffer addresses reuse one I/O binding. If such a step is
    short and keeps recurring, as in decoding, it is captured as a GPU graph and replayed from then
    on, where the provider supports capture.
    """

    _activity = "Decoding"

    def __init__(
        self,
        plan: Plan,
        program: Program,
        graph: SerialisedGraph,
        device: Device,
        session_config: SessionConfig,
        lock: threading.RLock,
        shared_weights: Mapping[str, DeviceTensor],
        arena_shrinker: ArenaShrinker | None = None,
    ) -> None:
        """Open an onnxruntime session for the ONNX graph `graph`.

        `plan` says how to run the whole model, and `program` says how to run this graph. `lock`
        guards the model's use of the device. `shared_weights` has the initializers that are already
        on the device. `arena_shrinker` frees working memory after large steps.
        """
        self._lock, self._arena_shrinker = lock, arena_shrinker
        self.program, self._plan, self._device = program, plan, device
        super().__init__(
            device,
            graph,
            session_config,
            # A replay has no nodes for the profiler to time.
            wants_capture=program.capturable and not session_config.profile_prefix,
            tunes_matmuls=program.tuned_matmuls,
            shared_weights=shared_weights,
        )
        if not program.outputs:  # A graph that only fills the cache lacks some of the inputs.
            taken = {entry.name for entry in self.session.get_inputs()}
            feeds = tuple(feed for feed in program.feeds if feed.name in taken)
            self.program = replace(program, feeds=feeds)
        self._on_host = set() if self.captured_steps is None else self._host_inputs()
        # A replay would miss any change to a value that is read on the host.
        if stale := self._on_host - {f.name for f in program.feeds if f.role == "row_count"}:
            self._warn_uncaptured(f"The provider reads {', '.join(sorted(stale))} on the host.")
            self.captured_steps = None
        self._outputs = weakref.WeakValueDictionary[int, OutputBuffers]()  # By number of rows.

    def run(
        self,
        step: ForwardBatch,
        embeddings: Mapping[str, NDArray[Any]],
        memory: Memory,
        kept_rows: slice,
    ) -> list[Prediction]:
        """Run one forward pass, and return a prediction for each row of logits in `kept_rows`.

        The logits have the shape [tokens, vocabulary], with the batch's sequences concatenated.
        `embeddings` has the outputs of any separate embedding graph, such as "inputs_embeds".
        `memory` allocates the device buffers for inputs and outputs.
        """
        batch_size, num_new = step.tokens.shape
        num_rows = {"wanted": step.num_logits, "all": num_new, "last": 1}[self.program.logit_rows]
        views = step.caches[0].views(num_new)
        shape, captured = (batch_size, num_new, num_rows), None
        key = *shape, step.padding_added, *[(view.block.address_key, *view[1:]) for view in views]
        if step.media:
            binding = self._new_binding(views, shape, memory)
        elif captured := self._captured_step(key, views, shape, memory):
            binding = captured.binding
        else:
            binding = self._binding(key, views, shape, memory)
        binding.set_inputs(step, views, embeddings)
        binding.outputs.prepare()
        if captured and self.captured_steps is not None:
            self.captured_steps.run(captured)
        else:
            self._run_uncaptured(binding, step, views)
        outputs = binding.outputs.read(kept_rows)
        if binding.all_hidden_states:
            hidden = memory.read(binding.all_hidden_states)
            outputs.all_hidden_states = hidden.reshape(batch_size, num_new, -1)
        if num_new == 1 and self._device.location.kind != "cpu":
            for view in views:
                view.block.keep_as_spare = True
        num_kept = len(range(batch_size * num_rows)[kept_rows])
        return [Prediction(outputs, row) for row in range(num_kept)]

    def write_cache(self, step: ForwardBatch, memory: Memory) -> None:
        """Write a step's keys and values to the KV cache, without computing logits.

        Call this only on a runner whose ONNX graph has no outputs besides the KV cache.
        """
        views = step.caches[0].views(step.tokens.shape[1])
        binding = Binding(self.session, self.program, memory, self._device)
        binding.bind_cache(self._plan.groups, views, len(step.caches))
        binding.set_inputs(step, views, {})
        self._run_uncaptured(binding, step, views)

    def _run_uncaptured(
        self, binding: Binding, step: ForwardBatch, views: Sequence[GroupView]
    ) -> None:
        sized = self._arena_shrinker.run_options_for(step, views) if self._arena_shrinker else None
        with sized or nullcontext(self._uncaptured_options) as options:
            self.session.run_with_iobinding(binding.io, options)

    def _captured_step(
        self, key: Hashable, views: Sequence[GroupView], shape: _Shape, memory: Memory
    ) -> CapturedStep[Binding] | None:
        """Find or create the cache entry for capturing and replaying a step as a GPU graph.

        `key` identifies the step's tensor shapes and buffer addresses. Return None if the step
        should not be captured. Only recurring steps of a few tokens are worth capturing.
        """
        if self.captured_steps is None:
            return None
        if found := self.captured_steps.find(key):
            return found
        _, num_new, num_rows = shape
        recurs = key in self._bindings and self._bindings[key].use_count >= _USES_BEFORE_CAPTURE
        is_worthwhile = recurs and num_new == num_rows <= _MAX_CAPTURED_STEP_TOKENS
        if not (is_worthwhile and self._make_room_to_capture(self.captured_steps)):
            return None
        binding = self._new_binding(views, shape, memory)
        binding.fix_inputs_on_device({feed.name for feed in self.program.feeds} - self._on_host)
        return self.captured_steps.add(key, binding, [view.block for view in views])

    def _binding(
        self, key: Hashable, views: Sequence[GroupView], shape: _Shape, memory: Memory
    ) -> Binding:
        """Return the I/O binding for a step, creating the binding on first use.

        `key` identifies the step's tensor shapes and buffer addresses.
        """
        # A stored binding may outlive the KV cache buffers that it points to. It is found again
        # only by a step whose buffers are at those same addresses, so it never reads freed memory.
        if (binding := self._bindings.get(key)) is None:
            binding = self._new_binding(views, shape, memory)
            # A binding with many rows of output holds much memory, so the next new one evicts it.
            kept = [(old, own) for old, own in self._bindings.items() if own.num_output_rows <= 32]
            self._bindings = dict([*kept[-_MAX_BINDINGS:], (key, binding)])
        elif self._device.copies_when_bound:
            binding.bind_cache(self._plan.groups, views, shape[0])
        binding.use_count += 1
        return binding

    def _new_binding(self, views: Sequence[GroupView], shape: _Shape, memory: Memory) -> Binding:
        batch_size, num_new, num_rows = shape
        binding = Binding(self.session, self.program, memory, self._device)
        binding.bind_cache(self._plan.groups, views, batch_size)
        provider, total = self._device.provider, batch_size * num_rows
        outputs = self._outputs.get(total) or OutputBuffers(
            self.program, total, self._plan.vocab_size, memory, provider, self._lock
        )
        self._outputs[total] = outputs
        binding.bind_outputs(outputs, batch_size, num_new)
        if self._device.provider.always_packs_inputs:
            # The attention mask changes its size from one step to the next.
            names = [feed.name for feed in self.program.feeds if feed.role != "attention_mask"]
            binding.fix_inputs_on_device(names, is_replayed=False)
        return binding

    def _host_inputs(self) -> set[str]:
        """Return the names of the inputs that the provider reads from the host's memory."""
        inputs = zip(self.session.get_inputs(), self.session.get_input_memory_infos(), strict=True)
        return {entry.name for entry, memory in inputs if memory.name.lower().startswith("cpu")}
