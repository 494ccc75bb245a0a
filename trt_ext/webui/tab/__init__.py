"""The TensorRT tab."""
