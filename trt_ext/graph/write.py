"""A piece as an ONNX model."""

import dataclasses
from collections.abc import Sequence

import onnx

from ..program.program import Piece, input_name, output_name
from ..program.shapes import Open
from .builder import Builder, Tensor
from .operations import OPERATIONS


def write_operations(piece: Piece, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Returns the piece's outputs."""
    values: list[Tensor] = []

    def keep(x: Tensor) -> None:
        sizes = tuple(None if isinstance(n, Open) else n for n in piece.shapes[len(values)])
        values.append(dataclasses.replace(x.to(piece.precision), sizes=sizes))

    for x in inputs:
        keep(x)
    for kind, operands, options in piece.operations:
        keep(OPERATIONS[kind](*options, *(values[index] for index in operands)))
    return [values[index] for index in piece.outputs]


def piece_model(piece: Piece) -> onnx.ModelProto:
    g = Builder(piece.precision, half_sums=piece.half_sums)
    inputs = [
        # Sizes of one name are equal, which spares TensorRT the kernels for broadcasting.
        g.input(
            input_name(number),
            [n.name if isinstance(n, Open) else n for n in shape],
            int8=number in piece.int8_inputs,
        )
        for number, shape in enumerate(piece.inputs)
    ]
    for number, result in enumerate(write_operations(piece, inputs)):
        g.output(output_name(number), result, [None] * len(result.sizes))
    return g.finish("piece")
