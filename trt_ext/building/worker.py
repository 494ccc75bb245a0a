"""A process that builds engines. It reads orders on stdin, reports in lines, and has no torch."""

import contextlib
import json
import logging
import math
import os
import pickle
import sys
import threading
import time

import psutil

from ..backends import gpu as driver
from ..backends.tensorrt_api import Loaded
from ..backends.toolchain import Toolchain
from ..errors import TrtExtError
from ..graph.write import piece_model
from ..program.program import Piece, input_name, output_name
from ..program.shapes import ITEM_BYTES
from ..store.engine_files import pack
from .order import Order
from .python_builder import build_with_python
from .trtexec import build_with_program


def send(**message: object) -> None:
    print(json.dumps(message), flush=True)


def die_with(parent: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.1)
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(1)


def compile_kernels(toolchain: Toolchain, piece: Piece, engine: bytes) -> bytes:
    """Also runs them once, here, where a fault on the card ends only this process."""
    assert toolchain.gpu
    loaded = Loaded(toolchain.runtime, engine)
    scratch = loaded.set_shapes({name: best for name, (_, best, _) in piece.open_inputs().items()})

    def size(name: str) -> int:
        return math.prod(loaded.shape(name)) * ITEM_BYTES[piece.precision]

    with contextlib.ExitStack() as stack:

        def zeros(size: int) -> int:
            return stack.enter_context(driver.zeros(size))

        inputs = list(map(input_name, range(len(piece.inputs))))
        addresses = dict.fromkeys(inputs, zeros(max(map(size, inputs))))  # one blank for them all
        addresses |= {n: zeros(size(n)) for n in map(output_name, range(len(piece.outputs)))}
        loaded.enqueue(addresses, zeros(scratch), scratch, driver.stream(toolchain.gpu.index))
        driver.synchronize()
    return loaded.kernels()


def build(order: Order) -> bytes:
    piece, toolchain, model = order.piece, order.toolchain, piece_model(order.piece)
    if not toolchain.is_tensorrt:
        return pack(model.SerializeToString(), b"")
    if toolchain.gpu:
        driver.use(toolchain.gpu)
    if order.program:
        engine = build_with_program(order.program, piece, model, toolchain, order.target)
    else:
        engine = build_with_python(piece, model, toolchain)
    return pack(engine, compile_kernels(toolchain, piece, engine) if toolchain.gpu else b"")


def main(parent: int) -> None:
    threading.Thread(target=die_with, args=[psutil.Process(parent)], daemon=True).start()
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    logging.getLogger("trt_ext").setLevel(logging.DEBUG)
    try:
        while True:
            send(ready=True)
            order = pickle.load(sys.stdin.buffer)
            print(f"Building {order.piece}", flush=True)
            order.target.write_bytes(build(order))
    except (TrtExtError, OSError) as error:
        send(error=str(error))
