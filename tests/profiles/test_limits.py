import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trt_ext.errors import ProfileError
from trt_ext.networks.designs import SD15, SDXL
from trt_ext.profiles.limits import Footprint, check, excess
from trt_ext.profiles.presets import customised, preset, specs_for
from trt_ext.profiles.profile import (
    Profile,
    Range,
    call_shape,
    parse_ends,
    parse_memory,
    parse_size,
)
from trt_ext.program.shapes import Dims, Shape, high_of
from trt_ext.program.tracer import HEAVY, Forms

GB = 2**30


def pinned(batch, width, height):
    ends = {"batch": (batch, batch), "width": (width, width), "height": (height, height)}
    return customised(preset(SD15, "fp16", None), ends, None)


@pytest.mark.parametrize("request_", [(1, 896, 896), (1, 1024, 1024), (8, 512, 512)])
def test_what_the_older_extension_refused_is_green_on_8_gb(request_):
    assert check(SD15, pinned(*request_), 8 * GB).green


@pytest.mark.parametrize(
    "architecture, profile, memory, message",
    [
        (
            SD15,
            pinned(4, 2048, 2048),
            8,
            "2048×2048 at batch 4 needs about 10 GB of memory, and this card has 8 GB. Batch 2 fits.",
        ),
        (SD15, pinned(2, 4096, 4096), 80, "2³¹ elements"),
        (SDXL, pinned(1, 512, 512), 4, "The weights leave no room"),
        (
            SD15,
            pinned(1, 512, 512).changed(width=Range(896, 512, 512)),
            8,
            "minimum width (896) is above",
        ),
        (SD15, pinned(1, 512, 513), 8, "multiple of 8"),
        (SD15, pinned(17, 512, 512), 80, "within 1-16"),
    ],
)
def test_red_names_the_limit(architecture, profile, memory, message):
    result = check(architecture, profile, memory * GB)
    assert not result.green and message in result.message


def test_only_the_two_corners_have_to_fit():
    sizes = Range(512, 512, 3072)
    assert check(SD15, Profile(Range(1, 1, 16), sizes, sizes, Range(75, 75, 750)), 8 * GB).green


def ranges(most, step=1):
    values = st.lists(st.integers(0, most).map(lambda n: n * step), min_size=3, max_size=3)
    return st.one_of(values, values.map(sorted), values.map(sorted)).map(Range._make)


@given(
    st.sampled_from([SD15, SDXL]),
    st.builds(Profile, ranges(17), ranges(520, 8), ranges(520, 8), ranges(10, 75)),
    st.sampled_from([None, 6 * GB, 8 * GB, 24 * GB]),
)
def test_every_fix_is_green_and_every_green_profile_stays_in_the_limits(a, profile, memory):
    result = check(a, profile, memory)
    assert result.green != bool(result.fixes)
    for green in [fix.profile for fix in result.fixes] or [profile]:
        assert check(a, green, memory).green
        for spec in specs_for(a, green, None):
            assert not excess(a, "fp16", spec.high._replace(rows=high_of(spec.dims.rows)), None)
            assert all(x <= y <= z for x, y, z in zip(spec.low, spec.best, spec.high, strict=True))


@pytest.mark.parametrize(
    "a, memory, side", [(SD15, 6, 2048), (SD15, 4, 1792), (SDXL, 8, 2688), (SDXL, 6.5, 1664)]
)
def test_presets_cover_hires_fix_as_far_as_the_card_allows(a, memory, side):
    profile = preset(a, "fp16", int(memory * GB))
    assert check(a, profile, int(memory * GB)).green and profile.width.high == side


@pytest.mark.parametrize("memory", [8, 12, 24, 80])
@pytest.mark.parametrize(
    "a, sizes",
    [
        (SD15, [(512, 512), (512, 768), (768, 768), (576, 1024)]),
        (SDXL, [(1024, 1024), (896, 1152), (832, 1216), (768, 1344)]),
    ],
)
def test_a_presets_range_takes_the_usual_sizes_doubled_either_way_up(a, sizes, memory):
    _, spec = specs_for(a, preset(a, "fp16", memory * GB), memory * GB)
    assert "batch up to 8" in spec.sizes
    for width, height in sizes:
        assert spec.covers(call_shape(1, 2 * width, 2 * height))
        assert spec.covers(call_shape(1, 2 * height, 2 * width))


@pytest.mark.parametrize("in_torch", [(), HEAVY])
@pytest.mark.parametrize("a", [SD15, SDXL])
def test_the_estimate_covers_the_values_that_a_program_holds_and_its_limit_the_largest(a, in_torch):
    shape = Shape(2, 136, 200, 77)
    program = a.program("fp16", Dims(*shape), Forms(in_torch))
    sizes = {value.index: math.prod(value.shape) for value in program.values}
    alive, peak = set(), 0
    for step in program.steps:
        alive.update(step.outputs)
        peak = max(peak, sum(map(sizes.get, alive)))
        alive.difference_update(step.last_reader_of)
    assert 2 * peak < a.scratch_bytes("fp16", shape)
    rows = a.most_rows("fp16", shape._replace(rows=1000), None)
    assert 0.8 < max(sizes.values()) / 2 * rows / 2**31 < 1


def test_values_as_people_type_them():
    assert {parse_ends(t) for t in ("512-896", " 512 – 896 ", "512..896", "\uff1512-896")} == {
        (512, 896)
    }
    assert {parse_size(t) for t in ("512x768", "512 X 768", "512×768", "512*768")} == {(512, 768)}
    assert {parse_memory(t) for t in ("8GB", "8 gb", "8", "8.0G", "8,0 GiB", "8192MB")} == {8 * GB}
    for parse, text in (
        (parse_ends, "1,024"),
        (parse_size, "big"),
        (parse_memory, "8192"),
        (parse_memory, "8 MB"),
    ):
        with pytest.raises(ProfileError, match="Write"):
            parse(text)


def test_int8s_weights_count_on_top_of_the_hosts():
    profile = preset(SDXL, "fp16", 8 * GB)
    exact, int8 = (
        check(SDXL, profile, 24 * GB, Footprint(precision)) for precision in ("automatic", "int8")
    )
    assert 2.5 * GB < int8.memory - exact.memory < 2.7 * GB and "of it for INT8" in int8.message
    assert check(SDXL, profile, 9 * GB).green
    fixes = (red := check(SDXL, profile, 9 * GB, Footprint("int8"))).fixes
    assert not red.green and fixes
    assert all(check(SDXL, fix.profile, 9 * GB, Footprint("int8")).green for fix in fixes)
    assert "another precision than INT8" in check(SDXL, profile, 8 * GB, Footprint("int8")).message


@pytest.mark.parametrize("share, memory", [(0.5, 5), (0.2, 4)])
def test_fp8_and_offloaded_weights_let_sdxl_fit_a_small_card(share, memory):
    whole = check(SDXL, preset(SDXL, "fp16", memory * GB), memory * GB)
    assert not whole.green and "FP8 weights, --lowvram" in whole.message
    footprint = Footprint("int8", share)  # which such weights never have
    profile = preset(SDXL, "fp16", memory * GB, footprint)
    result = check(SDXL, profile, memory * GB, footprint)
    assert result.green and "INT8" not in result.message and profile.width.high >= 1536
