import functools

import pytest

from genloop_models.convert import convert
from models.convert.harness import CHECKPOINTS, CPU


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    """Converts a stored checkpoint, once for all the tests."""

    @functools.cache
    def make(name, precision="fp32", target=CPU):
        return convert(CHECKPOINTS[name], tmp_path_factory.mktemp(name), precision, target)

    return make
