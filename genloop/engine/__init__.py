"""The engine, which plans and runs model steps and tracks each sequence's tokens and KV cache."""
