"""Forecasts of a UNet's deep features, from those of its last full steps.

Each forecast follows one call, such as a prompt or a tile, through a pass. A step starts with
`begin`, which may return something to add to the UNet's input. A short step goes on with `deep`
and `end_short`, and a full one with `end_full`. Both take the UNet's output and return the
sampler's. `forget` comes before a full step whose features do not follow from the earlier ones.

Latents and outputs are fp32 here. Nothing waits for the card, so weights are worked out there too.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .noise import TINY, Estimate, EvenNoise, Level, split

KEPT = 3  # full steps, for a parabola
_RIDGE = 1e-3


class Moment(NamedTuple):
    """One call's input in one step."""

    time: Tensor  # one number, which the features follow smoothly
    level: Level | None  # if the host has told it
    x: Tensor  # the latent's channels
    before: Estimate | None  # this call in the step before


class _Sample(NamedTuple):
    time: Tensor
    output: Tensor
    deep: Tensor


def polynomial(times: Sequence[Tensor]) -> Callable[[Tensor], Tensor]:
    """A function from n times to each sample's weight in the polynomial through them all, as
    (n, samples). A second-order sampler repeats times, and then the first such sample counts."""
    known = torch.stack(list(times))
    gaps = known[:, None] - known
    same = gaps.abs() < 1e-4
    counts = ~same.tril(-1).any(1)
    unused = same | ~counts

    def weights(at: Tensor) -> Tensor:
        factors = ((at[:, None, None] - known) / gaps).masked_fill(unused, 1)
        # Torch would compile the CUDA kernel of `prod` during the first picture.
        return factors.cumprod(2)[..., -1] * counts

    return weights


def _mix(weights: Tensor, values: Sequence[Tensor]) -> Tensor:
    """For weights that add up to 1. Differences are small, so that fp16 loses little on them."""
    total = values[0]
    for weight, value in zip(weights[1:].to(total.dtype), values[1:], strict=True):
        total = torch.addcmul(total, value - values[0], weight)
    return total


class SmoothForecast:
    """For samplers that add no noise, under which the features follow a smooth curve."""

    def __init__(self) -> None:
        self._samples: list[_Sample] = []  # the latest first
        self._short: list[tuple[Tensor, Tensor]] = []  # the times and outputs since the latest
        self._owed: Tensor | None = None
        self._weights: Callable[[Tensor], Tensor]
        self._reach: tuple[Tensor, Tensor]

    def begin(self, now: Moment, is_full: bool) -> Tensor | None:
        self._time = now.time
        return None

    def deep(self) -> Tensor:
        weights = self._weights(self._time.clamp(*self._reach)[None])[0]
        return _mix(weights, [sample.deep for sample in self._samples])

    def end_short(self, output: Tensor, is_last: bool) -> Tensor:
        self._short.append((self._time, output))
        owed, self._owed = self._owed, None
        return output if owed is None or is_last else output + owed

    def end_full(self, output: Tensor, deep: Tensor) -> Tensor:
        """The short steps now lie between full ones, which shows their errors. The next short step
        makes up for those."""
        samples = [_Sample(self._time, output, deep), *self._samples]
        if self._short:
            times, given = map(torch.stack, zip(*self._short, strict=True))
            weights = polynomial([sample.time for sample in samples])(times)
            in_hindsight = _mix(weights.mean(0), [sample.output for sample in samples])
            self._owed = in_hindsight * len(given) - given.sum(0)
        self._samples, self._short = samples[:KEPT], []
        # The card is busy now, whereas a short step is held up by every operation that we start.
        self._weights = polynomial([sample.time for sample in self._samples])
        # A polynomial soon goes astray, so it is followed no further than its last two samples.
        gap = (self._time - samples[:2][-1].time).abs()
        self._reach = self._time - gap, self._time + gap
        return output

    def forget(self) -> None:
        self._samples, self._short, self._owed = [], [], None


