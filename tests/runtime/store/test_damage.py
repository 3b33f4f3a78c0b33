"""What genloop stores is whole or made again, and a loaded model stays the one that was loaded."""

import hashlib
import os
import shutil
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import genloop
from genloop.providers.device import Device
from genloop_models.files import atomic_path
from genloop_models.store import graphs as graph_cache
from genloop_models.store.fingerprints import source_fingerprint
from genloop_models.store.memos import memoise_on_disk
from support import DATA, cases, check_case, copy_package, fresh_model

TEXT, WITH_IMAGES = DATA / "families" / "llama-narrow", DATA / "families" / "gemma4-unified"
PICTURE = DATA / "images" / "rgb.png"
EXAMPLES = int(os.environ.get("GENLOOP_TEST_DAMAGE_EXAMPLES", 12))
posix_only = pytest.mark.skipif(os.name == "nt", reason="Windows keeps open files, and has no fork")


def answer(model, **options):
    result = model.generate("Say hello.", max_new_tokens=3, temperature=0, logprobs=2, **options)
    return result.usage.prompt_tokens, result.token_ids, result.logprobs


def conversion_in(cache):
    """Return the folder of the only converted package in the cache."""
    (graph,) = cache.glob("converted/*/*/model.onnx")
    return graph.parent


