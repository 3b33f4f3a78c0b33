"""Reading, following and editing ONNX graphs. Importing onnx for these takes a second or two."""
