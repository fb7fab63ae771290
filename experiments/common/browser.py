"""Starts `fsljax label` and the system's Chromium, for the browser test and for the timings."""

import contextlib
import shutil
import subprocess
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from playwright.sync_api import Browser


def find_chromium() -> str | None:
    return shutil.which("chromium") or shutil.which("chromium-browser")


@contextlib.contextmanager
def chromium() -> Iterator["Browser"]:
    """Yields a headless Chromium that can look up no host, so that it reaches only 127.0.0.1."""
    from playwright.sync_api import sync_playwright

    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(), args=[offline, "--no-proxy-server"])


@contextlib.contextmanager
def label_server(*arguments: object) -> Iterator[str]:
    """Runs `fsljax label` with these arguments, yields its address, and then kills it without warning."""
    command = [sys.executable, "-c", "import sys, fsljax.cli; sys.exit(fsljax.cli.main())"]
    words = ["label", *map(str, arguments), "--no-browser"]
    with subprocess.Popen([*command, *words], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            if not (address := server.stdout.readline().strip()):
                raise RuntimeError("fsljax label ended without printing an address.")
            yield address
        finally:
            server.kill()
