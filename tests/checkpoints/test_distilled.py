"""The WebUI loads every SDXL that has no attention in its middle with SSD-1B's layout."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from trt_ext.checkpoints.checkpoint import read_checkpoint
from trt_ext.networks.designs import design
from trt_ext.networks.layers import Transformer

from ..support import state_of

SSD_DEPTHS = [2, 2, 4, 4, 4, 4, 10, 2, 1, 1]
YAML = "model: {params: {network_config: {params: {transformer_depth: [1, 2, 10]}}}}"


def narrow_sdxl(depths, middle_layers):
    whole = design((32, 64, 64), (0, *depths), 80, label=48)
    return replace(whole, middle=whole.middle[:middle_layers])


def write_sdxl(path, architecture):
    text_encoder = {"conditioner.embedders.1.model.ln_final.weight": torch.ones(1)}
    save_file(state_of(architecture) | text_encoder, path)
    return path


def depths_of(architecture):
    return [layer.depth for layer in architecture.layers() if isinstance(layer, Transformer)]


@pytest.mark.parametrize("has_yaml", [False, True])
def test_segmind_vega(tmp_path, has_yaml):
    if has_yaml:
        (tmp_path / "vega.yaml").write_text(YAML)
    vega = narrow_sdxl((1, 2), middle_layers=1)
    checkpoint = read_checkpoint(write_sdxl(tmp_path / "vega.safetensors", vega))
    assert depths_of(checkpoint.architecture) == SSD_DEPTHS
    assert checkpoint.stored == vega


def test_stages_that_the_webui_drops_are_not_exported(tmp_path):
    checkpoint = read_checkpoint(write_sdxl(tmp_path / "a.safetensors", narrow_sdxl((2, 10), 1)))
    assert depths_of(checkpoint.architecture) == depths_of(checkpoint.stored) == SSD_DEPTHS


def test_a_shallow_sdxl_with_attention_in_its_middle_gets_the_full_depth(tmp_path):
    checkpoint = read_checkpoint(write_sdxl(tmp_path / "a.safetensors", narrow_sdxl((1, 2), 3)))
    assert checkpoint.architecture == narrow_sdxl((2, 10), 3)
