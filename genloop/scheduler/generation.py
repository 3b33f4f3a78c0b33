"""Generates one completion: samples its tokens, decodes their text, and detects when to stop."""

from collections.abc import Sequence as Items
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from genloop.decoder.inputs import GpuSamplingParams, is_pending_draft
from genloop.decoder.prediction import Prediction
from genloop.engine.scheduling import next_step_start
from genloop.engine.sequence import Sequence
from genloop.results import Chunk, FinishReason, TokenLogprob
from genloop.sampling.constraints import Constraint, TokenBans, TokenRule
from genloop.sampling.draw import token_logprob
from genloop.sampling.grammars import AllowedTokens, Grammar, GrammarCompiler, GrammarRule
from genloop.sampling.options import RequestOptions
from genloop.sampling.sampler import Sampler
from genloop.scheduler.workers import WorkerThreads
from genloop.speculation.policy import Speculator
from genloop.text.codec import TextCodec
from genloop.text.markup import EndReason, OutputDelta
from genloop.text.reader import CompletionReader
from genloop_models.errors import ArgumentError

_MAX_SAVED_DRAFTS = 1 << 16  # For all the completions of one prompt.


@dataclass
class GenerationConfig:
    """The model-wide settings for all requests, such as stop tokens and length limits."""

    vocab_size: int
    context_length: int
    max_length: int | None  # Of prompt plus completion, unless a request sets `max_new_tokens`.
    declared_stop_ids: frozenset[int]
    codec: TextCodec | None
    bans: TokenBans

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """Return the model's configured stop tokens, plus its chat template's end-of-turn token.

        This is computed lazily, because the template must be rendered to find that token.
        """
        turn_end = self.codec.chat_format.turn_end_id if self.codec else None
        return self.declared_stop_ids | ({turn_end} if turn_end is not None else set())

    def require_codec(self, needed_for: str) -> TextCodec:
        if self.codec is None:
            raise ArgumentError(
                f"This package has no tokenizer.json, which is needed for {needed_for}. Add the "
                "model's tokenizer, or work with token ids."
            )
        return self.codec

    @cached_property
    def grammar_compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self.require_codec("structured output").chat_format, self.stop_ids)


