"""A libcuda.so.1 that describes a card and can do nothing else."""

import shutil
import subprocess
import sys

import pytest

_SOURCE = """
#include <stddef.h>
#include <string.h>
int cuInit(unsigned flags) { return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return index ? 101 : 0; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, NAME, size); return 0; }
int cuDeviceGetAttribute(int *value, int part, int device) {
    *value = part == 75 ? CAPABILITY / 10 : CAPABILITY % 10;
    return 0;
}
int cuDeviceTotalMem_v2(size_t *size, int device) { *size = (size_t)12 << 30; return 0; }
int cuDriverGetVersion(int *version) { *version = DRIVER; return 0; }
"""
GOOD_CARD = ("RTX 3060", 86, 12090)
OLD_CARD = ("GTX 1080", 61, 12090)
OLD_DRIVER = ("RTX 3060", 86, 11080)


def environment(folder, card):
    """The variables under which a new process finds this card."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    name, capability, driver = card
    facts = [f'-DNAME="{name}"', f"-DCAPABILITY={capability}", f"-DDRIVER={driver}"]
    command = ["cc", "-shared", "-fPIC", *facts, "-o", folder / "libcuda.so.1", "-xc", "-"]
    subprocess.run(command, input=_SOURCE, text=True, check=True)
    return {"LD_LIBRARY_PATH": str(folder)}
