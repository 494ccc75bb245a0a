"""With other people's extensions in the real WebUI, each request gives torch's picture."""

import re

import numpy as np
import pytest

from .server import (
    CONTROLNET,
    HIRES,
    controlnet,
    encode,
    installed,
    ip_adapter,
    needs,
    needs_webui,
    noise_image,
    unit,
    using,
    with_extensions,
)

pytestmark = needs_webui
FREEU = "sd-webui-freeu"
TILES = "multidiffusion-upscaler-for-automatic1111"
ADETAILER = "adetailer"
PROFILE = {"batch": "1-4", "width": "64-256", "height": "64-256", "prefer": "64x64"}
LARGE = {"width": 128, "height": 128}
INPAINT = {
    "mode": "img2img",
    "init_images": [noise_image(64, 64)],
    "mask": encode(np.tri(64) * 255),
    "inpaint_full_res": False,
    "inpainting_fill": 1,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One WebUI with all the extensions, so that each is also tried installed but off."""
    flags = ["--ad-no-huggingface"] if installed(ADETAILER) else []
    folder = tmp_path_factory.mktemp("webui")
    with with_extensions(folder, [CONTROLNET, FREEU, TILES, ADETAILER], *flags) as server:
        server.convert(checkpoints="all", **PROFILE)
        yield server


def start_afresh_in_torch(webui):
    """Makes the model anew, without what extensions have left on it."""
    checkpoint = webui.http.get("/sdapi/v1/options").json()["sd_model_checkpoint"]
    webui.set(sd_model_checkpoint="wide.safetensors")
    webui.set(sd_model_checkpoint=checkpoint)
    webui.generate("None")  # scripts see a job before the WebUI switches its UNet


def on_blocks(webui, *scripts, **request):
    """Checks the picture while engines for single layers are built, on them, and with the scripts off again."""
    plain, on = webui.generate(**request), request | using(*scripts)
    first = webui.generate(**on)
    assert first.route.startswith("blocks") or "being built" in first.route, first.route
    webui.finish_background()
    picture = webui.generate(**on)
    off = webui.generate(**request)
    torchs = webui.generate("None", **on)
    assert picture.route.startswith("blocks") and "torch" not in picture.route
    assert torchs.route is None and torchs.pixels.std() > 5
    assert max(first.distance(torchs), picture.distance(torchs)) <= 0.02
    assert picture.distance(plain) > 1
    assert off.route.startswith("engine") and off.route == plain.route
    assert off.distance(plain) == 0
    return picture


def tiled_diffusion(method="MultiDiffusion"):
    """Tiles of 64×64 that overlap by half, four at a time."""
    return "Tiled Diffusion", [True, method, False, True, 0, 0, 8, 8, 4, 4]


def tiled_vae(decoder_tile=8):
    return "Tiled VAE", [True, 128, decoder_tile, False, True, True, False]


@needs(TILES)
@pytest.mark.parametrize("method", ["MultiDiffusion", "Mixture of Diffusers"])
def test_tiled_diffusion_runs_its_tiles_on_the_engine(tiny, method):
    size = {"width": 288, "height": 96}  # the picture is outside the profile, and its tiles inside
    picture = tiny.same_as_torch("engine", **size, **using(tiled_diffusion(method)))
    assert "torch" not in picture.route
    assert picture.distance(tiny.same_as_torch("torch (288×96 is outside", **size)) > 1


@needs(TILES)
def test_tiled_diffusion_with_a_region_of_its_own(tiny):
    name, args = tiled_diffusion()
    no_inversion = ["None", 1, False, 10, 1, 1, 64, False]
    region = [True, 0, 0, 0.75, 0.5, "a dog", "", "Foreground", 0.2, 5]
    script = name, [*args, *no_inversion, True, True, False, *region]
    picture = tiny.same_as_torch("engine", **LARGE, **using(script))
    assert "torch" not in picture.route
    assert picture.distance(tiny.generate(**LARGE, **using(tiled_diffusion()))) > 1


@needs(TILES)
def test_fast_mode_tells_tiles_apart(tiny):
    request = {"steps": 12, **LARGE, **using(tiled_diffusion())}
    exact, other = tiny.generate(**request), tiny.generate(seed=2, **request)
    tiny.set(trt_ext_fast_mode=2)
    tiny.generate(**request | {"steps": 2})
    tiny.finish_background()
    fast = tiny.generate(**request)
    assert fast.route.endswith("fast mode 2") and "no fast" not in fast.route
    assert 0 < fast.distance(exact) < other.distance(exact) / 4


@needs(TILES)
def test_the_vae_engine_after_tiled_vae_was_first_used_in_torch(tiny):
    start_afresh_in_torch(tiny)
    tiny.generate("None", **using(tiled_vae()))
    tiny.set(trt_ext_vae=True)
    tiny.generate()
    tiny.finish_background()
    tiny.same_as_torch("engine pinned + VAE engine")


@needs(TILES)
@pytest.mark.parametrize("vae_engine", [False, True])
def test_tiled_vae(tiny, vae_engine):
    size = {"width": 256, "height": 256, "steps": 2}
    tiny.set(trt_ext_vae=vae_engine)
    tiny.generate(**size)
    tiny.finish_background()
    plain = tiny.generate(**size)
    assert plain.route.endswith("VAE engine") == vae_engine
    for scripts in ([tiled_vae()], [tiled_vae(), tiled_diffusion()]):
        picture = tiny.same_as_torch("engine", **size, **using(*scripts))
        assert "VAE engine" not in picture.route and picture.distance(plain) > 0.1
        tiny.generate(**size, **using(*scripts))
        assert "Tiled VAE" in tiny.run("""
            from trt_ext.webui.host.infotext import left_to_torch
            result = str(left_to_torch())
        """)
    # It leaves a picture that fits into one tile to the decoder.
    assert tiny.same_as_torch("engine", **size, **using(tiled_vae(64))).distance(plain) <= 0.02
    off = tiny.generate(**size)
    assert off.route == plain.route and off.distance(plain) == 0


def freeu(**settings):
    stage = {"backbone_factor": 1.6, "skip_factor": 0.2}
    return "FreeU", [{"enable": True, "stage_infos": [stage] * 3, **settings}]


@needs(FREEU)
@pytest.mark.parametrize("settings", [{}, {"version": "Version 2", "stop_ratio": 0.5}])
def test_freeu(wide, settings):
    assert on_blocks(wide, freeu(**settings)).route == f"blocks (patched by {FREEU})"


def share(route):
    """How many layers ran on engines, and of how many, or None if all did."""
    found = re.search(r"(\d+) of (\d+) layers", route)
    return found and (int(found[1]), int(found[2]))


@needs(CONTROLNET)
@pytest.mark.parametrize(
    "units, request_",
    [
        pytest.param([unit()], {}, id="one unit"),
        pytest.param([unit(), unit("second", 1), unit("third", 2, weight=0.5)], {}, id="three"),
        pytest.param(
            [unit(guidance_start=0.05, guidance_end=0.35)], {"steps": 10}, id="start and end"
        ),
        pytest.param([unit(control_mode="My prompt is more important")], {}, id="prompt first"),
        pytest.param([unit(control_mode="ControlNet is more important")], {}, id="control first"),
        pytest.param([unit(low_vram=True)], {}, id="low VRAM"),
        pytest.param([unit()], HIRES, id="hires fix"),
        pytest.param([unit()], {"width": 72, "height": 88, "batch_size": 2}, id="odd size"),
        pytest.param([unit()], {"prompt": "word " * 20}, id="long prompt"),
        pytest.param([unit()], INPAINT, id="inpainting"),
        pytest.param([unit(module="inpaint_only", image=None)], INPAINT, id="inpaint_only"),
        pytest.param([unit("t2iadapter")], {}, id="T2I-Adapter"),
    ],
)
def test_controlnet(slim, units, request_):
    assert not share(on_blocks(slim, controlnet(*units), **request_).route)


@needs(CONTROLNET)
def test_controlnet_with_loras_that_come_and_go(slim):
    request = using(controlnet(unit()))
    prompts = ["a cat <lora:slim:1>", "a cat <lora:slim:-0.5>", "a cat"]
    on_blocks(slim, controlnet(unit()), prompt=prompts[0])
    ours = [slim.generate(prompt=prompt, **request) for prompt in prompts]
    for picture, prompt in zip(ours, prompts, strict=True):
        assert picture.route.startswith("blocks") and not share(picture.route)
        assert picture.distance(slim.generate("None", prompt=prompt, **request)) <= 0.02
    assert min(ours[0].distance(ours[1]), ours[1].distance(ours[2])) > 1


@needs(CONTROLNET, TILES)
@pytest.mark.parametrize("method", ["MultiDiffusion", "Mixture of Diffusers"])
def test_controlnet_with_tiled_diffusion(slim, method):
    picture = on_blocks(slim, controlnet(unit()), tiled_diffusion(method), **LARGE)
    for alone in (controlnet(unit()), tiled_diffusion(method)):
        assert picture.distance(slim.generate("None", **LARGE, **using(alone))) > 1


@needs(CONTROLNET)
def test_ip_adapter_keeps_only_cross_attention_in_torch(slim):
    adapter = ip_adapter(slim)
    assert share(on_blocks(slim, controlnet(adapter)).route) == (239, 255)
    assert share(on_blocks(slim, controlnet(adapter, unit())).route) == (348, 364)
    assert not share(on_blocks(slim, controlnet(unit())).route)


@needs(CONTROLNET)
@pytest.mark.parametrize("module", ["reference_only", "reference_adain", "reference_adain+attn"])
def test_reference(slim, module):
    assert share(on_blocks(slim, controlnet(unit(None, module=module)), **LARGE).route)
    assert not share(on_blocks(slim, controlnet(unit())).route)


@needs(CONTROLNET)
def test_every_block_comes_back_after_reference_was_first_used_in_torch(slim):
    start_afresh_in_torch(slim)
    slim.generate("None", **using(controlnet(unit(None, module="reference_only"))))
    # This route counts the layers of the blocks that reach us.
    assert share(on_blocks(slim, controlnet(ip_adapter(slim))).route) == (239, 255)


@needs(CONTROLNET)
@pytest.mark.parametrize(
    "control, layers", [(unit("lllite", weight=2), (254, 255)), (unit("control-lora"), (255, 282))]
)
def test_control_models_with_layers_of_their_own(slim, control, layers):
    assert share(on_blocks(slim, controlnet(control)).route) == layers


CONTROL_WEIGHTS = """
from modules import scripts
script = next(s for s in scripts.scripts_txt2img.alwayson_scripts if s.title() == "ControlNet")
models = [cached.model for cached in script.model_cache.values()]
weights = [weight for model in models for weight in model.parameters()]
result = {
    "weights": len(weights),
    "contiguous": sum(weight.is_contiguous() for weight in weights),
    "storages": len({weight.untyped_storage().data_ptr() for weight in weights}),
    "forwards": sum("forward" in vars(module) for model in models for module in model.modules()),
}
"""


@needs(CONTROLNET)
def test_nothing_is_left_in_a_control_model(slim):
    on_blocks(slim, controlnet(unit()))
    assert slim.generate(**using(controlnet(unit()))).route.startswith("blocks")
    found = slim.run(CONTROL_WEIGHTS)
    assert found["weights"] == found["contiguous"] == found["storages"] > 0
    assert found["forwards"] == 0


DETECTOR = """
from adetailer.common import PredictOutput, create_mask_from_bbox
from modules import scripts

def detect(model, image, confidence):
    boxes = [[4, 4, 40, 60], [60, 70, 124, 110]]
    return PredictOutput(boxes, create_mask_from_bbox(boxes, image.size), [1.0, 1.0], image)

script = next(s for s in scripts.scripts_txt2img.alwayson_scripts if s.title() == "ADetailer")
type(script).get_i2i_p.__globals__["mediapipe_predict"] = detect
"""


def adetailer(*sizes, **settings):
    """Inpaints two boxes at each size."""
    tabs = [
        {
            "ad_model": "mediapipe_face_full",
            "ad_denoising_strength": 0.8,
            "ad_use_inpaint_width_height": True,
            "ad_inpaint_width": width,
            "ad_inpaint_height": height,
            **settings,
        }
        for width, height in sizes
    ]
    return "ADetailer", [True, False, *tabs]


@needs(ADETAILER)
@pytest.mark.parametrize(
    "sizes, settings, route",
    [
        ([(64, 64), (96, 72)], {}, "engine range + engine pinned"),
        ([(96, 72)], {"ad_prompt": "a face <lora:locon:1>"}, "engine range"),
        ([(288, 64)], {}, "engine range + torch (288×64 is outside the profile)"),
    ],
)
def test_adetailer(tiny, sizes, settings, route):
    tiny.run(DETECTOR)
    plain = tiny.generate(**LARGE)
    # Each pass starts from the last one's rounded pixels, so differences add up.
    picture = tiny.same_as_torch(route, 0.1, **LARGE, **using(adetailer(*sizes, **settings)))
    assert picture.route == route and picture.distance(plain) > 1
    assert tiny.generate(**LARGE).distance(plain) == 0


@needs(ADETAILER, CONTROLNET)
def test_adetailer_after_controlnet(slim):
    slim.run(DETECTOR)
    request = LARGE | using(controlnet(unit()), adetailer((96, 72)))
    controlled = on_blocks(slim, controlnet(unit()), **LARGE)
    picture = slim.same_as_torch("", 0.1, **request)
    assert "blocks" in picture.route and "engine range" in picture.route
    assert "torch" not in picture.route and picture.distance(controlled) > 1
