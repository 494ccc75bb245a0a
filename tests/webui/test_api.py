import time

import pytest

from .conftest import MARKUP
from .stand_in import launched

ROUTES = [
    ("POST", "convert"),
    ("POST", "cancel"),
    ("POST", "check"),
    ("GET", "progress"),
    ("GET", "engines"),
]


@pytest.fixture
def api(modules):
    from fastapi import FastAPI
    from fastapi.testclient import TestClient

    from trt_ext.webui.api import add_api

    add_api(None, app := FastAPI())
    return TestClient(app, base_url="http://127.0.0.1/trt-ext/v1/")


def finish(api):
    while (job := api.get("progress").json())["state"] == "running":
        time.sleep(0.05)
    return job


def test_convert_and_list(api):
    assert api.get("progress").json() == {"state": "idle"}
    assert api.post("convert", json={"checkpoints": "all", "batch": 2}).status_code == 200
    assert api.post("convert", json={}).status_code == 409
    assert [row["status"] for row in finish(api)["rows"]] == ["built", "failed", "built"]
    served = {name for engine in api.get("engines").json() for name in engine["checkpoints"]}
    assert served == {MARKUP, "sub/xl.safetensors"}


def test_a_link_to_a_checkpoint_has_a_row_of_its_own(api, tmp_path):
    folder = tmp_path / "Stable-diffusion"
    (folder / "link.safetensors").symlink_to(folder / MARKUP)
    api.post("convert", json={"checkpoints": "all"})
    rows = {row["checkpoint"]: row["status"] for row in finish(api)["rows"]}
    assert (rows[MARKUP], rows["link.safetensors"], len(rows)) == ("built", "reused", 4)


def test_cancel(api):
    api.post("convert", json={"checkpoints": "all"})
    assert api.post("cancel").json() == {"cancelled": True}
    assert finish(api)["state"] == "cancelled"


def test_check_offers_a_fix_that_is_green(api, tensorrt):
    body = {"checkpoint": "sub/xl.safetensors", "batch": 16, "width": 4096, "height": "4096"}
    red = api.post("check", json=body).json()
    assert not red["green"] and api.post("check", json=body | red["fixes"][0]).json()["green"]


@pytest.mark.parametrize(
    "body, message",
    [
        ({"checkpoints": ["../../etc/passwd"]}, "lists no checkpoint"),
        ({"checkpoints": []}, "empty"),
        ({"width": "900-512"}, "minimum width"),
        ({"builder": "trtexec", "program": "/bin/sh"}, "not permitted"),
        ({"builder": "trtexec", "arguments": "--plugins=x.so"}, "not permitted"),
    ],
)
def test_refusals_come_at_once(api, body, message):
    reply = api.post("convert", json=body)
    assert reply.status_code == 422 and message in reply.text
    assert api.get("progress").json() == {"state": "idle"}


@pytest.mark.parametrize("flag", ["api", "gradio"])
def test_credentials(api, modules, monkeypatch, flag):
    if flag == "api":
        modules.shared.cmd_opts.api_auth = "ann:one,bob:two"
    else:
        monkeypatch.setattr(
            modules.initialize_util, "get_gradio_auth_creds", lambda: [("bob", "two")]
        )
    api.app.tokens = {"session": "bob"}
    for method, path in ROUTES:
        for how in ({}, {"auth": ("bob", "one")}, {"headers": {"Cookie": "access-token=guess"}}):
            assert api.request(method, path, json={}, **how).status_code == 401
    assert api.get("progress", auth=("bob", "two")).status_code == 200


def test_a_browser_that_has_logged_in_to_gradio_is_let_in(modules):
    import gradio as gr
    import httpx

    from trt_ext.webui.api import add_api

    modules.shared.cmd_opts.api_auth = "bob:two"
    with gr.Blocks(analytics_enabled=False) as demo:
        gr.HTML()
    with launched(demo, auth=("ann", "one")) as url, httpx.Client(trust_env=False) as browser:
        add_api(demo, demo.server_app)
        assert browser.get(f"{url}trt-ext/v1/progress").status_code == 401
        browser.post(f"{url}login", data={"username": "ann", "password": "one"})
        assert browser.get(f"{url}trt-ext/v1/progress").status_code == 200


def test_an_open_webui_takes_no_arguments_for_a_program(modules):
    from trt_ext.errors import BuildError
    from trt_ext.webui import machine

    modules.shared.cmd_opts.disable_extension_access = True
    with pytest.raises(BuildError, match="enable-insecure-extension-access"):
        machine.program("--plugins=x.so")
