"""Each way in which a model can be named and laid out."""

import errno
import json
import os
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors
from onnx import TensorProto, helper

import genloop
from assistants import EDGE, check_drafts
from derived import (
    combined_cache,
    edited_graph,
    fixed_shape_pipeline,
    hub_snapshot,
    onnx_community,
    rename,
)
from genloop.api.model import runtime_of
from support import (
    DATA,
    assert_close,
    cases,
    check_case,
    cold_logits,
    copy_package,
    counting_tokens,
    edit_json,
    fresh_model,
    package,
    random_tokens,
    shared_model,
    text_cases,
)

needs_links = pytest.mark.skipif(os.name == "nt", reason="links need privileges on Windows")


@pytest.mark.parametrize("graph", ["edge-split-gqa/decoder/model.onnx", "llama-optimum/model.onnx"])
def test_a_graph_file_finds_its_package(graph):
    check_case(fresh_model(package(graph)), cases(graph.split("/")[0])["short"])


def test_the_onnx_community_layout_and_its_variants(tmp_path):
    folder, case = onnx_community(tmp_path / "model"), cases("edge-split-gqa")["window_x5"]
    model = fresh_model(folder, prefill_chunk=7, cache_mode="inplace")
    check_case(model, case)
    assert model.score(case["prompt_ids"]).perplexity == pytest.approx(
        shared_model("edge-split-gqa").score(case["prompt_ids"]).perplexity, rel=1e-4
    )
    for precision in ("int4", "q4"):
        generator = fresh_model(folder, precision=precision).generator()
        generator.append(case["prompt_ids"])
        assert_close(generator.logits(), 2 * case["prompt_logits"])
    with pytest.raises(genloop.ArgumentError, match=r"no 'int8' variant.*fp32, q4"):
        fresh_model(folder, precision="int8")


@pytest.mark.parametrize("as_list", [False, True])
def test_a_fixed_shape_pipeline(tmp_path, as_list):
    model = fresh_model(fixed_shape_pipeline(tmp_path / "model", as_list=as_list))
    assert (model.context_length, runtime_of(model).limits.chunk_size) == (140, 12)
    for case in text_cases("moe-gqa"):
        generator = check_case(model, case)
        generator.rewind(len(case["prompt_ids"]))
        assert_close(generator.logits(), case["prompt_logits"])
    # The last padded chunk would run past the cache's end.
    generator = model.generator()
    generator.append(random_tokens(139))
    assert_close(generator.logits(), cold_logits("moe-gqa", generator.tokens))
    assert (generator.step(), generator.finish_reason)[1] == "length"
    prompt = random_tokens(6) * 5
    drafted = model.generate(prompt, max_new_tokens=30, speculate=shared_model("moe-gqa"))
    assert (
        drafted.token_ids == shared_model("moe-gqa").generate(prompt, max_new_tokens=30).token_ids
    )


@pytest.mark.parametrize("name", sorted(path.name for path in (DATA / "checkpoints").iterdir()))
def test_a_checkpoint_is_converted_and_runs_in_place(name):
    folder = DATA / "checkpoints" / name
    model = fresh_model(folder, precision="fp32", prefill_chunk=7, cache_mode="inplace")
    assert {group.retention for group in runtime_of(model).plan.groups} == {"window", "full"}
    for case in cases(folder).values():
        check_case(model, case)


@needs_links
def test_a_read_only_hub_snapshot_is_left_untouched(tmp_path):
    snapshot = hub_snapshot(tmp_path / "Ünï 日本", "a/b", package("edge-split-attention"))

    def listing():
        return {path: path.lstat().st_mtime_ns for path in tmp_path.rglob("*")}

    for path in listing():
        path.chmod(0o555)
    before = listing()
    check_case(fresh_model(snapshot), cases("edge-split-attention")["image"])
    assert listing() == before
    for path in before:
        path.chmod(0o755)


