"""All that an engine is built from, and the key that follows from it."""

import hashlib
from dataclasses import dataclass, replace
from functools import lru_cache

from ..backends.toolchain import Toolchain
from ..networks.network import Traceable
from ..profiles.spec import PYTHON, Spec
from ..program import REVISION
from ..program.program import Piece, Program
from ..program.shapes import Dims, Precision
from ..program.tracer import HEAVY, Forms, Heavy


@dataclass(frozen=True)
class Reduction:
    """Where a pinned UNet's arithmetic is less than exact."""

    half_sums: tuple[Heavy, ...] = ()  # the work that sums in fp16
    int8: frozenset[str] = frozenset()  # the layers that multiply in INT8
    exact_pieces: frozenset[Piece] = frozenset()  # which sum in fp32 all the same


EXACT = Reduction()


@dataclass(frozen=True)
class Recipe:
    """How the engines of a spec are made on one machine."""

    toolchain: Toolchain
    builder: tuple[str, ...] = PYTHON
    in_torch: tuple[Heavy, ...] = ()  # what this card does faster in torch
    revision: int = REVISION
    half_sums: tuple[Heavy, ...] = ()  # what this card does clearly faster with fp16 sums

    def forms(self, spec: Spec, reduction: Reduction = EXACT) -> Forms:
        in_torch = set(self.in_torch).difference(reduction.half_sums)  # torch sums in fp32
        if self.toolchain.is_tensorrt and not spec.pinned:
            # TensorRT-RTX compiles these anew for each shape, which a request would wait for.
            in_torch |= {"convolutions", "products"}
        # Only fp16 has inaccurate sums in TensorRT, whose plain convolutions are the faster ones.
        mirrored = spec.precision == "fp16" or not self.toolchain.is_tensorrt
        forms = Forms(tuple(kind for kind in HEAVY if kind in in_torch), mirrored, spec.seamless)
        half_sums = reduction.half_sums or spec.network.half_sums
        return replace(forms, half_sums=half_sums, int8=reduction.int8)

    def program(
        self,
        spec: Spec,
        network: Traceable | None = None,
        *,
        crops_first: bool = False,
        reduction: Reduction = EXACT,
    ) -> Program:
        """Of the spec's network, or of another that takes the same calls."""
        forms = replace(self.forms(spec, reduction), crops_first=crops_first)
        return _program(
            network or spec.network, spec.precision, spec.dims, forms, reduction.exact_pieces
        )

    def pieces(self, spec: Spec) -> tuple[Piece, ...]:
        """What is built for a spec. With the default precision its first picture has them all."""
        is_reduced = spec.pinned and spec.network.has_profiles
        automatic = self.program(spec, reduction=Reduction(self.half_sums * is_reduced))
        return tuple(dict.fromkeys((*self.program(spec).pieces, *automatic.pieces)))

    def key(self, piece: Piece) -> str:
        return _key(piece, self.toolchain, self.builder, self.revision)


@lru_cache(maxsize=64)
def _program(
    network: Traceable,
    precision: Precision,
    dims: Dims,
    forms: Forms,
    exact_pieces: frozenset[Piece],
) -> Program:
    return network.program(precision, dims, forms).with_exact_sums(exact_pieces)


@lru_cache(maxsize=4096)
def _key(piece: Piece, toolchain: Toolchain, builder: tuple[str, ...], revision: int) -> str:
    facts = piece, str(toolchain), toolchain.driver, builder, revision
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
