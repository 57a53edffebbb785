"""What the Overview, Layers and Step views say when a run has gone wrong, is partial, or is compared."""

import json

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, Logger
from playwright.sync_api import expect
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_pergrad import Monitor, PerGradCallback
from lightning_pergrad.demo import Classifier
from lightning_pergrad.output import formats, reporter
from tests.dashboard.browser import BLUE, ORANGE, axes, painted
from tests.dashboard.folders import NAN, faulty, line, outlier, steady, write
from tests.training import trainer

RED = 0xD9, 0x2D, 0x3A


class Loop:
    """A small regression on samples that are each seen once."""

    def __init__(self, folder, lr=0.01, **options):
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
        self.optimizer, self.step = torch.optim.SGD(self.model.parameters(), lr), 0
        self.monitor = Monitor(
            self.model, folder, **{"strict": True, "sample_id": 2, "log_every_n_steps": 50} | options
        )

    def run(self, steps, spike=None, factor=255):
        for step in range(self.step, self.step + steps):
            x, y = torch.randn(16, 4), torch.randn(16, 1)
            x[3] *= factor if step == spike else 1
            with self.monitor.capture((x, y, 16 * step + torch.arange(16))):
                self.monitor.watch(nn.functional.mse_loss(self.model(x), y)).backward()
            self.monitor.step()
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.step += steps


def broken(since, last, **fields):
    return [line(step, NAN, [NAN] * 3, not_finite={"step": since, "layer": None}, **fields) for step in (since, last)]


def test_a_blow_up_shows_its_first_culprit_or_the_steps_that_were_not_measured(tab, logs):
    for name, every in [("blown up", 1), ("blown up unseen", 10)]:
        loop = Loop(logs / name, lr=0.05, every_n_steps=every)
        with loop.monitor, pytest.warns(UserWarning, match="not finite"):
            loop.run(200, spike=150)
    tab.visit("blown up")
    card = tab(".card", has_text="Is a sample to blame?")
    expect(card.locator(".mini")).to_have_text([str(150 * 16 + 3)])
    expect(card.locator(".shares")).to_be_visible()
    tab.link("Open its step").click()
    expect(tab(".detail h2")).to_have_text(f"Sample {150 * 16 + 3}")
    for part in (".fields", ".shares"):
        expect(tab(f".detail {part}")).to_be_visible()

    tab.visit("blown up unseen")
    expect(card).to_contain_text("steps 150 to 158, which were not measured")
    expect(tab(".legend").first).to_contain_text("flagged (0)")
    tab.show("Step")
    expect(tab("main")).to_contain_text("steps 150 to 158, which were not measured")


def test_a_spike_in_a_live_run_is_one_event_and_has_its_details_at_once(tab, logs, monkeypatch):
    monkeypatch.setattr(reporter, "_PAUSE", 1e6)
    loop = Loop(logs / "spike", lr=0)
    with loop.monitor:
        loop.run(200, spike=101)
        tab.visit("spike", view="step")
        expect(tab(".detail h2")).to_have_text(f"Sample {101 * 16 + 3}")
        expect(tab(".detail .shares")).to_be_visible()
        expect(tab(".detail .fields")).to_be_visible()
        expect(tab("header")).to_contain_text("last wrote at")
        tab.show("Overview")
        (steps, flagged), (_, curves) = (painted(tab(".chart").first, colour) for colour in (RED, BLUE))
        assert abs(steps.mean() - 101) < 2
        assert curves.max() < flagged.min() / 20
    expect(tab("header")).not_to_contain_text("last wrote at")


def test_a_run_promises_nothing_once_it_has_ended(tab, logs):
    faulty(logs / "killed")
    write(logs / "killed", steady(), [[195, 0, 3, 7, 1e6]], [], status={"step": 189})
    faulty(logs / "ended")
    details = json.loads((logs / "ended/pergrad/details.json").read_text())
    details["audit"]["compared"] = 0
    formats.write_json(logs / "ended/pergrad/details.json", details)
    for name, closed in [("killed", None), ("ended", "")]:
        formats.write_json(logs / name / "pergrad/run.json", {"version": formats.VERSION, "closed_at": closed})
    tab.visit("killed", view="step")
    expect(tab(".detail")).to_contain_text("unless the run was killed. The run last wrote at")
    tab.visit("ended", view="samples")
    expect(tab(".samples")).to_contain_text("No duplicates were looked for")


def test_another_optimizer_that_went_nan_is_named_on_opening(tab, logs):
    write(logs / "critic", steady() + steady(100, optimizer=1) + broken(104, 199, optimizer=1))
    tab.visit("critic")
    expect(tab("[role=alert]")).to_contain_text("optimizer 1 has not been finite since step 104")
    tab.link("Open optimizer 1").click()
    expect(tab(".headline")).to_have_text("Not finite since step 104")
    expect(tab("[role=alert]")).to_have_count(0)


