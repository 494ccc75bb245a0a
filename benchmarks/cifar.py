"""A small trained diffusion UNet, and the WebUI's way of sampling from it."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

MODEL = "google/ddpm-cifar10-32"
SAMPLERS = {"DPM++ 2M": 0.0, "DPM++ 2M SDE": 1.0}  # eta: how much noise each step renews

_PICTURE = (3, 32, 32)
_ALPHAS = (1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)).cumprod(0)
_SIGMAS = ((1 - _ALPHAS) / _ALPHAS).sqrt()  # of the model's 1000 timesteps
# Stable Diffusion's. The model's own go up to 157, where a step changes next to nothing.
NOISE_LEVELS = 14.6146, 0.0292
_TREE_DEPTH = 24

Predictor = Callable[[Tensor, float], Tensor]  # the noise, from the scaled input and its sigma


def load() -> Any:
    from diffusers import UNet2DModel

    unet = UNet2DModel.from_pretrained(MODEL, low_cpu_mem_usage=False)
    return unet.eval().requires_grad_(False).to(memory_format=torch.channels_last)


def karras(steps: int) -> list[float]:
    """The noise levels of the schedule "Karras", with the final 0."""
    first, last = (sigma ** (1 / 7) for sigma in NOISE_LEVELS)
    return [*(np.linspace(first, last, steps) ** 7).tolist(), 0.0]


def _timesteps(x: Tensor, sigma: float) -> Tensor:
    time = np.interp(math.log(sigma), _SIGMAS.log().numpy(), np.arange(len(_SIGMAS)))
    return torch.full([len(x)], float(time))


def full_step(unet: Any, x: Tensor, sigma: float) -> tuple[Tensor, Tensor]:
    """The noise, and the deep features: what the last block takes from all the others."""
    inputs: list[Tensor] = []
    with unet.up_blocks[-1].resnets[-1].register_forward_pre_hook(lambda _, a: inputs.append(a[0])):
        noise = unet(x, _timesteps(x, sigma)).sample
    return noise, inputs[0][:, : -unet.conv_in.out_channels].clone()


def short_step(unet: Any, x: Tensor, sigma: float, deep: Tensor) -> Tensor:
    """The cut of `trt_ext.networks.unet.ShortStep`: first convolution, last block and head."""
    emb = unet.time_embedding(unet.time_proj(_timesteps(x, sigma)))
    x = unet.up_blocks[-1].resnets[-1](torch.cat([deep, unet.conv_in(x)], 1), emb)
    return unet.conv_out(unet.conv_act(unet.conv_norm_out(x)))


def short_share(unet: Any) -> float:
    """A short step's arithmetic as a share of a full one's."""
    x = torch.zeros(1, *_PICTURE)
    with FlopCounterMode(display=False) as full:
        _, deep = full_step(unet, x, 1)
    with FlopCounterMode(display=False) as short:
        short_step(unet, x, 1, deep)
    return short.get_total_flops() / full.get_total_flops()


def _noise(seeds: Sequence[int], node: int) -> Tensor:
    draws = [np.random.default_rng([seed, node]).standard_normal(_PICTURE) for seed in seeds]
    return torch.from_numpy(np.stack(draws))


@functools.lru_cache(maxsize=2)
def _brownian(seeds: tuple[int, ...], sigma: float) -> Tensor:
    """Each seed's Brownian motion at `sigma`. It is found by halving an interval, so that every
    schedule samples the same path."""
    low, high, node = 0.0, NOISE_LEVELS[0], 1
    at_high = _noise(seeds, node) * high**0.5
    at_low = torch.zeros_like(at_high)
    for _ in range(_TREE_DEPTH):
        middle, node = (low + high) / 2, 2 * node
        at_middle = (at_low + at_high + _noise(seeds, node) * (high - low) ** 0.5) / 2
        if sigma < middle:
            high, at_high = middle, at_middle
        else:
            low, at_low, node = middle, at_middle, node + 1
    return torch.lerp(at_low, at_high, (sigma - low) / (high - low))


def sample(predict: Predictor, seeds: Sequence[int], steps: int, eta: float) -> Tensor:
    """DPM++ 2M, which is its SDE form with an `eta` of 0. The pictures are in [-1, 1]."""
    sigmas, seeds = karras(steps), tuple(seeds)
    x, before = _noise(seeds, 0).float() * sigmas[0], None
    for sigma, next_sigma in itertools.pairwise(sigmas):
        denoised = target = x - sigma * predict(x / math.hypot(sigma, 1), sigma)
        if not next_sigma:
            break
        length = math.log(sigma / next_sigma)
        if before:
            target = denoised + (denoised - before[0]) * length / (2 * before[1])
        x, before = torch.lerp(target, x, math.exp(-(1 + eta) * length)), (denoised, length)
        if eta:
            walk = _brownian(seeds, sigma) - _brownian(seeds, next_sigma)
            spread = next_sigma * math.sqrt(-math.expm1(-2 * eta * length) / (sigma - next_sigma))
            x += walk.float() * spread
    return denoised.clamp(-1, 1)


def psnr(pictures: Tensor, references: Tensor) -> Tensor:
    """Of each picture, in dB."""
    return 10 * torch.log10(4 / (pictures - references).square().flatten(1).mean(1))
