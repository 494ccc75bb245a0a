"""A tensor in a file, known by its description until its values are asked for."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # torch's name for it
    storage: Callable[[], bytes]
    offset: int = 0  # in items
    strides: tuple[int, ...] | None = None

    def load(self) -> torch.Tensor:
        import torch  # reading an architecture must not pay for this import

        flat = torch.frombuffer(bytearray(self.storage()), dtype=getattr(torch, self.dtype))
        if self.strides is None:
            return flat.view(self.shape)
        return flat.as_strided(self.shape, self.strides, self.offset)


def as_sizes(values: object) -> tuple[int, ...]:
    """Sizes from a file's header, or TypeError."""
    if not isinstance(values, list | tuple) or not set(map(type, values)) <= {int}:
        raise TypeError("a shape is not a list of whole numbers")
    return tuple(values)


def read_range(path: Path, start: int, length: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(length)
