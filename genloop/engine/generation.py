"""One answer in progress: picking its tokens, reading their text, and knowing when it ends."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from genloop.engine.drafting import DraftPolicy, Speculator, TrackRecord
from genloop.engine.engine import Engine
from genloop.engine.proposers import AssistantProposer, ModelProposer, NgramProposer
from genloop.engine.sequence import Sequence
from genloop.results import Chunk, FinishReason, TokenLogprob
from genloop.sampling.constraints import Constraint, Grammars
from genloop.sampling.draw import token_logprob
from genloop.sampling.options import Options
from genloop.sampling.sampler import Sampler
from genloop.text.codec import Codec
from genloop.text.reader import Piece
from genloop_models.errors import ArgumentError


@dataclass
class GenerationConfig:
    """The facts about a model that every one of its answers follows."""

    vocab_size: int
    context_length: int
    max_length: int | None  # The package's limit on an answer whose caller sets none.
    stop_ids: frozenset[int]
    codec: Codec | None
    draft_policy: DraftPolicy

    def require_codec(self, needed_for: str) -> Codec:
        if self.codec is None:
            raise ArgumentError(
                f"This package has no tokenizer.json, which is needed for {needed_for}. Add the "
                "model's tokenizer, or work with token ids."
            )
        return self.codec

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.require_codec("structured output"), self.stop_ids)


class Generation:
    """One answer in progress. It turns a sequence's predictions into tokens and text.

    Its state follows from the options and the sequence's tokens, so `restart` can rebuild it after
    a rewind or an interruption. Only the random stream goes on from where it was.
    """

    def __init__(
        self, config: GenerationConfig, options: Options, sequence: Sequence, calls: bool = True
    ) -> None:
        """With `calls` false, tool calls are left in the text."""
        self.options = options
        self.sequence = sequence
        self.random = np.random.default_rng(options.seed)
        self._config = config
        self._reads_calls = calls and not options.is_constrained
        if options.stop:
            config.require_codec("stop strings")
        self._matcher = config.grammars.matcher(options) if options.is_constrained else None
        draft = options.speculate
        self._draft_model = ModelProposer(draft) if isinstance(draft, Engine) else None
        self.restart()

    @property
    def generated(self) -> int:
        return len(self.sequence.tokens) - self.sequence.prompt_length

    @property
    def room(self) -> int:
        """How many more tokens may be generated."""
        prompt_length = self.sequence.prompt_length
        limit, package_limit = self._config.context_length, self._config.max_length
        if self.options.max_new_tokens is not None:
            limit = min(limit, prompt_length + self.options.max_new_tokens)
        elif package_limit and prompt_length <= package_limit:
            limit = min(limit, package_limit)
        return limit - len(self.sequence.tokens)

    def restart(self) -> None:
        """Start from the prompt, and follow the tokens that were generated after it."""
        options, config, sequence = self.options, self._config, self.sequence
        prompt = sequence.tokens[: sequence.prompt_length]
        constraint = self._new_constraint(prompt)
        self._sampler = Sampler(options, prompt, config.stop_ids, constraint)
        self._reader = None
        if config.codec:
            self._reader = config.codec.reader(prompt, options.raw, self._reads_calls, options.stop)
        self._speculator = self._new_speculator()
        self._has_calls = False
        self.finish_reason: FinishReason | None = None
        for token in sequence.tokens[sequence.prompt_length :]:
            self._follow(token, is_last=False)
        if self.room <= 0:
            self.finish_reason = self.finish_reason or "length"

    def propose(self) -> list[int]:
        """A draft for the next step to verify. It is empty in prefill, and without speculation."""
        if self._speculator and self.sequence.is_decoding:
            return self._speculator.draft(self.sequence, self.room - 1)
        return []

    def pick(self) -> Chunk:
        """Choose a token from the sequence's prediction, which must be ready, and append it."""
        sequence, alternatives = self.sequence, self.options.logprobs
        prediction = sequence.prediction
        assert prediction is not None
        token = self._sampler.choose(prediction, sequence.tokens, self.random)
        logprobs = None
        if alternatives is not None:
            logprobs = [token_logprob(prediction.logits(), token, alternatives)]
        sequence.append(token)
        piece = self._follow(token, is_last=self.room <= 0)
        return Chunk(
            piece.text, piece.reasoning, [token], piece.tool_calls, logprobs, self.finish_reason
        )

    def end(self, reason: FinishReason) -> Chunk:
        """Finish without another token, and release any text that was held back."""
        piece = self._reader.read(None, final=True) if self._reader else Piece()
        self.finish_reason = reason
        logprobs: list[TokenLogprob] | None = None if self.options.logprobs is None else []
        return Chunk(piece.text, piece.reasoning, [], piece.tool_calls, logprobs, reason)

    def _new_constraint(self, prompt: list[int]) -> Constraint | None:
        options, codec = self.options, self._config.codec
        if not (codec and self._matcher):
            return None
        in_reasoning = not options.raw and codec.opens_reasoning(prompt)
        may_reason = bool(options.thinking) and not options.raw and not in_reasoning
        return Constraint(self._config.grammars, self._matcher, may_reason, in_reasoning)

    def _new_speculator(self) -> Speculator | None:
        source, policy = self.options.speculate, self._config.draft_policy
        if not source:
            return None
        if isinstance(source, AssistantProposer):
            return Speculator(source, policy, policy.record_of(id(source)))
        # A draft model cannot be shown this model's image features.
        if self._draft_model and not self.sequence.media:
            return Speculator(self._draft_model, policy, policy.record_of(id(source)))
        # How well n-grams do depends on the text, so each answer starts afresh.
        return Speculator(NgramProposer(), policy, TrackRecord())

    def _follow(self, token: int, is_last: bool) -> Piece:
        """Tell the sampler and the text reader of a token, and see whether it ends the answer."""
        self._sampler.record(token)
        is_stop_id = token in self._config.stop_ids
        stops = is_stop_id and not self.options.ignore_eos
        piece = Piece()
        if self._reader:
            piece = self._reader.read(None if is_stop_id else token, final=stops or is_last)
            stops |= self._reader.stopped
        self._has_calls |= bool(piece.tool_calls)
        if stops:
            self.finish_reason = "tool_calls" if self._has_calls else "stop"
        elif is_last:
            self.finish_reason = "length"
        return piece
