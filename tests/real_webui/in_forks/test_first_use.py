"""A new user's first minutes in each fork, in a browser, with the default settings."""

import re

import pytest
import torch
from safetensors.torch import save_file

from ...webui.browser import expect, live, needs_chromium, open_page, type_number
from ..forks import Fork

pytestmark = needs_chromium
WITHOUT_UNET = {
    "Flux": ["double_blocks.0.img_attn.qkv.weight", "txt_in.weight", "time_in.in_layer.weight"],
    "SD3": ["joint_blocks.0.x_block.attn.qkv.weight"],
}


@pytest.fixture(scope="module")
def fresh(host, new_data):
    data = new_data("fresh", background=True)
    for name, keys in WITHOUT_UNET.items():
        state = {f"model.diffusion_model.{key}": torch.zeros(1) for key in keys}
        save_file(state, data / "models" / "Stable-diffusion" / f"{name.lower()}.safetensors")
    with Fork(host, data) as fork:
        yield fork


def show(page, tab):
    page.locator("#tabs > .tab-nav button", has_text=tab).click()


def set_numbers(page, **values):
    for name, value in values.items():
        type_number(page, name, value)


def test_convert_before_the_first_picture_then_generate(fresh):
    with open_page(fresh.url) as page:
        badge = page.locator("#txt2img_trt_ext_badge")
        expect(badge).to_contain_text("has no fp32 engine")
        show(page, "TensorRT")
        expect(live(page, "checkpoint")).to_contain_text(re.compile("sd1.safetensors is SD 1"))
        expect(live(page, "validator")).to_contain_text("Green")
        page.get_by_text("Profile and builder").click()
        set_numbers(page, trt_ext_batch_minimum=9)
        expect(live(page, "validator")).to_contain_text("minimum batch (9) is above")
        set_numbers(
            page, trt_ext_batch_minimum=1, trt_ext_width_minimum=64, trt_ext_height_minimum=64
        )
        set_numbers(page, trt_ext_width_preferred=64, trt_ext_height_preferred=64)
        set_numbers(page, trt_ext_width_maximum=1536)
        expect(live(page, "validator")).to_contain_text("Green")
        page.click("#trt_ext_convert")
        expect(live(page, "job")).to_contain_text("Done in", timeout=600_000)
        page.screenshot(path=fresh.data / "tab.png", full_page=True)

        show(page, "txt2img")
        set_numbers(page, txt2img_steps=2, txt2img_width=2048, txt2img_height=64)
        expect(badge).to_contain_text("2048×64 is outside the profile")
        set_numbers(page, txt2img_width=64)
        expect(badge).to_contain_text("⚡")
        page.click("#txt2img_generate")
        infotext = page.locator("#html_info_txt2img").first
        expect(infotext).to_contain_text("TensorRT: engine pinned", timeout=300_000)
        page.screenshot(path=fresh.data / "txt2img.png", full_page=True)
    assert "Traceback" not in fresh.log.read_text().partition("Startup time")[2]


@pytest.mark.parametrize("name", WITHOUT_UNET)
def test_a_model_without_a_unet_is_named_and_not_converted(fresh, name):
    fresh.only_in("Forge", "loads a checkpoint as soon as it is chosen, so a header is not enough")
    with fresh.restoring_settings(), open_page(fresh.url) as page:
        show(page, "TensorRT")
        expect(live(page, "checkpoint")).to_contain_text("sd1.safetensors")
        fresh.select(name.lower())
        expect(live(page, "checkpoint")).to_contain_text(f"{name} model")
        reply = fresh.http.post("/trt-ext/v1/convert", json={})
        assert reply.status_code == 422 and f"{name} model" in reply.json()["detail"]
