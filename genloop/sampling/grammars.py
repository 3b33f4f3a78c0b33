"""Constrains completions to a JSON schema, regex, Lark grammar or tool call, with llguidance."""

import json
import re
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from genloop.decoder.prediction import Logits
from genloop.sampling.call_grammar import JSON_LAYOUT, CallGrammarBuilder
from genloop.sampling.options import RequestOptions
from genloop.text.markers import MarkerCodes
from genloop.text.structure import ParsingChatFormat
from genloop.text.tool_calls.schemas import coerce_counts_to_int
from genloop.text.tool_calls.tools import ToolPolicy
from genloop_models.errors import ArgumentError, GenloopError

Mask = NDArray[np.bool_]

MAX_GRAMMAR_CHARACTERS = 1 << 20
# llguidance's compile time grows with the square of an object's properties. Each takes some five
# symbols, and this many compile in about half a second. The limit is for each tool.
MAX_SYMBOLS = 20_000
_MAX_SYMBOLS_OF_TOOLS = 500_000  # Of all tools, for which the time grows only in proportion.
MAX_SECONDS_FOR_TOOLS = 3.0  # Of CPU time, to check their schemas one by one.
# Fuel is llguidance's budget of work. What compiling leaves is spent on finding the text that the
# output must begin with, which a short regex can make endless. So the full amount is only for a
# grammar that needs it to compile.
_FIRST_FUEL, _FUEL_PER_CHARACTER, _FULL_FUEL = 100_000, 8, 1_000_000


class GrammarCompiler:
    """Compiles grammars for one vocabulary."""

    def __init__(self, structure: ParsingChatFormat, stop_ids: Collection[int]) -> None:
        try:
            import llguidance
        except ImportError:
            raise GenloopError(
                "json_schema, regex, grammar and a required tool call need llguidance. Install "
                "genloop's `structured` extra, or run `pip install llguidance`."
            ) from None
        if not stop_ids:
            raise ArgumentError(
                "Structured output needs a stop token, and this model declares none."
            )
        self._matcher_class = llguidance.LLMatcher
        self._make_limits = partial(llguidance.LLParserLimits, verbose_errors=False)
        self._structure = structure
        self._stop_ids = sorted(stop_ids)
        vocabulary = llguidance.TokenizerWrapper(_TokenizerAdapter(structure, self._stop_ids[0]))
        self._tokenizer = llguidance.LLTokenizer(vocabulary, eos_token=self._stop_ids)

    def compile(self, options: RequestOptions) -> "Grammar":
        """Compile the grammar that constrains a request's completions.

        If the request has both optional tools and a response format, a completion may either call a
        tool or follow the format.
        """
        tools = ToolPolicy() if options.raw else options.tool_use
        answer = None if tools.is_required else self._format_matcher(options)
        calls = self._call_matcher(tools) if tools.allowed else None
        return Grammar(self._structure, self._stop_ids, answer, calls, options)

    def _format_matcher(self, options: RequestOptions) -> Any:
        kind = self._matcher_class
        if options.json_schema is not None:
            source = json.dumps(coerce_counts_to_int(options.json_schema))
            _check_grammar_length("json_schema", source)
            return self._build_matcher(
                "json_schema", kind.grammar_from_json_schema, source, JSON_LAYOUT
            )
        if options.regex is not None:
            _check_grammar_length("regex", options.regex)
            return self._build_matcher("regex", kind.grammar_from_regex, options.regex)
        _check_grammar_length("grammar", options.grammar or "")
        return self._build_matcher("grammar", kind.grammar_from_lark, options.grammar)

    def _call_matcher(self, tools: ToolPolicy) -> Any:
        kind, dialect = self._matcher_class, self._structure.call_format.dialect
        _check_grammar_length("tools", json.dumps(tools.allowed))
        deadline = time.thread_time() + MAX_SECONDS_FOR_TOOLS
        compile_error = partial(self._compile_error, deadline=deadline)
        markers = MarkerCodes.from_syntaxes([dialect], self._structure.tokenizer)
        lark = CallGrammarBuilder(dialect, markers, compile_error).build(tools)
        name = "The tools' schemas"
        return self._build_matcher(
            name, kind.grammar_from_lark, lark, max_symbols=_MAX_SYMBOLS_OF_TOOLS
        )

    def _compile_error(self, lark: str, deadline: float) -> str:
        """Return llguidance's error message for a Lark grammar, or "" if the grammar compiles.

        Raise ArgumentError if `time.thread_time()` has already passed `deadline`.
        """
        if time.thread_time() > deadline:
            raise ArgumentError(
                f"The tools' schemas take over {MAX_SECONDS_FOR_TOOLS:g} seconds to compile, which "
                "is the limit. Offer fewer tools, or simpler ones."
            )
        is_error, messages = self._matcher_class.validate_grammar_with_warnings(
            lark, limits=self._make_limits(max_grammar_size=MAX_SYMBOLS)
        )
        return str(messages[0]) if is_error else ""

    def _build_matcher(
        self, name: str, make_grammar: Any, *arguments: Any, max_symbols: int = MAX_SYMBOLS
    ) -> Any:
        """Build an llguidance matcher for the grammar that `make_grammar(*arguments)` returns.

        The first token mask is computed here, so that a bad grammar fails at once. `name`
        identifies the grammar in error messages. `max_symbols` limits the compiled grammar's size.
        """
        try:
            source = make_grammar(*arguments)
        except ValueError as cause:
            raise ArgumentError(f"{name} cannot be used: {cause!s:.500}") from None
        for fuel in (min(_FIRST_FUEL + _FUEL_PER_CHARACTER * len(source), _FULL_FUEL), _FULL_FUEL):
            limits = self._make_limits(initial_lexer_fuel=fuel, max_grammar_size=max_symbols)
            matcher = self._matcher_class(self._tokenizer, source, log_level=0, limits=limits)
            if not re.search("lexer|fuel", matcher.get_error()):
                break
        # A limit that the first mask meets is reported only when a token is consumed.
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
        trial = matcher.deep_copy()
        trial.consume_tokens(allowed[:1].tolist())
        if trial.is_error():
            raise ArgumentError(f"{name} cannot be used: {_error_of(trial):.500}")
        return matcher


