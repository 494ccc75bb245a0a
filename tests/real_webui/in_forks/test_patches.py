"""The forks' patches are data. Each gives the picture of "None", and costs only what it replaces."""

import pytest

from ..forks import patching
from ..server import controlnet, using
from ..watching import PORTRAIT, TRANSFORMERS, assert_share, switched_on
from .test_sampling import HIRES, ODD

LAYERS = 254  # SD 1.5 has one more, where its width changes a second time
# With seeded weights, self-attention is nearly even and a change to it hardly shows. This LoRA
# sharpens it.
SHARP = {"prompt": "a cat <lora:sd1_lora:4>"}
# Nor does a change to the innermost blocks show much.
DEEP = SHARP | {"height": 128, "least": 0.2}


def assert_all_on_engines(picture, control_calls=0):
    """A control model's eight convolutions of its hint and thirteen of its results are no layers."""
    assert picture.route.startswith("blocks (") and "layers" not in picture.route
    assert picture.in_torch.pop("conv2d", 0) == 21 * control_calls, picture.route
    assert "torch" not in picture.route and picture.in_torch == {}, picture.route


def test_controlnet(fork):
    assert_all_on_engines(switched_on(fork, using(controlnet(fork.unit("sd1_control")))), 2)


def test_controlnet_at_an_odd_size_leaves_the_upsamplers_to_torch(fork):
    picture = switched_on(fork, using(controlnet(fork.unit("sd1_control"))), **ODD)
    assert picture.route == "blocks (ControlNet is in use; 359 of 362 layers)"
    assert picture.in_torch == {"conv2d": 2 * (21 + 3)}


def test_two_control_models_with_a_lora_and_hires_fix(fork):
    first = fork.unit("sd1_control", weight=0.6, control_mode="ControlNet is more important")
    second = fork.unit("sd1_second", seed=1, guidance_start=0.3)
    request = HIRES | {
        "width": 64,
        "prompt": "a cat <lora:sd1_locon:1>",
        "hr_resize_x": 128,
        "hr_resize_y": 64,
    }
    picture = switched_on(fork, using(controlnet(first, second)), **request)
    assert picture.route == "blocks (ControlNet is in use)" and set(picture.in_torch) == {"conv2d"}


def test_control_lora(fork):
    picture = switched_on(fork, using(controlnet(fork.unit("sd1_control-lora"))))
    assert picture.route.startswith("blocks (")


def test_t2i_adapter(fork):
    """The hosts' loaders know only the real UNet's widths, so their adapter is made here."""
    adapter, control = fork.pick(
        ("backend.nn.cnets.t2i_adapter", "backend.patcher.controlnet"),
        ("ldm_patched.t2ia.adapter", "ldm_patched.modules.controlnet"),
    )
    code = f"""
        import torch
        from {adapter} import Adapter
        from {control} import T2IAdapter
        from trt_ext.reference.torch_unet import randomise
        model = Adapter([320, 320, 320, 640], nums_rb=2, cin=192, ksize=1, sk=True, use_conv=False, xl=False)
        control = T2IAdapter(randomise(model), 3, *{fork.pick((), (8, "nearest-exact"))})
        hint = torch.rand(1, 3, 64, 128, generator=torch.Generator().manual_seed(0))
        unet.add_patched_controlnet(control.set_cond_hint(hint, 4.0))
    """
    picture = switched_on(fork, using(patching(code)))
    assert picture.route.startswith("blocks (") and "layers" not in picture.route
    assert set(picture.in_torch) <= {"conv2d"}  # the adapter's own, which runs once


def test_ip_adapter(fork):
    module = "CLIP-ViT-H (IPAdapter)"
    fork.run(f"""
        import torch, types
        from modules_forge.shared import supported_preprocessors
        embedding = types.SimpleNamespace(image_embeds=torch.linspace(-2, 2, 1024)[None])
        vision = types.SimpleNamespace(encode_image=lambda image: embedding)
        supported_preprocessors[{module!r}].clipvision = vision  # which it would download
    """)
    picture = switched_on(fork, using(controlnet(fork.unit("sd1_ip-adapter", module=module))))
    assert_share(picture, "sd_forge_ipadapter", [TRANSFORMERS], LAYERS)


@pytest.mark.parametrize("module", ["reference_only", "reference_adain+attn"])
def test_reference(fork, module):
    picture = switched_on(fork, using(controlnet(fork.unit(module=module))), **SHARP)
    assert_share(picture, "forge_preprocessor_reference", [TRANSFORMERS], LAYERS)


def test_freeu(fork):
    title = fork.pick("FreeU Integrated (SD 1.x, SD 2.x, SDXL)", "FreeU Integrated")
    on = using((title, [True, 4, 4, 0, 0, *fork.pick([0, 1], [])]))
    assert_all_on_engines(switched_on(fork, on, **DEEP))


def test_self_attention_guidance(fork):
    title = "SelfAttentionGuidance Integrated" + fork.pick(" (SD 1.x, SD 2.x, SDXL)", "")
    picture = switched_on(fork, using((title, [True, 4, 2, *fork.pick([1], [])])), height=128)
    assert picture.in_torch.pop("conv2d") == 2  # its blur, once a step
    assert_share(picture, "", [1], LAYERS)


