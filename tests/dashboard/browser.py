"""A real TensorBoard in a real browser."""

import contextlib
import re
import shutil
import subprocess
import sys
import urllib.parse

from playwright.sync_api import sync_playwright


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


def open_tab(browser, address, theme="light"):
    """The page, the tab's frame, and a list that collects errors and requests to other hosts."""
    page, problems = browser.new_page(viewport={"width": 1400, "height": 820}, color_scheme=theme), []
    origin = urllib.parse.urljoin(address, "/")
    page.on("console", lambda said: said.type == "error" and problems.append(f"{said.text} {said.location}"))
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("request", lambda request: request.url.startswith((origin, "data:")) or problems.append(request.url))
    # Older TensorBoards ask for their own fonts outside the path prefix.
    page.route(
        "**/font-roboto/*",
        lambda route: route.continue_(url=route.request.url.replace(address, origin).replace(origin, address)),
    )
    page.goto(f"{address}?darkMode={str(theme == 'dark').lower()}#pergrad")
    return page, page.frame_locator("iframe[src*=pergrad]"), problems