class Generation:
    """Turns a sequence's logits into the tokens and text of one completion.

    After a rewind or an interruption, call `restart`. It replays the sequence's tokens to rebuild
    the sampler and the detokenizer, but does not reset the random number generator.
    """

    def __init__(
        self,
        config: GenerationConfig,
        options: RequestOptions,
        sequence: Sequence,
        speculator: Speculator | None = None,
        grammar: Grammar | None = None,
    ) -> None:
        """Start generating a completion.

        Structured output uses `grammar` if given, and otherwise compiles a grammar from `options`.
        """
        self.options = options
        self.sequence = sequence
        self.random = np.random.default_rng(options.seed)
        self._config = config
        if options.stop:
            config.require_codec("stop strings")
        if grammar is None and options.is_constrained:
            grammar = config.grammar_compiler.compile(options)
        self._grammar = grammar
        self._grammar_rule: GrammarRule | None = None
        self._speculator = speculator
        self.restart()

    @property
    def num_generated(self) -> int:
        return len(self.sequence.tokens) - self.sequence.prompt_length

    @property
    def num_remaining(self) -> int:
        """Return how many more tokens may be generated."""
        prompt_length = self.sequence.prompt_length
        limit, package_limit = self._config.context_length, self._config.max_length
        if self.options.max_new_tokens is not None:
            limit = min(limit, prompt_length + self.options.max_new_tokens)
        elif package_limit and prompt_length <= package_limit:
            limit = min(limit, package_limit)
        return limit - len(self.sequence.tokens)

    def restart(self) -> None:
        """Rebuild the sampler and the detokenizer from the sequence's tokens."""
        options, config, sequence = self.options, self._config, self.sequence
        prompt = sequence.tokens[: sequence.prompt_length]
        self._reader = self._new_reader(prompt)
        constraint = self._new_constraint(prompt)
        stop_ids = config.stop_ids if options.min_new_tokens else config.declared_stop_ids
        stop_ids = stop_ids.union(options.stop_token_ids)
        self._sampler = Sampler(options, prompt, stop_ids, constraint, config.bans.always)
        if self._speculator:
            self._speculator.restart(sequence)
        # The key for saved drafts: a hash of the proposer and the tokens generated so far.
        self._answer_hash = hash(self._speculator.proposer_key if self._speculator else None)
        self._has_calls = False
        self.num_reasoning_tokens = 0
        self._last_sample: tuple[int, int] | None = None  # (position, token)
        self.finish_reason: FinishReason | None = None
        for token in sequence.tokens[sequence.prompt_length :]:
            self._record_token(token, is_last=False)
        if self.num_remaining <= 0:
            self.finish_reason = self.finish_reason or "length"

    def propose_draft(self) -> Items[int]:
        """Return speculative draft tokens for the next step to verify, or none during prefill."""
        sequence = self.sequence
        if not (self._speculator and sequence.is_decoding):
            return []
        redoes_state = next_step_start(sequence) < len(sequence.tokens) - 1
        return [] if redoes_state else self._speculator.draft(sequence, self.num_remaining - 1)

    def propose_repeatable_draft(self) -> Items[int]:
        """Return speculative draft tokens, reusing the drafts of an earlier identical request.

        Draft lengths are chosen from timings, so they vary from run to run. Verifying a draft of
        another length rounds the logits differently, which can change the output. To keep the
        output repeatable, each new draft is saved in the prefix cache.
        """
        saved = self.sequence.prompt_results.get(self.sequence.prompt_length)
        if not (saved and self._speculator and self.sequence.is_decoding):
            return self.propose_draft()
        if (draft := saved.drafts.get(self._answer_hash)) is None:
            draft = saved.drafts[self._answer_hash] = self.propose_draft()
            if len(saved.drafts) > _MAX_SAVED_DRAFTS:
                del saved.drafts[next(iter(saved.drafts))]
        return draft[: self.num_remaining - 1]

    def prefetch_mask(self, workers: WorkerThreads) -> None:
        """Start computing the grammar's next token mask in a worker thread.

        The computation overlaps with the next model step. This does nothing if there is no grammar.
        """
        if self._grammar_rule and not self.finish_reason:
            self._grammar_rule.prefetch_mask(workers.submit)

    @property
    def pending_mask(self) -> Future[AllowedTokens] | None:
        """Return a `Future` if the grammar's next token mask is still being computed, else None.

        Until the mask is ready, `sample_and_append` would block.
        """
        return self._grammar_rule.pending_mask if self._grammar_rule else None

    def gpu_sampling_params(self, draft: Items[int], is_batched: bool) -> GpuSamplingParams | None:
        """Return settings with which the GPU can sample a token and start the next step by itself.

        Return None if the CPU must act between the two steps, for example to apply a grammar or to
        propose a speculative draft. `draft` holds the draft tokens that the current step verifies,
        if any. `is_batched` is true if the request is decoding in a batch.
        """
        if self.num_remaining < 2:
            return None
        length = len(self.sequence.tokens)
        speculator = self._speculator
        # A batch uses no drafts.
        no_draft_follows = is_batched or not speculator or speculator.is_paused_at(length + 1)
        if (not draft and no_draft_follows) or is_pending_draft(draft):
            # The GPU samples a token and goes on from it. The host still samples the real token,
            # and the GPU's work is discarded if the two differ.
            return self._sampler.gpu_sampling_params(self.random)
        return None

    def sample_and_append(self) -> Chunk:
        """Sample the next token, append it to the sequence, and return its output chunk.

        The model must already have computed the next-token logits.
        """
        sequence, alternatives = self.sequence, self.options.logprobs
        prediction = sequence.prediction
        assert prediction is not None
        token = self._sample_once(prediction)
        logprobs = None
        if alternatives is not None:
            logprobs = [token_logprob(prediction.logits(), token, alternatives)]
        sequence.append(token)
        delta = self._record_token(token, is_last=self.num_remaining <= 0)
        return Chunk(
            delta.text,
            delta.reasoning,
            [token],
            delta.tool_calls,
            logprobs,
            self.finish_reason,
            stop_string=self._reader.stop_string if self._reader else None,
        )

    def end(self, reason: FinishReason) -> Chunk:
        """End the completion without sampling another token.

        The returned chunk has any text that was still buffered.
        """
        delta = self._reader.read(None, "cut") if self._reader else OutputDelta()
        self.finish_reason = reason
        logprobs: list[TokenLogprob] | None = None if self.options.logprobs is None else []
        return Chunk(delta.text, delta.reasoning, [], delta.tool_calls, logprobs, reason)

    def _sample_once(self, prediction: Prediction) -> int:
        """Sample the next token, or return the token that was already sampled for this position.

        A position comes up twice if an interruption, such as Ctrl-C, causes a step to be redone.
        """
        tokens = self.sequence.tokens
        if not self._last_sample or self._last_sample[0] != len(tokens):
            self._last_sample = len(tokens), self._sampler.sample(prediction, tokens, self.random)
        return self._last_sample[1]

    def _new_reader(self, prompt: list[int]) -> CompletionReader | None:
        options, codec = self.options, self._config.codec
        if codec is None:
            return None
        if options.raw:
            return codec.chat_format.make_raw_reader(options.stop)
        continues = options.continue_final_message
        return codec.chat_format.make_reader(
            prompt, options.tool_use, options.stop, options.is_constrained, continues
        )

    def _new_constraint(self, prompt: list[int]) -> Constraint | None:
        rules: list[TokenRule] = []
        if self._grammar and self._reader:
            self._grammar_rule = self._grammar.new_rule(self._reader.is_reasoning)
            rules.append(self._grammar_rule)
        if self._config.bans.needs_rule:
            rules.append(self._config.bans.new_rule(prompt))
        return Constraint(rules) if rules else None

    def _is_stop_id(self, token: int) -> bool:
        config, options = self._config, self.options
        if token in config.declared_stop_ids:
            return True
        if config.codec is None or options.ignore_eos:
            return False
        return config.codec.chat_format.ends_turn(token, bool(options.tools))

    def _record_token(self, token: int, is_last: bool) -> OutputDelta:
        """Record a generated token in the sampler and the detokenizer.

        Return any text that is ready for output. If the token ends the completion, this sets
        `finish_reason`. `is_last` forces an end, because the length limit is reached.
        """
        self._sampler.record(token)
        self._answer_hash = hash((self._answer_hash, token))
        is_stop_id = self._is_stop_id(token)
        stops = (is_stop_id and not self.options.ignore_eos) or token in self.options.stop_token_ids
        delta = OutputDelta()
        if self._reader:
            ending: EndReason = "stop" if stops else "cut" if is_last else None
            was_reasoning = self._reader.is_reasoning
            delta = self._reader.read(None if is_stop_id else token, ending)
            self.num_reasoning_tokens += was_reasoning or self._reader.is_reasoning
            stops |= self._reader.stopped
        self._has_calls |= bool(delta.tool_calls)
        if stops:
            self.finish_reason = "tool_calls" if self._has_calls else "stop"
        elif is_last:
            self.finish_reason = "length"
        return delta
