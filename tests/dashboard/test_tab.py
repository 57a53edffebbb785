"""The tab, in a browser, over a demo run and a run with names that would be markup."""

import csv
import json
import shutil
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

from lightning_pergrad import Monitor
from lightning_pergrad.dashboard.runs import read_history
from tests.dashboard.browser import chromium, open_tab, tensorboard

MARKUP = "<img src=x onerror=alert(1)> **NaN**"
expect.set_options(timeout=30_000)


def odd_run(folder, steps=40):
    model = nn.ModuleDict({"<b>layer": nn.Linear(4, 1)})
    options = {"sample_id": 1, "preview": lambda example: f"<script>{example[1]}", "log_every_n_steps": 5}
    with Monitor(model, folder, strict=True, **options) as monitor:
        for step in range(steps):
            x, ids = torch.randn(16, 4), [f"{MARKUP} {i}" for i in range(16)]
            x[3] *= 100 if step == 30 else 1
            with monitor.capture((x, ids)):
                monitor.watch(model["<b>layer"](x).square().mean()).backward()
            monitor.step()
            model.zero_grad()


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """Written in one place and served from another."""
    folder = tmp_path_factory.mktemp("written")
    torch.manual_seed(0)
    odd_run(folder / "lightning_logs/<i>odd & run")
    subprocess.run([sys.executable, "-m", "lightning_pergrad", "demo"], cwd=folder, check=True, capture_output=True)
    (folder / "lightning_logs/unlisted").mkdir()
    shutil.copytree(folder / "lightning_logs/version_0/pergrad", folder / "lightning_logs/unlisted/pergrad")
    return (folder / "lightning_logs").rename(tmp_path_factory.mktemp("moved") / "logs")


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def address(logs):
    with tensorboard(logs) as address:
        yield address


def show(tab, view):
    tab.locator("nav").get_by_role("button", name=view).click()


def click_a_flagged_point(page, tab):
    """Find one by its colour, as a person would."""
    find = """canvas => {
        const {data, width} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        for (let at = 0; at < data.length; at += 4)
            if (data[at] > 190 && data[at + 1] < 130 && data[at + 3] > 200) return [at / 4 % width, at / 4 / width];
    }"""
    canvas = tab.locator(".chart canvas").first
    expect(canvas).to_be_visible()
    page.wait_for_timeout(300)
    (x, y), box = canvas.evaluate(find), canvas.bounding_box()
    page.mouse.click(box["x"] + x, box["y"] + y + 2)


@pytest.mark.parametrize(
    ("theme", "options"), [("light", []), ("dark", ["--load_fast=false", "--path_prefix=/under/here"])]
)
def test_from_a_spike_to_its_sample(logs, browser, theme, options):
    flags = read_history(logs / "version_0/pergrad").flags
    with tensorboard(logs, *options) as address:
        page, tab, problems = open_tab(browser, address, theme)
        tab.get_by_label("Run").select_option("version_0")
        expect(tab.get_by_text(f"flagged ({len(flags)})")).to_be_visible()
        assert (tab.locator("html").get_attribute("class") == "dark") == (theme == "dark")

        click_a_flagged_point(page, tab)
        step = int(tab.get_by_role("heading", name="Step ").inner_text().removeprefix("Step "))
        sample = tab.locator(".detail h2").inner_text().removeprefix("Sample ")
        assert (step, int(sample)) in [(flag.step, flag.sample) for flag in flags]
        expect(tab.locator(".detail .shares")).to_contain_text("head.")

        tab.get_by_role("button", name="Open this sample").click()
        expect(tab.locator(".detail .chart canvas")).to_be_visible()
        expect(tab.locator(".detail h2")).to_have_text(f"Sample {sample}")
        expect(tab.locator(".detail img")).to_be_visible()
        page.close()
    assert problems == []


def test_tables_and_maps_can_be_worked(logs, browser, address):
    page, tab, problems = open_tab(browser, address)
    tab.get_by_label("Run").select_option("version_0")
    tab.get_by_label("Compare with").select_option("<i>odd & run")
    expect(tab.locator(".legend").first).to_contain_text("<i>odd & run")

    show(tab, "Layers")
    expect(tab.locator(".map canvas")).to_have_count(6)
    tab.get_by_role("button", name="Noise scale").click()
    expect(tab.locator(".key")).to_contain_text("Noise scale")
    tab.get_by_role("button", name="features").click()
    expect(tab.locator(".map canvas")).to_have_count(4)

    show(tab, "Samples")
    with page.expect_download() as download:
        tab.get_by_text("Download CSV").click()
    rows = list(csv.DictReader(Path(download.value.path()).read_text().splitlines()))
    assert len(rows) == 1797
    expect(tab.locator("td.sample").first).to_have_text(rows[0]["sample"])
    tab.get_by_role("button", name="Mean norm").click()
    expect(tab.locator("td.sample").first).to_have_text(max(rows, key=lambda row: float(row["mean_norm"]))["sample"])
    tab.get_by_label("Search samples").fill(rows[500]["sample"])
    expect(tab.locator("td.sample")).to_have_count(sum(rows[500]["sample"] in row["sample"] for row in rows[:1000]))
    page.close()
    assert problems == []


def test_ids_previews_and_names_stay_text(browser, address):
    page, tab, problems = open_tab(browser, address)
    tab.get_by_label("Run").select_option("<i>odd & run")
    for view, text in [("Layers", "<b>layer"), ("Samples", f"<script>{MARKUP} 3"), ("Step", f"Sample {MARKUP} 3")]:
        show(tab, view)
        expect(tab.locator("main")).to_contain_text(text)
        expect(tab.locator("main").locator("b, script, img")).to_have_count(0)
    page.close()
    assert problems == []
    html = get(address, "../text/text?tag=pergrad/outliers/text_summary&run=%3Ci%3Eodd+%26+run")[1]
    assert "&lt;img src=x onerror=alert(1)&gt; **NaN** 3" in json.loads(html)[0]["text"]


def get(address, route):
    try:
        with urllib.request.urlopen(urllib.parse.urljoin(f"{address}data/plugin/pergrad/", route)) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


@pytest.mark.parametrize(
    "route",
    [
        "overview",
        "overview?run=unlisted",
        "overview?run=version_0/../unlisted",
        "samples.csv?run=unlisted",
        "overview?run=version_0&optimizer=1",
        "overview?run=version_0&optimizer=x",
        "layers?run=version_0&metric=size",
        "step?run=version_0",
        "step?run=version_0&step=1.5",
        "sample?run=version_0",
    ],
)
def test_bad_parameters_get_a_400(address, route):
    assert get(address, "overview?run=version_0")[0] == 200
    assert get(address, route)[0] == 400


def test_the_empty_tab_says_what_to_do_and_fills_as_a_run_goes_on(browser, tmp_path):
    with tensorboard(tmp_path) as address:
        page, tab, problems = open_tab(browser, address)
        expect(tab.locator("pre")).to_contain_text("PerGradCallback()")
        odd_run(tmp_path / "live", 20)
        expect(tab.get_by_text("flagged (0)")).to_be_visible()
        torch.manual_seed(0)
        odd_run(tmp_path / "live")
        (events, *_) = sorted((tmp_path / "live").glob("events*"), reverse=True)
        events.write_bytes(events.read_bytes()[:-100])
        expect(tab.get_by_text(f"flagged ({len(read_history(tmp_path / 'live/pergrad').flags)})")).to_be_visible()
        page.close()
    assert problems == []


def test_the_plugin_does_not_import_torch():
    code = "import sys, lightning_pergrad.dashboard.plugin; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
