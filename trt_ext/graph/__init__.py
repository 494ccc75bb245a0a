"""A piece, or a whole network, as ONNX."""
