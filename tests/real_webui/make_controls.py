"""Run inside the WebUI, through the probe: writes the seeded models that extensions need."""

import copy
import sys
from pathlib import Path

import torch
import yaml
from ldm.util import instantiate_from_config
from modules import paths, sd_models
from safetensors.torch import load_file, save_file
from seeded_weights import control_lora, ip_adapter

from trt_ext.reference.torch_unet import randomise

MODELS = Path(paths.models_path)
SD15 = {"channel_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attention_resolutions": [1, 2, 4]}
SLIM = {"model_channels": 32, "num_heads": 2}


def save(state, path):
    path.parent.mkdir(exist_ok=True)
    save_file({k: v.detach().contiguous().clone() for k, v in state.items()}, path)


def checkpoint(name, **form):
    """The checkpoint "sd1" with a UNet of another form."""
    folder, prefix = MODELS / "Stable-diffusion", "model.diffusion_model."
    config = yaml.safe_load((folder / "sd1.yaml").read_text())
    config["model"]["params"]["unet_config"]["params"].update(form)
    unet = randomise(instantiate_from_config(config["model"]["params"]["unet_config"]), 1)
    state = load_file(folder / "sd1.safetensors")
    state = {k: v for k, v in state.items() if not k.startswith(prefix)}
    save(state | unet.state_dict(prefix=prefix), folder / f"{name}.safetensors")
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    return unet


def lora(unet, name):
    state = {}
    for path, layer in unet.named_modules():
        if "_block" in path and isinstance(layer, torch.nn.Linear):
            key, (rows, columns) = "lora_unet_" + path.replace(".", "_"), layer.weight.shape
            state[f"{key}.lora_down.weight"] = torch.randn(4, columns) * columns**-0.5
            state[f"{key}.lora_up.weight"] = torch.randn(rows, 4) * 0.15
    save(state, MODELS / "Lora" / f"{name}.safetensors")
    sys.modules["networks"].list_available_networks()


def control_net(form, seed):
    from scripts import cldm, controlnet_model_guess

    # ControlNet takes the width of an SD 1 control model from this table, not from the file.
    config = controlnet_model_guess.controlnet_default_config
    config.update(form)
    model = cldm.ControlNet(**copy.deepcopy(config), hint_channels=3, use_fp16=False)
    return randomise(model, seed).state_dict()


def save_controls(states):
    from scripts import global_state

    for name, state in states.items():
        save(state, MODELS / "ControlNet" / f"{name}_sd15.safetensors")
    global_state.update_cn_models()


def control_models(unet):
    from scripts import adapter, controlnet_lllite

    states = {name: control_net(SLIM, i) for i, name in enumerate(("first", "second", "third"), 2)}
    states["control-lora"] = control_lora(control_net(SLIM, 6), unet)
    lllite = randomise(controlnet_lllite.LLLiteModule("", False, 32, 1, 16, 16))
    prefix = "lllite_unet_input_blocks_1_1_transformer_blocks_0_attn1_to_v."
    states["lllite"] = {k: v * 2 for k, v in lllite.state_dict(prefix=prefix).items()}
    t2i = adapter.Adapter([32, 64, 128, 128], 2, 192, 1, sk=True, use_conv=False, is_sdxl=False)
    states["t2iadapter"] = randomise(t2i, 5).state_dict()
    states["ip-adapter"] = ip_adapter(unet, 16)
    save_controls(states)


torch.manual_seed(0)
# FreeU acts only where there are 320, 640 or 1280 channels.
checkpoint("wide", channel_mult=[1, 10])
# ControlNet counts on the 25 blocks of SD 1.5.
slim = checkpoint("slim", **SD15, **SLIM)
lora(slim, "slim")
if "scripts.cldm" in sys.modules:
    control_models(slim)
sd_models.list_models()
