"""Reads a setting's value as a person would write it. The options API saves whatever it is sent.

Each function returns the value as the setting's control holds it, or raises ValueError, whose
message says what to send.
"""

import contextlib
import re
from collections.abc import Mapping

from ...profiles.profile import parse_bytes

SUGGESTED_FAST_MODE = 3
SMALLEST_TILE = 64
_LARGEST = 2**20  # keeps out infinity, and numbers that overflow later

_ON = {"true", "on", "yes", "y", "enable", "enabled"}
_OFF = {"false", "off", "no", "n", "disable", "disabled", "none"}
_AUTOMATIC = {"auto", "automatic", "default"}


def _word(value: object) -> str:
    return str(value).strip().lower()


def _whole_number(word: str, cure: str) -> int:
    with contextlib.suppress(ValueError):
        if 0 <= (number := float(word)) <= _LARGEST and number.is_integer():
            return int(number)
    raise ValueError(cure)


def switch(value: object) -> bool:
    if (word := _word(value)) in _ON or word in _OFF:
        return word in _ON
    return bool(_whole_number(word, "true or false"))


def interval(value: object) -> int:
    if (word := _word(value)) in _ON or word in _OFF:
        return SUGGESTED_FAST_MODE if word in _ON else 1
    return max(_whole_number(word, f"1 for off, or a number such as {SUGGESTED_FAST_MODE}"), 1)


def pixels(value: object) -> int:
    if (word := _word(value)) in _AUTOMATIC or word in _OFF:
        return 0
    match = re.fullmatch(r"(\d+)(?:\s*[x×*]\s*\1)?\s*(?:px|pixels?)?", word)  # also a square
    return _whole_number(match[1] if match else word, "a number of pixels, or 0 for automatic")


def tile_size(value: object) -> int:
    if 0 < (size := pixels(value)) < SMALLEST_TILE:
        raise ValueError(f"{SMALLEST_TILE} pixels or more, or 0 for automatic")
    return size


def tile_sides(value: object) -> int | tuple[int, int]:
    """Also a width and a height that differ, as those preferred at conversion may."""
    match = re.fullmatch(r"(\d+)\s*[x×*]\s*(\d+)", _word(value))
    if match and match[1] != match[2]:
        return tile_size(match[1]), tile_size(match[2])
    return tile_size(value)


def gigabytes(value: object) -> float:
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= _LARGEST:
        return float(value)
    amount = 0 if (word := _word(value)) in _OFF else parse_bytes(word)
    if amount is None or amount > _LARGEST * 2**30:
        raise ValueError('a number of gigabytes, or an amount such as "500 MB"')
    return amount / 2**30


def choice(labels: Mapping[str, str | None], value: object) -> str:
    """One of the labels, given as itself in any case or by what it stands for."""
    word = _word(value)
    for label, meaning in labels.items():
        if word in (label.lower(), meaning) or {word, label.lower()} <= _AUTOMATIC:
            return label
    raise ValueError("one of " + ", ".join(f'"{label}"' for label in labels))


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("a text")
    return value