def load_from_hub(name="some/model", **options):
    return genloop.load(name, provider="cpu", threads=1, **options)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Mock a Hub with one repository, `some/model`, whose files are those put in `hub.folder`."""
    state = SimpleNamespace(folder=tmp_path / "remote", listings=0, fetched=[], failure=None)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    root = tmp_path / "cache" / "models--some--model"

    def model_info(api, repository, revision, timeout):
        state.listings += 1
        if state.failure:
            raise state.failure
        files = (path for path in state.folder.rglob("*") if path.is_file())
        names = [path.relative_to(state.folder).as_posix() for path in files]
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in names])

    def download(repository, name, revision, local_files_only):
        target = root / "snapshots" / "c0ffee" / name
        if not local_files_only:
            state.fetched.append(name)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(state.folder / name, target)
            (root / "refs").mkdir(exist_ok=True)
            (root / "refs" / "main").write_text("c0ffee")
        return str(target)

    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return state


def test_only_the_chosen_variant_is_fetched_and_only_once(hub):
    onnx_community(hub.folder)
    load_from_hub(precision="int4")
    graphs = [name for name in hub.fetched if name.startswith("onnx/")]
    assert len(graphs) == 6
    assert all("_q4" in name for name in graphs)
    hub.listings, hub.fetched = 0, []
    load_from_hub(precision="int4")
    assert (hub.listings, hub.fetched) == (0, [])


def test_a_repository_of_several_packages_asks_which(hub):
    for name in ("cpu/small", "gpu"):
        copy_package("gemma2-oga-gqa", hub.folder / name)
    with pytest.raises(genloop.ModelError, match=r"several packages.*cpu/small"):
        load_from_hub()
    check_case(load_from_hub("some/model/cpu"), cases("gemma2-oga-gqa")["short"])
    assert not any(name.startswith("gpu") or "expected" in name for name in hub.fetched)


def test_an_unsupported_checkpoint_is_refused_before_its_weights_are_fetched(hub):
    shutil.copytree(DATA / "families" / "llama", hub.folder)
    edit_json(hub.folder / "config.json", lambda config: config.update(model_type="novel"))
    with pytest.raises(genloop.ModelError, match=r"'novel'.*llama"):
        load_from_hub()
    assert "model.safetensors" not in hub.fetched


@pytest.mark.parametrize("name", ["edge", "edge-mobius"])
def test_an_assistant_is_fetched_as_a_drafter_and_never_as_a_model(hub, name):
    shutil.copytree(DATA / "assistants" / name, hub.folder)
    with pytest.raises(genloop.ModelError, match="is a Gemma 4 assistant"):
        load_from_hub()
    assert hub.fetched == ["config.json"]
    with fresh_model("edge-split-gqa", drafter="some/model") as model:
        assert check_drafts(model, EDGE, "window", steps=4) > 0.9


def hub_error(kind):
    response = SimpleNamespace(headers={}, request=None, status_code=403)
    return kind("refused", response=response)


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (hub_error(hub_errors.GatedRepoError), "is gated.*HF_TOKEN"),
        (hub_error(hub_errors.RepositoryNotFoundError), "was not found"),
        (ConnectionError("no route"), "cannot be reached.*no route"),
        (OSError(errno.ENOSPC, "No space left"), "the disk is full"),
    ],
)
def test_a_failed_download_names_its_cause(hub, failure, message):
    hub.failure = failure
    with pytest.raises(genloop.ModelError, match=message):
        load_from_hub()


@needs_links
def test_what_another_tool_downloaded_loads_with_no_network(hub, tmp_path):
    hub_snapshot(tmp_path / "cache", "some/model", package("moe-gqa"))
    hub.failure = ConnectionError()
    check_case(load_from_hub(), cases("moe-gqa")["short"])


def test_a_combined_cache(tmp_path):
    model, tokens = fresh_model(combined_cache(tmp_path / "m"), prefill_chunk=7), random_tokens(30)
    assert runtime_of(model).plan.layers[0].kv_heads == 2
    check_case(model, text_cases("llama-optimum")[0]).close()
    with model.generator() as generator:
        generator.append(tokens)
        generator.logits()
        generator.save(tmp_path / "saved")
    with model.restore(tmp_path / "saved") as restored, counting_tokens(model) as counts:
        restored.rewind(20)
        assert_close(restored.logits(), cold_logits("llama-optimum", tokens[:20]))
    assert counts == [1]


def test_a_count_of_logits_that_cuts_nothing_is_given_as_zero(tmp_path):
    with edited_graph(copy_package("llama-optimum", tmp_path / "m") / "model.onnx") as graph:
        graph.input.append(helper.make_tensor_value_info("onnx::Neg_67", TensorProto.INT64, []))
        rename(graph, "logits", "plain")
        graph.node.append(helper.make_node("Cast", ["onnx::Neg_67"], ["n"], to=TensorProto.FLOAT))
        graph.node.append(helper.make_node("Add", ["plain", "n"], ["logits"]))
    check_case(fresh_model(tmp_path / "m"), text_cases("llama-optimum")[0])


def test_a_truncated_gguf_file_is_named(tmp_path):
    (tmp_path / "model-Q4_0.gguf").write_bytes(b"GGUF")
    (tmp_path / "config.json").write_text("{}")
    for source in (tmp_path, tmp_path / "model-Q4_0.gguf"):
        with pytest.raises(genloop.ModelError, match=r"is truncated"):
            fresh_model(source)


def test_a_split_pipeline_is_refused_by_name(tmp_path):
    stages = [{name: {"filename": f"{name}.onnx"}} for name in ("embed", "layers", "head")]
    config = {"model": {"decoder": {"pipeline": stages}}}
    (tmp_path / "genai_config.json").write_text(json.dumps(config))
    with pytest.raises(
        genloop.ModelError, match=r"split pipeline.*embed, layers, head.*checkpoint"
    ):
        fresh_model(tmp_path)


@pytest.mark.parametrize("source", [package("moe-gqa"), DATA / "checkpoints" / "gemma4-dense"])
def test_whole_numbers_may_have_a_decimal_point(tmp_path, source):
    folder = copy_package(source, tmp_path / "model")
    for path in folder.glob("*config.json"):
        path.write_text(json.dumps(json.loads(path.read_text("utf-8"), parse_int=float)))
    model, original = fresh_model(folder, precision="fp32"), shared_model(source, precision="fp32")
    assert runtime_of(model).stop_ids == runtime_of(original).stop_ids
    check_case(model, text_cases(source)[0])
