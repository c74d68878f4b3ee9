"""A real browser. In a test module: `from tests.cli.browser import browser  # noqa: F401`."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

# Chromium talks to its makers when it starts, unless no name but this machine's resolves.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the program chromium or google-chrome")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=FLAGS) as started:
        yield started
