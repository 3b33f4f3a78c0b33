"""One forward call: sessions, inputs, bindings and graph capture."""
