"""The setting SD Unet as the extension's switch, and its control on pages that are open."""

import time
from typing import Any

import gradio as gr
from modules import shared

from ...sampling.route import in_torch
from .unet_option import LABEL

PLACE = "Settings → Stable Diffusion → SD Unet"
OFF = in_torch("TensorRT is switched off", f'Choose "Automatic" in {PLACE}.')

switched_at = 0.0  # when `switch_on` last changed the setting


def is_on(choice: str) -> bool:
    return choice in ("Automatic", LABEL)


def override(p: Any, is_on: bool) -> None:
    """For one job. Its copies share the old overrides."""
    # After the job, the WebUI puts back only those settings that have a saved value.
    shared.opts.data.setdefault("sd_unet", shared.opts.sd_unet)
    p.override_settings = {**p.override_settings, "sd_unet": LABEL if is_on else "None"}


def switch_on() -> str:
    """Someone who converts wants the engines used. Returns what to tell them, if it changed."""
    global switched_at
    if is_on(before := shared.opts.sd_unet):
        return ""
    try:
        shared.opts.set("sd_unet", "Automatic")
        shared.opts.save(shared.config_filename)
    except AssertionError:  # the settings are frozen
        return ""
    switched_at = time.time()
    return f'{PLACE} was changed from "{before}" to "Automatic", which switches TensorRT on.'


def follow_the_setting(component: Any, **_: Any) -> None:
    """Gives the setting's control a hidden button that updates it, for the browser code to press.
    "Apply settings" would otherwise save the old choice again."""
    is_building = gr.context.Context.root_block is not None  # Gradio 4 remakes it at updates
    if is_building and getattr(component, "elem_id", None) == "setting_sd_unet":
        button = gr.Button(visible=False, elem_classes="trt-follow-sd-unet")
        button.click(lambda: shared.opts.sd_unet, None, component, queue=False, api_name=False)
