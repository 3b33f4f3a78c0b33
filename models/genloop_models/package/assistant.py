"""Defines the ONNX format of Gemma 4's assistant draft model.

A converted assistant is a folder with config.json, assistant.onnx and that graph's weight file. The
graph drafts one token. It contains no weights of the target model (the model that it drafts for),
so the target's data comes in through these inputs:

| Input | Shape | Content |
|---|---|---|
| `embedding` | [1, 1, target width] | The target's embedding of the input token, not scaled |
| `hidden` | [1, 1, target width] | The hidden state from which the input token was chosen |
| `TYPE.cos`, `TYPE.sin` | [1, 1, head size / 2] | RoPE's values at the token's position |
| `TYPE.key`, `TYPE.value` | [1, KV heads, rows, head size] | A KV cache buffer of the target |
| `TYPE.bias` | [1, 1, 1, rows] | The attention mask: 0 to attend to a row, else very negative |

`TYPE` is the kind of attention layer, `sliding` or `full`.

The output `next_hidden` has the shape of `hidden`. The output `scores` holds N logits, as
[1, 1, N]. Some assistants score only the likeliest part of the vocabulary. Those also output
`candidates`, of shape [N], with the token id for each score.
"""

from typing import Any

MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")

GRAPH = "assistant.onnx"
EXPORTED_GRAPH = "model.onnx"  # In an export by mobius, which is converted as it loads.
VERSION_KEY, VERSION = "genloop.assistant_format", 1  # In the graph's metadata.

# The converter may store a target's embedding table and final norm multiplied by a factor, to save
# a kernel. An assistant needs the true values, so the target's metadata gives each factor.
TABLE_FACTOR_KEY, HIDDEN_FACTOR_KEY = "genloop.table_factor", "genloop.hidden_factor"


def is_assistant(config: dict[str, Any]) -> bool:
    """Return whether this `config.json` describes Gemma 4's assistant draft model."""
    return config.get("model_type") in MODEL_TYPES
