"""Builds packages in layouts that the test data lacks, by editing the packages that it has."""

import json
import shutil
from contextlib import contextmanager

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from support import DATA, copy_package, edit_json, package


@contextmanager
def edited_graph(path, saved_as=None):
    model = onnx.load(path, load_external_data=False)
    yield model.graph
    (saved_as or path).write_bytes(model.SerializeToString())


def set_attribute(node, name, value):
    kept = [attribute for attribute in node.attribute if attribute.name != name]
    del node.attribute[:]
    node.attribute.extend([*kept, *([] if value is None else [helper.make_attribute(name, value)])])


def attention_nodes(graph):
    return [node for node in graph.node if node.op_type.endswith("Attention")]


def rename(graph, old, new):
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        node.output[:] = [new if name == old else name for name in node.output]


def constant(graph, name, values):
    graph.initializer.append(numpy_helper.from_array(np.array(values), name))
    return name


def fixed_shape_pipeline(folder, name="moe-gqa", chunk=12, length=140, as_list=False):
    """Make a package in AMD's layout: a prefill and a decode graph, with every size fixed."""
    copy_package(name, folder)
    for stage, tokens in (("prefill", chunk), ("decode", 1)):
        with edited_graph(folder / "model.onnx", folder / f"{stage}.onnx") as graph:
            del graph.value_info[:]
            for value in (*graph.input, *graph.output):
                dims = value.type.tensor_type.shape.dim
                dims[0].dim_value = 1
                is_long = len(dims) == 4 or value.name == "attention_mask"
                dims[2 if len(dims) == 4 else 1].dim_value = length if is_long else tokens
    (folder / "model.onnx").unlink()
    stages = {
        "prefill": {"filename": "prefill.onnx", "run_on_prompt": True, "run_on_token_gen": False},
        "decode": {"filename": "decode.onnx", "run_on_prompt": False, "run_on_token_gen": True},
    }

    def configure(config):
        decoder = config["model"]["decoder"]
        del decoder["filename"]
        decoder["pipeline"] = [{stage: stages[stage]} for stage in stages] if as_list else stages
        decoder["sliding_window"] = {
            "window_size": chunk,
            "alignment": "left",
            "slide_inputs": True,
        }
        config["model"] |= {"type": "decoder-pipeline", "context_length": length}
        config["search"] |= {"max_length": length, "past_present_share_buffer": True}

    edit_json(folder / "genai_config.json", configure)
    return folder


def onnx_community(folder, suffixes=("", "_q4")):
    """Make a package in the onnx-community layout, with one variant for each suffix.

    That layout has its graphs in onnx/, per-layer inputs of four axes, num_logits_to_keep, and no
    genai_config.json. Every variant has the same weights, except that "_q4" doubles the logits, to
    tell it apart.
    """
    source = package("edge-split-gqa")
    (folder / "onnx").mkdir(parents=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "image_processor.json"):
        shutil.copy(source / name, folder)
    text = {"max_position_embeddings": 2048, "eos_token_id": [1, 106]}
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": text}))
    for suffix in suffixes:
        for part, stem, edit in (
            ("embedding", "embed_tokens", _as_embed_tokens),
            ("decoder", "decoder_model_merged", _as_merged_decoder),
            ("vision_encoder", "vision_encoder", lambda graph, suffix: None),
        ):
            model, name = onnx.load(source / part / "model.onnx"), f"{stem}{suffix}.onnx"
            edit(model.graph, suffix)
            onnx.save(
                model, folder / "onnx" / name, save_as_external_data=True, location=f"{name}_data"
            )
    return folder


def _by_layer(graph, values):
    del graph.value_info[:]
    value = next(value for value in values if value.name == "per_layer_inputs")
    value.CopyFrom(helper.make_tensor_value_info(value.name, TensorProto.FLOAT, ["b", "s", 9, 8]))


