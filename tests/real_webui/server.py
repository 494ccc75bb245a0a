"""Starts the WebUI that SD_WEBUI_DIR names, with its own data folder and this extension."""

import base64
import io
import json
import os
import shutil
import subprocess
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
from PIL import Image

from ..support import ROOT, free_port

WEBUI = Path(os.environ.get("SD_WEBUI_DIR", "."))
PYTHON = os.environ.get("SD_WEBUI_PYTHON") or WEBUI / "venv" / "bin" / "python"
needs_webui = pytest.mark.skipif(
    "SD_WEBUI_DIR" not in os.environ, reason="needs an installed WebUI: set SD_WEBUI_DIR"
)
CONTROLNET = "sd-webui-controlnet"
ON_CPU = ["--use-cpu", "all", "--no-half", "--skip-torch-cuda-test"]
HIRES = {"enable_hr": True, "hr_scale": 2, "denoising_strength": 0.7, "hr_upscaler": "Latent"}
REQUEST = {
    "prompt": "a cat",
    "seed": 1,
    "steps": 3,
    "width": 64,
    "height": 64,
    "sampler_name": "Euler",
}


def make_data(folder, *models, extensions=(), background=False):
    """`background` leaves the engines on that are built as sizes are used."""
    script = Path(__file__).with_name("make_models.py")
    subprocess.run([PYTHON, script, WEBUI, folder, *models], check=True, stdout=subprocess.DEVNULL)
    return set_up_data(folder, models[0], extensions, background)


def set_up_data(folder, checkpoint, extensions=(), background=False):
    """Adds the extensions and the settings to a data folder."""
    probe = folder / "extensions" / "probe" / "scripts"
    probe.mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("probe.py"), probe)
    (folder / "extensions" / "trt-ext").symlink_to(ROOT)
    for name in extensions:
        (folder / "extensions" / name).symlink_to(WEBUI / "extensions" / name)
    settings = {
        "sd_model_checkpoint": f"{checkpoint}.safetensors",
        "sd_unet": "Automatic",
        "live_previews_enable": False,
        "auto_launch_browser": "Disable",
    }
    if not background:
        settings |= {"trt_ext_pin": False, "trt_ext_vae": False, "trt_ext_text": False}
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def encode(pixels):
    file = io.BytesIO()
    Image.fromarray(np.asarray(pixels, np.uint8)).save(file, "png")
    return base64.b64encode(file.getvalue()).decode()


def noise_image(width, height, seed=0):
    return encode(np.random.default_rng(seed).integers(0, 255, (height, width, 3)))


class Picture:
    def __init__(self, reply):
        info = json.loads(reply["info"])
        images = reply["images"][: len(info["all_seeds"])]
        self.pixels = np.stack(
            [Image.open(io.BytesIO(base64.b64decode(x))) for x in images]
        ).astype(int)
        self.file = base64.b64decode(images[0])
        self.infotext = info["infotexts"][0]
        self.route = info["extra_generation_params"].get("TensorRT")

    def distance(self, other):
        """The mean difference, in levels of 255."""
        return np.abs(self.pixels - other.pixels).mean()


