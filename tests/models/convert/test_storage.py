"""A package appears whole or not at all, and the cache never serves a stale one."""

import errno
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import onnx_ir as ir
import pytest

import genloop_models.convert
from genloop_models.convert import convert, get_or_convert, oga_builder
from genloop_models.errors import ArgumentError, GenloopError, ModelError
from models.convert.harness import CHECKPOINTS, CPU, GPU, copy_of, edit_json, edit_tensors

LLAMA = CHECKPOINTS["llama"]
PRELUDE = """
import os, sys
from pathlib import Path
from genloop_models.capabilities import Capabilities
from genloop_models.convert import check_supported, convert, get_or_convert
from genloop_models.files import read_json
checkpoint, cpu = Path(sys.argv[1]), Capabilities("cpu")
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GENLOOP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def python(code, *arguments):
    return subprocess.run(
        [sys.executable, "-c", PRELUDE + code, *arguments], check=False
    ).returncode


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def never(done, total):
    pytest.fail("converted again")


def test_a_package_carries_its_version_and_the_checkpoints_files(tmp_path):
    checkpoint = copy_of("gemma4-edge", tmp_path)
    generation = {"eos_token_id": [1, 50], "do_sample": True, "top_k": 64, "top_p": None}
    (checkpoint / "generation_config.json").write_text(json.dumps(generation))
    (checkpoint / "processor_config.json").write_text(
        '{"image_processor": {"max_soft_tokens": 70}}'
    )
    package = convert(checkpoint, tmp_path / "new" / "package", "int8", CPU)

    ours, theirs = contents(package), contents(checkpoint)
    unchanged = {name for name, data in theirs.items() if ours.get(name) == data}
    assert unchanged == set(theirs) - {"model.safetensors", "expected.json", "expected.npz"}
    versions = [ir.load(path).metadata_props["genloop.format"] for path in package.glob("*.onnx")]
    assert versions == ["1"] * 3
    config = json.loads(ours["genai_config.json"])
    assert config["model"]["eos_token_id"] == [1, 50, 106]
    assert (config["search"]["do_sample"], config["search"]["top_k"]) == (True, 64)
    assert "top_p" not in config["search"]
    assert b'"max_soft_tokens": 70' in ours["image_processor.json"]
    assert list(package.parent.iterdir()) == [package]


def test_an_output_that_is_in_use_is_refused_untouched(tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    for output in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(ArgumentError, match="not an empty folder"):
            convert(LLAMA, output, "fp32", CPU, never)
    assert contents(tmp_path) == {"notes.txt": b"mine"}
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    with pytest.raises(ArgumentError, match="current folder"):
        convert(LLAMA, tmp_path / "empty", "fp32", CPU, never)


def test_a_cache_hit_converts_nothing_and_imports_no_graph_library():
    package = get_or_convert(LLAMA, "int8", CPU)
    assert get_or_convert(LLAMA, "int8", replace(CPU, name="another"), never) == package
    code = """
check_supported(read_json(checkpoint, "config.json"))
assert get_or_convert(checkpoint, "int8", cpu) == Path(sys.argv[2])
assert not {"onnx", "onnx_ir", "ml_dtypes", "PIL"} & set(sys.modules)
"""
    assert python(code, LLAMA, package) == 0


def test_each_recipe_has_its_own_package():
    packages = {
        get_or_convert(LLAMA, *recipe) for recipe in (("int8", CPU), ("int4", CPU), ("int4", GPU))
    }
    assert len(packages) == 3
    assert all((package / "model.onnx").exists() for package in packages)


def change_weights_quietly(checkpoint, monkeypatch):
    """Change the weights but keep the file's size and modification time, as `cp -p` might."""
    shard = checkpoint / "model.safetensors"
    before = shard.stat()
    edit_tensors(checkpoint, lambda tensors: {name: -tensor for name, tensor in tensors.items()})
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(
            change_weights_quietly,
            marks=pytest.mark.skipif(os.name == "nt", reason="Windows keeps no change time"),
        ),
        lambda checkpoint, _: edit_json(checkpoint / "config.json", rope_theta=5e5),
        lambda checkpoint, _: (checkpoint / "generation_config.json").write_text("{}"),
        lambda _, patch: patch.setattr(genloop_models.convert, "CONVERTER_VERSION", "new"),
    ],
)
def test_a_change_replaces_the_cached_package(tmp_path, monkeypatch, change):
    checkpoint = copy_of("llama-narrow", tmp_path)
    old = get_or_convert(checkpoint, "fp32", CPU)
    change(checkpoint, monkeypatch)
    new = get_or_convert(checkpoint, "fp32", CPU)
    assert not old.exists()
    assert contents(new) == contents(convert(checkpoint, tmp_path / "fresh", "fp32", CPU))


