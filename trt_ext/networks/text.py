"""One layer of a CLIP text encoder. All layers of an encoder are alike, so one engine serves."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import UnsupportedModel
from ..program.shapes import Dims, Shapes
from ..program.tracer import Tracer
from .layers import affine
from .network import Network, module_shapes
from .recognise import check_shapes

_IS_QUICK = {"QuickGELUActivation": True, "QuickGELU": True, "GELUActivation": False, "GELU": False}


class Names(NamedTuple):
    norm1: str
    qkv: tuple[str, ...]  # prefixes of "weight" and "bias"
    out: str
    norm2: str
    up: str
    activation: str
    down: str


LIBRARIES = {
    "transformers": Names(
        *("layer_norm1", tuple(f"self_attn.{part}_proj." for part in "qkv"), "self_attn.out_proj"),
        *("layer_norm2", "mlp.fc1", "mlp.activation_fn", "mlp.fc2"),
    ),
    "open_clip": Names(
        "ln_1", ("attn.in_proj_",), "attn.out_proj", "ln_2", "mlp.c_fc", "mlp.gelu", "mlp.c_proj"
    ),
}


@dataclass(frozen=True)
class TextLayer(Network):
    library: str  # a key of LIBRARIES
    width: int
    heads: int
    hidden: int
    quick_gelu: bool

    @property
    def title(self) -> str:
        return "text encoder layer"

    @property
    def names(self) -> Names:
        return LIBRARIES[self.library]

    def shapes(self) -> Shapes:
        names, c = self.names, self.width
        shapes = affine(names.norm1, c) | affine(names.out, c, c) | affine(names.norm2, c)
        outputs = 3 * c // len(names.qkv)
        for prefix in names.qkv:
            shapes |= {f"{prefix}weight": (outputs, c), f"{prefix}bias": (outputs,)}
        return shapes | affine(names.up, self.hidden, c) | affine(names.down, c, self.hidden)

    def write(self, t: Tracer, dims: Dims) -> None:
        names, (rows, _, _, tokens) = self.names, dims
        x, mask = t.input("x", rows, tokens, self.width), t.input("mask", rows, 1, tokens, tokens)
        size, attention = self.width // self.heads, names.out.rpartition(".")[0]
        t.assume(attention, num_heads=self.heads, scale=size**-0.5, add_zero_attn=False)
        t.assume(names.activation, approximate="none")
        qkv = t.linear(t.layer_norm(x, names.norm1), *names.qkv, separator="")
        x = t.add(t.linear(t.attention(qkv, self.heads, mask), names.out), x)
        h = t.gelu(t.linear(t.layer_norm(x, names.norm2), names.up), self.quick_gelu)
        t.output("output", t.add(t.linear(h, names.down), x))


def live_text_layer(module: Any) -> TextLayer:
    shapes = module_shapes(module)
    for library, names in LIBRARIES.items():
        if up := shapes.get(f"{names.up}.weight"):
            attention = module.get_submodule(names.out.rpartition(".")[0])
            # Where there is a card, the WebUI puts its own subclass of GELU there.
            kinds = type(module.get_submodule(names.activation)).__mro__
            quick = next((_IS_QUICK[k.__name__] for k in kinds if k.__name__ in _IS_QUICK), None)
            if quick is not None:
                layer = TextLayer(library, up[1], attention.num_heads, up[0], quick)
                check_shapes(layer.shapes(), shapes)
                return layer
    raise UnsupportedModel("This text encoder is not laid out like CLIP. Run it in torch.")