def zero_some(path, other):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(min(16 << 10, before.st_size // 4)))
    if os.name != "nt":  # Elsewhere, the change time gives it away.
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def rename_over(path, other):
    shutil.copyfile(other, path.with_name("new")).replace(path)


def delete(path, other):
    path.unlink()


def delete_folder(path, other):
    shutil.rmtree(path.parent)


def truncate(path, other):
    os.truncate(path, path.stat().st_size // 2)


def copy_over(path, other):
    path.write_bytes(other.read_bytes())


def add_beside(path, other):
    path.with_name("generation_config.json").write_text('{"repetition_penalty": 5}')


IN_PLACE = [zero_some, truncate, copy_over]
DAMAGE = st.tuples(
    st.sampled_from([delete, delete_folder, rename_over, add_beside, *IN_PLACE]),
    st.integers(0, 1000),
)


def damage(cache, stand_ins, kind, number):
    """Damage one file of the cache, and return whether that wrote to weights in place.

    Any replacement is taken from `stand_ins`, the files of another model's cache.
    """
    paths = sorted((p for p in cache.rglob("*") if p.is_file()), key=lambda p: (p.name, p))
    paths += [path for path in paths if path.suffix in (".data", ".weights")] * 2
    if not paths:
        return False
    path = paths[number % len(paths)]
    with suppress(PermissionError):  # Windows refuses much of this to a file that is in use.
        kind(path, stand_ins.get(path.name, stand_ins["config.json"]))
    return kind in IN_PLACE and path.suffix in (".data", ".weights")


@pytest.mark.parametrize(
    ("checkpoint", "images", "examples"),
    [(TEXT, None, EXAMPLES), (WITH_IMAGES, [PICTURE], EXAMPLES // 4)],
    ids=["text", "images"],
)
def test_no_damage_to_the_cache_changes_an_answer(
    cache, tmp_path, monkeypatch, checkpoint, images, examples
):
    with monkeypatch.context() as patch:
        patch.setenv("GENLOOP_CACHE", str(tmp_path / "other"))
        fresh_model(DATA / "families" / "qwen2").close()
    stand_ins = {path.name: path for path in (tmp_path / "other").rglob("*") if path.is_file()}
    with fresh_model(checkpoint) as model:
        expected = answer(model, images=images)

    # Each example starts from what the last one left, so damage adds up.
    @settings(max_examples=examples)
    @given(st.lists(DAMAGE, max_size=2), st.lists(DAMAGE, min_size=1, max_size=2))
    def check(before, after):
        for harm in before:
            damage(cache, stand_ins, *harm)
        with fresh_model(checkpoint) as model:
            wrote_to_weights = [damage(cache, stand_ins, *harm) for harm in after]
            try:
                assert answer(model, images=images) == expected
            except genloop.ModelError as error:
                assert any(wrote_to_weights)
                assert "was written to" in str(error)

    check()
    with fresh_model(checkpoint) as model:
        assert answer(model, images=images) == expected


@pytest.mark.parametrize(
    ("name", "kind"),
    [("chat_template.jinja", delete), ("model.onnx.data", zero_some), ("model.onnx", add_beside)],
)
def test_a_damaged_conversion_is_made_again(cache, name, kind):
    with fresh_model(TEXT) as model:
        expected, folder = answer(model), conversion_in(cache)
    kind(folder / name, None)
    with fresh_model(TEXT) as model:
        assert (answer(model), folder.exists()) == (expected, False)


def test_weights_are_read_again_only_when_their_file_was_touched(cache, monkeypatch):
    fresh_model(TEXT).close()
    folder = conversion_in(cache)
    read, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(
        hashlib, "file_digest", lambda file, kind: read.append(file.name) or file_digest(file, kind)
    )
    fresh_model(TEXT).close()
    assert read == []
    rename_over(folder / "model.onnx.data", folder / "model.onnx.data")  # As from a backup.
    for _ in range(2):
        fresh_model(TEXT).close()
        assert conversion_in(cache) == folder
    assert read == [str(folder / "model.onnx.data")]


def test_graphs_that_no_longer_name_their_package_are_made_again(cache):
    fresh_model("gemma2-oga-gqa").close()
    for pattern in ("graphs/*/package", "graphs/*/*/graphs.bin"):
        truncate(next(cache.glob(pattern)), None)
    check_case(fresh_model("gemma2-oga-gqa"), cases("gemma2-oga-gqa")["short"])


def test_a_memo_does_not_pass_for_another(cache):
    memoise_on_disk("one", lambda: b"1")
    [first] = (cache / "memos").iterdir()
    memoise_on_disk("two", lambda: b"2")
    [second] = set((cache / "memos").iterdir()) - {first}
    shutil.copyfile(second, first)
    assert memoise_on_disk("one", lambda: b"again") == b"again"


def test_a_change_to_any_source_file_changes_the_fingerprint(tmp_path):
    """Cached plans and memos are stored under the fingerprint of genloop's code."""
    (tmp_path / "planning" / "rewrite").mkdir(parents=True)
    seen = {source_fingerprint(tmp_path, "**/*.py")}
    for name, text in (("files.py", "a"), ("planning/rewrite/rows.py", "b"), ("files.py", "c")):
        (tmp_path / name).write_text(text)
        seen.add(source_fingerprint(tmp_path, "**/*.py"))
    assert len(seen) == 4


@posix_only
def test_a_loaded_package_outlives_the_replacement_of_its_weights(tmp_path):
    """The vision encoder, and the decoder for images, are loaded only by the first image."""
    folder = copy_package("moe-split-attention", tmp_path / "model")
    with fresh_model(folder) as model:
        for path in folder.rglob("*.data"):
            (-np.fromfile(path, np.float32)).tofile(tmp_path / "tuned")
            (tmp_path / "tuned").replace(path)
        check_case(model, cases("moe-split-attention")["image"])


@posix_only
def test_a_loaded_model_outlives_the_cache_and_mixed_traffic_loads_nothing_twice(
    cache, tmp_path, monkeypatch
):
    model, loaded, session = fresh_model(WITH_IMAGES), [], Device.create_session
    shutil.rmtree(cache)
    monkeypatch.setattr(
        Device, "create_session", lambda *a, **k: loaded.append(a[1].content) or session(*a, **k)
    )
    answers = [[answer(model, images=[PICTURE])[1], answer(model)[1]] for _ in range(3)]
    assert answers == answers[:1] * 3
    assert 0 < len(loaded) == len(set(loaded))
    (generator := model.generator()).append([5, 6, 7])
    generator.save(tmp_path / "saved")
    assert fresh_model(WITH_IMAGES).restore(tmp_path / "saved").step() is not None


@posix_only
def test_weights_that_are_written_to_are_refused_and_a_chat_can_still_be_saved(tmp_path):
    folder = copy_package("gemma2-oga-gqa", tmp_path / "model")
    chat = fresh_model(folder).chat()
    chat.send("hi", max_new_tokens=2)
    os.truncate(folder / "model.onnx.data", 0)  # Reading its mapping now would kill the process.
    with pytest.raises(genloop.ModelError, match="model.onnx.data was written to"):
        chat.send("again", max_new_tokens=2)
    chat.save(tmp_path / "chat")
    with pytest.warns(genloop.GenloopWarning, match="files changed"):
        assert (
            fresh_model("gemma2-oga-gqa").restore_chat(tmp_path / "chat").messages == chat.messages
        )


def test_a_file_that_goes_during_a_load_is_not_taken_for_absent(tmp_path, monkeypatch):
    folder, read = copy_package("gemma2-oga-gqa", tmp_path / "model"), graph_cache.load_or_build

    def read_and_delete(*arguments):
        (folder / "chat_template.jinja").unlink(missing_ok=True)
        return read(*arguments)

    monkeypatch.setattr(graph_cache, "load_or_build", read_and_delete)
    with pytest.raises(genloop.ModelError, match="changed while"):
        fresh_model(folder)


KILLED_WRITE = """
import os, sys
from pathlib import Path
from genloop_models.files import atomic_path
with atomic_path(Path(sys.argv[1])) as scratch:
    scratch.write_text("half")
    os._exit(9)
"""


def test_a_killed_write_is_cleared_by_the_next_and_a_running_one_is_not(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_WRITE, tmp_path / "chat-1"], check=False)
    assert len(list(tmp_path.glob(".chat-1.*.part"))) == 1
    (tmp_path / ".chat-2.0123abcd.part").write_text("as genloop 0.1 left it")
    (tmp_path / ".film.0123abcd.part").write_text("another program's")
    with atomic_path(tmp_path / "chat-2") as outer:
        outer.write_text("last")
        with atomic_path(tmp_path / "chat-2") as inner:
            inner.write_text("first")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".film.0123abcd.part", "chat-2"]
    assert (tmp_path / "chat-2").read_text() == "last"


FORK = """
import asyncio, os, signal, sys, threading
import genloop
from genloop.api.model import runtime_of
model = genloop.load(sys.argv[1], provider="cpu", threads=2)
expected = model.generate("hi", max_new_tokens=3).token_ids
asyncio.run(model.agenerate("hi", max_new_tokens=1))
stream, in_step, forked = model.stream("hi"), threading.Event(), threading.Event()

def step():
    with runtime_of(model).engine.lock:
        in_step.set()
        forked.wait()

threading.Thread(target=step).start()
in_step.wait()
if child := os.fork():
    forked.set()
    assert os.waitpid(child, 0)[1] == 0
else:
    signal.alarm(60)
    awaited = lambda: asyncio.run(model.agenerate("hi"))
    for use in (lambda: model.generate("hi"), lambda: next(stream), model.generator, awaited):
        try:
            use()
        except genloop.GenloopError as error:
            print(error)
    model.close()
    model = genloop.load(sys.argv[1], provider="cpu", threads=2)
assert model.generate("hi", max_new_tokens=3).token_ids == expected
"""


@posix_only
def test_a_forked_child_is_told_to_load_its_own_model_and_can():
    fresh_model("gemma2-oga-gqa").close()  # The subprocess then finds its plan in the cache.
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    command = [sys.executable, "-c", FORK, DATA / "packages" / "gemma2-oga-gqa"]
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (ran.returncode, ran.stdout.count("loaded before a fork")) == (0, 4), ran.stderr
