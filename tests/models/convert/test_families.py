"""Each family, converted to fp32, computes what transformers does."""

import json
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from genloop_models import families
from genloop_models.convert.graphs.blocks import TransformerBuilder
from genloop_models.convert.graphs.rotary import RotaryBuilder
from genloop_models.convert.recipe import Recipe
from genloop_models.convert.weights import WeightFile
from genloop_models.families.architecture import Rope
from models.convert.harness import (
    CHECKPOINTS,
    CPU,
    DATA,
    TOLERANCE,
    PlainLoop,
    expected,
    run,
    session,
)

ROPES = json.loads((DATA / "families" / "rope_scalings.json").read_text())
SEEING = ["gemma4-edge", "gemma4-moe", "gemma4-clipped", "gemma4-unified"]


def test_every_family_has_a_checkpoint():
    configs = (json.loads((path / "config.json").read_text()) for path in CHECKPOINTS.values())
    tested = {families.FAMILIES[config["model_type"]] for config in configs}
    assert tested == set(families.FAMILIES.values())


@pytest.mark.parametrize("saves_launches", [False, True])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_tokens_and_logits_match(package, name, saves_launches):
    loop = PlainLoop(package(name, "fp32", replace(CPU, saves_launches=saves_launches)))
    cases, arrays = expected(CHECKPOINTS[name])
    for key, case in cases.items():
        features = None
        if key == "image":
            features = loop.encode(arrays["image.pixel_values"], arrays["image.pixel_position_ids"])
            np.testing.assert_allclose(features, arrays["image.image_features"], 0, TOLERANCE)
        logits = loop.replay(case, features)
        assert logits.argmax(axis=1).tolist() == case["generated_ids"], key
        np.testing.assert_allclose(logits[0], arrays[f"{key}.prompt_logits"], 0, TOLERANCE)
        np.testing.assert_allclose(logits[-1], arrays[f"{key}.last_logits"], 0, TOLERANCE)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_chunks_and_batches_change_nothing(package, name):
    loop = PlainLoop(package(name))
    ids = np.random.default_rng(0).integers(110, 500, (2, 30))
    together = loop.logits(ids[:, :29], ids[:, 29:])
    for row, logits in zip(ids, together, strict=True):
        alone = loop.logits(*np.split(row[None], [7, 25], axis=1))[0]
        np.testing.assert_allclose(logits, alone, 0, TOLERANCE)


@pytest.mark.parametrize("name", ROPES)
def test_rope_scalings_match(name):
    rope = families.read_architecture(ROPES[name]["config"]).layers[0].rope
    np.testing.assert_allclose(rope.frequencies, ROPES[name]["frequencies"], rtol=1e-5)
    assert rope.amplitude == pytest.approx(ROPES[name]["amplitude"])


@pytest.mark.parametrize("length", [1, 2, 1024, 1025, 262144])
def test_rope_rows_are_right_up_to_the_last_position(tmp_path, length):
    rope = Rope((1.0, 0.3, 1e-5, 0.0), amplitude=1.25)
    weights = WeightFile()
    graph = TransformerBuilder("rope", weights, Recipe.choose("fp32", CPU), epsilon=1e-6)
    for name, value in zip(
        ("cos", "sin"), RotaryBuilder(graph, length).token_cos_sin(rope), strict=True
    ):
        graph.output(name, value, [1, "positions", 4])
    ir.save(graph.to_model(), tmp_path / "model.onnx")
    weights.write(tmp_path / "model.onnx.data", None, lambda done, total: None)
    rows = run(session(tmp_path / "model.onnx"), {"position_ids": [range(length)]})
    angles = np.outer(range(length), rope.frequencies)
    np.testing.assert_allclose(rows["cos"][0], 1.25 * np.cos(angles), 0, 1e-6)
    np.testing.assert_allclose(rows["sin"][0], 1.25 * np.sin(angles), 0, 1e-6)


@pytest.mark.parametrize("name", SEEING)
def test_padded_images_in_a_batch_keep_their_features(package, name):
    loop = PlainLoop(package(name))
    _, arrays = expected(CHECKPOINTS[name])
    pixels, positions = arrays["image.pixel_values"], arrays["image.pixel_position_ids"]
    # The second image is the first one's top row of tokens.
    half = pixels.shape[1] // 2
    top = loop.encode(pixels[:, :half], positions[:, :half])
    batch_pixels = np.zeros((2, 3 * half, pixels.shape[2]))
    batch_positions = np.full((2, 3 * half, 2), -1)
    for row, count in enumerate((2 * half, half)):
        batch_pixels[row, :count], batch_positions[row, :count] = (
            pixels[0, :count],
            positions[0, :count],
        )
    wanted = np.concatenate([arrays["image.image_features"], top])
    np.testing.assert_allclose(loop.encode(batch_pixels, batch_positions), wanted, 0, TOLERANCE)


def test_an_image_token_without_features_reads_as_padding(package):
    loop = PlainLoop(package("gemma4-edge"))
    np.testing.assert_array_equal(loop.logits([[2, 507, 507, 9]]), loop.logits([[2, 0, 0, 9]]))
