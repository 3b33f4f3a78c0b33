"""Rewrites happen where their pattern is proved, and nowhere else."""

import json
import os
import shutil
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import genloop
from derived import attention_nodes, constant, edited_graph, rename, set_attribute
from genloop.api.model import runtime_of
from genloop.providers.table import PROVIDERS
from genloop.runtime.loading import LoadOptions
from genloop_models.package.package import read_package
from genloop_models.planning import planner
from genloop_models.planning.cache import prepare_model
from genloop_models.planning.prepared import PlanOptions
from genloop_models.store import graphs as graph_cache
from support import (
    DATA,
    assert_close,
    cases,
    check_case,
    cold_logits,
    copy_package,
    edit_json,
    fresh_model,
    package,
    random_tokens,
)

CPU = PROVIDERS["cpu"].capabilities
SPLIT_PACKAGES = ["edge-split-gqa", "edge-split-attention", "moe-split-attention"]
WORKLOADS = Path(__file__).parents[2] / "benchmarks" / "workloads"


def plan_of(folder, target=CPU, **settings):
    return planner.make_plan(
        read_package(folder), PlanOptions(target, **settings), has_weights=False
    ).plan


def check_against_unmodified(folder, reference=None, **options):
    model, tokens = fresh_model(folder, prefill_chunk=7, **options), random_tokens(70)
    generator = model.generator()
    generator.append(tokens[:-1])
    generator.append(tokens[-1:])
    assert_close(generator.logits(), cold_logits(reference or folder, tokens))
    return runtime_of(model).plan


def test_shapes_windows_and_donors_are_read_from_the_graph():
    layers = plan_of(package("edge-split-attention")).layers
    assert [layer.window for layer in layers] == [16, 16, None] * 3
    assert [layer.head_size for layer in layers] == [16, 16, 32] * 3
    assert [layer.donor for layer in layers] == [None] * 6 + [4, 4, 5]
    static = plan_of(package("moe-static-gqa")).layers[4:]
    assert [(layer.kv_heads, layer.head_size) for layer in static] == [(2, 16), (1, 32)]


def test_a_graph_is_planned_without_its_weights():
    plan = plan_of(WORKLOADS / "gpu-attention", PROVIDERS["cuda"].capabilities)
    assert [(group.update, group.window, len(group.tensors)) for group in plan.groups] == [
        ("inplace", 1024, 50),
        ("inplace", None, 10),
    ]
    assert plan.programs["decoder"].capturable
    assert plan.programs["decoder"].logit_rows == "wanted"


def test_weights_inside_a_graph_file_stay_there(tmp_path):
    folder = copy_package("moe-attention", tmp_path / "model")
    onnx.save(onnx.load(folder / "model.onnx"), folder / "model.onnx")
    (folder / "model.onnx.data").unlink()
    graph = prepare_model(
        read_package(folder), PlanOptions(replace(CPU, max_merged_projection_bytes=0))
    ).graphs["decoder"]
    assert len(graph.content) < (folder / "model.onnx").stat().st_size / 2
    check_case(fresh_model(folder), cases("moe-attention")["window_x5"])


@pytest.mark.parametrize(
    ("name", "provider"),
    [
        *product(SPLIT_PACKAGES, ["cuda", "webgpu", "hip"]),
        *product(["gemma2-oga-gqa"], ["cuda", "webgpu"]),
    ],
)
def test_the_forms_chosen_for_other_providers_are_right_on_the_cpu(name, provider, monkeypatch):
    """The plan keeps the provider's rules, so the load also fails if the graph breaks one."""
    options = PlanOptions(PROVIDERS[provider].capabilities)
    monkeypatch.setattr(LoadOptions, "plan_options", lambda *_: options)
    model = fresh_model(name, cache_mode="inplace")
    for case in cases(name).values():
        check_case(model, case)


def test_a_softcap_that_hip_would_ignore_is_a_problem_in_every_layer():
    plan = plan_of(package("gemma2-oga-gqa"), PROVIDERS["hip"].capabilities)
    assert len(plan.problems) == len(plan.layers) == 4
    assert all("softcap=50.0" in problem for problem in plan.problems)


def test_names_play_no_part(tmp_path):
    folder = copy_package("moe-attention", tmp_path / "model")
    with edited_graph(folder / "model.onnx") as graph:
        del graph.value_info[:]
        outputs = {value.name for value in graph.output}
        names = [name for node in graph.node for name in node.output if name not in outputs]
        new = {name: f"v{index}" for index, name in enumerate(names)}
        for node in graph.node:
            node.name = ""
            node.input[:], node.output[:] = (
                [new.get(n, n) for n in side] for side in (node.input, node.output)
            )
    edit_json(folder / "genai_config.json", lambda config: config["model"].update(type="decoder"))
    assert [group.window for group in check_against_unmodified(folder).groups] == [16, None]


def change_node(op_type, change):
    def edit(graph):
        change(graph, next(node for node in graph.node if node.op_type == op_type))

    return edit


def spoil_two_layers(graph):
    """Read the first layer's past outside attention, and give the second an unknown attribute."""
    set_attribute(attention_nodes(graph)[1], "softmax_precision", 1)
    rename(graph, "logits", "plain")
    graph.node.extend(
        [
            helper.make_node("Shape", ["past_key_values.0.key"], ["rows"], start=2, end=3),
            helper.make_node("Cast", ["rows"], ["count"], to=1),
            helper.make_node("Mul", ["count", constant(graph, "nil", np.float32(0))], ["zero"]),
            helper.make_node("Add", ["plain", "zero"], ["logits"]),
        ]
    )


def soften_mask(graph, where):
    where.input[2] = constant(graph, "soft", np.float32(-3))


