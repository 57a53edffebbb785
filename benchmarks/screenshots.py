"""Take the manual's pictures of the tab, from the demo.

python -m benchmarks.screenshots [LOGS]

LOGS is the `lightning_logs` of one `pergrad demo`. Without it, the demo is run first.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.dashboard.browser import Tab, chromium, tensorboard

IMAGES = Path(__file__).parents[1] / "docs" / "images"
DIGITS, TEXT = "version_0", "text/version_0"


class Picture(NamedTuple):
    run: str
    #: What a link to the view holds, and an element that is there once it has been drawn.
    state: dict
    drawn: str
    theme: str = "light"
    height: int = 820


PICTURES = {
    "overview": Picture(DIGITS, {}, ".chart canvas"),
    "samples": Picture(DIGITS, {"view": "samples"}, ".detail .chart canvas", height=1000),
    "text": Picture(TEXT, {"view": "samples", "cause": "label"}, ".detail .token"),
    "layers": Picture(TEXT, {"view": "layers"}, ".strip canvas", "dark"),
    "sources": Picture(TEXT, {"view": "sources"}, ".chart canvas"),
    "explain": Picture(DIGITS, {"view": "explain"}, ".tile img"),
    "step": Picture(DIGITS, {"view": "step"}, ".detail .shares", "dark", 600),
}


def take(logs):
    with tensorboard(logs) as address, chromium() as browser:
        tabs = {theme: Tab(browser, address, theme) for theme in ("light", "dark")}
        for name, picture in PICTURES.items():
            tab = tabs[picture.theme]
            tab.page.set_viewport_size(Tab.SIZE | {"height": picture.height})
            tab.visit(picture.run, **picture.state)
            tab(picture.drawn).first.wait_for()
            tab.page.wait_for_timeout(1000)  # For the answers that come after the first.
            assert tab.problems == []
            tab.page.screenshot(path=IMAGES / f"{name}.png")
            print(IMAGES / f"{name}.png")


def main(logs=None):
    with tempfile.TemporaryDirectory() as folder:
        if logs is None:
            subprocess.run([sys.executable, "-m", "lightning_pergrad", "demo"], cwd=folder, check=True)
        take(logs or Path(folder, "lightning_logs"))


if __name__ == "__main__":
    main(*sys.argv[1:])
