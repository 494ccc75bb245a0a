"""The profile that suits an architecture and a card, and the specs that it is stored as."""

import dataclasses
from collections.abc import Mapping

from ..networks.unet import Architecture
from ..program.shapes import Precision
from .limits import WHOLE, Footprint, check
from .profile import Profile, Range, call_shape
from .spec import PYTHON, Spec

# Up to twice the longest usual side: 1024 for SD 1 and SD 2, and for SDXL the 1344 of 768×1344.
_SD1_SIZES, _SDXL_SIZES = Range(256, 512, 2048), Range(512, 1024, 2688)
_SIZES = {"SD 2": Range(256, 768, 2048), "SDXL": _SDXL_SIZES, "SDXL refiner": _SDXL_SIZES}


def preset(
    a: Architecture, precision: Precision, memory: int | None, footprint: Footprint = WHOLE
) -> Profile:
    """From half the native size to a doubling hires pass, as far as the card allows."""
    sizes = _SIZES.get(a.family, _SD1_SIZES)
    profile = Profile(Range(1, 1, 8), sizes, sizes, Range(75, 75, 750), precision)
    fixes = check(a, profile, memory, footprint).fixes
    return fixes[0].profile if fixes else profile


def customised(
    profile: Profile, ends: Mapping[str, tuple[int, int]], prefer: tuple[int, int] | None
) -> Profile:
    """A preset with the ranges and the preferred size that the user gave."""
    ranges = profile.ranges()
    for name, size in zip(("width", "height"), prefer or (), strict=False):
        ranges[name] = Range(min(ranges[name].low, size), size, max(ranges[name].high, size))
    for name, (low, high) in ends.items():
        chosen = prefer and name in ("width", "height")
        kept = Range(low, ranges[name].preferred, high)
        ranges[name] = kept if chosen else kept.within(low, high)
    return profile.changed(**ranges)


def specs_for(
    a: Architecture, profile: Profile, memory: int | None, builder: tuple[str, ...] = PYTHON
) -> list[Spec]:
    """The preferred request, pinned, which serves first, and then the whole range. Its engines
    may take fewer rows at once than its largest batch has."""
    precision = profile.precision
    low, best, high = (call_shape(*ends) for ends in zip(*profile.ranges().values(), strict=True))
    best = best._replace(rows=a.most_rows(precision, best, memory))
    spec = Spec(a, precision, low._replace(rows=1), best, high, builder)
    return [dataclasses.replace(spec, low=best, high=best), spec]
