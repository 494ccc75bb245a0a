"""A torch UNet with the WebUI's names and arithmetic, to compare engines with outside it."""

import math
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..networks import layers
from ..networks.unet import Architecture
from ..program.shapes import GROUPS

M = TypeVar("M", bound=nn.Module)


class GroupNorm32(nn.GroupNorm):
    def __init__(self, channels: int) -> None:
        super().__init__(GROUPS, channels)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float() if torch.is_autocast_enabled() else x).type(x.dtype)


def conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2)


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.SiLU(), nn.Linear(outputs, outputs))


class Residual(nn.Module):
    def __init__(self, layer: layers.Residual) -> None:
        super().__init__()
        inputs, c = layer.inputs, layer.channels
        self.in_layers = nn.Sequential(GroupNorm32(inputs), nn.SiLU(), conv(inputs, c))
        self.emb_layers = nn.Sequential(nn.SiLU(), nn.Linear(layer.embedding, c))
        self.out_layers = nn.Sequential(GroupNorm32(c), nn.SiLU(), nn.Identity(), conv(c, c))
        self.skip_connection = nn.Identity() if inputs == c else conv(inputs, c, 1)

    def forward(self, x: Tensor, emb: Tensor) -> Tensor:
        h = self.in_layers(x) + self.emb_layers(emb)[:, :, None, None]
        return self.skip_connection(x) + self.out_layers(h)


class Attention(nn.Module):
    def __init__(self, channels: int, source: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_q = nn.Linear(channels, channels, bias=False)
        self.to_k = nn.Linear(source, channels, bias=False)
        self.to_v = nn.Linear(source, channels, bias=False)
        self.to_out = nn.Sequential(nn.Linear(channels, channels))

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        source = x if context is None else context
        projected = self.to_q(x), self.to_k(source), self.to_v(source)
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in projected)
        return self.to_out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class GatedGelu(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.proj = nn.Linear(channels, 8 * channels)

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.proj(x).chunk(2, dim=-1)
        return value * F.gelu(gate)


class FeedForward(nn.Module):
    def __init__(self, c: int) -> None:
        super().__init__()
        self.net = nn.Sequential(GatedGelu(c), nn.Identity(), nn.Linear(4 * c, c))

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)


class Stage(nn.Module):
    def __init__(self, layer: layers.Transformer) -> None:
        super().__init__()
        c = layer.channels
        self.attn1 = Attention(c, c, layer.heads)
        self.attn2 = Attention(c, layer.context, layer.heads)
        self.ff = FeedForward(c)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(c) for _ in range(3))

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        x = self.attn1(self.norm1(x)) + x
        x = self.attn2(self.norm2(x), context) + x
        return self.ff(self.norm3(x)) + x


class Transformer(nn.Module):
    def __init__(self, layer: layers.Transformer) -> None:
        super().__init__()
        c, self.linear = layer.channels, layer.linear
        self.norm = nn.GroupNorm(GROUPS, c, eps=1e-6)
        self.proj_in = nn.Linear(c, c) if layer.linear else conv(c, c, 1)
        self.transformer_blocks = nn.ModuleList(Stage(layer) for _ in range(layer.depth))
        self.proj_out = nn.Linear(c, c) if layer.linear else conv(c, c, 1)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        rows, channels, height, width = x.shape
        h = self.norm(x) if self.linear else self.proj_in(self.norm(x))
        h = h.permute(0, 2, 3, 1).reshape(rows, height * width, channels)
        h = self.proj_in(h) if self.linear else h
        for stage in self.transformer_blocks:
            h = stage(h, context)
        h = self.proj_out(h) if self.linear else h
        h = h.view(rows, height, width, channels).permute(0, 3, 1, 2)
        return (h if self.linear else self.proj_out(h)) + x


class Downsample(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.op = conv(channels, channels, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.op(x)


class Upsample(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = conv(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.interpolate(x, scale_factor=2))


class Block(nn.Sequential):
    def __init__(self, block: layers.Block) -> None:
        super().__init__(*map(_module, block))

    def forward(self, x: Tensor, emb: Tensor, context: Tensor) -> Tensor:  # type: ignore[override]
        for layer in self:
            if isinstance(layer, Residual):
                x = layer(x, emb)
            else:
                x = layer(x, context) if isinstance(layer, Transformer) else layer(x)
        return x


def _module(layer: layers.Layer) -> nn.Module:
    match layer:
        case layers.Stem():
            return conv(layer.inputs, layer.channels)
        case layers.Residual():
            return Residual(layer)
        case layers.Transformer():
            return Transformer(layer)
        case layers.Downsample():
            return Downsample(layer.channels)
        case layers.Upsample():
            return Upsample(layer.channels)


class UNet(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.model_channels = architecture.stem.channels
        self.time_embed = mlp(self.model_channels, architecture.embedding)
        if architecture.label:
            self.label_emb = nn.Sequential(mlp(architecture.label, architecture.embedding))
        self.input_blocks = nn.ModuleList(map(Block, architecture.down))
        self.middle_block = Block(architecture.middle)
        self.output_blocks = nn.ModuleList(map(Block, architecture.up))
        last = architecture.up[-1][-1].channels
        self.out = nn.Sequential(
            GroupNorm32(last), nn.SiLU(), conv(last, architecture.out_channels)
        )

    def embed(self, timesteps: Tensor, y: Tensor | None, dtype: torch.dtype) -> Tensor:
        half = self.model_channels // 2
        steps = torch.arange(half, dtype=torch.float32, device=timesteps.device)
        angles = timesteps[:, None].float() * torch.exp(-math.log(10_000) * steps / half)
        emb = self.time_embed(torch.cat([angles.cos(), angles.sin()], dim=1).to(dtype))
        return emb if y is None else emb + self.label_emb(y)

    def forward(
        self, x: Tensor, timesteps: Tensor, context: Tensor, y: Tensor | None = None
    ) -> Tensor:
        emb = self.embed(timesteps, y, x.dtype)
        skips = []
        for block in self.input_blocks:
            x = block(x, emb, context)
            skips.append(x)
        x = self.middle_block(x, emb, context)
        for block in self.output_blocks:
            skip = skips.pop()
            if x.shape[2:] != skip.shape[2:]:
                x = F.interpolate(x, skip.shape[2:])
            x = block(torch.cat([x, skip], dim=1), emb, context)
        return self.out(x)


@torch.no_grad()
def randomise(module: M, seed: int = 0) -> M:
    """Seeded weights of a usual size in every layer: one left at zero would hide those before."""
    generator = torch.Generator(next(module.parameters()).device).manual_seed(seed)
    for name, weight in module.named_parameters():
        if weight.dim() > 1:
            bound = weight[0].numel() ** -0.5
            weight.uniform_(-bound, bound, generator=generator)
        else:
            weight.normal_(float(name.endswith("weight")), 0.05, generator=generator)
    return module.eval().requires_grad_(False)


def random_unet(
    architecture: Architecture,
    seed: int = 0,
    device: str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> UNet:
    with torch.device("meta"):
        unet = UNet(architecture).to(dtype)
    return randomise(unet.to_empty(device=device), seed)
