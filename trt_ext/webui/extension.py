"""Joins the extension to the WebUI, and takes it out again at "Reload UI"."""

import logging
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, HTTPException
from modules import script_callbacks, sd_unet

from ..patches.wrapping import Wrapping
from .api import PREFIX, add_api
from .host import axes, folders, infotext, settings, switch, unet_option, upscalers
from .report import LAST_ERROR
from .tab.page import make_notice, make_tab


def _follow_the_model(model: Any) -> None:
    """After a switch to another configuration in mid-job, the WebUI activates nothing."""
    if not unet_option.is_active() and sd_unet.get_unet_option() is unet_option.OPTION:
        sd_unet.apply_unet()


def _log_to_console() -> None:
    log = logging.getLogger("trt_ext")
    if not log.handlers:
        log.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("TensorRT: %(message)s"))
        log.setLevel(logging.INFO)
        log.propagate = False
    log.addHandler(LAST_ERROR)


def _add_tab(make: Callable[[], Any]) -> None:
    script_callbacks.on_ui_tabs(lambda: [(make(), unet_option.LABEL, "trt_ext")])


def _stay_off(reason: str) -> None:
    """The console, the tab and the API give the reason. Nothing looks at the host's model."""

    def refuse() -> None:
        raise HTTPException(422, reason)

    def add_refusal(demo: object, app: FastAPI) -> None:
        path = PREFIX + "/{endpoint}"
        app.router.add_api_route(path, refuse, methods=["GET", "POST"], include_in_schema=False)

    logging.getLogger(__name__).warning("%s", reason)
    _add_tab(lambda: make_notice(reason))
    script_callbacks.on_app_started(add_refusal)


def register() -> None:
    _log_to_console()
    script_callbacks.on_ui_settings(settings.add_settings)  # a request may name them in any host
    if reason := unet_option.missing_from_host():
        _stay_off(reason)
        return
    folders.prepare(unet_option.host().models_folder())
    _add_tab(make_tab)
    script_callbacks.on_app_started(add_api)
    script_callbacks.on_before_ui(axes.add_axes)
    script_callbacks.on_after_component(switch.follow_the_setting)
    wrapping = Wrapping()
    wrapping.add_all(unet_option.WHILE_LOADED, unet_option.hook())
    wrapping.add_all(upscalers.wraps(), unet_option.hook())

    def unload() -> None:
        unet_option.deactivate()
        unet_option.hook().close()  # an upscaler uses it without making it active
        wrapping.undo()

    script_callbacks.on_list_unets(lambda options: options.append(unet_option.OPTION))
    script_callbacks.on_model_loaded(_follow_the_model)
    script_callbacks.on_cfg_denoiser(infotext.on_step)
    script_callbacks.on_script_unloaded(unload)
