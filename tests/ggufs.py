"""GGUF files for tests, written with the `gguf` library alone."""

import math
import re
from functools import cache

import gguf
import numpy as np

import genloop
from genloop.runtime.loading import LoadOptions
from genloop.runtime.runtime import Runtime
from support import DATA

EDGE, MOE = (DATA / "gguf" / name for name in ("gemma4-edge-Q4_K_M", "gemma4-moe-Q4_0"))
Kind = gguf.GGMLQuantizationType
# Where a block has its float16 scale, and where its minimum, with the code that is about zero.
_FIELDS = {
    "Q4_1": (0, 2, -8),
    "Q5_1": (0, 2, -16),
    "Q4_K": (0, 2, 8),
    "Q5_K": (0, 2, 16),
    "Q2_K": (80, 82, 1.5),
    "Q3_K": (108, None, 0),
    "Q6_K": (208, None, 0),
}


def read(path):
    """Return a file's metadata, and each tensor's type and data."""
    metadata, tensors = (_read_once if DATA in path.parents else _read)(path)
    return dict(metadata), {name: (kind, data.copy()) for name, (kind, data) in tensors.items()}


def _read(path):
    reader = gguf.GGUFReader(path / "model.gguf" if path.is_dir() else path)
    fields = (field for name, field in reader.fields.items() if not name.startswith("GGUF."))
    tensors = {own.name: (own.tensor_type.name, np.array(own.data)) for own in reader.tensors}
    return {field.name: field.contents() for field in fields}, tensors


_read_once = cache(_read)  # The library's reader is slow, and the stored files never change.


def write(path, metadata, tensors, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            is_count = kind == gguf.GGUFValueType.INT32 and value >= 0
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else kind)
    for name, (kind, data) in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=Kind[kind])
    finish(writer)
    return path


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def changed(source, path, metadata=(), tensors=()):
    """Write a copy of a file with other metadata or tensors. A value of None removes one."""
    own_metadata, own_tensors = read(source)
    kept = {name: own for name, own in (own_tensors | dict(tensors)).items() if own}
    return write(path, own_metadata | dict(metadata), kept)


def floats(kind, data):
    return gguf.dequantize(data, Kind[kind])


def random_tensor(kind, shape, seed=0):
    """Return a tensor of random blocks, scaled so that a matmul with it keeps its input's size."""
    random, spread = np.random.default_rng(seed), shape[-1] ** -0.5
    if kind in ("F32", "F16", "BF16"):
        return kind, gguf.quantize(spread * random.standard_normal(shape, np.float32), Kind[kind])
    weights, size = gguf.GGML_QUANT_SIZES[Kind[kind]]
    blocks = random.integers(0, 256, (math.prod(shape) // weights, size), np.uint8)
    scale_at, minimum_at, zero = _FIELDS.get(kind, (0, None, 0))
    scales, shifts = random.uniform(0.5, 1.5, (2, len(blocks), 1))

    def set_scales(factor):
        for at, values in ((scale_at, scales), (minimum_at, scales * shifts * zero)):
            if at is not None:
                blocks[:, at : at + 2] = (values * factor).astype(np.float16).view(np.uint8)

    set_scales(1)
    set_scales(spread / floats(kind, blocks).std())
    return kind, blocks.reshape(*shape[:-1], -1)


def retyped(source, path, usual, **kinds):
    """Write a copy whose quantised matrices are random, and of the type `usual`.

    `kinds` gives other types, each for the tensors that have its key in their names.
    """
    metadata, tensors = read(source)
    for seed, (name, (kind, data)) in enumerate(tensors.items()):
        if kind != "F32":
            shape = floats(kind, data).shape
            kind = next((kinds[word] for word in name.split(".") if word in kinds), usual)
            fits = shape[-1] % gguf.GGML_QUANT_SIZES[Kind[kind]][0] == 0
            tensors[name] = random_tensor(kind if fits else "Q5_1", shape, seed)
    return write(path, metadata, tensors)


def quantised(source, folder, kind):
    """Write a copy of a float file, quantising each matrix whose width is a multiple of 32."""
    metadata, tensors = read(source)
    for name, (_, data) in tensors.items():
        if data.ndim == 2 and data.shape[1] % 32 == 0:
            tensors[name] = kind, gguf.quantize(data, Kind[kind])
    return write(folder / source.name, metadata, tensors)


def llama(path, usual, layers=2, width=256, mlp_size=768, **kinds):
    """Write a Llama with random weights. It has an untied head if `kinds` has `output`."""
    metadata = {key: own for key, own in read(MOE)[0].items() if key.startswith("tokenizer.")}
    sizes = {"block_count": layers, "context_length": 2048, "embedding_length": width}
    sizes |= {"feed_forward_length": mlp_size, "attention.layer_norm_rms_epsilon": 1e-5}
    sizes |= {"attention.head_count": width // 32, "attention.head_count_kv": 1}
    metadata |= {"general.architecture": "llama"} | {f"llama.{k}": v for k, v in sizes.items()}
    layer = dict.fromkeys(("attn_q", "attn_output"), (width, width))
    layer |= dict.fromkeys(("attn_k", "attn_v"), (32, width))
    layer |= dict.fromkeys(("ffn_gate", "ffn_up"), (mlp_size, width))
    layer |= {"ffn_down": (width, mlp_size), "attn_norm": (width,), "ffn_norm": (width,)}
    shapes = {"token_embd": (512, width), "output_norm": (width,)}
    shapes |= {"output": (512, width)} if "output" in kinds else {}
    shapes |= {
        f"blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()
    }
    tensors = {
        f"{name}.weight": random_tensor(kinds.get(name.split(".")[-1], usual), shape, seed)
        if shape[1:]
        else ("F32", np.random.default_rng(seed).uniform(0.6, 1.4, shape).astype(np.float32))
        for seed, (name, shape) in enumerate(shapes.items())
    }
    return write(path, metadata, tensors)


def pair(folder):
    """Write a random Gemma 4 and its assistant, in types that have per-block offsets."""
    metadata, tensors = read(MOE)
    sizes = {"embedding_length_out": 256, "attention.shared_kv_layers": 2, "expert_count": None}
    own = {key.replace("gemma4.", "gemma4-assistant."): value for key, value in metadata.items()}
    own |= {f"gemma4-assistant.{key}": value for key, value in sizes.items()}
    absent = re.compile(r"attn_[kv]|exps|gate_inp|norm_[12]")
    tensors = {name: tensor for name, tensor in tensors.items() if not absent.search(name)}
    tensors["nextn.pre_projection.weight"] = random_tensor("Q4_0", (256, 512))
    tensors["nextn.post_projection.weight"] = random_tensor("Q4_0", (256, 256))
    plain = write(
        folder / "plain.gguf", own | {"general.architecture": "gemma4-assistant"}, tensors
    )
    experts = dict.fromkeys(("ffn_gate_up_exps", "ffn_down_exps"), "Q4_0")
    target = retyped(MOE, folder / "target.gguf", "Q4_K", **experts)
    return target, retyped(plain, folder / "assistant.gguf", "Q5_K")


def loaded(source, **options):
    """Load a model on the CPU, with options that `genloop.load` does not take."""
    return genloop.Model(Runtime(source, LoadOptions("cpu", **options)))
