"""Times sampling in torch and through the hook, with seeded weights in a real architecture."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .convert import Conversion
from .errors import BuildError
from .networks.unet import Architecture
from .program.shapes import Arithmetic, Shape
from .reference.torch_unet import random_unet
from .runtime.measure import distance, timed
from .runtime.memory import DTYPES
from .sampling.call import Call, Torch
from .sampling.hook import Hook
from .sampling.host import Host, Options
from .sampling.route import Route, describe
from .sampling.standalone import hooked, installed, random_call, sample

STEPS = 20


@dataclass(frozen=True)
class Comparison:
    routes: list[Route]
    torch_ms: float
    engine_ms: float
    distance: float

    def __str__(self) -> str:
        return (
            f"torch {self.torch_ms:.1f} ms a step, {describe(self.routes)} "
            f"{self.engine_ms:.1f} ms ({self.torch_ms / self.engine_ms:.2f}× the speed); "
            f"the results differ by {self.distance:.4%}"
        )


def like_the_webui(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    half = x.is_cuda and x.dtype == torch.float16
    return torch.autocast("cuda") if half else contextlib.nullcontext()


@torch.no_grad()
def time_steps(unet: Torch, hook: Hook, call: Call, steps: int) -> tuple[Tensor, float]:
    """The sampled latent and the mean time of a step, after a short run to warm up."""
    with like_the_webui(call.x):
        sample(unet, call, 2, hook.next_step)
        latent, total = timed(lambda: sample(unet, call, steps, hook.next_step), call.x.device)
    return latent, total / steps


def compare(unet: torch.nn.Module, hook: Hook, call: Call, steps: int = STEPS) -> Comparison:
    hook.close()
    expected, torch_ms = time_steps(lambda call: unet(*call), hook, call, steps)
    hook.begin_job()
    if hook.host.options().precision in ("fp16 sums", "int8"):  # a first picture asks for engines
        time_steps(hooked(hook), hook, call, 1)
        hook.end_sampling()
        hook.router.background.wait()
        hook.begin_job()
    hook.clear_routes()
    actual, engine_ms = time_steps(hooked(hook), hook, call, steps)
    return Comparison(hook.routes(), torch_ms, engine_ms, distance(actual, expected))


def bench(
    conversion: Conversion,
    architecture: Architecture,
    shape: Shape,
    precision: Arithmetic = "automatic",
) -> Comparison:
    row = conversion.convert(architecture.title, architecture)
    if row.status == "failed":
        raise BuildError(row.reason)
    device, dtype = "cuda" if conversion.toolchain.gpu else "cpu", DTYPES[conversion.precision]
    unet = random_unet(architecture, device=device, dtype=dtype)
    flavour: Any = conversion.toolchain.runtime if conversion.toolchain.gpu else None
    host = Host(lambda: unet, lambda: Options(pin=False, flavour=flavour, precision=precision))
    with installed(Hook(conversion.store, host)) as hook:
        return compare(unet, hook, random_call(architecture, shape, device, dtype))
