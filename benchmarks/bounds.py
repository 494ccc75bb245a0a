"""The least time that a step's arithmetic takes on GeForce cards: python -m benchmarks.bounds

It is worked out from the programs and the cards' peak rates, and needs no card.
"""

from collections.abc import Iterator

from trt_ext.networks.designs import SD15, SDXL
from trt_ext.networks.int8 import int8_groups
from trt_ext.program.cost import Unit, operations
from trt_ext.program.shapes import Dims
from trt_ext.program.tracer import HEAVY, Forms

CARDS = {"RTX 3060": 28 * 1.777e9, "RTX 4090": 128 * 2.52e9}  # multiprocessors × boost clock
RATES: dict[Unit, int] = {"fp32 sums": 512, "fp16 sums": 1024, "int8": 2048}  # of each, in a cycle
STEPS = {"SD 1.5, 512×512": (SD15, 64), "SDXL, 1024×1024": (SDXL, 128)}


def table() -> Iterator[str]:
    yield "| step | card | exact | fp16 sums | INT8 |"
    yield "| --- | --- | --- | --- | --- |"
    for step, (a, side) in STEPS.items():
        ways = (
            Forms(),
            Forms(half_sums=HEAVY),
            Forms(half_sums=HEAVY, int8=frozenset(int8_groups(a))),
        )
        counts = [operations(a.program("fp16", Dims(2, side, side, 77), way)) for way in ways]
        cycles = [sum(n / RATES[cost.unit] for cost, n in each.items()) for each in counts]
        for card, speed in CARDS.items():
            cells = (f"{1000 * each / speed:.1f}" for each in cycles)
            yield f"| {' | '.join([step, card, *cells])} |"


if __name__ == "__main__":
    print(*table(), sep="\n")
