"""The kinds of sampler that the WebUI has, over a function from a latent and sigma to the noise."""

import itertools
import math

import torch


def schedule(steps, high=14.6, low=0.1):
    return [*torch.logspace(math.log10(high), math.log10(low), steps).tolist(), 0.0]


def _step(predict, x, sigma, to, order):
    slope = predict(x, sigma)
    if order == "heun" and to:
        slope = (slope + predict(x + slope * (to - sigma), to)) / 2
    elif order == "midpoint" and to:
        middle = math.sqrt(sigma * to)
        slope = predict(x + slope * (middle - sigma), middle)
    return x + slope * (to - sigma)


SAMPLERS = {
    "Euler": (None, False),
    "Heun": ("heun", False),
    "DPM2": ("midpoint", False),
    "Euler a": (None, True),
    "DPM2 a": ("midpoint", True),
}


def evaluations(name, sigmas):
    return 2 * len(sigmas) - 3 if SAMPLERS[name][0] else len(sigmas) - 1


def sample(name, predict, start, sigmas, seed=100):
    """`start` is unit noise."""
    order, is_ancestral = SAMPLERS[name]
    x, generator = start.float() * sigmas[0], torch.Generator().manual_seed(seed)
    for sigma, after in itertools.pairwise(sigmas):
        to = after**2 / sigma if is_ancestral else after
        x = _step(predict, x, sigma, to, order)
        x = x + torch.randn(x.shape, generator=generator).to(x) * math.sqrt(after**2 - to**2)
    return x
