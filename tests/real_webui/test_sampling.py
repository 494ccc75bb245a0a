"""In the real WebUI, each request gives torch's picture, on the route expected."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

from trt_ext.networks.serialise import from_json
from trt_ext.reference.torch_unet import UNet
from trt_ext.runtime.measure import distance
from trt_ext.sampling.call import Call

from ..support import run_program
from . import int8
from .server import HIRES, WebUi, encode, make_data, needs_webui, noise_image

pytestmark = needs_webui
PROFILE = {
    "batch": "1-4",
    "width": "64-528",
    "height": "64-400",
    "prefer": "64x64",
    "tokens": "75-300",
}
LORAS = ("lora", "locon", "dora", "loha", "lokr", "ia3", "full", "norm", "glora", "oft")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("webui"), "sd1", "other", "xl", "inpaint")


@pytest.fixture(scope="module")
def server(data):
    with WebUi(data) as server:
        assert server.generate().route is None
        assert "Press Convert" in server.run(COMMENTS.format(unet="TensorRT"))
        job = server.convert(checkpoints="all", **PROFILE)
        assert sorted(row["status"] for row in job["rows"]) == ["built"] * 3 + ["reused"]
        yield server


COMMENTS = """
from modules import processing, scripts, shared
shared.opts.sd_unet = "{unet}"
p = processing.StableDiffusionProcessingTxt2Img(width=64, height=64, steps=1, sampler_name="Euler")
p.do_not_save_samples = p.do_not_save_grid = True
runner = scripts.ScriptRunner()
runner.alwayson_scripts = [s for s in scripts.scripts_txt2img.alwayson_scripts if s.title() == "TensorRT"]
runner.scripts = runner.alwayson_scripts
p.scripts, p.script_args = runner, ()
result = processing.process_images(p).comments
"""


@pytest.fixture
def webui(server):
    """The server, with its settings put back afterwards."""
    with server.restoring_settings():
        yield server


@pytest.mark.parametrize(
    "route, request_",
    [
        ("engine pinned", {}),
        ("engine range", {"width": 520, "height": 392, "steps": 1}),
        ("engine range", {"width": 72, "height": 88}),
        ("engine range", {"batch_size": 3}),
        ("engine range", {"batch_size": 7, "width": 80}),
        ("engine range", {"batch_size": 16, "steps": 1}),
        ("engine range", {"prompt": "word " * 50, "negative_prompt": "dog"}),
        ("engine range", {"prompt": "a cat AND a dog"}),
        ("engine pinned", {"prompt": "[a cat:a dog:0.5]"}),
        ("engine pinned", {"cfg_scale": 1, "s_min_uncond": 100, "steps": 4}),
        ("engine pinned", {"sampler_name": "Heun"}),
        ("engine pinned", {"sampler_name": "DDIM"}),
        ("engine pinned", {"sampler_name": "UniPC", "steps": 4}),
        ("engine pinned + engine range", HIRES),
        ("engine pinned + engine range", HIRES | {"hr_scale": 1.5}),
        ("engine pinned", {"mode": "img2img", "init_images": [noise_image(64, 64)]}),
        ("torch (536×64 is outside the profile)", {"width": 536}),
        ("torch (375 tokens are outside the profile) + engine", {"prompt": "word " * 80}),
    ],
)
def test_requests(webui, route, request_):
    picture = webui.same_as_torch(route, **request_)
    assert "TensorRT: " in picture.infotext


def test_png_files_are_compressed_in_strips_only_while_tensorrt_is_active(webui):
    save = """
        import io
        from PIL import Image
        file = io.BytesIO()
        Image.linear_gradient("L").resize((512, 512)).convert("RGB").save(file, "PNG")
        result = file.getvalue().count(b"IDAT")
    """
    webui.generate()  # which activates it, in time for the next request's reply
    picture = webui.generate(width=384, height=384, steps=1)
    assert len(picture.file) > 2**18, "the reply is too small to be compressed in strips"
    assert picture.infotext == Image.open(io.BytesIO(picture.file)).text["parameters"]
    assert webui.run(save) > 1
    webui.generate("None")
    assert webui.run(save) == 1


@pytest.mark.parametrize("kind", LORAS)
def test_each_type_of_lora(webui, kind):
    plain = webui.generate()
    picture = webui.same_as_torch("engine pinned", prompt=f"a cat <lora:{kind}:0:1>")
    assert picture.distance(plain) > 1


def test_loras_come_and_go(webui):
    mix = "<lora:locon:0.5><lora:loha:-0.7><lora:dora:0.3>"
    none, a, b, a_again, none_again = (
        webui.generate(prompt=f"a cat {lora}")
        for lora in ("", "<lora:lora:1>", mix, "<lora:lora:1>", "")
    )
    assert a.distance(a_again) == none.distance(none_again) == 0
    assert min(a.distance(b), a.distance(none)) > 1
    assert b.distance(webui.generate("None", prompt=f"a cat {mix}")) < 0.02


def test_int8_follows_loras_and_checkpoints(webui):
    choose = partial(webui.set, sd_model_checkpoint="other.safetensors")
    int8.follows_loras_and_checkpoints(webui, "<lora:lora:0:1>", choose)


@pytest.mark.parametrize("cached", [1, 3])
@pytest.mark.parametrize(
    "request_",
    [
        HIRES | {"prompt": "a <lora:lora:1>", "hr_prompt": "a <lora:locon:1>"},
        HIRES | {"hr_checkpoint_name": "other.safetensors", "prompt": "a <lora:lora:1>"},
        HIRES | {"hr_checkpoint_name": "xl.safetensors"},
        {"refiner_checkpoint": "other.safetensors", "refiner_switch_at": 0.5, "steps": 4},
        {
            "override_settings": {"sd_model_checkpoint": "xl.safetensors"},
            "prompt": "a <lora:xl_lora:1>",
        },
    ],
)
def test_each_pass_has_its_own_weights(webui, cached, request_):
    webui.set(sd_checkpoints_limit=cached)
    assert "torch" not in webui.same_as_torch("engine pinned", **request_).route


def test_inpainting_model(webui):
    webui.set(sd_model_checkpoint="inpaint.safetensors")
    mask = encode(np.tri(64) * 255)
    webui.same_as_torch(
        "engine",
        mode="img2img",
        init_images=[noise_image(64, 64)],
        mask=mask,
        inpaint_full_res=False,
    )


def test_unloading_and_reloading(webui):
    before = webui.generate()
    webui.post("/sdapi/v1/unload-checkpoint")
    webui.post("/sdapi/v1/reload-checkpoint")
    after = webui.generate()
    assert after.route == "engine pinned" and after.distance(before) == 0


@pytest.mark.parametrize(
    "settings, route",
    [
        ({"upcast_attn": True}, "blocks (attention is upcast"),
        ({"token_merging_ratio": 0.5}, "blocks (patched by tomesd"),
        ({"hypertile_enable_unet": True}, "blocks (patched by hypertile"),
        ({"lora_functional": True}, "torch (the old method for LoRA"),
    ],
)
def test_what_changes_the_unet_is_noticed_and_forgiven(webui, settings, route):
    request = {"prompt": "a cat <lora:lora:1>"}
    webui.set(trt_ext_disk_limit=0, **settings)
    webui.same_as_torch(route, **request)
    webui.set(**dict.fromkeys(settings, 0))
    webui.same_as_torch("engine pinned", **request)


@pytest.mark.parametrize("attention", ["Automatic", "None"])  # the second leaves it in the model
def test_hypernetwork(webui, attention):
    webui.set(cross_attention_optimization=attention)
    webui.make_hypernetwork()
    webui.same_as_torch("blocks (a hypernetwork", prompt="a cat <hypernet:h:1>")
    webui.same_as_torch("engine pinned")
    assert webui.http.post("/trt-ext/v1/check", json={}).status_code == 200
    webui.run("""
        from modules import shared
        for module in list(shared.sd_model.modules()):  # for the tests that save the model
            module._modules.pop("hyper_k", None), module._modules.pop("hyper_v", None)
    """)


def test_unloading_in_the_middle_of_pictures_changes_none(webui):
    expected, done = webui.generate(steps=6), threading.Event()

    def unload():
        while not done.wait(0.03):
            webui.post("/sdapi/v1/unload-checkpoint")

    with ThreadPoolExecutor() as pool:
        pool.submit(unload)
        try:
            pictures = [webui.generate(steps=6) for _ in range(8)]
        finally:
            done.set()
    assert max(picture.distance(expected) for picture in pictures) == 0


def test_the_weights_can_be_saved_after_a_picture(webui):
    before = webui.generate()
    webui.run("""
        import safetensors.torch
        from modules import shared
        safetensors.torch.save(shared.sd_model.model.state_dict())
    """)
    assert webui.generate().distance(before) == 0


def test_the_default_attentions_lack_of_memory_is_recognised(webui):
    assert webui.run("""
        import inspect
        from modules import sd_hijack_optimizations
        from trt_ext.webui.host.unet_option import hook
        source = inspect.getsource(sd_hijack_optimizations.split_cross_attention_forward)
        message = source.split("raise RuntimeError(f'")[1].split("'")[0]
        result = hook().host.is_out_of_memory(RuntimeError(message))
    """)


def test_none_leaves_the_webui_as_it_was(webui):
    look = """
        import ldm, safetensors.torch, sgm
        from modules import sd_models, shared
        safetensors.torch.save(shared.sd_model.model.state_dict())  # refuses views and odd layouts
        result = [
            id(x) for package in (ldm, sgm) for x in (
                package.modules.diffusionmodules.openaimodel.TimestepEmbedSequential.forward,
                package.modules.diffusionmodules.model.Decoder.forward,
                sd_models.send_model_to_cpu,
            )
        ]
    """
    before, state = webui.generate("None"), webui.run(look)
    webui.generate()
    assert webui.generate("None").distance(before) == 0 and webui.run(look) == state


def test_tiles_for_hires_fix_only(webui):
    webui.set(trt_ext_outside="tiles for hires fix and img2img", trt_ext_tile_size=256)
    assert webui.generate(width=536).route.startswith("torch")
    picture = webui.generate(width=272, **HIRES)
    assert picture.route == "engine range + tiled (544×128 is outside the profile)"
    assert picture.pixels.shape == (1, 128, 544, 3)


def test_background_engines_take_over(webui):
    webui.set(trt_ext_pin=True, trt_ext_vae=True)
    assert webui.generate(width=96).route == "engine range"
    webui.finish_background()
    webui.same_as_torch("engine pinned + VAE engine", width=96)
    request = {"mode": "img2img", "init_images": [noise_image(96, 64)], "width": 96}
    webui.generate(**request)
    webui.finish_background()
    webui.same_as_torch("engine pinned + VAE encoder engine + VAE engine", **request)


@pytest.mark.parametrize(
    "request_", [{}, {"sampler_name": "Heun"}, {"prompt": "word " * 20}, HIRES]
)
def test_fast_mode(webui, request_):
    exact = webui.generate(steps=12, **request_)
    webui.set(trt_ext_fast_mode=2)
    fast = webui.generate(steps=12, **request_)
    assert fast.route.endswith("fast mode 2")
    assert (
        0 < fast.distance(exact) < exact.distance(webui.generate(steps=12, seed=2, **request_)) / 4
    )


def test_converting_the_loaded_checkpoint_selects_and_measures(webui):
    webui.set(sd_unet="None")
    message = webui.convert(**PROFILE | {"prefer": "128x64"})["message"]
    assert "× the speed" in message and "But" not in message
    assert webui.http.get("/sdapi/v1/options").json()["sd_unet"] == "Automatic"


def test_reload_ui(webui):
    before = webui.generate()
    webui.run("from modules import shared\nshared.state.request_restart()")
    webui.wait_for_restart()
    wrapped = "from modules import sd_unet\nresult = sd_unet.apply_unet.__closure__[-1].cell_contents.__module__"
    assert webui.run(wrapped) == "modules.sd_unet"
    after = webui.generate()
    assert after.route == "engine pinned" and after.distance(before) == 0


@pytest.mark.parametrize(
    "flags, route",
    [
        (["--medvram", "--nowebui"], "engine pinned"),
        (["--opt-channelslast", "--nowebui"], "engine pinned"),
        (["--lowvram", "--nowebui"], "engine pinned"),
    ],
)
def test_launch_flags_and_the_same_pixels_after_a_restart(server, flags, route):
    request = {"prompt": "a cat <lora:locon:1>"}
    before = server.generate(**request)
    with WebUi(server.data, *flags) as other:
        assert other.same_as_torch(route, **request).distance(before) <= (
            0 if "--medvram" in flags else 0.02
        )


UNETS = """
import torch
from ldm.modules.diffusionmodules import openaimodel as ldm_model
from modules import sd_hijack, shared
from safetensors.torch import save_file
from sgm.modules.diffusionmodules import openaimodel as sgm_model
from trt_ext.networks.recognise import live_unet
from trt_ext.networks.serialise import to_json
from trt_ext.program.shapes import Shape
from trt_ext.reference.torch_unet import randomise
from trt_ext.sampling.standalone import random_call

