"""TensorRT engines for Stable Diffusion that take their weights as inputs."""

__version__ = "0.3.0"
