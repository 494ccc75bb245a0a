"""Puts the host's ESRGAN and Real-ESRGAN upscalers on engines, with its own tiles and blending."""

import os
from collections.abc import Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
import tqdm
from modules import images, shared
from PIL import Image
from torch import Tensor

from ...patches.wrapping import Place
from ...sampling.hook import Hook
from ...sampling.pictures import paste, shrink
from ...sampling.route import SWITCHED_OFF, Kind, Route
from ...sampling.upscalers import OTHER_KIND, Enlarge
from . import settings
from .adapter import Function, Wrap
from .unet_option import is_chosen

MOST_PIXELS_ON_CARD = 2**26  # a larger picture is put together in RAM
_MODULES = ("modules.esrgan_model", "modules.realesrgan_model", "modules.compact_model")

# While one of these modules' upscalers is at work, the width and height that it is to reach.
_goal: ContextVar[tuple[int, int] | None] = ContextVar("goal", default=None)


def _wrap_upscale(hook: Hook, original: Function) -> Function:
    def upscale(upscaler: Any, img: Image.Image, scale: float, *args: Any, **kwargs: Any) -> Any:
        goal = None
        if not is_chosen():
            hook.upscalers.forget()
        elif not settings.options().upscalers:
            hook.upscalers.forget()
            hook.left_to_torch[Kind.UPSCALER] = SWITCHED_OFF
        elif type(upscaler).do_upscale.__module__ in _MODULES:
            goal = int(img.width * scale // 8 * 8), int(img.height * scale // 8 * 8)
        elif type(upscaler).__module__ != "modules.upscaler":  # which has those without a network
            hook.left_to_torch[Kind.UPSCALER] = OTHER_KIND
        token = _goal.set(goal)
        try:
            return original(upscaler, img, scale, *args, **kwargs)
        finally:
            _goal.reset(token)

    return upscale


def _wrap_loader(hook: Hook, original: Function) -> Function:
    """The host would read the file and make its module anew for each picture."""

    def load_spandrel_model(path: str, *args: Any, **kwargs: Any) -> Any:
        def read() -> tuple[Any, Any]:
            return (model := original(path, *args, **kwargs)), model.model

        if not _goal.get():
            return original(path, *args, **kwargs)
        file = os.stat(path)
        key = str(path), file.st_size, file.st_mtime_ns, file.st_ctime_ns, repr((args, kwargs))
        return hook.upscalers.load(key, read)

    return load_spandrel_model


def _wrap_tiling(hook: Hook, original: Function) -> Function:
    def upscale_with_model(model: Any, img: Image.Image, *args: Any, **options: Any) -> Any:
        plain = partial(original, model, img, *args, **options)
        if not (goal := _goal.get()) or "tile_size" not in options:
            return plain()
        size, overlap = options["tile_size"], options.get("tile_overlap", 0)
        whole = images.Grid([[0, img.height, [[0, img.width, img]]]], *img.size, *img.size, 0)
        grid = images.split_grid(img, size, size, overlap) if size > 0 else whole
        if not grid.tile_count:
            return plain()
        return hook.upscale(model.model, partial(_picture, img, grid, model, goal), plain)

    return upscale_with_model


def _picture(
    img: Image.Image, grid: Any, model: Any, goal: tuple[int, int], enlarge: Enlarge
) -> Image.Image | Route:
    small = [np.asarray(tile.convert("RGB")) for *_, row in grid.tiles for *_, tile in row]
    tiles, scale = enlarge(torch.from_numpy(np.stack(small))), model.scale
    width, height, overlap = scale * grid.image_w, scale * grid.image_h, scale * grid.overlap

    def blank(height: int, device: torch.device | str) -> Tensor:
        return torch.zeros(height, width, 3, dtype=torch.uint8, device=device)

    canvas = blank(height, model.device if width * height <= MOST_PIXELS_ON_CARD else "cpu")
    is_quiet = not shared.opts.enable_upscale_progressbar
    with tqdm.tqdm(total=grid.tile_count, desc="tiled upscale", disable=is_quiet) as bar:
        for y, _, row in grid.tiles:
            line = blank(scale * grid.tile_h, model.device)
            for x, *_ in row:
                if shared.state.interrupted:
                    return img
                if isinstance(tile := next(tiles), Route):
                    return tile
                paste(line, tile, scale * x, overlap, axis=1)
                bar.update()
            paste(canvas, line, scale * y, overlap, axis=0)
    if 0 < goal[0] <= width and 0 < goal[1] <= height:  # the host would do this next, on the CPU
        canvas = shrink(canvas, goal[1], goal[0], model.device)
    return Image.fromarray(canvas.cpu().numpy())


def wraps() -> Mapping[Place, Wrap]:
    """For as long as the extension is loaded, since Extras begins no job. Only reForge has the
    module for compact upscalers."""
    table: dict[Place, Wrap] = {
        Place("modules.upscaler", "Upscaler.upscale"): _wrap_upscale,
        Place("modules.modelloader", "load_spandrel_model"): _wrap_loader,
        **{Place(module, "upscale_with_model"): _wrap_tiling for module in _MODULES},
    }
    return {place: wrap for place, wrap in table.items() if place.exists()}
