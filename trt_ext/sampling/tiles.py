"""Tiled diffusion: a large call as overlapping small ones, blended smoothly."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..program.shapes import Shape
from .call import Call

BATCH_PIXELS = 32_768  # latent pixels in a batch of tiles: enough to fill a card, and 0.5 GB


@dataclass(frozen=True)
class Tiling:
    """In latent pixels."""

    height: int
    width: int
    overlap: int

    def of(self, shape: Shape) -> Shape:
        """The shape of one tile of such a call."""
        return shape._replace(height=self.height, width=self.width)

    def within(self, shape: Shape) -> "Tiling":
        return Tiling(min(self.height, shape.height), min(self.width, shape.width), self.overlap)


def starts(length: int, tile: int, overlap: int) -> list[int]:
    """The fewest evenly spread tiles that cover a length with at least this overlap."""
    steps = -(-(length - tile) // max(tile - overlap, 1))
    return [round(index * (length - tile) / max(steps, 1)) for index in range(steps + 1)]


def shares(length: int, tile: int, overlap: int, device: torch.device) -> dict[int, Tensor]:
    """Each tile's weights along one axis, by its start. They add up to 1 at every pixel.

    A weight falls to nearly nothing at the tile's edge, where its view of the picture is worst.
    """
    position = (torch.arange(tile, device=device) + 0.5) / tile
    window = torch.sin(torch.pi * position) ** 2
    total = torch.zeros(length, device=device)
    for start in (places := starts(length, tile, overlap)):
        total[start : start + tile] += window
    return {start: window / total[start : start + tile] for start in places}


def run_tiled(unet: Callable[[Call], Tensor], call: Call, tiling: Tiling) -> Tensor:
    """Each row keeps its own prompt, time and `y`. Inpainting's channels are cut with x."""
    x, height, width = call.x, tiling.height, tiling.width
    down = shares(x.shape[2], height, tiling.overlap, x.device)
    across = shares(x.shape[3], width, tiling.overlap, x.device)
    corners = list(itertools.product(down, across))
    if len(corners) == 1:
        return unet(call)

    most = max(BATCH_PIXELS // (len(x) * height * width), 1)
    canvas = None
    for first in range(0, len(corners), most):
        batch = corners[first : first + most]
        tiles = torch.cat([x[:, :, top : top + height, left : left + width] for top, left in batch])
        rest = (None if part is None else torch.cat([part] * len(batch)) for part in call[1:])
        results = unet(Call(tiles, *rest))  # type: ignore[arg-type]
        if canvas is None:
            canvas = x.new_zeros((len(x), results.shape[1], *x.shape[2:]), dtype=torch.float32)
        for (top, left), result in zip(batch, results.split(len(x)), strict=True):
            weight = down[top][:, None] * across[left]
            canvas[:, :, top : top + height, left : left + width].addcmul_(result, weight)
    assert canvas is not None
    return canvas.to(results.dtype)
