"""Asking the card a question without leaving it idle."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def is_finite(x: Tensor) -> Tensor:
    return x.sum(dtype=torch.float32).abs() < math.inf


def answer_later(question: Tensor) -> Callable[[], bool]:
    """Waits for this value alone, and not for what the card is given after it."""
    if not question.is_cuda:
        return lambda: bool(question)
    answer = question.to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(question.device).record_event()

    def wait() -> bool:
        arrived.synchronize()
        return bool(answer)

    return wait
