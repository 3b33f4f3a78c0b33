"""Gemma-4 at its published sizes with random weights, as a package and as a file for llama.cpp.

The package's graphs are the converter's own. Only its weights skip the converter: they are copied
from a pool of random numbers, so that a model is written as fast as the disk allows.
"""

import json
import math
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

import numpy as np
import onnx_ir as ir

from genloop.providers.table import PROVIDERS
from genloop_models import families
from genloop_models.checkpoint.safetensors import TOKEN_ORDERING
from genloop_models.convert.graphs.assistant import build_assistant
from genloop_models.convert.graphs.graph import WEIGHT_FILE
from genloop_models.convert.graphs.residual import fold_layer_scalars, with_residual_scales
from genloop_models.convert.package import build_graphs, write_graphs_and_configs
from genloop_models.convert.recipe import Recipe
from genloop_models.convert.weights import WeightFile
from genloop_models.families.assistant import read_assistant
from genloop_models.package import assistant

SIZES = Path(__file__).parents[1] / "tests" / "data" / "families" / "gemma4_sizes.json"
_SPREAD = 0.02  # The standard deviation of a weight.
_LARGEST = 0.07  # About the largest weight of a block, which sets its scale.
_POOL = 1 << 24
_PRIME = 16_777_213
# Vectors hold ones, except these. Small queries keep attention from fixing on one key, and a large
# router scale makes some experts count for more than others, as in a trained model.
_LEVELS = {
    "_min": -10,
    "_max": 10,
    "q_norm.weight": 0.1,
    "router.scale": 100,
    "gate_inp.scale": 100,
}


def config_of(size: str, text_only: bool = False) -> dict:
    config = json.loads(SIZES.read_text())[size]
    if not text_only:
        return config
    ids = {key: config[key] for key in ("bos_token_id", "eos_token_id")}
    text = {"model_type": f"{config['model_type']}_text", "use_bidirectional_attention": None}
    return config["text_config"] | ids | text


def write_package(config: dict, folder: Path, provider: str, precision: str = "int4") -> Path:
    """What `genloop convert` would make of a checkpoint with this configuration."""
    model, source = families.read_architecture(config), folder / "checkpoint"
    source.mkdir(parents=True, exist_ok=True)
    (source / "config.json").write_text(json.dumps(config))
    recipe = Recipe.choose(precision, PROVIDERS[provider].capabilities)
    graphs, weights = build_graphs(model, with_residual_scales(recipe, model, _Vectors()))
    write_graphs_and_configs(source, folder, model, graphs)
    _write_weights(weights, folder)
    return folder


def drafter_config_of(size: str) -> dict:
    """The configuration of the assistant for a target of this size."""
    target = config_of(size)
    text, is_small = target["text_config"], size in ("E2B", "E4B")
    own = {
        "hidden_size": 256 if is_small else 1024,
        "intermediate_size": 2048 if is_small else 8192,
        "num_attention_heads": 4 if is_small else text["num_attention_heads"],
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 4,
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": None,
        "use_double_wide_mlp": False,
        "enable_moe_block": False,
    }
    return {
        "model_type": f"{target['model_type']}_assistant",
        "backbone_hidden_size": text["hidden_size"],
        "use_ordered_embeddings": is_small,
        "num_centroids": 2048,
        "centroid_intermediate_top_k": 32,
        "text_config": text | own,
    }


def write_drafter(size: str, folder: Path, provider: str, precision: str = "int4") -> Path:
    """What `genloop convert` would make of this size's assistant. Give the folder as `drafter`."""
    config = drafter_config_of(size)
    recipe = Recipe.choose(precision, PROVIDERS[provider].capabilities)
    described = read_assistant(config)
    graph, weights = build_assistant(
        described, fold_layer_scalars(recipe, described.model, _Vectors())
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / assistant.GRAPH).write_bytes(ir.to_proto(graph).SerializeToString())
    _write_weights(weights, folder)
    return folder


