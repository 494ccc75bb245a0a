"""What the user has converted, or what was pinned for them: a network and the calls it takes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..networks.network import Network
from ..networks.serialise import from_json, to_json
from ..program.shapes import Dims, Precision, Shape
from .profile import Range, prompt_tokens, size_text

PYTHON = ("python",)


@dataclass(frozen=True)
class Spec:
    network: Network
    precision: Precision
    low: Shape
    best: Shape
    high: Shape
    builder: tuple[str, ...] = PYTHON  # or "trtexec" and its extra arguments
    seamless: bool = False

    @property
    def pinned(self) -> bool:
        return self.low == self.high

    @property
    def kind(self) -> str:
        return "pinned" if self.pinned else "range"

    @cached_property
    def dims(self) -> Dims:
        if not self.pinned:
            return self.network.range_dims(self.best, self.high)
        return Dims(*self.best[:3]) if self.network.has_profiles else Dims(*self.best)

    def covers(self, shape: Shape) -> bool:
        """Whether it takes this size and prompt length. Any number of rows can be made to fit."""
        return all(self.low[axis] <= shape[axis] <= self.high[axis] for axis in (1, 2, 3))

    @property
    def sizes(self) -> str:
        low, high = self.low, self.high
        if not high.pixels:
            return f"{prompt_tokens(high.tokens)} tokens"
        if self.network.takes_tiles:
            return f"tiles of {high.width}×{high.height}"
        text = size_text(low) if low[1:3] == high[1:3] else f"{size_text(low)} to {size_text(high)}"
        if high.rows % 2 == 0:
            text += f", batch {'' if self.pinned else 'up to '}{high.rows // 2}"
        elif high.tokens:
            text += f", {high.rows} of a batch's prompts at a time"
        tokens = Range(prompt_tokens(low.tokens), 0, prompt_tokens(high.tokens))
        text += f", {tokens} tokens" if high.tokens else ""
        return f"{text}, seamless" if self.seamless else text

    def __str__(self) -> str:
        return f"{self.network.title}, {self.kind}, {self.sizes}, {self.precision}"

    def to_json(self) -> dict[str, Any]:
        return {
            "network": to_json(self.network),
            "precision": self.precision,
            "shapes": [self.low, self.best, self.high],
            "builder": self.builder,
            "seamless": self.seamless,
        }

    @staticmethod
    def from_json(data: dict[str, Any]) -> Spec:
        low, best, high = (Shape(*shape) for shape in data["shapes"])
        network, seamless = from_json(data["network"]), data.get("seamless", False)
        return Spec(network, data["precision"], low, best, high, tuple(data["builder"]), seamless)


def pinned_spec(
    network: Network, precision: Precision, shape: Shape, seamless: bool = False
) -> Spec:
    return Spec(network, precision, shape, shape, shape, seamless=seamless)
