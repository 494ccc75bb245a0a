"""The range of requests that a user wants served, in the WebUI's own terms."""

import dataclasses
import re
import unicodedata
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import ProfileError
from ..program.shapes import Precision, Shape

LATENT_SCALE = 8
CHUNK_TOKENS, CHUNK_LENGTH = 75, 77  # the WebUI pads each 75 tokens of a prompt to 77
BOUNDS = {"batch": (1, 16), "width": (64, 4096), "height": (64, 4096), "tokens": (75, 750)}
_UNITS = {"m": 2**20, "g": 2**30, "t": 2**40}


class Range(NamedTuple):
    low: int
    preferred: int
    high: int

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}-{self.high}"

    def within(self, low: int, high: int) -> "Range":
        """Other ends, and the preferred value moved only as far as they force it."""
        return Range(low, min(max(self.preferred, low), high), high)


@dataclass(frozen=True)
class Profile:
    batch: Range
    width: Range
    height: Range
    tokens: Range
    precision: Precision = "fp16"

    def __str__(self) -> str:
        return (
            f"batch {self.batch}, width {self.width}, height {self.height}, "
            f"{self.tokens} tokens, {self.precision}"
        )

    def ranges(self) -> dict[str, Range]:
        return {name: getattr(self, name) for name in BOUNDS}

    def changed(self, **ranges: Range) -> "Profile":
        return dataclasses.replace(self, **ranges)  # type: ignore[arg-type]


def call_shape(batch: int, width: int, height: int, tokens: int = CHUNK_TOKENS) -> Shape:
    """The usual call of a request: a row for each picture's prompt, and one for its negative."""
    length = -(-tokens // CHUNK_TOKENS) * CHUNK_LENGTH
    return Shape(2 * batch, height // LATENT_SCALE, width // LATENT_SCALE, length)


def prompt_tokens(length: int) -> int:
    return -(-length // CHUNK_LENGTH) * CHUNK_TOKENS


def size_text(shape: Shape) -> str:
    return f"{shape.width * LATENT_SCALE}×{shape.height * LATENT_SCALE}"


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().lower()


def parse_ends(text: str) -> tuple[int, int]:
    """ "512-896", or one number for both ends."""
    match = re.fullmatch(r"(\d{1,9})(?:\s*(?:[-‐–—−]|\.\.|to)\s*(\d{1,9}))?", _plain(text))
    if not match:
        raise ProfileError(f"{text!r} is not a range. Write one number, or two as in 512-896.")
    return int(match[1]), int(match[2] or match[1])


def parse_size(text: str) -> tuple[int, int]:
    """ "512x768" as width and height, or one number for a square."""
    match = re.fullmatch(r"(\d{1,9})(?:\s*[x×*]\s*(\d{1,9}))?", _plain(text))
    if not match:
        raise ProfileError(f"{text!r} is not a size. Write the width and height as in 512x768.")
    return int(match[1]), int(match[2] or match[1])


def parse_bytes(text: str) -> int | None:
    """ "1.5 GB" or "8,192 MB". Gigabytes are binary however spelled, and are the default unit."""
    match = re.fullmatch(r"([\d.,'\u2019 ]{1,16}?)\s*(?:([mgt])(?:i?b)?)?", _plain(text))
    if not match:
        return None
    number, unit = match[1], match[2] or "g"
    if unit == "m" and re.fullmatch(r"[1-9]\d{0,2}(\D\d{3})+", number):  # thousands, in any style
        number = re.sub(r"\D", "", number)
    if not re.fullmatch(r"\d*[.,]?\d+", number):
        return None
    return int(float(number.replace(",", ".")) * _UNITS[unit])


def parse_memory(text: str) -> int:
    """The bytes of a card's memory. An amount that no card has is a slip in the unit."""
    amount = parse_bytes(text) or 0
    if not 2**28 <= amount <= 2**39:
        raise ProfileError(f"{text!r} is not a card's memory. Write it as in 8GB or 8192MB.")
    return amount
