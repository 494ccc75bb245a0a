"""The tab's controls, and the places that the browser code fills."""

from typing import Any

import gradio as gr

from ...profiles.profile import BOUNDS, CHUNK_TOKENS, LATENT_SCALE
from ..host import checkpoints, settings
from ..report import report
from . import live
from .form import ENDS, PROGRAM, PYTHON
from .markup import note, tag

_SLIDERS = {  # the label, the step and the first values, which a checkpoint's preset replaces
    "batch": ("batch size", 1, (1, 1, 8)),
    "width": ("width", LATENT_SCALE, (256, 512, 2048)),
    "height": ("height", LATENT_SCALE, (256, 512, 2048)),
    "tokens": ("prompt tokens", CHUNK_TOKENS, (75, 75, 750)),
}


def _live(*names: str) -> None:
    for name in names:
        gr.HTML(tag("div", data_trt=name), elem_classes="trt-live")


def _action(label: str, name: str, **more: Any) -> None:
    """A button that the browser code passes on to live.py."""
    gr.Button(label, elem_id=f"trt_ext_{name}", elem_classes="trt-action", **more)


def _control(name: str) -> dict[str, Any]:
    """For one that the browser code reads. Gradio would lock it, as no event of its own does."""
    return {"elem_id": f"trt_ext_{name}", "interactive": True}


def _profile_section() -> None:
    with gr.Accordion("Profile and builder", open=False, elem_id="trt_ext_profile"):
        gr.Checkbox(
            label="Use these sliders instead of the preset",
            info="Moving a slider ticks this box. Prefer the size that you use most.",
            **_control("custom"),
        )
        for name, (label, step, values) in _SLIDERS.items():
            with gr.Row():
                for end, value in zip(ENDS, values, strict=True):
                    more = {"label": f"{end.title()} {label}", **_control(f"{name}_{end}")}
                    gr.Slider(*BOUNDS[name], value, step=step, **more)
        with gr.Row(equal_height=True):
            gr.Radio([PYTHON, PROGRAM], value=PYTHON, label="Builder", **_control("builder"))
            if settings.may_name_programs():
                gr.Textbox(label="Extra arguments for the program", **_control("arguments"))
            _action("Show command", "show_command")


def _compare_section() -> None:
    with gr.Accordion("Compare on my model", open=False, elem_id="trt_ext_comparing"):
        text = (
            "Makes one picture in torch and in each way that TensorRT can, and shows them with "
            "their times. The size, steps, sampler and negative prompt are those in txt2img."
        )
        gr.HTML(tag("p", text))
        with gr.Row(equal_height=True):
            for name, scale in (("prompt", 4), ("seed", 1)):
                more = {"placeholder": "as in txt2img", "scale": scale, **_control(name)}
                gr.Textbox(label=name.title(), **more)
            _action("Compare", "compare")


def _folder_section() -> None:
    with gr.Accordion("Many checkpoints, and ONNX files", open=False, elem_id="trt_ext_many"):
        gr.HTML(tag("p", "Nothing is loaded, and each architecture is built only once."))
        _action("Convert the whole models folder", "convert_all")
        with gr.Row(equal_height=True):
            names, more = list(checkpoints.listed()), _control("selection")
            selection = gr.Dropdown(names, multiselect=True, label="Selection", scale=5, **more)
            refresh = gr.Button("Refresh the list")
        with gr.Row():
            _action("Convert the selection", "convert_some")
            _action("Save the selection as ONNX", "export_some")
            _action("Save the chosen checkpoint as ONNX", "export")
    refresh.click(lambda: gr.update(choices=checkpoints.refresh()), None, selection, queue=False)


def _log_section() -> None:
    with gr.Accordion("Log and bug report", open=False, elem_id="trt_ext_log"):
        _live("log")
        make = gr.Button("Make a report to paste into a bug report", elem_id="trt_ext_doctor")
        text = gr.Textbox(label="Report", lines=3, show_copy_button=True, elem_id="trt_ext_report")
    make.click(report, None, text, queue=False)


def make_notice(text: str) -> Any:
    """The whole tab, in a program where the extension stays off."""
    with gr.Blocks(analytics_enabled=False) as tab:
        gr.HTML(note("plain", text))
    return tab


def make_tab() -> Any:
    with gr.Blocks(analytics_enabled=False) as tab:
        _live("connection", "checkpoint")
        with gr.Row():
            _action("Convert", "convert", variant="primary", scale=3)
            _action("Cancel", "cancel")
        _live("validator", "reply", "job", "rows", "result")
        _profile_section()
        _compare_section()
        _folder_section()
        gr.HTML(tag("h3", "Profiles"))
        _live("route", "engines")
        _log_section()
        text = gr.Textbox(visible=False)
        gr.Button(visible=False).click(live.answer, text, text, queue=False, api_name="trt_ext")

    for block in tab.blocks.values():
        block.do_not_save_to_config = True  # or ui-config.json would freeze today's values
    return tab
