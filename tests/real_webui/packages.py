"""A copy of a host's Python that has none of our packages, for pip to install into."""

import os
import subprocess
from pathlib import Path


def output(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def _package_folders(python):
    paths = output(python, "-c", "import sys; print(*sys.path, sep='\\n')").splitlines()
    return [Path(path) for path in paths if path.endswith("site-packages")]


def clean_python(python, folder):
    """Returns the copy and its folder of packages, which are links to the host's."""
    output(python, "-m", "venv", "--without-pip", folder)
    (packages,) = _package_folders(copy := folder / "bin" / "python")
    theirs, taken = _package_folders(python), set()
    for source in theirs:  # a `.pth` file may add another, which has no say over those before it
        entries = [entry for entry in os.scandir(source) if _name(entry) not in taken]
        taken |= set(map(_name, entries))
        for entry in entries:
            adds_folder = entry.name.endswith(".pth") and "site-packages" in Path(entry).read_text()
            if not adds_folder and not entry.name.startswith(("onnx", "tensorrt", "__pycache__")):
                (packages / entry.name).symlink_to(entry.path)
    return copy, packages


def _name(entry):
    return entry.name.lower().partition("-")[0]


def freeze(python):
    return set(output(python, "-m", "pip", "freeze", "--all").lower().splitlines())
