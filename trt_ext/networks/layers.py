"""The layers that a UNet is made of: the weights that each one has, and what it computes."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..program.shapes import Shapes
from ..program.tracer import Tracer, Value

EPSILON, TRANSFORMER_EPSILON = 1e-5, 1e-6  # of group norms
STACKED_STAGES = 5  # whose keys and values of the prompt are one product

Stacked = tuple[Value, int]  # that product's result, and a stage's place in it


def affine(name: str, *shape: int) -> Shapes:
    """A weight and its bias: of a norm, a linear layer or a convolution, by the rank."""
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


@dataclass(frozen=True)
class Stem:
    """The convolution that takes the latent in."""

    name: str
    inputs: int
    channels: int

    def shapes(self) -> Shapes:
        return affine(self.name, self.channels, self.inputs, 3, 3)

    def write(self, t: Tracer, x: Value) -> Value:
        return t.conv(x, self.name)


@dataclass(frozen=True)
class Residual:
    name: str
    inputs: int
    channels: int
    embedding: int

    def shapes(self) -> Shapes:
        name, channels = self.name, self.channels
        shortcut = affine(f"{name}.skip_connection", channels, self.inputs, 1, 1)
        return {
            **affine(f"{name}.in_layers.0", self.inputs),
            **affine(f"{name}.in_layers.2", channels, self.inputs, 3, 3),
            **affine(f"{name}.emb_layers.1", channels, self.embedding),
            **affine(f"{name}.out_layers.0", channels),
            **affine(f"{name}.out_layers.3", channels, channels, 3, 3),
            **(shortcut if self.inputs != channels else {}),
        }

    def write(self, t: Tracer, x: Value, emb: Value) -> Value:
        name = self.name
        t.assume(name, updown=False, use_scale_shift_norm=False)
        skip = x if self.inputs == self.channels else t.linear(x, f"{name}.skip_connection")
        h = t.conv(t.group_norm(x, f"{name}.in_layers.0", EPSILON, True), f"{name}.in_layers.2")
        shift = t.linear(t.silu(emb), f"{name}.emb_layers.1")
        h = t.group_norm(h, f"{name}.out_layers.0", EPSILON, True, shift)
        h = t.conv(h, f"{name}.out_layers.3")
        return t.add(h, skip)


@dataclass(frozen=True)
class Transformer:
    name: str
    channels: int
    heads: int
    depth: int
    context: int
    linear: bool  # projections stored as matrices (SD 2, SDXL), not as 1x1 convolutions

    def stages(self) -> Iterator[str]:
        return (f"{self.name}.transformer_blocks.{index}" for index in range(self.depth))

    def shapes(self) -> Shapes:
        c = self.channels
        projection = (c, c) if self.linear else (c, c, 1, 1)
        shapes = affine(f"{self.name}.norm", c) | affine(f"{self.name}.proj_in", *projection)
        for stage in self.stages():
            for attention, source in (("attn1", c), ("attn2", self.context)):
                shapes[f"{stage}.{attention}.to_q.weight"] = (c, c)
                shapes[f"{stage}.{attention}.to_k.weight"] = (c, source)
                shapes[f"{stage}.{attention}.to_v.weight"] = (c, source)
                shapes |= affine(f"{stage}.{attention}.to_out.0", c, c)
            shapes |= affine(f"{stage}.ff.net.0.proj", 8 * c, c)
            shapes |= affine(f"{stage}.ff.net.2", c, 4 * c)
            for norm in ("norm1", "norm2", "norm3"):
                shapes |= affine(f"{stage}.{norm}", c)
        return shapes | affine(f"{self.name}.proj_out", *projection)

    def write(self, t: Tracer, x: Value, context: Value) -> Value:
        t.assume(self.name, use_linear=self.linear)
        h = t.group_norm(x, f"{self.name}.norm", TRANSFORMER_EPSILON)
        h = t.linear(h, f"{self.name}.proj_in")
        stages = list(self.stages())
        for index, stage in enumerate(stages):
            first, stacked = index - index % STACKED_STAGES, None
            if t.forms.int8 and x.is_fixed:  # beside INT8, many small products cost 1% of a step
                names = (f"{s}.attn2.to_{p}" for s in stages[first:][:STACKED_STAGES] for p in "kv")
                stacked = t.linear(context, *names), index - first
            h = self.write_stage(stage, t, h, context, stacked)
        return t.add(t.linear(h, f"{self.name}.proj_out"), x)

    def write_stage(
        self, name: str, t: Tracer, x: Value, context: Value, stacked: Stacked | None = None
    ) -> Value:
        t.assume(name, disable_self_attn=False)
        normed = t.layer_norm(x, f"{name}.norm1")  # one kernel with the sum before it
        if f"{name}.attn1.to_q" not in t.forms.int8:  # which has more for that kernel to do
            normed = t.end_piece(normed)
        x = t.residual(x, *self.attend(f"{name}.attn1", t, normed))
        normed = t.layer_norm(x, f"{name}.norm2")
        x = t.residual(x, *self.attend(f"{name}.attn2", t, normed, context, stacked))
        return t.residual(x, *self.feed(f"{name}.ff", t, t.layer_norm(x, f"{name}.norm3")))

    def attend(
        self,
        name: str,
        t: Tracer,
        x: Value,
        context: Value | None = None,
        stacked: Stacked | None = None,
    ) -> tuple[Value, str]:
        """An attention up to its last linear layer, and that layer's name."""
        t.assume(name, heads=self.heads, scale=(self.channels // self.heads) ** -0.5)
        q, k, v = (f"{name}.to_{part}" for part in "qkv")
        if stacked:
            mixed = t.attention_to_stack(t.linear(x, q), *stacked, self.heads)
        elif context or t.wants_three_products(x):
            keys, values = (t.linear(context or x, part) for part in (k, v))
            mixed = t.attention_apart(t.linear(x, q), keys, values, self.heads)
        else:
            mixed = t.attention(t.linear(x, q, k, v), self.heads)
        return mixed, f"{name}.to_out.0"

    def feed(self, name: str, t: Tracer, x: Value) -> tuple[Value, str]:
        """The same for a feed-forward."""
        return t.gated(x, f"{name}.net.0.proj"), f"{name}.net.2"


@dataclass(frozen=True)
class Downsample:
    name: str
    channels: int

    def shapes(self) -> Shapes:
        return affine(f"{self.name}.op", self.channels, self.channels, 3, 3)

    def write(self, t: Tracer, x: Value) -> Value:
        return t.conv(x, f"{self.name}.op", stride=2)


@dataclass(frozen=True)
class Upsample:
    name: str
    channels: int

    def shapes(self) -> Shapes:
        return affine(f"{self.name}.conv", self.channels, self.channels, 3, 3)

    def write(self, t: Tracer, x: Value) -> Value:
        t.assume(self.name, use_conv=True)
        return t.upsample(x, f"{self.name}.conv")


Layer = Stem | Residual | Transformer | Downsample | Upsample
Block = tuple[Layer, ...]


def input_channels(layer: Layer) -> int:
    return layer.inputs if isinstance(layer, Stem | Residual) else layer.channels


def write_block(
    layers: Block,
    t: Tracer,
    x: Value,
    emb: Value | None = None,
    context: Value | None = None,
    next_skip: Value | None = None,
) -> Value:
    for layer in layers:
        if isinstance(layer, Residual | Transformer):
            conditioning = emb if isinstance(layer, Residual) else context
            assert conditioning
            x = t.end_piece(layer.write(t, x, conditioning))
        elif isinstance(layer, Upsample) and next_skip:
            x = t.mend_edges(t.end_piece(layer.write(t, x)), x, f"{layer.name}.conv", next_skip)
        else:
            x = t.end_piece(layer.write(t, x))
    return x


def write_head(prefix: str, t: Tracer, x: Value) -> Value:
    """The norm and the convolution that end a UNet."""
    return t.conv(t.group_norm(x, f"{prefix}0", EPSILON, True), f"{prefix}2")
