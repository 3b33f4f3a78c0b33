"""Every Gemma-4 of the test data passes `verify` on HIP, in each precision and update style."""

import json
import os

import pytest

from genloop.providers.table import ORT_VERSION
from support import DATA, GEMMA_PACKAGES

_CHECKPOINTS = sorted(DATA.glob("*/gemma4-*/config.json"))
_EXPORTS = [DATA / "packages" / name for name in GEMMA_PACKAGES if not name.startswith("gemma2")]
MODELS = [
    *((folder, None) for folder in (*_EXPORTS, *sorted(DATA.glob("families/fp16-*")))),
    *((path.parent, precision) for path in _CHECKPOINTS for precision in ("fp32", "fp16", "int4")),
]


@pytest.mark.parametrize("mode", ["inplace", "swap"])
@pytest.mark.parametrize(
    ("folder", "precision"), MODELS, ids=[f"{folder.name}-{kind}" for folder, kind in MODELS]
)
def test_text_and_images_pass(cli, hip_flags, record_property, folder, precision, mode):
    flags = *hip_flags, "--cache-mode", mode, *(("--precision", precision) if precision else ())
    status, printed, errors = cli("verify", folder, "--json", *flags)
    if ORT_VERSION < (1, 29) and "sliding_window_cache=1 is unknown to onnxruntime" in errors:
        pytest.skip("this onnxruntime cannot run the reference graph, and genloop says so")
    assert status == 0, printed + errors
    checks = json.loads(printed)["checks"]
    record_property("checks", json.dumps(checks))
    config = json.loads(
        (folder / ("config.json" if precision else "genai_config.json")).read_bytes()
    )
    has_vision = config.get("vision_config") or config.get("model", {}).get("vision")
    assert set(checks) == ({"text", "images"} if has_vision else {"text"})


def test_verify_alone_turns_the_rounding_of_activations_off(cli, hip_flags, monkeypatch):
    monkeypatch.setenv("HIPDNN_EP_MATMUL_DP4A", "1")
    folder = DATA / "checkpoints" / "gemma4-dense"
    status, printed, _ = cli("verify", folder, "--precision", "int4", *hip_flags)
    assert (status, "Not checked: 8-bit activations" in printed) == (0, True)
    assert os.environ["HIPDNN_EP_MATMUL_DP4A"] == "1"


def test_the_double_rounds_activations_unless_told_not_to(cli, hip_flags, counters, monkeypatch):
    monkeypatch.setattr(os.environ, "update", lambda variables: None)
    folder = DATA / "checkpoints" / "gemma4-dense"
    assert cli("verify", folder, "--precision", "int4", *hip_flags)[0] == 1
