"""What a worker is asked to build."""

from dataclasses import dataclass
from pathlib import Path

from ..backends.toolchain import Toolchain
from ..program.program import Piece
from .trtexec import Trtexec


@dataclass(frozen=True)
class Order:
    piece: Piece
    toolchain: Toolchain
    program: Trtexec | None  # without one, the Python builder
    target: Path
