"""Run by the WebUI's Python: writes checkpoints and LoRAs with seeded weights into a data folder.

make_models.py WEBUI_DIR DATA_DIR NAME...

A name with "xl" or "inpaint" in it is of that kind. One that starts with "full" has the real
model's size in every part, and the others are tiny. "forks" has the UNet of make_fork_models.py's "sd1".
"""

import json
import sys
from functools import cache
from pathlib import Path

import torch
import yaml
from transformers import CLIPTextConfig, CLIPTextModel
from transformers.models.clip.tokenization_clip import bytes_to_unicode

webui, data = map(Path, sys.argv[1:3])
sys.path[:0] = [
    str(webui / "repositories" / name)
    for name in ("stable-diffusion-stability-ai", "generative-models")
]
sys.path.append(str(Path(__file__).parents[2]))
from seeded_weights import save_checkpoint, save_loras, save_usual_loras, seeded  # noqa: E402

NARROW = {"model_channels": 32, "channel_mult": [1, 2, 2], "num_res_blocks": 1}
SMALL_VAE = {"ch": 32, "ch_mult": [1, 1, 1, 1], "num_res_blocks": 1}


@cache
def text_encoder(full):
    """A CLIP whose tokens are single letters, and its folder."""
    folder = data / ("full-clip" if full else "clip")
    letters = list(bytes_to_unicode().values())
    words = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    config = CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=768,
        intermediate_size=3072 if full else 64,
        num_hidden_layers=12 if full else 2,
        num_attention_heads=12,
    )
    model = seeded(lambda: CLIPTextModel(config), full)
    model.text_model.embeddings.position_ids = torch.arange(77)[None]
    model.save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({word: i for i, word in enumerate(words)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    return str(folder), model


def open_clip_text(arch):
    import open_clip

    model = open_clip.create_model(arch, device="meta")
    del model.visual
    return model


def sd1(full, name):
    file = "v1-inpainting-inference.yaml" if "inpaint" in name else "v1-inference.yaml"
    config = yaml.safe_load((webui / "configs" / file).read_text())
    params = config["model"]["params"]
    folder, clip = text_encoder(full)
    params["cond_stage_config"]["params"] = {"version": folder}
    if name == "forks":
        params["unet_config"]["params"].update(channel_mult=[1, 1, 1, 2])
    elif not full:
        params["unet_config"]["params"].update(NARROW, attention_resolutions=[1, 2], num_heads=2)
    return config, params["unet_config"], {"cond_stage_model.transformer": clip}


def sdxl(full):
    path = webui / "repositories/generative-models/configs/inference/sd_xl_base.yaml"
    config = yaml.safe_load(path.read_text())
    params = config["model"]["params"]
    embedders = params["conditioner_config"]["params"]["emb_models"]
    folder, clip = text_encoder(full)
    embedders[0]["params"]["version"] = folder
    encoders = {"conditioner.embedders.0.transformer": clip}
    arch = embedders[1]["params"]["arch"] = "ViT-bigG-14" if full else "ViT-S-32-alt"
    encoders["conditioner.embedders.1.model"] = seeded(lambda: open_clip_text(arch), full)
    if not full:
        embedders[0]["params"]["layer_idx"] = 1
        unet = {"transformer_depth": [1, 1, 2], "context_dim": 1024, "adm_in_channels": 1792}
        params["network_config"]["params"].update(NARROW, num_head_channels=16, **unet)
    params["network_config"]["params"]["spatial_transformer_attn_type"] = "softmax"
    params["first_stage_config"]["params"]["ddconfig"]["attn_type"] = "vanilla"
    return config, params["network_config"], encoders


def checkpoint(name, seed, full):
    from ldm.modules.diffusionmodules.model import Decoder, Encoder
    from ldm.util import instantiate_from_config

    config, unet, encoders = sdxl(full) if "xl" in name else sd1(full, name)
    vae = config["model"]["params"]["first_stage_config"]["params"]["ddconfig"]
    if not full:
        vae.update(SMALL_VAE)
    makers = {
        "model.diffusion_model": lambda: instantiate_from_config(unet),
        "first_stage_model.encoder": lambda: Encoder(**vae),
        "first_stage_model.decoder": lambda: Decoder(**vae),
        "first_stage_model.quant_conv": lambda: torch.nn.Conv2d(8, 8, 1),
        "first_stage_model.post_quant_conv": lambda: torch.nn.Conv2d(4, 4, 1),
    }
    parts = {path: seeded(make, full, seed) for path, make in makers.items()} | encoders
    save_checkpoint(parts, data, name).with_suffix(".yaml").write_text(yaml.safe_dump(config))
    return parts["model.diffusion_model"], encoders.values()


torch.manual_seed(0)
for seed, name in enumerate(sys.argv[3:]):
    full = name.startswith("full")
    unet, encoders = checkpoint(name, seed, full)
    if name in ("sd1", "xl"):
        prefix = "" if name == "sd1" else f"{name}_"
        save_loras(data, unet, text_encoder(full)[1], prefix, 256 if name == "xl" else None)
    if full or name in ("sd1", "xl"):
        save_usual_loras(data, name, unet, *encoders)
