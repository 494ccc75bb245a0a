"""What many tests share."""

import copy
import socket
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

from trt_ext.graph.write import piece_model
from trt_ext.networks.designs import design
from trt_ext.program.shapes import Dims
from trt_ext.program.tracer import Forms
from trt_ext.reference.torch_unet import Upsample, random_unet
from trt_ext.runtime.execute import channels_first, channels_last, execute
from trt_ext.runtime.int8_weights import Int8Weights
from trt_ext.runtime.onnx_runtime import OnnxEngine
from trt_ext.runtime.weights import Weights

ROOT = Path(__file__).parents[1]
OPEN = Dims()
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

# Heads as the rule for a file without a .yaml gives them.
TINY = design((64, 64), (1, 1), 96, repeats=1)
TINY_SD1 = design((32, 64), (1, 1), 768, heads=8, repeats=1)
TINY_XL = design((64, 64, 128), (0, 1, 2), 80, repeats=1, label=48)
TINY_INPAINTING = design((64, 64), (1, 1), 96, repeats=1, in_channels=9)


def state_of(architecture, seed=0, prefix="model.diffusion_model."):
    return {prefix + k: v for k, v in random_unet(architecture, seed).state_dict().items()}


def write_checkpoint(path, architecture=TINY, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(state_of(architecture, seed), path)
    return path


@cache
def _engine(piece):
    return OnnxEngine(piece_model(piece).SerializeToString())


def run_program(network, module, inputs, dims=OPEN, quantised=None, **forms):
    """Runs the fp32 program in ONNX Runtime on a copy of the module, with no store and no hook."""
    program, module = network.program("fp32", dims, Forms(**forms)), copy.deepcopy(module)
    engines = {piece: _engine(piece) for piece in program.pieces}
    int8 = Int8Weights()
    if program.quantised:
        int8.make(*quantised)
    binding = int8.bind(program, Weights(module).bind(program))
    results = execute(program, engines, binding, channels_last(program, inputs))
    return [channels_first(result) for result in results.values()]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def set_seamless(module, seamless=True):
    """As the WebUI's Tiling does, makes every convolution wrap around. Returns the module."""
    for layer in module.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = "circular" if seamless else "zeros"
    return module


def resize_as_forge_does(unet, size):
    """For a latent of this size: each upsampler goes straight to its skip connection's size."""
    upsamplers = [layer for layer in unet.modules() if isinstance(layer, Upsample)]
    for level, layer in enumerate(reversed(upsamplers)):
        sides = [-(-side // 2**level) for side in size]
        layer.forward = lambda x, conv=layer.conv, sides=sides: conv(F.interpolate(x, sides))


@torch.no_grad()
def with_outliers(unet, made_up_for=True):
    """Makes three channels of each transformer product's input 50 times as large. If the weights
    that read them make up for it, all other channels matter as much as before."""
    channels = [3, 17, 42]
    for stage in (module for module in unet.modules() if hasattr(module, "attn1")):
        first, second, (gate, _, last) = stage.attn1, stage.attn2, stage.ff.net
        for source, *readers in [
            (stage.norm1, first.to_q, first.to_k, first.to_v),
            (first.to_v, first.to_out[0]),
            (stage.norm2, second.to_q),
            (second.to_v, second.to_out[0]),
            (stage.norm3, gate.proj),
            (gate.proj, last),
        ]:
            for weight in source.parameters():
                weight[channels] *= 50
            for reader in readers if made_up_for else ():
                reader.weight[:, channels] /= 50
    return unet
