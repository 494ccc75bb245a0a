"""Fast mode in the real WebUI: what it learns from the host, and ControlNet."""

import pytest

from .server import (
    CONTROLNET,
    HIRES,
    controlnet,
    ip_adapter,
    needs,
    needs_webui,
    noise_image,
    unit,
    using,
    with_extensions,
)

pytestmark = needs_webui
LARGE = {"width": 128, "height": 128}  # in fewer pixels, random weights can hide the new noise
IMG2IMG = {"mode": "img2img", "init_images": [noise_image(64, 64)], "denoising_strength": 0.5}
# Notes each call's step: F or f if it is full, and S or s if it is short. Capitals expect noise.
WATCH = """
from trt_ext.sampling import fast_mode

def watched(end, letter):
    def wrapper(turn, *args):
        result, is_noisy = end(turn, *args), isinstance(turn._track.forecast, fast_mode.NoisyForecast)
        fast_mode.seen.append(letter.upper() if is_noisy else letter)
        return result
    return wrapper

if not hasattr(fast_mode, "seen"):
    fast_mode.Turn.end_full = watched(fast_mode.Turn.end_full, "f")
    fast_mode.Turn.end_short = watched(fast_mode.Turn.end_short, "s")
result, fast_mode.seen = "".join(getattr(fast_mode, "seen", "")), []
"""


def fast_picture(webui, kinds, **request):
    """With fast mode 3, which must take these kinds of step and stay near the full picture."""
    webui.set(trt_ext_fast_mode=1)
    request = {"steps": 12, **request}
    exact, other = (webui.generate(seed=seed, **request) for seed in (1, 2))
    webui.set(trt_ext_fast_mode=3)
    webui.run(WATCH)
    fast = webui.generate(**request)
    assert webui.run(WATCH) == kinds and fast.route.endswith("fast mode 3")
    assert 0 < fast.distance(exact) < other.distance(exact) / 2
    return fast


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with with_extensions(tmp_path_factory.mktemp("webui"), [CONTROLNET]) as server:
        server.convert(checkpoints="all", width="64-128", height="64-128", prefer="64x64")
        yield server


@pytest.mark.parametrize(
    ("request_", "steps"),
    [
        ({"sampler_name": "DPM++ 2M"}, "fssfsfsssfss"),
        ({"sampler_name": "DDIM", "steps": 10}, "fsfssfsfs"),
        ({"sampler_name": "Heun", "steps": 6}, "fssfsfsssfs"),
        ({"sampler_name": "Euler a", **LARGE}, "fSSFSFSSSFSS"),
        ({"sampler_name": "DPM++ 2M SDE"}, "fSSFSFSSSFSS"),
        ({"sampler_name": "DPM++ 2S a", "steps": 6, **LARGE}, "fsFFSFSSSFS"),
        ({"prompt": "a [cat:dog:0.6]"}, "fssfsfssffss"),
        (HIRES, "fssfsfsssfss" * 2),
        (IMG2IMG, "fsfsfss"),
    ],
)
def test_the_steps_follow_the_sampler(tiny, request_, steps):
    fast_picture(tiny, steps, **request_)


@needs(CONTROLNET)
@pytest.mark.parametrize(
    ("sampler", "control", "steps"),
    [
        ("Euler", unit(), "fssfsfsssfss"),
        ("Euler a", unit(), "fSSFSFSSSFSS"),
        ("Euler", unit(guidance_end=0.5), "fssfsfssffss"),
    ],
)
def test_controlnet(slim, sampler, control, steps):
    picture = fast_picture(slim, steps, sampler_name=sampler, **using(controlnet(control)))
    assert picture.route.startswith("blocks")


@needs(CONTROLNET)
def test_a_patched_unet_runs_in_full_and_says_so(slim):
    request = {"steps": 6, **using(controlnet(ip_adapter(slim)))}
    exact = slim.generate(**request)
    slim.set(trt_ext_fast_mode=3)
    picture = slim.generate(**request)
    assert picture.route.endswith("fast mode (not used: the UNet is patched)")
    assert picture.distance(exact) <= 0.02
