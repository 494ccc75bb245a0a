"""The WebUI's own upscalers on engines, through Extras, hires fix, img2img and SD upscale."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from . import make_upscalers
from .server import HIRES, WebUi, load, make_data, needs_webui, noise_image

pytestmark = needs_webui
COMPACT = "R-ESRGAN General 4xV3"
TINY = {"blocks": 2, "width": 16}


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    data = make_data(tmp_path_factory.mktemp("upscalers"), "sd1")
    make_upscalers.make_upscalers(data)
    plus = make_upscalers.rrdb(**TINY)
    for name in [name for name in plus if name.endswith("conv1.0.weight")]:
        plus[name.replace("conv1.0", "conv1x1")] = plus[name][:, :, 1:2, 1:2].clone()
    more = {
        "bsrgan": make_upscalers.rrdb("bsrgan", **TINY),
        "twice": make_upscalers.rrdb("new", scale=2, unshuffle=2, **TINY),
        "once": make_upscalers.rrdb(scale=1, **TINY),
        "compact": make_upscalers.compact(2, 16, scale=2),
        "plus": plus,
    }
    for name, state in more.items():
        make_upscalers.save(state, data / "models" / "ESRGAN" / f"{name}.pth")
    settings = json.loads((file := data / "config.json").read_text())
    settings |= {"realesrgan_enabled_models": ["R-ESRGAN 4x+", COMPACT], "ESRGAN_tile": 32}
    file.write_text(json.dumps(settings | {"upscaling_max_images_in_cache": 0}))
    with WebUi(data, "--nowebui") as server:
        yield server


@pytest.fixture
def webui(started):
    with started.restoring_settings():
        yield from load(started, "sd1")


def extras(webui, unet, name, size=(88, 72), scale=2):
    """The picture, and why torch made it, if the extension has said that it did."""
    webui.set(sd_unet=unet)
    request = {"image": noise_image(*size), "upscaler_1": name, "upscaling_resize": scale}
    reply = webui.post("/sdapi/v1/extra-single-image", **request)
    reason = webui.run("""
        from trt_ext.webui.host.unet_option import hook
        result = "".join(x.reason for kind, x in hook().left_to_torch.items() if kind.name == "UPSCALER")
    """)
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(reply["image"]))), int), reason


def same_as_torch(webui, *request, **options):
    extras(webui, "TensorRT", *request, **options)
    webui.finish_background()
    (ours, reason), (torchs, _) = (
        extras(webui, x, *request, **options) for x in ("TensorRT", "None")
    )
    assert ours.shape == torchs.shape and torchs.std() > 10
    assert np.abs(ours - torchs).mean() < 0.02 and np.abs(ours - torchs).max() <= 2
    return reason


def test_the_first_picture_waits_for_no_build_and_none_builds_nothing(webui):
    extras(webui, "None", "old-keys")
    webui.finish_background()
    assert not webui.engine_files()
    assert "being built" in extras(webui, "TensorRT", "old-keys")[1]


@pytest.mark.parametrize(
    "name", ["old-keys", "new-keys", "bsrgan", "twice", "once", "compact", "R-ESRGAN 4x+", COMPACT]
)
def test_each_kind_of_file(webui, name):
    assert same_as_torch(webui, name) == ""


@pytest.mark.parametrize(
    "tile, overlap, size, scale",
    [
        (32, 8, (75, 53), 4),
        (32, 0, (75, 53), 1.5),
        (32, 8, (28, 20), 3),  # smaller than a tile
        (32, 8, (40, 40), 6),  # enlarged twice
        (32, 8, (40, 40), 1),
        (48, 30, (100, 50), 2),
        (0, 8, (51, 37), 2),
    ],
)
def test_its_tiles_and_blending_are_kept(webui, tile, overlap, size, scale):
    webui.set(ESRGAN_tile=tile, ESRGAN_tile_overlap=overlap)
    assert same_as_torch(webui, "old-keys", size, scale) == ""


def test_what_runs_as_before_says_why(webui):
    assert "only upscalers like ESRGAN" in same_as_torch(webui, "plus")
    webui.set(ESRGAN_tile=0)
    assert "pads" in same_as_torch(webui, "twice", (51, 37))
    webui.set(trt_ext_upscalers=False)
    assert "switched off" in same_as_torch(webui, "old-keys")


def test_a_file_that_is_overwritten_is_read_again(webui):
    assert same_as_torch(webui, "bsrgan") == ""
    before, _ = extras(webui, "TensorRT", "bsrgan")
    file = webui.data / "models" / "ESRGAN" / "bsrgan.pth"
    make_upscalers.save(make_upscalers.rrdb("bsrgan", seed=5, **TINY), file)
    after, _ = extras(webui, "TensorRT", "bsrgan")
    assert np.abs(after - before).mean() > 1
    assert np.abs(after - extras(webui, "None", "bsrgan")[0]).mean() < 0.02


def test_hires_fix_img2img_and_sd_upscale(webui):
    webui.convert(width="64-128", height="64-128", prefer="64x64")
    same_as_torch(webui, "old-keys")
    hires = HIRES | {"hr_scale": 1.5, "hr_upscaler": "old-keys"}
    assert "upscaler engine" in webui.same_as_torch("engine", 0.1, **hires).route
    webui.set(upscaler_for_img2img="old-keys")
    img2img = {"mode": "img2img", "init_images": [noise_image(40, 40)]}
    assert "upscaler engine" in webui.same_as_torch("engine", 0.1, **img2img).route
    script = {"script_name": "SD upscale", "script_args": ["", 16, "old-keys", 2]}
    ours, torchs = (webui.generate(unet, **img2img, **script) for unet in ("Automatic", "None"))
    assert ours.pixels.shape == (1, 80, 80, 3) and ours.distance(torchs) < 0.1
