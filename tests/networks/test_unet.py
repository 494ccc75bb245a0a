"""The programs against an implementation that is not ours, and against our torch modules."""

import hashlib
from dataclasses import replace

import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trt_ext.graph import norms
from trt_ext.graph.builder import Builder, Tensor
from trt_ext.graph.export import standalone_model
from trt_ext.graph.write import piece_model
from trt_ext.networks import designs
from trt_ext.networks.int8 import int8_groups
from trt_ext.networks.parts import block_part, live_block, live_head
from trt_ext.networks.recognise import recognise
from trt_ext.networks.text import TextLayer
from trt_ext.networks.unet import ShortStep
from trt_ext.networks.upscalers import Compact, Rrdb
from trt_ext.networks.vae import DecoderArchitecture, EncoderArchitecture
from trt_ext.program import REVISION
from trt_ext.program.shapes import Dims, Shape
from trt_ext.program.tracer import HEAVY, Forms
from trt_ext.reference.torch_unet import UNet, random_unet, randomise
from trt_ext.reference.torch_vae import Decoder, Encoder
from trt_ext.runtime.measure import distance
from trt_ext.sampling.standalone import random_call

from ..support import TINY_XL, resize_as_forge_does, run_program, set_seamless
from . import diffusers_unet

IN_TORCH = st.sets(st.sampled_from(HEAVY)).map(lambda kinds: tuple(sorted(kinds)))
SD1 = {
    "attention": (1, 1, 1, 0),
    "block_out_channels": (32, 64, 64, 64),
    "cross_attention_dim": 768,
    "attention_head_dim": 8,
}
SD2 = {
    "attention": (1, 1, 0),
    "block_out_channels": (64, 128, 128),
    "cross_attention_dim": 1024,
    "attention_head_dim": (1, 2, 2),
    "use_linear_projection": True,
}
XL = SD2 | {
    "attention": (0, 1, 1),
    "cross_attention_dim": 2048,
    "label": 2816,
    "transformer_layers_per_block": (1, 2, 3),
}
FAMILIES = {
    "SD 1": SD1,
    "SD 1 inpainting": SD1 | {"in_channels": 9},
    "SD 1 pix2pix": SD1 | {"in_channels": 8},
    "SD 2": SD2,
    "SD 2 depth": SD2 | {"in_channels": 5},
    "SD 2 unCLIP": SD2 | {"label": 1536},
    "SDXL": XL,
    "SDXL refiner": XL | {"attention": (0, 1, 0), "cross_attention_dim": 1280, "label": 2560},
    "SDXL (SSD-1B)": XL | {
        "mid_block_type": "UNetMidBlock2D",
        "transformer_layers_per_block": [[1, 1], [2, 1], [2, 3]],
        "reverse_transformer_layers_per_block": [[2, 2, 4], [2, 1, 1], [1, 1, 1]],
    },
    "SD 1 (no middle block)": SD1 | {"mid_block_type": None, "layers_per_block": 1},
}  # fmt: skip


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_agrees_with_diffusers(family):
    theirs, state = diffusers_unet.make(**FAMILIES[family])
    architecture = recognise({name: tuple(weight.shape) for name, weight in state.items()})
    assert architecture.title.startswith(family.split(" (")[0] + " (")
    call = random_call(architecture, Shape(3, 8, 16, 154), "cpu", torch.float32)
    call = call._replace(timesteps=torch.tensor([0.0, 333.25, 999.0]))
    expected = theirs(*call[:3], class_labels=call.y).sample
    ours = UNet(architecture)
    ours.load_state_dict(state)
    assert distance(ours.requires_grad_(False)(*call), expected) < 1e-4
    for forms in ({}, {"mirrored": False}, {"in_torch": HEAVY}):
        assert distance(run_program(architecture, ours, call.inputs(), **forms)[0], expected) < 1e-4


