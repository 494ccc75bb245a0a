"""A new user's first minutes, in a browser and a copy of the WebUI that has none of our packages.

pip installs into that copy from its usual index.
"""

import contextlib
import re
import shutil
import time

import pytest

from ..backends import mock_driver
from ..support import ROOT
from ..webui.browser import expect, live, needs_chromium, open_page
from .packages import clean_python, freeze, output
from .server import ON_CPU, PYTHON, WEBUI, WebUi, make_data, needs_webui

pytestmark = [needs_webui, needs_chromium]
THEIRS = ["Unet-trt/sd1.trt", "Unet-trt/model.json", "Unet-onnx/sd1.onnx"]
ON_THE_CARD = """
    from trt_ext.backends.toolchain import find_toolchain
    from trt_ext.webui import machine
    machine.why_on_cpu = lambda: None
    machine.host().toolchain = lambda device: find_toolchain("tensorrt")
"""


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    """The working tree as a repository."""
    folder = tmp_path_factory.mktemp("remote") / "trt-ext"
    output("git", "init", "-q", folder)
    git = ["git", "-C", folder, f"--work-tree={ROOT}", "-c", "user.name=a", "-c", "user.email=a@b"]
    output(*git, "add", "--all")
    output(*git, "commit", "-qm", "All")
    return folder.as_uri()


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    data = make_data(tmp_path_factory.mktemp("data"), "sd1")
    (data / "extensions" / "trt-ext").unlink()
    for name in THEIRS:
        (path := data / "models" / name).parent.mkdir(exist_ok=True)
        path.write_text("theirs")
    return data


class CleanWebUi(WebUi):
    """Launched as webui.bat does it. Another TensorRT extension has left files and a package."""

    patience = 1800  # pip runs first

    def __init__(self, folder, template):
        super().__init__(folder / "webui")
        self.home, self.flags = self.data, ON_CPU
        self.environment["SD_WEBUI_RESTART"] = "tmp/restart"

        own = {".git", "venv", "models", "extensions", "repositories", "config.json", "outputs"}
        shutil.copytree(WEBUI, self.data, ignore=lambda at, _: own if at == str(WEBUI) else ())
        shutil.copytree(template, self.data, dirs_exist_ok=True)
        (self.data / "repositories").symlink_to(WEBUI / "repositories")

        self.python, self.packages = clean_python(PYTHON, folder / "venv")
        (info := self.packages / "tensorrt-9.0.1.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: tensorrt\nVersion: 9.0.1\n")
        (self.packages / "tensorrt.py").write_text("__version__ = '9.0.1'")

    def __exit__(self, *error):
        if self.process.poll() is None:
            super().__exit__(*error)

    def freeze(self):
        return freeze(self.python)

    def clone(self, address):
        output("git", "clone", "-q", address, self.data / "extensions" / "trt-ext")

    @contextlib.contextmanager
    def tab(self, name):
        with open_page(self.url) as page:
            page.locator("#tabs > .tab-nav").get_by_role("button", name=name, exact=True).click()
            yield page


@pytest.fixture
def webui(tmp_path, template):
    return CleanWebUi(tmp_path, template)


def install_from_url(page, address):
    page.get_by_role("button", name="Install from URL").click()
    page.get_by_label("URL for extension's git repository").fill(address)
    page.get_by_role("button", name="Install", exact=True).click()
    expect(page.locator("#extension_install_result.prose")).to_contain_text(
        "Installed into", timeout=300_000
    )


def convert_and_generate(webui):
    with webui.tab("TensorRT") as page:
        expect(live(page, "checkpoint")).to_contain_text("No NVIDIA card was found")
        page.click("#trt_ext_convert")
        expect(live(page, "job")).to_contain_text(re.compile("✔ Done in.*× the speed"))
    with webui.tab("txt2img") as page:
        expect(page.locator("#txt2img_trt_ext_badge")).to_have_text("⚡ engine pinned")
        for name, value in {"steps": 2, "width": 256, "height": 256}.items():
            page.fill(f"#txt2img_{name} input[type=number]", str(value))
        page.click("#txt2img_generate")
        expect(page.locator("#html_info_txt2img.prose")).to_contain_text("TensorRT: engine range")
    assert "Traceback" not in webui.log.read_text()


def test_install_from_url_then_apply_and_restart(webui, address):
    before = webui.freeze()
    with webui, webui.tab("Extensions") as page:
        install_from_url(page, address)
        page.get_by_role("button", name="Installed", exact=True).click()
        page.get_by_role("button", name="Apply and restart UI").click()
        assert webui.process.wait(60) == 0 and (webui.data / "tmp" / "restart").exists()
    with webui:
        assert "TensorRT: installing" not in webui.log.read_text()
        convert_and_generate(webui)
        with webui.tab("TensorRT") as page:
            page.get_by_text("Many checkpoints").click()
            page.click("#trt_ext_export")
            expect(live(page, "job")).to_contain_text("1 exported")
    assert webui.freeze() == before | {"onnx==1.16.1", "onnxruntime==1.20.1"}
    assert {(webui.data / "models" / name).read_text() for name in THEIRS} == {"theirs"}

    def seconds():
        start = time.perf_counter()
        assert not output(webui.python, webui.data / "extensions" / "trt-ext" / "install.py")
        return time.perf_counter() - start

    assert min(seconds() for _ in range(5)) < 0.3


def test_install_from_url_then_reload_ui(webui, address):
    with webui:
        with webui.tab("Extensions") as page:
            install_from_url(page, address)
            page.get_by_text("Reload UI", exact=True).last.click()
            webui.wait_for_restart()
        convert_and_generate(webui)


@pytest.mark.parametrize(
    "card, online, added, message",
    [
        (None, False, 0, "ONNX Runtime is not installed.*network.*venv.* -m pip install"),
        (mock_driver.GOOD_CARD, False, 0, "TensorRT 9.0.1 is too old.*network.*tensorrt-rtx-cu12"),
        (mock_driver.OLD_CARD, True, 1, "GTX 1080 is too old.*RTX 20 series"),
        (mock_driver.OLD_DRIVER, True, 1, "runs CUDA 11.8.*Update the driver"),
        (mock_driver.GOOD_CARD, True, 4, "Green.*of this card's 12 GB"),
    ],
)
def test_the_tab_says_how_things_stand(webui, address, tmp_path, card, online, added, message):
    if card:
        webui.environment |= mock_driver.environment(tmp_path, card)
    if not online:
        (empty := tmp_path / "no packages").mkdir()
        webui.environment |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": empty.as_uri()}
    webui.clone(address)
    before = webui.freeze()
    with webui:
        if card == mock_driver.GOOD_CARD:
            with webui.tab("TensorRT") as page:
                expect(live(page, "checkpoint")).to_contain_text("not using the RTX 3060")
        if card and card != mock_driver.OLD_DRIVER:  # with that, torch stays on the CPU anyway
            webui.run(ON_THE_CARD)
        with webui.tab("TensorRT") as page:
            expect(page.locator("#tab_trt_ext")).to_contain_text(re.compile(message))
        assert webui.generate().pixels.std() > 5
    after = webui.freeze()
    assert after >= before and len(after - before) == added
    assert "Traceback" not in webui.log.read_text()