def _write_weights(weights: WeightFile, folder: Path) -> None:
    # Converting these would mean reading the matrices that they feed.
    balanced = {matrix.name for matrix in weights.input_norm_weights.values()}
    with (folder / WEIGHT_FILE).open("wb") as file:
        for stored in weights.layouts.values():
            matrix, (first, *scales) = stored.matrix, stored.regions
            if scales:
                bits = 8 * first.nbytes // (matrix.num_rows * matrix.num_columns)
                pools = _codes(bits), np.full(1 << 18, _LARGEST / (1 << bits), scales[0].dtype)
            elif matrix.name == TOKEN_ORDERING:
                pools = (
                    np.random.default_rng(0).permutation(matrix.num_columns).astype(first.dtype),
                )
            elif matrix.name in balanced:
                pools = (np.ones(matrix.num_columns, first.dtype),)
            elif matrix.num_rows == 1 or matrix.name.startswith("rope"):
                pools = (
                    matrix.read(_Vectors(weights.required_shapes), 0, matrix.num_rows).astype(
                        first.dtype
                    ),
                )
            else:
                pools = (_floats(first.dtype),)
            for region, pool in zip(stored.regions, pools, strict=True):
                file.seek(region.offset)
                _repeat(file, pool, region.nbytes)


class _Vectors:
    """Stands in for a checkpoint, of which only vectors are read."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]] | None = None) -> None:
        self._shapes = dict(shapes or {})

    def require(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._shapes |= shapes

    def rows(self, name: str, start: int, stop: int) -> np.ndarray:
        return np.full((1, math.prod(self._shapes[name])), _level(name), np.float32)


def write_gguf(config: dict, path: Path, type_of: Callable[..., str] | None = None) -> Path:
    """The language model of the same geometry, by default in the types of `q4_0_type`."""
    import gguf

    model = families.read_architecture(config)
    writer = gguf.GGUFWriter(path, "gemma4")
    _describe(writer, model)
    shapes, type_of = _gguf_tensors(model), type_of or q4_0_type
    kinds = {name: gguf.GGMLQuantizationType[type_of(name, shapes[name])] for name in shapes}
    sizes = {
        name: math.prod(gguf.quant_shape_to_byte_shape(shapes[name], kinds[name]))
        for name in shapes
    }
    for name, shape in shapes.items():
        writer.add_tensor_info(name, shape, np.dtype(np.float32), sizes[name], kinds[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        for name, shape in shapes.items():
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            is_vector = len(shape) == 1
            pool = (
                np.full(shape, _level(name), np.float32) if is_vector else _blocks(kinds[name].name)
            )
            _repeat(file, pool, sizes[name])
        file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
    return path


def q4_0_type(name: str, shape: tuple[int, ...]) -> str:
    """What llama.cpp's quantiser makes of a float16 file's tensor, in a model with a tied head."""
    if len(shape) == 1 or "gate_inp" in name:
        return "F32"
    if name == "per_layer_model_proj.weight":
        return "F16"
    if name.endswith("token_embd.weight"):
        return "Q8_0" if shape[-1] % 256 else "Q6_K"
    return "Q4_0"


@cache
def _blocks(kind: str) -> np.ndarray:
    """A pool of random weights in one of GGUF's types, with a block in each row."""

    def codes(bits: int, width: int) -> np.ndarray:
        return _codes(bits)[: _POOL // width * width].reshape(-1, width).copy()

    def scale(value: float) -> np.ndarray:
        return np.array([value], np.float16).view(np.uint8)

    match kind:
        case "Q4_0":  # A scale, then 32 codes.
            blocks = codes(4, 18)
            blocks[:, :2] = scale(_LARGEST / 16)
        case (
            "Q4_K"
        ):  # Two scales, then each 32 codes' factor and minimum, from 56 to 63, and codes.
            blocks = codes(4, 144)
            blocks[:, :4] = np.concatenate([scale(_LARGEST / 16 / 60), scale(_LARGEST / 2 / 60)])
            blocks[:, 4:16] |= np.array([0xF8] * 8 + [0x88] * 4, np.uint8)
        case "Q8_0":
            blocks = codes(8, 34) ^ np.uint8(128)
            blocks[:, :2] = scale(_LARGEST / 256)
        case "Q6_K":  # 256 codes, a signed factor for each 16 of them, then a scale.
            blocks = codes(8, 210)
            blocks[:, 192:208] = np.resize(np.array([64, -64], np.int8).view(np.uint8), 16)
            blocks[:, 208:] = scale(_LARGEST / 64 / 64)
        case _:
            return _floats(np.dtype({"F32": np.float32, "F16": np.float16}[kind]))
    return blocks


def _describe(writer, model) -> None:
    layers, sliding, full = model.layers, model.layers[0], model.layers[-1]
    numbers = {
        "block_count": len(layers),
        "context_length": model.context_length,
        "embedding_length": model.hidden_size,
        "embedding_length_per_layer_input": getattr(model.per_layer_inputs, "size", 0),
        "vocab_size": model.vocab_size,
        "attention.head_count": model.heads,
        "attention.sliding_window": sliding.window,
        "attention.shared_kv_layers": sum(layer.donor is not None for layer in layers),
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        numbers |= {key: full.head_size, f"{key}_swa": sliding.head_size}
    if model.experts:
        numbers["expert_count"] = model.experts.num_experts
        numbers["expert_used_count"] = model.experts.top_k
        numbers["expert_feed_forward_length"] = model.experts.mlp_size
    for key, number in numbers.items():
        writer.add_uint32(f"gemma4.{key}", number)
    writer.add_float32("gemma4.attention.layer_norm_rms_epsilon", model.norm_epsilon)
    writer.add_float32("gemma4.final_logit_softcapping", model.logit_cap)
    writer.add_float32("gemma4.rope.freq_base", 1e6)
    writer.add_float32("gemma4.rope.freq_base_swa", 1e4)
    writer.add_array("gemma4.attention.sliding_window_pattern", [bool(x.window) for x in layers])
    writer.add_array("gemma4.attention.head_count_kv", [x.kv_heads for x in layers])
    writer.add_array("gemma4.feed_forward_length", [x.mlp_size for x in layers])
    writer.add_string("tokenizer.ggml.model", "none")


def _gguf_tensors(model) -> dict[str, tuple[int, ...]]:
    width, extra, experts = model.hidden_size, model.per_layer_inputs, model.experts
    shapes = {
        "token_embd.weight": (model.vocab_size, width),
        "output_norm.weight": (width,),
        "rope_freqs.weight": (model.layers[-1].head_size // 2,),
    }
    if extra:
        shapes["per_layer_token_embd.weight"] = extra.vocab_size, extra.size * len(model.layers)
        shapes["per_layer_model_proj.weight"] = extra.size * len(model.layers), width
        shapes["per_layer_proj_norm.weight"] = (extra.size,)
    for index, layer in enumerate(model.layers):
        queries, keys = model.heads * layer.head_size, layer.kv_heads * layer.head_size
        norms = ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"]
        own = {
            "attn_q": (queries, width),
            "attn_q_norm": (layer.head_size,),
            "attn_output": (width, queries),
            "ffn_gate": (layer.mlp_size, width),
            "ffn_up": (layer.mlp_size, width),
            "ffn_down": (width, layer.mlp_size),
            "layer_output_scale": (1,),
        }
        if layer.donor is None:
            own |= {"attn_k": (keys, width), "attn_k_norm": (layer.head_size,)}
            own |= {} if layer.values_from_keys else {"attn_v": (keys, width)}
        if extra:
            own |= {"inp_gate": (extra.size, width), "proj": (width, extra.size)}
            norms += ["post_norm"]
        if experts:
            own["ffn_gate_inp"] = experts.num_experts, width
            own["ffn_gate_up_exps"] = experts.num_experts, 2 * experts.mlp_size, width
            own["ffn_down_exps"] = experts.num_experts, width, experts.mlp_size
            norms += ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"]
            shapes[f"blk.{index}.ffn_gate_inp.scale"] = (width,)
            shapes[f"blk.{index}.ffn_down_exps.scale"] = (experts.num_experts,)
        own |= dict.fromkeys(norms, (width,))
        shapes |= {f"blk.{index}.{name}.weight": shape for name, shape in own.items()}
    return shapes


def _level(name: str) -> float:
    return next((level for end, level in _LEVELS.items() if name.endswith(end)), 1)


@cache
def _codes(bits: int) -> np.ndarray:
    """Without the lowest code, so that the weights' mean is zero."""
    low, high = np.random.default_rng(0).integers(1, 1 << bits, (2, _POOL), np.uint8)
    return high << 4 | low if bits == 4 else low


@cache
def _floats(dtype: np.dtype) -> np.ndarray:
    return (_SPREAD * np.random.default_rng(0).standard_normal(_POOL // 4, np.float32)).astype(
        dtype
    )


def _repeat(file, pool: np.ndarray, nbytes: int) -> None:
    """From a row of the pool that depends on the place, as onnxruntime holds equal tensors once."""
    data = pool.reshape(-1).view(np.uint8).data
    start = 0 if nbytes == pool.nbytes else file.tell() % _PRIME % len(pool) * pool[0].nbytes
    while nbytes:
        nbytes -= file.write(data[start : start + nbytes])
        start = 0
