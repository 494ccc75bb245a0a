"""The tab's controls, as the browser code sends them to the validator and to every button."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...building.trtexec import Trtexec
from ...errors import CheckpointError
from ...networks.unet import Architecture
from ...profiles.limits import Check, Fix
from ...profiles.profile import BOUNDS, Profile, Range
from .. import machine
from ..compare import Scene
from ..host import checkpoints

PYTHON, PROGRAM = "Python (built in)", "trtexec / tensorrt_rtx"
ENDS = ("minimum", "preferred", "maximum")


def giving_way(values: Range, moved: str) -> Range:
    """In order, with the value at the end that was moved as it is."""
    low, preferred, high = values
    if moved == "preferred":
        return Range(min(low, preferred), preferred, max(high, preferred))
    if moved == "minimum":
        return values.within(low, max(low, high))
    return values.within(min(low, high), high)


@dataclass(frozen=True)
class Form:
    sliders: Mapping[str, Sequence[float]] | None = None  # None leaves each architecture its preset
    moved: Mapping[str, str] = field(default_factory=dict)  # each range's end that was moved last
    builder: str = PYTHON
    arguments: str = ""
    selection: Sequence[str] = ()
    scene: Mapping[str, Any] = field(default_factory=dict)

    @property
    def by_program(self) -> bool:
        return self.builder == PROGRAM

    def adjust(self, preset: Profile) -> Profile:
        if not self.sliders:
            return preset
        return preset.changed(**{name: Range(*map(int, self.sliders[name])) for name in BOUNDS})

    def check(self, architecture: Architecture, profile: Profile) -> Check:
        """Where sliders are out of order, the fix keeps the last one moved and moves the others."""
        result = machine.check_profile(architecture, profile)
        ranges = profile.ranges().items()
        ordered = profile.changed(**{k: giving_way(v, self.moved.get(k, "")) for k, v in ranges})
        if ordered == profile:
            return result
        cause = result.message.removesuffix(" ".join(fix.label for fix in result.fixes))
        changes = (
            f"{k} {v}, preferring {v.preferred}"
            for k, v in ordered.ranges().items()
            if (k, v) not in ranges
        )
        mended = machine.check_profile(architecture, ordered)
        fixes = (Fix("; ".join(changes), ordered),) if mended.green else mended.fixes
        return dataclasses.replace(result, message=cause, fixes=fixes)

    def program(self) -> Trtexec | None:
        return machine.program(self.arguments) if self.by_program else None

    def selected(self) -> dict[Path, str]:
        if not self.selection:
            raise CheckpointError("No checkpoint is selected. Pick some in the list.")
        return checkpoints.named(self.selection)

    def to_compare(self) -> Scene:
        numbers = {name: int(self.scene[name]) for name in ("seed", "width", "height", "steps")}
        return Scene(**{**self.scene, **numbers})
