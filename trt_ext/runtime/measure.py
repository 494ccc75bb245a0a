"""Error and time, as both an engine's trial and the benchmarks take them."""

import time
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def distance(actual: Tensor, expected: Tensor, floor: float = 0.0) -> float:
    """Relative L2. `floor` is the least that the norm of `expected` counts as."""
    return float((actual.float() - expected.float()).norm() / expected.float().norm().clamp(floor))


def timed(work: Callable[[], T], device: torch.device) -> tuple[T, float]:
    """The result, and the milliseconds until the device has finished too."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() * 1000

    start, result = now(), work()
    return result, now() - start