def test_a_partly_deleted_package_is_made_again():
    package = get_or_convert(LLAMA, "fp32", CPU)
    whole = contents(package)
    (package / "model.onnx.data").unlink()
    assert contents(get_or_convert(LLAMA, "fp32", CPU)) == whole


def test_a_checkpoint_that_changes_meanwhile_is_not_cached(tmp_path, cache):
    checkpoint = copy_of("llama", tmp_path)
    with pytest.raises(ModelError, match="changed while"):
        get_or_convert(checkpoint, "fp32", CPU, lambda *_: (checkpoint / "config.json").touch())
    assert not list(cache.rglob("*.onnx"))


KILLED_IN_BOTH = """
def halfway(action):
    return lambda done, total: done > total / 2 and action()

def convert_and_die():
    convert(checkpoint, Path(sys.argv[2]), "fp32", cpu, halfway(lambda: os._exit(9)))

get_or_convert(checkpoint, "fp32", cpu, halfway(convert_and_die))
"""


def test_a_killed_conversion_leaves_no_package_and_is_cleared_up(tmp_path, package):
    """One process is killed halfway through two conversions: to the cache, and to a folder."""
    assert python(KILLED_IN_BOTH, LLAMA, tmp_path / "out") == 9
    abandoned = [path.parents[1].suffix for path in tmp_path.rglob("model.onnx.data")]
    assert abandoned == [".part", ".part"]

    for result in (
        get_or_convert(LLAMA, "fp32", CPU),
        convert(LLAMA, tmp_path / "out", "fp32", CPU),
    ):
        assert contents(result) == contents(package("llama"))
    assert not list(tmp_path.rglob("*.part"))


def test_of_two_first_uses_one_converts_and_the_other_waits(package):
    started, starts = threading.Barrier(2), []

    def use():
        started.wait(30)
        folder = get_or_convert(LLAMA, "fp32", CPU, lambda done, _: starts.append(done == 0))
        return contents(folder)

    with ThreadPoolExecutor(2) as pool:
        results = [future.result() for future in [pool.submit(use), pool.submit(use)]]
    assert results == [contents(package("llama"))] * 2
    assert sum(starts) == 1


def test_of_two_conversions_to_one_folder_the_first_to_finish_wins(tmp_path, package):
    def overtake(done, total):
        if done == 0:
            convert(LLAMA, tmp_path / "out", "int4", CPU)

    with pytest.raises(ArgumentError, match="not an empty folder"):
        convert(LLAMA, tmp_path / "out", "fp32", CPU, overtake)
    assert contents(tmp_path / "out") == contents(package("llama", "int4"))
    assert not list(tmp_path.glob("*.part"))


def test_a_disk_without_room_is_reported_before_any_work(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=2048)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(GenloopError, match=r"disk is too full.*needs .* KiB.*2.0 KiB is free"):
        convert(LLAMA, tmp_path / "out", "fp32", CPU, never)
    assert not any(tmp_path.iterdir())


def test_a_disk_that_fills_up_is_reported(cache, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(GenloopError, match=r"disk is full.*GENLOOP_CACHE"):
        get_or_convert(LLAMA, "fp32", CPU)
    assert not list(cache.rglob("*.onnx*"))


FAKE_BUILDER = """
import json, sys
from pathlib import Path
options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
if options["-p"] == "int8":
    raise NotImplementedError("this model is not supported")
Path(options["-o"], "genai_config.json").write_text(json.dumps(sys.argv))
"""


def test_other_architectures_go_to_the_builder_without_their_code(tmp_path, monkeypatch):
    """The real builder needs PyTorch, so this one only records how it was called."""
    module = tmp_path / "modules" / "onnxruntime_genai" / "models" / "builder.py"
    module.parent.mkdir(parents=True)
    module.write_text(FAKE_BUILDER)
    (module.parents[1] / "__init__.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "modules"))
    monkeypatch.setattr(oga_builder, "is_installed", lambda: True)
    checkpoint = copy_of("llama", tmp_path)
    edit_json(checkpoint / "config.json", model_type="phi3")

    package = convert(checkpoint, tmp_path / "out", "int4", GPU)
    command = " ".join(json.loads((package / "genai_config.json").read_text()))
    assert "-p int4 -e cuda --extra_options hf_remote=false" in command
    assert (package / "tokenizer.json").exists()
    with pytest.raises(ModelError, match="NotImplementedError: this model is not supported"):
        convert(checkpoint, tmp_path / "failed", "int8", CPU)
    assert not (tmp_path / "failed").exists()
