"""Blending and resizing on the card, against Pillow."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from trt_ext.sampling.pictures import paste, shrink

from .conftest import DEVICE

Image = pytest.importorskip("PIL.Image", reason="needs Pillow to compare with")
QUICK = settings(max_examples=40, deadline=None, derandomize=True)


def noise(height, width):
    return np.random.default_rng([height, width]).integers(0, 256, (height, width, 3), np.uint8)


@QUICK
@given(start=st.integers(-19, 12), overlap=st.integers(0, 16), axis=st.sampled_from([0, 1]))
def test_a_tile_fades_in_as_under_pillows_mask(start, overlap, axis):
    below, tile = noise(9, min(start + 20, 32)), noise(9, 20)
    mask = np.full((9, 20), 255, np.uint8)
    if start and overlap:
        mask[:, :overlap] = np.arange(overlap) * 255 / overlap
    expected = Image.fromarray(below)
    expected.paste(Image.fromarray(tile), (start, 0), Image.fromarray(mask))
    canvas, patch = (torch.tensor(x, device=DEVICE).movedim(1, axis) for x in (below, tile))
    paste(canvas, patch, start, overlap, axis)
    assert np.abs(canvas.movedim(axis, 1).cpu().numpy() - np.asarray(expected, int)).max() <= 1


@QUICK
@example(sides=[(1824, 4864), (8, 8)], home="cpu")
@given(
    sides=st.lists(
        st.tuples(st.integers(8, 700), st.integers(8, 700)).map(sorted), min_size=2, max_size=2
    ),
    home=st.sampled_from(["cpu", DEVICE]),
)
def test_shrinking_is_pillows_lanczos(sides, home):
    (width, wide), (height, high) = sides
    picture = noise(high, wide)
    expected = Image.fromarray(picture)
    # The hosts' Pillow does the width first. From version 13 on, the order depends on the sizes.
    for size in ((width, high), (width, height)):
        expected = expected.resize(size, Image.Resampling.LANCZOS)
    actual = shrink(torch.tensor(picture, device=home), height, width, torch.device(DEVICE))
    gaps = np.abs(actual.cpu().numpy() - np.asarray(expected, int))
    assert gaps.max() <= 2 and gaps.mean() < 0.05
