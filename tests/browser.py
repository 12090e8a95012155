"""The system's Chromium, headless and with its own networking turned off."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
_LOCAL = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@contextlib.contextmanager
def browser_page(**options):
    path = shutil.which("chromium") or shutil.which("google-chrome")
    assert path, "this needs Chromium on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=[*_QUIET, _LOCAL])
        with contextlib.closing(browser):
            yield browser.new_page(**options)
