"""The tab, in a browser."""

import json
import re
import shutil
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from tensorboard.summary.writer.event_file_writer import EventFileWriter
from torch import nn

from lightning_pergrad import Monitor, read_marks
from lightning_pergrad.output.link import link
from tests.dashboard.browser import BLUE, CHOSEN, ORANGE, Tab, axes, downloaded, painted, tensorboard
from tests.dashboard.folders import NAN, faulty, line, outlier, picture, png, ranked, row, steady, write

MARKUP = "<img src=x onerror=alert(1)> **NaN**"


class Net(nn.Module):
    """With a parameter of its own beside its layers, and a frozen block."""

    def __init__(self):
        super().__init__()
        self.pos, self.stem, self.head = nn.Parameter(torch.zeros(4)), nn.Linear(4, 4), nn.Linear(4, 1)
        self.stem.requires_grad_(False)

    def forward(self, x):
        return self.head(self.stem(x) + self.pos)


def train(folder, spoil=lambda step, x: None, batch=16, names="{}", **options):
    """Sixty real steps, on samples that are each seen once."""
    model = nn.ModuleDict({"net": Net()})
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with Monitor(model, folder, strict=True, sample_id=2, log_every_n_steps=10, **options) as monitor:
        for step in range(60):
            x, y, ids = (
                torch.randn(batch, 4),
                torch.randn(batch, 1),
                [names.format(step * batch + i) for i in range(batch)],
            )
            spoil(step, x)
            with monitor.capture((x, y, ids)):
                monitor.watch(nn.functional.mse_loss(model["net"](x), y)).backward()
            monitor.step()
            optimizer.step()
            optimizer.zero_grad()


def drag(tab, chart, start, end):
    """Between two shares of the chart's width."""
    box = chart.locator(".u-over").bounding_box()
    tab.page.mouse.move(box["x"] + start * box["width"], box["y"] + 50)
    tab.page.mouse.down()
    tab.page.mouse.move(box["x"] + end * box["width"], box["y"] + 50, steps=3)
    tab.page.mouse.up()


def test_a_run_that_went_nan_says_since_when_and_where_and_its_curves_stop(tab, logs):
    train(logs / "nan", lambda step, x: step == 43 and x[3].fill_(NAN))
    tab.visit("nan")
    expect(tab(".headline")).to_have_text("Not finite since step 43")
    expect(tab(".verdict")).to_contain_text("net.head")
    expect(tab(".mini")).to_have_text([str(43 * 16 + 3)])
    expect(tab(".answers")).to_contain_text("before step 43")
    for chart in tab(".chart").all():
        assert 35 < painted(chart, BLUE)[0].max() < 43.5

    tab.link("Open step 43").click()
    expect(tab(".detail h2")).to_have_text(f"Sample {43 * 16 + 3}")
    expect(tab(".detail")).to_contain_text("first turned not finite at net.head")
    expect(tab(".detail .shares")).to_have_count(0)
    tab.show("Layers")
    expect(tab(".line", has_text="net.head").locator(".spoiled")).to_have_count(1)


def test_a_whole_batch_that_is_not_finite_blames_no_sample(tab, logs):
    after = [line(step, NAN, [NAN] * 3, not_finite={"step": 43, "layer": "net.b"}) for step in (49, 59)]
    write(logs / "diverged", steady(40) + after, [[43, 0, at, at, NAN] for at in range(16)], ranked(16, cause="hard"))
    tab.visit("diverged")
    expect(tab(".answers")).to_contain_text("No one sample stands out")
    expect(tab(".mini")).to_have_count(0)


def test_zooming_into_the_steps_before_an_explosion_shows_the_lead_up(tab, logs):
    write(logs / "explosion", [line(step, 1 + step / 4000 if step < 3900 else 1e25) for step in range(4000)])
    tab.visit("explosion")
    chart = tab(".chart").first
    expect(chart).to_have_attribute("aria-label", re.compile(r"e2\d, steps 0 to 4,0"))
    assert painted(chart, BLUE)[1].min() < 2
    with tab.page.expect_response(re.compile("overview.*from=")) as response:
        drag(tab, chart, 0.75, 0.95)
    assert set(np.diff(response.value.json()["steps"])) == {1}
    expect(chart).to_have_attribute("aria-label", re.compile(r"to \d\.\d+, steps 3,0\d\d to 3,8"))
    steps, values = painted(chart, BLUE)
    assert np.ptp(steps) > 750
    assert 1.6 < values.min() < 1.8
    tab.button("Show all steps").click()
    expect(chart).to_have_attribute("aria-label", re.compile("steps 0 to 4,0"))


