"""Cuts a traced network into pieces. A piece is known by its form, and never by its place."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from .shapes import Open, Precision, Sizes, best_of, high_of
from .tracer import Heavy, Node, Operation, QuantisedWeight, Tracer, Value, Weight

_SUMMING: dict[Heavy, str] = {
    "attention": "attention",
    "convolutions": "half_conv",
    "products": "product",
}


@dataclass(frozen=True)
class Piece:
    """What one engine computes. Its values are numbered: the inputs, then each operation's result.

    Weights are inputs like any other, so the piece serves every layer of the same form.
    """

    precision: Precision
    shapes: tuple[Sizes, ...]
    operations: tuple[Operation, ...]
    outputs: tuple[int, ...]
    half_sums: tuple[Heavy, ...] = ()  # its work that sums in fp16

    def __hash__(self) -> int:
        return self._hash  # looked up for each step

    @cached_property
    def _hash(self) -> int:
        return hash((self.precision, self.shapes, self.operations, self.outputs, self.half_sums))

    @property
    def inputs(self) -> tuple[Sizes, ...]:
        return self.shapes[: -len(self.operations)]

    @property
    def int8_inputs(self) -> set[int]:
        return {each.operands[2] for each in self.operations if each.kind == "int8_product"}

    def open_inputs(self) -> dict[str, tuple[tuple[int, ...], ...]]:
        """The least, the best and the largest shape of each input that has an open size."""
        ends = (lambda size: 1 if isinstance(size, Open) else size, best_of, high_of)
        return {
            input_name(number): tuple(tuple(map(end, shape)) for end in ends)
            for number, shape in enumerate(self.inputs)
            if any(isinstance(size, Open) for size in shape)
        }

    def __str__(self) -> str:
        kinds = " ".join(operation.kind for operation in self.operations)
        sizes = (size.name if isinstance(size, Open) else str(size) for size in self.shapes[0])
        return f"{kinds} ({'×'.join(sizes)})"


def input_name(number: int) -> str:
    return f"input{number}"


def output_name(number: int) -> str:
    return f"output{number}"


class Step(NamedTuple):
    work: Piece | Operation  # for an engine, or for torch
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    conditioning: bool = False
    last_reader_of: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Program:
    inputs: Mapping[str, Value]
    images: frozenset[str]  # the inputs that callers hold channels-first, as they get the outputs
    weights: Mapping[Weight, Value]
    steps: Sequence[Step]
    outputs: Mapping[str, Value]
    values: Sequence[Value]
    quantised: Mapping[QuantisedWeight, Value]

    @cached_property
    def pieces(self) -> tuple[Piece, ...]:
        return tuple(dict.fromkeys(s.work for s in self.steps if isinstance(s.work, Piece)))

    def with_exact_sums(self, pieces: Set[Piece]) -> "Program":
        """In these pieces, which must have no convolution that sums in fp16."""
        steps = [
            step._replace(work=replace(step.work, half_sums=()))
            if isinstance(step.work, Piece) and step.work in pieces
            else step
            for step in self.steps
        ]
        return replace(self, steps=steps)

    def accepts(self, shapes: Mapping[str, Sequence[int]]) -> bool:
        """Whether it takes inputs of these shapes, with images given channels-first."""

        def fits(name: str, sizes: Sequence[Any]) -> bool:
            if name in self.images and len(sizes) == 4:
                sizes = sizes[0], sizes[2], sizes[3], sizes[1]
            return len(sizes) == len(wanted := self.inputs[name].shape) and all(
                1 <= size <= limit.high if isinstance(limit, Open) else size == limit
                for size, limit in zip(sizes, wanted, strict=True)
            )

        return shapes.keys() == self.inputs.keys() and all(map(fits, shapes, shapes.values()))


def _runs(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """Each torch call alone, and the neighbours that share an engine together."""
    run: list[Node] = []
    for node in nodes:
        ends_run = node.in_torch or (run and node.section != run[0].section)
        if run and ends_run and not node.result.conditioning:  # which can go before the run
            yield run
            run = []
        if node.in_torch:
            yield [node]
        else:
            run.append(node)
    if run:
        yield run


def _piece_step(t: Tracer, precision: Precision, run: Sequence[Node], needed: set[int]) -> Step:
    results = dict.fromkeys(node.result.index for node in run)
    operands = dict.fromkeys(index for node in run for index in node.operation.operands)
    inputs = [index for index in operands if index not in results]
    local = {index: number for number, index in enumerate([*inputs, *results])}
    operations = tuple(
        node.operation._replace(operands=tuple(local[index] for index in node.operation.operands))
        for node in run
    )
    outputs = [index for index in results if index in needed]
    shapes = tuple(t.values[index].shape for index in local)
    kinds = {operation.kind for operation in operations}
    half_sums = tuple(work for work in t.forms.half_sums if _SUMMING[work] in kinds)
    piece = Piece(precision, shapes, operations, tuple(map(local.__getitem__, outputs)), half_sums)
    return Step(piece, tuple(inputs), tuple(outputs))


def cut(t: Tracer, precision: Precision, *, whole: bool = False) -> Program:
    """`whole` makes one piece of everything, as for a standalone model."""
    nodes = list(t.nodes.values())
    needed = {value.index for value in t.outputs.values()}
    steps: list[Step] = []
    for run in [nodes] if whole else reversed(list(_runs(nodes))):
        operation, result, in_torch, _ = run[0]
        if in_torch and not whole:
            step = Step(operation, operation.operands, (result.index,), result.conditioning)
        else:
            step = _piece_step(t, precision, run, needed)
        steps.append(step._replace(last_reader_of=tuple(set(step.inputs) - needed)))
        needed.update(step.inputs)
    images = frozenset(t.images)
    return Program(t.inputs, images, t.weights, steps[::-1], t.outputs, t.values, t.quantised)
