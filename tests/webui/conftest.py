import contextlib
import time

import pytest

from trt_ext.backends.toolchain import Toolchain, find_toolchain
from trt_ext.sampling.call import Call

from ..support import TINY_XL, write_checkpoint
from . import stand_in

MARKUP = "a <img src=x onerror=window.hacked=1> & <b>.safetensors"


@pytest.fixture
def modules(tmp_path, monkeypatch):
    pytest.importorskip("gradio", reason="needs a host's Gradio: EXTRA=test-webui, on Python 3.10")
    models = tmp_path / "Stable-diffusion"
    write_checkpoint(models / MARKUP)
    write_checkpoint(models / "sub" / "xl.safetensors", TINY_XL)
    (models / "broken <i>.ckpt").write_text("<html>Sign in</html>")
    modules = stand_in.install_modules()
    stand_in.complete(modules, monkeypatch)
    stand_in.reset(modules, tmp_path)
    yield modules
    from trt_ext.webui.jobs import JOBS

    while JOBS.cancel():
        time.sleep(0.05)


@pytest.fixture
def tried(modules, monkeypatch):
    """Makes "TensorRT" the SD Unet, so that converting ends by comparing with torch, in fp32."""
    from trt_ext.sampling.standalone import hooked
    from trt_ext.webui.host.unet_option import OPTION, hook, host

    def running_unet():
        return contextlib.nullcontext(lambda *call: hooked(hook())(Call(*call)))

    modules.shared.cmd_opts.no_half = True
    monkeypatch.setattr(modules.sd_unet, "get_unet_option", lambda: OPTION)
    monkeypatch.setattr(modules.sd_unet, "apply_unet", lambda: hook().begin_job())
    monkeypatch.setattr(host(), "running_unet", running_unet)
    yield
    hook().close()


@pytest.fixture
def tensorrt(modules, monkeypatch):
    """Real TensorRT builds, as for a card of 2 GB that is not there to run them."""
    from trt_ext.webui.host.adapter import Adapter

    monkeypatch.setattr(Adapter, "toolchain", lambda self, device: find_toolchain("tensorrt"))
    monkeypatch.setattr(Toolchain, "memory", 2 * 2**30)
