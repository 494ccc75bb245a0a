"""However a fork stores, moves or patches the weights, the picture is that of "None"."""

import contextlib

from ..server import controlnet, using
from ..watching import LANDSCAPE, on_engines, truthful, watched

LORA = {"prompt": "a cat <lora:sd1_locon:1>"}


def test_unloading_through_the_api(fork):
    before = fork.generate(**LANDSCAPE, **LORA)
    for paths in (["unload"], ["unload", "reload"]):
        for path in paths:
            fork.post(f"/sdapi/v1/{path}-checkpoint")
        after = fork.generate(**LANDSCAPE, **LORA)
        assert after.route == "engine pinned" and after.distance(before) == 0


def test_the_memory_manager_unloads_between_steps(fork):
    before = fork.generate(**LANDSCAPE, **LORA)
    fork.run("""
        from modules import script_callbacks, shared
        def move(params):
            memory.unload_all_models()
            memory.load_models_gpu([shared.sd_model.forge_objects.unet])
        script_callbacks.on_cfg_denoiser(move)
    """)
    try:
        assert fork.same_as_torch("engine", **LANDSCAPE, **LORA).distance(before) <= 0.02
    finally:
        fork.run("script_callbacks.remove_callbacks_for_function(move)")
        fork.run("script_callbacks.ordered_callbacks_map.clear()")


def test_a_model_that_made_way_for_another_is_not_compared_with_torch_again(fork):
    before = on_engines(fork, "engine pinned")
    fork.generate(**LANDSCAPE)
    for _ in range(2):  # the first load that the extension sees may have merged any LoRA
        fork.run("memory.free_memory(1e30, memory.get_torch_device())")
        after = watched(fork, "Automatic", **LANDSCAPE)
    assert after.in_torch == {} and after.distance(before) == 0


def test_a_change_of_lora_does_not_have_the_vae_compared_with_torch_again(fork):
    fork.set(trt_ext_vae=True)
    for _ in range(2):
        fork.generate(**LANDSCAPE)
        fork.finish_background()
    fork.run("from trt_ext.webui.host.unet_option import hook\nkept = hook()._decoder._bound")
    assert fork.generate(**LANDSCAPE, **LORA).route.endswith("VAE engine")
    assert fork.run("result = hook()._decoder._bound is kept\ndel kept")


def test_never_oom(fork):
    on = using(("Never OOM Integrated", fork.pick([True, False], [True, False, 256, 64])))
    truthful(fork, **on, **LORA)
    on_engines(fork, "engine pinned", **LORA)


@contextlib.contextmanager
def short_of_memory(fork):
    """On a CPU the memory manager loads all. This has it do what it does on a card of 100 MB."""
    fork.run("""
        memory.unload_all_models()
        load = memory.LoadedModel.model_load

        def load_a_part(self, *limit, **more):
            taken = self.model.loaded_size() if hasattr(self.model, "loaded_size") else 0
            return load(self, max(0.1, 100 * 2**20 - taken), **more)

        memory.LoadedModel.model_load = load_a_part
    """)
    try:
        yield
    finally:
        fork.run("memory.LoadedModel.model_load = load\nmemory.unload_all_models()")


LAYERS_THAT_CAST = """
from modules import shared
layers = shared.sd_model.forge_objects.unet.model.diffusion_model.modules()
flags = ("parameters_manual_cast", "ldm_patched_cast_weights")
result = sum(any(getattr(layer, flag, False) for flag in flags) for layer in layers)
"""


def test_layers_that_were_left_on_the_cpu(fork):
    whole = fork.generate(**LANDSCAPE, **LORA)
    with short_of_memory(fork):
        assert truthful(fork, **LORA).distance(whole) <= 0.02
        assert fork.run(LAYERS_THAT_CAST) > 50
        truthful(fork, **using(controlnet(fork.unit("sd1_control"))))
    assert on_engines(fork, "engine pinned", **LORA).distance(whole) == 0


