"""Adds low-rank products, as a LoRA has them, to many weights in few calls of torch."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._utils import _unflatten_dense_tensors

# Of the products that exist at one time. A card that is nearly full has to hold them.
BATCH_BYTES = 64 * 2**20


class Term(NamedTuple):
    """Stands for `weight += up @ down * scale * strength`, rounded after each operation."""

    weight: Tensor  # (outputs, ...), in any order in memory
    up: Tensor  # (outputs, rank)
    down: Tensor  # (rank, the rest of the weight)
    scale: float
    strength: float


def _batches(terms: Sequence[Term]) -> Iterator[Sequence[Term]]:
    start = size = 0
    for end, term in enumerate(terms):
        size += term.weight.nbytes
        if size > BATCH_BYTES and end > start:
            yield terms[start:end]
            start, size = end, term.weight.nbytes
    if terms:
        yield terms[start:]


def _upload(tensors: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
    """In one copy. Each starts at a multiple of 16 bytes, or cuBLAS would take another kernel."""
    size, is_card = sum(map(Tensor.numel, tensors)), device.type == "cuda"
    flat = torch.empty(size, dtype=tensors[0].dtype, pin_memory=is_card)  # so the CPU need not wait
    # Torch would share each copy among all cores, which takes many times as long if one is busy.
    np.concatenate([x.numpy(force=True) for x in tensors], axis=None, out=flat.numpy())
    flat = flat.to(device, non_blocking=True)
    return [x.clone() if x.data_ptr() % 16 else x for x in _unflatten_dense_tensors(flat, tensors)]


@torch.no_grad()
def add_terms(terms: Sequence[Term]) -> None:
    """In place. Each weight may occur once. All have one precision, and the factors are on the CPU.

    Each product is a call of its own, so that torch picks the kernel that it would for that layer
    alone, and the last bit is the same.
    """
    for batch in _batches(terms):
        weights, ups, downs, scales, strengths = zip(*batch, strict=True)
        factors = _upload(ups + downs, weights[0].device)
        products = list(map(torch.mm, factors[: len(ups)], factors[len(ups) :]))
        for numbers in (scales, strengths):
            if set(numbers) != {1}:
                torch._foreach_mul_(products, numbers)
        pairs = zip(products, weights, strict=True)
        torch._foreach_add_(weights, [p if w.dim() == 2 else p.view(w.shape) for p, w in pairs])


@torch.no_grad()
def copy_all(places: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Does not wait for the card, so it must not copy from there to the CPU."""
    if places:
        torch._foreach_copy_(list(places), list(sources), non_blocking=True)
