"""On Windows, the HIP provider cannot open weights whose path is not ASCII."""

from dataclasses import replace

import pytest

from genloop.providers.table import PROVIDERS
from gpus import session_of
from support import cases, check_case, copy_package


@pytest.mark.parametrize(("user", "is_mapped"), [("José", True), ("Jo", False)])
def test_such_weights_are_handed_over_in_memory(on_hip, tmp_path, monkeypatch, user, is_mapped):
    monkeypatch.setitem(PROVIDERS, "hip", replace(PROVIDERS["hip"], needs_ascii_paths=True))
    with on_hip(copy_package("moe-gqa", tmp_path / user / "model")) as model:
        mappings, _ = session_of(model).weight_views
        assert bool(mappings) == is_mapped
        check_case(model, cases("moe-gqa")["short"])