def test_perturbed_attention_guidance(fork):
    """reForge has the patch, and leaves its controls to an extension."""
    node = """
        from ldm_patched.contrib.nodes_pag import PerturbedAttentionGuidance
        (unet,) = PerturbedAttentionGuidance().patch(unet, 100)
    """
    script = "PerturbedAttentionGuidance Integrated", [True, 100, 0, 0, 1]
    picture = switched_on(fork, using(fork.pick(script, patching(node))), **DEEP)
    # Only the extra call of each step is patched.
    plain, picture.route = picture.route.split(" + ")
    assert plain == "engine range"
    assert_share(picture, "", [1], LAYERS)


@pytest.mark.parametrize("after_skip", [True, False])
def test_kohya_hires_fix(fork, after_skip):
    on = using(("Kohya HRFix Integrated", [True, 3, 2, 0, 0.4, after_skip, "bicubic", "bicubic"]))
    picture = switched_on(fork, on, height=128)
    if not after_skip:  # one upsampler then has to enlarge four times, in the first step
        assert picture.in_torch.pop("conv2d") == 1
    assert_share(picture, "", [0 if after_skip else 1], LAYERS)


def multidiffusion(fork, method="MultiDiffusion"):
    return "MultiDiffusion Integrated", [True, method, 64, 64, 32, 2, *fork.pick([], ["sorted"])]


@pytest.mark.parametrize("method", ["MultiDiffusion", "Mixture of Diffusers"])
def test_multidiffusion(fork, method):
    picture = switched_on(fork, using(multidiffusion(fork, method)))
    assert picture.route == "engine range" and picture.in_torch == {}


def test_multidiffusion_with_controlnet(fork):
    fork.only_in("Forge", "raises in its own MultiDiffusion when ControlNet is on")
    on = using(multidiffusion(fork), controlnet(fork.unit("sd1_control")))
    picture = switched_on(fork, on)
    assert picture.route == "blocks (ControlNet is in use)" and set(picture.in_torch) == {"conv2d"}


def test_token_merging(fork):
    picture = switched_on(fork, settings={"token_merging_ratio": 0.5}, **PORTRAIT, **SHARP)
    assert_share(picture, "tomesd", [5], LAYERS)  # those at full resolution


# Each change depends on the place that the host reports, and none commutes with its neighbours.
CHANGE = """
def change(x, options):
    side, number = options["block"]
    place = len(side) + number + options["transformer_index"] + options.get("block_index", 0)
    return x * (1.2 - place % 5 / 10) + x.roll(1, -1) * 0.2 + 0.05

def change_three(q, k, v, options):
    return change(q, options), change(k, options), change(v, options) * 2
"""
PATCHES = {
    "around blocks": """
unet.set_model_input_block_patch(change)
unet.set_model_input_block_patch_after_skip(change)
unet.set_model_output_block_patch(lambda h, skip, o: (change(h, o), change(skip, o) / 2))
""",
    "before attention": """
unet.set_model_attn1_patch(change_three)
unet.set_model_attn2_patch(change_three)
""",
    "after attention": """
unet.set_model_attn1_output_patch(change)
unet.set_model_patch(change, "middle_patch")
unet.set_model_attn2_output_patch(change)
""",
    "instead of attention": """
unet.set_model_attn1_replace(lambda q, k, v, o: change(v, o) * 4, "input", 1)
unet.set_model_attn2_replace(lambda q, k, v, o: change(q, o) * o["n_heads"], "output", 10, 0)
""",
}
IN_FORGE = {
    "block modifiers": "unet.add_block_modifier(lambda h, when, o: change(h, o))",
    "inner modifiers": "unet.add_block_inner_modifier(lambda x, when, layer, i, block, o: change(x, o))",
    "group norm wrapper": "unet.set_group_norm_wrapper(lambda norm, x, o: change(norm(x), o))",
}
IN_REFORGE = {
    "embedding": "unet.set_model_emb_patch(lambda emb, channels, o: emb.roll(1, -1) * 8)",
    "wrapper": """
wrappers = {None: [lambda call, x, *more, **named: call(x * 0.8, *more, **named)]}
unet.set_transformer_option("wrappers", {"diffusion_model": wrappers})
""",
    "object": """
import torch
unet.add_object_patch("diffusion_model.out.1", torch.nn.Tanh())
""",
}


@pytest.mark.parametrize("kind", PATCHES)
def test_each_kind_of_patch_runs_where_the_host_would_run_it(fork, kind):
    picture = switched_on(fork, using(patching(CHANGE + PATCHES[kind])))
    replaced = {"before attention": 2 * TRANSFORMERS, "instead of attention": 2}
    assert_share(picture, "patched by", [replaced.get(kind, 0)], LAYERS)


@pytest.mark.parametrize("kind", IN_FORGE | IN_REFORGE)
def test_the_patches_of_one_host(fork, kind):
    fork.only_in("Forge" if kind in IN_FORGE else "reForge", "does not run such patches")
    picture = switched_on(fork, using(patching(CHANGE + (IN_FORGE | IN_REFORGE)[kind])))
    assert picture.route.startswith("torch (") == ("gelu" in picture.in_torch), picture.route


@pytest.mark.parametrize(
    "code",
    ["unet.set_transformer_option('novelty', 1)", "unet.set_model_patch(print, 'novelty')"],
    ids=["option", "patch"],
)
def test_what_is_unknown_goes_to_torch_by_name(fork, code):
    picture = switched_on(fork, using(patching(code)), visible=False)
    assert picture.route.startswith("torch (") and "novelty" in picture.route
