"""Lets the card decide which heavy work runs as one torch call, and which sums in fp16."""

import logging
from dataclasses import replace
from functools import partial

from ..networks.layers import Residual, Transformer
from ..networks.memory import with_levels
from ..networks.parts import Part, block_part
from ..networks.unet import Architecture
from ..profiles.spec import Spec, pinned_spec
from ..program.program import Program
from ..program.shapes import Dims
from ..program.tracer import HEAVY, Heavy, Tracer
from ..store.recipe import Recipe
from ..store.store import Store

# A layer of each kind of work: in TensorRT, with that work in torch, and for fp16 with fp16 sums.
Samples = dict[Heavy, list[Program]]

# In a tie TensorRT is the better choice, since it joins neighbours and needs fewer engines.
LEAST_GAIN = 1.03
LEAST_HALF_SUMS_GAIN = 1.1

log = logging.getLogger(__name__)


def _part(kind: Heavy, layer: Residual | Transformer) -> Part:
    if kind == "attention" and isinstance(layer, Transformer):  # its products would hide a gain
        attend = partial(Tracer.attention, heads=layer.heads)
        return Part("", {}, attend, {"x": 3 * layer.channels}, takes_tokens=True)
    path = "ff" if kind == "products" else "0"
    return next(part for part in block_part((layer,)).walk() if part.path.endswith(path))


def samples(spec: Spec, recipe: Recipe) -> Samples:
    """The layers in whose like the UNet does most of each kind of work, at the preferred size."""
    a = spec.network
    assert isinstance(a, Architecture)
    work: dict[Heavy, dict[tuple[Residual | Transformer, int], float]] = {k: {} for k in HEAVY}
    for layer, level in with_levels((*a.down, a.middle, *a.up)):
        if not isinstance(layer, Residual | Transformer):
            continue
        pixels, form = spec.best.height * spec.best.width / 4**level, replace(layer, name="0")
        if isinstance(layer, Residual):
            costs = {"convolutions": pixels * layer.channels * (layer.inputs + layer.channels)}
        else:
            stages = layer.depth * pixels * layer.channels
            costs = {"attention": stages * pixels, "products": stages * layer.channels}
        for kind in HEAVY:
            if kind in costs and (kind != "convolutions" or level < 2):  # deeper ones are products
                work[kind][form, level] = work[kind].get((form, level), 0) + costs[kind]

    forms = recipe.forms(pinned_spec(a, spec.precision, spec.best))
    chosen: Samples = {}
    for kind in filter(work.get, HEAVY):
        layer, level = max(work[kind], key=work[kind].__getitem__)
        part, dims = _part(kind, layer), Dims(*spec.best).at_level(level)
        # Beside the work in question, all is as it would be in torch.
        others = tuple(other for other in HEAVY if other != kind)
        ways = [replace(forms, in_torch=kinds) for kinds in (others, HEAVY)]
        ways += [replace(ways[0], half_sums=(kind,))] if spec.precision == "fp16" else []
        chosen[kind] = [part.program(spec.precision, dims, way) for way in ways]
    return chosen


def fastest(store: Store, recipe: Recipe, chosen: Samples) -> Recipe:
    """Their engines must be built, and the card should be idle."""
    from ..runtime.timing import time_programs  # converting without a card needs no torch

    in_torch, half_sums = [], []
    for kind, programs in chosen.items():
        engine_ms, torch_ms, *half_ms = times = time_programs(store.engines, recipe, programs)
        log.debug("%s, in TensorRT, in torch and with fp16 sums: %s ms", kind, times)
        if torch_ms * LEAST_GAIN < engine_ms:
            in_torch.append(kind)
        if half_ms and half_ms[0] * LEAST_HALF_SUMS_GAIN <= min(engine_ms, torch_ms):
            half_sums.append(kind)
    return replace(recipe, in_torch=tuple(in_torch), half_sums=tuple(half_sums))
