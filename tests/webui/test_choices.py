"""What a request chooses, what its infotext records, and what pasting that gives."""

import copy
from types import SimpleNamespace as Namespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trt_ext.program.shapes import Shape
from trt_ext.sampling.host import Options
from trt_ext.sampling.planning import Need, plan
from trt_ext.sampling.route import Kind, Route, describe

from ..sampling.test_planning import CARD, SD15, ready

OPTIONS = st.builds(
    Options,
    fast_mode=st.integers(1, 7),
    tiles=st.sampled_from(["never", "upscaling", "always"]),
    tile_size=st.sampled_from([0, 64, 520, 4096, (512, 768)]),
    tile_overlap=st.sampled_from([0, 8, 100, 2000]),
)


@pytest.fixture
def begin(modules):
    """Begins a request as the WebUI does, and returns its options and its comments."""
    from trt_ext.webui.host import section, settings

    def begin(*arguments, overrides=None, **insisted):
        comments = []
        p = Namespace(override_settings=overrides or {}, comment=comments.append)
        modules.shared.state.time_start += 1
        section.insist(p, **insisted)
        section.Section().before_process(p, *arguments)
        modules.shared.opts.data.update(p.override_settings)
        return settings.options(), " ".join(comments)

    return begin


def test_the_settings_are_the_defaults_and_choices_end_with_the_request(modules, begin):
    from trt_ext.webui.host import choices, settings

    modules.shared.opts.set("trt_ext_fast_mode", 2)
    assert begin() == begin(*[choices.AS_IN_SETTINGS] * 5) == (Options(fast_mode=2), "")
    chosen = Options(tiles="always", tile_size=512), ""
    assert begin(None, "off", "always", 512) == chosen
    assert begin({"fast_mode": 1, "trt_ext_outside": "tiles always", "tile_size": "512"}) == chosen
    modules.shared.state.time_start += 1
    assert settings.options() == Options(fast_mode=2)


def test_an_axis_goes_before_an_override_and_that_before_the_section(begin):
    assert begin(None, "2", overrides={"trt_ext_fast_mode": 3})[0].fast_mode == 3
    assert begin(None, "2", overrides={"trt_ext_fast_mode": 3}, fast_mode="4")[0].fast_mode == 4


def test_a_bad_value_is_named_and_the_rest_is_used(begin):
    options, comment = begin({"fast_mode": "very", "tiles": "always", "turbo": 1})
    assert options == Options(tiles="always")
    assert "Fast mode cannot be 'very'. Use 1 for off" in comment and "no choice 'turbo'" in comment


@given(made_with=OPTIONS, saved=OPTIONS, width=st.sampled_from([64, 300]), upscaling=st.booleans())
def test_a_pasted_infotext_gives_the_same_routes(
    modules, begin, made_with, saved, width, upscaling
):
    from trt_ext.webui.host import choices

    def routes(options):
        made = plan(
            Need(SD15, "fp16", CARD, Shape(2, 40, width, 77), upscaling=upscaling), options, ready()
        )
        is_fast = options.fast_mode > 1 and made.route.kind is not Kind.TORCH
        return [made.route, *[Route(Kind.FAST, interval=options.fast_mode)] * is_fast]

    first = routes(made_with)
    entries = {"Steps": "20", "TensorRT": describe(first), **choices.entries(first, made_with)}
    modules.shared.opts.data.update(
        trt_ext_fast_mode=saved.fast_mode,
        trt_ext_outside=saved.tiles,
        trt_ext_tile_overlap=saved.tile_overlap,
    )
    for infotext in (entries, {"Steps": "20", **choices.asked(made_with)}):
        options, comment = begin(*(choice.pasted(infotext) for choice in choices.CHOICES))
        assert routes(options) == first and not comment


@pytest.mark.parametrize(
    "asked, came_to, recorded",
    [
        ("int8", [Kind.PINNED, Kind.INT8, Kind.FP16_SUMS], "int8"),
        ("int8", [Kind.RANGE, Kind.EXACT], "exact"),
        ("fp16 sums", [Kind.PINNED, Kind.FP16_SUMS], "fp16 sums"),
        ("automatic", [Kind.PINNED, Kind.FP16_SUMS], "automatic"),
        ("automatic", [Kind.BLOCKS], "exact"),
        ("int8", [Kind.TORCH, Kind.DECODER], "automatic"),
    ],
)
def test_the_precision_that_ran_comes_back(modules, begin, asked, came_to, recorded):
    from trt_ext.webui.host import choices

    entries = choices.entries(list(map(Route, came_to)), Options(precision=asked))
    modules.shared.opts.set("trt_ext_precision", asked)
    pasted = (choice.pasted({"Steps": "20", **entries}) for choice in choices.CHOICES)
    assert begin(*pasted)[0].precision == recorded


def test_pasting_only_a_prompt_changes_nothing(modules):
    from trt_ext.webui.host.choices import CHOICES

    assert {choice.pasted({"Prompt": "a cat"}) for choice in CHOICES} == {None}


def test_each_cell_of_a_plot_gets_its_own_choices(modules, monkeypatch):
    from trt_ext.webui.host.axes import add_axes

    def axis_option(label, kind, apply, **more):
        return Namespace(label=label, apply=apply, **more)

    grid = Namespace(AxisOption=axis_option, axis_options=[])
    data = [Namespace(path="scripts/xyz_grid.py", module=grid)]
    monkeypatch.setattr(modules.scripts, "scripts_data", data, raising=False)
    add_axes()
    add_axes()
    switch, precision, *_ = grid.axis_options
    assert len(grid.axis_options) == 6
    for axis in grid.axis_options:
        axis.confirm(None, axis.choices())
        with pytest.raises(ValueError, match="cannot be 'much'"):
            axis.confirm(None, ["much"])

    cell = copy.copy(plot := Namespace(override_settings={}))
    switch.apply(cell, "off", [])
    precision.apply(cell, "INT8", [])
    assert (cell.override_settings, cell.trt_ext_choices) == (
        {"sd_unet": "None"},
        {"precision": "INT8"},
    )
    assert vars(plot) == {"override_settings": {}}
