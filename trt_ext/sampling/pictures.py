"""What the WebUI does to an upscaler's tiles with Pillow, done on the card.

A picture is (height, width, 3) bytes.
"""

import math

import torch
from torch import Tensor

LOBES = 3  # of Pillow's Lanczos filter
BLOCK = 256  # lines of a resized picture that are made at a time


def paste(canvas: Tensor, tile: Tensor, start: int, overlap: int, axis: int) -> None:
    """Its first `overlap` lines along the axis fade in, unless it starts the canvas. What falls
    before the canvas is lost."""
    hidden = max(-start, 0)
    tile = tile.to(canvas.device).movedim(axis, 0)[hidden:]
    place = canvas.movedim(axis, 0)[start + hidden :][: len(tile)]
    tile, fading = tile[: len(place)], min(max(overlap - hidden, 0), len(place)) if start else 0
    steps = torch.arange(hidden, hidden + fading, device=canvas.device)
    shares = (steps * 255 // max(overlap, 1) / 255).view(-1, 1, 1)
    place[:fading] = torch.lerp(place[:fading].float(), tile[:fading].float(), shares).round_()
    place[fading:] = tile[fading:]


def shrink(picture: Tensor, height: int, width: int, device: torch.device) -> Tensor:
    """As Pillow's Lanczos filter does. The work is on `device`, and the result beside `picture`."""
    with torch.autocast(device.type, enabled=False):
        return _shrink_axis(_shrink_axis(picture, 1, width, device), 0, height, device)


def _shrink_axis(picture: Tensor, axis: int, size: int, device: torch.device) -> Tensor:
    before = picture.shape[axis]
    if size == before:
        return picture
    ratio, blocks = before / size, []
    for first in range(0, size, BLOCK):
        last = min(first + BLOCK, size)
        start = max(math.floor((first - LOBES) * ratio), 0)
        stop = min(math.ceil((last + LOBES) * ratio), before)
        centres = (torch.arange(last - first, device=device) + 0.5) + (first - start / ratio)
        gaps = (torch.arange(stop - start, device=device) + 0.5) / ratio - centres[:, None]
        weights = gaps.sinc() * (gaps / LOBES).sinc() * (gaps.abs() < LOBES)
        lines = picture.narrow(axis, start, stop - start).to(device).float()
        sums = torch.tensordot(weights / weights.sum(1, keepdim=True), lines, ([1], [axis]))
        blocks.append(sums.round_().clamp_(0, 255).byte().movedim(0, axis).to(picture.device))
    return torch.cat(blocks, axis)
