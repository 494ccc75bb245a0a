"""Architectures made from a few numbers, for the demo and the benchmarks."""

from collections.abc import Sequence

from .layers import Block, Downsample, Layer, Residual, Stem, Transformer, Upsample
from .unet import Architecture


def design(
    widths: Sequence[int],
    depths: Sequence[int],
    context: int,
    *,
    heads: int | None = None,
    head_size: int = 64,
    middle_depth: int | None = None,
    repeats: int = 2,
    in_channels: int = 4,
    label: int | None = None,
) -> Architecture:
    """A UNet with one width and one transformer depth for each resolution.

    With `heads` it is laid out like SD 1, and with `head_size` like SD 2 and SDXL.
    """
    embedding = 4 * widths[0]

    def pair(name: str, inputs: int, width: int, depth: int) -> list[Layer]:
        count = heads or width // head_size
        attention = Transformer(f"{name}.1", width, count, depth, context, linear=not heads)
        return [Residual(f"{name}.0", inputs, width, embedding), *([attention] if depth else [])]

    down: list[Block] = [(Stem("input_blocks.0.0", in_channels, widths[0]),)]
    for level, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        if level:
            down.append((Downsample(f"input_blocks.{len(down)}.0", widths[level - 1]),))
        for _ in range(repeats):
            name = f"input_blocks.{len(down)}"
            down.append(tuple(pair(name, down[-1][-1].channels, width, depth)))

    channels = widths[-1]
    middle = pair("middle_block", channels, channels, middle_depth or max(depths))
    middle.append(Residual("middle_block.2", channels, channels, embedding))

    up: list[Block] = []
    for level in reversed(range(len(widths))):
        for index in range(repeats + 1):
            name, skip = f"output_blocks.{len(up)}", down[-1 - len(up)][-1].channels
            layers = pair(name, channels + skip, widths[level], depths[level])
            channels = widths[level]
            if level and index == repeats:
                layers.append(Upsample(f"{name}.{len(layers)}", channels))
            up.append(tuple(layers))
    return Architecture(tuple(down), tuple(middle), tuple(up), 4, label)


SD15 = design((320, 640, 1280, 1280), (1, 1, 1, 0), 768, heads=8)
SDXL = design((320, 640, 1280), (0, 2, 10), 2048, label=2816)
SMALL = design((64, 128), (1, 1), 1024, repeats=1)