def test_a_live_run_keeps_the_zoom_the_rows_the_choice_and_the_focus(tab, logs):
    rows = ranked(400)
    write(logs / "live", steady(), rows=rows)
    tab.visit("live")
    drag(tab, tab(".chart").first, 0.2, 0.6)
    expect(tab.button("Show all steps")).to_be_visible()
    zoomed = axes(tab(".chart").first)[2:]
    tab(".chart canvas").first.evaluate("canvas => canvas.id = 'same'")
    write(logs / "live", steady(300), [[250, 0, 0, 7, 50.0]], rows)
    expect(tab(".legend").first).to_contain_text("flagged (1)")
    assert axes(tab(".chart").first)[2:] == zoomed
    expect(tab("#same")).to_be_visible()

    tab.show("Samples")
    tab.button("All 400").click()
    expect(tab(".detail h2")).to_have_text("Sample 0")
    write(logs / "live", steady(400), rows=[row(999, 3.0), *rows])
    expect(tab("td.sample").first).to_have_text("999")
    expect(tab(".detail h2")).to_have_text("Sample 0")

    tab.button("Show more").click()
    tab("tr[data-sample='150']").click()
    write(logs / "live", steady(500), rows=[*rows[1:149], rows[150], rows[149], *rows[151:]])
    expect(tab("td.sample").first).to_have_text("1")
    expect(tab("td.sample")).to_have_count(200)
    expect(tab(".detail h2")).to_have_text("Sample 150")
    expect(tab("tr[data-sample='150']")).to_be_focused()
    expect(tab("tr[data-sample='150']")).to_be_in_viewport()


def test_reloading_a_copied_link_and_back_all_keep_the_place(tab, logs):
    name, sample = "older & 100% é", "a=b&c #d"
    write(
        logs / name,
        steady(),
        rows=[row(1, 2.0), row(sample)],
        outliers=[outlier(30, 3, 1, 90.0), outlier(70, 2, sample, 20.0)],
    )
    write(logs / "newer", steady())
    tab.visit("newer")
    tab.field("Run").select_option(name)
    tab.show("Step")
    tab(".spikes").get_by_text("step 70").click()
    expect(tab(".detail h2")).to_have_text(f"Sample {sample}")
    copied = tab.link("Open this sample").get_attribute("href")
    tab.link("Open this sample").click()
    assert tab.page.url == copied

    tab.page.reload()
    expect(tab.field("Run")).to_have_value(name)
    expect(tab(".two .detail h2")).to_have_text(f"Sample {sample}")
    for text in ("Step 70", "Step 30", "Gradient norms"):
        tab.page.go_back()
        expect(tab("h2", has_text=text)).to_be_visible()
    tab.page.go_back()
    expect(tab.field("Run")).to_have_value("newer")
    tab.page.go_forward()
    expect(tab.field("Run")).to_have_value(name)


def test_the_printed_link_opens_its_run_and_never_another(tab, logs):
    write(logs / "a/version_0", steady(), outliers=[outlier(30, 3, 1, 90.0)])
    write(logs / "a/version_0", steady(noise=(2, 1, 3)), label="pergrad_critic")
    tab("main").wait_for()

    def follow(address):
        tab.page.evaluate("hash => location.hash = hash", urllib.parse.urlsplit(address).fragment)

    follow(link(logs / "a/version_0/pergrad", "step", 30))
    expect(tab.field("Run")).to_have_value("a/version_0")
    expect(tab("h2", has_text="Step 30")).to_be_visible()
    follow(link(logs / "a/version_0/pergrad_critic"))
    expect(tab(".headline")).to_have_text("Mostly signal")
    follow(link(logs.parent / "elsewhere/a/version_0"))
    expect(tab("main")).to_contain_text("does not list that run")