def _as_embed_tokens(graph, suffix):
    graph.input.remove(next(value for value in graph.input if value.name == "image_features"))
    constant(graph, "image_features", np.zeros((64, 64), np.float32))
    rename(graph, "per_layer_inputs", "flat")
    shape = constant(graph, "by_layer", [0, 0, 9, 8])
    graph.node.append(helper.make_node("Reshape", ["flat", shape], ["per_layer_inputs"]))
    _by_layer(graph, graph.output)


def _as_merged_decoder(graph, suffix):
    _by_layer(graph, graph.input)
    graph.input.append(helper.make_tensor_value_info("num_logits_to_keep", TensorProto.INT64, []))
    rename(graph, "logits", "all_logits")
    ends = constant(graph, "end", [1 << 40]), constant(graph, "token_axis", [1])
    factor = constant(graph, "factor", np.float32(2 if suffix == "_q4" else 1))
    graph.node.extend(
        [
            helper.make_node("Neg", ["num_logits_to_keep"], ["back"]),
            helper.make_node("Unsqueeze", ["back", constant(graph, "first_axis", [0])], ["start"]),
            helper.make_node("Slice", ["all_logits", "start", *ends], ["kept"]),
            helper.make_node("Mul", ["kept", factor], ["logits"]),
        ]
    )
    logits = next(value for value in graph.output if value.name == "logits")
    logits.type.tensor_type.shape.dim[1].dim_param = "kept"


def hub_snapshot(cache, repository, source, commit="c0ffee"):
    """Copy `source` into a Hub cache, as links into a folder of blobs. Return its snapshot."""
    root = cache / f"models--{repository.replace('/', '--')}"
    for name in ("blobs", "refs"):
        (root / name).mkdir(parents=True, exist_ok=True)
    (root / "refs" / "main").write_text(commit)
    for index, path in enumerate(sorted(path for path in source.rglob("*") if path.is_file())):
        link = root / "snapshots" / commit / path.relative_to(source)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(shutil.copy(path, root / "blobs" / f"{commit}{index}"))
    return root / "snapshots" / commit


def combined_cache(folder):
    """Make a package whose keys and values share a [2, batch, heads, rows, head_size] tensor."""
    with edited_graph(copy_package("llama-optimum", folder) / "model.onnx") as graph:
        before, after, axis = [], [], constant(graph, "first_axis", [0])
        del graph.input[3:], graph.output[1:]
        for layer in range(2):
            for values, name, rows in ((graph.input, "kv", "past"), (graph.output, "new", "total")):
                shape = [2, "batch_size", 2, rows, 16]
                values.append(
                    helper.make_tensor_value_info(f"{name}{layer}", TensorProto.FLOAT, shape)
                )
            for index, part in enumerate((f"{layer}.key", f"{layer}.value")):
                operands = [f"kv{layer}", constant(graph, f"index.{part}", index)]
                before.append(helper.make_node("Gather", operands, [f"past_key_values.{part}"]))
                after.append(helper.make_node("Unsqueeze", [f"present.{part}", axis], [part]))
            parts = [f"{layer}.key", f"{layer}.value"]
            after.append(helper.make_node("Concat", parts, [f"new{layer}"], axis=0))
        nodes = [*before, *graph.node, *after]
        del graph.node[:]
        graph.node.extend(nodes)
    names = {"inputs": {"past_names": "kv%d"}, "outputs": {"present_names": "new%d"}}
    (folder / "genai_config.json").write_text(json.dumps({"model": {"decoder": names}}))
    return folder


def with_int8_cache(folder):
    """Give a package the int8 cache that onnxruntime-genai's builder writes, scaled by channel."""
    random = np.random.default_rng(0)
    with edited_graph(folder / "model.onnx") as graph:
        declared = {value.name: value.type.tensor_type for value in (*graph.input, *graph.output)}
        for node in attention_nodes(graph):
            for name in (*node.input[3:5], *node.output[1:3]):
                declared[name].elem_type = TensorProto.INT8
            _, heads, _, size = (axis.dim_value for axis in declared[node.input[3]].shape.dim)
            node.input.extend([""] * (12 - len(node.input)))
            for letter in "kv":
                scales = random.uniform(4, 7, heads * size).astype(np.float32) / 127
                node.input.append(constant(graph, f"{node.input[3]}.{letter}_scale", scales))
                set_attribute(node, f"{letter}_quant_type", "PER_CHANNEL")
            set_attribute(node, "kv_cache_bit_width", 8)
        del graph.value_info[:]
    return folder


