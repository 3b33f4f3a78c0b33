"""Runs chat templates in a Jinja sandbox.

Jinja is configured as in transformers. Templates are untrusted, so the sandbox also limits running
time and the size of values.
"""

import json
import re
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sized
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.filters import do_dictsort
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_SECONDS = 5.0
SECONDS_PER_MESSAGE = 0.01  # Added to `MAX_SECONDS`, for long histories.
MAX_SIZE = 32 << 20  # Characters or items, of the output and of any intermediate text or list.
MAX_SOURCE_CHARACTERS = 1 << 20

_HUGE_WIDTH = re.compile(r"[%:][^\s%{}]{0,4}\d{8}")
_REPEATING_OPERATIONS = ("*", "replace", "join", "indent", "expandtabs", "wordwrap")
_deadline: ContextVar[float] = ContextVar("deadline", default=float("inf"))


class RefusedByTemplateError(Exception):
    """The template itself rejects the messages."""


class TemplateLimitError(Exception):
    """A template exceeded the sandbox's limit on time or size."""


def compile_template(source: str) -> Callable[[dict[str, Any]], str]:
    """Compile a template's source into a function that renders it from its variables."""
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise TemplateLimitError(f"it is longer than {MAX_SOURCE_CHARACTERS:,} characters")
    environment = _Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,
        extensions=[_GenerationTag, "jinja2.ext.loopcontrols"],
    )
    environment.filters |= {"tojson": _to_json, "dictsort": _dictsort}
    environment.filters |= {name: _with_limits(f) for name, f in environment.filters.items()}
    environment.filters |= {"_timed": _iter_with_deadline, "_checked": _check_value}
    del environment.globals["lipsum"]
    environment.globals |= {"raise_exception": _refuse, "strftime_now": _strftime_now}
    tree = _LimitCheckInserter().visit(environment.parse(source))
    template = environment.from_string(tree.set_environment(environment))

    def render(variables: dict[str, Any]) -> str:
        num_messages = len(variables["messages"])
        _deadline.set(time.monotonic() + MAX_SECONDS + SECONDS_PER_MESSAGE * num_messages)
        pieces, size = [], 0
        try:
            for piece in template.generate(variables):
                pieces.append(piece)
                _check_limits(size := size + len(piece))
        finally:
            _deadline.set(float("inf"))
        return "".join(pieces)

    return render


def _check_limits(size: float) -> None:
    """Raise TemplateLimitError if `size` is too large, or if the template has run too long.

    `size` is the length of a string or list that the chat template builds.
    """
    if size > MAX_SIZE:
        raise TemplateLimitError(f"it builds a value of over {MAX_SIZE:,} characters or items")
    if time.monotonic() > _deadline.get():
        raise TemplateLimitError(
            f"it runs for more than {MAX_SECONDS:g} seconds, and {SECONDS_PER_MESSAGE:g} more for "
            "each message"
        )


def _estimate_size(value: object, depth: int = 0) -> int:
    """Estimate `len(str(value))` without building the string.

    A template can repeat `x = [x, x]` to make a value that takes little memory but is huge when
    printed. Every occurrence of a shared item is therefore counted.
    """
    if isinstance(value, str):
        return len(value)
    if isinstance(value, list | tuple | dict) and depth < 64:
        size = 0
        for item in value.values() if isinstance(value, dict) else value:
            _check_limits(size := size + 1 + _estimate_size(item, depth + 1))
        return size
    # An integer counts as 1,024 characters per bit, so that a huge integer exceeds the size limit.
    return value.bit_length() << 10 if isinstance(value, int) else 1


def _check_value(value: Any) -> Any:
    _check_limits(_estimate_size(value))
    return value


