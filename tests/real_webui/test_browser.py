"""The section, the badge, pasting, X/Y/Z plot and the comparison, in each real host."""

import json
import os
import re
from contextlib import contextmanager

import pytest

from ..webui.browser import expect, live, needs_chromium, open_page, pick, says, type_number
from .forks import Fork, make_fork_data
from .server import Picture, WebUi, make_data, using

pytestmark = needs_chromium
PROFILE = {"width": "64-128", "height": "64-128", "prefer": "64x128", "tokens": "75-150"}
STEPS = 6  # of which fast mode shortens some
WIDE = {"width": 256, "height": 128, "steps": STEPS}


@pytest.fixture(scope="module", params=["WebUI", "Forge", "reForge"])
def server(request, tmp_path_factory):
    """With sd1 converted, and xl not."""
    host, folder = request.param, tmp_path_factory.mktemp("browser")
    if (variable := f"SD_{host.upper()}_DIR") not in os.environ:
        pytest.skip(f"needs an installed {host}: set {variable}")
    if host == "WebUI":
        server = WebUi(make_data(folder, "sd1", "xl"))
    else:
        server = Fork(host, make_fork_data(host, folder, "sd1"))
    with server:
        server.is_fork = host != "WebUI"
        server.convert(**PROFILE)
        yield server


@pytest.fixture
def webui(server):
    start = len(server.log.read_text())
    with server.restoring_settings():
        yield server
    log = server.log.read_text()[start:]
    assert "trt_ext" not in log, log[-3000:]  # as a traceback would have it


@contextmanager
def txt2img(webui):
    with open_page(webui.url) as page:
        page.set_viewport_size({"width": 1400, "height": 1200})
        expect(page.locator("#txt2img_trt_ext_badge")).to_contain_text("outside the profile")
        for name, value in {"width": 64, "height": 128, "steps": STEPS, "seed": 1}.items():
            type_number(page, f"txt2img_{name}", value)
        page.click("#txt2img_trt_ext .label-wrap")
        yield page


def go_to(page, tab):
    page.locator("#tabs > .tab-nav > button", has_text=re.compile(rf"^\s*{tab}\s*$", re.I)).click()


def generate(page):
    """Returns the infotext."""
    type_number(page, "txt2img_seed", seed := int(page.input_value("#txt2img_seed input")) + 1)
    page.click("#txt2img_generate")
    info = page.locator("#html_info_txt2img").first
    expect(info).to_contain_text(f"Seed: {seed},")
    expect(page.locator("#txt2img_interrupt")).to_be_hidden()
    return info.inner_text()


def badge_and_picture_say(page, routes):
    """`routes` is a pattern. The badge does not count layers, or know a patch's own name."""
    badge = page.locator("#txt2img_trt_ext_badge")
    expect(badge).to_have_text(re.compile(f"^. {routes}$"))
    infotext = generate(page)
    assert re.search(f'TensorRT: "?{routes}"?(,|$)', infotext, re.M), infotext
    return infotext


def test_the_badge_equals_the_infotext(webui):
    with txt2img(webui) as page:
        badge_and_picture_say(page, "engine pinned")
        pick(page, "txt2img_trt_ext_fast_mode", "3")
        badge_and_picture_say(page, r"engine pinned \+ fast mode 3")
        type_number(page, "txt2img_width", 256)
        outside = r"\(256×128 is outside the profile\)"
        badge_and_picture_say(page, rf"torch {outside} \+ fast mode \(not used: it needs engines\)")
        pick(page, "txt2img_trt_ext_fast_mode", "off")
        pick(page, "txt2img_trt_ext_tiles", "always")
        pick(page, "txt2img_trt_ext_tile_size", "512")
        assert "TensorRT tile size: 128," in badge_and_picture_say(page, f"tiled {outside}")

        type_number(page, "txt2img_width", 64)
        type_number(page, "txt2img_steps", 2)
        page.fill("#txt2img_neg_prompt textarea", "a BREAK b BREAK c")
        too_long = r"torch \(225 tokens are outside the profile\)"
        badge_and_picture_say(page, too_long if webui.is_fork else rf"engine range \+ {too_long}")
        page.fill("#txt2img_neg_prompt textarea", "")

        pick(page, "txt2img_trt_ext_tiles", "off")
        page.click("#txt2img_hr .label-wrap")
        badge_and_picture_say(page, r"engine pinned \+ torch \(128×256 is outside the profile\)")
        page.locator("#txt2img_hr .label-wrap input").uncheck()

        webui.set(token_merging_ratio=0.5)
        badge_and_picture_say(page, r"blocks \(.*\)")


