"""The extension joins a complete host, and stays off in any other."""

import logging
import sys
from types import SimpleNamespace as Namespace

import pytest

from . import stand_in
from .browser import expect, needs_chromium, open_page

REASON = "TensorRT stays off in this program"
HARMLESS = {"ui_settings", "ui_tabs", "app_started"}


@pytest.fixture
def register(modules, monkeypatch):
    """Loads the extension as the WebUI does, and returns its callbacks by name."""
    from trt_ext.webui import extension

    # With a handler, the extension leaves its log as it is for the other tests.
    monkeypatch.setattr(logging.getLogger("trt_ext"), "handlers", [logging.NullHandler()])

    def register():
        extension.register()
        return modules.script_callbacks.added

    return register


@pytest.fixture
def unknown_fork(modules, monkeypatch):
    """It has all that we wrap, but sends no call to the SD Unet. Its model is foreign."""
    monkeypatch.delattr(modules.sd_hijack, "ldm_original_forward")
    monkeypatch.delattr(modules.sd_hijack, "sgm_original_forward")
    modules.sd_models.model_data.sd_model = Namespace()


def script_runs():
    from trt_ext.webui.host.section import Section

    return any(Section().show(is_img2img) for is_img2img in (False, True))


def test_a_complete_host_is_joined_and_left_as_it_was(modules, register):
    original = modules.sd_unet.apply_unet
    callbacks = register()
    assert callbacks.keys() > HARMLESS | {"list_unets"} and script_runs()
    assert modules.sd_unet.apply_unet is not original
    callbacks["script_unloaded"]()
    assert modules.sd_unet.apply_unet is original


def test_nothing_joins_the_pictures_of_an_unknown_fork(modules, unknown_fork, register, caplog):
    original = modules.sd_unet.apply_unet
    assert register().keys() == HARMLESS and not script_runs()
    assert modules.sd_unet.apply_unet is original
    assert caplog.text.count(REASON) == 1


@pytest.mark.parametrize(
    "module, left",
    [
        ("modules.sd_models", Namespace()),
        ("open_clip.transformer", Namespace()),
        ("sgm.modules.diffusionmodules.model", None),  # which cannot be imported
    ],
)
def test_a_host_that_lacks_what_we_wrap_is_told_what(register, monkeypatch, caplog, module, left):
    monkeypatch.setitem(sys.modules, module, left)
    assert register().keys() == HARMLESS and not script_runs()
    assert f"has no {module}." in caplog.text


def test_the_api_of_an_unknown_fork_refuses_with_the_reason(unknown_fork, register):
    from fastapi import FastAPI
    from fastapi.testclient import TestClient

    register()["app_started"](None, app := FastAPI())
    api = TestClient(app, base_url="http://127.0.0.1/trt-ext/v1/")
    for reply in (api.post("convert", json={}), api.post("check", json={}), api.get("engines")):
        assert reply.status_code == 422 and REASON in reply.json()["detail"]


@needs_chromium
def test_the_tab_of_an_unknown_fork_says_so_and_asks_nothing(unknown_fork, register):
    ((tab, _, _),) = register()["ui_tabs"]()
    with stand_in.serving(tab) as url, open_page(url, stand_in.page_script()) as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        expect(page.get_by_text(REASON)).to_be_visible()
        page.wait_for_timeout(500)
        assert not page.locator("#trt_ext_convert, #txt2img_trt_ext_badge").count()
        assert not [url for url in requests if "trt_ext" in url]
