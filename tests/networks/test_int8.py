"""Programs with fp16 sums and INT8, in ONNX Runtime, against torch and against the simulation."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from trt_ext.graph.write import piece_model
from trt_ext.networks import int8
from trt_ext.networks.designs import SD15, SDXL
from trt_ext.networks.unet import ShortStep
from trt_ext.program.cost import int8_share, operations
from trt_ext.program.program import cut
from trt_ext.program.shapes import Dims, Shape
from trt_ext.program.tracer import HEAVY, Forms, Tracer
from trt_ext.reference.torch_unet import UNet, random_unet
from trt_ext.runtime.measure import distance
from trt_ext.runtime.onnx_runtime import OnnxEngine
from trt_ext.runtime.quantise import calibrate, quantise, simulated_int8
from trt_ext.sampling.call import random_call

from ..support import TINY_XL, run_program, set_seamless, with_outliers


@pytest.fixture(autouse=True)
def every_width(monkeypatch, request):
    if "full_size" not in request.node.name:
        monkeypatch.setattr(int8, "LEAST_INPUTS", 0)


def calibrated(unet):
    names = int8.int8_groups.__wrapped__(TINY_XL)
    groups = {name: list(map(unet.get_submodule, group)) for name, group in names.items()}
    probe = random_call(TINY_XL, Shape(2, 16, 16, 77), "cpu", torch.float32, seed=9)
    return groups, calibrate(groups, lambda: unet(*probe))


@settings(max_examples=5)
@given(
    st.builds(Shape, st.integers(1, 3), st.integers(8, 21), st.integers(8, 21), st.integers(1, 90)),
    st.sampled_from([((), HEAVY), (HEAVY, ()), (("attention",), ("products",))]),
    st.booleans(),
    st.randoms(use_true_random=False),
)
def test_any_mixture_of_layers(shape, ways, seamless, chance):
    unet = set_seamless(random_unet(TINY_XL), seamless)
    groups, smoothings = calibrated(unet)
    chosen = {name: each for name, each in smoothings.items() if chance.random() < 0.7}
    call = random_call(TINY_XL, shape, "cpu", torch.float32)
    forms = {"in_torch": ways[0], "half_sums": ways[1], "seamless": seamless}
    dims, forms["int8"] = Dims(*shape[:3]), frozenset(chosen)
    actual, deep = run_program(TINY_XL, unet, call.inputs(), dims, (groups, chosen), **forms)
    assert distance(actual, unet(*call)) < (0.025 if chosen else 1e-4)
    inputs = call.inputs() | {"deep": deep}
    (again,) = run_program(ShortStep(TINY_XL), unet, inputs, dims, (groups, chosen), **forms)
    assert distance(again, actual) < 1e-5


def test_it_is_smoothing_that_bears_large_channels():
    call, errors = random_call(TINY_XL, Shape(2, 16, 16, 77), "cpu", torch.float32), []
    groups, smoothings = calibrated(unet := with_outliers(random_unet(TINY_XL)))
    assert smoothings.keys() == groups.keys()
    names = frozenset(name for name in groups if "transformer" in name)
    for each in (smoothings, {name: torch.ones_like(x) for name, x in smoothings.items()}):
        actual, _ = run_program(
            TINY_XL, unet, call.inputs(), Dims(2, 16, 16), (groups, each), int8=names
        )
        errors.append(distance(actual, unet(*call)))
    assert errors[0] < 0.005 and errors[1] > 4 * errors[0]


def int8_layer(layer, precision):
    """The pieces for one linear layer without a bias, as a function."""
    t = Tracer({"0.weight": tuple(layer.weight.shape)}, Forms(int8=frozenset("0")))
    t.output("output", t.linear(t.input("x", 1, 8, layer.in_features), "0"))
    first, second, third = (
        OnnxEngine(piece_model(piece).SerializeToString()) for piece in cut(t, precision).pieces
    )

    def run(x, smoothing):
        smoothing, matrix, scales = quantise([layer], smoothing)
        smoothed, peaks = first(x, smoothing)
        return third(*second(smoothed, peaks, matrix), scales, peaks)[0]

    return run


def test_the_simulation_computes_what_the_engines_do():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32, bias=False)).requires_grad_(False)
    x = torch.randn(1, 8, 64) * torch.rand(64) * 10
    exact = model(x)
    actual = int8_layer(model[0], "fp32")(x, calibrate({"0": model}, lambda: model(x))["0"])
    with simulated_int8(model, lambda: model(x)) as share:
        assert share == 1 and distance(actual, model(x)) < 1e-5 < 1e-3 < distance(actual, exact)
    assert torch.equal(model(x), exact)


def test_in_fp16_each_token_keeps_its_size_and_no_overflow_is_hidden():
    torch.manual_seed(0)
    layer = nn.Linear(64, 32, bias=False).requires_grad_(False)
    x = (torch.randn(1, 8, 64) * torch.tensor([1e-2, 1, 1e2, 1e4, 0, 1, 1, 1])[:, None]).half()
    x[0, 5, 9], x[0, 6, 9], x[0, 7, 63] = torch.nan, torch.inf, -torch.inf
    (actual,) = int8_layer(layer, "fp16")(x, torch.ones(64).half())
    assert max(map(distance, actual[:4], layer(x[0, :4].float()))) < 0.02
    assert not actual[4].any() and not actual[5:].isfinite().any()


def test_at_full_size_most_arithmetic_is_int8_and_all_of_it_is_counted():
    forms = Forms(int8=frozenset(int8.int8_groups(SDXL)))
    program = SDXL.program("fp16", Dims(2, 128, 128, 77), forms)
    assert int8_share(program) >= 0.8
    matrices = (value for key, value in program.quantised.items() if key.field == "matrix")
    stacks = [weight for weight in program.weights if "attn2.to_k" in weight.parts[0]]
    assert sum(math.prod(each.shape) for each in (*matrices, *stacks, *stacks)) == int8.int8_bytes(
        SDXL
    )

    counts = operations(SD15.program("fp16", Dims(2, 64, 64, 77), Forms(mirrored=False)))
    with torch.device("meta"):
        unet, call = (
            UNet(SD15),
            (torch.empty(2, 4, 64, 64), torch.empty(2), torch.empty(2, 77, 768)),
        )
        with FlopCounterMode(display=False) as counter:
            unet(*call)
    assert sum(counts.values()) == counter.get_total_flops()
