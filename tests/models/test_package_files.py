"""Packages as users really have them, and as an attacker might make them."""

import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

import genloop
from derived import edited_graph
from genloop.api.model import runtime_of
from genloop_models.graph.file import load_graph
from genloop_models.package.package import read_package
from support import DATA, cases, check_case, copy_package, edit_json, fresh_model, package

NAME = "gemma2-oga-gqa"
TEXT_FILES = ["genai_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]


@pytest.fixture
def folder(tmp_path):
    return copy_package(NAME, tmp_path / "my model ü 模型")


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    return copy_package(NAME, tmp_path_factory.mktemp("shared") / "my model ü 模型")


@pytest.fixture
def configurable(shared_folder):
    """A package whose text files a test may edit. Its graph stays, so it is planned only once."""
    for name in ("config.json", "generation_config.json"):
        (shared_folder / name).unlink(missing_ok=True)
    for name in TEXT_FILES:
        shutil.copyfile(package(NAME) / name, shared_folder / name)
    return shared_folder


def check_chat(folder):
    model, case = fresh_model(folder), cases(NAME)["chat"]
    result = model.generate(case["messages"], max_new_tokens=48, temperature=0)
    assert result.token_ids == case["generated_ids"]
    return model


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_text_files_in_any_usual_encoding_with_windows_line_ends(configurable, encoding):
    for path in (configurable / name for name in TEXT_FILES):
        path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    check_chat(configurable)


def test_unknown_keys_and_nulls_warn_and_take_defaults(configurable):
    edit_json(
        configurable / "genai_config.json", lambda c: c["search"].update(colour="red", top_k=None)
    )
    with pytest.warns(genloop.GenloopWarning) as warned:
        check_chat(configurable)
    assert sorted("colour" in str(w.message) for w in warned) == [False, True]
    assert any("'search.top_k' is null" in str(w.message) for w in warned)


@pytest.mark.parametrize("text", ['{"model": {},}', '{\n// note\n"model": {}}'])
def test_bad_json_is_located(configurable, text):
    (configurable / "genai_config.json").write_text(text)
    with pytest.raises(genloop.ModelError, match=r"genai_config.json is not valid JSON.*line \d"):
        fresh_model(configurable)


def test_a_wrong_type_names_its_key(configurable):
    edit_json(
        configurable / "genai_config.json", lambda c: c["model"].update(context_length="long")
    )
    with pytest.raises(genloop.ModelError, match="model.context_length is .* a whole number"):
        fresh_model(configurable)


def test_a_sliding_window_with_only_its_size_works(configurable):
    window = {"sliding_window": {"window_size": 16}}
    edit_json(configurable / "genai_config.json", lambda c: c["model"]["decoder"].update(window))
    check_chat(configurable)


def test_missing_end_and_padding_ids_are_recovered_from_the_tokenizer(configurable):
    edit_json(
        configurable / "genai_config.json",
        lambda c: [c["model"].pop(f"{k}_token_id") for k in ("eos", "pad")],
    )
    assert runtime_of(check_chat(configurable)).stop_ids == {1, 50, 106}


def test_stop_ids_are_the_union_of_every_file(configurable):
    (configurable / "generation_config.json").write_text('{"eos_token_id": 7}')
    (configurable / "config.json").write_text('{"text_config": {"eos_token_id": [8]}}')
    assert runtime_of(fresh_model(configurable)).stop_ids == {1, 7, 8, 50, 106}


def test_sampling_defaults_come_from_generation_config_first(configurable):
    (configurable / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.6}')
    defaults = runtime_of(fresh_model(configurable)).defaults
    assert (defaults.temperature, defaults.top_k) == (0.6, 50)


def test_memory_does_not_follow_max_length(configurable):
    def held(length):
        edit_json(
            configurable / "genai_config.json", lambda c: c["search"].update(max_length=length)
        )
        edit_json(
            configurable / "genai_config.json", lambda c: c["model"].update(context_length=length)
        )
        model = fresh_model(configurable, prefill_chunk=64)
        assert model.context_length == length  # The graph's rotary tables allow 2,048 at most.
        return check_case(model, cases(NAME)["short"]).cache.stats().nbytes

    assert held(2048) == held(512)


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", "tokenizer.json"])
def test_a_damaged_file_is_named_with_its_cause(folder, name):
    fresh_model(folder).close()  # What was cached for the intact package must not hide the damage.
    data = (folder / name).read_bytes()
    for damaged, cause in (
        (data[: len(data) // 2], "truncated|not a tokenizer"),
        (b"", "truncated|not a tokenizer"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
    ):
        (folder / name).write_bytes(damaged)
        with pytest.raises(genloop.ModelError, match=f"{name} is.*({cause})"):
            fresh_model(folder)


def test_missing_things_are_named(folder, tmp_path):
    (folder / "model.onnx.data").unlink()
    for source, message in (
        (folder, r"model.onnx.data is missing"),
        (tmp_path, "holds no model"),
        (tmp_path / "absent", "does not exist"),
        (folder / "tokenizer.json", "not a .onnx or .gguf file"),
    ):
        with pytest.raises(genloop.ModelError, match=message):
            fresh_model(source)


def test_a_tokenizer_from_a_larger_model_is_refused(configurable):
    more = {f"extra{index}": index for index in range(512, 600)}
    edit_json(
        configurable / "tokenizer.json", lambda tokenizer: tokenizer["model"]["vocab"].update(more)
    )
    with pytest.raises(
        genloop.ModelError, match=r"tokenizer.json has 600 tokens and the model 512"
    ):
        fresh_model(configurable)


def test_without_a_tokenizer_ids_still_work(configurable):
    (configurable / "tokenizer.json").unlink()
    model, case = fresh_model(configurable), cases(NAME)["short"]
    assert model.generate(case["prompt_ids"], max_new_tokens=48).token_ids == case["generated_ids"]
    with pytest.raises(genloop.ArgumentError, match="no tokenizer.json"):
        model.generate("hello")


@pytest.mark.parametrize("way", ["relative", "absolute", "link", "constant", "config"])
def test_a_package_cannot_read_outside_itself(folder, tmp_path, way):
    secret = tmp_path / "secret"
    secret.write_bytes((folder / "model.onnx.data").read_bytes())
    with edited_graph(folder / "model.onnx") as graph:
        tensor = next(tensor for tensor in graph.initializer if tensor.external_data)
        if way == "constant":
            graph.node.append(helper.make_node("Constant", [], ["leak"], value=tensor))
            tensor = graph.node[-1].attribute[0].t
        if way in ("relative", "absolute", "constant"):
            assert tensor.data_location == TensorProto.EXTERNAL
            tensor.external_data[0].value = str(secret) if way == "absolute" else "../secret"
    if way == "link":
        if os.name == "nt":
            pytest.skip("links need privileges on Windows")
        (folder / "model.onnx.data").unlink()
        (folder / "model.onnx.data").symlink_to(secret)
    if way == "config":
        edit_json(
            folder / "genai_config.json",
            lambda c: c["model"]["decoder"].update(filename="../secret"),
        )
    with pytest.raises(genloop.ModelError, match="outside the package"):
        fresh_model(folder)


@pytest.mark.parametrize("depth", [0, 1, 3])
@pytest.mark.parametrize("place", ["graph", "function", "default"])
@pytest.mark.parametrize("nesting", ["branch", "list"])
def test_a_nested_tensor_cannot_read_outside_the_package(tmp_path, nesting, place, depth):
    tensor = TensorProto(data_type=TensorProto.FLOAT, dims=[1], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="../secret")
    node = helper.make_node("Constant", [], ["leak"], value=tensor)
    for _ in range(depth):
        inner = helper.make_graph([node], "inner", [], [])
        node = helper.make_node("If", [], [], body=inner if nesting == "branch" else [inner])
    output = helper.make_tensor_value_info("leak", TensorProto.FLOAT, [1])
    model = helper.make_model(helper.make_graph([], "outer", [], [output]))
    if place == "default":  # The default value of a function's attribute.
        model.functions.add().attribute_proto.extend(node.attribute)
    else:
        (model.graph if place == "graph" else model.functions.add()).node.append(node)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(genloop.ModelError, match="outside the package"):
        load_graph(tmp_path, "model.onnx")


@pytest.mark.parametrize("command", ["generate", "inspect"])
@pytest.mark.parametrize("named", ["weights", "decoder", "embedding", "speech", "shard", "base"])
def test_a_file_on_another_host_is_refused_unread(
    cli, folder, tmp_path, remote_lookups, named, command
):
    remote, symptom = "//host.invalid/share/x", "outside the package"
    if named == "weights":
        with edited_graph(folder / "model.onnx") as graph:
            tensor = next(tensor for tensor in graph.initializer if tensor.external_data)
            tensor.external_data[0].value = remote
    elif named == "shard":
        folder = copy_package(DATA / "families" / "llama-narrow", tmp_path / "checkpoint")
        (folder / "model.safetensors").rename(folder / "part.safetensors")
        index = json.dumps({"weight_map": {"tensor": remote}})
        (folder / "model.safetensors.index.json").write_text(index)
    elif named == "base":
        folder = copy_package(DATA / "adapters" / "dense-lora", tmp_path / "adapter")
        edit_json(
            folder / "adapter_config.json", lambda c: c.update(base_model_name_or_path=remote)
        )
        symptom = "Give the base as the model"
    else:
        changes = {"type": "gemma4", named: {"filename": remote}}
        edit_json(folder / "genai_config.json", lambda c: c["model"].update(changes))
    status, _, notes = cli(command, "--model", folder, stdin=b"hi")
    assert (status, symptom in notes, remote_lookups) == (1, True, []), notes


def test_a_package_on_another_drive_than_the_cache_runs_with_a_warning(folder, monkeypatch):
    if not (drive := os.environ.get("GENLOOP_TEST_OTHER_DRIVE")):
        pytest.skip("GENLOOP_TEST_OTHER_DRIVE names no folder on a second Windows drive")
    monkeypatch.setenv("GENLOOP_CACHE", drive)
    with pytest.warns(genloop.GenloopWarning, match="steps are slower.*on one drive"):
        check_chat(folder).close()
    assert list(Path(drive).rglob("*.weights")) == []


@pytest.mark.parametrize(
    "key", ["custom_ops_library", "enable_profiling", "session.optimized_model_filepath"]
)
def test_a_package_cannot_name_libraries_or_files_to_write(configurable, tmp_path, key):
    edit_json(
        configurable / "genai_config.json",
        lambda c: c["model"]["decoder"]["session_options"].update({key: str(tmp_path / "x")}),
    )
    with pytest.warns(genloop.GenloopWarning, match=f"{key}' is ignored"):
        check_chat(configurable).close()
    assert list(tmp_path.iterdir()) == []


def test_a_draft_model_in_the_configuration_gets_a_warning(configurable):
    edit_json(
        configurable / "genai_config.json", lambda c: c["model"].update(draft={"filename": "d"})
    )
    with pytest.warns(genloop.GenloopWarning, match="'model.draft' is ignored"):
        check_chat(configurable).close()


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=4,
)


def paths_in(value, prefix=()):
    items = value.items() if isinstance(value, dict) else ()
    return [
        path for key, item in items for path in [(*prefix, key), *paths_in(item, (*prefix, key))]
    ]


CONFIG = (package("edge-split-gqa") / "genai_config.json").read_text()
EXTRA_PATHS = [("model", "decoder", "pipeline"), ("search", "min_p")]


@pytest.mark.filterwarnings("ignore::genloop.GenloopWarning")
@settings(max_examples=300)
@given(st.sampled_from(paths_in(json.loads(CONFIG)) + EXTRA_PATHS), JSON)
def test_any_value_in_the_config_is_read_or_refused_by_name(tmp_path_factory, path, value):
    config = parent = json.loads(CONFIG)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    folder = tmp_path_factory.getbasetemp() / "fuzzed-config"
    folder.mkdir(exist_ok=True)
    (folder / "genai_config.json").write_text(json.dumps(config))
    try:
        assert isinstance(read_package(folder).graphs.decoder, str)
    except genloop.ModelError as error:
        assert path[-1] in str(error)


GRAPH = (package(NAME) / "model.onnx").read_bytes()


@settings(max_examples=100)
@given(st.integers(0, len(GRAPH) - 1), st.integers(0, 255))
def test_any_changed_byte_in_a_graph_is_read_or_refused_by_name(tmp_path_factory, at, byte):
    folder = tmp_path_factory.getbasetemp() / "fuzzed-graph"
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(GRAPH[:at] + bytes([byte]) + GRAPH[at + 1 :])
    try:
        assert load_graph(folder, "model.onnx", require_weights=False).model.graph.outputs
    except genloop.ModelError as error:
        assert str(folder) in str(error)
