"""The WebUI runs this at each launch. It adds what is missing, and changes nothing that is there.

Everything is installed without its dependencies, which would move the WebUI's numpy and protobuf.
"""

import os
import subprocess
import sys
from importlib.util import find_spec

# The portable Python for Windows does not put a script's folder on the path.
sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))

from trt_ext.backends.gpu import find_gpu
from trt_ext.backends.toolchain import PACKAGES, card_problem, installed_rtx_version, rtx_problem


def missing() -> list[str]:
    packages = [] if find_spec("onnx") else [PACKAGES["onnx"]]
    if find_spec("tensorrt_rtx"):
        return packages
    if not (gpu := find_gpu()):
        return packages if find_spec("onnxruntime") else [*packages, PACKAGES["onnxruntime"]]
    if card_problem(gpu):  # the tab says which, and can still save ONNX files
        return packages
    # The part that `find_spec` sees comes last, so an install that is cut short is taken up again.
    parts = ("-libs", "-bindings", "")
    return packages + [PACKAGES["rtx"].replace("==", f"{part}==") for part in parts]


def main() -> None:
    if (version := installed_rtx_version()) and (problem := rtx_problem(version)):
        print(f"TensorRT: {problem}", flush=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--retries=1"]
    if mirror := os.environ.get("INDEX_URL"):  # the WebUI's own setting
        pip.append(f"--index-url={mirror}")
    for package in missing():
        print(f"TensorRT: installing {package}", flush=True)
        # The WebUI shows only standard output.
        if subprocess.run([*pip, package], stderr=subprocess.STDOUT).returncode:
            print("TensorRT: that failed. Check the network and the disk, and restart the WebUI.")
            return


if __name__ == "__main__":
    main()
