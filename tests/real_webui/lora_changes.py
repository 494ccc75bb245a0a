"""Run inside the WebUI: changes LoRAs at random, and holds our weights against its own."""

import random
from unittest import mock

import networks
import torch
from modules import sd_unet, shared

from trt_ext.webui.host import lora_backups
from trt_ext.webui.host.lora_layers import lora_layers, parameters_of
from trt_ext.webui.host.unet_option import host


@torch.no_grad()
def change_loras(names, count):
    """Returns the mixes that gave other bits, and the number of different sets of weights."""
    chance, wrong = random.Random(0), []
    modules = list(shared.sd_model.network_layer_mapping.values())
    layers = lora_layers(modules)

    def load(mix):
        networks.load_networks(*map(list, zip(*mix, strict=True)) if mix else [[]])

    def fingerprint():
        tensors = (x.detach().contiguous() for layer in layers for x in parameters_of(layer))
        return hash(tuple(hash(x.view(torch.uint8).numpy().tobytes()) for x in tensors))

    def as_the_webui(some):
        for layer in some:
            networks.network_apply_weights(layer)

    def lora():
        strengths = (round(chance.uniform(-1, 1), 3) for _ in "ab")
        return chance.choice(names), *strengths, chance.choice([None] * 7 + [2])

    mixes = [[lora() for _ in range(chance.randrange(4))] for _ in range(count)] + [[]]
    sd_unet.apply_unet("None")
    expected = [(load(mix), as_the_webui(layers), fingerprint())[-1] for mix in mixes]
    for layer in layers:
        networks.network_reset_cached_weight(layer)

    sd_unet.apply_unet("TensorRT")
    update, backups = host().weight_updater(modules), host().backups
    with mock.patch.object(lora_backups, "card_memory") as card_memory:
        for mix, theirs in zip(mixes, expected, strict=True):
            card_memory.return_value = chance.choice([(0, 2**36), (2**36, 2**36)])
            load(mix)
            if chance.random() < 0.2:  # torch has run a part of the model
                as_the_webui(chance.sample(layers, len(layers) // 3))
            update()
            if chance.random() < 0.1:
                backups.give_back()
                chance.choice([update, lambda: as_the_webui(layers)])()
            if fingerprint() != theirs:
                wrong.append(mix)
    sd_unet.apply_unet("None")
    return wrong, len(set(expected))
