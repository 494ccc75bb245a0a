"""Sizes of calls, tensors and weights."""

from typing import Literal, NamedTuple

Precision = Literal["fp16", "bf16", "fp32"]  # a module may be bf16, but no engine is
ITEM_BYTES = {"fp16": 2, "bf16": 2, "fp32": 4}
# The user's setting "precision": how engines compute with the weights, whatever those are held in.
Arithmetic = Literal["automatic", "exact", "fp16 sums", "int8"]
INT8_PEAK = 127  # what a token's, or an output's, largest value is rounded to
INT8_UNIT = 2**-7  # what a product counts each step of int8 as, so that its sums fit in fp16
Shapes = dict[str, tuple[int, ...]]  # of a module's weights, by name
GROUPS = 32  # of every group norm in Stable Diffusion
LAYER_NORM_EPSILON = 1e-5
MAX_ELEMENTS = 2**31 - 1  # in a tensor that TensorRT computes


class Shape(NamedTuple):
    """One call: rows of the batch, the size in latent pixels, and the context's length."""

    rows: int
    height: int
    width: int
    tokens: int

    @property
    def pixels(self) -> int:
        return self.rows * self.height * self.width


class Open(NamedTuple):
    """A size that an engine takes from 1 to `high`, and is tuned for at `best`."""

    name: str
    best: int = 1
    high: int = 2**31 - 1


Size = int | Open
Sizes = tuple[Size, ...]


class Dims(NamedTuple):
    """A Shape in which any size may be left open."""

    rows: Size = Open("rows")
    height: Size = Open("height")
    width: Size = Open("width")
    tokens: Size = Open("tokens")

    def at_level(self, level: int) -> "Dims":
        """After the image has been halved so many times."""
        factor = 0.5**level
        return self._replace(height=scaled(self.height, factor), width=scaled(self.width, factor))


def scaled(size: Size, factor: float) -> Size:
    """Rounded up, as a convolution with a stride does it."""
    if isinstance(size, int):
        return -int(-size * factor // 1)
    best, high = (-int(-end * factor // 1) for end in size[1:])  # type: ignore[operator]
    return Open(size.name, best, high)


def best_of(size: Size) -> int:
    return size if isinstance(size, int) else size.best


def high_of(size: Size) -> int:
    return size if isinstance(size, int) else size.high


def area(height: Size, width: Size) -> Size:
    if isinstance(height, int) and isinstance(width, int):
        return height * width
    return Open("pixels", best_of(height) * best_of(width), high_of(height) * high_of(width))
