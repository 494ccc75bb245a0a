"""What is timed, with the same seeded weights and inputs for every system."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch
from torch import Tensor, nn

from trt_ext.networks import designs
from trt_ext.networks.unet import Architecture
from trt_ext.networks.vae import DecoderArchitecture, EncoderArchitecture, VaeHalf
from trt_ext.profiles.profile import call_shape
from trt_ext.program.shapes import Shape
from trt_ext.reference.torch_unet import UNet, conv, random_unet, randomise
from trt_ext.reference.torch_vae import Decoder, Encoder
from trt_ext.runtime.memory import DTYPES
from trt_ext.sampling.call import Call
from trt_ext.sampling.standalone import random_call, this_machine
from trt_ext.sampling.tiles import Tiling

DEVICE, PRECISION, TOOLCHAIN = this_machine()
DTYPE = DTYPES[PRECISION]
MODELS = {"sd15": designs.SD15, "sdxl": designs.SDXL, "toy": designs.SMALL}
TILING = Tiling(96, 96, 48)

# "first" is a picture at a shape never used before, and "convert" one right after Convert.
Kind = Literal[
    "unet", "vae", "encoder", "picture", "blocks", "controlnet", "tiled", "first", "convert"
]


@dataclass(frozen=True)
class Case:
    name: str
    shape: Shape
    kind: Kind = "unet"
    peers: bool = True  # torch-compile and tensorrt-baked take minutes to prepare for each shape
    main: bool = False  # also gets fast mode and the switches

    @property
    def model(self) -> str:
        return self.name.split("-")[0]

    @property
    def architecture(self) -> Architecture:
        return MODELS[self.model]

    def call(self) -> Call:
        return random_call(self.architecture, self.shape, DEVICE, DTYPE)

    @property
    def happens_once(self) -> bool:
        return self.kind in ("first", "convert")

    @property
    def is_vae(self) -> bool:
        return self.kind in ("vae", "encoder")

    def vae_input(self) -> Tensor:
        latent = self.call().x[:1]
        if self.kind != "encoder":
            return latent
        side = vae_architecture(self.model, self.kind).scale
        return nn.functional.interpolate(latent[:, :3], scale_factor=side, mode="bilinear")


def _around(name: str, shape: Shape, *kinds: Kind) -> list[Case]:
    extra = [
        Case(f"{name}-{kind}", shape, kind, peers=kind in ("vae", "picture")) for kind in kinds
    ]
    return [Case(name, shape, main=True), *extra, Case(f"{name}-convert", shape, "convert", False)]


def _first(model: str, **shapes: Shape) -> list[Case]:
    return [Case(f"{model}-new-{new}", shape, "first", False) for new, shape in shapes.items()]


CASES = [
    *_around(
        "sd15-512", call_shape(1, 512, 512), "vae", "encoder", "picture", "blocks", "controlnet"
    ),
    Case("sd15-512x768", call_shape(1, 512, 768)),
    Case("sd15-1024", call_shape(1, 1024, 1024)),
    Case("sd15-512-batch4", call_shape(4, 512, 512)),
    Case("sd15-512-150tokens", call_shape(1, 512, 512, 150)),
    Case("sd15-776x520-batch3", call_shape(3, 776, 520), peers=False),
    Case("sd15-4096x2048-tiled", call_shape(1, 4096, 2048), "tiled", peers=False),
    *_first(
        "sd15",
        size=call_shape(1, 704, 576),
        batch=call_shape(2, 512, 512),
        prompt=call_shape(1, 512, 512, 225),
    ),
    *_around("sdxl-1024", call_shape(1, 1024, 1024), "blocks", "controlnet"),
    Case("sdxl-832x1216", call_shape(1, 832, 1216)),
    Case("sdxl-1000x760", call_shape(1, 1000, 760), peers=False),
    *_first(
        "sdxl",
        size=call_shape(1, 1152, 896),
        batch=call_shape(2, 1024, 1024),
        prompt=call_shape(1, 1024, 1024, 225),
    ),
    *_around(
        "toy-256", call_shape(1, 256, 256), "vae", "encoder", "picture", "blocks", "controlnet"
    ),
    *_first("toy", size=call_shape(1, 320, 256)),
]


@cache
def unet_of(model: str, seed: int = 0) -> UNet:
    return random_unet(MODELS[model], seed, DEVICE, DTYPE)


def vae_architecture(model: str, kind: Kind) -> VaeHalf:
    half = EncoderArchitecture if kind == "encoder" else DecoderArchitecture
    return half((64, 32), 1) if model == "toy" else half()


@cache
def _vae_half(a: VaeHalf) -> nn.Module:
    module = (Decoder if isinstance(a, DecoderArchitecture) else Encoder)(a)  # type: ignore[arg-type]
    return randomise(module.to(DEVICE, DTYPE))


def vae_of(case: Case) -> nn.Module:
    """The encoder for a case of that kind, and else the decoder."""
    return _vae_half(vae_architecture(case.model, case.kind))


class Controlled(nn.Module):
    """A UNet driven block by block beside a control model, the way that ControlNet does it."""

    def __init__(self, model: str, control: bool) -> None:
        super().__init__()
        a, self.unet = MODELS[model], unet_of(model)
        self.control = random_unet(a, 1, DEVICE, DTYPE) if control else None
        if self.control:
            del self.control.output_blocks
            widths = [block[-1].channels for block in (*a.down, a.middle)]
            self.outlets = nn.ModuleList(conv(width, width, 1) for width in widths)
            steps = (
                (3, 16, 1),
                (16, 16, 1),
                (16, 32, 2),
                (32, 32, 1),
                (32, 96, 2),
                (96, 96, 1),
                (96, 256, 2),
            )
            layers = (
                layer for i, o, stride in steps for layer in (conv(i, o, 3, stride), nn.SiLU())
            )
            self.hint = nn.Sequential(*layers, conv(256, widths[0]))
            for part in (self.outlets, self.hint):
                randomise(part.to(DEVICE, DTYPE))

    def _encode(self, unet: UNet, call: Call, hint: Tensor | None) -> tuple[list[Tensor], Tensor]:
        x, emb, outputs = call.x, unet.embed(call.timesteps, call.y, call.x.dtype), list[Tensor]()
        for block in (*unet.input_blocks, unet.middle_block):
            x = block(x, emb, call.context)
            if hint is not None and not outputs:
                x += hint
            outputs.append(x)
        return outputs, emb

    def forward(self, *tensors: Tensor) -> Tensor:
        call = Call(*tensors)
        skips, emb = self._encode(self.unet, call, None)
        if self.control:
            picture = call.x.new_ones(1, 3, 8 * call.shape.height, 8 * call.shape.width)
            features, _ = self._encode(self.control, call, self.hint(picture))
            skips = [
                a + outlet(b) for a, outlet, b in zip(skips, self.outlets, features, strict=True)
            ]
        x = skips.pop()
        for block in self.unet.output_blocks:
            x = block(torch.cat([x, skips.pop()], dim=1), emb, call.context)
        return self.unet.out(x)


@cache
def module_of(model: str, kind: Kind) -> nn.Module:
    driven = kind in ("blocks", "controlnet")
    return Controlled(model, kind == "controlnet") if driven else unet_of(model)


def forget_extras() -> None:
    """So that one case's control model or VAE does not count towards the next one's memory."""
    module_of.cache_clear()
    _vae_half.cache_clear()
