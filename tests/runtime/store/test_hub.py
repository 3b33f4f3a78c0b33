"""Downloads, against a Hub on loopback and the real huggingface_hub."""

import json
import shutil
from unittest import mock

import huggingface_hub
import pytest

import genloop
from genloop.report.privacy import make_redactor
from genloop_models.capabilities import Capabilities
from genloop_models.source import hub as fetching
from genloop_models.source import hub_client, hub_records, opening
from genloop_models.source.opening import open_checkpoint, open_checkpoint_and_adapter, open_package
from sounds import MOBIUS
from support import DATA, cases, check_case, package

CHECKPOINT, ID = DATA / "families" / "llama-narrow", "some/model"
OTHER_TEMPLATE = {"chat_template.jinja": b"{{ messages[0].content }}"}


def opened(name=ID):
    return open_package(name, "fp32", Capabilities("cpu")).folder


def test_files_that_a_conversion_does_not_read_do_not_repeat_it(hub):
    hub.publish(ID, CHECKPOINT, {"vocab.json": b"{}"})
    first = opened()
    huggingface_hub.hf_hub_download(ID, "vocab.json")
    assert opened() == first
    commit = hub.publish(ID, CHECKPOINT, {"README.md": b"A new model card."})
    snapshot = huggingface_hub.snapshot_download(ID)
    assert open_checkpoint(ID).name == commit
    if (open_checkpoint(ID) / "config.json").is_symlink():  # Or else the commits share nothing.
        assert opened() == opened(snapshot) == first


def test_a_template_for_tools_is_downloaded_and_carried_into_the_package(hub):
    name = "additional_chat_templates/tool_use.jinja"
    hub.publish(ID, CHECKPOINT, {name: b"{{ tools }}"})
    assert (opened() / name).read_bytes() == b"{{ tools }}"


def test_a_model_stays_at_its_commit_until_it_is_pulled(hub, cache, cli):
    old = hub.publish(ID, CHECKPOINT)
    template = (opened() / "chat_template.jinja").read_bytes()
    hub.publish(ID, CHECKPOINT, OTHER_TEMPLATE)
    shutil.rmtree(cache)
    assert (opened() / "chat_template.jinja").read_bytes() == template
    status, _, notes = cli("pull", ID, "-p", "fp32", "--provider", "cpu")
    assert (status, f"genloop rm {ID}@{old}" in notes) == (0, True)
    assert cli("rm", f"{ID}@{old}", "--yes")[0] == 0
    hub.requests.clear()
    with genloop.load(ID, provider="cpu", precision="fp32") as model:
        assert model.decode(model.encode("Hello")) == "Hello"
    assert hub.requests == []


def test_only_asking_for_what_a_newer_commit_added_updates_a_model(hub):
    files = {path.name: path.read_bytes() for path in CHECKPOINT.iterdir()}
    old = hub.publish(ID, CHECKPOINT)
    assert open_checkpoint(ID).name == old
    new = hub.publish(ID, CHECKPOINT, {f"added/{name}": files[name] for name in files})
    with pytest.raises(genloop.ModelError, match="is no checkpoint"):
        open_checkpoint(f"{ID}/mistyped")
    assert open_checkpoint(ID).name == old
    with pytest.warns(genloop.GenloopWarning, match=f"{ID} is updated"):
        assert open_checkpoint(f"{ID}/added").parent.name == new
    hub.requests.clear()
    assert (open_checkpoint(f"{ID}/added").parent.name, hub.requests) == (new, [])


def as_the_release_left_it(left_out):
    """Imitate release 0.1, which did not download these files and wrote records of version 1."""
    for path, fetched in hub_records.all_records().items():
        for name in filter(left_out, fetched.names):
            (fetched.folder / name).unlink(missing_ok=True)
        names = [name for name in fetched.names if not left_out(name)]
        path.write_text(json.dumps([str(fetched.snapshot), fetched.prefix, names]))