def test_the_badge_knows_the_webuis_own_settings(webui):
    if webui.is_fork:
        pytest.skip("forks lack these settings, or ignore them")
    with txt2img(webui) as page:
        type_number(page, "txt2img_steps", 4)
        webui.set(tiling=True, trt_ext_disk_limit=0)
        badge_and_picture_say(page, r"torch \(seamless Tiling has no engines\)")
        webui.set(tiling=False, hypertile_enable_unet=True)
        badge_and_picture_say(page, r"blocks \(patched by hypertile.*\)")
        webui.set(hypertile_enable_unet=False, lora_functional=True)
        page.fill("#txt2img_prompt textarea", "a <lora:lora:1>")
        badge_and_picture_say(page, r"torch \(the old method for LoRA is on\)")
        page.fill("#txt2img_prompt textarea", "a")
        badge_and_picture_say(page, "engine pinned")

        # This leaves the other checkpoint loaded, as a refiner does.
        webui.run("""
            from modules import sd_models
            with sd_models.SkipWritingToConfig():
                sd_models.reload_model_weights(info=sd_models.get_closet_checkpoint_match("xl"))
        """)
        go_to(page, "TensorRT")
        says(page, "checkpoint", "sd1.safetensors is SD 1.*It has engines")
        go_to(page, "txt2img")
        page.wait_for_timeout(2000)
        badge_and_picture_say(page, "engine pinned")
        page.click("#txt2img_enable .label-wrap")
        pick(page, "txt2img_checkpoint", webui.run(XL_TITLE))
        expect(page.locator("#txt2img_trt_ext_badge")).to_have_text(
            "◐ engine pinned + torch (one of its checkpoints has no engine)"
        )


XL_TITLE = """
from modules import shared
result = next(c[0] if isinstance(c, tuple) else c for block in shared.demo.blocks.values()
    if block.elem_id == "txt2img_checkpoint" for c in block.choices if "xl" in str(c))
"""


def test_pasting_brings_the_choices_back(webui):
    plain = webui.generate()
    special = webui.generate(**WIDE, **using(("TensorRT", [None, 3, "always", 0, 16])))
    with txt2img(webui) as page:

        def controls_show(tab, *values):
            for name, value in zip(("fast_mode", "tiles", "tile_size"), values, strict=True):
                expect(page.locator(f"#{tab}_trt_ext_{name} input")).to_have_value(value)

        page.locator("#paste").first.click()  # with no prompt, it takes the last picture's
        controls_show("txt2img", "3", "always", "as in Settings")
        page.fill("#txt2img_prompt textarea", special.infotext)
        page.locator("#paste").first.click()
        controls_show("txt2img", "3", "always", "64×128")
        infotext = badge_and_picture_say(page, r"tiled \(.*\) \+ fast mode 3")
        assert "TensorRT tile size: 64×128, TensorRT tile overlap: 16" in infotext
        page.click("#txt2img_send_to_img2img")
        controls_show("img2img", "3", "always", "64×128")
        expect(page.locator("#img2img_trt_ext_badge")).to_contain_text("tiled")

        webui.set(trt_ext_fast_mode=2)
        go_to(page, "PNG Info")
        file = {"name": "a.png", "mimeType": "image/png", "buffer": plain.file}
        page.locator("#pnginfo_image input[type=file]").set_input_files(file)
        expect(page.locator("#tab_pnginfo")).to_contain_text("TensorRT: engine")
        page.locator("#tab_pnginfo").get_by_role("button", name="Send to txt2img").click()
        controls_show("txt2img", "off", "as in Settings", "as in Settings")


def test_the_api_chooses_for_one_request(webui):
    def again(picture):
        # Forge fails on any infotext unless the request has styles.
        return Picture(webui.post("/sdapi/v1/txt2img", infotext=picture.infotext, styles=[]))

    chosen = {"fast_mode": 3, "tiles": "always", "tile_overlap": 32}
    special = webui.generate(**WIDE, **using(("TensorRT", [chosen])))
    plain = webui.generate(steps=STEPS)
    assert special.route.endswith("+ fast mode 3") and plain.route == "engine range"
    webui.set(trt_ext_fast_mode=2, trt_ext_tile_size=128)
    for picture in (special, plain):
        assert (second := again(picture)).route == picture.route and not second.distance(picture)
    assert webui.generate(steps=STEPS).route == "engine range + fast mode 2"
    overridden = webui.generate(steps=STEPS, override_settings={"trt_ext_fast_mode": 4})
    assert overridden.route == "engine range + fast mode 4"


def test_int8_is_chosen_recorded_and_pasted(webui):
    with txt2img(webui) as page:
        pick(page, "txt2img_trt_ext_precision", "INT8")
        waiting = r"engine pinned \+ exact \(the engines for INT8 are being built\)"
        assert "TensorRT precision: Exact" in badge_and_picture_say(page, waiting)
        webui.finish_background()
        generate(page)  # which finds the layers that INT8 harms
        webui.finish_background()
        infotext = badge_and_picture_say(page, r"engine pinned \+ INT8[^,]*")
        pick(page, "txt2img_trt_ext_precision", "Exact")
        page.locator("#paste").first.click()
        expect(page.locator("#txt2img_trt_ext_precision input")).to_have_value("INT8")
    assert "TensorRT precision: INT8" in infotext


