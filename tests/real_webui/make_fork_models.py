"""Run by a fork's Python: writes checkpoints, LoRAs and control models with seeded weights.

make_fork_models.py DATA_DIR NAME...

A name with "xl" or "inpaint" in it is of that kind. One that starts with "full" has the real UNet,
and the others have the smallest that Forge and reForge recognise. The text encoders and the VAE
have their real size, since the forks read no other.

"sd1", "xl" and the full ones also get NAME_lora and NAME_locon in models/Lora, and NAME_control in
models/ControlNet. "sd1" gets a second control model, a Control-LoRA and an IP-Adapter as well.
"""

import sys
from functools import cache
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn
from transformers import CLIPTextConfig, CLIPTextModel

sys.path.append(str(Path(__file__).parents[2]))
from seeded_weights import (
    control_lora,
    ip_adapter,
    save_checkpoint,
    save_half,
    save_loras,
    save_usual_loras,
    seeded,
)

from trt_ext.networks.designs import SD15, SDXL, design
from trt_ext.networks.vae import DecoderArchitecture, EncoderArchitecture
from trt_ext.reference.torch_unet import UNet, conv
from trt_ext.reference.torch_vae import Decoder, Encoder, chain

data = Path(sys.argv[1])
VOCABULARY = 49408


def architecture_of(name):
    if name.startswith("full"):
        return SDXL if "xl" in name else SD15
    if "xl" in name:  # with the depths of Segmind's Vega
        return design((320, 320, 320), (0, 1, 2), 2048, label=2816)
    # FreeU acts only where there are 640 or 1280 channels.
    inputs = 9 if "inpaint" in name else 4
    return design((320, 320, 320, 640), (1, 1, 1, 0), 768, heads=8, in_channels=inputs)


@cache
def clip_l():
    config = CLIPTextConfig(VOCABULARY, 768, 3072, num_hidden_layers=12, num_attention_heads=12)
    return seeded(lambda: CLIPTextModel(config), True)


def open_clip_g(width=1280):
    """Has the parameters of OpenCLIP's bigG, and cannot be called."""

    def block():
        mlp = chain(c_fc=nn.Linear(width, 4 * width), c_proj=nn.Linear(4 * width, width))
        attention = nn.MultiheadAttention(width, 20)
        return chain(ln_1=nn.LayerNorm(width), attn=attention, ln_2=nn.LayerNorm(width), mlp=mlp)

    model = chain(
        token_embedding=nn.Embedding(VOCABULARY, width),
        transformer=chain(resblocks=nn.Sequential(*(block() for _ in range(32)))),
        ln_final=nn.LayerNorm(width),
    )
    model.positional_embedding = nn.Parameter(torch.empty(77, width))
    model.text_projection = nn.Parameter(torch.empty(width, width))
    return model


def checkpoint(name, seed):
    makers = {
        "model.diffusion_model": lambda: UNet(architecture_of(name)),
        "first_stage_model.encoder": lambda: Encoder(EncoderArchitecture(repeats=2)),
        "first_stage_model.decoder": lambda: Decoder(DecoderArchitecture()),
        "first_stage_model.quant_conv": lambda: conv(8, 8, 1),
        "first_stage_model.post_quant_conv": lambda: conv(4, 4, 1),
    }
    if "xl" in name:
        makers["conditioner.embedders.1.model"] = open_clip_g
    parts = {path: seeded(make, True, seed) for path, make in makers.items()}
    parts[("conditioner.embedders.0" if "xl" in name else "cond_stage_model") + ".transformer"] = (
        clip_l()
    )
    save_checkpoint(parts, data, name)
    if name.startswith("full") or name == "sd1":
        open_clip = parts.get("conditioner.embedders.1.model")
        save_usual_loras(data, name, parts["model.diffusion_model"], clip_l(), open_clip)
    return parts["model.diffusion_model"]


def control_net(architecture, seed):
    def zero_conv(block):
        return nn.Sequential(conv(block[-1].channels, block[-1].channels, 1))

    def make():
        model = UNet(architecture)
        del model.output_blocks, model.out
        model.zero_convs = nn.ModuleList(map(zero_conv, architecture.down))
        model.middle_block_out = zero_conv(architecture.middle)
        widths = (3, 16, 16, 32, 32, 96, 96, 256, 320)
        layers = [layer for pair in pairwise(widths) for layer in (conv(*pair), nn.SiLU())]
        model.input_hint_block = nn.Sequential(*layers[:-1])
        return model

    return seeded(make, True, seed).state_dict()


def save_controls(name, unet):
    architecture = architecture_of(name)
    states = {"control": control_net(architecture, 100)}
    if name == "sd1":
        states["second"] = control_net(architecture, 101)
        states["control-lora"] = control_lora(control_net(architecture, 102), unet)
        states["ip-adapter"] = ip_adapter(unet, 1024)
    for kind, state in states.items():
        save_half(state, data / "models" / "ControlNet" / f"{name}_{kind}.safetensors")


torch.manual_seed(0)
for seed, name in enumerate(sys.argv[2:]):
    unet = checkpoint(name, seed)
    if name.startswith("full") or name in ("sd1", "xl"):
        save_loras(data, unet, clip_l(), f"{name}_", 1280 if "xl" in name else None)
        save_controls(name, unet)
