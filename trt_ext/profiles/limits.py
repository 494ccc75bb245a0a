"""The one rule that says whether a profile is green or red."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..networks.int8 import int8_bytes
from ..networks.memory import broken_limit
from ..networks.unet import Architecture
from ..program.shapes import ITEM_BYTES, Arithmetic, Precision, Shape
from .profile import BOUNDS, LATENT_SCALE, Profile, Range, call_shape


def gigabytes(size: int) -> str:
    return f"{size / 2**30:.1f}".removesuffix(".0") + " GB"


class Footprint(NamedTuple):
    """What the settings make of a UNet's weights on the card."""

    arithmetic: Arithmetic = "exact"
    share: float = 1.0  # of their full size; less where they are FP8, or kept on the CPU

    def extra_bytes(self, a: Architecture, precision: Precision) -> int:
        """Beyond their full size, so negative where memory is saved. INT8 needs them whole."""
        if self.share < 1:
            return int((self.share - 1) * a.parameters * ITEM_BYTES[precision])
        return int8_bytes(a) if self.arithmetic == "int8" else 0

    def room(self, a: Architecture, precision: Precision, memory: int | None) -> int | None:
        """The memory of a card that leaves as much beside the full weights as this one does."""
        return memory and memory - self.extra_bytes(a, precision)


WHOLE = Footprint()


def _amount(needed: int, extra: int) -> str:
    return gigabytes(needed) + (f" ({gigabytes(extra)} of it for INT8)" if extra > 0 else "")


def excess(
    a: Architecture, precision: Precision, shape: Shape, memory: int | None, extra: int = 0
) -> str | None:
    """The limit that a call of this shape breaks, if any. `extra` is a footprint's bytes."""
    if limit := broken_limit(a.levels, shape):
        return limit
    if memory and (needed := a.memory_bytes(precision, shape) + extra) > memory:
        amount = _amount(needed, extra)
        return f"needs about {amount} of memory, and this card has {gigabytes(memory)}"
    return None


@dataclass(frozen=True)
class Fix:
    label: str
    profile: Profile


@dataclass(frozen=True)
class Check:
    green: bool
    message: str
    memory: int | None = None  # of the more demanding of the two corners
    fixes: tuple[Fix, ...] = ()  # each is green


def _corners(p: Profile) -> tuple[tuple[int, int, int], ...]:
    """Calls between these two are split, so only these must fit."""
    return (p.batch.high, p.width.low, p.height.low), (p.batch.low, p.width.high, p.height.high)


def _too_large(a: Architecture, p: Profile, memory: int | None, extra: int) -> str | None:
    for batch, width, height in _corners(p):
        if cause := excess(a, p.precision, call_shape(batch, width, height), memory, extra):
            return f"{width}×{height} at batch {batch} {cause}."
    return None


def _nonsense(profile: Profile) -> str | None:
    for name, values in profile.ranges().items():
        (low, preferred, high), (least, most) = values, BOUNDS[name]
        if low > high:
            return f"The minimum {name} ({low}) is above the maximum ({high})."
        if low < least or high > most:
            return f"The range of {name} ({values}) must lie within {least}-{most}."
        if not low <= preferred <= high:
            return f"The preferred {name} ({preferred}) is outside the range {values}."
        if name in ("width", "height") and any(value % LATENT_SCALE for value in values):
            return f"Each {name} must be a multiple of {LATENT_SCALE}."
    return None


def _sensible(profile: Profile) -> Profile:
    def mend(name: str, values: Range) -> Range:
        (least, most), step = BOUNDS[name], LATENT_SCALE if name in ("width", "height") else 1
        low, preferred, high = (min(max(value, least), most) // step * step for value in values)
        return Range(min(low, high, preferred), preferred, max(low, high, preferred))

    return profile.changed(**{k: mend(k, values) for k, values in profile.ranges().items()})


def _smaller_batches(p: Profile) -> Iterator[Fix]:
    for high in range(p.batch.high, 0, -1):
        for low in range(min(p.batch.low, high), 0, -1):
            batch = p.batch.within(low, high)
            yield Fix(f"Batch {batch} fits.", p.changed(batch=batch))


def _smaller_sizes(p: Profile) -> Iterator[Fix]:
    longest = max(p.width.high, p.height.high)
    for side in range((longest - 1) // 64 * 64, 0, -64):
        tops = (max(size.high * side // longest // 8 * 8, 64) for size in (p.width, p.height))
        width, height = (
            size.within(min(size.low, top), top)
            for size, top in zip((p.width, p.height), tops, strict=True)
        )
        label = f"Up to {width.high}×{height.high} fits."
        yield Fix(label, p.changed(width=width, height=height))


def _fixes(a: Architecture, profile: Profile, memory: int | None, extra: int) -> tuple[Fix, ...]:
    def first(fixes: Iterator[Fix]) -> Fix | None:
        return next((fix for fix in fixes if not _too_large(a, fix.profile, memory, extra)), None)

    batch, size = first(_smaller_batches(profile)), first(_smaller_sizes(profile))
    if not batch and (both := first(_smaller_sizes(profile.changed(batch=Range(1, 1, 1))))):
        # The batch alone cannot mend it. Offer it with a size, if that gains anything.
        batch = first(_smaller_batches(both.profile.changed(batch=profile.batch)))
        if batch and batch.profile.batch != profile.batch:
            label = f"{both.label.removesuffix('.')} at batch {batch.profile.batch}."
            batch = Fix(label, batch.profile)
        else:
            batch = None
    return tuple(filter(None, (batch, size)))


def check(
    a: Architecture, profile: Profile, memory: int | None, footprint: Footprint = WHOLE
) -> Check:
    """Without `memory`, the card's in bytes, memory is not checked."""
    extra = footprint.extra_bytes(a, profile.precision)
    if cause := _nonsense(profile):
        mended = _sensible(profile)
        fixes = check(a, mended, memory, footprint).fixes or (
            Fix(f"{mended} fits.".capitalize(), mended),
        )
        fixes = tuple(fix for fix in fixes if not _too_large(a, fix.profile, memory, extra))
        return Check(False, " ".join([cause, *(fix.label for fix in fixes)]), None, fixes)
    needed = extra + max(
        a.memory_bytes(profile.precision, call_shape(*c)) for c in _corners(profile)
    )
    if cause := _too_large(a, profile, memory, extra):
        fixes = _fixes(a, profile, memory, extra)
        smaller = (
            "another precision than INT8"
            if extra > 0
            else "FP8 weights, --lowvram or a smaller model"
        )
        cures = [fix.label for fix in fixes] or [f"The weights leave no room: use {smaller}."]
        return Check(False, " ".join([cause, *cures]), needed, fixes)
    card = f"of this card's {gigabytes(memory)}" if memory else "(the card was not checked)"
    return Check(True, f"This profile needs up to {_amount(needed, extra)} {card}.", needed)
