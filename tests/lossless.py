"""Checkpoints whose weights lie exactly on a quantisation grid.

Rounding such weights changes nothing, so a quantised conversion must give the logits of the float
one: a wrong layout cannot hide under the error of rounding.
"""

import json

import ml_dtypes
import numpy as np

from genloop.engine.direct import next_logits
from genloop.runtime.loading import LoadOptions
from genloop.runtime.runtime import Runtime
from random_checkpoints import drawn_checkpoint
from support import DATA, random_tokens

# Gemma-4's real head sizes and multiples of 64, which take other GPU kernels than the tiny sizes.
REAL_HEADS = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 256, "global_head_dim": 512}


def write_checkpoint(name, folder, bits, block=32, head_bits=None, **changes):
    """Write random weights on a grid, for a stored checkpoint's configuration with `changes`."""
    like = next(DATA.glob(f"*/{name}/config.json")).parent
    config = json.loads((like / "config.json").read_text("utf-8"))
    if changes and config.get("text_config", config).get("hidden_size_per_layer_input"):
        changes["hidden_size_per_layer_input"] = 64

    def draw(key, shape, model, random):
        if key.endswith("router.proj.weight"):  # It is never quantised, so bfloat16 must hold it.
            values = _on_grid(shape, bits, block, random)
        elif head_bits and key.endswith(("embed_tokens.weight", "lm_head.weight")):
            return _on_grid(shape, head_bits, block, random)
        elif len(shape) > 1:
            return _on_grid(shape, bits, block, random)
        elif key.endswith("per_expert_scale"):  # It multiplies the scales, which must stay exact.
            values = 2.0 ** random.integers(-1, 2, shape)
        elif key.endswith(("_min", "_max")):
            values = np.full(shape, -9 if key.endswith("_min") else 9)
        else:
            # Gemma-4 does not scale its attention scores, so the queries' norm must.
            is_query = key.endswith("q_norm.weight") and model.attention_scale == 1
            values = random.uniform(0.6, 1.4, shape) * (shape[0] ** -0.5 if is_query else 1)
        return np.asarray(values).astype(ml_dtypes.bfloat16)

    return drawn_checkpoint(folder, like, draw, changes)


def _on_grid(shape, bits, block, random):
    """Return random weights that quantise exactly.

    Every block includes the grid's lowest level, and has a scale of its own that bfloat16 holds.
    """
    block = next(size for size in (block, 32, shape[-1]) if shape[-1] % size == 0)
    reach = 8 if bits == 4 else 127
    levels = random.integers(1 - reach, reach, (np.prod(shape) // block, block))
    levels[np.arange(len(levels)), random.integers(0, block, len(levels))] = -reach
    unit = 2.0 ** np.round(np.log2(shape[-1] ** -0.5 / reach / 6))
    scales = (
        unit * random.integers(4, 16, (len(levels), 1)) * random.choice([-1, 1], (len(levels), 1))
    )
    return (levels * scales).reshape(shape)


def stepwise_logits(source, provider="cpu", **options):
    """Return the logits after a chunked prompt, and after each decode step to past the window."""
    options = {"threads": 1, "prefill_chunk": 16, "rounds_activations": False} | options
    runtime, tokens = Runtime(source, LoadOptions(provider, **options)), random_tokens(80)
    try:
        sequence = runtime.engine.new_sequence()
        sequence.extend(tokens[:37])
        rows = [next_logits(runtime.engine, sequence)]
        for token in tokens[37:]:
            sequence.append(token)
            rows.append(next_logits(runtime.engine, sequence))
        return np.array(rows)
    finally:
        runtime.close()


def errors_by_position(actual, expected):
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
