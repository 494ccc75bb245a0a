import base64
import contextlib
import gzip
import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin, features
from starlette.middleware.gzip import GZipMiddleware, GZipResponder
from starlette.responses import Response, StreamingResponse
from starlette.testclient import TestClient

from trt_ext.patches.wrapping import Wrapping
from trt_ext.webui.host import compression


def picture(width, height, mode="RGB", seed=0):
    """Smooth, with some grain, so that its rows get different filters."""
    random = np.random.default_rng(seed)
    coarse = random.integers(0, 250, (height // 16 + 1, width // 16 + 1, 4), np.uint8)
    smooth = np.asarray(Image.fromarray(coarse).resize((width, height), Image.BILINEAR))
    grain = random.integers(0, 3, smooth.shape, np.uint8)
    return Image.fromarray(smooth // 2 + grain).convert(mode)


@contextlib.contextmanager
def wrapping(is_on):
    made = Wrapping()
    made.add_all(compression.WRAPS if is_on else {}, None)
    try:
        yield
    finally:
        made.undo()


def saved(image, wrapped, kind="PNG", **options):
    with wrapping(wrapped):
        image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def sent(response, wrapped):
    """The reply as it travels, from a server that is set up as the hosts' are."""
    client = TestClient(GZipMiddleware(response, minimum_size=1000))
    with wrapping(wrapped), client.stream("GET", "/") as reply:
        return b"".join(reply.iter_raw())


def contents(file):
    """Its chunks in order, with the pixels' chunks joined and decompressed."""
    chunks, place = [], 8
    while place < len(file):
        size, kind = struct.unpack_from(">I4s", file, place)
        data, place = file[place + 8 : place + 8 + size], place + 12 + size
        assert file[place - 4 : place] == zlib.crc32(kind + data).to_bytes(4, "big")
        is_continued = kind == b"IDAT" and chunks[-1][0] == kind
        chunks.append((kind, chunks.pop()[1] + data if is_continued else data))
    return [(kind, zlib.decompress(data) if kind == b"IDAT" else data) for kind, data in chunks]


@pytest.mark.skipif(
    "zlib_ng" in features.get_supported_features(), reason="a Pillow with zlib-ng is left alone"
)
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
def test_a_file_has_pillows_contents_and_size(mode):
    info = PngImagePlugin.PngInfo()
    info.add_text("parameters", "a cat, 猫\nSteps: 20")
    image = picture(520, 776, mode)
    ours, pillows = (saved(image, wrapped, pnginfo=info, quality=80) for wrapped in (True, False))
    assert ours != pillows, "it was not compressed in strips"
    assert contents(ours) == contents(pillows)
    assert len(ours) < 1.001 * len(pillows)
    assert Image.open(io.BytesIO(ours)).tobytes() == image.tobytes()


@given(
    st.integers(1, 70),
    st.integers(1, 70),
    st.sampled_from(["RGB", "RGBA", "L"]),
    st.integers(1, 999),
)
def test_strips_of_any_size_join_to_pillows_rows(width, height, mode, strip_bytes):
    image = picture(width, height, mode, strip_bytes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compression, "STRIP_BYTES", strip_bytes)
        assert contents(saved(image, True)) == contents(saved(image, False))


def test_an_image_that_is_not_yet_read_from_its_file():
    file = saved(picture(512, 512), False)
    assert contents(saved(Image.open(io.BytesIO(file)), True)) == contents(file)


@pytest.mark.parametrize(
    "mode, kind, options",
    [
        ("RGB", "PNG", {"compress_level": 1}),
        ("RGB", "PNG", {"optimize": True}),
        ("P", "PNG", {}),
        ("1", "PNG", {}),
        ("RGB", "JPEG", {}),
        ("RGB", "BMP", {}),
    ],
)
def test_other_formats_and_settings_are_left_to_pillow(mode, kind, options):
    image = picture(520, 520, mode)
    assert saved(image, True, kind, **options) == saved(image, False, kind, **options)


@pytest.mark.skipif(
    not hasattr(GZipResponder(None, 0), "gzip_file"),
    reason="a newer Starlette than the hosts' has no gzip file, and is left alone",
)
def test_a_large_reply_has_the_same_contents_and_size():
    body = base64.b64encode(saved(picture(640, 640), False))
    ours, theirs = (sent(Response(body), wrapped) for wrapped in (True, False))
    assert ours[10:] != theirs[10:], "it was not compressed in strips"  # after the header's time
    assert gzip.decompress(ours) == body and len(ours) < 1.001 * len(theirs)


def test_a_small_reply_is_left_to_starlette():
    ours, theirs = (sent(Response("a cat " * 999), wrapped) for wrapped in (True, False))
    assert ours[10:] == theirs[10:]


@settings(max_examples=25)
@given(st.lists(st.integers(0, 40_000), min_size=1, max_size=5))
def test_large_and_small_writes_join_into_one_reply(sizes):
    text = picture(64, 16).tobytes() * 20  # which repeats, so that each write refers back
    writes = [text[:size] for size in (1000, *sizes)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compression, "STRIP_BYTES", 5000)
        assert gzip.decompress(sent(StreamingResponse(iter(writes)), True)) == b"".join(writes)
