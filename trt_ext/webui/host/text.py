"""Leads the layers of the WebUI's two kinds of text encoder to the hook."""

from typing import Any

from modules import processing
from torch import Tensor, nn

from ...sampling.hook import Forward, Hook


def wrap_transformers_layer(hook: Hook, original: Forward) -> Any:
    def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        match args:
            case (Tensor() as x, None, Tensor() as mask) if not any(kwargs.values()):
                return (hook.text(layer, x, mask, lambda: original(layer, *args)[0]),)
        return original(layer, *args, **kwargs)

    return forward


def wrap_open_clip_layer(hook: Hook, original: Forward) -> Forward:
    def forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        def plain() -> Tensor:
            return original(layer, x, *args, **kwargs)

        mask = kwargs.get("attn_mask")
        if args or len(kwargs) != 1 or mask is None or layer.attn.batch_first:
            return plain()
        rows_first = hook.text(layer, x.transpose(0, 1), mask, lambda: plain().transpose(0, 1))
        return rows_first.transpose(0, 1)

    return forward


def forget_prompts() -> None:
    """The WebUI keeps the last prompts as they were encoded, which may have been on an engine."""
    job = processing.StableDiffusionProcessingTxt2Img
    for cache in (job.cached_c, job.cached_uc, job.cached_hr_c, job.cached_hr_uc):
        cache[0] = None
