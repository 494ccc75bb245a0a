"""The NVIDIA card, asked through its driver: importing torch for this would take seconds."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from ..errors import EngineError

_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
_OUT_OF_MEMORY = 2


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    capability: tuple[int, int]
    memory: int
    driver: tuple[int, int]  # the newest CUDA that the driver runs


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        cause = "out of memory" if status == _OUT_OF_MEMORY else f"CUDA error {status}"
        raise EngineError(f"{function} failed: {cause}")


def _number(function: str, *arguments: object) -> int:
    result = ctypes.c_uint64()  # filled from its low end, also by functions that write an int
    _call(function, ctypes.byref(result), *arguments)
    return result.value


@cache
def find_gpu(index: int = 0) -> Gpu | None:
    name = ctypes.create_string_buffer(256)
    try:
        _call("cuInit", 0)
        device = _number("cuDeviceGet", index)
        _call("cuDeviceGetName", name, len(name), device)
        major, minor = (_number("cuDeviceGetAttribute", part, device) for part in (_MAJOR, _MINOR))
        memory, version = _number("cuDeviceTotalMem_v2", device), _number("cuDriverGetVersion")
    except (OSError, EngineError):
        return None
    driver = version // 1000, version % 1000 // 10
    return Gpu(index, name.value.decode(), (major, minor), memory, driver)


def use(gpu: Gpu) -> None:
    """Makes the card this thread's, in a process that has no torch to do it."""
    _call("cuInit", 0)
    context = _number("cuDevicePrimaryCtxRetain", _number("cuDeviceGet", gpu.index))
    _call("cuCtxSetCurrent", ctypes.c_void_p(context))


def free_memory(gpu: Gpu) -> int:
    use(gpu)
    return _number("cuMemGetInfo_v2", ctypes.byref(ctypes.c_size_t()))


@contextlib.contextmanager
def zeros(size: int) -> Iterator[int]:
    """The address of zeroed memory."""
    address = _number("cuMemAlloc_v2", ctypes.c_size_t(max(size, 1)))
    try:
        _call("cuMemsetD8_v2", ctypes.c_uint64(address), 0, ctypes.c_size_t(size))
        yield address
    finally:
        _driver().cuMemFree_v2(ctypes.c_uint64(address))


@cache
def stream(index: int) -> int:
    """For the current card, which has this index. It takes turns with the default stream."""
    return _number("cuStreamCreate", 0)


def synchronize() -> None:
    _call("cuCtxSynchronize")
