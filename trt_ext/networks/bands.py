"""Runs layers on a large image in horizontal bands, with the result that the whole would give.

All bands have one height, so they share their engines. Each has some of its neighbours' lines too,
since every convolution spoils one more line at its ends. A group norm takes the whole's moments.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ..program.tracer import Tracer, Value

BAND_VALUES = 2**28  # in a band's largest tensor, without its neighbours' lines


@dataclass(frozen=True)
class Bands:
    t: Tracer
    values: tuple[Value, ...]
    height: int = 0  # of each band, when they were cut
    own: tuple[tuple[int, int], ...] = ()  # each band's lines that are not its neighbours'

    def map(self, write: Callable[..., Value], *others: "Bands") -> "Bands":
        """`write` takes a band, and the same band of each of the others."""
        operands = zip(self.values, *(other.values for other in others), strict=True)
        finish = self.t.cut if self.own else lambda x: x
        return replace(self, values=tuple(finish(write(*each)) for each in operands))

    def _stitch(self, bands: list[Value]) -> Value:
        height = bands[0].shape[1]
        assert isinstance(height, int)
        own = [(a * height // self.height, b * height // self.height) for a, b in self.own]
        turned = [(height - stop, height - start) for start, stop in own]
        return self.t.stitch(bands, turned if bands[0].mirrored else own)

    def norm(self, name: str, epsilon: float) -> Callable[[Value], Value]:
        """A group norm and SiLU, to apply to each of these bands."""
        t = self.t
        if not self.own:
            return lambda x: t.group_norm(x, name, epsilon, silu=True)
        moments = self._stitch([t.cut(t.line_moments(band)) for band in self.values])
        return lambda band: t.band_norm(band, moments, name, epsilon)

    def stitched(self) -> Value:
        """After layers that have left each band upright, with its bias added."""
        bands = list(map(self.t.end_piece, self.values))
        return self._stitch(bands) if self.own else bands[0]


def split(
    t: Tracer, x: Value, widest: int, reach: int, stride: int = 1, may_wrap: bool = True
) -> Bands:
    """For layers that hold `widest` values for each of x's pixels, and whose result at a line
    depends on `reach` lines to either side. Bands start at multiples of `stride`."""
    rows, height, width, _ = x.shape
    if not (isinstance(rows, int) and isinstance(height, int) and isinstance(width, int)):
        return Bands(t, (x,))
    count = math.ceil(rows * height * width * widest / BAND_VALUES)
    step, margin = (stride * math.ceil(n / stride) for n in (height / count, reach))
    if (lines := step + 2 * margin) >= height:
        return Bands(t, (x,))
    bands, own = [], []
    for start in range(0, height, step):
        top = start - margin
        if not (t.forms.seamless and may_wrap):
            top = min(max(top, 0), height - lines)
        bands.append(t.lines(x, top, top + lines))
        own.append((start - top, min(start + step, height) - top))
    return Bands(t, tuple(bands), lines, tuple(own))
