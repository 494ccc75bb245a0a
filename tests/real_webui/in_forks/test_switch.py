"""The extension's ways in and out of a fork: "SD Unet", the API, Reload UI and the store."""

import os
import shutil

import pytest

from ..forks import HOSTS, Fork, is_installed
from ..server import WebUi, controlnet, make_data, using
from ..watching import LANDSCAPE, on_engines
from .conftest import PROFILE
from .test_sampling import ODD

OUR_CODE_IN_THE_HOST = """
import sys, types
import safetensors.torch
from modules import shared

def is_ours(code):
    code = getattr(code, "func", code)
    return isinstance(code, types.FunctionType) and "trt_ext" in code.__code__.co_filename

unet = shared.sd_model.forge_objects.unet.model.diffusion_model
owners = list(unet.modules())
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] in ("modules", "modules_forge", "backend", "ldm_patched"):
        owners += [module, *(x for x in vars(module).values() if isinstance(x, type))]
kinds = (types.FunctionType, __import__("functools").partial)
result = sorted({key for x in owners for key, code in vars(x).items() if type(code) in kinds and is_ours(code)})
"""
WRAPPED_WHILE_LOADED = ["apply_unet", "load_spandrel_model", "upscale", "upscale_with_model"]
CAN_BE_SAVED = "safetensors.torch.save(unet.state_dict())  # refuses views and odd layouts"


def test_the_folder_is_converted_with_one_build_for_each_architecture(server):
    statuses = sorted(row["status"] for row in server.conversion["rows"])
    assert statuses == ["built"] * 3 + ["reused"]


def test_the_api(fork):
    assert fork.post("/trt-ext/v1/check", **PROFILE)["green"]
    reply = fork.http.post("/trt-ext/v1/convert", json={"checkpoints": ["absent"]})
    assert reply.status_code == 422 and "absent" in reply.json()["detail"]
    served = {tuple(row["checkpoints"]) for row in fork.http.get("/trt-ext/v1/engines").json()}
    assert ("other.safetensors", "sd1.safetensors") in served


def test_converting_the_chosen_checkpoint_selects_the_engine(fork):
    before = fork.generate("None", prompt="a <lora:sd1_lora:1>", **LANDSCAPE)
    fork.convert(**PROFILE | {"prefer": "64x128"})
    assert fork.http.get("/sdapi/v1/options").json()["sd_unet"] == "Automatic"
    assert on_engines(fork, "engine", prompt="a <lora:sd1_lora:1>").distance(before) <= 0.02


def test_sd_unet_is_the_switch_and_none_leaves_the_host_as_it_was(fork):
    request = LANDSCAPE | {"prompt": "a cat <lora:sd1_locon:1>"}
    controlled = request | using(controlnet(fork.unit("sd1_control")))
    before = [fork.generate("None", **each) for each in (request, controlled)]
    for unet in ("Automatic", "TensorRT"):
        assert fork.generate(unet, **request).route == "engine pinned"
    assert fork.generate(**controlled).route.startswith("blocks")
    assert "forward" in fork.run(OUR_CODE_IN_THE_HOST)
    for each, expected in zip((request, controlled), before, strict=True):
        after = fork.generate("None", **each)
        assert after.distance(expected) == 0 and "TensorRT" not in after.infotext
    assert fork.run(OUR_CODE_IN_THE_HOST + CAN_BE_SAVED) == WRAPPED_WHILE_LOADED


def test_the_switch_in_a_requests_own_settings(fork):
    assert fork.generate(override_settings={"sd_unet": "None"}).route is None
    assert fork.generate("None", override_settings={"sd_unet": "TensorRT"}).route == "engine range"


def test_a_model_without_a_unet_is_left_alone(fork):
    """Flux is too large for a test. This hides the blocks by which a UNet is known."""
    before = fork.generate("None")
    fork.generate()
    fork.run("""
        import torch
        from modules import shared

        class Transformer(torch.nn.Module):
            def __init__(self, unet):
                super().__init__()
                self.inner, self.dtype = unet, torch.float32

            def forward(self, *args, **kwargs):
                return self.inner(*args, **kwargs)

        holder = shared.sd_model.forge_objects.unet.model
        holder.diffusion_model = Transformer(holder.diffusion_model)
    """)
    try:
        for unet in ("Automatic", "TensorRT"):
            assert fork.generate(unet).distance(before) == 0
            assert fork.run(OUR_CODE_IN_THE_HOST) == WRAPPED_WHILE_LOADED
    finally:
        fork.run("holder.diffusion_model = holder.diffusion_model.inner")


@pytest.fixture(autouse=True)
def holding_no_model(server):
    yield
    server.run("unet = owners = holder = None")


def test_reload_ui(server):
    server.select("sd1")
    before = server.generate(**LANDSCAPE)
    server.run("from modules import shared\nshared.state.request_restart()")
    server.wait_for_restart()
    server.import_memory_manager()
    assert server.run(OUR_CODE_IN_THE_HOST) == WRAPPED_WHILE_LOADED
    assert on_engines(server, "engine pinned").distance(before) == 0


def test_another_host_uses_the_store_without_a_build(server, new_data, tmp_path):
    """Forge's store serves the WebUI, and reForge's serves Forge."""
    if server.host == "Forge" and "SD_WEBUI_DIR" in os.environ:
        other = WebUi(make_data(tmp_path, "forks"), "--nowebui")
    elif server.host == "reForge" and is_installed(HOSTS[0]):
        other = Fork(HOSTS[0], new_data("guest"), "--nowebui")
    else:
        pytest.skip(f"needs another host: set {server.pick('SD_WEBUI_DIR', 'SD_FORGE_DIR')}")
    store = other.data / "models" / "Unet-trt"
    shutil.rmtree(store, ignore_errors=True)
    store.symlink_to(server.data / "models" / "Unet-trt")
    engines = server.engine_files()
    server.select("sd1")
    with other:
        for each in (other, server):
            on_engines(each, "engine pinned")
            each.same_as_torch("engine range", **ODD)
    assert engines and server.engine_files() == engines
