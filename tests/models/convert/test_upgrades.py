"""After an upgrade, a checkpoint is converted again only if the result would differ."""

from contextlib import contextmanager
from dataclasses import replace

import filelock
import pytest

import genloop_models.convert
from genloop_models.convert import comparing, get_or_convert, recipe
from genloop_models.convert.graphs import graph
from genloop_models.convert.job import ConversionJob
from genloop_models.convert.quantize import balance
from genloop_models.convert.quantize import blocks as quantize
from genloop_models.source.opening import open_adapter
from genloop_models.store.conversions import CachedConversion
from models.convert.harness import CHECKPOINTS, CPU, DATA, GPU


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GENLOOP_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def upgrade(monkeypatch):
    return lambda: monkeypatch.setattr(
        genloop_models.convert, "code_fingerprint", lambda: "another"
    )


@pytest.mark.parametrize(
    ("checkpoint", "precision", "target", "adapter"),
    [
        (CHECKPOINTS["llama"], "fp32", CPU, None),
        (CHECKPOINTS["gemma4-moe"], "int4", GPU, None),
        (CHECKPOINTS["gemma4-dense"], "int4", CPU, DATA / "adapters" / "dense-lora"),
        (DATA / "assistants" / "edge", "int8", CPU, None),
    ],
)
@pytest.mark.filterwarnings("ignore:This provider")
def test_the_same_output_is_kept_and_compared_only_once(
    upgrade, monkeypatch, checkpoint, precision, target, adapter
):
    monkeypatch.setattr(comparing, "_SAMPLE_WEIGHTS", 700)
    arguments = checkpoint, precision, target, None, adapter and open_adapter(adapter)
    old = get_or_convert(*arguments)
    upgrade()
    assert get_or_convert(*arguments) == old
    monkeypatch.delattr(ConversionJob, "write_skeleton")
    assert get_or_convert(*arguments) == old


@pytest.mark.parametrize(
    ("module", "name", "value", "changes_int8"),
    [
        (quantize, "_INT4_PEAK_LEVELS", (7.0,), False),
        (balance, "_STRENGTH", 0.5, False),
        (recipe, "_INT8_HEAD_FRACTION", 2, False),
        (graph, "FORMAT_VERSION", "2", True),
    ],
)
def test_only_the_conversions_that_it_changes_are_made_again(
    upgrade, monkeypatch, module, name, value, changes_int8
):
    old = {p: get_or_convert(CHECKPOINTS["qwen3"], p, CPU) for p in ("int4", "int8")}
    upgrade()
    monkeypatch.setattr(module, name, value)
    changed = [get_or_convert(CHECKPOINTS["qwen3"], p, CPU) != old[p] for p in old]
    assert changed == [True, changes_int8]


def test_a_package_that_another_version_finishes_during_the_wait_is_kept(upgrade, monkeypatch):
    arguments, theirs = (CHECKPOINTS["llama"], "int8", CPU), []

    @contextmanager
    def lock_after_their_conversion(path):
        monkeypatch.setattr(filelock, "FileLock", real_lock)
        monkeypatch.setattr(genloop_models.convert, "code_fingerprint", lambda: "theirs")
        theirs.append(get_or_convert(*arguments))
        yield

    upgrade()
    real_lock = filelock.FileLock
    monkeypatch.setattr(filelock, "FileLock", lock_after_their_conversion)
    assert [get_or_convert(*arguments)] == theirs


def test_the_releases_record_needs_no_new_conversion():
    package = get_or_convert(CHECKPOINTS["llama"], "int8", CPU)
    record = (conversion := CachedConversion(package.parent)).record()
    conversion.write_record(replace(record, origin=replace(record.origin, converter="ab" * 32)))
    assert get_or_convert(CHECKPOINTS["llama"], "int8", CPU) == package
