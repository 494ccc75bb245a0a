"""Many products at once give the bits of one at a time. On a GPU, that is in fp16."""

import math
import random

import pytest
import torch
from torch import nn

from trt_ext.runtime import low_rank
from trt_ext.runtime.low_rank import Term, add_terms, copy_all
from trt_ext.runtime.memory import DTYPES

from .conftest import DEVICE, PRECISION

SHAPES = [(4, 32, 3, 3), (32, 4, 3, 3), (64, 32), (64, 64, 1, 1), (7, 5)]
if DEVICE == "cuda":
    SHAPES += [(1280, 1280), (10240, 1280), (1280, 5120), (640, 2048), (1280, 640, 3, 3)]


def random_term(choose):
    shape, rank = choose(SHAPES), choose([1, 3, 4, 8, 32, 128])
    weight = torch.randn(shape, dtype=DTYPES[PRECISION], device=DEVICE) / 20
    if len(shape) == 4 and choose([True, False]):
        weight = weight.contiguous(memory_format=torch.channels_last)
    up, down = (
        (torch.randn(sides) / 10).to(weight.dtype)
        for sides in ((shape[0], rank), (rank, math.prod(shape[1:])))
    )
    return Term(nn.Parameter(weight), up, down, choose([1, 0.5, 1 / 3]), choose([1, -0.37, 0]))


@pytest.mark.parametrize("seed, batch_bytes", [(0, 2**26), (1, 2**26), (2, 20_000), (3, 1)])
@torch.no_grad()
def test_terms_are_added_in_place_with_the_same_rounding(seed, batch_bytes, monkeypatch):
    monkeypatch.setattr(low_rank, "BATCH_BYTES", batch_bytes)
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    terms = [random_term(choose) for _ in range(40)]
    expected = [
        w + (up.to(DEVICE) @ down.to(DEVICE)).reshape(w.shape) * scale * strength
        for w, up, down, scale, strength in terms
    ]
    places = [(term.weight.data_ptr(), term.weight.stride()) for term in terms]
    add_terms(terms)
    assert [torch.equal(term.weight, x) for term, x in zip(terms, expected, strict=True)] == [
        True
    ] * 40
    assert places == [(term.weight.data_ptr(), term.weight.stride()) for term in terms]


@pytest.mark.parametrize("homes", [["cpu"], [DEVICE], ["cpu", DEVICE]])
def test_weights_are_restored_from_any_device_and_order(homes):
    choose = random.Random(0).choice
    weights = [random_term(choose).weight for _ in range(20)]
    backups = [torch.randn(w.shape, device=DEVICE).to(choose(homes), w.dtype) for w in weights]
    places = [(weight.data_ptr(), weight.stride()) for weight in weights]
    copy_all(weights, backups)
    assert all(torch.equal(w.cpu(), b.cpu()) for w, b in zip(weights, backups, strict=True))
    assert places == [(weight.data_ptr(), weight.stride()) for weight in weights]


def test_torch_counts_each_change():
    """INT8's weights follow these counts within a pass."""
    weights = [nn.Parameter(torch.zeros(8, 8, device=DEVICE)) for _ in range(3)]
    versions = [weights[0]._version]
    add_terms([Term(weight, torch.ones(8, 1), torch.ones(1, 8), 1, 1) for weight in weights])
    versions.append(weights[0]._version)
    copy_all(weights, [torch.zeros_like(weight) for weight in weights])
    assert versions[0] < versions[1] < weights[0]._version