def _iter_with_deadline(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_limits(0)
        yield item


def _check_expansion(operation: str, arguments: Iterable[object]) -> None:
    """Raise TemplateLimitError if an operation would pad or repeat a value to a huge size.

    `operation` is the operator, filter or method that is about to run, such as `*` or `center`.
    """
    values = [value for value in arguments if isinstance(value, str | int | list | tuple | range)]
    sizes = sorted(len(v) if isinstance(v, Sized) else abs(v) for v in values)[-2:]
    if operation in ("center", "ljust", "rjust", "zfill", "batch", "slice", "tojson"):
        _check_limits(max(sizes, default=0))
    elif operation in _REPEATING_OPERATIONS and len(sizes) == 2:
        has_text = any(isinstance(value, Sized) for value in values)
        _check_limits(sizes[0] * sizes[1] / (1 if operation == "*" else 16) if has_text else 0)
    elif operation in ("%", "format", "format_map"):
        is_huge = any(isinstance(v, str) and _HUGE_WIDTH.search(v) for v in values[:1])
        _check_limits(float("inf") if is_huge else 0)


def _with_limits(function: Callable[..., Any]) -> Callable[..., Any]:
    name = function.__name__.rpartition("do_")[2].replace("_to_json", "tojson")

    @wraps(function)
    def limited(*arguments: Any, **options: Any) -> Any:
        _check_expansion(name, (*arguments, *options.values()))
        result = function(*arguments, **options)
        _check_limits(len(result) if isinstance(result, str | list) else 0)
        return result

    return limited


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            _check_limits(_estimate_size(left) * abs(right))
        _check_expansion(operator, (left, right))
        result = super().call_binop(context, operator, left, right)
        _check_limits(len(result) if isinstance(result, Sized) else _estimate_size(result))
        return result

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        method = getattr(function, "__wrapped__", function)
        owner, name = getattr(method, "__self__", None), getattr(method, "__name__", "")
        _check_expansion(name, (owner, *arguments, *options.values()))
        result = super().call(context, function, *arguments, **options)
        _check_limits(len(result) if isinstance(result, str | list) else 0)
        return result


class _LimitCheckInserter(NodeTransformer):
    """Adds time and size checks to a template's syntax tree, where Jinja's sandbox has no hooks.

    Each loop checks the deadline on every iteration. Each expression that builds a value, such as
    `[a, b]` or `a ~ b`, checks the size of that value.
    """

    def generic_visit(self, node: nodes.Node, *arguments: Any, **options: Any) -> nodes.Node:
        node = super().generic_visit(node, *arguments, **options)
        if isinstance(node, nodes.For):
            node.iter = _filter_node(node.iter, "_timed")
            _add_early_break(node)
        is_literal = isinstance(node, nodes.Concat | nodes.List | nodes.Dict | nodes.Tuple)
        if is_literal and getattr(node, "ctx", "load") == "load":
            return _filter_node(node, "_checked")
        if isinstance(node, nodes.AssignBlock) and node.filter is None:
            node.filter = _filter_node(None, "_checked")
        return node


def _add_early_break(loop: nodes.For) -> None:
    """Add a `break` to a Jinja search loop, so that it stops once the search has succeeded.

    Only a loop whose whole body is one `if` on a flag, such as `{% if not ns.found %}`, is changed.
    Gemma-4's template runs such a loop for every message, and would take quadratic time without the
    `break`.
    """
    # Only the body could change the flag. So once an iteration is skipped, the rest are too.
    if loop.else_ or loop.test:
        return
    match loop.body:
        case [nodes.If(test=done, body=[])]:
            pass
        case [nodes.If(test=test, elif_=[], else_=[])]:
            while isinstance(test, nodes.And):
                test = test.left
            done = nodes.Not(test)
        case _:
            return
    flag = done
    while isinstance(flag, nodes.Not):
        flag = flag.node
    if isinstance(flag, nodes.Getattr) and isinstance(flag.node, nodes.Name):
        names = (loop.target, *loop.target.find_all(nodes.Name))
        if flag.node.name not in {"loop", *(n.name for n in names if isinstance(n, nodes.Name))}:
            leave = nodes.If(done, [nodes.Break()], [], [])
            loop.body.insert(0, leave.set_lineno(loop.lineno))


def _filter_node(node: nodes.Node | None, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno if node else 0)


class _GenerationTag(Extension):
    """Renders a `{% generation %}` block, which marks text for training, as just its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _dictsort(value: Any, *arguments: Any, **options: Any) -> list[tuple[Any, Any]]:
    """Sort a dict's items as Jinja's `dictsort` does, but leave an OrderedDict unsorted.

    This keeps a tool call's arguments in the order in which the model wrote them.
    """
    is_fixed = isinstance(value, OrderedDict)
    return list(value.items()) if is_fixed else do_dictsort(value, *arguments, **options)


def _refuse(message: str) -> NoReturn:
    raise RefusedByTemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
