"""`genloop verify` passes what is right, fails what is wrong, and says what it left out."""

import json
import re
from contextlib import closing
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import genloop
from derived import edited_graph
from genloop.decoder.decoder import Decoder
from genloop.runtime.loading import LoadOptions
from genloop.runtime.runtime import Runtime
from genloop.verify import scenarios
from genloop.verify.comparison import ReferenceModel, compare_logits
from support import DATA, cases, check_case, copy_package, fresh_model, package

ON_CPU = "--provider", "cpu", "--threads", 1


@pytest.fixture
def verify(cli):
    def run(*arguments):
        status, printed, errors = cli("verify", *arguments, *ON_CPU, "--json")
        assert printed, errors
        result = json.loads(printed)
        assert status == (0 if result["passes"] else 1)
        return result

    return run


def passes(result):
    return {path: check["passes"] for path, check in result["checks"].items()}


def with_tensor(tmp_path, name, graph, change):
    """Return a copy of a package in which the weight of one graph's last MatMul is changed."""
    folder = copy_package(name, tmp_path / "model")
    model = onnx.load(path := folder / graph / "model.onnx")
    weight = [node.input[1] for node in model.graph.node if node.op_type == "MatMul"][-1]
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == weight)
    tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor)), weight))
    onnx.save(model, path)
    return folder


def test_every_path_is_checked(verify):
    result = verify(package("moe-split-attention"))
    assert passes(result) == {"text": True, "images": True, "batch": True}
    assert result["unchecked"].keys() == {"audio", "longer contexts"}
    assert result["checks"]["text"]["tipped"] == 0  # Stored reports have this key.


def test_what_is_not_checked_is_said(cli, verify):
    flags = "--length", 12, "--cache-mode", "swap"
    result = verify(package("moe-gqa"), *flags)
    assert (passes(result), result["length"]) == ({"text": True}, 12)
    assert result["unchecked"].keys() == {"images", "audio", "batch", "window", "longer contexts"}
    printed = cli("verify", package("moe-gqa"), *ON_CPU, *flags)[1]
    assert re.search("Not checked: window.* 12 .* 16", printed)


@pytest.mark.parametrize(("length", "positions"), [(2, 1), (17, 1), (700, 512)])
def test_any_length_can_be_asked_for(verify, length, positions):
    result = verify(package("edge-split-gqa"), "--length", length)
    assert result["passes"]
    assert result["checks"]["text"]["positions"] == positions


@pytest.mark.parametrize("length", [1, 2049])
def test_a_length_outside_the_context_is_refused(cli, length):
    status, _, errors = cli("verify", package("moe-gqa"), "--length", length)
    assert (status != 0, "from 2 to 2,048" in errors) == (True, True)


def test_vision_weights_of_nan_fail(verify, tmp_path):
    folder = with_tensor(tmp_path, "edge-split-gqa", "vision_encoder", lambda w: w * np.nan)
    result = verify(folder, "--length", 40)
    assert passes(result) == {"text": True, "batch": True, "images": False}
    assert "vision encoder's output is not finite" in result["checks"]["images"]["error"]
    with fresh_model(folder) as model, pytest.raises(genloop.ProviderError, match="not finite"):
        check_case(model, cases("edge-split-gqa")["image"])


def test_an_encoder_that_is_slightly_wrong_fails(verify, tmp_path):
    folder = with_tensor(tmp_path, "edge-split-gqa", "vision_encoder", lambda w: w * 1.01)
    result = verify(folder, "--reference", package("edge-split-gqa"), "--length", 40)
    assert passes(result) == {"text": True, "images": False, "batch": True}
    assert result["checks"]["images"]["features_l2"] == pytest.approx(0.01, rel=0.01)


@pytest.mark.logs_warnings
def test_a_batch_that_raises_fails_though_its_sequences_run_alone(verify, monkeypatch):
    monkeypatch.setattr("genloop.engine.engine.gather_batch", Mock(side_effect=RuntimeError("no")))
    assert passes(verify(package("moe-gqa"))) == {"text": True, "batch": False}


def test_a_batch_whose_rows_are_mixed_up_fails(verify, monkeypatch):
    forward = Decoder.forward

    def mixed_up(decoder, step):
        predictions = forward(decoder, step)
        return predictions[::-1] if len(step.caches) > 1 else predictions

    monkeypatch.setattr(Decoder, "forward", mixed_up)
    assert passes(verify(package("moe-gqa"))) == {"text": True, "batch": False}


@pytest.mark.parametrize(
    ("margin", "moved", "passing"),
    [(0.001, 10, True), (0.1, 10, False), (0.001, 40, False)],
    ids=["a tie", "no tie", "most positions"],
)
def test_only_a_near_tie_excuses_a_position_and_a_few_after_it(margin, moved, passing):
    expected, margins = np.ones((100, 8), np.float32), np.ones(100)
    actual, margins[50] = expected.copy(), margin
    actual[50] *= 1.3
    actual[51 : 51 + moved] *= 1.05
    reference = Mock(run=lambda trial: (expected, margins, None))
    trial = scenarios.RecordedLogits([], list(range(100)), actual)
    assert compare_logits(trial, reference, "cpu", "float16").passes == passing


def test_a_tie_before_the_first_compared_position_counts():
    expected, margins = np.ones((50, 8), np.float32), np.ones(60)
    (actual := expected.copy())[:5] *= 1.3
    reference = Mock(run=lambda trial: (expected, margins, None))
    trial = scenarios.RecordedLogits([], list(range(10, 60)), actual)
    assert not compare_logits(trial, reference, "cpu", "float16").passes
    margins[4] = 0.001
    assert compare_logits(trial, reference, "cpu", "float16").passes


def test_the_reference_finds_a_routers_near_ties():
    folder = DATA / "families" / "fp16-moe-attention"
    with closing(Runtime(folder, LoadOptions("cpu", rewrite=False, reports_ties=True))) as runtime:
        trial = scenarios.RecordedLogits(
            scenarios.make_test_tokens(runtime, 112), list(range(16, 112)), None
        )
        _, margins, _ = ReferenceModel(runtime, 512).run(trial)
    assert margins[87] < 0.01
    assert (margins >= 0).all() and (margins < 0.01).sum() < 10


def test_a_wrong_window_fails_a_model_with_experts_in_float16(verify, tmp_path):
    original = DATA / "families" / "fp16-moe-attention"
    folder = copy_package(original, tmp_path / "model")
    with edited_graph(folder / "model.onnx") as graph:
        graph.initializer.append(numpy_helper.from_array(np.int64(15), "narrower"))
        next(node for node in graph.node if node.op_type == "Less").input[1] = "narrower"
    assert not verify(folder, "--reference", original)["checks"]["text"]["passes"]


def test_one_wrong_position_with_no_tie_fails(verify, monkeypatch):
    text = scenarios.run_text

    def spoilt(runtime, tokens):
        (trial := text(runtime, tokens)).logits[1] *= 1.3
        return trial

    monkeypatch.setattr(scenarios, "run_text", spoilt)
    found = verify(DATA / "families" / "fp16-moe-attention")["checks"]["text"]
    assert (found["passes"], found["median_l2"] < found["limit"]) == (False, True)