class WebUi:
    """Runs for as long as it is entered."""

    python, home = PYTHON, WEBUI
    request = REQUEST
    patience = 180  # seconds for its start

    def __init__(self, data, *flags, device_flags=ON_CPU, auth=None):
        self.data, self.port = data, free_port()
        self.log = data / f"webui-{self.port}.log"
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=600, auth=auth, trust_env=False)
        self.flags = ["--skip-prepare-environment", "--data-dir", data, *device_flags, *flags]
        if "--nowebui" in flags:  # which would listen on every address
            self.flags += ["--server-name", "127.0.0.1"]
        self.environment = os.environ | {
            "HF_HUB_OFFLINE": "1",
            "GRADIO_ANALYTICS_ENABLED": "False",
            "PYTHONUNBUFFERED": "1",
        }

    def __enter__(self):
        command = [self.python, "launch.py", "--no-download-sd-model", "--api", *self.flags]
        command += ["--port", str(self.port)]
        with self.log.open("w") as log:
            self.process = psutil.Popen(
                command, cwd=self.home, env=self.environment, stdout=log, stderr=log
            )
        for _ in range(10 * self.patience):
            assert self.process.poll() is None, self.log.read_text()
            try:
                # A request that comes while the WebUI adds its middleware makes it crash.
                started = "Startup time" in self.log.read_text()
                if started and self.http.post("/probe", json={"code": ""}).status_code == 200:
                    self.run("from modules import shared\nshared.sd_model")
                    return self
            except httpx.TransportError:
                pass
            time.sleep(0.1)
        self.__exit__()
        raise TimeoutError(self.log.read_text())

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()

    def wait_for_restart(self):
        while self.log.read_text().count("Startup time") < 2:
            assert self.process.poll() is None, self.log.read_text()
            time.sleep(0.2)

    def post(self, path, **body):
        reply = self.http.post(path, json=body)
        assert reply.status_code == 200, (reply.text, self.log.read_text()[-3000:])
        return reply.json()

    def run(self, code):
        return self.post("/probe", code=textwrap.dedent(code))

    def run_file(self, name):
        """Runs a file of this folder, which may import the others."""
        here = Path(__file__).parent
        self.run(f"import sys\nsys.path.append({str(here)!r})\n{(here / name).read_text()}")

    def set(self, **options):
        self.post("/sdapi/v1/options", **options)

    @contextmanager
    def restoring_settings(self):
        # The API lists no setting that was added late, such as Hypertile's.
        look = "from modules.shared import opts\nresult = {k: getattr(opts, k) for k in opts.data_labels}"
        before = self.run(look)
        yield self
        after = self.run(look)
        self.set(**{k: v for k, v in before.items() if after[k] != v and k != "sd_checkpoint_hash"})

    def make_hypernetwork(self):
        """Writes "h", which acts on cross-attention and on the narrowest self-attention."""
        self.run("""
            import torch
            from modules import shared
            from modules.hypernetworks import hypernetwork
            torch.manual_seed(0)
            hypernetwork.Hypernetwork("h", [32, 768], [1, 2, 1], "relu", "XavierNormal").save(
                shared.cmd_opts.hypernetwork_dir + "/h.pt")
            shared.reload_hypernetworks()
        """)

    def convert(self, **body):
        self.post("/trt-ext/v1/convert", **body)
        while (job := self.http.get("/trt-ext/v1/progress").json())["state"] == "running":
            time.sleep(0.05)
        assert job["state"] == "done", job
        return job

    def finish_background(self):
        self.run("from trt_ext.webui.host.unet_option import hook\nhook().router.background.wait()")

    def engine_files(self):
        return {path.name for path in self.data.glob("models/Unet-trt/**/engines/*")}

    def generate(self, unet="Automatic", mode="txt2img", **request):
        self.set(sd_unet=unet)
        return Picture(self.post(f"/sdapi/v1/{mode}", **self.request | request))

    def same_as_torch(self, route, limit=0.02, **request):
        """Generates with the engine, then in torch, and returns the first picture."""
        ours, torchs = self.generate(**request), self.generate("None", **request)
        assert torchs.route is None and torchs.pixels.std() > 5
        assert (ours.route or "").startswith(route), (ours.route, self.log.read_text()[-2000:])
        assert ours.distance(torchs) <= limit
        return ours


def installed(*extensions):
    return [name for name in extensions if (WEBUI / "extensions" / name).is_dir()]


def needs(*names):
    absent = ", ".join(name for name in names if not installed(name))
    return pytest.mark.skipif(bool(absent), reason=f"needs {absent} in the WebUI's extensions")


@contextmanager
def with_extensions(folder, extensions, *flags):
    """A WebUI with those of the extensions that are installed, and the models that they need."""
    data = make_data(folder, "sd1", extensions=installed(*extensions))
    (data / "ui-config.json").write_text("{}")  # NegPiP does not load without this file
    with WebUi(data, *flags) as server:
        log = server.log.read_text()
        assert "Error loading script" not in log, log
        server.run_file("make_controls.py")
        yield server


def load(server, checkpoint):
    """Also fails a test in which a script raised, which the WebUI only prints."""
    server.set(trt_ext_vae=False, trt_ext_fast_mode=1)
    server.set(sd_model_checkpoint=f"{checkpoint}.safetensors")
    start = len(server.log.read_text())
    yield server
    log = server.log.read_text()[start:]
    assert "Traceback" not in log, log


def using(*scripts):
    return {"alwayson_scripts": {name: {"args": args} for name, args in scripts}}


def unit(model="first", seed=0, **settings):
    model = f"{model}_sd15" if model else "None"
    image = noise_image(64, 64, seed)
    return {"enabled": True, "module": "none", "model": model, "image": image, **settings}


def controlnet(*units):
    return "ControlNet", list(units)


IMAGE_EMBEDDING = """
import base64, io, torch
file = io.BytesIO()
torch.save({"image_embeds": torch.linspace(-2, 2, 16)[None]}, file)
result = base64.b64encode(file.getvalue()).decode()
"""


def ip_adapter(webui):
    embedding = [webui.run(IMAGE_EMBEDDING)]
    return unit("ip-adapter", module="ip-adapter_clip_sd15", ipadapter_input=embedding)
