"""Settings that the WebUI's layers have and our torch modules do not."""

import pytest
from torch import nn

from trt_ext.networks.network import assumptions
from trt_ext.patches.settings import SettingsWatch
from trt_ext.reference.torch_unet import random_unet

from ..support import TINY

STAGE = "middle_block.1.transformer_blocks.0"


@pytest.mark.parametrize(
    "path, name, usual, other",
    [
        (f"{STAGE}.attn1", "scale", 64**-0.5, 0.2),
        (STAGE, "disable_self_attn", False, True),
        ("middle_block.0", "updown", False, True),
        ("middle_block.0.out_layers.2", "p", 0.0, 0.1),
    ],
)
def test_a_change_is_noticed_and_so_is_its_undoing(path, name, usual, other):
    unet = random_unet(TINY)
    unet.middle_block[0].out_layers[2] = nn.Dropout(0.0)
    setattr(layer := unet.get_submodule(path), name, usual)
    watch = SettingsWatch(dict(unet.named_modules()), assumptions(TINY))
    for value, changes in (
        (usual, {}),
        (other, {path: f"a layer's {name} is changed"}),
        (usual, {}),
    ):
        setattr(layer, name, value)
        assert watch.changes() == changes