@dataclass
class _Branch:
    """One form that a constrained completion may take, such as JSON text or a tool call.

    The completion must begin with exactly `forced_tokens`. After those, llguidance's `matcher`
    decides which tokens are allowed.
    """

    forced_tokens: list[int]
    matcher: Any  # None if `forced_tokens` open a reasoning block, which has no grammar.


class Grammar:
    """One request's compiled grammar.

    Each completion of the request gets its own copies of the llguidance matchers.
    """

    def __init__(
        self,
        structure: ParsingChatFormat,
        stop_ids: list[int],
        format_matcher: Any,
        call_matcher: Any,
        options: RequestOptions,
    ) -> None:
        tokenizer, style = structure.tokenizer, structure.reasoning
        self.tokenizer = tokenizer
        self.stop_ids = stop_ids
        # Copies of a matcher share one lexer. llguidance waits for it while holding the
        # GIL, which would stop every thread, so completions take turns here instead.
        self.lock = threading.Lock()
        self.reasoning_closer = style.closer
        self.reasoning_closer_id = tokenizer.token_to_id(style.closer)
        self._format_matcher, self._call_matcher = format_matcher, call_matcher
        self._answer_header = tokenizer.encode(style.answer_header)
        self._next_message = tokenizer.encode(style.next_message)
        self._continues_prompt = options.raw or options.continue_final_message
        can_reason = self.reasoning_closer_id is not None and not self._continues_prompt
        may_reason = options.thinking and can_reason
        self._reasoning_opener = tokenizer.encode(style.opener) if may_reason else []
        # A control token would open a call even during reasoning, where no grammar applies.
        call_opener = structure.call_format.dialect.opener if call_matcher else ""
        openers = [id_ for id_, text in tokenizer.special_tokens.items() if text == call_opener]
        self.banned_in_reasoning = [*stop_ids, *openers]

    def new_rule(self, is_reasoning: bool) -> "GrammarRule":
        """Create the object that enforces this grammar on one completion, by masking its logits.

        Set `is_reasoning` if the prompt leaves a reasoning block open, as with a final `<think>`.
        The grammar then applies only once that block closes.
        """
        if is_reasoning:
            return GrammarRule(self, [])
        branches = self._new_branches([], [] if self._continues_prompt else self._answer_header)
        if self._reasoning_opener:
            branches.append(_Branch([*self._reasoning_opener], None))
        return GrammarRule(self, branches)

    def branches_after_reasoning(self) -> list[_Branch]:
        return self._new_branches(self._next_message, self._answer_header)

    def _new_branches(self, prefix: Sequence[int], answer_header: Sequence[int]) -> list[_Branch]:
        ways = (([*prefix, *answer_header], self._format_matcher), ([*prefix], self._call_matcher))
        return [_Branch(tokens, matcher.deep_copy()) for tokens, matcher in ways if matcher]


class AllowedTokens(NamedTuple):
    """The tokens that a grammar allows next, and whether it allows only a stop token."""

    mask: Mask | None  # None while the model is reasoning freely.
    is_complete: bool


