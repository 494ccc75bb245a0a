"""What building and running share: TensorRT's log, and an engine loaded with its context."""

import logging
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from ..errors import EngineError
from .toolchain import load_runtime

log = logging.getLogger(__name__)


@cache
def logger(runtime: str) -> Any:
    """TensorRT keeps the first logger that it is given, so there is one for the process."""
    trt = load_runtime(runtime)

    class Logger(trt.ILogger):  # type: ignore[misc,name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors.append(message)
            if int(severity) <= int(trt.ILogger.INFO):
                log.debug("%s", message)

        def check(self, result: Any, doing: str) -> Any:
            """TensorRT reports a failure by returning None or False, and its cause to the log."""
            errors, self.errors = self.errors, []
            if result is None or result is False:
                raise EngineError(f"TensorRT could not {doing}: {' '.join(errors[:2])[:600]}")
            return result

    return Logger()


@cache
def _runtime(runtime: str) -> Any:
    return load_runtime(runtime).Runtime(logger(runtime))


class Loaded:
    """An engine and its one context. The caller brings all the memory that a run needs.

    TensorRT-RTX compiles the engine's kernels here, unless it is given them from an earlier time.
    """

    def __init__(self, runtime: str, data: bytes, kernels: bytes = b"") -> None:
        trt, self._log = load_runtime(runtime), logger(runtime)
        check = self._log.check
        self.engine = check(_runtime(runtime).deserialize_cuda_engine(data), "load the engine")
        settings = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._cache = None
        if runtime == "rtx":
            config = self.engine.create_runtime_config()
            config.set_execution_context_allocation_strategy(settings)
            # Kernels for each new shape would be no faster, and a request would wait for them.
            generic = trt.DynamicShapesKernelSpecializationStrategy.NONE
            config.dynamic_shapes_kernel_specialization_strategy = generic
            self._cache = config.create_runtime_cache()
            if kernels:
                check(self._cache.deserialize(kernels), "read the compiled kernels")
            config.set_runtime_cache(self._cache)
            settings = self._config = config
        self.context = check(self.engine.create_execution_context(settings), "compile kernels")

    def set_shapes(self, shapes: Mapping[str, Sequence[int]]) -> int:
        """Returns the bytes of scratch that a call of these shapes needs."""
        for name, shape in shapes.items():
            self._log.check(self.context.set_input_shape(name, shape), f"take {name} as {shape}")
        size = int(self.context.update_device_memory_size_for_shapes())
        self._log.check(bool(size or not self._log.errors), "plan the memory for this size")
        return size

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.context.get_tensor_shape(name))

    def enqueue(
        self, addresses: Mapping[str, int], scratch: int, scratch_bytes: int, stream: int
    ) -> None:
        bound = all(map(self.context.set_tensor_address, addresses, addresses.values()))
        self.context.set_device_memory(scratch, scratch_bytes)
        self._log.check(bound and self.context.execute_async_v3(stream), "run the engine")

    def kernels(self) -> bytes:
        return bytes(self._cache.serialize()) if self._cache else b""

    def __del__(self) -> None:
        # A context must go before the cache and the engine that it was made from.
        for name in ("context", "_config", "_cache", "engine"):
            vars(self).pop(name, None)
