"""In Forge and reForge, each request gives the picture of "None", on the route expected."""

from functools import partial

import numpy as np
import pytest

from .. import int8
from ..forks import patching
from ..server import HIRES, encode, noise_image, using
from ..watching import LANDSCAPE, on_engines, switched_on

# Forge's hires fix fails without the first, and has no guidance without the second.
HIRES = HIRES | {"hr_additional_modules": ["Use same choices"], "hr_cfg": 7}
IMG2IMG = {"mode": "img2img", "init_images": [noise_image(128, 64)], "denoising_strength": 0.9}
INPAINTING = IMG2IMG | {"mask": encode(np.tri(64, 128) * 255), "inpaint_full_res": False}
ODD = {"width": 72, "height": 104}
REQUESTS = {
    "the preferred size": ("engine pinned", {}),
    "an odd size": ("engine range", ODD | {"edges": 10}),
    "a batch": ("engine range", {"batch_size": 3, "width": 64}),
    "a long prompt": ("engine", {"prompt": "word " * 80, "negative_prompt": "dog"}),
    "AND": ("engine range", {"prompt": "a cat AND a dog"}),
    "a prompt that changes": ("engine pinned", {"prompt": "[a cat:a dog:0.5]"}),
    "no guidance": ("engine", {"cfg_scale": 1}),
    "DDIM": ("engine pinned", {"sampler_name": "DDIM", "steps": 4}),
    "hires fix": ("engine pinned + engine range", HIRES | {"hr_resize_x": 128, "hr_resize_y": 128}),
    "img2img": ("engine pinned", IMG2IMG),
    "inpainting": ("engine pinned", INPAINTING),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_requests(fork, name):
    route, request = REQUESTS[name]
    on_engines(fork, route, **request)


def test_a_size_outside_the_profile_runs_in_torch(fork):
    picture = fork.same_as_torch("torch (264×64 is outside the profile)", width=264)
    assert f"TensorRT: {picture.route}" in picture.infotext


def test_seamless_tiling(fork):
    fork.only_in("reForge", "has switched Tiling off")
    picture = switched_on(fork, {"tiling": True})
    assert picture.in_torch == {}, picture.route


def test_loras_come_and_go_without_a_build(fork):
    loras = ("", "<lora:sd1_lora:1>", "<lora:sd1_locon:0.7><lora:sd1_lora:-0.5>", "")
    fork.generate(**LANDSCAPE)
    engines = fork.engine_files()
    ours = [fork.generate(prompt=f"a cat {lora}", **LANDSCAPE) for lora in loras]
    assert {picture.route for picture in ours} == {"engine pinned"}
    none, first, second, none_again = ours
    assert none.distance(none_again) == 0 and fork.engine_files() == engines
    assert min(first.distance(none), second.distance(none), second.distance(first)) > 1
    for lora, picture in zip(loras[1:3], ours[1:3], strict=True):
        assert picture.distance(on_engines(fork, "engine pinned", prompt=f"a cat {lora}")) == 0


def test_int8_follows_loras_and_checkpoints(fork):
    choose = partial(fork.select, "other")
    int8.follows_loras_and_checkpoints(fork, "<lora:sd1_lora:1>", choose, **LANDSCAPE)


def test_hires_fix_with_another_lora(fork):
    prompts = {"prompt": "a <lora:sd1_lora:1>", "hr_prompt": "a <lora:sd1_locon:1>"}
    assert fork.same_as_torch("engine", **HIRES, **prompts).route == "engine range"


def test_tiles_for_hires_fix_only(fork):
    fork.set(trt_ext_outside="tiles for hires fix and img2img", trt_ext_tile_size=256)
    assert fork.generate(width=264, steps=1).route.startswith("torch")
    picture = fork.generate(width=136, **HIRES)
    assert picture.route == "engine range + tiled (272×128 is outside the profile)"
    assert picture.pixels.shape == (1, 128, 272, 3) and picture.pixels.std() > 5


def test_fast_mode(fork):
    exact, another = (fork.generate(steps=8, seed=seed, **LANDSCAPE) for seed in (1, 2))
    fork.set(trt_ext_fast_mode=2)
    fast = fork.generate(steps=8, **LANDSCAPE)
    assert fast.route == "engine pinned + fast mode 2"
    assert 0 < fast.distance(exact) < exact.distance(another) / 4


def test_background_engines_take_over(fork):
    fork.set(trt_ext_pin=True, trt_ext_vae=True)
    assert fork.generate(width=96).route == "engine range"
    fork.finish_background()
    fork.same_as_torch("engine pinned + VAE engine", width=96)
    request = IMG2IMG | {"init_images": [noise_image(96, 64)], "width": 96}
    fork.generate(**request)
    fork.finish_background()
    route = fork.same_as_torch("", **request).route
    assert set(route.split(" + ")) == {"engine pinned", "VAE encoder engine", "VAE engine"}


def test_the_vae_in_the_hosts_tiles(fork):
    fork.set(trt_ext_vae=True)
    tiled = using(("Never OOM Integrated", fork.pick([False, True], [False, True, 256, 64])))
    for _ in range(2):
        fork.same_as_torch("engine", width=128, height=128, **tiled)  # Forge's tiles need as much
        fork.finish_background()


def test_a_checkpoint_switch_needs_no_build_and_frees_the_old_weights(fork):
    blocks = using(patching("unet.set_model_input_block_patch(lambda h, options: h)"))
    assert fork.generate(**LANDSCAPE, **blocks).route.startswith("blocks")
    first, engines = fork.generate(**LANDSCAPE), fork.engine_files()
    fork.run("""
        import weakref
        from modules import shared
        old = shared.sd_model.forge_objects.unet.model.diffusion_model
        old = [weakref.ref(x) for x in (old, *old.parameters())]
    """)
    fork.select("other")
    assert on_engines(fork, "engine pinned").distance(first) > 1
    alive = fork.run("import gc\ngc.collect()\nresult = [x() is not None for x in old]")
    assert not any(alive[fork.pick(0, 1) :])  # reForge itself keeps the emptied module
    assert fork.engine_files() == engines
    fork.select("sd1")
    assert fork.generate(**LANDSCAPE).distance(first) == 0


@pytest.mark.parametrize(
    "second",
    [
        {"hr_checkpoint_name": "other.safetensors"},
        {"refiner_checkpoint": "other.safetensors", "refiner_switch_at": 0.5},
    ],
    ids=["hires checkpoint", "refiner"],
)
def test_each_pass_has_its_own_weights(fork, second):
    request = LANDSCAPE | {"prompt": "a <lora:sd1_lora:1>", "steps": 4}
    if "hr_checkpoint_name" in second:
        request |= HIRES | {"hr_scale": 1, "steps": 2}
    alone = fork.generate("None", **request)
    picture = fork.same_as_torch("engine pinned", **request, **second)
    assert picture.route == "engine pinned" and picture.distance(alone) > 1


def test_an_inpainting_model(fork):
    fork.select("inpaint")
    on_engines(fork, "engine pinned", **INPAINTING)


def test_sdxl(fork):
    fork.select("xl")
    plain = on_engines(fork, "engine pinned")
    assert on_engines(fork, "engine pinned", prompt="a cat <lora:xl_locon:1>").distance(plain) > 1
    on_engines(fork, "engine range", edges=8, **ODD)
    controlled = switched_on(fork, using(("ControlNet", [fork.unit("xl_control")])))
    assert controlled.route == "blocks (ControlNet is in use)"
    assert controlled.in_torch == {"conv2d": 2 * (8 + 10)}  # of its hint and of its results


@pytest.mark.parametrize("name", ["old-keys", "new-keys"])
def test_hires_fix_through_an_upscaler(fork, name):
    fork.set(ESRGAN_tile=48)
    hires = HIRES | {"hr_upscaler": name, "hr_additional_modules": ["Use same choices"]}
    fork.generate(**hires)
    fork.finish_background()
    assert "upscaler engine" in fork.same_as_torch("engine", 0.1, **hires).route
