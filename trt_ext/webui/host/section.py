"""The TensorRT section of txt2img and img2img, which is also the API's always-on script."""

import logging
from typing import Any

import gradio as gr

from . import choices, settings
from .choices import AS_IN_SETTINGS, CHOICES
from .infotext import Infotext
from .unet_option import LABEL

log = logging.getLogger(__name__)


def insist(p: Any, **given: Any) -> None:
    """Makes choices for a job that go before those of its section and of its overrides."""
    p.trt_ext_choices = getattr(p, "trt_ext_choices", {}) | given  # its copies share the old one


class Section(Infotext):
    section = "dimensions"  # under the size, on which the badge depends

    def ui(self, is_img2img: bool) -> list[Any]:
        """The browser code puts the badge into the heading. The API keeps the controls' first
        values as its defaults, so those must mean the settings, and not be a copy of them."""
        prefix = f"{'img2img' if is_img2img else 'txt2img'}_trt_ext"
        box = gr.Accordion(LABEL, open=False, elem_id=prefix, elem_classes="trt-section")
        with box, gr.Row(elem_classes="trt-choices"):
            controls = [
                gr.Dropdown(
                    [AS_IN_SETTINGS, *choice.offered],
                    value=AS_IN_SETTINGS,
                    label=choice.label,
                    allow_custom_value=choice.is_open,
                    min_width=170,
                    elem_id=f"{prefix}_{choice.name}",
                )
                for choice in CHOICES
            ]
        for control in controls:
            control.do_not_save_to_config = True
        self.paste_field_names = [choice.pasted for choice in CHOICES]  # for "Send to img2img"
        self.infotext_fields = list(zip(controls, self.paste_field_names, strict=True))
        return controls

    def before_process(self, p: Any, *args: Any) -> None:
        chosen, complaint = choices.read(choices.by_name(args), p.override_settings)
        settings.choose(chosen | choices.read(getattr(p, "trt_ext_choices", {}))[0])
        if complaint:  # the WebUI would only print an error, and go on
            log.warning("%s", complaint)
            p.comment(f"{LABEL}: {complaint}")