def _patches(x: Tensor) -> Tensor:
    """(rows, 9 * channels, pixels)"""
    return functional.unfold(x, 3, padding=1)


def _response(noise: Tensor, deep: Tensor) -> Tensor:
    """Each row's 3×3 convolution that best makes `deep` of `noise`, by ridge regression:
    (rows, 9 * the noise's channels, the features' channels)."""
    patches = _patches(noise)
    patches = patches - patches.mean(2, keepdim=True)
    with torch.autocast(noise.device.type, enabled=False):  # the sums are too large for fp16
        products = patches @ patches.mT
        diagonal = products.diagonal(dim1=1, dim2=2)
        diagonal += diagonal.mean(1, keepdim=True) * _RIDGE + TINY
        inverse = torch.linalg.inv_ex(products).inverse  # `inv` would wait for the card
        return (inverse @ (patches @ deep.flatten(2).mT.float())).to(deep.dtype)


def _blur(x: Tensor) -> Tensor:
    x = functional.pad(x, (1, 1, 1, 1), mode="replicate")
    return functional.avg_pool2d(functional.avg_pool2d(x, 2, 1), 2, 1)


class NoisyForecast:
    """For ancestral and SDE samplers. The features carry the latent's noise, which such a sampler
    renews at every step. What lasts is the picture under it."""

    def __init__(self, x: Tensor) -> None:
        self._even, self._shorts = EvenNoise(x), 0
        self._owed: Tensor | None = None
        self._response: Tensor | None = None
        self._picture: Tensor  # of the last full step, as are `_noise` and `_deep`
        self._noise: Tensor
        self._deep: Tensor

    def begin(self, now: Moment, is_full: bool) -> Tensor | None:
        assert now.level
        if now.before:
            self._even.add(*now.before.renewal(now.level, now.x))
        if is_full:
            self._even.even_out()
        shift = self._even.shift * now.level.spread
        self._level, self._x, self._shifted = now.level, now.x, now.x + shift
        return shift

    def deep(self) -> Tensor:
        """The last full step's features, with their noise replaced by the present one."""
        if self._response is None:
            self._response = _response(self._noise, self._deep)
        old, noise = self._noise, self._level.noise(self._shifted, self._picture)
        # By Tweedie's formula, what the predicted noise lacks of unit variance is the mean share
        # of any new noise that the UNet takes into its picture.
        self._uptake = (1 - old.square().mean((1, 2, 3), keepdim=True)).clamp(min=0)
        taken = self._uptake * split(noise, old)[1]
        self._expected = self._picture + taken * self._level.sigma
        change = _patches(noise - taken - old)
        response = change.mT.to(self._deep.dtype) @ self._response  # channels last, as engines are
        return self._deep + response.mT.unflatten(2, self._deep.shape[2:])

    def end_short(self, output: Tensor, is_last: bool) -> Tensor:
        """What the forecast has missed of the noise shows as grain in the picture. So the finest
        detail of a short step counts only as far as the UNet is deciding on such detail."""
        change = self._level.picture(self._shifted, output) - self._expected
        self._latest = picture = self._expected + torch.lerp(_blur(change), change, self._uptake)
        owed, self._owed, self._shorts = self._owed, None, self._shorts + 1
        return self._level.output(self._x, picture if owed is None or is_last else picture + owed)

    def end_full(self, output: Tensor, deep: Tensor) -> Tensor:
        """On average each short step has missed half of what this one finds, and the next short
        step makes up for that. A multistep sampler weighs a new output by 3/2 at first, which a
        lone short step has to allow for."""
        picture = self._level.picture(self._shifted, output)
        if self._shorts:
            missed = self._shorts / 2 if self._shorts > 1 else 1 / 3
            self._owed, self._shorts = (picture - self._latest) * missed, 0
        self._picture, self._noise = picture, self._level.noise(self._shifted, picture)
        self._deep, self._response = deep, None
        return self._level.output(self._x, picture)

    def forget(self) -> None:
        self._shorts, self._owed = 0, None
