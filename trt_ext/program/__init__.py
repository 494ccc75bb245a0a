"""A network at one shape, as a list of steps: small pieces for engines, and torch calls."""

# Engines are keyed by this. A test fails when a program or its ONNX changes and this does not.
REVISION = 5
