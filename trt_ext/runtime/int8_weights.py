"""A UNet's quantised weights, which lie beside the host's own."""

import array
from collections.abc import Mapping
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..program.program import Program
from .memory import free_bytes
from .quantise import Layers, Quantised, quantise
from .weights import Binding


class Int8Weights:
    def __init__(self) -> None:
        self._source: Mapping[str, Tensor] | None = None
        self._layers: dict[str, Quantised] = {}
        self._bindings: WeakKeyDictionary[Binding, Binding] = WeakKeyDictionary()

    @torch.no_grad()
    def make(self, groups: Mapping[str, Layers], smoothings: Mapping[str, Tensor]) -> None:
        """Of the groups that have a smoothing. Changed weights must come with a new mapping."""
        if smoothings is self._source:
            return
        self.release()
        sizes = [sum(layer.weight.numel() for layer in groups[name]) for name in smoothings]
        # In one block, or they would lie scattered among the fp32 copies that they are made from.
        device = next(iter(smoothings.values())).device
        places = torch.empty(sum(sizes), dtype=torch.int8, device=device).split(sizes)
        layers = {}
        for (name, smoothing), place in zip(smoothings.items(), places, strict=True):
            made = quantise(groups[name], smoothing)
            layers[name] = made._replace(matrix=place.view_as(made.matrix).copy_(made.matrix))
        self._source, self._layers = smoothings, layers

    def bind(self, program: Program, own: Binding) -> Binding:
        """Adds those that the program reads to the binding of the host's weights."""
        if not program.quantised:
            return own
        if own not in self._bindings:
            held = {
                value.index: getattr(self._layers[layer], field)
                for (layer, field), value in program.quantised.items()
            }
            addresses = array.array("Q", map(Tensor.data_ptr, held.values())).tobytes()
            self._bindings[own] = replace(own, addresses=own.addresses + addresses, held=held)
        return self._bindings[own]

    def release_unless_free(self, size: int) -> None:
        """Unless the card has so many bytes for other work."""
        device = next((layer.matrix.device for layer in self._layers.values()), None)
        if device and device.type == "cuda" and free_bytes(device) < size:
            self.release()

    def release(self) -> None:
        if self._layers:
            self._source, self._layers = None, {}
            self._bindings.clear()
            torch.cuda.empty_cache()
