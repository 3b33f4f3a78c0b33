"""The test data, and checks that many tests share."""

import itertools
import json
import linecache
import shutil
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import genloop
from genloop.api.model import runtime_of
from genloop.providers.table import ORT_VERSION

DATA = Path(__file__).parent / "data"
PACKAGES = sorted(path.name for path in (DATA / "packages").iterdir() if path.is_dir())
GEMMA_PACKAGES = [name for name in PACKAGES if name != "llama-optimum"]
# Models with recurrent or convolution state. The last two have an MTP head.
LFM2, QWEN_MOBIUS, QWEN, QWEN_CHECKPOINT = (
    DATA / "hybrid" / name for name in ("lfm2-oga", "qwen35-mobius", "qwen35-oga", "qwen35")
)
HYBRID_PACKAGES = [LFM2, QWEN_MOBIUS, QWEN]
WINDOW = 16
TOLERANCE = 1e-3

needs_int8_kernels = pytest.mark.skipif(
    ORT_VERSION < (1, 32), reason="an int8 cache needs onnxruntime 1.32, and genloop says so"
)


def package(name):
    return name if isinstance(name, Path) else DATA / "packages" / name


def fresh_model(name, **options):
    try:
        return genloop.load(package(name), **{"provider": "cpu", "threads": 1} | options)
    except genloop.ProviderError as error:
        if "is unknown to onnxruntime" in str(error) and options.get("provider") is None:
            pytest.skip("this onnxruntime cannot run the graph as exported, and genloop says so")
        raise


shared_model = cache(fresh_model)  # For tests that do not depend on what the model has cached.


def sequence_of(generator):
    """Return the engine's sequence behind a generator."""
    return generator._sequence


def copy_package(name, target):
    return Path(shutil.copytree(package(name), target))


def edit_json(path, change):
    values = json.loads(path.read_text("utf-8"))
    change(values)
    path.write_text(json.dumps(values), "utf-8")


@cache
def cases(name):
    """Return a package's reference cases by name, each with its arrays among its fields."""
    listed = json.loads((package(name) / "expected.json").read_text("utf-8"))["cases"]
    with np.load(package(name) / "expected.npz") as arrays:
        return {
            case["name"]: case
            | {
                key.split(".")[1]: arrays[key]
                for key in arrays
                if key.split(".")[0] == case["name"]
            }
            for case in listed
        }


def text_cases(name):
    return [case for case in cases(name).values() if case["name"] != "image"]


def case_images(case):
    keys = "pixel_values", "pixel_position_ids"
    return [{key: case[key] for key in keys}] if "pixel_values" in case else None


def assert_close(logits, expected, tolerance=TOLERANCE):
    assert np.abs(logits - expected).max() < tolerance


def check_case(model, case, **options):
    """Check every greedy token of a case, and the logits at both ends. Return the generator."""
    generator = model.generator(temperature=0, images=case_images(case), **options)
    generator.append(case["prompt_ids"])
    assert_close(generator.logits(), case["prompt_logits"])
    tokens = [generator.step() for _ in case["generated_ids"][:-1]]
    assert_close(generator.logits(), case["last_logits"])
    assert [*tokens, generator.step()] == case["generated_ids"]
    return generator


def random_tokens(count, seed=0):
    """Return random token ids, none of which is a control token in the test packages."""
    return np.random.default_rng(seed).integers(110, 500, count).tolist()


def cold_logits(name, tokens):
    """Return the next token's logits from the unmodified graph, in one call with no cache."""
    return _cold_logits(name, tuple(tokens)).copy()


@cache
def _cold_logits(name, tokens):
    with shared_model(name, rewrite=False, prefill_chunk=2048).generator() as generator:
        generator.append(list(tokens))
        return generator.logits()


def forcing(tokens):
    """Return options under which a model writes exactly these tokens, then stops."""
    script, start = [*tokens, 106], []

    def force(so_far, logits):
        start.append(len(so_far))
        logits[script[len(so_far) - start[0]]] = np.inf
        return logits

    return {"logits_processors": [force]}


@contextmanager
def intercepting_forward(model, intercept):
    """Have the model call `intercept(step, forward)` in place of its decoder's `forward(step)`."""
    decoder = runtime_of(model).decoder
    forward = decoder.forward
    with patch.object(decoder, "forward", lambda step: intercept(step, forward)):
        yield


@contextmanager
def counting_tokens(model, by_row=False):
    """Yield a list that gets each forward call's number of tokens, or of sequences if `by_row`."""
    counts = []

    def counted(step, forward):
        predictions = forward(step)
        counts.append(len(step.caches) if by_row else step.tokens.size)
        return predictions

    with intercepting_forward(model, counted):
        yield counts


def interrupt_at(line_number, action, modules="genloop"):
    """Call `action`, and raise KeyboardInterrupt at the nth line that it runs in `modules`.

    Returns whether it got as far as that line.
    """
    lines, previous = itertools.count(), sys.gettrace()

    def trace(frame, event, argument):
        return trace_lines if frame.f_globals.get("__name__", "").startswith(modules) else None

    def trace_lines(frame, event, argument):
        if event == "line" and not is_cleaning_up(frame) and next(lines) == line_number:
            raise KeyboardInterrupt
        return trace_lines

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def is_cleaning_up(frame):
    """Return whether this is a line before which Python would never deliver a real Ctrl-C."""
    code = frame.f_code
    return _is_clean_up_line(code.co_filename, frame.f_lineno) or code.co_name == "__del__"


@cache
def _is_clean_up_line(file, number):
    line = linecache.getline(file, number).strip()
    return (
        line.startswith(
            ("with ", "try:", "if self._stepping_thread == me", "self._stepping_thread = None")
        )
        or "release()" in line
    )
