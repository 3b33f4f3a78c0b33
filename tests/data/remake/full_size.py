"""Write a sharded bfloat16 checkpoint with random weights, at the real size of a Gemma 4 model.

It is for timing conversion, and needs only genloop itself.
"""

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from genloop_models import families
from genloop_models.capabilities import Capabilities
from genloop_models.convert.package import build_graphs
from genloop_models.convert.recipe import Recipe

CONFIGS = json.loads((Path(__file__).parent.parent / "families" / "gemma4_sizes.json").read_text())
SHARD_BYTES = 4 << 30
PIECE = 1 << 23

Shapes = dict[str, tuple[int, ...]]


def shards(shapes: Shapes) -> list[Shapes]:
    groups: list[Shapes] = [{}]
    for name, shape in shapes.items():
        if sum(2 * math.prod(other) for other in groups[-1].values()) > SHARD_BYTES:
            groups.append({})
        groups[-1][f"model.{name}" if "vision" in name else f"model.language_model.{name}"] = shape
    return groups


def pieces(name: str, shape: tuple[int, ...], chance: np.random.Generator) -> Iterator[np.ndarray]:
    count = math.prod(shape)
    if len(shape) < 2:
        levels = {"_min": -10, "_max": 10, "q_norm.weight": 0.1}
        level = next((level for ending, level in levels.items() if name.endswith(ending)), 1)
        yield np.full(count, level, np.float32)
        return
    for start in range(0, count, PIECE):
        yield 0.02 * chance.standard_normal(min(PIECE, count - start), np.float32)


def write_shard(path: Path, shapes: Shapes, chance: np.random.Generator) -> None:
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            for piece in pieces(name, shape, chance):
                file.write((piece.view(np.uint32) >> 16).astype("<u2").data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=CONFIGS)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    config, folder = CONFIGS[arguments.size], arguments.folder
    _, weights = build_graphs(
        families.read_architecture(config), Recipe.choose("int4", Capabilities("cpu"))
    )

    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    chance, places = np.random.default_rng(0), {}
    for number, shapes in enumerate(shards(weights.required_shapes), 1):
        name = f"model-{number:05}.safetensors"
        write_shard(folder / name, shapes, chance)
        places |= dict.fromkeys(shapes, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


if __name__ == "__main__":
    main()
