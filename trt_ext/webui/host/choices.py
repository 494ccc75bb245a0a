"""What one request can choose in place of the settings.

The section's controls, the API's arguments, the infotext, pasting and the X/Y/Z axes all follow
from the table here.
"""

import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...profiles.profile import LATENT_SCALE
from ...sampling.host import Options
from ...sampling.route import Kind, Route
from ...sampling.tiles import Tiling
from . import setting_values as values
from . import settings
from .unet_option import LABEL

AS_IN_SETTINGS = "as in Settings"
FAST_MODES = range(2, settings.MOST_FAST_MODE + 1)
_TILES = {"off": "never", "hires fix and img2img": "upscaling", "always": "always"}


@dataclass(frozen=True)
class Choice:
    name: str  # in `Options`, and in the API
    setting: str
    label: str
    offered: tuple[str, ...]
    read: Callable[[object], Any]  # raises ValueError, whose message says what to send
    # Its entry in the infotext of a picture with these routes, if it changed that picture.
    recorded: Callable[[Sequence[Route], Options], str | None]
    plain: str  # for a picture whose infotext has no entry
    is_open: bool = False  # it takes other values than those offered
    in_routes: str = ""  # a pattern that finds it among the routes, for want of an entry

    @property
    def key(self) -> str:
        return f"{LABEL} {self.label.lower()}"

    def text(self, value: object) -> str:
        """For a value of its field."""
        offered = (each for each in self.offered if self.read(each) == value)
        return next(offered, _sides(*value) if isinstance(value, tuple) else str(value))

    def pasted(self, infotext: Mapping[str, Any]) -> str | None:
        """The control's value that gives this picture again. None leaves it as it is."""
        if "Steps" not in infotext:  # only a prompt was pasted
            return None
        found = self.in_routes and re.search(self.in_routes, str(infotext.get(LABEL, "")))
        try:
            value = self.read(infotext.get(self.key, found[1] if found else self.plain))
        except ValueError:  # the infotext does not say
            return AS_IN_SETTINGS
        is_usual = value == getattr(settings.saved(), self.name)  # so it can go on following them
        return AS_IN_SETTINGS if is_usual else self.text(value)


def _sides(*sides: int) -> str:
    return "×".join(map(str, dict.fromkeys(sides)))  # the WebUI would split "512x768" in two


def _one_of(labels: Mapping[str, str]) -> Callable[[object], str]:
    return lambda value: labels[values.choice(labels, value)]


def _precision(routes: Sequence[Route], options: Options) -> str | None:
    kinds = {route.kind for route in routes}
    if all(kind.is_extra or kind is Kind.TORCH for kind in kinds):
        return None
    if Kind.INT8 in kinds:
        return "INT8"
    if Kind.FP16_SUMS not in kinds:
        return "Exact"
    return "fp16 sums" if options.precision == "fp16 sums" else "Automatic"  # which has fewer


def _of_tiles(
    write: Callable[[Tiling, Options], str],
) -> Callable[[Sequence[Route], Options], str | None]:
    def recorded(routes: Sequence[Route], options: Options) -> str | None:
        texts = {write(route.tiling, options) for route in routes if route.tiling}
        return "automatic" if len(texts) > 1 else next(iter(texts), None)  # a refiner's may differ

    return recorded


def _tile_mode(_: Tiling, options: Options) -> str:
    return _BY_NAME["tiles"].text(options.tiles)


def _tile_size(tiling: Tiling, _: Options) -> str:
    return _sides(tiling.width * LATENT_SCALE, tiling.height * LATENT_SCALE)


# In the order of the API's arguments, so a new one goes last.
CHOICES = (
    Choice(
        "precision",
        "trt_ext_precision",
        "Precision",
        (*settings.PRECISIONS,),
        _one_of(settings.PRECISIONS),
        _precision,
        plain="Automatic",
    ),
    Choice(
        "fast_mode",
        "trt_ext_fast_mode",
        "Fast mode",
        ("off", *map(str, FAST_MODES)),
        values.interval,
        lambda routes, options: None,
        plain="off",
        is_open=True,
        in_routes=r"\bfast mode (\d+)",
    ),
    Choice(
        "tiles",
        "trt_ext_outside",
        "Tiles",
        (*_TILES,),
        _one_of(_TILES | settings.TILES),
        _of_tiles(_tile_mode),
        plain="off",
        in_routes=r"\b(tiled)\b",  # which does not say how they were chosen
    ),
    Choice(
        "tile_size",
        "trt_ext_tile_size",
        "Tile size",
        ("automatic", "512", "768", "1024"),
        values.tile_sides,
        _of_tiles(_tile_size),
        plain=AS_IN_SETTINGS,
        is_open=True,
    ),
    Choice(
        "tile_overlap",
        "trt_ext_tile_overlap",
        "Tile overlap",
        ("automatic", "64", "128", "256"),
        values.pixels,
        _of_tiles(lambda tiling, _: str(tiling.overlap * LATENT_SCALE)),
        plain=AS_IN_SETTINGS,
        is_open=True,
    ),
)
_BY_NAME = {name: choice for choice in CHOICES for name in (choice.name, choice.setting)}


def by_name(arguments: Sequence[Any]) -> dict[str, Any]:
    """From a script's arguments: the controls' values in order, or one object with their names."""
    named, first = {}, arguments[0] if arguments else None
    if isinstance(first, dict):
        named, arguments = first, [None, *arguments[1:]]
    return {choice.name: value for choice, value in zip(CHOICES, arguments, strict=False)} | named


def read(given: Mapping[str, Any], overridden: Iterable[str] = ()) -> tuple[dict[str, Any], str]:
    """The fields of `Options` that these values change, and what is wrong with any of them.
    A setting that the request overrides is left to that."""
    chosen, complaints = {}, []
    for name, value in given.items():
        if not (choice := _BY_NAME.get(name)):
            names = ", ".join(choice.name for choice in CHOICES)
            complaints.append(f"There is no choice {reprlib.repr(name)}. Use {names}.")
        elif value not in (None, "", AS_IN_SETTINGS) and choice.setting not in overridden:
            try:
                chosen[choice.name] = choice.read(value)
            except ValueError as cure:
                complaints.append(f"{choice.label} cannot be {reprlib.repr(value)}. Use {cure}.")
    return chosen, " ".join(complaints)


def asked(options: Options) -> dict[str, str]:
    """The infotext's entries until the picture is made. The WebUI saves that early infotext for
    the ↙ button, and with the picture from before hires fix."""
    default, saved = vars(Options()), vars(settings.saved())
    return {
        choice.key: choice.text(value)
        for choice in CHOICES
        if {value := vars(options)[choice.name]} != {default[choice.name], saved[choice.name]}
    }


def entries(routes: Sequence[Route], options: Options) -> dict[str, str]:
    """Those of the finished picture: what its choices came to."""
    return {choice.key: text for choice in CHOICES if (text := choice.recorded(routes, options))}
