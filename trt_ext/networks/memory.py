"""What a call of a UNet needs: memory on the card, and tensors within TensorRT's limits."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ..program.shapes import MAX_ELEMENTS, Shape
from .layers import Block, Downsample, Layer, Residual, Transformer, Upsample

MAX_SCORES = 2**40  # in attention's scores, which the builder counts although it fuses them
CONTEXT_BYTES = 900 * 2**20  # CUDA itself, with torch's and TensorRT's kernels

# Values for each pixel at a layer's peak, in units of the layer's width, with the gaps that torch's
# allocator leaves between them. `benchmarks.limits` holds the estimate against the card's figure.
_RESIDUAL_PEAK, _TRANSFORMER_PEAK = 4.6, 22


class Level(NamedTuple):
    """What the layers at one resolution need at most, for each of its pixels."""

    alive: float
    widest: int
    heads: int


def with_levels(blocks: Iterable[Block]) -> Iterator[tuple[Layer, int]]:
    """Each layer, with the number of halvings of the smaller of its input and its output."""
    level = 0
    for layer in (layer for block in blocks for layer in block):
        level += isinstance(layer, Downsample)
        yield layer, level
        level -= isinstance(layer, Upsample)


def levels_of(down: Sequence[Block], middle: Block, up: Sequence[Block]) -> tuple[Level, ...]:
    levels: dict[int, Level] = {}
    skips = list[float]()  # each skip connection's values for a pixel of the latent
    layers = with_levels(blocks := (*down, middle, *up))
    for index, block in enumerate(blocks):
        if index > len(down):
            skips.pop()
        for layer, level in islice(layers, len(block)):
            need = Level(0, layer.channels, 0)
            if isinstance(layer, Residual):
                need = Level(_RESIDUAL_PEAK * layer.inputs, layer.inputs, 0)
            elif isinstance(layer, Transformer):
                need = Level(_TRANSFORMER_PEAK * layer.channels, 8 * layer.channels, layer.heads)
            elif isinstance(layer, Downsample | Upsample):  # nine taps of each pixel
                need = Level(14 * layer.channels, 9 * layer.channels, 0)
            need = need._replace(alive=need.alive + sum(skips) * 4**level)
            levels[level] = Level._make(map(max, need, levels.get(level, need)))
        if index < len(down):
            skips.append(block[-1].channels / 4**level)
    return tuple(levels[level] for level in sorted(levels))


def _sides(levels: Sequence[Level], shape: Shape) -> Iterator[tuple[Level, int, int]]:
    for level, need in enumerate(levels):
        yield need, -(-shape.height // 2**level), -(-shape.width // 2**level)


def peak_values(levels: Sequence[Level], shape: Shape) -> int:
    return int(shape.rows * max(need.alive * h * w for need, h, w in _sides(levels, shape)))


def broken_limit(levels: Sequence[Level], shape: Shape) -> str | None:
    for need, height, width in _sides(levels, shape):
        if shape.rows * (height + 2) * (width + 2) * need.widest > MAX_ELEMENTS:  # when padded
            return "needs a tensor of over 2³¹ elements, which is TensorRT's limit"
        if shape.rows * need.heads * (height * width) ** 2 > MAX_SCORES:
            return "needs over 2⁴⁰ attention scores, which is TensorRT's limit"
    return None
