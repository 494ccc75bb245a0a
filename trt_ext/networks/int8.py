"""Which of a UNet's layers gain by INT8, and the memory that their quantised weights take."""

import math
from collections.abc import Iterator
from functools import lru_cache

from .layers import Layer, Residual, Transformer, Upsample
from .unet import Architecture

# INT8 costs attention's products further passes over their tokens. It costs a convolution the nine
# taps that are written and read back, since TensorRT-RTX has INT8 only for products. With fewer
# input channels than this, those take longer than INT8 saves.
LEAST_INPUTS = 1280
_STACKED = ("attn2.to_k.weight", "attn2.to_v.weight")


def _groups(layer: Layer) -> Iterator[tuple[str, ...]]:
    """A transformer's way in and out and the shortcuts carry the whole image, and not a change to
    it. They are under 3% of SDXL's arithmetic, and would bring most of the error."""
    name = layer.name
    if isinstance(layer, Transformer):
        for stage in layer.stages():
            yield from ((f"{stage}.ff.net.{path}",) for path in ("0.proj", "2"))
            if layer.channels >= LEAST_INPUTS:
                yield tuple(f"{stage}.attn1.to_{part}" for part in "qkv")
                yield from (
                    (f"{stage}.attn{path}",) for path in ("1.to_out.0", "2.to_q", "2.to_out.0")
                )
    elif isinstance(layer, Residual):
        inputs = {"in_layers.2": layer.inputs, "out_layers.3": layer.channels}
        yield from ((f"{name}.{path}",) for path in inputs if inputs[path] >= LEAST_INPUTS)
    elif isinstance(layer, Upsample):  # which runs by taps in any case
        yield (f"{name}.conv",)


@lru_cache(maxsize=16)
def int8_groups(a: Architecture) -> dict[str, tuple[str, ...]]:
    """The layers that share one product, by the first of them."""
    return {group[0]: group for layer in a.layers() for group in _groups(layer)}


@lru_cache(maxsize=16)
def int8_bytes(a: Architecture) -> int:
    """They come on top of the host's own weights, which torch and LoRAs go on using.

    So do the fp16 weights for the prompt's keys and values: their stacks are too large for the gaps
    that they leave in torch's memory.
    """
    shapes, names = a.shapes(), (name for group in int8_groups(a).values() for name in group)
    stacked = (shape for name, shape in shapes.items() if name.endswith(_STACKED))
    return sum(math.prod(shapes[f"{name}.weight"]) for name in names) + 2 * sum(
        map(math.prod, stacked)
    )
