"""Runs a piece in ONNX Runtime on the CPU, reading its inputs where torch holds them."""

import torch
from torch import Tensor

from ..backends.toolchain import load_runtime
from ..program.program import input_name


class OnnxEngine:
    def __init__(self, model: bytes) -> None:
        runtime = load_runtime("onnxruntime")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = min(torch.get_num_threads(), 4)  # each engine has its own
        options.log_severity_level = 3
        options.enable_cpu_mem_arena = False  # an arena would keep the largest call's memory
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch runs next
        self._session = runtime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        feed = {input_name(number): x.numpy() for number, x in enumerate(inputs)}
        return list(map(torch.from_numpy, self._session.run(None, feed)))