class GrammarRule:
    """Masks one completion's logits according to a grammar.

    The model's reasoning, as between `<think>` and `</think>`, need not follow the grammar. If the
    grammar has alternatives, such as a JSON response or a tool call, the mask allows any token that
    continues one of them.
    """

    def __init__(self, grammar: Grammar, branches: list[_Branch]) -> None:
        self._grammar = grammar
        self._branches = branches
        self._tail = b""  # The reasoning's last bytes, in case `</think>` spans tokens.
        # The last token, if the worker that computes the next mask has yet to process it.
        self._unconsumed_token: int | None = None
        self._allowed_future: Future[AllowedTokens] | None = None
        self._cached_allowed: AllowedTokens | None = None

    def prefetch_mask(
        self, submit: Callable[[Callable[[], AllowedTokens]], Future[AllowedTokens]]
    ) -> None:
        """Start computing the next token mask on a worker thread, for `apply` to use later.

        A mask can take far longer than a decode step. `submit` hands a function to the worker.
        """
        if self._branches and not self._allowed_future:
            # Computing a mask takes the grammar's shared lock, so the worker does that waiting too.
            self._allowed_future = submit(self._compute_allowed)

    @property
    def pending_mask(self) -> Future[AllowedTokens] | None:
        """Return a `Future` if a worker thread is still computing the next token mask, else None.

        Until the mask is ready, `apply` and `is_complete` would block.
        """
        future = self._allowed_future
        return future if future and not future.done() else None

    @property
    def is_complete(self) -> bool:
        return self._allowed_tokens().is_complete

    def apply(self, logits: Logits) -> None:
        if (mask := self._allowed_tokens().mask) is None:
            logits[self._grammar.banned_in_reasoning] = -np.inf
        else:
            np.copyto(logits, -np.inf, where=~mask)

    def record(self, token: int) -> None:
        was_prefetched = self._allowed_future is not None
        self._allowed_future = self._cached_allowed = None
        if not self._branches:
            if self._closes_reasoning(token):
                self._branches = self._grammar.branches_after_reasoning()
        elif was_prefetched:
            self._unconsumed_token = token
        else:
            with self._grammar.lock:
                self._consume(token)

    def _allowed_tokens(self) -> AllowedTokens:
        if not self._cached_allowed:
            future = self._allowed_future
            self._cached_allowed = future.result() if future else self._compute_allowed()
        return self._cached_allowed

    def _compute_allowed(self) -> AllowedTokens:
        if self._branches:
            with self._grammar.lock:
                token, self._unconsumed_token = self._unconsumed_token, None
                if token is not None:
                    self._consume(token)
                if self._branches:
                    return AllowedTokens(self._union_mask(), all(map(_is_complete, self._branches)))
        return AllowedTokens(None, is_complete=False)

    def _consume(self, token: int) -> None:
        if token not in self._grammar.stop_ids:
            fitting = [branch for branch in self._branches if _advance(branch, token)]
            opens_reasoning = any(b.matcher is None and not b.forced_tokens for b in fitting)
            # If none fits, one is kept, so that its mask can report its error.
            self._branches = [] if opens_reasoning else fitting or self._branches[:1]

    def _union_mask(self) -> Mask:
        allowed = np.zeros(self._grammar.tokenizer.vocab_size, bool)
        for branch in self._branches:
            if branch.forced_tokens:
                allowed[branch.forced_tokens[0]] = True
            else:
                allowed |= _mask(branch.matcher)[: len(allowed)]
        return allowed

    def _closes_reasoning(self, token: int) -> bool:
        grammar = self._grammar
        if grammar.reasoning_closer_id is not None:
            return token == grammar.reasoning_closer_id
        closer = grammar.reasoning_closer.encode()
        self._tail = self._tail[-len(closer) :] + grammar.tokenizer.token_bytes(token)
        return closer in self._tail


def _advance(branch: _Branch, token: int) -> bool:
    if branch.forced_tokens:
        return branch.forced_tokens.pop(0) == token
    return bool(branch.matcher.consume_token(token))


def _is_complete(branch: _Branch) -> bool:
    matcher = branch.matcher
    return not branch.forced_tokens and matcher.is_stopped() and not matcher.is_error()


def _mask(matcher: Any) -> Mask:
    mask: Mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8) != 0
    if matcher.is_error():
        raise ArgumentError(f"The grammar cannot go on: {_error_of(matcher):.300}")
    return mask


def _error_of(matcher: Any) -> str:
    message = str(matcher.get_error()).replace("<non-verbose/>", "").strip()
    if not re.search("too (many|big|large)|fuel|max is", message):
        return message
    return f"it is too costly to follow, so simplify it ({message.splitlines()[0]})."


def _check_grammar_length(name: str, source: str) -> None:
    if len(source) > MAX_GRAMMAR_CHARACTERS:
        raise ArgumentError(
            f"{name} has {len(source):,} characters; the limit is {MAX_GRAMMAR_CHARACTERS:,}."
        )


class _TokenizerAdapter:
    """Adapts a tokenizer for llguidance, which needs every token's bytes and a way to encode."""

    def __init__(self, structure: ParsingChatFormat, stop_id: int) -> None:
        tokenizer = self._tokenizer = structure.tokenizer
        self._markers = structure.marker_tokens
        self.eos_token_id, self.bos_token_id = stop_id, None
        self.tokens = [tokenizer.compute_token_bytes(id_) for id_ in range(tokenizer.vocab_size)]
        unused = [id_ for id_, data in enumerate(self.tokens) if not data]
        for id_ in unused:
            self.tokens[id_] = b"<unused %d>" % id_
        # llguidance matches special tokens only by id. So the string "<think>" in a grammar must be
        # spelled with ordinary tokens, and never allows the marker token `<think>`.
        self.special_token_ids = [*unused, *(i for i in self._markers if i < tokenizer.vocab_size)]

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError("llguidance asks whether bytes are taken")
        return self._tokenizer.encode_plain(text, self._markers, is_start=False)
