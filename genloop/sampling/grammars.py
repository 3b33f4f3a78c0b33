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
from genloop.sampling.call_grammar import JSON_LAYOUT, CallGrammar
from genloop.sampling.options import Options
from genloop.text.markers import Markers
from genloop.text.structure import Structure
from genloop.text.tool_calls.schemas import with_whole_counts
from genloop.text.tool_calls.tools import ToolUse
from genloop_models.errors import ArgumentError, GenloopError

Mask = NDArray[np.bool_]

MAX_GRAMMAR_CHARACTERS = 1 << 20
# llguidance's compile time grows with the square of an object's properties. Each takes some five
# symbols, and this many compile in about half a second. The limit is for each tool.
MAX_SYMBOLS = 20_000
_MAX_SYMBOLS_OF_TOOLS = 500_000  # Of all together, for which the time grows only in proportion.
MAX_SECONDS_FOR_TOOLS = 3.0  # Of CPU time, to check their schemas one by one.
# Fuel is llguidance's budget of work. What compiling leaves is spent on finding the text that an
# answer must begin with, which a short regex can make endless. So the full amount is only for a
# grammar that needs it to compile.
_FIRST_FUEL, _FUEL_PER_CHARACTER, _FULL_FUEL = 100_000, 8, 1_000_000


