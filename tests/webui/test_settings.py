"""The options API saves any value, so each is read as a person means it."""

import logging
from types import SimpleNamespace

import pytest

from trt_ext.sampling.host import Options

GB = 2**30


@pytest.fixture
def settings(modules, monkeypatch):
    from trt_ext.webui.host import settings

    monkeypatch.setattr(logging.getLogger("trt_ext"), "propagate", True)
    return settings


@pytest.mark.parametrize(
    "key, spellings, expected",
    [
        ("disk_limit", [3, 3.0, "3", "3 GB", "3gb", "3,0 GiB", "3072MB", "3,072 MB"], {"disk_limit": 3 * GB}),
        ("disk_limit", [0, "0", "0 GB", "off", False], {"disk_limit": 0}),
        ("fast_mode", [1, 0, "1", "off", "False", False, "", None], {}),
        ("fast_mode", [3, 3.0, " 3 ", "on"], {"fast_mode": 3}),
        ("vae", [False, 0, "0", "false", "False", "OFF", "no"], {"vae": False}),
        ("text", ["false"], {"text": False}),
        ("pin", ["false"], {"pin": False}),
        ("pin", [True, 1, "1", "true", "on", "Yes"], {}),
        ("tiles_on_oom", ["false"], {"tiles_on_oom": False}),
        ("tile_size", [512, 512.0, "512", "512 px", "512x512"], {"tile_size": 512}),
        ("tile_overlap", [0, "auto"], {}),
        ("outside", ["tiles always", "Tiles Always", "always"], {"tiles": "always"}),
        ("flavour", ["TensorRT-RTX", "tensorrt-rtx", "RTX"], {"flavour": "rtx"}),
        ("precision", ["INT8", "int8"], {"precision": "int8"}),
        ("precision", ["Automatic", "auto"], {}),
        ("flavour", ["Automatic", "auto"], {}),
    ],
)  # fmt: skip
def test_values_as_people_write_them(modules, settings, caplog, key, spellings, expected):
    for value in spellings:
        modules.shared.opts.data[f"trt_ext_{key}"] = value
        assert settings.options() == settings.options() == Options(**expected), value
    assert not caplog.messages


@pytest.mark.parametrize(
    "key", ["disk_limit", "fast_mode", "vae", "tile_size", "tile_overlap", "outside", "flavour"]
)
def test_an_unusable_value_gives_the_default_and_one_line(modules, settings, caplog, key):
    for value in ("plenty", -1, [2], {"a": 1}, float("nan"), float("inf"), 10**400, "9" * 5000):
        caplog.clear()
        modules.shared.opts.data[f"trt_ext_{key}"] = value
        assert settings.options() == settings.options() == Options()
        (line,) = caplog.messages
        assert f"trt_ext_{key}" in line and "Set it to" in line and len(line) < 250


def test_the_settings_page_gets_values_that_its_controls_can_show(modules, settings, monkeypatch):
    def option_info(default, *arguments, onchange, **more):
        return SimpleNamespace(info=lambda text: onchange)

    opts, on_change = modules.shared.opts, {}
    monkeypatch.setattr(modules.shared, "OptionInfo", option_info, raising=False)
    opts.add_option = on_change.__setitem__
    opts.data["trt_ext_disk_limit"] = "500 MB"
    settings.add_settings()
    opts.data["trt_ext_vae"] = "false"
    on_change["trt_ext_vae"]()
    ours = {key: value for key, value in opts.data.items() if key.startswith("trt_ext")}
    assert ours == {"trt_ext_disk_limit": 500 / 1024, "trt_ext_vae": False}
