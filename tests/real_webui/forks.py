"""Starts the Forge that SD_FORGE_DIR names, or the reForge that SD_REFORGE_DIR does.

Each is run by its `venv`, or by the Python that SD_FORGE_PYTHON or SD_REFORGE_PYTHON names.
"""

import os
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest

from .server import REQUEST, WebUi, noise_image, set_up_data

HOSTS = ("Forge", "reForge")
ON_CPU = ["--always-cpu", "--skip-torch-cuda-test"]


def is_installed(host):
    return f"SD_{host.upper()}_DIR" in os.environ


def home_of(host):
    """`host` is "Forge" or "reForge"."""
    return Path(os.environ[f"SD_{host.upper()}_DIR"])


def python_of(host):
    return os.environ.get(f"SD_{host.upper()}_PYTHON") or home_of(host) / "venv" / "bin" / "python"


def make_fork_models(host, folder, *models):
    """They serve either fork. make_fork_models.py explains the names."""
    script = Path(__file__).with_name("make_fork_models.py")
    subprocess.run([python_of(host), script, folder, *models], check=True)
    return folder / "models"


def set_up_fork_data(folder, checkpoint, background=False):
    set_up_data(folder, checkpoint, background=background)
    shutil.copy(Path(__file__).with_name("fork_probe.py"), folder / "extensions/probe/scripts")
    return folder


def make_fork_data(host, folder, *models, background=False):
    make_fork_models(host, folder, *models)
    return set_up_fork_data(folder, models[0], background)


class Fork(WebUi):
    """With `device_flags=[]` it runs on the GPU."""

    request = REQUEST | {"steps": 2}
    patience = 600

    def __init__(self, host, data, *flags, device_flags=ON_CPU, auth=None):
        super().__init__(data, *flags, device_flags=device_flags, auth=auth)
        self.host, self.home, self.python = host, home_of(host), python_of(host)
        # With --data-dir, Forge would not serve its own scripts and styles.
        self.flags += ["--gradio-allowed-path", self.home]

    def unit(self, model=None, seed=0, **settings):
        """A unit of the built-in ControlNet, which knows a model only by its name and hash."""
        names = self.http.get("/controlnet/model_list").json()["model_list"]
        (name,) = [name for name in names if name.split(" [")[0] == (model or "None")]
        image = noise_image(64, 64, seed)
        return {"enabled": True, "module": "None", "model": name, "image": image, **settings}

    def pick(self, forge, reforge):
        """The one of two values that is meant for this host."""
        return forge if self.host == "Forge" else reforge

    def only_in(self, host, reason):
        if self.host != host:
            pytest.skip(f"{self.host} {reason}")

    def select(self, checkpoint):
        """reForge loads it now, and Forge at the next picture."""
        self.set(sd_model_checkpoint=f"{checkpoint}.safetensors")

    def import_memory_manager(self):
        """Makes it known as `memory` to the code that `run` is given."""
        name = self.pick("backend.memory_management", "ldm_patched.modules.model_management")
        self.run(f"import {name} as memory")


def patching(code):
    """The script that lets `code` patch `unet`, a copy of the host's patcher, before each pass."""
    return "Probe", [textwrap.dedent(code)]
