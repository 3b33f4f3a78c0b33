import functools

import pytest

from genloop_models.convert import convert
from genloop_models.convert.quantize import balance, grid
from models.convert.harness import CHECKPOINTS, CPU


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    """Return a function that converts a stored checkpoint, once for all the tests."""

    @functools.cache
    def make(name, precision="fp32", target=CPU):
        return convert(CHECKPOINTS[name], tmp_path_factory.mktemp(name), precision, target)

    return make


@pytest.fixture
def plain_rounding(monkeypatch):
    """Make the converter round every matrix by itself, with no balancing and no kept grid.

    Weights that lie on a grid then come through its ordinary rounding unchanged.
    """
    monkeypatch.setattr(grid, "_MIN_ON_GRID_FRACTION", 2)
    monkeypatch.setattr(balance, "_STRENGTH", 0)
