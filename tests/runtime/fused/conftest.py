import json
from contextlib import ExitStack
from functools import cache

import pytest

import assistants
import fusing
import genloop
import host_gpu
import lossless
from genloop.providers import discovery


@pytest.fixture(params=["host", "cuda"], scope="session")
def device(request):
    if request.param == "host":
        return "host" if host_gpu.COMPILER else pytest.skip("the host build needs g++, on Linux")
    try:
        found = next(discovery.devices_to_try("cuda", 0, None))
    except genloop.ProviderError as reason:
        pytest.skip(str(reason))
    why = found.provider.why_no_fused_kernels
    return pytest.skip(why) if why else "cuda"


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Makes a checkpoint that quantising leaves as it is, once for each set of arguments."""

    @cache
    def write(name, bits=4, **changes):
        changes = json.loads(json.dumps(changes))  # Tuples become lists.
        return lossless.write_checkpoint(name, tmp_path_factory.mktemp(name), bits, **changes)

    return write


@pytest.fixture(scope="session")
def small(device, checkpoint):
    """Two layers, a window of 16, and no prefix reuse, so that tests do not affect each other."""
    with fusing.load(
        device, checkpoint("mistral"), precision="int4", prefix_cache_bytes=0
    ) as model:
        yield model


@pytest.fixture(scope="session")
def pairs(device, tmp_path_factory):
    """Gives a function that loads a model with an assistant like the one given, once for each."""

    @cache
    def load(like):
        target, assistant = assistants.lossless_pair(tmp_path_factory.mktemp("pair"), like, 4)
        options = {"precision": "int4", "drafter": assistant, "prefix_cache_bytes": 0}
        return models.enter_context(fusing.load(device, target, **options)), assistant, target

    with ExitStack() as models:
        yield load


@pytest.fixture(params=assistants.TARGETS, ids=lambda path: path.name)
def pair(request, pairs):
    """A model that has a drafter, and the checkpoints of the drafter and of the model."""
    return pairs(request.param)
