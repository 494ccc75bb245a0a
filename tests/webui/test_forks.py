"""The adapters for Forge and reForge, on stand-ins. tests/real_webui has the real programs."""

import sys
import weakref
from types import SimpleNamespace as Namespace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from trt_ext.errors import UnsupportedModel
from trt_ext.reference.torch_unet import random_unet

from ..checkpoints.test_distilled import narrow_sdxl, write_sdxl
from ..support import TINY, TINY_XL
from . import stand_in


class Patcher:
    def __init__(self, model, *loras):
        self.model, self.load_device = model, torch.device("cpu")
        self.lora_patches = self.patches = dict.fromkeys(loras)
        self.patches_uuid = loras or None


def load(modules, unet):
    model = nn.ModuleDict({"diffusion_model": unet})
    model.computation_dtype = model.manual_cast_dtype = torch.float32
    data = modules.sd_models.model_data
    data.sd_model = Namespace(
        forge_objects=Namespace(unet=Patcher(model)),
        sd_checkpoint_info=data.forge_loading_parameters["checkpoint_info"],
    )
    return model


@pytest.fixture(params=["backend.memory_management", "ldm_patched.modules.model_management"])
def host(request, modules, monkeypatch):
    from trt_ext.webui.host import unet_option

    monkeypatch.setitem(sys.modules, request.param, Namespace())
    monkeypatch.setattr(modules.devices, "dtype_unet", torch.float32, raising=False)
    data = modules.sd_models.model_data
    chosen = {"checkpoint_info": data.sd_model.sd_checkpoint_info}
    monkeypatch.setattr(data, "forge_loading_parameters", chosen, raising=False)
    unet_option.host.cache_clear()
    load(modules, random_unet(TINY))
    yield unet_option.host()
    unet_option.host.cache_clear()


def wrapped(host, name, original):
    from trt_ext.webui.host.unet_option import hook

    (wrap,) = [wrap for place, wrap in host.wraps().items() if place.name.endswith(name)]
    return wrap(hook(), original)


def hold(host):
    """Has the hook bind the UNet, and returns a test of whether it still holds a parameter."""
    from trt_ext.webui.host.unet_option import hook

    assert hook()._unet.bind(host.unet()).refresh() is None
    parameter = weakref.ref(host.unet().out[2].weight)

    def replace(*args, **kwargs):
        host.unet().out[2].weight = nn.Parameter(parameter().clone())
        return "held" if parameter() is not None else "freed"

    return replace


def test_each_fork_is_known_by_its_memory_manager(host):
    assert host.name == ("Forge" if host.marker.startswith("backend") else "reForge")
    assert (host.architecture(), host.precision(), host.has_unet()) == (TINY, "fp32", True)


def test_no_parameter_is_held_while_a_lora_replaces_it(host, modules):
    model = modules.sd_models.model_data.sd_model.forge_objects.unet.model
    outcomes = [
        wrapped(host, "model_load", hold(host))(Namespace(model=Patcher(model, *loras)), -1)
        for loras in ((), (), ("a",), ("a",), ("b",), ())
    ]
    assert outcomes == ["freed", "held", "freed", "held", "freed", "freed"]


def test_no_parameter_is_held_while_an_unload_replaces_it(host):
    plain, merged = (Namespace(model=Namespace(backup=backup)) for backup in ({}, {"a": 1}))
    assert wrapped(host, "model_unload", hold(host))(merged, avoid_model_moving=True) == "held"
    assert wrapped(host, "model_unload", hold(host))(plain) == "held"
    assert wrapped(host, "model_unload", hold(host))(merged) == "freed"
    assert wrapped(host, "unload_all_models", hold(host))() == "freed"


def test_the_memory_manager_is_asked_for_the_larger_need(host, modules):
    unet = modules.sd_models.model_data.sd_model.forge_objects.unet
    asked = wrapped(host, "memory_required", lambda patcher, shape: 1)
    assert asked(unet, [2, 4, 64, 64]) > asked(unet, [2, 4, 8, 8]) > 200 * 2**20
    assert asked(Patcher(nn.Identity()), [2, 4, 64, 64]) == 1
    assert wrapped(host, "memory_required", lambda *_: 2**40)(unet, [2, 4, 8, 8]) == 2**40


@pytest.mark.parametrize(
    "name", ["forge_online_loras", "quant_type", "weight_function", "bias_function"]
)
def test_a_weight_that_a_layer_changes_as_it_runs_keeps_engines_out(host, name):
    layer, check = host.unet().out[2], host.weight_updater(list(host.unet().modules()))
    setattr(layer, name, [])
    assert check() is None
    getattr(layer, name).append(object())
    assert check().cure


def test_a_weight_with_a_scale_of_its_own_keeps_engines_out(host):
    host.unet().out[2].scale_weight = nn.Parameter(torch.tensor(2.0))
    assert "scaled" in host.weight_updater(list(host.unet().modules()))().reason


def test_a_model_without_a_unet_is_named_and_left_alone(host, modules, tmp_path):
    names = ("double_blocks.0.a", "txt_in.weight", "time_in.a")
    save_file({name: torch.zeros(1) for name in names}, flux := tmp_path / "flux.safetensors")
    modules.sd_models.model_data.forge_loading_parameters["checkpoint_info"] = stand_in.Info(
        flux, tmp_path
    )
    load(modules, nn.Linear(1, 1))
    assert not host.has_unet()
    with pytest.raises(UnsupportedModel, match="This is a Flux model"):
        host.architecture()


@pytest.mark.parametrize("host", ["backend.memory_management"], indirect=True)
def test_forge_describes_the_chosen_checkpoint_before_it_is_loaded(host, modules):
    info = next(
        v for k, v in modules.sd_models.checkpoints_list.items() if k.endswith("xl.safetensors")
    )
    modules.sd_models.model_data.forge_loading_parameters["checkpoint_info"] = info
    assert (host.checkpoint(), host.architecture()) == (info.name, TINY_XL)


def test_a_distilled_sdxl_is_converted_with_the_depths_that_it_has(host, tmp_path):
    from trt_ext.webui import actions

    path = write_sdxl(tmp_path / "vega.safetensors", vega := narrow_sdxl((1, 2), middle_layers=1))
    assert host.file_architecture(path) == actions._conversion().read(path) == vega


def test_a_fork_that_uses_the_webuis_models_uses_its_store(host, modules, tmp_path):
    from trt_ext.webui.host.unet_option import store

    modules.shared.cmd_opts.forge_ref_a1111_home = tmp_path / "webui"
    assert store().root.parent == tmp_path / "webui" / "models" / "Unet-trt"
