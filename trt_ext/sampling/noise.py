"""A noisy latent as a picture plus noise, and the noise that a sampler adds between its steps."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Prediction = Literal["eps", "v"]  # what a UNet puts out: the noise, or the velocity

TINY = 1e-12  # keeps 0/0 from a quotient


def prediction_by_scales(of_input: float, of_output: float) -> Prediction | None:
    """At a sigma of 1, a host multiplies the latent by `of_input` for the UNet, and the UNet's
    output by `of_output` for the picture."""
    known: dict[Prediction, float] = {"eps": -1, "v": -(0.5**0.5)}
    for kind, scale in known.items():
        if math.dist((of_input, of_output), (0.5**0.5, scale)) < 0.01:
            return kind
    return None


def dot(a: Tensor, b: Tensor) -> Tensor:
    """For each row, as (rows, 1, 1, 1)."""
    return (a * b).sum((1, 2, 3), keepdim=True)


def split(noise: Tensor, old: Tensor) -> tuple[Tensor, Tensor]:
    """The share of the old noise that is left in this one, and the new noise."""
    left = (dot(noise, old) / (dot(old, old) + TINY)).clamp(0, 1)
    return left, noise - left * old


@dataclass(frozen=True)
class Level:
    """A step's noise level. The UNet's input is `signal` * picture + `spread` * unit noise."""

    sigma: Tensor  # one fp32 number, which stays on the card
    prediction: Prediction

    @cached_property
    def signal(self) -> Tensor:
        return (self.sigma.square() + 1).rsqrt()

    @cached_property
    def spread(self) -> Tensor:
        return self.sigma * self.signal

    def picture(self, x: Tensor, output: Tensor) -> Tensor:
        if self.prediction == "v":
            return self.signal * x - self.spread * output
        return (x - self.spread * output) / self.signal

    def noise(self, x: Tensor, picture: Tensor) -> Tensor:
        return (x - self.signal * picture) / self.spread

    def output(self, x: Tensor, picture: Tensor) -> Tensor:
        if self.prediction == "v":
            return (self.signal * x - picture) / self.spread
        return self.noise(x, picture)


class Estimate(NamedTuple):
    """What the sampler gave and got in one step."""

    level: Level
    x: Tensor
    output: Tensor

    def renewal(self, level: Level, x: Tensor) -> tuple[Tensor, Tensor]:
        """The `split` of the noise in the next step's input."""
        picture = self.level.picture(self.x, self.output)
        return split(level.noise(x, picture), self.level.noise(self.x, picture))

    def is_renewed(self, level: Level, x: Tensor) -> Tensor:
        """Whether the sampler has added noise. It leaves (sigma / sigma before) ** eta of the old,
        and fills up to unit variance. An eta under 0.3 counts as none."""
        left, new = self.renewal(level, x)
        left = left.mean()
        has_faded = left < (level.sigma / self.level.sigma) ** 0.3 - 0.02
        return has_faded & (new.square().mean() > (1 - left.square()) / 2)


class EvenNoise:
    """Lets the UNet see the noise of all steps since the last full one with the same weight.

    In each step an ancestral sampler shrinks whatever noise the UNet has not taken into its
    picture. Short steps take in little, so their noise would fade before it could shape the
    picture, which would then go another way than in a full run.
    """

    def __init__(self, x: Tensor) -> None:
        self.shift = self._added = self._left = torch.zeros_like(x)  # in units of noise

    def add(self, left: Tensor, noise: Tensor) -> None:
        self.shift, self._added = self.shift * left, self._added + noise
        self._left = self._left * left + noise

    def even_out(self) -> None:
        """Before a full step. The noise stays as strong as the UNet expects."""
        added, left = self._added, self._left
        scale = (dot(left, left) / (dot(added, added) + TINY)).sqrt()
        self.shift = self.shift + added * scale - left
        self._added = self._left = torch.zeros_like(left)