@contextlib.contextmanager
def storing(fork, kind):
    """Forge's "Diffusion in Low Bits"."""
    refresh = "from modules_forge import main_entry\nmain_entry.refresh_model_loading_parameters()"
    try:
        with fork.restoring_settings():
            fork.set(forge_unet_storage_dtype=kind)
            fork.run(refresh)
            yield
    finally:
        fork.run(refresh)


def test_an_online_lora(fork):
    fork.only_in("Forge", "applies a LoRA inside a layer only if it left that layer on the CPU")
    with storing(fork, "float8-e4m3fn (fp16 LoRA)"):
        plain = on_engines(fork, "engine")
        picture = truthful(fork, **LORA)
        assert picture.route.startswith("torch (") and "LoRA" in picture.route
        assert picture.distance(plain) > 1
        again = fork.generate(**LANDSCAPE)
        assert again.route == plain.route and again.distance(plain) == 0


@contextlib.contextmanager
def launched_for_fp8(fork):
    reload = "from modules import sd_models\nsd_models.reload_model_weights(forced_reload=True)"
    fork.run(f"memory.args.unet_in_fp8_e4m3fn = True\n{reload}")
    try:
        yield
    finally:
        fork.run(f"memory.args.unet_in_fp8_e4m3fn = False\n{reload}")


def test_fp8_weights(fork):
    exact = fork.generate(**LANDSCAPE)
    with fork.pick(storing(fork, "float8-e4m3fn"), launched_for_fp8(fork)):
        assert on_engines(fork, "engine").distance(exact) > 0.1
        truthful(fork, **LORA)
    assert on_engines(fork, "engine pinned").distance(exact) == 0


def test_a_weight_that_its_layer_scales(fork):
    """Scaled fp8 files have such layers in Forge, and weight wrappers make them in reForge."""
    plain = fork.generate(**LANDSCAPE)
    on, off = fork.pick(
        ("layer.scale_weight = torch.nn.Parameter(torch.tensor(8.0))", "layer.scale_weight = None"),
        ("layer.weight_function = [lambda w: w * 8]", "layer.weight_function = []"),
    )
    unet = "shared.sd_model.forge_objects.unet.model.diffusion_model"
    layer = "input_blocks[1][1].transformer_blocks[0].ff.net[2]"
    fork.run(f"import torch\nfrom modules import shared\nlayer = {unet}.{layer}\n{on}")
    try:
        picture = truthful(fork)
        assert picture.distance(plain) > 1 and fork.pick("scaled", "torch") in picture.route
    finally:
        fork.run(f"{off}\ndel layer")
    assert on_engines(fork, "engine pinned").distance(plain) == 0


QUANTISE = """
import gguf, numpy, torch, types
from backend.operations import ForgeOperationsGGUF
from backend.operations_gguf import ParameterGGUF
from modules import shared

unet = shared.sd_model.forge_objects.unet.model.diffusion_model
net = unet.input_blocks[1][1].transformer_blocks[0].ff.net
exact, kind = net[2], gguf.GGMLQuantizationType.Q8_0
packed = gguf.quants.quantize(exact.weight.detach().numpy() * 8, kind)
stored = types.SimpleNamespace(data=packed, tensor_type=kind, shape=exact.weight.shape[::-1])
layer = ForgeOperationsGGUF.Linear()
layer.load_state_dict({"weight": ParameterGGUF(stored)})
layer.weight.gguf_cls.bake(layer.weight)
net[2] = layer
"""


def test_a_quantised_weight(fork):
    fork.only_in("Forge", "reads no GGUF")
    plain = fork.generate(**LANDSCAPE)
    fork.run(QUANTISE)
    try:
        picture = truthful(fork)
        assert picture.route.startswith("torch (") and picture.distance(plain) > 1
    finally:
        fork.run("net[2] = exact\ndel unet, net, exact")
    assert on_engines(fork, "engine pinned").distance(plain) == 0