def test_a_request_that_fails_once_is_made_again(tab, logs):
    write(logs / "flaky", steady())
    tab.visit("flaky")
    tab.page.route("**/pergrad/layers?*", lambda route: route.abort(), times=1)
    tab.show("Layers")
    expect(tab(".trouble")).to_be_visible()
    expect(tab(".strip")).to_have_count(2)
    expect(tab(".trouble")).to_have_count(0)
    assert "ERR_FAILED" in tab.problems.pop()


def test_updates_go_on_while_the_run_menu_has_the_focus(tab, logs):
    write(logs / "menu", steady())
    tab.visit("menu")
    expect(tab(".headline")).to_have_text("Mostly noise")
    tab.field("Run").focus()
    write(logs / "menu", steady(300, noise=(2, 1, 3)))
    expect(tab(".headline")).to_have_text("Mostly signal")
    expect(tab.field("Run")).to_be_focused()


def test_an_empty_tab_fills_and_says_when_its_server_has_stopped(browser, tmp_path):
    """Also in the dark theme, under a path prefix, on a run's own folder, and with TensorBoard's other loader."""
    options = "--load_fast=false", "--path_prefix=/under/here"
    with tensorboard(tmp_path, *options) as address:
        tab = Tab(browser, address, "dark")
        expect(tab("pre")).to_contain_text("PerGradCallback()")
        expect(tab("html")).to_have_class("dark")
        EventFileWriter(str(tmp_path)).close()
        write(tmp_path, steady())
        expect(tab.field("Run")).to_have_text(tmp_path.name)
        expect(tab(".headline")).to_have_text("Mostly noise")
        assert tab.problems == []
    expect(tab(".trouble")).to_contain_text("may be out of date")
    expect(tab(".headline")).to_have_text("Mostly noise")
    tab.page.close()


@pytest.mark.parametrize(
    ("noise", "headline"),
    [((40, 0, 90), "Too early to tell"), ((22, 18, 27), "Mostly noise"), ((NAN, 30, np.inf), "Mostly noise")],
)
def test_an_interval_is_a_band_and_one_above_the_batch_is_mostly_noise(tab, logs, noise, headline):
    write(logs / f"interval {noise[1]}", steady(noise=noise))
    tab.visit(f"interval {noise[1]}")
    expect(tab(".headline")).to_have_text(headline)
    chart = tab(".chart").last
    (low, high, *_), (steps, values) = axes(chart), painted(chart, BLUE, opaque=False)
    assert np.ptp(steps) > 180
    assert (values.min(), values.max()) == pytest.approx((max(low, noise[1]), min(high, noise[2])), rel=0.05)


def test_compared_runs_each_have_their_own_batch_and_keep_their_colours(tab, logs):
    for name, batch, scale in [("small", 16, 60), ("middle", 64, 30), ("large", 256, 100)]:
        write(logs / name, steady(batch=batch, noise=(scale, 0.9 * scale, 1.1 * scale)))
    tab.visit("small")
    tab.field("Compare with").select_option("large")
    expect(tab(".compared strong")).to_have_text(["Mostly noise", "Mostly signal"])

    def check():
        for colour, batch, scale in [(BLUE, 16, 60), (ORANGE, 256, 100)]:
            values = painted(tab(".chart").last, colour)[1]
            assert (values.min(), values.max()) == pytest.approx(sorted([batch, scale]), rel=0.06)

    check()
    tab.field("Compare with").select_option("middle")
    tab.field("Run").select_option("large")
    expect(tab(".headline")).to_have_text("Mostly signal")
    expect(tab(".compared strong")).to_have_count(3)
    check()
    before = tab(".compared .name", has_text="middle").get_attribute("style")
    tab.button("Stop comparing with small").click()
    expect(tab(".compared strong")).to_have_count(2)
    assert tab(".compared .name", has_text="middle").get_attribute("style") == before


def test_a_search_puts_that_very_id_first_wherever_it_ranks(tab, logs):
    write(logs / "many", steady(), rows=ranked(3000, lambda rank: 2999 - rank))
    tab.visit("many", view="samples")
    for sample in ("12", "1500"):
        tab.field("Search samples").fill(sample)
        expect(tab("td.sample").first).to_have_text(sample)
        expect(tab(".detail h2")).to_have_text(f"Sample {sample}")
        expect(tab(".samples")).to_contain_text(f"{sum(sample in str(i) for i in range(3000))} of 3,000")
    expect(tab.field("Search samples")).to_be_focused()
    tab.button("All 3,000").click()
    tab.button("Sample").click()
    expect(tab("td.sample").nth(2)).to_have_text("2")
    assert len(downloaded(tab, tab.link("Download CSV"))) == 3001


