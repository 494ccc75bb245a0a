"""The kernels that engines list for each generation of GeForce card, in each precision."""

import re
from collections import Counter

import pytest

from trt_ext.backends.gpu import Gpu
from trt_ext.backends.toolchain import Toolchain
from trt_ext.building.python_builder import build_with_python
from trt_ext.graph.write import piece_model
from trt_ext.networks.designs import SDXL
from trt_ext.networks.int8 import int8_groups
from trt_ext.networks.parts import block_part
from trt_ext.program.shapes import Dims
from trt_ext.program.tracer import HEAVY, Forms

CARDS = {"RTX 20": (7, 5), "RTX 30": (8, 6), "RTX 40": (8, 9), "RTX 50": (12, 0)}
UNSTATED, FP32 = b"0", b"2"  # a product's `accumulation_type`; unstated, it follows the operands
PRECISIONS = {
    "exact": Forms(),
    "fp16 sums": Forms(half_sums=HEAVY),
    "int8": Forms(half_sums=HEAVY, int8=frozenset(int8_groups(SDXL))),
}


def listed(engine):
    """The heavy kernels, by their kind and their arithmetic."""
    types = dict(re.findall(rb'tensor=\{.* name="([^"]+)".* type=(\w+)', engine))
    product = rb'fully_connected=\{.*? input=\{"([^"]+)" "([^"]+)".*accumulation_type=(\d+)'
    names = {(b"half", FP32): "product", (b"half", UNSTATED): "fp16 product"}
    names[b"int8", UNSTATED] = "int8 product"
    found = Counter()
    for x, weights, sums in re.findall(product, engine):
        assert types[x] == types[weights]
        found[names[types[x], sums]] += 1
    found["attention"] = b"hmma_fp32_traits,\n" in engine
    found["fp16 attention"] = b"hmma_fp16_traits,\n" in engine
    found["fp16 convolution"] = len(re.findall(rb" corrltn=\{", engine))
    return +found


def expected(piece):
    kinds = Counter(operation.kind for operation in piece.operations)
    products, attention = ("fp16 " * (w in piece.half_sums) for w in ("products", "attention"))
    counts = {f"{products}product": kinds["product"], f"{attention}attention": kinds["attention"]}
    counts |= {"fp16 convolution": kinds["half_conv"], "int8 product": kinds["int8_product"]}
    return +Counter(counts)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(
    "precision, kinds",
    [
        ("exact", {"product", "attention"}),
        ("fp16 sums", {"fp16 product", "fp16 attention", "fp16 convolution"}),
        ("int8", {"int8 product", "fp16 product", "fp16 attention"}),
    ],
)
def test_each_kernel_has_the_arithmetic_that_it_should(card, precision, kinds):
    """In SDXL's block with the most kinds of layer. A whole UNet is built in test_build.py."""
    toolchain = Toolchain("rtx", "1.6", card, gpu=Gpu(0, card, CARDS[card], 2**33, (12, 9)))
    program = block_part(SDXL.up[2]).program("fp16", Dims(2, 32, 32), PRECISIONS[precision])
    seen = set()
    for piece in (piece for piece in program.pieces if expected(piece)):
        engine = build_with_python(piece, piece_model(piece), toolchain)
        assert listed(engine) == expected(piece), piece
        seen |= listed(engine).keys()
        # A weight that another kernel reads is copied at each call.
        weights = [op.operands[1] for op in piece.operations if op.kind in ("product", "half_conv")]
        readers = b" ".join(re.findall(rb"name=__myl_[^\n]*?input_args=\{([^}]*)\}", engine))
        assert not any(
            b'"input%d.' % number in readers for number in [*weights, *piece.int8_inputs]
        )
    assert seen == kinds
