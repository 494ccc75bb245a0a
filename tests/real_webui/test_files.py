"""Files, folders and saved settings mean to the extension what they mean to the real WebUI."""

import json
import subprocess
from dataclasses import replace

import pytest
import yaml
from safetensors.torch import load_file, save_file

from trt_ext.networks.designs import design

from ..support import state_of
from .server import WebUi, make_data, needs_webui

pytestmark = needs_webui


def make_vega(folder):
    """From the small SDXL: Segmind Vega's depths in the file, and SDXL's in the configuration."""
    whole = design((32, 64, 64), (0, 1, 2), 1024, head_size=16, label=1792)
    state = {k: v for k, v in load_file(folder / "xl.safetensors").items() if k[:6] != "model."}
    state |= state_of(replace(whole, middle=whole.middle[:1]))
    save_file(state, folder / "vega.safetensors")
    config = yaml.safe_load((folder / "xl.yaml").read_text()) | {"head_size": 16}
    config["model"]["params"]["network_config"]["params"].update(
        num_res_blocks=2, transformer_depth=[1, 2, 10], num_head_channels="${head_size}"
    )
    (folder / "vega.yaml").write_text(yaml.safe_dump(config))


@pytest.fixture(scope="module")
def webui(tmp_path_factory):
    data = make_data(tmp_path_factory.mktemp("webui"), "xl")
    models = (data / "models").rename(data / "elsewhere")
    make_vega(models / "Stable-diffusion")
    (draft := models / "Unet-onnx" / "sub" / ".export-k3_x9a0q").mkdir(parents=True)
    (draft / "data").touch()
    with WebUi(data, "--models-dir", models) as server:
        server.set(sd_model_checkpoint="vega.safetensors")
        code = "import sys; sys.path.insert(0, sys.argv.pop(1)); from trt_ext.cli import main; exit(main())"
        command = [server.python, "-c", code, data / "extensions" / "trt-ext", "convert"]
        command += ["--backend", "onnxruntime", "--width", "64", "--height", "64", "--batch", "1"]
        subprocess.run([*command, models / "Stable-diffusion" / "vega.safetensors"], check=True)
        yield server


def test_segmind_vega_runs_on_what_the_command_line_built(webui):
    webui.same_as_torch("engine")


def test_a_full_size_vega_without_a_yaml(webui):
    assert webui.run("""
        import dataclasses, pathlib, types, torch
        from omegaconf import OmegaConf
        from modules import sd_hijack, sd_models, sd_models_config
        from trt_ext.checkpoints.config import find_config
        from trt_ext.networks.designs import design
        from trt_ext.networks.recognise import live_unet

        state = {"conditioner.embedders.1.model.ln_final.weight": torch.ones(1),
                 "model.diffusion_model.input_blocks.0.0.weight": torch.ones(1, 4)}
        config = OmegaConf.load(sd_models_config.guess_model_config_from_state_dict(state, ""))
        with torch.device("meta"):
            unet = sd_models.instantiate_from_config(config.model.params.network_config)
        model = types.SimpleNamespace(model=types.SimpleNamespace(diffusion_model=unet))
        sd_hijack.model_hijack.convert_sdxl_to_ssd(model)
        vega = design((320, 640, 1280), (0, 1, 2), 2048, label=2816)
        vega = dataclasses.replace(vega, middle=vega.middle[:1])
        result = find_config(pathlib.Path("vega.ckpt"), state).as_loaded(vega) == live_unet(unet)
    """)


def test_the_start_removes_what_a_killed_export_left(webui):
    assert not list((webui.data / "elsewhere" / "Unet-onnx" / "sub").iterdir())


def test_settings_that_are_sent_as_words(webui):
    with webui.restoring_settings():
        webui.set(trt_ext_disk_limit="3 GB", trt_ext_fast_mode="off", trt_ext_tiles_on_oom="false")
        saved = json.loads((webui.data / "config.json").read_text())
        keys = ("disk_limit", "fast_mode", "tiles_on_oom")
        assert [saved[f"trt_ext_{key}"] for key in keys] == [3, 1, False]
        webui.same_as_torch("engine", override_settings={"trt_ext_tile_size": "large"})
        assert "trt_ext_tile_size cannot be 'large'" in webui.log.read_text()
