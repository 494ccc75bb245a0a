"""A VAE in bands gives what it gives whole."""

import math
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trt_ext.networks import bands
from trt_ext.networks.vae import DecoderArchitecture, EncoderArchitecture
from trt_ext.program.shapes import MAX_ELEMENTS, Dims
from trt_ext.program.tracer import Forms
from trt_ext.reference.torch_unet import randomise
from trt_ext.reference.torch_vae import Decoder, Encoder
from trt_ext.runtime.measure import distance

from ..support import run_program, set_seamless


@settings(max_examples=16, deadline=None, derandomize=True)
@given(
    is_decoder=st.booleans(),
    height=st.integers(9, 40),
    band_values=st.integers(4_000, 30_000),
    seamless=st.booleans(),
    mirrored=st.booleans(),
)
def test_any_cut_into_bands(is_decoder, height, band_values, seamless, mirrored):
    kind, half = (DecoderArchitecture, Decoder) if is_decoder else (EncoderArchitecture, Encoder)
    architecture, side = kind((64, 64, 32), 1), 1 if is_decoder else 4
    module = set_seamless(randomise(half(architecture)), seamless)
    x = torch.randn(1, 4 if is_decoder else 3, side * height, side * 6)
    x += torch.linspace(-2, 2, side * height)[:, None]  # so that no band has the whole's moments
    with patch.object(bands, "BAND_VALUES", band_values):
        dims, forms = Dims(1, height, 6, 0), {"seamless": seamless, "mirrored": mirrored}
        (actual,) = run_program(architecture, module, {"x": x}, dims, **forms)
    assert distance(actual, module(x)) < 1e-4


def peak_values(program):
    alive, peak = {}, 0
    for step in program.steps:
        if getattr(step.work, "kind", "") != "lines":  # which are views
            alive |= {index: math.prod(program.values[index].shape) for index in step.outputs}
        peak = max(peak, sum(alive.values()))
        alive = {index: size for index, size in alive.items() if index not in step.last_reader_of}
    return peak


@pytest.mark.parametrize("half, widest", [(DecoderArchitecture, 256), (EncoderArchitecture, 128)])
@pytest.mark.parametrize("size", [(228, 156), (304, 208), (512, 512), (1024, 1024), (32, 2048)])
def test_a_large_picture_keeps_to_the_limits_and_takes_less_memory_than_torch(half, widest, size):
    program = half().program("fp16", Dims(1, *size, 0), Forms())
    largest = max(math.prod(shape) for piece in program.pieces for shape in piece.shapes)
    assert largest <= MAX_ELEMENTS and len(program.pieces) < 36
    assert peak_values(program) <= 3 * widest * 64 * math.prod(size)  # x, its norm, and its SiLU
