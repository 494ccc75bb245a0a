"""A test extension for the forks: a request can patch the UNet, as their own extensions do."""

import gradio as gr
from modules import scripts


class Probe(scripts.Script):
    def title(self):
        return "Probe"

    def show(self, is_img2img):
        return scripts.AlwaysVisible

    def ui(self, is_img2img):
        return [gr.Textbox(visible=False)]

    def process_before_every_sampling(self, p, code, **kwargs):
        if code:
            objects = p.sd_model.forge_objects
            exec(code, names := {"unet": objects.unet.clone()})
            objects.unet = names["unet"]
