"""Which modules must run their own code, for the patches that a fork passes as data."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trt_ext.networks.designs import design
from trt_ext.networks.parts import live_block
from trt_ext.reference.torch_unet import random_unet
from trt_ext.webui.host.fork_patches import patched_paths, route_of_call, without_options

from ..support import ROOT

BLOCK = random_unet(design((32, 32), (0, 2), 16, heads=2, repeats=1)).middle_block
STAGES = ["1.transformer_blocks.0", "1.transformer_blocks.1"]
USUAL = {"block": ("middle", 0), "sigmas": torch.ones(2), "cond_or_uncond": [0, 1]}


def patch(*args):
    return args


def route(options, control=None, **others):
    return str(route_of_call(USUAL | options, control, others, trusted=()))


def replacing(attention, place):
    return {"patches_replace": {attention: {place: patch}}}


@pytest.mark.parametrize(
    "options, paths",
    [
        ({"patches": {"output_block_patch": [patch]}}, []),
        ({"block_modifiers": [patch]}, []),
        ({"block_inner_modifiers": [patch]}, [""]),
        ({"group_norm_wrapper": patch}, ["0", "2"]),
        ({"patches": {"attn2_patch": [patch]}}, STAGES),
        (replacing("attn1", ("middle", 0)), [f"{stage}.attn1" for stage in STAGES]),
        (replacing("attn2", ("middle", 0, 1)), [f"{STAGES[1]}.attn2"]),
        (replacing("attn2", ("input", 0, 1)), []),
    ],
)
def test_a_patch_costs_only_the_modules_that_apply_it(options, paths):
    assert patched_paths(BLOCK, USUAL | options) == paths
    assert route(options) == "blocks (patched by test_fork_patches.py)"
    whole = live_block(BLOCK)
    served = {layer for part in whole.unpatched(paths) for layer in part.layers}
    assert set(whole.layers) - served == {path for path in paths if ".attn" in path}


def test_a_patch_of_the_hosts_own_is_named_by_its_file():
    found = route_of_call({"block_modifiers": [patch]}, None, {}, trusted=(ROOT,))
    assert found.reason == "patched by test_fork_patches.py"


def test_a_call_without_patches_is_ours_to_drive():
    emptied = {"patches": {"attn1_patch": []}, "patches_replace": {"attn2": {}}, "wrappers": {}}
    assert route({}) == route(emptied, control_model=object(), time_context=None) == "None"
    assert patched_paths(BLOCK, USUAL | emptied) == []
    assert route({}, control={"middle": [None]}) == "blocks (ControlNet is in use)"


@given(st.from_regex(r"new_[a-z]{1,8}", fullmatch=True), st.sampled_from([0, False, "", [patch]]))
def test_any_unknown_option_goes_to_torch_by_name(name, value):
    expected = f"torch (the call has the unknown option {name})"
    for options in ({name: value}, {"patches": {name: value}}, {"patches_replace": {name: value}}):
        assert route(options) == expected and patched_paths(BLOCK, USUAL | options) is None
    assert route({}, **{name: value}) == expected


def test_only_an_attention_with_other_sources_keeps_them():
    x, context, other = object(), object(), object()
    options = {"transformer_options": {}}
    assert without_options(((x, context, {}), {})) == ([x, context], {})
    assert without_options(((x,), {"context": x, "value": x, **options})) == ([x], {})
    assert without_options(((x,), {"context": context, "value": context})) == (
        [x],
        {"context": context},
    )
    assert without_options(((x,), {"context": x, "value": other})) == ([x], {"value": other})