@settings(max_examples=30)
@given(
    shape=st.builds(
        Shape, st.integers(1, 3), st.integers(8, 33), st.integers(8, 21), st.integers(1, 90)
    ),
    pinned=st.booleans(),
    forms=st.builds(Forms, IN_TORCH, st.booleans(), st.booleans()),
)
def test_any_shape_in_any_forms(shape, pinned, forms):
    unet = set_seamless(random_unet(TINY_XL), forms.seamless)
    call, dims = random_call(TINY_XL, shape, "cpu", torch.float32), Dims(*shape[: 3 * pinned])
    actual, deep = run_program(TINY_XL, unet, call.inputs(), dims, **vars(forms))
    assert distance(actual, unet(*call)) < 1e-4
    inputs = call.inputs() | {"deep": deep}
    (again,) = run_program(ShortStep(TINY_XL), unet, inputs, dims, **vars(forms))
    assert distance(again, actual) < 1e-5


@settings(max_examples=15)
@given(
    size=st.tuples(st.integers(8, 19), st.integers(8, 19)),
    pinned=st.booleans(),
    forms=st.builds(Forms, IN_TORCH, st.booleans(), st.booleans(), st.just(True)),
)
def test_an_odd_size_cut_before_the_convolution_needs_no_other_engines(size, pinned, forms):
    unet = set_seamless(random_unet(TINY_XL), forms.seamless)
    call = random_call(TINY_XL, Shape(2, *size, 9), "cpu", torch.float32)
    dims = Dims(2, *size) if pinned else Dims()
    actual, _ = run_program(TINY_XL, unet, call.inputs(), dims, **vars(forms))
    resize_as_forge_does(unet, size)
    assert distance(actual, unet(*call)) < 1e-4
    ours, usual = (replace(forms, crops_first=each) for each in (True, False))
    assert TINY_XL.program("fp16", dims, ours).pieces == TINY_XL.program("fp16", dims, usual).pieces


@pytest.mark.parametrize("in_torch", [(), HEAVY])
@pytest.mark.parametrize(
    "name", ["input_blocks.0", "input_blocks.2", "middle_block", "output_blocks.1", "out"]
)
def test_every_part_computes_what_its_module_does(name, in_torch):
    block = random_unet(TINY_XL).get_submodule(name)
    for part in (live_head if name == "out" else live_block)(block).walk():
        width = part.widths["x"]
        sizes = {
            "x": (35, width) if part.takes_tokens else (width, 5, 7),
            "emb": (256,),
            "context": (9, 80),
        }
        inputs = {key: torch.randn(2, *sizes[key]) for key in part.widths}
        before = inputs["x"].clone()
        (actual,) = run_program(part, block, inputs, in_torch=in_torch)
        is_block = not part.path and name != "out"
        arguments = map(inputs.get, sizes) if is_block else inputs.values()
        assert distance(actual, block.get_submodule(part.path)(*arguments)) < 1e-4, part.path
        assert torch.equal(inputs["x"], before)


@given(st.sampled_from([designs.SD15, designs.SDXL]), st.integers(8, 200), st.booleans(), IN_TORCH)
@settings(max_examples=12)
def test_blocks_and_the_short_step_have_no_pieces_of_their_own(a, side, pinned, in_torch):
    best = Shape(2, side, 64, 77)
    dims = Dims(*best[:3]) if pinned else a.range_dims(best, Shape(8, 200, 200, 77))
    forms, level = Forms(in_torch), 0
    whole = set(a.program("fp16", dims, forms).pieces)
    assert set(ShortStep(a).program("fp16", dims, forms).pieces) <= whole and len(whole) < 70
    for layers in (*a.down, a.middle, *a.up):
        assert set(block_part(layers).program("fp16", dims.at_level(level), forms).pieces) <= whole
        level += {"Downsample": 1, "Upsample": -1}.get(type(layers[-1]).__name__, 0)


@pytest.mark.parametrize("forms", [{}, {"mirrored": False}, {"seamless": True}])
@pytest.mark.parametrize(
    "half, module, size",
    [(DecoderArchitecture, Decoder, (4, 11, 13)), (EncoderArchitecture, Encoder, (3, 44, 52))],
)
def test_the_vae(half, module, size, forms):
    architecture, x = half((64, 64, 32), 2), torch.randn(1, *size)
    module = set_seamless(randomise(module(architecture)), "seamless" in forms)
    (actual,) = run_program(architecture, module, {"x": x}, Dims(1, 11, 13, 0), **forms)
    assert distance(actual, module(x)) < 1e-4


