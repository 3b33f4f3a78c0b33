"""The format of a converted assistant (Gemma 4's drafter), and its target model's metadata for it.

A converted assistant is a folder with config.json, `GRAPH` and that graph's weight file. The graph
computes one draft step for one token, and holds nothing of a target.

| Inputs | Shape | Content |
|---|---|---|
| `embedding` | [1, 1, target width] | The token's row of the target's table, not scaled |
| `hidden` | [1, 1, target width] | The hidden state from which that token was chosen |
| `TYPE.cos`, `TYPE.sin` | [1, 1, head size / 2] | The rotation at the token's position |
| `TYPE.key`, `TYPE.value` | [1, KV heads, rows, head size] | A cache buffer of the target |
| `TYPE.bias` | [1, 1, 1, rows] | Zero for the rows to attend to, and very low for the others |

`TYPE` is `sliding` or `full`. The outputs are `scores`, [1, 1, tokens], and `next_hidden`. With
centroids there is also `candidates`, [tokens], the token that each score belongs to.
"""

from typing import Any

MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")

GRAPH = "assistant.onnx"
EXPORTED_GRAPH = "model.onnx"  # In an export by mobius, which is converted as it loads.
VERSION_KEY, VERSION = "genloop.assistant_format", 1  # In the graph's metadata.

# The converter may store a target's token table and final norm multiplied by a factor, to spare a
# kernel. An assistant needs the true values, so the graph's metadata gives each factor.
TABLE_FACTOR, HIDDEN_FACTOR = "genloop.table_factor", "genloop.hidden_factor"


def is_assistant(config: dict[str, Any]) -> bool:
    """Return whether this `config.json` is that of a Gemma 4 assistant."""
    return config.get("model_type") in MODEL_TYPES
