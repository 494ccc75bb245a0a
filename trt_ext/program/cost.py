"""Counts the multiplications and additions of a program, for sizes that are all fixed."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from .program import Piece, Program
from .shapes import Sizes, best_of
from .tracer import CONVOLUTIONS, Heavy

Unit = Literal["fp32 sums", "fp16 sums", "int8"]  # a card has a peak rate for each


class Cost(NamedTuple):
    work: Heavy
    unit: Unit


def _count(kind: str, operands: Sequence[Sizes], result: Sizes) -> Iterator[tuple[Heavy, int]]:
    def size(shape: Sizes) -> int:
        return math.prod(map(best_of, shape))

    if kind in ("product", "int8_product", "add_product"):
        yield "products", 2 * size(result) * best_of(operands[kind == "add_product"][-1])
    elif kind in ("conv", *CONVOLUTIONS):
        yield "convolutions", 2 * size(result[:-1]) * size(operands[1])
    elif kind in ("attention", "attention_apart", "attention_to_stack"):
        keys = operands[kind != "attention"]
        yield "attention", 4 * size(result) * size(keys[1:-1])


def operations(program: Program) -> Counter[Cost]:
    """A convolution by taps or by patches counts as the product that it runs as."""
    total = Counter[Cost]()
    for work, inputs, outputs, *_ in program.steps:
        if isinstance(work, Piece):
            results = work.shapes[len(work.inputs) :]
            shapes, half_sums = work.shapes, work.half_sums
            calls = [
                (each.kind, [shapes[index] for index in each.operands], result)
                for each, result in zip(work.operations, results, strict=True)
            ]
        else:
            *operands, result = (program.values[index].shape for index in (*inputs, *outputs))
            calls, half_sums = [(work.kind, operands, result)], ()
        for kind, operands, result in calls:
            for heavy, count in _count(kind, operands, result):
                unit: Unit = "fp16 sums" if heavy in half_sums else "fp32 sums"
                total[Cost(heavy, "int8" if kind == "int8_product" else unit)] += count
    return total


def int8_share(program: Program) -> float:
    """Of all products and convolutions. Attention cannot be INT8."""
    counts = {cost: n for cost, n in operations(program).items() if cost.work != "attention"}
    return sum(n for cost, n in counts.items() if cost.unit == "int8") / sum(counts.values())
