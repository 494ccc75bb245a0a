"""The modules inside a UNet, each with a program of its own, for when other code calls them."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

from ..errors import UnsupportedModel
from ..program.shapes import Dims, Shapes, area
from ..program.tracer import Tracer, Value
from .layers import (
    EPSILON,
    TRANSFORMER_EPSILON,
    Block,
    Layer,
    Residual,
    Transformer,
    affine,
    input_channels,
    write_block,
    write_head,
)
from .network import Traceable, module_shapes
from .recognise import check_shapes, live_heads, recognise_block


@dataclass(frozen=True, eq=False)
class Part(Traceable):
    path: str  # from its block down; the block's own is empty
    weights: Shapes  # the whole block's
    compute: Callable[..., Value]
    widths: dict[str, int]  # of `x`, and of `emb` and `context` where it takes them
    takes_tokens: bool = False  # its x is (rows, tokens, channels), and no image
    children: tuple["Part", ...] = ()

    def shapes(self) -> Shapes:
        return self.weights

    def write(self, t: Tracer, dims: Dims) -> None:
        rows, height, width, tokens = dims
        if self.takes_tokens:
            x = t.input("x", rows, area(height, width), self.widths["x"])
        else:
            x = t.image("x", rows, height, width, self.widths["x"])
        conditioning = {
            name: t.input(name, *leading, self.widths[name], conditioning=True)
            for name, leading in {"emb": [rows], "context": [rows, tokens]}.items()
            if name in self.widths
        }
        t.output("output", self.compute(t, x, **conditioning))

    def walk(self) -> Iterator["Part"]:
        yield self
        for child in self.children:
            yield from child.walk()

    @cached_property
    def layers(self) -> tuple[str, ...]:
        """The paths of its convolutions, norms, projections, feed-forwards and attentions."""
        return tuple(part.path for part in self.walk() if not part.children)

    def unpatched(self, patched: Collection[str]) -> Iterator["Part"]:
        """The largest parts that hold none of the modules at these paths."""
        prefix = f"{self.path}." if self.path else ""
        if inside := [path for path in patched if f"{path}.".startswith(prefix)]:
            for child in self.children:
                yield from child.unpatched(inside)
        else:
            yield self


def _layer(weights: Shapes, path: str, method: Callable[..., Value], *options: Any) -> Part:
    """A norm, a convolution or a linear layer, which `method` of the tracer writes."""
    shape = weights[f"{path}.weight"]
    takes_tokens = method is Tracer.layer_norm or len(shape) == 2
    widths = {"x": shape[:2][-1]}
    return Part(path, weights, lambda t, x: method(t, x, path, *options), widths, takes_tokens)


def _stage(weights: Shapes, layer: Transformer, name: str) -> Part:
    alone = {"x": layer.channels}
    prompted = alone | {"context": layer.context}

    def branch(path: str, write: Callable[..., tuple[Value, str]], widths: dict[str, int]) -> Part:
        def compute(t: Tracer, x: Value, **context: Value) -> Value:
            return t.linear(*write(path, t, x, **context))

        return Part(path, weights, compute, widths, takes_tokens=True)

    children = (
        branch(f"{name}.attn1", layer.attend, alone),
        branch(f"{name}.attn2", layer.attend, prompted),
        branch(f"{name}.ff", layer.feed, alone),
        *(_layer(weights, f"{name}.norm{number}", Tracer.layer_norm) for number in "123"),
    )
    return Part(name, weights, partial(layer.write_stage, name), prompted, True, children)


def _of_layer(weights: Shapes, layer: Layer) -> Part:
    name, widths, children = layer.name, {"x": input_channels(layer)}, list[Part]()
    if isinstance(layer, Residual):
        widths["emb"] = layer.embedding
        for norm, conv in (("in_layers.0", "in_layers.2"), ("out_layers.0", "out_layers.3")):
            children.append(_layer(weights, f"{name}.{norm}", Tracer.group_norm, EPSILON))
            children.append(_layer(weights, f"{name}.{conv}", Tracer.conv))
        if layer.inputs != layer.channels:
            children.append(_layer(weights, f"{name}.skip_connection", Tracer.linear))
    elif isinstance(layer, Transformer):
        widths["context"] = layer.context
        children = [
            _layer(weights, f"{name}.norm", Tracer.group_norm, TRANSFORMER_EPSILON),
            *(_layer(weights, f"{name}.proj_{way}", Tracer.linear) for way in ("in", "out")),
            *(_stage(weights, layer, stage) for stage in layer.stages()),
        ]
    return Part(name, weights, layer.write, widths, children=tuple(children))


@lru_cache(maxsize=256)
def block_part(layers: Block) -> Part:
    """Blocks of one form get the same part, and so the same programs."""
    weights = {name: shape for layer in layers for name, shape in layer.shapes().items()}
    children = tuple(_of_layer(weights, layer) for layer in layers)
    widths = {name: width for child in children[::-1] for name, width in child.widths.items()}
    return Part("", weights, partial(write_block, layers), widths, children=children)


@lru_cache(maxsize=16)
def _head_part(outputs: int, channels: int) -> Part:
    weights = affine("0", channels) | affine("2", outputs, channels, 3, 3)
    children = _layer(weights, "0", Tracer.group_norm, EPSILON), _layer(weights, "2", Tracer.conv)
    return Part("", weights, partial(write_head, ""), {"x": channels}, children=children)


def live_block(module: Any) -> Part:
    shapes = module_shapes(module)
    layers = recognise_block(shapes, live_heads(module))
    if not layers or len(layers) != len(list(module.children())):
        raise UnsupportedModel("This block is not laid out like a UNet's.")
    check_shapes((part := block_part(layers)).shapes(), shapes)
    return part


def live_head(module: Any) -> Part:
    shapes = module_shapes(module)
    check_shapes((part := _head_part(*shapes["2.weight"][:2])).shapes(), shapes)
    return part
