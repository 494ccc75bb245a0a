"""Holds the green/red rule against the truth, at the edge of green for several cards.

python -m benchmarks.limits MODEL

It builds each profile's range. With a GPU it also runs the largest call, and reads the memory.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from trt_ext.backends.toolchain import find_toolchain
from trt_ext.building.workshop import Workshop
from trt_ext.profiles.limits import check
from trt_ext.profiles.presets import specs_for
from trt_ext.profiles.profile import Profile, Range, call_shape
from trt_ext.program.shapes import Shape
from trt_ext.runtime.arena import Arena
from trt_ext.runtime.engines import Engines
from trt_ext.runtime.execute import channels_last
from trt_ext.runtime.weights import Weights
from trt_ext.sampling.standalone import random_call
from trt_ext.store.entry import Entry
from trt_ext.store.store import Store

from .cases import MODELS, unet_of
from .measure import card_megabytes, tidy

CARDS = {"sd15": (3, 3.5, 4, 6, 8), "sdxl": (6.5, 7, 8, 10, 11)}  # GB
EDGES = {"size": ((1, 4096, 4096), (1, 2048, 4096)), "batch": ((8, 1408, 1408), (16, 768, 1024))}


def profiles(model: str, edge: str) -> Iterator[tuple[float, Profile]]:
    """For each card, the largest green profiles that the validator offers for two red ones."""
    for card in CARDS[model]:
        for batch, width, height in EDGES[edge]:
            sizes = Range(256, 512, width), Range(256, 512, height)
            profile = Profile(Range(batch, batch, batch), *sizes, Range(75, 75, 150))
            fixes = check(MODELS[model], profile, int(card * 2**30)).fixes
            yield card, fixes[-1].profile if fixes else profile


@torch.no_grad()
def run(model: str, store: Store, entry: Entry, shape: Shape) -> str:
    assert entry.recipe
    a, arena, program = MODELS[model], Arena(), entry.recipe.program(entry.spec)
    engines, binding = (
        Engines(store.engines).of(program, entry.recipe),
        Weights(unet_of(model)).bind(program),
    )
    inputs = channels_last(program, random_call(a, shape, "cuda", torch.float16).inputs())
    tidy()
    (result,) = arena.run(program, lambda: engines, binding, inputs, ["output"])
    shown, estimate = card_megabytes() or 1, a.memory_bytes("fp16", shape) >> 20
    arena.release()
    finite, gap = bool(result.isfinite().all()), estimate / shown - 1
    return f"finite {finite}, estimate {estimate} MB, shown {shown} MB, {gap:+.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=CARDS)
    model, toolchain = parser.parse_args().model, find_toolchain("tensorrt")
    with tempfile.TemporaryDirectory() as folder, Workshop(Store(Path(folder)), toolchain) as shop:
        for card, p in (pair for edge in EDGES for pair in profiles(model, edge)):
            entry, _ = shop.ensure(specs_for(MODELS[model], p, None)[-1])
            shape = call_shape(p.batch.low, p.width.high, p.height.high)
            facts = run(model, shop.store, entry, shape) if toolchain.gpu else "built"
            print(f"{model} {card} GB, {p}: {facts}", flush=True)


if __name__ == "__main__":
    main()
