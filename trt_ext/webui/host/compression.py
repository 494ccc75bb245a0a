"""Compresses PNG files and the server's replies on all cores. On one, that can take a third of a
request on engines.

Pillow and Starlette still write everything else. The data is compressed in strips, with their own
settings, and the strips join into one stream. So it unpacks to the same bytes, and is as small.
"""

import gzip
import os
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from PIL import Image, features

from ...patches.wrapping import Place

STRIP_BYTES = 2**17
_THREADS = min(os.cpu_count() or 1, 16)
_WINDOW_BITS = 15
_ZLIB_HEADER, _LAST_BLOCK = b"\x78\x9c", b"\x03\x00"  # for the default level; an empty one
_PILLOWS_DEFAULTS = (False, -1, -1, b"")  # optimize, compress_level, compress_type, dictionary


def _deflate(strips: Sequence[bytes], level: int, memory: int, strategy: int) -> list[bytes]:
    """Parts of one stream, without its end. Each may refer back to the strip before it."""

    def part(strip: bytes, before: bytes) -> bytes:
        settings = level, zlib.DEFLATED, -_WINDOW_BITS, memory, strategy
        stream = zlib.compressobj(*settings, zdict=before[-(2**_WINDOW_BITS) :])
        return stream.compress(strip) + stream.flush(zlib.Z_SYNC_FLUSH)

    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(part, strips, [b"", *strips]))


def _png_chunks(image: Image.Image) -> list[bytes]:
    """The contents of the image's IDAT chunks."""
    step = max(STRIP_BYTES // (image.width * len(image.mode)), 1)

    def filtered(top: int) -> bytes:
        above = min(top, 1)  # a row's filter reads the row above
        strip = image.crop((0, top - above, image.width, min(top + step, image.height)))
        rows = zlib.decompress(strip.tobytes("zip", image.mode, False, 0))  # at level 0
        return rows[above * len(rows) // strip.height :]

    with ThreadPoolExecutor(_THREADS) as pool:
        strips = list(pool.map(filtered, range(0, image.height, step)))
    checksum = 1
    for strip in strips:
        checksum = zlib.adler32(strip, checksum)
    chunks = _deflate(strips, -1, 9, zlib.Z_FILTERED)  # as in Pillow
    chunks[0] = _ZLIB_HEADER + chunks[0]
    chunks[-1] += _LAST_BLOCK + checksum.to_bytes(4, "big")
    return chunks


def _wrap_save(_: object, original: Callable[..., None]) -> Callable[..., None]:
    """Pillow writes the pixels of every format through this function."""
    # A newer Pillow than the hosts' has zlib-ng, which can beat Python's zlib on several cores.
    if "zlib_ng" in features.get_supported_features():
        return original

    def save(image: Image.Image, file: Any, tiles: Any, *args: Any, **kwargs: Any) -> None:
        is_usual = (
            image.mode in ("L", "RGB", "RGBA")
            and tiles == [("zip", (0, 0, *image.size), 0, image.mode)]
            and getattr(image, "encoderconfig", None) == _PILLOWS_DEFAULTS
        )
        if is_usual and image.width * image.height * len(image.mode) > 2 * STRIP_BYTES:
            for chunk in _png_chunks(image):
                file.write(chunk)
        else:
            original(image, file, tiles, *args, **kwargs)

    return save


class _GzipStream:
    """Stands in for a gzip file's compressor, to which it leaves small writes and the end."""

    def __init__(self, own: Any, level: int) -> None:
        self._own, self._level, self.flush = own, level, own.flush

    def compress(self, data: bytes) -> bytes:
        if len(data) <= 2 * STRIP_BYTES:
            return self._own.compress(data)
        strips = [data[start : start + STRIP_BYTES] for start in range(0, len(data), STRIP_BYTES)]
        parts = _deflate(strips, self._level, zlib.DEF_MEM_LEVEL, zlib.Z_DEFAULT_STRATEGY)
        # After a full flush it refers back to nothing, so it need not see these strips.
        return b"".join([self.flush(zlib.Z_FULL_FLUSH), *parts])


def _wrap_responder(_: object, original: Callable[..., None]) -> Callable[..., None]:
    """Starlette makes one for each request from a client that accepts gzip, as most do."""

    def init(responder: object, *args: Any, **kwargs: Any) -> None:
        original(responder, *args, **kwargs)
        file: Any = getattr(responder, "gzip_file", None)
        if isinstance(file, gzip.GzipFile) and "compresslevel" in kwargs:
            vars(file)["compress"] = _GzipStream(vars(file)["compress"], kwargs["compresslevel"])

    return init


_WANTED = {
    Place("PIL.ImageFile", "_save"): _wrap_save,
    Place("starlette.middleware.gzip", "GZipResponder.__init__"): _wrap_responder,
}
# Neither is public, and a host whose library lacks one is only slower.
WRAPS = {place: wrap for place, wrap in _WANTED.items() if place.exists()}
