"""One answer in progress: picking its tokens, reading their text, and knowing when it ends."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from genloop.engine.drafts import Drafter, ModelGuesser, NgramGuesser
from genloop.engine.engine import Engine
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
class Rules:
    """What a model brings to every answer."""

    engine: Engine
    codec: Codec | None
    stop_ids: frozenset[int]
    max_length: int | None  # The package's limit on an answer whose caller sets none.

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
    """Its state follows from the sequence alone, so `restart` repairs any interruption."""

    def __init__(
        self, rules: Rules, options: Options, sequence: Sequence, calls: bool = True
    ) -> None:
        self.rules, self.options, self.sequence = rules, options, sequence
        self._reads_calls = calls and not options.is_constrained
        self.random = np.random.default_rng(options.seed)
        if options.stop:
            rules.require_codec("stop strings")
        self._matcher = rules.grammars.matcher(options) if options.is_constrained else None
        draft = options.speculate
        self._draft_model = ModelGuesser(draft) if isinstance(draft, Engine) else None
        self.restart()

    @property
    def generated(self) -> int:
        return len(self.sequence.tokens) - self.sequence.prompt_length

    @property
    def room(self) -> int:
        """Tokens that may still be generated."""
        prompt, limit = self.sequence.prompt_length, self.rules.engine.layout.context_length
        if self.options.max_new_tokens is not None:
            limit = min(limit, prompt + self.options.max_new_tokens)
        elif self.rules.max_length and prompt <= self.rules.max_length:
            limit = min(limit, self.rules.max_length)
        return limit - len(self.sequence.tokens)

    def restart(self) -> None:
        options, codec, sequence = self.options, self.rules.codec, self.sequence
        prompt, answer = (
            sequence.tokens[: sequence.prompt_length],
            sequence.tokens[sequence.prompt_length :],
        )
        constraint = None
        if codec and self._matcher:
            in_reasoning = not options.raw and codec.opens_reasoning(prompt)
            may_reason = bool(options.thinking) and not options.raw and not in_reasoning
            constraint = Constraint(self.rules.grammars, self._matcher, may_reason, in_reasoning)
        vocab_size = self.rules.engine.decoder.plan.vocab_size
        self._sampler = Sampler(options, prompt, self.rules.stop_ids, constraint, vocab_size)
        self._reader = codec and codec.reader(prompt, options.raw, self._reads_calls, options.stop)
        # A draft model cannot be shown this model's image features.
        draft_model = None if sequence.images else self._draft_model
        guesser = draft_model or (NgramGuesser() if options.speculate else None)
        self._drafter = guesser and Drafter(guesser)
        self._has_calls = False
        self.finish_reason: FinishReason | None = None
        for token in answer:
            self._follow(token, is_last=False)
        if self.room <= 0:
            self.finish_reason = self.finish_reason or "length"

    def step(self) -> None:
        """Compute towards the next token's logits."""
        sequence, drafter = self.sequence, self._drafter
        draft = drafter.draft(sequence, self.room - 1) if drafter and sequence.is_decoding else ()
        self.rules.engine.step(sequence, draft)

    def pick(self) -> Chunk:
        """Choose and append a token. The sequence's logits are ready."""
        sequence, alternatives = self.sequence, self.options.logprobs
        logits = sequence.logits
        assert logits is not None
        token = self._sampler.choose(logits, sequence.tokens, self.random)
        logprobs = None if alternatives is None else [token_logprob(logits, token, alternatives)]
        sequence.push(token)
        piece = self._follow(token, is_last=self.room <= 0)
        return Chunk(
            piece.text, piece.reasoning, [token], piece.tool_calls, logprobs, self.finish_reason
        )

    def end(self, reason: FinishReason) -> Chunk:
        """Finish without another token, giving up any text that was held back."""
        piece = self._reader.read(None, final=True) if self._reader else Piece()
        self.finish_reason = reason
        logprobs: list[TokenLogprob] | None = None if self.options.logprobs is None else []
        return Chunk(piece.text, piece.reasoning, [], piece.tool_calls, logprobs, reason)

    def _follow(self, token: int, is_last: bool) -> Piece:
        self._sampler.record(token)
        is_stop_id = token in self.rules.stop_ids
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