def test_a_download_by_the_release_gains_its_adapter_and_keeps_its_commit(hub):
    base = DATA / "checkpoints" / "gemma4-dense"
    adapter = {p.name: p.read_bytes() for p in (DATA / "adapters" / "dense-lora").glob("adapter_*")}
    commit = hub.publish(ID, base, adapter)
    opened(), open_checkpoint(ID)
    as_the_release_left_it(lambda name: name in adapter)
    hub.publish(ID, base, adapter | OTHER_TEMPLATE)
    for _ in range(2):
        hub.requests.clear()
        folder, merged = open_checkpoint_and_adapter(ID, None)
        assert (folder.name, merged.name) == (commit, ID)
        assert open_package(ID, "fp32", Capabilities("cpu")).adapter == merged
    assert hub.requests == []


def test_a_package_with_an_adapter_is_refused_also_if_it_was_downloaded_before(hub):
    hub.publish(ID, package("gemma2-oga-gqa"), {"adapter_config.json": b"{}"})
    with mock.patch.object(opening, "_refuse_unmerged_adapter"):
        opened()
    for path in hub_records.all_records():
        path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.raises(genloop.ModelError, match="holds an adapter"):
        opened()


def test_a_download_by_the_release_opens_offline_and_later_gains_its_audio_encoder(hub):
    hub.publish(ID, MOBIUS)
    opened()
    as_the_release_left_it(lambda name: name.startswith("audio"))
    with mock.patch.object(hub_client, "_fetch_model_info", side_effect=TimeoutError):
        assert open_package(ID, "fp32", Capabilities("cpu")).graphs.audio is None
    assert open_package(ID, "fp32", Capabilities("cpu")).graphs.audio


def test_a_hub_that_never_answers_is_given_up_on(hub, cache, silence, cli):
    hub.publish(ID, CHECKPOINT)
    snapshot = open_checkpoint(ID)
    shutil.rmtree(cache)
    silence()
    assert open_checkpoint(ID) == snapshot
    with pytest.raises(genloop.ModelError, match="cannot be reached.*Timeout"):
        open_checkpoint("some/other")
    status, _, notes = cli("pull", ID, "--provider", "cpu")
    assert (status, "stays as it was downloaded" in notes) == (0, True)


def test_a_file_that_has_gone_from_a_download_is_fetched_again_or_missed(hub, silence):
    hub.publish(ID, CHECKPOINT)
    (template := open_checkpoint(ID) / "chat_template.jinja").unlink()
    assert open_checkpoint(ID) == template.parent
    template.unlink()
    silence()
    with pytest.raises(genloop.ModelError, match="chat_template.jinja has gone"):
        open_checkpoint(ID)


def test_an_unfinished_update_leaves_the_last_version_usable_offline(hub, silence):
    hub.publish(ID, CHECKPOINT)
    snapshot = open_checkpoint(ID)
    hub.publish(ID, CHECKPOINT, OTHER_TEMPLATE)
    assert fetching.update(ID) == f"{ID}@{snapshot.name}"
    silence()
    assert open_checkpoint(ID) == snapshot


def test_a_report_names_a_hub_id_only_once_it_is_downloaded(hub):
    hub.publish(ID, CHECKPOINT)
    assert make_redactor([ID], [], None).redact_text(f"{ID} failed") == "<model> failed"
    open_checkpoint(ID)
    assert make_redactor([ID], [], None).redact_text(f"{ID} failed") == f"{ID} failed"
    assert make_redactor([ID], [], "a/b").redact_text(f"a/b, {ID}") == "a/b, <model>"


def test_one_models_record_does_not_pass_for_anothers(hub, cache):
    hub.publish(ID, CHECKPOINT)
    hub.publish("some/other", CHECKPOINT, OTHER_TEMPLATE)
    snapshots = open_checkpoint(ID), open_checkpoint("some/other")
    shutil.copyfile(*(cache / "hub").iterdir())
    assert (open_checkpoint(ID), open_checkpoint("some/other")) == snapshots


def test_weights_in_the_store_that_repositories_share_are_read(hub, tmp_path):
    """huggingface_hub moves files downloaded through Xet to a shared store, and leaves links."""
    hub.publish(ID, package("gemma2-oga-gqa"))
    link = opened() / "model.onnx.data"
    if not link.is_symlink():
        pytest.skip("the Hub's cache has no links here")
    (store := tmp_path / "hf" / "hub" / "blobs" / "ab").mkdir(parents=True)
    blob = link.resolve()
    blob.symlink_to(blob.rename(store / ("ab" * 32)))
    check_case(genloop.load(ID, provider="cpu"), cases("gemma2-oga-gqa")["short"])
