"""A real TensorBoard in a real browser."""

import contextlib
import csv
import re
import shutil
import subprocess
import sys
import urllib.parse
from pathlib import Path

import numpy as np
from playwright.sync_api import expect, sync_playwright

#: In milliseconds. TensorBoard's own page is slow to load on a busy machine.
PATIENCE = 40_000
expect.set_options(timeout=PATIENCE)
BLUE, ORANGE = (0x25, 0x63, 0xC9), (0xD2, 0x6D, 0x00)
CHOSEN = "[data-item][aria-current=true]"


@contextlib.contextmanager
def tensorboard(logdir, *options):
    """Yields its address."""
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={logdir}", "--host=127.0.0.1", "--port=0"]
    with subprocess.Popen([*command, "--reload_interval=1", *options], stderr=subprocess.PIPE, text=True) as server:
        try:
            said = (re.search(r"^TensorBoard \S+ at (http\S+)", line) for line in server.stderr)
            yield next(match[1] for match in said if match)
        finally:
            server.terminate()


@contextlib.contextmanager
def chromium():
    """The system's, or else the one that playwright installs."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        try:
            yield browser
        finally:
            browser.close()


class Tab:
    """A page of TensorBoard, the tab's frame in it, and its errors and requests to other hosts."""

    SIZE = {"width": 1400, "height": 820}  # noqa: RUF012

    def __init__(self, browser, address, theme="light"):
        self.page = page = browser.new_page(viewport=self.SIZE, color_scheme=theme)
        page.set_default_timeout(PATIENCE)
        self.problems = problems = []
        origin = urllib.parse.urljoin(address, "/")
        page.on("console", lambda said: said.type == "error" and problems.append(f"{said.text} {said.location}"))
        page.on("pageerror", lambda error: problems.append(error.stack))
        own = (origin, "data:", "blob:")
        page.on("request", lambda request: request.url.startswith(own) or problems.append(request.url))
        if address != origin:  # Older TensorBoards ask for their own fonts outside the path prefix.
            page.route(
                "**/font-roboto/*",
                lambda route: route.continue_(url=route.request.url.replace(address, origin).replace(origin, address)),
            )
        self.base = f"{address}?darkMode={str(theme == 'dark').lower()}"
        page.goto(f"{self.base}#pergrad")
        self.frame = page.frame_locator("iframe[src*=pergrad]")

    def __call__(self, selector, **filters):
        return self.frame.locator(selector, **filters)

    def visit(self, run, **state):
        """Type a link into the address bar, and wait for its run."""
        fields = ({"run": run} | state).items()
        hash = "#pergrad" + "".join(
            f"&pergrad.{name}={urllib.parse.quote(str(value), safe='')}" for name, value in fields
        )
        self("main").wait_for()
        self.page.evaluate("hash => location.hash = hash", hash)
        expect(self.field("Run")).to_have_value(run)

    def state(self):
        """What the address bar holds."""
        fields = urllib.parse.parse_qsl(urllib.parse.urlsplit(self.page.url).fragment)
        return {name.removeprefix("pergrad."): value for name, value in fields}

    def field(self, label):
        return self.frame.get_by_label(label, exact=True)

    def button(self, name):
        return self.frame.get_by_role("button", name=name, exact=True)

    def link(self, name):
        return self.frame.get_by_role("link", name=name)

    def show(self, view):
        self("nav").get_by_role("button", name=view).click()


def axes(chart):
    """The ends of a chart's axes, as it tells a screen reader: lowest and highest value, first and last step."""
    return [
        float(text.replace(",", "")) for text in re.findall(r"\d[\d,.]*(?:e-?\d+)?", chart.get_attribute("aria-label"))
    ]


def painted(chart, colour, opaque=True):
    """Where a chart has lines, or else bands, of a colour: the steps and the values of those pixels."""
    read = """(chart, [colour, opaque]) => {
        const canvas = chart.querySelector("canvas"), {data, width} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        const plot = chart.querySelector(".u-over"), found = [];
        for (let at = 0; at < data.length; at += 4)
            if (colour.every((part, i) => Math.abs(data[at + i] - part) < 8) && data[at + 3] > 20 && data[at + 3] > 150 === opaque)
                found.push([(at / 4 % width - plot.offsetLeft) / plot.offsetWidth, 1 - (Math.floor(at / 4 / width) - plot.offsetTop) / plot.offsetHeight]);
        return found;
    }"""  # noqa: E501
    expect(chart.locator("canvas")).to_be_visible()
    (low, high, first, last), (x, y) = axes(chart), np.reshape(chart.evaluate(read, [colour, opaque]), (-1, 2)).T
    return first + x * (last - first), low * (high / low) ** y


def downloaded(tab, control):
    with tab.page.expect_download() as download:
        control.click()
    download.value.save_as(path := Path("downloaded.csv").absolute())
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))