def int8_export_in_float16(folder):
    """Copy the test export that has an int8 cache, with all but its scales cast to float16."""
    shutil.copytree(DATA / "int8-cache", folder, ignore=shutil.ignore_patterns("*.data"))
    model = onnx.load(DATA / "int8-cache" / "model.onnx")
    graph = model.graph
    constants = [node.attribute[0].t for node in graph.node if node.op_type == "Constant"]
    for tensor in (*graph.initializer, *constants):
        if tensor.data_type == TensorProto.FLOAT and not tensor.name.endswith("_scale"):
            halves = numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(halves, tensor.name))
    for declared in (value.type.tensor_type for value in (*graph.output, *graph.value_info)):
        if declared.elem_type == TensorProto.FLOAT:
            declared.elem_type = TensorProto.FLOAT16
    onnx.save(model, folder / "model.onnx")
    return folder


def prepend(graph, *nodes):
    later = list(graph.node)
    del graph.node[:]
    graph.node.extend([*nodes, *later])


def uncapped(folder):
    """Copy the Gemma-2 package without its attention softcap, which HIP lacks."""
    with edited_graph(copy_package("gemma2-oga-gqa", folder) / "model.onnx") as graph:
        for node in attention_nodes(graph):
            set_attribute(node, "softcap", None)
    return folder


def long_tables(folder, source="gemma2-oga-gqa"):
    """Make the package of `tables_behind_an_if`, with only its long tables and no `If`."""
    model = onnx.load(copy_package(source, folder) / "model.onnx")
    for table in [tensor for tensor in model.graph.initializer if tensor.name.endswith("_cache")]:
        rows = numpy_helper.to_array(table)
        table.CopyFrom(numpy_helper.from_array(rows.repeat(2, axis=0)[: len(rows)], table.name))
    onnx.save(model, folder / "model.onnx")
    return folder


def tables_behind_an_if(folder, threshold, source="gemma2-oga-gqa"):
    """Make a LongRoPE package, with an `If` between two rotary tables as onnxruntime-genai has.

    Sequences longer than `threshold` get the long table, which turns half as fast.
    """
    model = onnx.load(copy_package(source, folder) / "model.onnx")
    graph, branches = model.graph, {"then_branch": [], "else_branch": []}
    for table in [tensor for tensor in graph.initializer if tensor.name.endswith("_cache")]:
        rows = numpy_helper.to_array(table)
        branches["then_branch"].append(rows.repeat(2, axis=0)[: len(rows)])
        branches["else_branch"].append(rows[:threshold])
        graph.initializer.remove(table)
    for name, tables in branches.items():
        nodes = [
            helper.make_node(
                "Constant", [], [f"{name}{index}"], value=numpy_helper.from_array(rows)
            )
            for index, rows in enumerate(tables)
        ]
        outputs = [
            helper.make_tensor_value_info(f"{name}{index}", TensorProto.FLOAT, rows.shape)
            for index, rows in enumerate(tables)
        ]
        branches[name] = helper.make_graph(nodes, name, [], outputs)
    del graph.value_info[:]
    prepend(
        graph,
        helper.make_node("Shape", ["attention_mask"], ["mask_shape"]),
        helper.make_node("Gather", ["mask_shape", constant(graph, "one", 1)], ["total"]),
        helper.make_node("Greater", ["total", constant(graph, "bound", threshold)], ["is_long"]),
        helper.make_node("If", ["is_long"], ["cos_cache", "sin_cache"], **branches),
    )
    onnx.save(model, folder / "model.onnx")
    return folder
