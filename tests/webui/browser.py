"""Chromium, kept to one server."""

import contextlib
import re
import shutil

import pytest

playwright = pytest.importorskip(
    "playwright.sync_api", reason="needs Playwright, from the test extra"
)
expect = playwright.expect
expect.set_options(timeout=60_000)
CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")


@contextlib.contextmanager
def open_page(url, script=""):
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM).new_page()
        page.set_default_timeout(60_000)
        page.route(lambda address: not address.startswith(url), lambda route: route.abort())
        page.add_init_script(script)
        page.goto(url)
        yield page


def live(page, name):
    return page.locator(f"[data-trt={name}]")


def says(page, name, pattern, **options):
    expect(live(page, name)).to_contain_text(re.compile(pattern, re.S), **options)


def type_number(page, name, value):
    page.fill(f"#{name} input[type=number]", str(value))


def pick(page, name, option):
    """In a dropdown."""
    page.click(f"#{name} input")
    page.locator(f"#{name} li[data-value='{option}'], #{name} li[aria-label='{option}']").click()
    page.locator(f"#{name} input").blur()
