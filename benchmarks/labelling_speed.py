"""How soon ``label`` shows the next screen of 100,000 images in Chromium, and the server's peak of memory.

``python -m benchmarks.labelling_speed [embed]``

The images are the gallery of ``similar``, under the default encoder, and the true labels answer. A time runs
from Enter, over the save and the refit, until every picture of the next screen has loaded. ``embed`` stops
once all are embedded, which takes longest. The memory needs Linux.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from playwright.sync_api import Page, sync_playwright

from benchmarks.harness import RESULTS, Ledger, verdict
from benchmarks.similar import gallery_folder

CACHE = RESULTS / "labelling-cache"
SCREENS, MOST_SECONDS, MOST_BYTES = 20, 0.3, 2 * 2**30
_OFFLINE = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
_ASK = "([action, body]) => import('./server.js').then((server) => server.ask(action, body))"
_PRESS_ENTER = """async () => {
    const started = performance.now(), last = document.querySelector(".card");
    document.body.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter", bubbles: true }));
    const hasLoaded = () => [...document.querySelectorAll(".card img")].every((image) => image.naturalWidth);
    while (last.isConnected || !hasLoaded()) await new Promise((resolve) => setTimeout(resolve, 2));
    return (performance.now() - started) / 1000;
}"""


@contextmanager
def served(cache: Path, found: dict[str, Any]) -> Iterator[Page]:
    """The page of a new server, whose table is thrown away. Its peak of memory goes into ``found``."""
    with tempfile.TemporaryDirectory() as home, sync_playwright() as playwright:
        Path(home, "images").symlink_to(gallery_folder())
        command = [sys.executable, "-m", "fewsight", "label", home, "--no-browser"]
        environment = os.environ | {"FEWSIGHT_CACHE": str(cache)}
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
            try:
                address = next(match[0] for line in server.stderr if (match := re.search(r"http\S+", line)))
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_OFFLINE)
                # All twenty are in view, so that one Enter accepts them.
                page = browser.new_page(viewport={"width": 1600, "height": 1600})
                page.set_default_timeout(0)
                page.goto(address)
                page.locator("footer").wait_for()
                yield page
                status = Path(f"/proc/{server.pid}/status").read_text()
                found["peak bytes"] = 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])
            finally:
                server.kill()


def wait_until_embedded(page: Page, count: float) -> None:
    while (status := page.evaluate(_ASK, ["status", {}]))["embedded"] < min(count, status["images"]):
        page.wait_for_timeout(1000)


def next_screens(page: Page, corrects: bool) -> list[float]:
    classes = page.locator("#classes button span:not(.hint)").all_inner_texts()
    seconds = []
    for _ in range(SCREENS):
        for card in page.locator(".card").all() if corrects else ():
            true = Path(card.get_attribute("title")).parent.name
            if card.inner_text() != f"{true}?":
                card.click()
                page.keyboard.press(str((classes.index(true) + 1) % 10))
        page.wait_for_timeout(1000)
        seconds.append(page.evaluate(_PRESS_ENTER))
    return seconds


def measure(cache: Path, embedded: float, screens: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    with served(cache, found) as page:
        if screens == "labelling":
            page.evaluate(_ASK, ["folders", {"are_classes": False}])
            for folder in sorted(path.name for path in gallery_folder().iterdir()):
                page.evaluate(_ASK, ["add-class", {"name": folder}])
        wait_until_embedded(page, embedded)
        if screens:
            page.reload()
            page.locator(".card").first.wait_for()
            found["seconds"] = next_screens(page, corrects=screens == "labelling")
    return found


def while_embedding() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        return measure(Path(cache), 500, "labelling")


def main() -> None:
    ledger = Ledger("labelling_speed")
    works = {"embedding all": lambda: measure(CACHE, np.inf, "")}
    if "embed" not in sys.argv:
        works["labelling"] = lambda: measure(CACHE, np.inf, "labelling")
        works["reviewing 100,000 labels"] = lambda: measure(CACHE, np.inf, "review")
        works["labelling while it embeds"] = while_embedding
    for name, work in works.items():
        found = ledger.measure(name, work)
        print(f"{name}: {found['peak bytes'] / 2**30:.2f} GiB, {verdict(found['peak bytes'] < MOST_BYTES)}")
        if seconds := found.get("seconds"):
            times = (
                f"{1000 * np.median(seconds):.0f} ms at the median, and {1000 * max(seconds):.0f} at worst"
            )
            print(f"  {times}, {verdict(max(seconds) < MOST_SECONDS)}", flush=True)


if __name__ == "__main__":
    main()
