"""The machine's own Chromium, under Playwright, which then downloads nothing."""

import contextlib
import os
import shutil

from playwright.async_api import async_playwright, expect

NAMES = ("chromium", "chromium-browser", "google-chrome")  # as in scripts/test

expect.set_options(timeout=60_000)


@contextlib.asynccontextmanager
async def chromium():
    path = os.environ.get("COG_LLM_TEST_CHROMIUM") or next(
        filter(None, map(shutil.which, NAMES)), None
    )
    assert path, "These tests need Chromium. Run scripts/test, which installs it."
    # Names under .test lead to this machine, as a rebound name would, and no other leads anywhere.
    names = "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    async with async_playwright() as driver:
        browser = await driver.chromium.launch(
            executable_path=path, args=[names, "--no-proxy-server", "--disable-quic"]
        )
        try:
            yield browser
        finally:
            await browser.close()