@pytest.mark.parametrize(
    "pattern",
    [
        "/mnt/datasets/imagenet/train/n01440764/image_{0:05}.JPEG",
        "/mnt/datasets/patients/case_{1:03}/scans/axial/t1/slice_{2:03}.png",
    ],
)
def test_paths_as_ids_can_be_told_apart(tab, logs, pattern):
    ids, name = [pattern.format(i, i // 2, i % 2) for i in range(16)], f"paths {len(pattern)}"
    spike = outlier(30, 0, ids[0], 90.0, ranked=[[at, key, 1.0] for at, key in enumerate(ids)])
    write(
        logs / name, steady(), [], ranked(16, ids.__getitem__, cause="hard"), [spike], {key: picture() for key in ids}
    )
    for state, names, count in [
        ({}, ".mini .name", 6),
        ({"view": "samples", "cause": "hard"}, ".samples .id", 16),
        ({"view": "samples", "cause": "all"}, "td.sample", 16),
        ({"view": "step"}, ".three td.sample", 16),
    ]:
        tab.visit(name, **state)
        expect(tab(names)).to_have_count(count)
        assert len(set(tab(names).all_inner_texts())) == count
        assert tab(names).evaluate_all("all => all.every(each => each.scrollWidth <= each.clientWidth)")


@pytest.mark.parametrize("width", [900, 600])
def test_a_narrow_window_has_the_chosen_details_in_view(tab, logs, width):
    write(logs / "narrow", steady(), rows=ranked(100), outliers=[outlier(30, 3, 1, 90.0)])
    tab.page.set_viewport_size({"width": width, "height": 700})
    for state, sample in [({"view": "samples", "cause": "all"}, "99"), ({"view": "step"}, "515")]:
        tab.visit("narrow", **state)
        tab("td.sample", has_text=sample).click()
        expect(tab(".detail h2")).to_have_text(f"Sample {sample}")
        for part in (".detail h2", f"tr{CHOSEN}"):
            expect(tab(part)).to_be_in_viewport()
        assert tab("main").evaluate(
            "main => main.scrollWidth <= main.clientWidth && main.scrollHeight <= main.clientHeight"
        )


def test_the_keyboard_keeps_its_focus_after_each_action(tab, logs):
    lines = steady(names=("a.x", "a.y", "b"), sq_norms=(1, 2, 3))
    write(logs / "keys", lines, rows=ranked(20), outliers=[outlier(30, 3, 1, 90.0), outlier(70, 2, 5, 20.0)])
    tab.visit("keys")
    keyboard = tab.page.keyboard
    for name, result in [
        ("Layers", ".strip"),
        ("Variance", ".key:has-text('Variance')"),
        ("a", "[aria-expanded=false]"),
        ("Samples", ".tile"),
        ("All 20", "table"),
        ("Mean norm", ".mean_norm[aria-sort=descending]"),
    ]:
        tab.button(name).press("Enter")
        expect(tab(result).first).to_be_visible()
        expect(tab.button(name)).to_be_focused()
    for key in ("Tab", "Tab", "ArrowDown", "ArrowDown"):
        keyboard.press(key)
    expect(tab(".detail h2")).to_have_text("Sample 2")
    expect(tab("tr[data-sample='2']")).to_be_focused()

    tab.show("Step")
    tab(f".spikes {CHOSEN}").press("ArrowDown")
    expect(tab("h2", has_text="Step 70")).to_be_visible()
    expect(tab(f".spikes {CHOSEN}")).to_be_focused()
    tab.link("Open this sample").press("Enter")
    expect(tab(".two .detail h2")).to_have_text("Sample 5")
    expect(tab("main:focus-within")).to_be_visible()


def test_unknown_and_frozen_layers_look_like_neither_small_nor_zero(tab, logs):
    names = ("small", "large", "dead", "frozen", "uncovered")
    write(logs / "kinds", steady(names=names, sq_norms=(1e-9, 1, 0, NAN, NAN), frozen=[3]))
    tab.visit("kinds", view="layers")
    expect(tab(".strip")).to_have_text(["", "", "zero", "frozen or unused", "not measured"])
    opacity = "all => all.map(canvas => canvas.getContext('2d').getImageData(400, 0, 1, 1).data[3])"
    assert tab(".strip canvas").evaluate_all(opacity) == [255, 255, 0, 0, 0]
    patterns = tab(".patch").evaluate_all("all => all.map(patch => getComputedStyle(patch).backgroundImage)")
    assert (len(set(patterns)), patterns[0]) == (3, "none")


def test_a_real_run_names_its_frozen_block_and_a_modules_own_parameter(tab, logs):
    train(logs / "frozen")
    tab.visit("frozen", view="layers")
    expect(tab(".line")).to_have_text(["net.pos", "net.stemfrozen or unused", "net.head"])
    tab.show("Overview")
    expect(tab(".shares .name")).to_have_text(["net.head", "net.pos"])


def test_a_fresh_spike_waits_for_its_details_and_a_mild_one_says_that_it_has_none(tab, logs):
    write(logs / "fresh", steady(), [[195, 0, 3, 7, 1e6]], status={"step": 189})
    tab.visit("fresh", view="step")
    expect(tab(".detail")).to_contain_text("have not been written yet")
    write(logs / "fresh", steady(), outliers=[outlier(195, 3, 7, 1e6)])
    expect(tab(".detail .shares")).to_be_visible()

    write(
        logs / "crowded", steady(), [[195, 0, 3, 7, 10.0]], outliers=[outlier(step, 0, 1, 90.0) for step in range(100)]
    )
    tab.visit("crowded", view="step", step=195)
    expect(tab(".detail")).to_contain_text("100 most extreme outliers")


def test_an_optimizer_without_flags_points_to_the_one_that_has_them(tab, logs):
    write(logs / "gan", steady() + steady(optimizer=1), outliers=[outlier(30, 3, 7, 90.0, optimizer=1)])
    tab.visit("gan", view="step")
    expect(tab("h2")).to_have_text("No example was flagged for optimizer 0")
    tab.link("Optimizer 1 has 1 flag").click()
    expect(tab(".detail h2")).to_have_text("Sample 7")
    expect(tab.field("Optimizer")).to_have_value("1")


def test_a_batch_of_one_says_why_it_has_no_noise_scale(tab, logs):
    train(logs / "one", batch=1)
    tab.visit("one")
    expect(tab(".headline")).to_have_text("No noise scale: a batch of one")


def test_samples_opens_on_a_gallery_for_each_cause(tab, logs):
    faulty(logs / "faulty", ["cat", "dog", "fox"])
    tab.visit("faulty", view="samples")
    expect(tab(".cause h2")).to_have_count(4)
    assert set(tab(".cause h2").all_inner_texts()) == {"Suspect label 3", "Odd input 1", "Rare 1", "Duplicate 2"}
    expect(tab("[data-sample='11'] .labels")).to_have_text("cat → fox")
    expect(tab("[data-sample='20'] .labels")).to_have_text("dog")
    left, right = (tile.bounding_box() for tile in tab(".twins .tile").all())
    assert (right["x"], right["y"]) == (left["x"] + left["width"], left["y"])

    tab.button("Rare 1").click()
    expect(tab(".detail h2")).to_have_text("Sample 40")
    expect(tab(".detail .tile .id")).to_have_text(["20", "1150"])
    tab(".detail .tile").last.click()
    expect(tab(".detail")).to_contain_text("Labelled dog.")


def test_marks_by_mouse_and_keys_survive_a_reload_and_download(tab, logs):
    faulty(logs / "marks", ["cat", "dog", "fox"])
    faulty(logs / "unmarked")
    before = {path: path.read_bytes() for path in (logs / "marks/pergrad").iterdir()}
    held = []
    tab.page.route("**/pergrad/sample?*", lambda route: held.append(route), times=1)
    tab.visit("marks", view="samples")
    tab(".samples .tile").first.click()
    tab.page.keyboard.type("rdk")  # Before any sample's card has loaded.
    expect(tab.button("Marked 3")).to_be_visible()
    held.pop().continue_()
    expect(tab(".detail h2")).to_have_text("Sample 20")
    tab.button("Drop").click()
    tab("[data-sample='40']").click()
    expect(tab(".detail h2")).to_have_text("Sample 40")
    tab.field("New label").select_option("cat")
    tab("[data-sample='12']").click()
    tab.page.keyboard.press("u")
    expect(tab.button("Marked 4")).to_be_visible()

    tab.page.reload()
    expect(tab(".samples .mark")).to_have_text(["now fox", "drop", "drop", "now cat"])
    assert downloaded(tab, tab.button("Download marks")) == [
        ["sample", "action", "label"],
        [f"int:{2**62 + 1}", "relabel", "2"],
        ["11", "drop", ""],
        ["20", "drop", ""],
        ["40", "relabel", "0"],
    ]
    assert before == {path: path.read_bytes() for path in (logs / "marks/pergrad").iterdir()}
    tab.visit("unmarked", view="samples", sample=20)
    expect(tab.button("Marked 0")).to_be_visible()
    tab.button("Relabel").click()
    tab.page.keyboard.type("2\n")
    expect(tab(".samples .mark")).to_have_text(["now 2"])


def test_marks_of_awkward_ids_stay_text_in_a_spreadsheet(tab, logs):
    ids = ["=1+1", 'a,"b"\nc', "007", "café", "nan"]
    write(logs / "awkward", steady(), rows=ranked(5, ids.__getitem__))
    tab.visit("awkward", view="samples", cause="all")
    tab("tbody tr").first.click()
    tab.page.keyboard.type("ddddd")
    expect(tab.button("Marked 5")).to_be_visible()
    cells = [cell for cell, *_ in downloaded(tab, tab.button("Download marks"))[1:]]
    assert cells == ["'=1+1", 'a,"b"\nc', "'007", "café", "nan"]
    assert list(read_marks("downloaded.csv")["sample"]) == ids


def test_each_form_of_preview_is_drawn(tab, logs):
    tokens = {
        "text": ["Q:", " 2+2?", " It", " is", " 5"],
        "loss": [None, None, 0.5, 0.0, 4.0],
        "gradient": [2, 1, 3e38, 0, 1],
    }
    series = {"input": [[0, 1, None, 2]], "target": [[3, 4]], "length": 4, "target_length": 2}
    previews = {
        "text": {"text": "Q: 2+2? It is 5", "caption": "", "tokens": tokens | {"step": 43}},
        "boxes": picture(0, (8, 16), mask=png(np.full((8, 16, 4), 99)), boxes=[[0.5, 0, 1, 0.5, "cat"]]),
        "series": {"text": "", "caption": "", "series": series},
        "row": {"text": "", "caption": "", "row": [["age", 999, 40.0], ["height", 170, 0.1]]},
    }
    write(
        logs / "forms",
        steady(),
        rows=[row(key, 3.0, "hard", basis="gradient_norm") for key in previews],
        previews=previews,
    )
    tab.visit("forms", view="samples")
    expect(tab(".caution")).to_contain_text("norm")
    expect(tab(".detail .prompt")).to_have_text(["Q:", " 2+2?"])
    shares = "all => all.map(token => +token.style.getPropertyValue('--share'))"
    assert tab(".detail .token").evaluate_all(shares) == [0, 0, 0.125, 0, 1]
    tab.button("Gradient").click()
    expect(tab(".preview")).to_contain_text("token's gradient")
    assert tab(".detail .token").evaluate_all(shares) == [1, 0.5, 1, 0, 0.5]
    expect(tab(".detail .spoiled")).to_have_text([" It"])

    tab.link("Show all").click()
    tab("[data-sample=boxes]").click()
    expect(tab(".detail .box")).to_have_text("cat")
    image, box = tab(".detail .mask").bounding_box(), tab(".detail .box").bounding_box()
    assert (image["width"], box["x"] - image["x"], box["height"]) == (
        2 * image["height"],
        image["height"],
        image["height"] / 2,
    )
    tab("[data-sample=series]").click()
    expect(tab(".detail path.input")).to_have_attribute("d", re.compile("^M[^M]*L[^M]*M[^L]*$"))
    expect(tab(".detail path.target")).to_be_visible()
    tab("[data-sample=row]").click()
    expect(tab(".detail .extreme .name")).to_have_text(["age"])


def test_a_run_of_format_1_opens_in_every_view(tab, logs):
    write(logs / "v1", steady(), label="other")
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v1/pergrad", logs / "v1/pergrad")
    tab.visit("v1")
    steps, norms = painted(tab(".chart").first, (0xD9, 0x2D, 0x3A))
    assert (steps.mean(), norms.mean()) == pytest.approx((30, 41265), rel=0.1)
    (low, high, first, last), box = axes(tab(".chart").first), tab(".u-over").first.bounding_box()
    across, up = (steps.mean() - first) / (last - first), np.log(41265 / low) / np.log(high / low)
    tab.page.mouse.click(box["x"] + across * box["width"], box["y"] + (1 - up) * box["height"])
    expect(tab(".detail h2")).to_have_text("Sample 3")
    expect(tab(".detail .shares")).to_contain_text("79%")
    tab.link("Open this sample").click()
    expect(tab(".samples .tile")).to_have_count(16)
    expect(tab(".detail .chart canvas")).to_be_visible()
    tab.show("Layers")
    expect(tab(".line")).to_have_text(["1", "3"])


def test_ids_previews_and_names_stay_text(tab, logs, address):
    name = "<i>odd & run"
    train(
        logs / name,
        lambda step, x: step == 30 and x[3].mul_(100),
        names=f"{MARKUP} {{}}",
        preview=lambda example: f"<script>{example[2]}",
    )
    for view, text in [("samples", f"<script>{MARKUP} 483"), ("step", f"Sample {MARKUP} 483")]:
        tab.visit(name, view=view, sample=f"{MARKUP} 483")
        expect(tab("main")).to_contain_text(text)
        expect(tab("main").locator("script, img")).to_have_count(0)
    html = get(address, "../text/text?tag=pergrad/outliers/text_summary&run=%3Ci%3Eodd+%26+run/pergrad")[1]
    assert "&lt;img src=x onerror=alert(1)&gt; **NaN** 483" in json.loads(html)[0]["text"]


def get(address, route):
    try:
        with urllib.request.urlopen(urllib.parse.urljoin(f"{address}data/plugin/pergrad/", route)) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def test_the_released_routes_answer_as_they_did_and_refuse_bad_parameters(tab, logs, address):
    write(logs / "routes", steady(), rows=ranked(1200), outliers=[outlier(30, 3, 1, 90.0)])
    shutil.copytree(logs / "routes/pergrad", logs / "unlisted/pergrad")
    tab.visit("routes")
    released = {
        "overview?": "steps quantiles noise batch_size usual_batch_size coverage flags status noisiest suspects",
        "overview?optimizer=0&": "optimizer optimizers",
        "layers?metric=noise&": "steps rows values",
        "samples?": "rows",
        "sample?id=1&": "history layers preview flags",
        "step?step=30&optimizer=0&": "size examples outliers",
    }
    for route, fields in released.items():
        assert json.loads(get(address, f"{route}run=routes")[1]).keys() >= set(fields.split())
    assert [each["sample"] for each in json.loads(get(address, "samples?run=routes")[1])["rows"]] == list(
        map(str, range(1000))
    )
    rows = get(address, "samples.csv?run=routes")[1].splitlines()[1:]
    assert [row.partition(",")[0] for row in rows] == list(map(str, range(1200)))
    assert json.loads(get(address, "runs")[1])[0].keys() >= {"run", "changed", "size"}
    bad = ["overview", "overview?run=unlisted", "overview?run=routes/../unlisted", "samples.csv?run=unlisted"]
    queries = [
        "overview?optimizer=1",
        "overview?optimizer=x",
        "overview?from=-1",
        "layers?metric=size",
        "step?",
        "step?step=1.5",
        "sample?",
        "samples?sort=x",
    ]
    for route in (*bad, *(f"{query}&run=routes" for query in queries)):
        assert get(address, route)[0] == 400, route


def test_the_plugin_does_not_import_torch():
    code = "import sys, lightning_pergrad.dashboard.plugin; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
