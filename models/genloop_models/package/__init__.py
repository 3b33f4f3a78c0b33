"""Reading a model package: a folder of ONNX graphs, weights and configuration files."""
