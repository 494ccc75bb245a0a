"""The header of a .safetensors file.

The safetensors package maps the whole file, which on Windows takes that much page file, and it
cannot say how much of a cut-off download is missing.
"""

import json
from functools import partial
from pathlib import Path

from ..errors import CheckpointError
from .stored import Stored, as_sizes, read_range

MAX_HEADER_BYTES = 16 * 2**20  # SDXL's has 0.4 MB; thumbnails and training tags add a few
_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}


def read_safetensors(path: Path) -> dict[str, Stored]:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER_BYTES:
            raise ValueError(f"its header claims {length:,} bytes; the limit is 16 MB")
        if 8 + length > size:
            raise CheckpointError("This file is cut off inside its header. Download it again.")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)

    tensors, needed = {}, 0
    for name, entry in header.items():
        start, stop = (8 + length + offset for offset in as_sizes(entry["data_offsets"]))
        needed = max(needed, stop)
        storage = partial(read_range, path, start, stop - start)
        dtype = _DTYPES.get(entry["dtype"], entry["dtype"])
        tensors[name] = Stored(as_sizes(entry["shape"]), dtype, storage)
    if needed > size:
        raise CheckpointError(
            f"This file is cut off: it has {size:,} of {needed:,} bytes. Download it again."
        )
    return tensors