@pytest.mark.parametrize(
    "norm, width, channels, fixed",
    [
        (norms.plain, 14, 64, True),
        (norms.by_group, 14, 256, True),
        (norms.by_line, 14, 64, True),
        (norms.by_line, 256, 128, True),  # two groups to a vector
        (norms.by_line, 14, 64, False),
        (norms.by_line, 14, 256, False),
    ],
)
@pytest.mark.parametrize("offset, spread", [(0, 1), (20, 1), (0, 1e4), (0.5, 0)])
def test_each_form_of_group_norm_in_fp16(norm, width, channels, fixed, offset, spread):
    x = (torch.randn(2, 9, width, channels) * spread + offset).half()
    scale, bias, g = (
        torch.rand(channels).half() + 0.5,
        torch.randn(channels).half(),
        Builder("fp16"),
    )
    g.input("x", x.shape)
    image = Tensor(g, "x", "fp16", tuple(x.shape) if fixed else (None, None, None, channels))
    y = norm(image, g.input("scale", [channels]), g.input("bias", [channels]), 1e-6)
    g.output("output", y.to("fp16"), x.shape)
    session = onnxruntime.InferenceSession(g.finish("norm").SerializeToString())
    feed = {"x": x.numpy(), "scale": scale.numpy(), "bias": bias.numpy()}
    actual = torch.from_numpy(session.run(None, feed)[0]).permute(0, 3, 1, 2)
    planes = x.double().permute(0, 3, 1, 2)
    expected = torch.nn.functional.group_norm(planes, 32, scale.double(), bias.double(), 1e-6)
    assert distance(actual, expected, floor=1) < 1e-3 + offset * 3e-4


@pytest.mark.parametrize("architecture", [designs.SD15, designs.SDXL])
def test_full_size_graphs_are_standard_onnx(architecture):
    whole, weights = standalone_model(architecture, "fp16")
    for name, weight in weights.items():
        whole.graph.input.append(
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT16, weight.shape)
        )
    for model in (whole, *map(piece_model, architecture.program("fp16", Dims(), Forms()).pieces)):
        onnx.checker.check_model(model, full_check=True)
        assert {node.domain for node in model.graph.node} == {""} and model.ByteSize() < 2**21


def test_no_piece_depends_on_the_length_of_the_prompt():
    short, long = (designs.SDXL.program("fp16", Dims(2, 64, 64, n), Forms()) for n in (77, 231))
    assert short.pieces == long.pieces


def test_a_changed_graph_has_a_new_revision():
    """Stored engines are keyed by REVISION. If this fails, raise it and record the new digest."""
    total, text = hashlib.sha256(), TextLayer("open_clip", 64, 2, 96, False)
    for network in (designs.SD15, TINY_XL, DecoderArchitecture(), EncoderArchitecture(), text):
        for dims in (Dims(), Dims(2, 64, 64, 77), Dims(1, 304, 208, 77)):
            for forms in (Forms(), Forms(HEAVY, seamless=True), Forms(mirrored=False)):
                for piece in network.program("fp16", dims, forms).pieces:
                    total.update(piece_model(piece).graph.SerializeToString())
    for network in (Rrdb(64, 2, 4), Rrdb(64, 2, 2, 2), Compact(64, 16, 4)):
        forms = Forms(half_sums=network.half_sums)
        for piece in network.program("fp16", Dims(2, 192, 192, 0), forms).pieces:
            total.update(piece_model(piece).graph.SerializeToString())
    reduced = Forms(half_sums=HEAVY, int8=frozenset(int8_groups(designs.SD15)))
    for piece in designs.SD15.program("fp16", Dims(2, 64, 64, 77), reduced).pieces:
        total.update(piece_model(piece).graph.SerializeToString())
    assert (REVISION, total.hexdigest()[:16]) == (5, "505ddc15eb913afc")
