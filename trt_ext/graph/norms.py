"""Group normalisation, in the form that TensorRT-RTX 1.6 runs fastest for each kind of image.

Each form takes a channels-last image, and returns it normalised, scaled and shifted.
"""

from dataclasses import replace

import numpy as np

from ..program.shapes import GROUPS
from .builder import NUMPY_TYPES, Tensor, concat

SMALL_GROUP = 12_288  # values; up to here one block of threads holds a whole group
VECTOR = 8  # values that TensorRT reads at once, if a line of a reduction is made of such runs
LONG_LINE = 2048  # values; from here on, reading whole vectors pays for summing twice


def is_small(x: Tensor) -> bool:
    """Whether `by_group` is the faster form."""
    (_, height, width, _), size = x.sizes, x.channels // GROUPS
    return bool(height and width and height * width * size <= SMALL_GROUP and size % VECTOR == 0)


def shifted(image: Tensor, amounts: Tensor | None) -> Tensor:
    """With (rows, channels) added to every pixel."""
    if not amounts:
        return image
    # At rank 4, TensorRT-RTX 1.6 folds this into a ConvTranspose before it and faults.
    tokens = image.reshape(0, -1, image.channels) + amounts.reshape(0, 1, image.channels)
    return replace(tokens.reshape_as(image, image.channels), sizes=image.sizes)


def plain(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    ones, planes = np.ones(GROUPS, NUMPY_TYPES[x.precision]), x.channels_first()
    groups = planes.reshape(0, GROUPS, -1)
    groups = groups.op("InstanceNormalization", ones, ones * 0, epsilon=epsilon)
    return groups.op("Reshape", planes.op("Shape")).channels_last() * scale + bias


def by_group(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """For a small image: each group is read once, by one block of threads."""
    size = x.channels // GROUPS
    groups = x.reshape(0, -1, GROUPS, size).permute(0, 2, 1, 3).reshape(0, GROUPS, -1).to("fp32")
    groups = groups - groups.mean(2, keep=True)
    groups = groups * inverse_root((groups * groups).mean(2, keep=True), epsilon)
    groups = groups.reshape(0, GROUPS, -1, size).permute(0, 2, 1, 3)
    return groups.reshape_as(x, x.channels) * scale.to("fp32") + bias.to("fp32")


def by_line(
    x: Tensor, scale: Tensor, bias: Tensor, epsilon: float, amounts: Tensor | None = None
) -> Tensor:
    """One pass takes the moments, and a second applies one factor and one offset for each channel.

    Both passes also add `amounts`, (rows, channels), so that sum is never written.
    """
    both = _line_means(shifted(x, amounts)).mean(2)
    mean, square = both.reshape(0, 2, GROUPS, 1).split([1, 1], axis=1)
    centre = mean - amounts.reshape(0, 1, 1, x.channels).to("fp32") if amounts else mean
    return _apply(x, centre, _variance(mean, square), scale, bias, epsilon)


def line_moments(x: Tensor) -> Tensor:
    """A mean and a standard deviation, since a mean square would not fit in fp16."""
    mean, square = _line_means(x).split([1, 1], axis=1)
    return concat([mean, _variance(mean, square).op("Sqrt")], 1).permute(0, 2, 1, 3)


def by_moments(x: Tensor, moments: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """By the `line_moments` of another image."""
    means, deviations = moments.to("fp32").permute(0, 2, 3, 1).split([1, 1], axis=1)
    mean = means.mean(3, keep=True)
    variance = (deviations * deviations + (means - mean) * (means - mean)).mean(3, keep=True)
    return _apply(x, mean, variance, scale, bias, epsilon)


def _variance(mean: Tensor, square: Tensor) -> Tensor:
    return (square - mean * mean).op("Relu")


def _apply(
    x: Tensor, centre: Tensor, variance: Tensor, scale: Tensor, bias: Tensor, epsilon: float
) -> Tensor:
    """The variance is (rows, 1, groups, 1). The centre may also have a value for each channel."""
    factor = inverse_root(variance, epsilon) * scale.to("fp32")
    both = concat([factor, bias.to("fp32") - centre * factor], 1)  # (rows, 2, groups, channels)
    # A sum picks each channel's group. An Expand would be worked out again for each pixel.
    both = (both * _members(GROUPS, x.channels)).op("ReduceSum", (2,), keepdims=1)
    factor, offset = both.split([1, 1], axis=1)
    return x.to("fp32") * factor + offset


def _members(groups: int, channels: int) -> np.ndarray:
    """(groups, channels), with 1 where the channel belongs to the group."""
    return np.repeat(np.eye(groups, dtype=np.float32), channels // groups, axis=1)


def _line_means(x: Tensor) -> Tensor:
    """Each group's mean and mean square in each line, as (rows, 2, lines, groups)."""
    size, is_fixed = x.channels // GROUPS, all(x.sizes)
    # Two groups may fill whole vectors where one does not. Each is then summed under a mask.
    is_long = is_fixed and 2 * size * (x.sizes[2] or 0) >= LONG_LINE
    sharing = 2 if is_long and size % VECTOR == VECTOR // 2 else 1
    runs, run = GROUPS // sharing, size * sharing
    lines = x.to("fp32").reshape(0, 0, 0, runs, run)
    if is_fixed or size % VECTOR == 0:
        lines = lines.permute(0, 1, 3, 2, 4)

    def means(values: Tensor) -> Tensor:
        if not is_fixed and size % VECTOR:
            return values.mean(2, 4).reshape(0, 1, -1, GROUPS)
        masks = _members(sharing, run) * sharing
        groups = [values * mask for mask in masks] if sharing > 1 else [values]
        each = [group.reshape(0, 0, 0, -1).mean(3, keep=True) for group in groups]
        return concat(each, 3).reshape(0, 1, -1, GROUPS)

    return concat([means(lines), means(lines * lines)], 1)


def inverse_root(variance: Tensor, epsilon: float) -> Tensor:
    return (variance + epsilon).op("Sqrt").op("Reciprocal")
