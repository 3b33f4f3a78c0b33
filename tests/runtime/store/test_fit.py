"""What a model will take is said before its download, which is refused if it cannot fit."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest

import genloop
from genloop.providers import device
from genloop_models.errors import format_bytes
from genloop_models.source import hub_cache
from support import DATA, package

CHECKPOINT, ID, WEIGHTS = DATA / "families" / "llama-narrow", "some/model", "model.safetensors"
SIZES = json.loads((DATA / "families" / "gemma4_sizes.json").read_text())
GIB = 1 << 30


@pytest.fixture
def inspect(cli):
    def facts(model, *flags, provider="cpu"):
        status, printed, notes = cli("inspect", model, "--json", "--provider", provider, *flags)
        assert status == 0, notes
        return json.loads(printed)

    return facts


@pytest.fixture
def memory(monkeypatch):
    def limit(total, free=None):
        monkeypatch.setitem(vars(device.HOST), "total_bytes", total)
        monkeypatch.setitem(vars(device.HOST), "free_bytes", lambda: free or total)

    return limit


@pytest.fixture
def disk(monkeypatch, tmp_path):
    usage = shutil.disk_usage(tmp_path)
    return lambda free: monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=free)
    )


def publish_e2b(hub):
    hub.publish(ID, CHECKPOINT, {"config.json": json.dumps(SIZES["E2B"]).encode()})
    hub.claimed_sizes[WEIGHTS] = 9 * GIB


def weight_files(cache):
    return list(cache.rglob("*.data"))


@pytest.mark.parametrize(
    ("name", "precision", "provider"),
    [
        ("checkpoints/gemma4-edge", "int4", "cuda"),
        ("checkpoints/gemma4-moe", "int4", "hip"),
        ("checkpoints/gemma4-moe", "int8", "cpu"),
        ("families/qwen3", "fp32", "cpu"),
    ],
)
def test_a_hub_id_is_sized_as_it_will_be_with_no_weights(
    hub, cli, inspect, cache, name, precision, provider
):
    hub.publish(ID, DATA / name)
    before = inspect(ID, "--precision", precision, provider=provider)
    assert (WEIGHTS in hub.downloads, weight_files(cache)) == (False, [])
    assert json.loads(cli("list", "--json")[1])["models"] == []
    assert before["download_bytes"] == (DATA / name / WEIGHTS).stat().st_size
    assert before["disk_bytes"] == before["download_bytes"] + before["weight_bytes"]

    assert cli("pull", ID, "-p", precision, "--provider", provider)[0] == 0
    (stored,) = weight_files(cache)
    assert before["weight_bytes"] == pytest.approx(stored.stat().st_size, rel=0.01)
    after = inspect(ID, provider=provider)
    assert (after["download_bytes"], after["disk_bytes"]) == (0, 0)
    for key in ("precision", "layers", "cache", "fused_decode_launches", "media"):
        assert before[key] == after[key], key


def test_sizes_are_asked_of_each_file_where_a_listing_has_none(hub, inspect):
    hub.publish(ID, CHECKPOINT)
    hub.claimed_sizes[WEIGHTS] = None
    assert inspect(ID)["download_bytes"] == (CHECKPOINT / WEIGHTS).stat().st_size
    assert WEIGHTS not in hub.downloads


@pytest.mark.filterwarnings("ignore:.*cache-system uses symlinks")  # From the other program.
def test_a_checkpoint_that_is_here_is_not_converted(hub, inspect, cache):
    hub.publish(ID, CHECKPOINT)
    for name in ("config.json", WEIGHTS):
        huggingface_hub.hf_hub_download(ID, name)
    for model in (ID, CHECKPOINT):
        facts = inspect(model)
        assert (facts["download_bytes"], facts["disk_bytes"]) == (0, facts["weight_bytes"])
        assert (facts["weight_bytes"] > 0, weight_files(cache)) == (True, [])


def test_an_onnx_package_is_described_without_its_weights(hub, inspect):
    hub.publish(ID, folder := package("gemma2-oga-gqa"))
    facts, size = inspect(ID), (folder / "model.onnx.data").stat().st_size
    assert "model.onnx.data" not in hub.downloads
    assert (facts["download_bytes"], facts["disk_bytes"]) == (size, size)
    assert facts["layers"] == inspect(folder)["layers"]
    genloop.load(ID, provider="cpu").close()


def test_a_graph_with_its_weights_inside_gives_only_its_size(hub, cli):
    hub.publish(ID, package("llama-optimum"))
    hub.claimed_sizes["model.onnx"] = GIB
    status, printed, notes = cli("inspect", ID, "--provider", "cpu")
    assert (status, "1.00 GiB" in printed, "model.onnx" in hub.downloads) == (0, True, False), notes


def test_a_bare_configuration_tells_how_long_a_context_fits(inspect, memory, cli, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SIZES["E2B"]))
    memory(8 * GIB, free=5 * GIB)
    flags = "--precision", "int4"
    facts = inspect(tmp_path / "config.json", *flags)
    assert 3.0 < facts["weight_bytes"] / GIB < 3.3
    tokens = facts["fitting_context"]
    assert 0 < tokens < facts["context_length"]
    at, past = (inspect(tmp_path, *flags, "-l", n)["memory_bytes"] for n in (tokens, tokens + 1))
    assert at <= 5 * GIB < past
    memory(8 * GIB, free=2 * GIB)
    assert "no (2.00 GiB of 8.00 GiB is free)" in cli("inspect", tmp_path, "--provider", "cpu")[1]


def test_a_limit_on_the_cache_limits_the_context(inspect):
    model = package("gemma2-oga-gqa")
    limit = 2 * inspect(model, "-l", 1)["cache"]["bytes"]
    limited, free = inspect(model, "--max-cache-bytes", limit), inspect(model)
    assert 0 < limited["fitting_context"] < free["fitting_context"] == free["context_length"]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"model_type": "novel"}, "novel"), ({"num_experts": 10**8}, "num_experts")],
)
def test_a_configuration_that_cannot_be_sized_is_refused(cli, tmp_path, change, message):
    config = SIZES["26B-A4B"]["text_config"] | {"model_type": "gemma4_text"} | change
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, _, notes = cli("inspect", tmp_path, "--provider", "cpu")
    assert (status, message in notes) == (1, True)


def test_a_download_is_announced_once_and_only_for_what_is_missing(hub, cli):
    hub.publish(ID, CHECKPOINT)
    size = format_bytes((CHECKPOINT / WEIGHTS).stat().st_size)
    notes = cli("pull", ID, "-p", "int4", "--provider", "cpu")[2]
    assert notes.count(f"{ID} takes a download of {size}, ") == 1
    assert ("disk with its conversion to int4" in notes, "of memory" in notes) == (True, True)
    assert "takes" not in cli("pull", ID, "-p", "int8", "--provider", "cpu")[2]


@pytest.mark.parametrize("command", [["pull"], ["generate", "hi", "-m"], ["convert", "-o", "out"]])
def test_a_disk_with_room_for_the_download_alone_refuses_it(
    hub, cli, disk, monkeypatch, tmp_path, command
):
    monkeypatch.chdir(tmp_path)
    publish_e2b(hub)
    disk(10 * GIB)
    status, _, notes = cli(*command, ID, "--precision", "int4", "--provider", "cpu")
    assert (status, WEIGHTS in hub.downloads) == (1, False)
    assert all(fact in notes for fact in ("too full", "download of 9.00 GiB", "10.00 GiB is free"))


def test_an_onnx_package_needs_disk_too(hub, disk):
    hub.publish(ID, package("gemma2-oga-gqa"))
    hub.claimed_sizes["model.onnx.data"] = 2 * GIB
    disk(GIB)
    with pytest.raises(genloop.GenloopError, match="too full.*its download"):
        genloop.load(ID, provider="cpu")
    assert "model.onnx.data" not in hub.downloads


def test_each_of_two_disks_needs_only_its_own_part(monkeypatch, tmp_path, disk):
    (other := tmp_path / "other").mkdir()
    stat = Path.stat

    def stat_on_two_disks(path, **options):
        found = stat(path, **options)
        return type(found)((*found[:2], found.st_dev + (path == other), *found[3:]))

    monkeypatch.setattr(Path, "stat", stat_on_two_disks)
    disk(100)
    hub_cache.require_disk_space(ID, 90, 90, other / "new")
    with pytest.raises(genloop.GenloopError, match="101 B for its conversion"):
        hub_cache.require_disk_space(ID, 90, 101, other / "new")
    with pytest.raises(genloop.GenloopError, match="180 B"):
        hub_cache.require_disk_space(ID, 90, 90, tmp_path)


def test_weights_beyond_the_devices_memory_are_not_downloaded(hub, memory, disk):
    publish_e2b(hub)
    disk(100 * GIB), memory(GIB)
    with pytest.raises(genloop.OutOfMemoryError, match=r"need 1\.\d+ GiB in int4.*has 1.00 GiB"):
        genloop.load(ID, provider="cpu")
    assert WEIGHTS not in hub.downloads