config = dict(
    in_channels=4, out_channels=4, model_channels=32, num_res_blocks=2, channel_mult=[1, 2, 2, 2],
    attention_resolutions=[1, 2, 4], use_spatial_transformer=True, context_dim=48, legacy=False,
) | {config}
if "transformer_depth" in config:
    unet, forward = sgm_model.UNetModel(**config), sd_hijack.sgm_original_forward
else:
    unet, forward = ldm_model.UNetModel(image_size=0, **config), sd_hijack.ldm_original_forward
if {ssd}:
    holder = torch.nn.Module()
    holder.model = torch.nn.ModuleDict(dict(diffusion_model=unet))
    sd_hijack.model_hijack.convert_sdxl_to_ssd(holder)
architecture = live_unet(randomise(unet))
call = random_call(architecture, Shape(2, 13, 21, 77), "cpu", torch.float32)
with torch.no_grad():
    save_file(dict(unet.state_dict(), **call.inputs(), expected=forward(unet, *call).contiguous()), {path!r})
result = to_json(architecture)
"""
SD2 = {"num_head_channels": 16, "use_linear_in_transformer": True}
LABELLED = SD2 | {"num_classes": "sequential", "adm_in_channels": 40}
XL = LABELLED | {
    "channel_mult": [1, 2, 2],
    "attention_resolutions": [2, 4],
    "transformer_depth": [1, 2, 10],
}
FAMILIES = {
    "SD 1": {"num_heads": 8},
    "inpainting": {"num_heads": 8, "in_channels": 9},
    "pix2pix": {"num_heads": 8, "in_channels": 8},
    "SD 2": SD2,
    "depth": SD2 | {"in_channels": 5},
    "unCLIP": LABELLED,
    "SDXL": XL,
    "SSD-1B": XL,
    "refiner": LABELLED | {"attention_resolutions": [2, 4], "transformer_depth": 4},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_graph_agrees_with_the_webuis_modules_at_an_odd_size(server, tmp_path, family):
    path = str(tmp_path / "case.safetensors")
    code = UNETS.format(config=FAMILIES[family], ssd=family == "SSD-1B", path=path)
    architecture, tensors = from_json(server.run(code)), load_file(path)
    inputs = {name: tensors[name] for name in Call._fields if name in tensors}
    (unet := UNet(architecture)).load_state_dict(tensors, strict=False)
    for mirrored in (True, False):
        actual = run_program(architecture, unet, inputs, mirrored=mirrored)[0]
        assert distance(actual, tensors["expected"]) < 1e-4


@pytest.mark.parametrize("checkpoint, lora", [("sd1", "lora"), ("xl", "xl_lora")])
def test_the_text_encoder_runs_on_an_engine(webui, checkpoint, lora):
    webui.set(sd_model_checkpoint=f"{checkpoint}.safetensors", trt_ext_text=True)
    webui.generate(prompt="the first")
    webui.finish_background()
    for prompt in ("a (dog:1.3)", f"a dog <lora:{lora}:2>", "a [dog:fox:0.5] BREAK a bird"):
        request = {"prompt": prompt, "override_settings": {"CLIP_stop_at_last_layers": 2}}
        assert webui.same_as_torch("engine", **request).route.endswith("text engine")
        assert webui.run(ENCODED_IN_TORCH) == []


ENCODED_IN_TORCH = """
import torch
from modules import sd_unet, shared
from trt_ext.runtime.measure import distance
from trt_ext.webui.host.unet_option import hook

def encode():
    with torch.no_grad():
        found = shared.sd_model.get_learned_conditioning(["a bird"])
    return found["crossattn"] if isinstance(found, dict) else found

expected, result = encode(), []
sd_unet.apply_unet("TensorRT")
run = hook()._text.run
hook()._text.run = lambda *args: y if torch.is_tensor(y := run(*args)) else result.append("torch")
assert distance(encode(), expected) < 1e-4
del hook()._text.run
"""


def test_the_text_engine_follows_loras_and_checkpoints(webui):
    steps = [("sd1", "<lora:lora:3>"), ("sd1", "<lora:lora:-3>"), ("other", ""), ("sd1", "")]

    def pictures(unet):
        for checkpoint, lora in steps:
            webui.set(sd_model_checkpoint=f"{checkpoint}.safetensors")
            yield webui.generate(unet, prompt=f"an owl {lora}")

    webui.set(trt_ext_text=True)
    webui.generate(prompt="the second")
    webui.finish_background()
    for ours, torchs in zip(list(pictures("Automatic")), pictures("None"), strict=True):
        assert ours.route.endswith("text engine") and ours.distance(torchs) <= 0.02
