"""The requests that benchmarks.webui times, and the hosts that it sends them to."""

import importlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .cases import DEVICE

# These are untyped, so they are kept from mypy.
server = importlib.import_module("tests.real_webui.server")
forks = importlib.import_module("tests.real_webui.forks")
upscalers = importlib.import_module("tests.real_webui.make_upscalers")

HOSTS = {"webui": "WebUI", "forge": "Forge", "reforge": "reForge"}
USUAL_CASES = (
    *("txt2img", "new-prompt", "hires", "img2img", "fast-mode-3", "lora-switch", "controlnet"),
    *("hires-esrgan", "upscaler", "extras", "vae", "vae-fp32", "vae-bf16"),
)
OTHER_CASES = (
    *("landscape", "odd-size", "batch-4", "lora-strength", "hires-x2", "sd-upscale"),
    *("upscaler-realesrgan", "upscaler-compact"),
)
ESRGAN, REAL_ESRGAN, COMPACT = "old-keys", "R-ESRGAN 4x+", "R-ESRGAN General 4xV3"


@dataclass(frozen=True)
class Model:
    name: str
    checkpoint: str  # a name for make_models.py and make_fork_models.py
    size: int
    portrait: tuple[int, int]
    hires: bool
    steps: int = 20


MODELS = {
    model.name: model
    for model in (
        Model("sd15", "full", 512, (512, 768), hires=True),
        Model("sdxl", "fullxl", 1024, (832, 1216), hires=False),
        Model("toy", "sd1", 64, (64, 96), hires=True, steps=4),
    )
}


@dataclass(frozen=True)
class Case:
    name: str
    request: dict[str, Any]
    # In turn, since a host keeps the last one encoded. {strength} is another at each turn.
    prompts: tuple[str, ...] = ("a cat",)
    mode: str = "txt2img"  # the end of the API's path, or a function of in_host.py
    options: dict[str, Any] = field(default_factory=dict)
    rounds: int = 2  # at least
    warms_up: bool = True  # not if an earlier case has called for the same engines

    def body(self, turn: int, steps: int | None = None) -> dict[str, Any]:
        if self.mode not in ("txt2img", "img2img"):
            return self.request
        prompt = self.prompts[turn % len(self.prompts)].format(strength=(50 + turn) / 100)
        return self.request | {"prompt": prompt, "steps": steps or self.request["steps"]}


def make_data(host: str, model: Model, data: Path) -> None:
    upscalers.make_upscalers(data, full=model.checkpoint.startswith("full"))
    if host == "webui":
        server.make_data(data, model.checkpoint, background=True)
    else:
        forks.make_fork_data(HOSTS[host], data, model.checkpoint, background=True)
    settings = json.loads((data / "config.json").read_bytes())
    settings["realesrgan_enabled_models"] = [REAL_ESRGAN, COMPACT]
    settings["upscaling_max_images_in_cache"] = 0  # or Extras would upscale a picture only once
    (data / "config.json").write_text(json.dumps(settings))


def host_process(host: str, model: Model, data: Path) -> Any:
    """Runs while it is entered. Makes the model first, unless `data` has it from an earlier run."""
    if not (data / "config.json").exists():
        make_data(host, model, data)
    flags = ("--nowebui", "--no-hashing")
    device: dict[str, Any] = {"device_flags": []} if DEVICE == "cuda" else {}
    if host == "webui":
        return server.WebUi(data, *flags, "--opt-sdp-attention", **device)
    # The forks choose torch's attention themselves. On a GPU, Forge would install bitsandbytes.
    return forks.Fork(HOSTS[host], data, *flags, "--skip-install", **device)


def smooth_image(width: int, height: int) -> str:
    """Encoded. It compresses more as a photograph does than noise would."""
    noise = np.random.default_rng(0).integers(0, 255, (height // 8, width // 8, 3), np.uint8)
    return server.encode(Image.fromarray(noise).resize((width, height)))


def sized(width: int, height: int) -> dict[str, Any]:
    return {"width": width, "height": height}


def plain_case(model: Model) -> Case:
    request = {"width": model.size, "height": model.size, "steps": model.steps, "seed": 1}
    return Case(
        "txt2img", request | {"sampler_name": "DPM++ 2M", "scheduler": "Automatic"}, rounds=5
    )


def cases(host: str, model: Model, process: Any) -> Iterator[Case]:
    plain, image = plain_case(model), server.noise_image(model.size, model.size)
    usual, size = plain.request, model.size
    # Without these, Forge's API fails, or leaves guidance out of the second pass.
    as_in_the_webui = {"hr_additional_modules": ["Use same choices"], "hr_cfg": 7}
    hires = usual | server.HIRES | (as_in_the_webui if host != "webui" else {})
    yield plain
    yield Case("new-prompt", usual, ("a dog", "a fox"), warms_up=False)
    yield Case("landscape", usual | sized(size * 9 // 8, size * 7 // 8))
    yield Case("odd-size", usual | sized(size - 24, size * 3 // 4 - 8))
    yield Case("batch-4", usual | {"batch_size": 4})
    if model.hires:
        yield Case("hires", hires)
    yield Case(
        "img2img", usual | {"init_images": [image], "denoising_strength": 0.75}, mode="img2img"
    )
    yield Case("fast-mode-3", usual, options={"trt_ext_fast_mode": 3})
    if host != "webui":
        name = process.run(f"""
            from lib_controlnet.global_state import controlnet_names
            (result,) = (x for x in controlnet_names if x.startswith("{model.checkpoint}_control "))
        """)
        unit = {"enabled": True, "module": "None", "model": name, "image": image}
        unit |= {"save_detected_map": False}
        yield Case("controlnet", usual | server.using(server.controlnet(unit)))

    loras = [f"<lora:{model.checkpoint}_{name}:{{strength}}>" for name in ("style", "subject")]
    both = f"a cat {' '.join(loras)}"
    yield Case("lora-switch", usual, tuple(f"a cat {x}" for x in loras), rounds=3)
    yield Case("lora-strength", usual, (both,), rounds=3)

    picture = smooth_image(*model.portrait)
    hires = hires | sized(*model.portrait) | {"hr_upscaler": ESRGAN, "denoising_strength": 0.4}
    yield Case("hires-esrgan", hires | {"hr_scale": 1.5}, (both.format(strength=0.8),))
    yield Case("hires-x2", hires, (both.format(strength=0.8),))
    script: dict[str, Any] = {
        "script_name": "SD upscale",
        "script_args": [None, size // 16, ESRGAN, 1.5],
    }
    script |= {"init_images": [picture], "denoising_strength": 0.3}
    yield Case("sd-upscale", usual | script, mode="img2img")
    for end, name in {"": ESRGAN, "-realesrgan": REAL_ESRGAN, "-compact": COMPACT}.items():
        yield Case(f"upscaler{end}", {"name": name, "image": picture}, mode="upscale")
    extras = {"image": picture, "upscaler_1": ESRGAN, "upscaling_resize": 4}
    yield Case("extras", extras, mode="extra-single-image", warms_up=False)

    if host == "webui":  # the forks choose the VAE's precision as they start
        doubled = sized(*(2 * side for side in model.portrait))
        for end, dtype in {"": None, "-fp32": "float32", "-bf16": "bfloat16"}.items():
            yield Case(f"vae{end}", doubled | {"dtype": dtype}, mode="decode", rounds=1)
