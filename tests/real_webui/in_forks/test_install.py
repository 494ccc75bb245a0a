"""Each fork's launcher runs the installer. pip installs from its usual index, into a copy."""

import os

import pytest

from ...backends import mock_driver
from ...support import ROOT
from ..forks import home_of, python_of
from ..packages import clean_python, freeze, output

INSTALL = f"from modules import launch_utils; launch_utils.run_extension_installer({str(ROOT)!r})"
BUILD = """
from trt_ext.backends.toolchain import load_runtime
from trt_ext.graph.write import piece_model
from trt_ext.networks.designs import SMALL
from trt_ext.program.shapes import Dims
from trt_ext.program.tracer import Forms

piece = next(iter(SMALL.program("fp32", Dims(), Forms()).pieces))
print(len(piece_model(piece).SerializeToString()), load_runtime({runtime!r}).__version__)
"""


@pytest.mark.parametrize(
    "card, runtime, packages",
    [
        (None, "onnxruntime", ["onnxruntime"]),
        (
            mock_driver.GOOD_CARD,
            "rtx",
            [f"tensorrt-rtx-cu12{x}" for x in ("", "-libs", "-bindings")],
        ),
    ],
    ids=["no card", "a card"],
)
def test_the_installer_moves_no_pin_and_its_packages_work(host, tmp_path, card, runtime, packages):
    python, _ = clean_python(python_of(host), tmp_path / "venv")
    environment = os.environ | (mock_driver.environment(tmp_path, card) if card else {})

    def launch():
        return output(python, "-c", INSTALL, cwd=home_of(host), env=environment)

    before = freeze(python)
    assert "TensorRT: installing onnx" in launch()
    after = freeze(python)
    added = {line.partition("==")[0].replace("_", "-") for line in after - before}
    assert after >= before and added == {"onnx", *packages}
    assert not launch()
    size, version = output(python, "-c", BUILD.format(runtime=runtime), cwd=ROOT).split()
    assert int(size) > 100 and any(line.endswith(f"=={version}") for line in after - before)
