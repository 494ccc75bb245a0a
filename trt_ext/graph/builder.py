"""The ONNX plumbing, so that an operation can be written as arithmetic on tensors."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ..program.shapes import Precision
from ..program.tracer import Heavy

OPSET, INT8_OPSET = 17, 19  # before 19, int8 cannot be dequantised to fp16
ONNX_TYPES = {"fp16": TensorProto.FLOAT16, "fp32": TensorProto.FLOAT}
NUMPY_TYPES: dict[str, type[np.floating]] = {"fp16": np.float16, "fp32": np.float32}


@dataclass(frozen=True)
class Tensor:
    g: Builder
    name: str
    precision: Precision
    sizes: tuple[int | None, ...] = ()  # known for an operation's operands; None where open

    @property
    def channels(self) -> int:
        assert self.sizes[-1]
        return self.sizes[-1]

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> Tensor:
        """An operator with this tensor as its first operand, and of this tensor's type."""
        return self.g.node(kind, (self, *operands), 1, **attributes)[0]

    def __add__(self, other: Operand) -> Tensor:
        return self.op("Add", other)

    def __sub__(self, other: Operand) -> Tensor:
        return self.op("Sub", other)

    def __mul__(self, other: Operand) -> Tensor:
        return self.op("Mul", other)

    def to(self, precision: Precision) -> Tensor:
        if precision == self.precision:
            return self
        return Tensor(self.g, self.op("Cast", to=ONNX_TYPES[precision]).name, precision)

    def rounded_to_int8(self) -> Tensor:
        """For values within its range. Only `dequantised` can be asked of the result."""
        return self.op("Round").op("Cast", to=TensorProto.INT8)

    def dequantised(self, unit: float) -> Tensor:
        self.g.opset = INT8_OPSET
        like = Tensor(self.g, self.name, self.g.precision)
        return like.op("DequantizeLinear", unit, np.array(0, np.int8))

    def mean(self, *axes: int, keep: bool = False) -> Tensor:
        return self.op("ReduceMean", axes=axes, keepdims=int(keep))

    def permute(self, *axes: int) -> Tensor:
        return self.op("Transpose", perm=axes)

    def channels_first(self) -> Tensor:
        if self.name not in self.g.planes:
            self.g.planes[self.name] = self.permute(0, 3, 1, 2)
        return self.g.planes[self.name]

    def channels_last(self) -> Tensor:
        image = self.permute(0, 2, 3, 1)
        self.g.planes[image.name] = self
        return image

    def reshape(self, *shape: int) -> Tensor:
        """0 keeps an axis as it is, and -1 takes what is left."""
        return self.op("Reshape", shape)

    def reshape_as(self, other: Tensor, channels: int) -> Tensor:
        """To the other's rows and pixels."""
        return self.op("Reshape", other.op("Shape", end=-1).op("Concat", (channels,), axis=0))

    def slice(self, start: Operand, stop: Operand, axes: tuple[int, ...], step: int = 1) -> Tensor:
        return self.op("Slice", start, stop, axes, (step,) * len(axes))

    def split(self, sizes: Sequence[int], axis: int = -1) -> list[Tensor]:
        return self.g.node("Split", (self, tuple(sizes)), len(sizes), axis=axis)


Operand = Tensor | float | tuple[int, ...] | np.ndarray | None


def concat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return tensors[0].op("Concat", *tensors[1:], axis=axis)


class Builder:
    def __init__(
        self, precision: Precision, *, portable: bool = False, half_sums: Collection[Heavy] = ()
    ) -> None:
        self.precision, self.half_sums, self.opset = precision, half_sums, OPSET
        self.portable = portable  # for other tools, which know the usual operators best
        self.planes: dict[str, Tensor] = {}  # each image's channels-first form, where it has one
        self._nodes: list[onnx.NodeProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._constants: dict[tuple[str, tuple[int, ...], bytes], onnx.TensorProto] = {}

    def input(self, name: str, shape: Sequence[int | str], *, int8: bool = False) -> Tensor:
        """Only `dequantised` can be asked of an input that is int8."""
        kind = TensorProto.INT8 if int8 else ONNX_TYPES[self.precision]
        self._inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return Tensor(self, name, self.precision)

    def output(self, name: str, x: Tensor, shape: Sequence[int | str | None]) -> None:
        """Renames x. For an Identity after a product, TensorRT would copy the result."""
        for node in self._nodes:
            for names in (node.input, node.output):
                names[:] = [name if each == x.name else each for each in names]
        self._outputs.append(helper.make_tensor_value_info(name, ONNX_TYPES[self.precision], shape))

    def node(
        self, kind: str, operands: Sequence[Any], outputs: int, **attributes: Any
    ) -> list[Tensor]:
        precision = operands[0].precision
        inputs = [self._name(operand, precision) for operand in operands]
        name = f"{kind}_{len(self._nodes)}"
        results = [f"{name}_{index}" for index in range(outputs)]
        self._nodes.append(helper.make_node(kind, inputs, results, name, **attributes))
        return [Tensor(self, result, precision) for result in results]

    def _name(self, operand: Operand, precision: Precision) -> str:
        if operand is None:
            return ""
        if isinstance(operand, Tensor):
            return operand.name
        if isinstance(operand, tuple):
            operand = np.array(operand, np.int64)
        elif not isinstance(operand, np.ndarray):
            operand = np.array(operand, NUMPY_TYPES[precision])
        key = (operand.dtype.str, operand.shape, operand.tobytes())
        if key not in self._constants:
            self._constants[key] = numpy_helper.from_array(operand, f"c{len(self._constants)}")
        return self._constants[key].name

    def finish(self, name: str) -> onnx.ModelProto:
        constants = list(self._constants.values())
        graph = helper.make_graph(self._nodes, name, self._inputs, self._outputs, constants)
        opsets = [helper.make_opsetid("", self.opset)]
        version = helper.find_min_ir_version_for(opsets)  # so that old and new readers agree
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=version, producer_name="trt-ext"
        )