def widen_window(graph, less):
    less.op_type = "LessOrEqual"


@pytest.mark.parametrize(
    ("edit", "reasons"),
    [
        (change_node("Less", widen_window), ["mask"] * 5),
        (change_node("Where", soften_mask), ["mask"] * 5),
        (spoil_two_layers, ["read outside attention", "softmax_precision"]),
    ],
)
def test_a_layer_that_is_not_proved_runs_as_exported(tmp_path, edit, reasons):
    folder = copy_package("moe-attention", tmp_path / "model")
    with edited_graph(folder / "model.onnx") as graph:
        edit(graph)
    plan = check_against_unmodified(folder)
    untouched = [layer for layer in plan.layers if not layer.rewrites]
    for layer, reason in zip(untouched, reasons, strict=True):
        assert reason in layer.reason
        group = plan.groups[layer.group]
        assert (group.update, group.retention) == ("swap", "full")
    with pytest.raises(genloop.ArgumentError, match=f"'inplace'.*layer 0.*{reasons[0]}"):
        fresh_model(folder, cache_mode="inplace")


def test_an_unrecognised_graph_is_not_touched(cli):
    facts = json.loads(cli("inspect", package("llama-optimum"), "--json")[1])
    assert facts["rewrites"] == []
    assert {layer["update"] for layer in facts["layers"]} == {"swap"}
    assert all("not an Attention" in layer["reason"] for layer in facts["layers"])


@pytest.mark.parametrize("mode", ["inplace", "swap"])
@pytest.mark.parametrize("change", ["windows", "interleaved", "sink"])
def test_other_uses_of_gqa_survive_hoisting(tmp_path, change, mode):
    folder = copy_package("gemma2-oga-gqa", tmp_path / "model")
    with edited_graph(folder / "model.onnx") as graph:
        for node, window in zip(attention_nodes(graph), (1, 5, 33, -1), strict=True):
            if change == "windows":
                set_attribute(node, "local_window_size", window)
            elif change == "interleaved":
                set_attribute(node, "rotary_interleaved", 1)
            else:
                node.input[11] = constant(graph, f"sink{window}", np.float32([1, 0, -1, 2]))
    assert all(layer.rewrites for layer in check_against_unmodified(folder, cache_mode=mode).layers)


def test_a_gemma_4_graph_with_no_window_is_refused(tmp_path):
    folder = copy_package("moe-gqa", tmp_path / "model")
    with edited_graph(folder / "model.onnx") as graph:
        for node in attention_nodes(graph):
            set_attribute(node, "local_window_size", None)
    for rewrite in (True, True, False):  # A second load must not find it in the cache.
        with pytest.raises(genloop.ModelError, match="no sliding window"):
            fresh_model(folder, rewrite=rewrite)


def test_cached_graphs_and_merged_weights_are_never_stale(tmp_path, monkeypatch):
    monkeypatch.setenv("GENLOOP_CACHE", str(cache := tmp_path / "cache"))
    folder = copy_package("gemma2-oga-gqa", tmp_path / "model")
    assert any(
        "projections merged" in rewrite for rewrite in check_against_unmodified(folder).rewrites
    )
    with monkeypatch.context() as patch:
        patch.setattr(planner, "make_plan", None)
        fresh_model(folder)

    data, stat = folder / "model.onnx.data", (folder / "model.onnx.data").stat()
    data.write_bytes((np.frombuffer(data.read_bytes(), np.float32) * np.float32(0.9)).tobytes())
    os.utime(data, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    changed = copy_package(folder, tmp_path / "changed")
    check_against_unmodified(folder, changed)
    assert len(list(cache.rglob("*.weights"))) == 1

    for pattern in ("*.weights", "graphs.bin"):
        for path in cache.rglob(pattern):
            path.write_bytes(bytes(path.stat().st_size))
        check_against_unmodified(folder, changed)
    shutil.rmtree(folder)
    fresh_model("llama-optimum")
    assert not list(cache.rglob("*.weights"))


def test_an_upgrade_leaves_no_merged_weights_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("GENLOOP_CACHE", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(graph_cache, "code_fingerprint", lambda: "an older version")
        fresh_model("gemma2-oga-gqa", cache_mode="inplace")  # Its options are not today's either.
    (old,) = tmp_path.rglob("*.weights")
    fresh_model("gemma2-oga-gqa")
    (new,) = tmp_path.rglob("*.weights")
    fresh_model("gemma2-oga-gqa", cache_mode="inplace")
    assert (old.exists(), new.exists()) == (False, True)


def test_a_cache_folder_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GENLOOP_CACHE", str(tmp_path / "file" / "cache"))
    check_case(fresh_model("gemma2-oga-gqa"), cases("gemma2-oga-gqa")["short"])


def test_verify_fails_when_the_window_is_wrong_by_one(cli, tmp_path):
    assert cli("verify", package("moe-attention"))[0] == 0
    folder = copy_package("moe-attention", tmp_path / "model")
    with edited_graph(folder / "model.onnx") as graph:
        less = next(node for node in graph.node if node.op_type == "Less")
        graph.initializer.append(numpy_helper.from_array(np.int64(15), "narrower"))
        less.input[1] = "narrower"
    status, printed, _ = cli("verify", folder, "--reference", package("moe-attention"))
    assert (status, "FAIL" in printed) == (1, True)


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("name", ["gemma4-edge", "gemma4-moe"])
def test_verify_holds_quantised_packages_to_the_same_limit(cli, name, precision):
    status, printed, _ = cli("verify", DATA / "checkpoints" / name, "--precision", precision)
    assert (status, "limit 0.001" in printed) == (0, True)
