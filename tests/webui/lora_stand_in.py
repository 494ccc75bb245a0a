"""The least of the WebUI's extension for LoRA: what it keeps on a layer, and its arithmetic."""

from types import SimpleNamespace as Namespace

import torch
from torch import nn

PROJECTIONS = ("_q_proj", "_k_proj", "_v_proj", "_out_proj")


class NetworkModuleLora:
    def __init__(self, network, shape, rank):
        self.network, ones = network, [1] * (len(shape) - 2)
        self.up_model = Namespace(weight=torch.randn(shape[0], rank, *ones))
        self.down_model = Namespace(weight=torch.randn(rank, *shape[1:]))

    def calc_scale(self):
        return 1 / 3

    def multiplier(self):
        return self.network.unet_multiplier

    def calc_updown(self, weight):
        up, down = self.up_model.weight.flatten(1), self.down_model.weight.flatten(1)
        rank = self.network.dyn_dim
        return self.finalize_updown((up[:, :rank] @ down[:rank]).reshape(weight.shape))

    def finalize_updown(self, product):
        return product * self.calc_scale() * self.multiplier()


class OtherType(NetworkModuleLora):
    def calc_updown(self, weight):
        return weight.sin() * self.multiplier()


def targets(layer):
    """The weights that a LoRA can change, by its names for them."""
    name = layer.network_layer_name
    if isinstance(layer, nn.MultiheadAttention):
        weights = (*layer.in_proj_weight.chunk(3), layer.out_proj.weight)
        return {name + end: weight for end, weight in zip(PROJECTIONS, weights, strict=True)}
    return {name: layer.weight}


def network(name, layers, kind=NetworkModuleLora, rank=4):
    made = Namespace(name=name, te_multiplier=1.0, unet_multiplier=1.0, dyn_dim=None, modules={})
    for layer in layers:
        made.modules |= {key: kind(made, w.shape, rank) for key, w in targets(layer).items()}
    return made


class Extension:
    """In place of its module `networks`."""

    network_lora = Namespace(
        NetworkModuleLora=NetworkModuleLora,
        lyco_helpers=Namespace(rebuild_conventional=torch.matmul),
    )

    def __init__(self):
        self.loaded_networks, self.merged = [], []

    def network_reset_cached_weight(self, layer):
        layer.network_current_names = ()
        layer.network_weights_backup = layer.network_bias_backup = None

    def network_restore_weights_from_backup(self, layer):
        if (saved := vars(layer).get("network_weights_backup")) is not None:
            if isinstance(layer, nn.MultiheadAttention):
                layer.in_proj_weight.copy_(saved[0])
                saved, bias, layer = saved[1], layer.network_bias_backup, layer.out_proj
            else:
                bias = layer.network_bias_backup
            layer.weight.copy_(saved)
            layer.bias = None if bias is None else layer.bias.copy_(bias)

    @torch.no_grad()
    def network_apply_weights(self, layer):
        loaded = self.loaded_networks
        wanted = tuple((n.name, n.te_multiplier, n.unet_multiplier, n.dyn_dim) for n in loaded)
        names = vars(layer).get("network_current_names", ())
        if wanted and vars(layer).get("network_weights_backup") is None:
            assert not names, "the checkpoint's weights are lost"
            last = getattr(layer, "out_proj", layer)
            saved = last.weight.clone()
            layer.network_weights_backup = (
                saved if last is layer else (layer.in_proj_weight.clone(), saved)
            )
            layer.network_bias_backup = None if last.bias is None else last.bias.clone()
        if names != wanted:
            self.merged.append(layer)
            self.network_restore_weights_from_backup(layer)
            for each in loaded:
                if targets(layer).keys() <= each.modules.keys():
                    for key, weight in targets(layer).items():
                        weight += each.modules[key].calc_updown(weight)
            layer.network_current_names = wanted
