"""Times one part of a request inside the host, to which benchmarks.webui sends this file's text.

Each function saves its picture to `output` as an array, and returns its figures.
"""

import base64
import io
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from modules import devices, sd_samplers_common, sd_unet, shared
from PIL import Image

from trt_ext.sampling.route import describe
from trt_ext.webui.host.unet_option import hook


def timed(work: Callable[[], Any]) -> tuple[Any, dict[str, Any]]:
    """`MB` is the most that torch has allocated on the card, beyond what it held before."""
    has_card = devices.device.type == "cuda"
    hook().clear_routes()
    if has_card:
        torch.cuda.synchronize()
        devices.torch_gc()  # as the host does before each of these
        torch.cuda.reset_peak_memory_stats()
    held, start = torch.cuda.memory_allocated(), time.perf_counter()
    result = work()
    if has_card:
        torch.cuda.synchronize()
    ms = 1000 * (time.perf_counter() - start)
    peak = round((torch.cuda.max_memory_allocated() - held) / 2**20) if has_card else None
    return result, {"ms": ms, "route": describe(hook().routes()) or None, "MB": peak}


def upscale(output: str, name: str, image: str) -> dict[str, Any]:
    (upscaler,) = (each for each in shared.sd_upscalers if each.name == name)
    picture = Image.open(io.BytesIO(base64.b64decode(image))).convert("RGB")
    sd_unet.apply_unet()
    result, figures = timed(lambda: upscaler.scaler.upscale(picture, 4, upscaler.data_path))
    np.save(output, np.asarray(result))
    return figures


@torch.no_grad()
def decode(output: str, dtype: str | None, width: int, height: int) -> dict[str, Any]:
    """With a `dtype`, the VAE is turned to it as the WebUI does after a NaN, and then put back."""
    model, usual = shared.sd_model, devices.dtype_vae
    vae, generator = model.first_stage_model, torch.Generator().manual_seed(0)
    latent = torch.randn(1, 4, height // 8, width // 8, generator=generator).to(devices.device)
    weights = {name: weight.clone() for name, weight in vae.state_dict().items()}
    sd_unet.apply_unet()
    try:
        if dtype:
            devices.dtype_vae = getattr(torch, dtype)
            vae.to(devices.dtype_vae)
        for _ in range(2):  # the first call finds that the weights have moved
            result, figures = timed(lambda: sd_samplers_common.decode_first_stage(model, latent))
    finally:
        devices.dtype_vae = usual
        vae.to(usual).load_state_dict(weights)
    pixels = (result[0].float().nan_to_num() * 127.5 + 127.5).clamp(0, 255).byte()
    np.save(output, pixels.permute(1, 2, 0).cpu().numpy())
    return figures
