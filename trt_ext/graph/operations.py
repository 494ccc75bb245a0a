"""Each operation of a program as ONNX, in a form that TensorRT runs both quickly and accurately.

A function takes the operation's options, then its operands. It may return fp32, which is rounded.
"""

import math
from collections.abc import Callable

import numpy as np

from ..program.shapes import INT8_PEAK, INT8_UNIT, LAYER_NORM_EPSILON
from ..program.tracer import Heavy
from . import norms
from .builder import Tensor, concat

_END = 2**31 - 1
_IMAGE = (1, 2)  # the axes of height and width
_TAPS = [(down, across) for down in range(3) for across in range(3)]


def _matmul(work: Heavy, a: Tensor, b: Tensor) -> Tensor:
    """The casts make TensorRT sum in fp32. It still multiplies in fp16."""
    if work in a.g.half_sums:
        return a.op("MatMul", b)
    return a.to("fp32").op("MatMul", b.to("fp32")).to(a.precision)


def product(inputs_first: bool, x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs = matrix.sizes[inputs_first] or 0
    # With a first axis of 1, TensorRT would transpose a copy of the weights at each call.
    single = x.sizes[0] == 1
    tokens = x.reshape(-1, x.channels) if single else x.reshape(0, -1, x.channels)
    y = _matmul("products", tokens, matrix if inputs_first else matrix.permute(1, 0))
    y = y.reshape(1, -1, outputs) if single else y
    return (y + bias if bias else y).reshape_as(x, outputs)


def peaks(x: Tensor) -> Tensor:
    """Each token's largest size. A NaN counts as infinite, or rounding would hide an overflow."""
    sizes = x.op("Abs")
    choice = sizes.op("Less", math.inf).op("Where", sizes, math.inf)
    return choice.op("ReduceMax", axes=(-1,), keepdims=1)


def int8_product(x: Tensor, peaks: Tensor, matrix: Tensor) -> Tensor:
    """Always alone in its piece. TensorRT takes only constant scales, so `rescale` follows."""
    factors = (peaks.to("fp32") + 1e-12).op("Reciprocal") * float(INT8_PEAK)
    tokens = (x.to("fp32") * factors).reshape(-1, x.channels).rounded_to_int8()
    sums = tokens.dequantised(INT8_UNIT).op("MatMul", matrix.dequantised(INT8_UNIT).permute(1, 0))
    return sums.reshape_as(x, matrix.sizes[0] or 0)


def rescale(sums: Tensor, scales: Tensor, peaks: Tensor) -> Tensor:
    return sums * scales * peaks


def multiply(a: Tensor, b: Tensor) -> Tensor:
    return a * b


def mul(factor: float, x: Tensor) -> Tensor:
    return x * float(factor)


def add(a: Tensor, b: Tensor) -> Tensor:
    return a + b


def shift(image: Tensor, amounts: Tensor) -> Tensor:
    return norms.shifted(image, amounts)


def join(x: Tensor, skip: Tensor) -> Tensor:
    return concat([x.slice((0, 0), skip.op("Shape", start=1, end=3), _IMAGE), skip], 3)


def silu(x: Tensor) -> Tensor:
    return x * x.op("Sigmoid")


def gelu(quick: bool, x: Tensor) -> Tensor:
    if quick:
        return x * (x * 1.702).op("Sigmoid")
    return x * (x.op("Div", math.sqrt(2)).op("Erf") + 1.0) * 0.5


def _halves(both: Tensor, bias: Tensor) -> list[Tensor]:
    # The bias goes on after the split. Before it, TensorRT-RTX 1.6 can fold the bias into the
    # product, and then misreads a bias that is an input.
    halves = [both.channels // 2] * 2
    return [a + b for a, b in zip(both.split(halves), bias.split(halves), strict=True)]


def gate(both: Tensor, bias: Tensor) -> Tensor:
    value, opening = _halves(both, bias)
    return value * gelu(False, opening)


def quick_gate(both: Tensor, bias: Tensor) -> Tensor:
    """With the GELU by its usual tanh formula, whose error is far below INT8's."""
    value, x = _halves(both, bias)
    slope = math.sqrt(2 / math.pi)
    return value * x * ((x * (x * x * (0.044715 * slope) + slope)).op("Tanh") * 0.5 + 0.5)


def waves(width: int, timesteps: Tensor) -> Tensor:
    frequencies = np.exp(-math.log(10_000) * np.arange(width // 2) / (width // 2))
    angles = timesteps.to("fp32").reshape(-1, 1) * frequencies.astype(np.float32)
    return concat([angles.op("Cos"), angles.op("Sin")], 1)


def layer_norm(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return x.op("LayerNormalization", scale, bias, epsilon=LAYER_NORM_EPSILON)


def quick_layer_norm(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """It takes both moments in one pass, which leaves its kernel room to find peaks too."""
    wide = x.to("fp32")
    mean, square = wide.mean(-1, keep=True), (wide * wide).mean(-1, keep=True)
    factor = norms.inverse_root((square - mean * mean).op("Relu"), LAYER_NORM_EPSILON)
    return ((wide - mean) * factor).to(x.precision) * scale + bias


def group_norm(
    epsilon: float,
    then_silu: bool,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    amounts: Tensor | None = None,
) -> Tensor:
    if x.g.portable or norms.is_small(x):
        form = norms.plain if x.g.portable else norms.by_group
        y = form(norms.shifted(x, amounts), scale, bias, epsilon)
    else:
        y = norms.by_line(x, scale, bias, epsilon, amounts)
    return silu(y) if then_silu else y


def line_moments(x: Tensor) -> Tensor:
    return norms.line_moments(x)


def band_norm(epsilon: float, x: Tensor, moments: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return silu(norms.by_moments(x, moments, scale, bias, epsilon))


def _heads(x: Tensor, parts: int, heads: int) -> list[Tensor]:
    """Each part as (rows, heads, tokens, size)."""
    x = x.reshape(0, -1, parts * heads, x.channels // parts // heads).permute(0, 2, 1, 3)
    return x.split([heads] * parts, axis=1) if parts > 1 else [x]


def _attend(q: Tensor, k: Tensor, v: Tensor, size: int, mask: Tensor | None = None) -> Tensor:
    scores = _matmul("attention", q * size**-0.5, k.permute(0, 1, 3, 2))
    shares = (scores + mask if mask else scores).op("Softmax", axis=-1)
    return _matmul("attention", shares, v).permute(0, 2, 1, 3)


def attention(heads: int, qkv: Tensor, mask: Tensor | None = None) -> Tensor:
    (q, k, v), channels = _heads(qkv, 3, heads), qkv.channels // 3
    return _attend(q, k, v, channels // heads, mask).reshape_as(qkv, channels)


def attention_apart(heads: int, *qkv: Tensor) -> Tensor:
    (q, k, v), channels = (_heads(part, 1, heads)[0] for part in qkv), qkv[0].channels
    return _attend(q, k, v, channels // heads).reshape_as(qkv[0], channels)


def mirror(x: Tensor) -> Tensor:
    return x.slice((-1, -1), (-_END - 1,) * 2, _IMAGE, -1)


def pad(lead: int, wrap: bool, x: Tensor) -> Tensor:
    if not wrap:
        return x.op("Pad", (0, lead, lead, 0, 0, 1, 1, 0))
    for axis in _IMAGE:
        x = concat([x.slice((-1,), (_END,), (axis,)), x, x.slice((0,), (1,), (axis,))], axis)
    return x


def _window(padded: Tensor, top: int, left: int, stride: int = 1) -> Tensor:
    """What the tap at this place of a 3x3 convolution sees."""
    return padded.slice((top, left), (top - 2 or _END, left - 2 or _END), _IMAGE, stride)


def patches(stride: int, padded: Tensor) -> Tensor:
    return concat([_window(padded, *tap, stride) for tap in _TAPS], 3)


def sum_taps(doubling: bool, padded: Tensor, bias: Tensor) -> Tensor:
    taps = dict(zip(_TAPS, padded.split([bias.channels] * 9), strict=True))

    def total(tops: tuple[int, ...], lefts: tuple[int, ...]) -> Tensor:
        result = bias.to("fp32")
        for (down, across), tap in taps.items():
            result = _window(tap, tops[down], lefts[across]).to("fp32") + result
        return result.to(padded.precision)

    if not doubling:
        return total((0, 1, 2), (0, 1, 2))
    # In the doubled image, two of the three taps along each axis fall on the same source pixel.
    phases = (0, 1, 1), (1, 1, 2)
    lines = [concat([total(tops, lefts) for lefts in phases], 3) for tops in phases]
    shape = lines[0].op("Shape") * (1, 2, 2, 0) + (0, 0, 0, bias.channels)
    return concat(lines, 2).op("Reshape", shape)


def pixel_shuffle(factor: int, x: Tensor) -> Tensor:
    return x.channels_first().op("DepthToSpace", blocksize=factor, mode="CRD").channels_last()


def pixel_unshuffle(factor: int, x: Tensor) -> Tensor:
    height, width = ((side or 0) // factor for side in x.sizes[1:3])
    squares = x.reshape(0, height, factor, width, factor, -1).permute(0, 1, 3, 5, 2, 4)
    return squares.reshape(0, height, width, -1)


def enlarge(factor: int, x: Tensor) -> Tensor:
    nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    scales = np.array([1, 1, factor, factor], np.float32)
    return x.channels_first().op("Resize", None, scales, **nearest).channels_last()


def conv(stride: int, padding: int, x: Tensor, *weights: Tensor) -> Tensor:
    planes = x.channels_first().op("Conv", *weights, pads=(padding,) * 4, strides=(stride,) * 2)
    return planes.channels_last()


def half_conv(padding: int, x: Tensor, weights: Tensor, *bias: Tensor) -> Tensor:
    return conv(1, padding, x, weights.channels_first(), *bias)


# These stand between plain convolutions. With no Transpose there, TensorRT fuses them into the
# convolutions or reads whole vectors, and joins channels without a copy.


def leaky_relu(slope: float, x: Tensor) -> Tensor:
    return x.channels_first().op("LeakyRelu", alpha=slope).channels_last()


def prelu(x: Tensor, slopes: Tensor) -> Tensor:
    return x.channels_first().op("PRelu", slopes.reshape(1, -1, 1, 1)).channels_last()


def side_by_side(a: Tensor, b: Tensor) -> Tensor:
    return concat([a.channels_first(), b.channels_first()], 1).channels_last()


def add_share(share: float, x: Tensor, change: Tensor) -> Tensor:
    return (change.channels_first() * float(share) + x.channels_first()).channels_last()


def mirrored_conv(padding: int, x: Tensor, weights: Tensor, *bias: Tensor) -> Tensor:
    pads = (2 - padding,) * 4
    planes = x.channels_first().op("ConvTranspose", weights.channels_first(), *bias, pads=pads)
    return planes.channels_last()


OPERATIONS: dict[str, Callable[..., Tensor]] = {
    function.__name__: function  # type: ignore[misc]
    for function in (
        *(product, add, shift, join, silu, gelu, gate, waves, layer_norm, group_norm, attention),
        *(attention_apart, mirror, pad, patches, sum_taps, enlarge, conv, mirrored_conv),
        *(half_conv, multiply, peaks, int8_product, rescale, quick_gate, quick_layer_norm),
        *(mul, side_by_side, leaky_relu, prelu, line_moments, band_norm),
        *(add_share, pixel_shuffle, pixel_unshuffle),
    )
}