class Grammars:
    """Compiles grammars for one vocabulary."""

    def __init__(self, structure: Structure, stop_ids: Collection[int]) -> None:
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
        self._limits = partial(llguidance.LLParserLimits, verbose_errors=False)
        self._structure = structure
        self._stop_ids = sorted(stop_ids)
        vocabulary = llguidance.TokenizerWrapper(_Vocabulary(structure, self._stop_ids[0]))
        self._tokenizer = llguidance.LLTokenizer(vocabulary, eos_token=self._stop_ids)

    def compile(self, options: Options) -> "Grammar":
        """Compile the grammar that constrains a request's completions.

        If the request has both optional tools and a response format, a completion may either call a
        tool or follow the format.
        """
        tools = ToolUse() if options.raw else options.tool_use
        answer = None if tools.is_required else self._format_matcher(options)
        calls = self._call_matcher(tools) if tools.allowed else None
        return Grammar(self._structure, self._stop_ids, answer, calls, options)

    def _format_matcher(self, options: Options) -> Any:
        kind = self._matcher_class
        if options.json_schema is not None:
            source = json.dumps(with_whole_counts(options.json_schema))
            _require_length("json_schema", source)
            return self._matcher("json_schema", kind.grammar_from_json_schema, source, JSON_LAYOUT)
        if options.regex is not None:
            _require_length("regex", options.regex)
            return self._matcher("regex", kind.grammar_from_regex, options.regex)
        _require_length("grammar", options.grammar or "")
        return self._matcher("grammar", kind.grammar_from_lark, options.grammar)

    def _call_matcher(self, tools: ToolUse) -> Any:
        kind, dialect = self._matcher_class, self._structure.call_format.dialect
        _require_length("tools", json.dumps(tools.allowed))
        compile_error = partial(
            self._compile_error, deadline=time.thread_time() + MAX_SECONDS_FOR_TOOLS
        )
        markers = Markers.of([dialect], self._structure.tokenizer)
        lark = CallGrammar(dialect, markers, compile_error).build(tools)
        name = "The tools' schemas"
        return self._matcher(name, kind.grammar_from_lark, lark, symbols=_MAX_SYMBOLS_OF_TOOLS)

    def _compile_error(self, lark: str, deadline: float) -> str:
        """Return llguidance's error message for a Lark grammar.

        Return "" if the grammar compiles. Raise ArgumentError if `time.thread_time()` has already
        passed `deadline`.
        """
        if time.thread_time() > deadline:
            raise ArgumentError(
                f"The tools' schemas take over {MAX_SECONDS_FOR_TOOLS:g} seconds to compile, which "
                "is the limit. Offer fewer tools, or simpler ones."
            )
        is_error, messages = self._matcher_class.validate_grammar_with_warnings(
            lark, limits=self._limits(max_grammar_size=MAX_SYMBOLS)
        )
        return str(messages[0]) if is_error else ""

    def _matcher(self, name: str, convert: Any, *arguments: Any, symbols: int = MAX_SYMBOLS) -> Any:
        """Build an llguidance matcher for the grammar that `convert(*arguments)` returns.

        The first token mask is computed here, so that a bad grammar fails at once. `name`
        identifies the grammar in error messages. `symbols` limits the compiled grammar's size.
        """
        try:
            source = convert(*arguments)
        except ValueError as cause:
            raise ArgumentError(f"{name} cannot be used: {cause!s:.500}") from None
        for fuel in (min(_FIRST_FUEL + _FUEL_PER_CHARACTER * len(source), _FULL_FUEL), _FULL_FUEL):
            limits = self._limits(initial_lexer_fuel=fuel, max_grammar_size=symbols)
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

    The completion must first produce the fixed `tokens`, and then follow the llguidance `matcher`.
    """

    tokens: list[int]
    matcher: Any  # None if the tokens open reasoning, which is unconstrained.


class Grammar:
    """One request's compiled grammar.

    Each completion of the request gets its own copies of the llguidance matchers.
    """

    def __init__(
        self, structure: Structure, stop_ids: list[int], answer: Any, calls: Any, options: Options
    ) -> None:
        tokenizer, style = structure.tokenizer, structure.reasoning
        self.tokenizer = tokenizer
        self.stop_ids = stop_ids
        # Copies of a matcher share one lexer. llguidance waits for it while holding the
        # GIL, which would stop every thread, so the answers take turns here instead.
        self.lock = threading.Lock()
        self.closer = style.closer
        self.closer_id = tokenizer.id_of(style.closer)
        self._answer, self._calls = answer, calls
        self._answer_header = tokenizer.encode(style.answer_header)
        self._next_message = tokenizer.encode(style.next_message)
        self._is_begun = options.raw or options.continue_final_message
        may_reason = options.thinking and self.closer_id is not None and not self._is_begun
        self._opener = tokenizer.encode(style.opener) if may_reason else []
        # A control token would open a call even inside a thought, where no grammar holds.
        call_opener = structure.call_format.dialect.opener if calls else ""
        openers = [id_ for id_, text in tokenizer.special.items() if text == call_opener]
        self.banned_in_thought = [*stop_ids, *openers]

    def start(self, is_reasoning: bool) -> "GrammarRule":
        """Create the `GrammarRule` that masks the logits of a new completion.

        `is_reasoning` says that the prompt ends inside unclosed reasoning.
        """
        if is_reasoning:
            return GrammarRule(self, [])
        branches = self._branches([], [] if self._is_begun else self._answer_header)
        return GrammarRule(
            self, branches + ([_Branch([*self._opener], None)] if self._opener else [])
        )

    def after_thought(self) -> list[_Branch]:
        return self._branches(self._next_message, self._answer_header)

    def _branches(self, before: Sequence[int], header: Sequence[int]) -> list[_Branch]:
        ways = (([*before, *header], self._answer), ([*before], self._calls))
        return [_Branch(tokens, matcher.deep_copy()) for tokens, matcher in ways if matcher]


class Allowed(NamedTuple):
    """The tokens that a grammar allows next, and whether it allows only a stop token."""

    mask: Mask | None  # None while the model is reasoning freely.
    is_complete: bool


class GrammarRule:
    """Masks one completion's logits according to a grammar.

    The grammar does not apply while the model is reasoning. A grammar may allow several forms of
    output, such as text or tool calls. The rule tracks each form that the completion still matches.

    Computing a mask holds a lock that all of a request's completions share. If the caller uses
    `look_ahead`, only worker threads take that lock, so the caller never waits for it.
    """

    def __init__(self, grammar: Grammar, branches: list[_Branch]) -> None:
        self._grammar = grammar
        self._branches = branches
        self._tail = b""  # Of the thought, to find a closer that is not a token.
        self._unfollowed: int | None = None  # The last token, if the next worker must consume it.
        self._coming: Future[Allowed] | None = None
        self._known: Allowed | None = None

    def look_ahead(self, submit: Callable[[Callable[[], Allowed]], Future[Allowed]]) -> None:
        """Start computing the next token mask on a worker thread.

        Computing a mask may take far longer than a decode step. `submit` hands a function to the
        worker thread.
        """
        if self._branches and not self._coming:
            self._coming = submit(self._compute)

    @property
    def pending(self) -> Future[Allowed] | None:
        """The future of the token mask that a worker thread is still computing.

        This is None if no mask is being computed. `apply` and `is_complete` block until the future
        is done.
        """
        return self._coming if self._coming and not self._coming.done() else None

    @property
    def is_complete(self) -> bool:
        return self._next().is_complete

    def apply(self, logits: Logits) -> None:
        if (mask := self._next().mask) is None:
            logits[self._grammar.banned_in_thought] = -np.inf
        else:
            np.copyto(logits, -np.inf, where=~mask)

    def record(self, token: int) -> None:
        was_ahead, self._coming, self._known = self._coming is not None, None, None
        if not self._branches:
            if self._closes_thought(token):
                self._branches = self._grammar.after_thought()
        elif was_ahead:
            self._unfollowed = token
        else:
            with self._grammar.lock:
                self._follow(token)

    def _next(self) -> Allowed:
        if not self._known:
            self._known = self._coming.result() if self._coming else self._compute()
        return self._known

    def _compute(self) -> Allowed:
        if self._branches:
            with self._grammar.lock:
                token, self._unfollowed = self._unfollowed, None
                if token is not None:
                    self._follow(token)
                if self._branches:
                    return Allowed(self._joint_mask(), all(map(_is_complete, self._branches)))
        return Allowed(None, is_complete=False)

    def _follow(self, token: int) -> None:
        if token not in self._grammar.stop_ids:
            fitting = [branch for branch in self._branches if _advance(branch, token)]
            opens_thought = any(b.matcher is None and not b.tokens for b in fitting)
            # If none fits, one is kept, so that its mask can report its error.
            self._branches = [] if opens_thought else fitting or self._branches[:1]

    def _joint_mask(self) -> Mask:
        allowed = np.zeros(self._grammar.tokenizer.vocab_size, bool)
        for branch in self._branches:
            if branch.tokens:
                allowed[branch.tokens[0]] = True
            else:
                allowed |= _mask(branch.matcher)[: len(allowed)]
        return allowed

    def _closes_thought(self, token: int) -> bool:
        grammar = self._grammar
        if grammar.closer_id is not None:
            return token == grammar.closer_id
        closer = grammar.closer.encode()
        self._tail = self._tail[-len(closer) :] + grammar.tokenizer.token_bytes(token)
        return closer in self._tail


def _advance(branch: _Branch, token: int) -> bool:
    if branch.tokens:
        return branch.tokens.pop(0) == token
    return bool(branch.matcher.consume_token(token))


def _is_complete(branch: _Branch) -> bool:
    return not branch.tokens and branch.matcher.is_stopped() and not branch.matcher.is_error()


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


def _require_length(name: str, source: str) -> None:
    if len(source) > MAX_GRAMMAR_CHARACTERS:
        raise ArgumentError(
            f"{name} has {len(source):,} characters; the limit is {MAX_GRAMMAR_CHARACTERS:,}."
        )


class _Vocabulary:
    """Adapts a tokenizer for llguidance, which needs every token's bytes and a way to encode.

    Delimiter tokens such as `<think>` are declared special, so that the same characters in a
    grammar's text never match such a token.
    """

    def __init__(self, structure: Structure, stop_id: int) -> None:
        tokenizer = self._tokenizer = structure.tokenizer
        self._markers = structure.marker_tokens
        self.eos_token_id, self.bos_token_id = stop_id, None
        self.tokens = [tokenizer.find_bytes(id_) for id_ in range(tokenizer.vocab_size)]
        unused = [id_ for id_, data in enumerate(self.tokens) if not data]
        for id_ in unused:
            self.tokens[id_] = b"<unused %d>" % id_
        self.special_token_ids = [*unused, *(i for i in self._markers if i < tokenizer.vocab_size)]

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise TypeError("llguidance asks whether bytes are taken")
        return self._tokenizer.encode_plain(text, self._markers, is_start=False)
