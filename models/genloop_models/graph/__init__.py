"""Reading, following and editing ONNX graphs. Importing these modules takes a second or two."""