def test_a_chosen_part_and_a_resume_into_a_new_folder_are_said(tab, logs):
    first, second = (Loop(logs / name, include="1") for name in ("before", "after"))
    with first.monitor:
        first.run(20)
    with second.monitor:
        second.monitor.load_state_dict(first.monitor.state_dict())
        second.run(5)
    tab.visit("after")
    expect(tab("main")).to_contain_text("Coverage: 100% of a chosen part")
    expect(tab(".verdict")).to_contain_text(f"a chosen part, {9 / 49:.0%} of the model")
    expect(tab("main")).not_to_contain_text("Every trained parameter")
    expect(tab(".caution")).to_contain_text("resumed at step 20")
    tab.link("before").click()
    expect(tab.field("Run")).to_have_value("before")
    expect(tab(".headline")).to_be_visible()
    expect(tab(".caution")).to_have_count(0)


def test_compared_runs_are_told_apart_and_are_all_in_one_hover(tab, logs):
    names = [f"experiments/resnet50_imagenet_warmup_cosine_lr_{lr}_weight_decay_seed_1/version_0" for lr in (1, 3, 9)]
    write(logs / names[0], steady(100) + broken(104, 199))
    write(logs / names[1], [line(step, 2.0) for step in range(6, 200, 7)])
    write(logs / names[2], [line(step, 3.0) for step in range(24, 200, 25)])
    tab.visit(names[0], compare=json.dumps(names))
    for labels, count in [(".compared .name", 3), (".chip .name", 2)]:
        expect(tab(labels)).to_have_count(count)
        assert len(set(tab(labels).all_inner_texts())) == count
        assert tab(labels).evaluate_all("all => all.every(each => each.scrollWidth <= each.clientWidth)")
    chart = tab(".chart").first
    assert not len(painted(chart, RED, opaque=False)[0])
    assert painted(chart, ORANGE)[0].max() > 190
    box = chart.locator(".u-over").bounding_box()
    for share, said in [(0.3, [": 1", ": 2", ": 3"]), (0.8, [": 2", ": 3"])]:
        tab.page.mouse.move(box["x"] + share * box["width"], box["y"] + 90)
        expect(tab(".tip div", has_text="median of")).to_contain_text(said)
    expect(tab(".tip")).to_contain_text("not finite")


def test_a_link_with_any_range_opens_and_a_phone_has_no_overflow(tab, logs):
    name = "a_run_with_a_rather_long_name/that_goes_on_for_a_while/version_0"
    faulty(logs / name, ["cat", "dog", "fox"])
    for zoom, steps in [({"from": 150, "to": 100}, [100, 150]), ({"from": 900, "to": 900}, [900, 901])]:
        tab.visit(name, **zoom)
        expect(tab.button("Show all steps")).to_contain_text("steps {} to {}".format(*steps))
        assert axes(tab(".chart").first)[2:] == steps
        tab.show("Layers")
        expect(tab(".strip")).to_have_count(2)

    write(logs / "phone", steady(), outliers=[outlier(30, 3, 1, 90.0)])
    tab.page.set_viewport_size({"width": 390, "height": 800})
    for run, state, part in [
        (name, {"compare": json.dumps([name, "phone"])}, ".compared"),
        (name, {"view": "layers"}, ".strip"),
        (name, {"view": "samples"}, ".detail"),
        (name, {"view": "samples", "cause": "all"}, "tbody"),
        ("phone", {"view": "step"}, ".detail"),
    ]:
        tab.visit(run, **state)
        expect(tab(part).first).to_be_visible()
        too_wide = "all => all.filter(each => each.scrollWidth > each.clientWidth + 1).map(each => each.className)"
        assert tab("html, header, main, .card, .toolbar").evaluate_all(too_wide) == []
        assert tab("html").evaluate("innerWidth") <= 390


def test_a_layer_whose_noise_scale_is_early_is_not_called_unmeasured(tab, logs):
    rows = np.array([[1, 1, 1, 2, 0, 1], [NAN] * 6]).T
    write(logs / "early", steady(noise=(NAN, 0, np.inf), layers=formats.pack(rows)))
    tab.visit("early", view="layers", metric="noise")
    expect(tab(".strip")).to_have_text(["too early to tell", "not measured"])


class Elsewhere(Logger):
    """As a tracking service's logger, it has no folder."""

    name, version = "project", "abc"

    def log_metrics(self, metrics, step=None):
        pass

    def log_hyperparams(self, params):
        pass


def test_a_run_has_the_tab_and_its_previews_whatever_its_logger(tab, logs):
    data = DataLoader(TensorDataset(torch.rand(40, 1, 8, 8), torch.arange(40) % 10), 8)
    loggers = {"csv/version_0": CSVLogger(logs, "csv"), "project/abc": Elsewhere(), ".": False, "deep/down": False}
    for name, logger in loggers.items():
        root = logs if logger else logs / name
        trainer([PerGradCallback(strict=True)], logger=logger, default_root_dir=root).fit(Classifier(1), data)
        tab.visit(name, view="samples", cause="all")
        expect(tab("tbody img")).to_have_count(40)
