"""Runs a piece in TensorRT, in torch's memory and without waiting for the card."""

from typing import Any

import torch
from torch import Tensor

from ..backends import gpu as driver
from ..backends.tensorrt_api import Loaded
from ..program.program import Piece, input_name, output_name


class TensorRtEngine:
    def __init__(self, runtime: str, piece: Piece, engine: bytes, kernels: bytes) -> None:
        self._loaded = Loaded(runtime, engine, kernels)
        inputs = list(map(input_name, range(len(piece.inputs))))
        self._outputs = list(map(output_name, range(len(piece.outputs))))
        self._names = inputs + self._outputs
        self._open = {name: inputs.index(name) for name in piece.open_inputs()}
        self._shapes: object = None
        # An engine may know a channels-last output by its channels-first shape.
        self._fixed_shapes: Any = None if self._open else [piece.shapes[i] for i in piece.outputs]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        x, shapes = inputs[0], {name: inputs[number].shape for name, number in self._open.items()}
        if shapes != self._shapes:
            self._shapes = None  # until they are all taken
            self._scratch_bytes = self._loaded.set_shapes({k: tuple(v) for k, v in shapes.items()})
            self._output_shapes = self._fixed_shapes or list(map(self._loaded.shape, self._outputs))
            self._shapes = shapes
        outputs = list(map(x.new_empty, self._output_shapes))
        scratch = x.new_empty(self._scratch_bytes or 1, dtype=torch.uint8)
        addresses = dict(zip(self._names, map(Tensor.data_ptr, (*inputs, *outputs)), strict=True))

        # On the default stream itself, TensorRT would wait for the card.
        stream = torch.cuda.current_stream(x.device).cuda_stream or driver.stream(x.device.index)
        self._loaded.enqueue(addresses, scratch.data_ptr(), self._scratch_bytes, stream)
        return outputs
