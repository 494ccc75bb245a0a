"""Builds an engine with TensorRT's Python API."""

from functools import cache
from typing import Any

import onnx

from ..backends.tensorrt_api import logger
from ..backends.toolchain import Toolchain, load_runtime
from ..errors import BuildError
from ..program.program import Piece, input_name
from ..program.tracer import CONVOLUTIONS


@cache
def _builder(runtime: str) -> Any:
    return load_runtime(runtime).Builder(logger(runtime))


def build_with_python(piece: Piece, model: onnx.ModelProto, toolchain: Toolchain) -> bytes:
    runtime, gpu = toolchain.runtime, toolchain.gpu
    trt, log, builder = load_runtime(runtime), logger(runtime), _builder(runtime)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse(model.SerializeToString()):
        raise BuildError(f"TensorRT could not read the graph: {parser.get_error(0)}")
    if piece.precision == "fp16":
        _read_convolution_weights_in_place(trt, network, piece)
        _write_convolution_in_place(trt, network, piece)

    config = builder.create_builder_config()
    config.max_aux_streams = 0
    if runtime == "rtx" and gpu and gpu.capability < (8, 0):  # the default targets leave Turing out
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.SM75, 0)
    resize = getattr(trt.PreviewFeature, "RUNTIME_ACTIVATION_RESIZE_10_10", None)
    if runtime == "classic" and resize is not None:  # or its scratch is that of the largest shape
        config.set_preview_feature(resize, True)
    if ranges := piece.open_inputs():
        profile = builder.create_optimization_profile()
        for name, ends in ranges.items():
            profile.set_shape(name, *ends)
        config.add_optimization_profile(profile)
    return bytes(log.check(builder.build_serialized_network(network, config), "build the engine"))


def _read_convolution_weights_in_place(trt: Any, network: Any, piece: Piece) -> None:
    """Tells TensorRT that they are channels-last, which ONNX can only say by a Transpose.

    The bytes that are bound stay the same. Without this, each call copies them.
    """
    convolutions = (each for each in piece.operations if each.kind in CONVOLUTIONS)
    names = {input_name(convolution.operands[1]) for convolution in convolutions}
    for layer in network:
        if layer.type == trt.LayerType.SHUFFLE and (tensor := layer.get_input(0)).name in names:
            layer.__class__ = trt.IShuffleLayer
            outer, height, width, inner = tensor.shape
            tensor.shape = (outer, inner, height, width)
            tensor.allowed_formats = 1 << int(trt.TensorFormat.HWC8)
            layer.first_transpose = (0, 1, 2, 3)


def _write_convolution_in_place(trt: Any, network: Any, piece: Piece) -> None:
    """The same for the result of a convolution that ends its piece."""
    if piece.operations[-1].kind in CONVOLUTIONS and not piece.open_inputs():
        kinds = trt.LayerType.CONVOLUTION, trt.LayerType.DECONVOLUTION
        layers = (layer for layer in network if layer.type in kinds)
        *_, planes = (layer.get_output(0) for layer in layers)
        transposed = network.get_output(len(piece.outputs) - 1)
        name, transposed.name = transposed.name, "unused"
        network.unmark_output(transposed)
        network.mark_output(planes)
        planes.name, planes.allowed_formats = name, 1 << int(trt.TensorFormat.HWC8)