def test_the_axes_of_xyz_plot(webui):
    """SD Unet stays as it was, also where it has never been saved."""
    with txt2img(webui) as page:
        webui.run("from modules import shared\nshared.opts.data.pop('sd_unet', None)")
        pick(page, "txt2img_script_container #script_list", "X/Y/Z plot")
        for axis, name, values in (
            ("x", "On or off", ("on", "off")),
            ("y", "Fast mode", ("off", "3")),
        ):
            pick(page, f"script_txt2img_xyz_plot_{axis}_type", f"[TensorRT] {name}")
            box = page.locator(
                "#txt2img_script_container .gradio-dropdown", has_text=f"{axis.upper()} values"
            )
            for value in values:
                box.locator("input").click()
                box.locator(f"li[data-value='{value}'], li[aria-label='{value}']").click()
            box.locator("input").blur()
        page.locator("#script_txt2img_xyz_plot_include_lone_images input").check()
        generate(page)
        info = json.loads(page.input_value("#generation_info_txt2img textarea"))
    routes = [re.findall("TensorRT: ([^,]*)", text) for text in info["infotexts"][1:]]
    assert routes == [["engine pinned"], [], ["engine pinned + fast mode 3"], []]
    assert webui.run("from modules import shared\nresult = shared.opts.sd_unet") == "Automatic"


def test_compare_on_my_model(webui):
    webui.generate()
    last_prompt = (webui.data / "params.txt").read_text()
    with txt2img(webui) as page:
        page.fill("#txt2img_prompt textarea", "a cat")
        go_to(page, "TensorRT")
        page.get_by_text("Compare on my model").click()
        page.fill("#trt_ext_seed textarea", "7")
        page.click("#trt_ext_compare")
        says(page, "job", "Comparing: torch")
        page.click("#trt_ext_cancel")
        says(page, "job", "^Cancelled")
        page.click("#trt_ext_compare")
        says(page, "job", "✔ Done", timeout=300_000)
        says(page, "result", f"64×128, {STEPS} steps of .*, seed 7")
        table = live(page, "result").locator("pre").inner_text().splitlines()
        rows = {row[0]: row[3:] for row in (line.strip("| ").split(" | ") for line in table[4:])}
        assert live(page, "result").locator("img").count() == len(rows)
    assert (webui.data / "params.txt").read_text() == last_prompt
    assert rows["torch"] == ["none", "torch"]
    assert rows["fast mode 3"][1] == "engine pinned + fast mode 3"
    exact, fast = (rows[way][0].replace("none", "0%") for way in ("Exact", "fast mode 3"))
    assert float(exact.split("%")[0]) < min(0.1, float(fast.split("%")[0]))
    assert rows["INT8"][1].startswith("engine pinned + INT8")
    assert webui.generate(steps=STEPS).route == "engine range"


def test_apply_settings_keeps_the_sd_unet_that_converting_chose(webui):
    webui.set(sd_unet="None")
    with open_page(webui.url) as page:
        expect(page.locator("#setting_sd_unet input")).to_have_value("None")
        go_to(page, "TensorRT")
        says(page, "checkpoint", "TensorRT is switched off")
        webui.convert(**PROFILE)
        says(page, "job", '✔ Done.*SD Unet was changed from "None"')
        expect(page.locator("#setting_sd_unet input")).to_have_value("Automatic")
        page.get_by_text("Log and bug report").click()
        page.click("#trt_ext_doctor")
        expect(report := page.locator("#trt_ext_report textarea")).to_have_value(re.compile("Host"))
        assert "/" not in (text := report.input_value()) and "--data-dir …" in text, text
        go_to(page, "Settings")
        page.click("#settings_submit")
        result = page.locator("#settings_result").first
        expect(result).to_contain_text("settings changed", timeout=300_000)  # reForge reloads
    assert webui.run("from modules import shared\nresult = shared.opts.sd_unet") == "Automatic"


def test_the_tab_says_why_the_other_networks_ran_in_torch(webui):
    webui.set(trt_ext_vae=True, trt_ext_disk_limit=0)
    with txt2img(webui) as page:
        type_number(page, "txt2img_width", 120)
        page.fill("#txt2img_prompt textarea", "a prompt that is not encoded yet")
        generate(page)
        go_to(page, "TensorRT")
        says(page, "route", "The VAE's decoder last ran in torch: this size has no engines. Allow")
        why = (
            "this program computes it in fp32" if webui.is_fork else "its engines are switched off"
        )
        says(page, "route", f"The text encoder last ran in torch: {why}")
        webui.set(trt_ext_disk_limit=2)
        for _ in range(2):
            webui.finish_background()
            route = webui.generate(width=120, height=128).route
        assert route.endswith("VAE engine")
        expect(live(page, "route")).not_to_contain_text("The VAE")
