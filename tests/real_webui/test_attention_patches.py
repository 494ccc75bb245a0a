"""What patches attention in the real WebUI gives torch's picture, and costs only that attention."""

import pytest

from .server import (
    CONTROLNET,
    controlnet,
    ip_adapter,
    load,
    needs,
    needs_webui,
    using,
    with_extensions,
)
from .watching import (
    LANDSCAPE,
    PORTRAIT,
    TRANSFORMERS,
    assert_share,
    switched_on,
    warmed_up,
    watched,
)

pytestmark = needs_webui
REGIONS = "sd-webui-regional-prompter"
NEGPIP = "sd-webui-negpip"
PAG = "sd-webui-incantations"
PROFILE = {"batch": "1-2", "width": "64-256", "height": "64-256", "prefer": "128x64"}
# With seeded weights, self-attention is nearly even and a change to it hardly shows. This LoRA
# sharpens it.
SHARP = {"prompt": "a cat <lora:slim:4>"}
UP_TO_EVERY_ATTENTION = range(2 * TRANSFORMERS + 1)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("webui")
    with with_extensions(folder, [CONTROLNET, REGIONS, NEGPIP, PAG]) as server:
        server.set(sd_model_checkpoint="slim.safetensors")
        server.convert(**PROFILE, tokens="75-150")
        yield server


@pytest.fixture
def webui(server):
    """Has SD 1.5's layout of blocks, which IP-Adapter, Regional Prompter and Hypertile count on."""
    with server.restoring_settings():
        yield from load(server, "slim")


def test_patches_that_are_installed_but_off_cost_nothing(webui):
    picture = warmed_up(webui, **LANDSCAPE)[-1]
    torchs = watched(webui, "None", steps=1, **LANDSCAPE)
    assert picture.route == "engine pinned" and picture.in_torch == {}
    assert torchs.in_torch == {"conv2d": 98, "group_norm": 61, "layer_norm": 48, "gelu": 16}


@needs(CONTROLNET)
def test_ip_adapter(webui):
    picture = switched_on(webui, using(controlnet(ip_adapter(webui))))
    assert_share(picture, CONTROLNET, [TRANSFORMERS])


def regions(mode, *options):
    """Two columns, each with one part of the prompt."""
    layout = ["Matrix", "Columns", "Mask", "Prompt", "1,1", "0.2", False, False, False]
    return using(("Regional Prompter", [True, False, *layout, mode, list(options)]))


@needs(REGIONS)
@pytest.mark.parametrize("size", [LANDSCAPE, PORTRAIT], ids=["landscape", "portrait"])
def test_regional_prompter(webui, size):
    picture = switched_on(webui, regions("Attention"), prompt="a cat BREAK a dog", **size)
    assert_share(picture, REGIONS, [TRANSFORMERS])


@needs(REGIONS)
@pytest.mark.parametrize("options", [[], ["Use LoHa or other"]], ids=["functional", "merged"])
def test_regional_prompter_with_a_lora_for_one_region(webui, options):
    """Its latent mode patches every linear layer, to change LoRAs between the calls of a step."""
    on = regions("Latent", *options)
    picture = switched_on(webui, on, prompt="a cat <lora:slim:1> BREAK a dog")
    without = webui.generate("None", prompt="a cat BREAK a dog", **LANDSCAPE, **on)
    assert picture.distance(without) > 1


@needs(NEGPIP)
def test_negpip(webui):
    picture = switched_on(webui, using(("NegPiP", [True])), prompt="a cat (on a red sofa:-2)")
    assert_share(picture, NEGPIP, [TRANSFORMERS])


@needs(PAG)
def test_perturbed_attention_guidance(webui):
    other_guidance = [False, 11, 0, 150, False, 1, 0.8, 3, 0, 0, 150, 4]  # SEG and S-CFG, off
    picture = switched_on(webui, using(("Incantations", [*other_guidance, True, 20])))
    assert_share(picture, PAG, [1])


def test_hypertile(webui):
    settings = {"hypertile_enable_unet": True, "hypertile_max_depth_unet": 0}
    # Its smallest tile is 128×128, and five self-attentions are at depth 0.
    picture = switched_on(webui, settings=settings, width=256, height=128, **SHARP)
    assert_share(picture, "hypertile", range(5, TRANSFORMERS + 1))


def test_token_merging(webui):
    picture = switched_on(webui, settings={"token_merging_ratio": 0.5}, **SHARP)
    assert_share(picture, "tomesd", UP_TO_EVERY_ATTENTION)


def test_hypernetwork(webui):
    webui.make_hypernetwork()
    picture = switched_on(webui, {"prompt": "a cat <hypernet:h:1>"})
    assert_share(picture, "hypernetwork", UP_TO_EVERY_ATTENTION)


def test_upcast_attention(webui):
    picture = switched_on(webui, settings={"upcast_attn": True}, visible=False)  # all is fp32 here
    assert_share(picture, "upcast", UP_TO_EVERY_ATTENTION)


def test_seamless_tiling(webui):
    picture = switched_on(webui, {"tiling": True})
    assert picture.in_torch == {}, picture.route
    assert picture.route in ("engine pinned", "engine range", "blocks (seamless Tiling is on)")
