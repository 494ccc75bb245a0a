from pathlib import Path

import pytest
import torch
from torch import nn

from trt_ext.reference.torch_unet import randomise
from trt_ext.reference.torch_vae import chain
from trt_ext.runtime.measure import distance
from trt_ext.runtime.memory import DTYPES

from .conftest import DEVICE, LIMIT, PRECISION

WIDTH, TOKENS = 128, 77


class QuickGELU(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


class HostsGELU(nn.GELU):
    """Where there is a card, the WebUI gives OpenCLIP such a subclass."""


class Layer(nn.Module):
    """With OpenCLIP's names."""

    def __init__(self, activation):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attn = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.mlp = chain(
            c_fc=nn.Linear(WIDTH, 256), gelu=activation(), c_proj=nn.Linear(256, WIDTH)
        )

    def forward(self, x, mask):
        h = self.ln_1(x)
        x = x + self.attn(h, h, h, attn_mask=mask, need_weights=False)[0]
        return x + self.mlp(self.ln_2(x))


def make(activation=nn.GELU):
    return randomise(
        nn.ModuleList(Layer(activation) for _ in range(14)).to(DEVICE, DTYPES[PRECISION])
    )


def encode(rig, layers, rows=1):
    x = expected = torch.randn(rows, TOKENS, WIDTH).to(DEVICE, DTYPES[PRECISION])
    mask = x.new_full((TOKENS, TOKENS), -torch.inf).triu(1)
    rig.job()
    for layer in layers:
        x = rig.hook.text(layer, x, mask, lambda layer=layer, x=x: layer(x, mask))
        expected = layer(expected, mask)
    assert distance(x, expected) < LIMIT
    return rig.routes


@pytest.fixture
def serve(rig):
    def serve(layers):
        rig.hook.host.text_encoder = lambda: layers
        rig.hook.host.trusted = (Path(__file__),)
        rig.set(disk_limit=2**30)
        assert encode(rig, layers) == ""
        rig.build()
        return layers

    return serve


@pytest.mark.parametrize("activation", [nn.GELU, HostsGELU, QuickGELU])
def test_one_engine_serves_every_layer_with_its_own_weights(rig, serve, activation):
    layers = serve(make(activation))
    assert encode(rig, layers) == encode(rig, randomise(layers, seed=1), rows=3) == "text engine"
    assert len(rig.store.entries()) == 3


def test_what_the_graph_does_not_model_runs_in_torch(rig, serve):
    layers = serve(make())
    assert encode(rig, make()) == ""  # another model's layers
    layers[0].mlp.gelu = nn.Tanh()
    layers[1].attn.register_forward_hook(lambda module, args, y: (y[0] / 2, None))
    assert encode(rig, layers[:2]) == ""
    rig.set(text=False)
    assert encode(rig, layers) == ""
