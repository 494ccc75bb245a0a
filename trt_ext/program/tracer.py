"""Records a network as operations on values that know their shapes.

Images are channels-last: (rows, height, width, channels). Layers that act on each pixel alone take
images and tokens alike.

TensorRT's Conv sums fp16 products in fp16, which gives four times torch's error. ConvTranspose sums
in fp32, and is a convolution with its weights turned by 180 degrees. Weights cannot be turned
without a copy, so the image is *mirrored* on its way into a convolution and turned back after it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from .shapes import GROUPS, LAYER_NORM_EPSILON, Shapes, Size, Sizes, best_of, scaled

Heavy = Literal["attention", "convolutions", "products"]  # the work that torch may do faster
HEAVY: tuple[Heavy, ...] = ("attention", "convolutions", "products")

Assumptions = dict[str, dict[str, object]]  # the settings of layers, by the layer's path

CONVOLUTIONS = ("mirrored_conv", "half_conv")  # whose weights are channels-last
FUSED_HEAD_SIZE = 256  # beyond this, TensorRT would hold all of attention's scores in memory
# Up to so many pixels a convolution does not fill the card, and is faster as one wide product.
_FEW_PIXELS_ON_ENGINE, _FEW_PIXELS_IN_TORCH = 128, 512
FEW_CHANNELS = 16
_INPUTS_FIRST, _OUTPUTS_FIRST = (1, 2, 3, 0), (0, 2, 3, 1)  # (out, in, h, w) reordered in memory


@dataclass(frozen=True)
class Forms:
    """The choices between ways to compute the same layers."""

    in_torch: tuple[Heavy, ...] = ()
    mirrored: bool = True  # otherwise convolutions are plain, and take weights in torch's order
    seamless: bool = False  # convolutions wrap around the image's edges
    crops_first: bool = False  # an upsampler cuts to an odd size before its convolution, not after
    half_sums: tuple[Heavy, ...] = ()  # the work on engines that sums in fp16
    int8: frozenset[str] = frozenset()  # the layers that multiply in INT8


@dataclass(frozen=True)
class Weight:
    """One of a module's weights, or several stacked on their first axis.

    `axes` is the order of the weight's axes in memory, where that is not torch's own.
    """

    parts: tuple[str, ...]
    shape: tuple[int, ...]
    axes: tuple[int, ...] | None = None


class QuantisedWeight(NamedTuple):
    """One of the tensors that stand for a layer in INT8, or for a stack that starts with it."""

    layer: str
    field: Literal["smoothing", "matrix", "scales"]


@dataclass(frozen=True)
class Value:
    index: int
    shape: Sizes
    conditioning: bool = False  # it follows from the prompt, the time or weights, not the image
    mirrored: bool = False
    bias: "Value | None" = None  # still to be added, by whichever engine first reads the value
    scale: float = 1  # it holds the network's own value times this

    @property
    def channels(self) -> int:
        return best_of(self.shape[-1])

    @property
    def is_fixed(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)


class Operation(NamedTuple):
    kind: str
    operands: tuple[int, ...]
    options: tuple[object, ...] = ()


class Node(NamedTuple):
    operation: Operation
    result: Value
    in_torch: bool
    section: int  # nodes of different sections never share an engine


class Tracer:
    def __init__(self, shapes: Shapes, forms: Forms) -> None:
        self.shapes, self.forms = shapes, forms
        self.values: list[Value] = []
        self.nodes: dict[Operation, Node] = {}  # in order; one that is asked for twice runs once
        self.inputs: dict[str, Value] = {}
        self.images: set[str] = set()  # the inputs that torch holds channels-first
        self.weights: dict[Weight, Value] = {}
        self.quantised: dict[QuantisedWeight, Value] = {}
        self.outputs: dict[str, Value] = {}
        self.assumptions: Assumptions = {}
        self._section = 0

    def _value(
        self, shape: Sizes, conditioning: bool, mirrored: bool = False, scale: float = 1
    ) -> Value:
        self.values.append(Value(len(self.values), shape, conditioning, mirrored, scale=scale))
        return self.values[-1]

    def input(self, name: str, *shape: Size, conditioning: bool = False) -> Value:
        return self.inputs.setdefault(name, self._value(shape, conditioning))

    def image(self, name: str, rows: Size, height: Size, width: Size, channels: int) -> Value:
        self.images.add(name)
        return self.input(name, rows, height, width, channels)

    def output(self, name: str, x: Value) -> None:
        self.outputs[name] = self.end_piece(x)

    def assume(self, path: str, **settings: object) -> None:
        """Notes values that are written into the program. A live layer must have them too."""
        self.assumptions.setdefault(path, {}).update(settings)

    def _assume_conv(self, path: str, stride: int, padding: int) -> None:
        self.assume(path, stride=(stride,) * 2, padding=(padding,) * 2, dilation=(1, 1), groups=1)

    def end_piece(self, x: Value) -> Value:
        """Nothing after this shares an engine with what came before, or finishes its work. So a
        layer has the same pieces wherever it stands, and whoever calls it."""
        return self.cut(self._with_bias(self._upright(x)))

    def cut(self, x: Value) -> Value:
        """Nothing after this shares an engine with what came before."""
        self._section += 1
        return x

    def _weight(
        self, *parts: str, axes: tuple[int, ...] | None = None, rank: int | None = None
    ) -> Value:
        shape = (sum(self.shapes[part][0] for part in parts), *self.shapes[parts[0]][1:])
        shape = tuple(shape[axis] for axis in axes) if axes else shape
        weight = Weight(parts, (shape[0], math.prod(shape[1:])) if rank == 2 else shape, axes)
        if weight not in self.weights:
            self.weights[weight] = self._value(weight.shape, conditioning=False)
        return self.weights[weight]

    def _add(
        self,
        kind: str,
        x: Value,
        *more: Value,
        options: tuple[object, ...] = (),
        shape: Sizes | None = None,
        in_torch: bool = False,
    ) -> Value:
        """Work on the conditioning is tiny and has the prompt's length, so torch does all of it."""
        operands = tuple(self._with_bias(value).index for value in (x, *more))
        operation = Operation(kind, operands, options)
        if operation not in self.nodes:
            mirrored = x.mirrored != (kind == "mirror")
            result = self._value(shape or x.shape, x.conditioning, mirrored, x.scale)
            node = Node(operation, result, in_torch or x.conditioning, self._section)
            self.nodes[operation] = node
        return self.nodes[operation].result

    def _with_bias(self, x: Value) -> Value:
        return self._add("add", replace(x, bias=None), x.bias) if x.bias else x

    def _upright(self, x: Value) -> Value:
        return self._add("mirror", x) if x.mirrored else x

    def add(self, a: Value, b: Value) -> Value:
        assert a.scale == b.scale
        return self._add("add", self._upright(a), self._upright(b))

    def add_share(self, x: Value, change: Value, share: float) -> Value:
        return self._add("add_share", self._upright(x), self._upright(change), options=(share,))

    def scaled_down(self, x: Value, scale: float) -> Value:
        """The layers after this work on smaller numbers, up to a group norm, which undoes it."""
        return replace(self._add("mul", x, options=(scale,)), scale=x.scale * scale)

    def _bias(self, x: Value, *parts: str) -> Value:
        """For a layer that reads x."""
        bias = self._weight(*parts)
        if x.scale == 1:
            return bias
        return replace(self._add_beside("mul", bias, options=(x.scale,), like=bias), scale=x.scale)

    def side_by_side(self, a: Value, b: Value) -> Value:
        shape = (*a.shape[:-1], a.channels + b.channels)
        return self._add("side_by_side", self._upright(a), self._upright(b), shape=shape)

    def lines(self, x: Value, start: int, stop: int) -> Value:
        """A band of an upright image. Beyond the image's ends, it wraps around."""
        shape = (x.shape[0], stop - start, *x.shape[2:])
        return self._add("lines", x, options=(start, stop), shape=shape, in_torch=True)

    def stitch(self, bands: Sequence[Value], ranges: Sequence[tuple[int, int]]) -> Value:
        """These lines of each band, one below the other."""
        rows, _, *rest = bands[0].shape
        shape = (rows, sum(stop - start for start, stop in ranges), *rest)
        return self._add("stitch", *bands, options=(tuple(ranges),), shape=shape, in_torch=True)

    def join(self, x: Value, skip: Value) -> Value:
        """Side by side in the channels. An x that was doubled to an even size loses its excess."""
        shape = (*skip.shape[:-1], x.channels + skip.channels)
        return self._add("join", x, skip, shape=shape, in_torch=True)

    def silu(self, x: Value) -> Value:
        return self._add("silu", x)

    def leaky_relu(self, x: Value, name: str, slope: float) -> Value:
        self.assume(name, negative_slope=slope)
        return self._add("leaky_relu", x, options=(slope,))

    def prelu(self, x: Value, name: str) -> Value:
        return self._add("prelu", x, self._weight(f"{name}.weight"))

    def pixel_shuffle(self, x: Value, factor: int) -> Value:
        """Each pixel's channels become a square of pixels."""
        shape = (*_enlarged(x, factor)[:3], x.channels // factor**2)
        return self._add("pixel_shuffle", self._upright(x), options=(factor,), shape=shape)

    def pixel_unshuffle(self, x: Value, factor: int) -> Value:
        shape = (*_enlarged(x, 1 / factor)[:3], x.channels * factor**2)
        return self._add("pixel_unshuffle", self._upright(x), options=(factor,), shape=shape)

    def enlarge(self, x: Value, factor: int) -> Value:
        """By repeating each pixel."""
        return self._add("enlarge", x, options=(factor,), shape=_enlarged(x, factor))

    def gelu(self, x: Value, quick: bool) -> Value:
        return self._add("gelu", x, options=(quick,))

    def waves(self, timesteps: Value, width: int) -> Value:
        """The cosines and sines that stand for a time."""
        return self._add("waves", timesteps, options=(width,), shape=(*timesteps.shape, width))

    def layer_norm(self, x: Value, name: str) -> Value:
        self.assume(name, eps=LAYER_NORM_EPSILON)
        return self._add(
            "quick_layer_norm" if self.forms.int8 else "layer_norm", x, *self._affine(name)
        )

    def group_norm(
        self, x: Value, name: str, epsilon: float, silu: bool = False, shift: Value | None = None
    ) -> Value:
        """Of x, or of x with `shift`, which is (rows, channels), added to every pixel."""
        self.assume(name, eps=epsilon, num_groups=GROUPS)
        if shift and x.bias:
            shift, x = self._add("add", shift, x.bias), replace(x, bias=None)
        if shift and self._made_by(x) == "sum_taps":  # which a norm's kernel would read slowly
            x, shift = self.end_piece(self._add("shift", x, shift)), None
        if self._made_by(x) in CONVOLUTIONS:  # in one engine, TensorRT would reorder it slowly
            self.cut(x)
        operands = *self._affine(name), *([shift] if shift else [])
        options = epsilon * x.scale**2, silu
        return replace(self._add("group_norm", x, *operands, options=options), scale=1)

    def line_moments(self, x: Value) -> Value:
        """Each group's mean and standard deviation in each line, as (rows, lines, 2, groups)."""
        return self._add("line_moments", x, shape=(*x.shape[:2], 2, GROUPS))

    def band_norm(self, band: Value, moments: Value, name: str, epsilon: float) -> Value:
        """A group norm and SiLU, by the `line_moments` of the image that the band is a part of."""
        options = (epsilon * band.scale**2,)
        normed = self._add("band_norm", band, moments, *self._affine(name), options=options)
        return replace(normed, scale=1)

    def _made_by(self, x: Value) -> str | None:
        nodes = reversed(self.nodes.values())
        return next((node.operation.kind for node in nodes if node.result.index == x.index), None)

    def _affine(self, name: str) -> tuple[Value, Value]:
        return self._weight(f"{name}.weight"), self._weight(f"{name}.bias")

    def _biased(
        self,
        kind: str,
        x: Value,
        weight: Value,
        bias: Value | None,
        options: tuple[object, ...],
        shape: Sizes,
    ) -> Value:
        """After a torch call, the next engine adds the bias for nothing, where torch would not."""
        in_torch = ("products" if kind == "product" else "convolutions") in self.forms.in_torch
        later = in_torch and not x.conditioning
        operands = (weight, bias) if bias and not later else (weight,)
        y = self._add(kind, x, *operands, options=options, shape=shape, in_torch=in_torch)
        return replace(y, bias=bias) if later else y

    def _product(
        self, x: Value, matrix: Value, bias: Value | None = None, inputs_first: bool = False
    ) -> Value:
        shape = (*x.shape[:-1], matrix.shape[inputs_first])
        return self._biased("product", x, matrix, bias, (inputs_first,), shape)

    def _int8_product(self, x: Value, layer: str, outputs: int) -> Value:
        """The work before and after it joins its neighbours' kernels. A kernel that found each
        token's peak and then rounded by it would take three times as long as two."""

        def weight(field: Literal["smoothing", "matrix", "scales"], *shape: int) -> Value:
            return self.quantised.setdefault(
                QuantisedWeight(layer, field), self._value(shape, False)
            )

        x = self._add("multiply", x, weight("smoothing", x.channels))
        peaks = self.end_piece(self._add("peaks", x, shape=(*x.shape[:-1], 1)))
        matrix, shape = weight("matrix", outputs, x.channels), (*x.shape[:-1], outputs)
        sums = self.end_piece(self._add("int8_product", x, peaks, matrix, shape=shape))
        return self._add("rescale", sums, weight("scales", outputs), peaks)

    def linear(self, x: Value, *names: str, separator: str = ".") -> Value:
        """Linear layers or 1x1 convolutions that read the same x, their results side by side."""
        weights, biases = ([n + separator + part for n in names] for part in ("weight", "bias"))
        for name in (name for name in names if len(self.shapes[weights[0]]) == 4):
            self._assume_conv(name, stride=1, padding=0)
        bias = self._bias(x, *biases) if biases[0] in self.shapes else None
        if names[0] in self.forms.int8:
            y = self._int8_product(x, names[0], sum(self.shapes[each][0] for each in weights))
            return self._add("add", y, bias) if bias else y
        matrix = self._weight(*weights, rank=2)
        if x.bias and bias:  # the product of x's own bias is part of the next
            bias = self._add_beside("product", x.bias, matrix, bias, options=(False,), like=bias)
            x = replace(x, bias=None)
        return self._product(x, matrix, bias)

    def residual(self, stream: Value, x: Value, name: str) -> Value:
        """`stream` plus a linear layer of x. It is the last to read `stream`, which torch's product
        can then add to in place, while the biases add up apart until a norm needs them."""
        if not stream.bias or name in self.forms.int8:
            return self.add(self.linear(x, name), stream)
        matrix, bias = self._weight(f"{name}.weight"), self._weight(f"{name}.bias")
        total = self._add("add_product", replace(stream, bias=None), x, matrix, in_torch=True)
        return replace(total, bias=self._add_beside("add", stream.bias, bias, like=bias))

    def _add_beside(
        self, kind: str, x: Value, *more: Value, options: tuple[object, ...] = (), like: Value
    ) -> Value:
        """Work on weights alone, which goes with the conditioning."""
        x = replace(x, conditioning=True)
        return self._add(kind, x, *more, options=options, shape=like.shape)

    def gated(self, x: Value, name: str) -> Value:
        """A linear layer whose second half, through a GELU, gates its first."""
        if name in self.forms.int8:
            both = self._int8_product(x, name, self.shapes[f"{name}.weight"][0])
        else:
            both = self._product(x, self._weight(f"{name}.weight"))
        shape = (*x.shape[:-1], both.channels // 2)
        kind = "quick_gate" if self.forms.int8 else "gate"
        return self._add(kind, both, self._weight(f"{name}.bias"), shape=shape)

    def attention(self, qkv: Value, heads: int, *mask: Value) -> Value:
        shape = (*qkv.shape[:-1], qkv.channels // 3)
        in_torch = "attention" in self.forms.in_torch or qkv.channels > 3 * heads * FUSED_HEAD_SIZE
        return self._add("attention", qkv, *mask, options=(heads,), shape=shape, in_torch=in_torch)

    def wants_three_products(self, x: Value) -> bool:
        """Whether self-attention should take q, k and v from three products, as torch's own layer
        does. On some cards torch compiles attention for each shape and layout, and at a new size
        the trial has just had it do so for that layout."""
        return "attention" in self.forms.in_torch and not x.is_fixed

    def attention_apart(self, q: Value, k: Value, v: Value, heads: int) -> Value:
        """Always in torch, so that no engine depends on the length of the prompt."""
        return self._add("attention_apart", q, k, v, options=(heads,), in_torch=True)

    def attention_to_stack(self, q: Value, stack: Value, place: int, heads: int) -> Value:
        """`stack` has the keys and values of several attentions side by side."""
        return self._add("attention_to_stack", q, stack, options=(heads, place), in_torch=True)

    def _pad(self, x: Value, lead: int = 1) -> Value:
        """A pixel after each line and column, and `lead` before. The shape does not count them."""
        return self._add("pad", x, options=(lead, self.forms.seamless and lead == 1))

    def conv(self, x: Value, name: str, stride: int = 1, lead: int = 1) -> Value:
        """A 3x3 convolution, with `lead` pixels of padding above and left of the image."""
        self._assume_conv(name, stride, padding=lead)
        outputs, inputs, _, _ = self.shapes[weights := f"{name}.weight"]
        rows, height, width, _ = x.shape
        shape = (rows, scaled(height, 1 / stride), scaled(width, 1 / stride), outputs)
        bias, padding = self._bias(x, f"{name}.bias"), int(lead and not self.forms.seamless)
        if name in self.forms.int8:
            return self._conv_by_taps(x, name, doubling=False)
        if not self.forms.mirrored:
            x = x if padding else self._pad(x, lead)
            return self._biased("conv", x, self._weight(weights), bias, (stride, padding), shape)
        if stride > 1 or inputs <= FEW_CHANNELS:
            x, wide = self._pad(self._upright(x), lead), (*shape[:3], 9 * inputs)
            patches = self._add("patches", x, options=(stride,), shape=wide)
            return self._product(patches, self._weight(weights, axes=_OUTPUTS_FIRST, rank=2), bias)
        if outputs <= FEW_CHANNELS or self._has_few_pixels(x):
            return self._conv_by_taps(x, name, doubling=False)
        if "convolutions" in self.forms.half_sums:
            x, kernel = x if padding else self._pad(x), self._weight(weights, axes=_OUTPUTS_FIRST)
            return self._biased("half_conv", x, kernel, bias, (padding,), shape)
        x = x if x.mirrored else self._add("mirror", x)
        x, kernel = x if padding else self._pad(x), self._weight(weights, axes=_INPUTS_FIRST)
        return self._biased("mirrored_conv", x, kernel, bias, (padding,), shape)

    def _has_few_pixels(self, x: Value) -> bool:
        few = _FEW_PIXELS_IN_TORCH if "products" in self.forms.in_torch else _FEW_PIXELS_ON_ENGINE
        sizes = [size for size in x.shape[:3] if isinstance(size, int)]
        return len(sizes) == 3 and math.prod(sizes) <= few

    def _conv_by_taps(self, x: Value, name: str, doubling: bool) -> Value:
        """One wide product gives all nine taps of each pixel, which are then shifted and added."""
        x, weights = self._upright(x), f"{name}.weight"
        if name in self.forms.int8:
            taps = self._pad(self._int8_product(x, name, 9 * self.shapes[weights][0]))
        else:
            matrix = self._weight(weights, axes=_INPUTS_FIRST, rank=2)
            taps = self._pad(self._product(x, matrix, inputs_first=True))
        shape = (*_enlarged(x, 1 + doubling)[:3], taps.channels // 9)
        bias = self._bias(x, f"{name}.bias")
        return self._add("sum_taps", taps, bias, options=(doubling,), shape=shape)

    def upsample(self, x: Value, name: str) -> Value:
        """Nearest-neighbour doubling, then a convolution. By taps it is a quarter of the work."""
        if self.forms.mirrored or name in self.forms.int8:
            self._assume_conv(name, stride=1, padding=1)
            return self._conv_by_taps(x, name, doubling=True)
        return self.conv(self.enlarge(x, 2), name)

    def mend_edges(self, doubled: Value, x: Value, name: str, skip: Value) -> Value:
        """For the result of `upsample(x, name)`, which will be cut to the size of `skip`.

        Cutting before the convolution changes only the last line and column of an odd size. Torch
        works those out again, so that both forms have the same engines.
        """
        is_even = all(isinstance(side, int) and side % 2 == 0 for side in skip.shape[1:3])
        if is_even or not self.forms.crops_first:
            return doubled
        axes = _INPUTS_FIRST if self.forms.mirrored else None
        weights = self._weight(f"{name}.weight", axes=axes), self._weight(f"{name}.bias")
        options = self.forms.mirrored, self.forms.seamless
        return self._add("mend_edges", doubled, x, skip, *weights, options=options, in_torch=True)


def _enlarged(image: Value, factor: float) -> Sizes:
    rows, height, width, channels = image.shape
    return rows, scaled(height, factor), scaled(width, factor), channels
