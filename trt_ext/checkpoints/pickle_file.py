"""The tensors of a .ckpt file, read without running anything that it names.

torch.load cannot serve: the WebUI replaces it, and `weights_only` is unsafe in the WebUI's torch.
"""

import io
import pickle
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from ..errors import CheckpointError
from .stored import Stored, as_sizes, read_range

MAX_PICKLE_BYTES = 4 * 2**20  # a checkpoint with its optimiser's state has about 1 MB
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_CUT_OFF = "This file is cut off or damaged. Download it again."


class _Kind(NamedTuple):
    dtype: str
    item_bytes: int


_KINDS = {
    "DoubleStorage": _Kind("float64", 8),
    "FloatStorage": _Kind("float32", 4),
    "HalfStorage": _Kind("float16", 2),
    "BFloat16Storage": _Kind("bfloat16", 2),
    "LongStorage": _Kind("int64", 8),
    "IntStorage": _Kind("int32", 4),
    "ShortStorage": _Kind("int16", 2),
    "float8_e4m3fn": _Kind("float8_e4m3fn", 1),
    "float8_e5m2": _Kind("float8_e5m2", 1),
}
_BYTES = _Kind("uint8", 1)


class _Names(dict[str, Any]):
    """Stands in for every dict. Other keys are dropped, because hashing one can take for ever."""

    def __setitem__(self, key: object, value: Any) -> None:
        if isinstance(key, str):
            super().__setitem__(key, value)

    def __setstate__(self, state: object) -> None:
        pass


def _inert_class() -> type:
    """Stands in for every class and function that is not needed to find the tensors."""

    def ignore(*args: object, **kwargs: object) -> None:
        pass

    methods = ("__init__", "__call__", "__setstate__", "__setitem__", "append", "extend")
    return type("Inert", (), dict.fromkeys(methods, ignore))


# Python's own unpickler, since the one in C allocates whatever size a damaged file asks for.
class _Unpickler(pickle._Unpickler):
    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = {  # type: ignore[misc]
        **pickle._Unpickler.dispatch,
        pickle.EMPTY_DICT[0]: lambda self: self.append(_Names()),
        pickle.EMPTY_SET[0]: lambda self: self.append(None),
        pickle.ADDITEMS[0]: lambda self: self.pop_mark(),
    }
    for opcode in pickle.DICT + pickle.FROZENSET + pickle.BYTEARRAY8:
        del dispatch[opcode]

    def __init__(self, file: io.BytesIO, read_storage: Callable[[str], bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.read_storage, self.inert = read_storage, _inert_class()
        self.storage_bytes: dict[str, int] = {}

    def persistent_load(self, pid: Any) -> tuple[_Kind, str]:
        kind, key, count = pid[1] if isinstance(pid[1], _Kind) else _BYTES, pid[2], pid[4]
        if not isinstance(key, str) or not isinstance(count, int):
            raise TypeError("a storage is not described as torch does it")
        self.storage_bytes[key] = count * kind.item_bytes
        return kind, key

    def find_class(self, module: str, name: str) -> Any:
        def tensor(storage: Any, offset: int, shape: Any, strides: Any, *rest: Any) -> Stored:
            kind = next((item for item in rest if isinstance(item, _Kind)), storage[0])
            read = partial(self.read_storage, storage[1])
            return Stored(as_sizes(shape), kind.dtype, read, offset, as_sizes(strides))

        if module == "torch" and name in _KINDS:
            return _KINDS[name]
        if module == "torch._utils" and name.startswith("_rebuild_tensor"):
            return tensor
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda data, *rest: data
        if (module, name) == ("collections", "OrderedDict"):
            return lambda *items: _Names()
        return self.inert


def read_pickle(path: Path) -> dict[str, Stored]:
    root = _read_zip(path) if read_range(path, 0, 2) == b"PK" else _read_legacy(path)
    state = root.get("state_dict", root)
    return {name: value for name, value in state.items() if isinstance(value, Stored)}


def _read_zip(path: Path) -> Any:
    def read_storage(key: str) -> bytes:
        with zipfile.ZipFile(path) as archive:
            return archive.read(f"{folder}data/{key}")

    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            if not names:
                raise CheckpointError("This is a zip archive, not a checkpoint. Unpack it first.")
            if archive.getinfo(names[0]).file_size > MAX_PICKLE_BYTES:
                raise ValueError("its list of tensors is over the limit of 4 MB")
            folder, data = names[0].removesuffix("data.pkl"), archive.read(names[0])
    except zipfile.BadZipFile:
        raise CheckpointError(_CUT_OFF) from None
    return _Unpickler(io.BytesIO(data), read_storage).load()


def _read_legacy(path: Path) -> Any:
    """The format before torch 1.6: five pickles, then each storage behind its length."""
    ranges: dict[str, tuple[int, int]] = {}
    head = io.BytesIO(read_range(path, 0, MAX_PICKLE_BYTES))
    unpickler = _Unpickler(head, lambda key: read_range(path, *ranges[key]))
    if unpickler.load() != _LEGACY_MAGIC:
        raise ValueError("torch did not write it")
    _version, _system, root, keys = (unpickler.load() for _ in range(4))
    position = head.tell()
    for key in (key for key in keys if isinstance(key, str)):
        ranges[key] = position + 8, unpickler.storage_bytes[key]
        position = sum(ranges[key])
    if position > path.stat().st_size:
        raise CheckpointError(_CUT_OFF)
    return root
