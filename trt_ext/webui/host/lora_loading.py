"""Shortens the WebUI's loading of a LoRA's file, which it repeats whenever the LoRA comes back."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from modules import devices
from torch import Tensor, nn

from ...patches.wrapping import Place
from ...sampling.hook import Hook
from .adapter import Function, Wrap

_GEOMETRY = ("kernel_size", "stride", "padding")


def _remember_names(_: Hook, convert: Function) -> Function:
    """Each key of a file is tried against ten patterns, and all files have much the same keys."""
    return lru_cache(maxsize=2**14)(convert)


def _copy_layers(_: Hook, create: Function) -> Function:
    """For each factor the WebUI makes a layer with random weights, and overwrites them. Here it
    makes one layer of each kind, and the others are shallow copies with a weight of their own."""
    patterns: dict[object, tuple[type[nn.Module], dict[str, Any], Any]] = {}

    def create_module(
        module: Any, weights: Mapping[str, Tensor], key: str, *args: Any, **kwargs: Any
    ) -> Any:
        if (weight := weights.get(key)) is None:
            return create(module, weights, key, *args, **kwargs)
        target = module.sd_module
        kind = type(target), *map(vars(target).get, _GEOMETRY), key, weight.shape
        if kind not in patterns:
            made = create(module, weights, key, *args, **kwargs)
            patterns[kind] = type(made), {**vars(made), "_parameters": None}, made.weight.shape
            return made
        layer_type, state, shape = patterns[kind]
        # A copy, since the file is mapped into memory and a trainer may overwrite it.
        weight = weight.to(devices.cpu, devices.dtype, copy=True).contiguous()
        weight = nn.Parameter(weight if weight.shape == shape else weight.reshape(shape), False)
        layer = object.__new__(layer_type)
        vars(layer).update(state, _parameters={"weight": weight, "bias": None})
        return layer

    return create_module


# Only where the built-in extension for LoRA is on.
LOADING: Mapping[Place, Wrap] = {
    Place("networks", "convert_diffusers_name_to_compvis"): _remember_names,
    Place("network_lora", "NetworkModuleLora.create_module"): _copy_layers,
}
