"""Reviewing samples in a browser, from the first tile to a file of marks."""

import base64
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from playwright.sync_api import expect
from sklearn.datasets import load_breast_cancer
from torch import nn

from lightning_pergrad import Monitor, read_marks
from tests.dashboard.browser import CHOSEN, downloaded
from tests.dashboard.folders import faulty, picture, ranked, row, steady, write


def fit(folder, model, loss, *columns, epochs=1, **options):
    """In batches of 50, with each sample's index as its id."""
    optimizer, ids = torch.optim.Adam(model.parameters(), 0.03), torch.arange(len(columns[0]))
    with Monitor(model, folder, strict=True, sample_id=len(columns), log_every_n_steps=4, **options) as monitor:
        for rows in [rows for _ in range(epochs) for rows in ids.split(50)]:
            batch = (*(column[rows] for column in columns), rows)
            with monitor.capture(batch):
                monitor.watch(loss(model(batch[0]), batch[1])).backward()
            monitor.step()
            optimizer.step()
            optimizer.zero_grad()


def load(tab, path):
    tab("input[type=file]").set_input_files(path)
    return tab("[role=status]")


def test_relabel_takes_the_class_that_was_typed_or_picked_and_no_other(tab, logs):
    faulty(logs / "numbers")
    faulty(logs / "names", ["cat", "dog", "fox"])
    tab.visit("numbers", view="samples", sample=11)
    expect(tab(".detail h2")).to_have_text("Sample 11")
    for typed in ("99", "-1", "0.5"):
        tab.field("New label").fill(typed)
        tab.button("Relabel").click()
        expect(tab("[role=alert]")).to_contain_text("from 0 to 2")
        expect(tab.button("Marked 0")).to_be_visible()
    tab.field("New label").fill("1")
    tab.button("Relabel").dblclick()
    expect(tab(".samples .mark")).to_have_text(["now 1"])
    expect(tab("[role=alert]")).to_have_count(0)

    tab.visit("names", view="samples", sample=11)
    tab.field("New label").select_option("dog")
    tab.button("Relabel").click()
    tab.page.keyboard.press("r")  # The model suggests another class.
    expect(tab(".detail h2")).to_have_text("Sample 12")
    expect(tab(".samples .mark")).to_have_text(["now dog"])
    tab.button("Drop").dblclick()
    expect(tab.button("Marked 2")).to_be_visible()
    tab.button("Unmark").click()
    expect(tab.button("Marked 1")).to_be_visible()


def test_keys_mark_a_long_gallery_to_its_end_and_the_marks_go_to_another_address(tab, logs):
    rows = [row(at, 9 - at / 100, "label", label=0, suggested_label=1, base_index=3 * at) for at in range(130)]
    write(logs / "long", steady(), rows=rows, previews={at: picture(at) for at in range(130)})
    tab.visit("long", view="samples", cause="label")
    expect(tab(".detail h2")).to_have_text("Sample 0")
    tab.page.evaluate("document.activeElement.blur()")  # As after opening a link.
    tab.page.keyboard.press("ArrowRight")
    tab.page.keyboard.press("ArrowLeft")
    tab.page.evaluate("document.activeElement.blur()")
    tab.page.keyboard.type("r" * 110)
    expect(tab(".detail h2")).to_have_text("Sample 110")
    assert downloaded(tab, tab.button("Download marks"))[0] == ["sample", "action", "label", "base_index"]
    assert read_marks("downloaded.csv", base_index=True).to_numpy().tolist() == [
        [at, "relabel", 1, 3 * at] for at in range(110)
    ]

    # Another folder has marks of its own, as another port has.
    shutil.copytree(logs / "long", logs / "moved")
    tab.visit("moved", view="samples")
    expect(tab.button("Marked 0")).to_be_visible()
    expect(load(tab, "downloaded.csv")).to_contain_text("Loaded 110 marks")
    tab.button("Suspect label 130").click()
    expect(tab(f".samples {CHOSEN}")).to_have_attribute("data-sample", "110")
    tab.page.keyboard.type("d" * 20 + "kk")
    expect(tab(".keys")).to_contain_text("No sample follows")
    assert [action for _, action, *_ in downloaded(tab, tab.button("Download marks"))[1:]] == (
        ["relabel"] * 110 + ["drop"] * 20
    )
    tab.button("Marked 130").click()
    expect(tab(".samples img")).to_have_count(130)

    shutil.copytree(logs / "long", logs / "shared")
    shutil.copy("downloaded.csv", logs / "shared/pergrad/marks.csv")
    tab.visit("shared", view="samples")
    expect(tab.button("Marked 130")).to_be_visible()


def test_a_file_that_does_not_fit_the_run_loads_no_marks_and_says_why(tab, logs):
    write(logs / "subset", steady(), rows=[row(at, label=at, base_index=10 + at) for at in range(3)])
    tab.visit("subset", view="samples")
    for text, said in [
        ("", "has no marks"),
        ("sample,action,label\n0,drop,\n1,burn,", "line 3"),
        ("sample,action,label\n0,drop,\n1,relabel,3", "classes end at 2"),
        ("sample,action,label,base_index\n0,drop,,10\n1,drop,,12", "another Subset"),
        ("sample,action,label\ncat.png,drop,", "none of the file's samples"),
    ]:
        Path("marks.csv").write_text(text)
        expect(load(tab, "marks.csv")).to_contain_text(said)
        assert "400" in tab.problems.pop()
    expect(tab.button("Marked 0")).to_be_visible()

    tab.button("Keep").click()
    Path("marks.csv").write_text("sample;action;label\n0;drop;\n1;drop;\n7;drop;", "utf-16")
    expect(load(tab, "marks.csv")).to_contain_text("1 kept the mark that they had here. This run's table lacks 1")
    expect(tab(".samples .mark")).to_have_text(["keep", "drop"])


@pytest.mark.parametrize(
    ("ids", "cells"), [([2**62 + 1, 7], [f"int:{2**62 + 1}", "7"]), (["café", "東京"], ["café", "東京"])]
)
def test_downloads_keep_long_and_accented_ids_in_a_spreadsheet(tab, logs, ids, cells):
    write(logs / f"ids {ids[1]}", steady(), rows=ranked(2, ids.__getitem__))
    tab.visit(f"ids {ids[1]}", view="samples")
    expect(tab(".detail h2")).to_have_text(f"Sample {ids[0]}")
    tab("main").press("d")
    tab.page.keyboard.press("d")
    for control in (tab.link("Download CSV"), tab.button("Download marks")):
        assert [cell for cell, *_ in downloaded(tab, control)[1:]] == cells
        data = Path("downloaded.csv").read_bytes()
        assert data.isascii() or data.startswith(b"\xef\xbb\xbf")
    assert read_marks("downloaded.csv")["sample"].tolist() == ids


def test_every_tile_of_a_run_with_named_samples_has_its_own_picture_and_copies_share_a_frame(tab, logs):
    truth, images = torch.arange(1200) % 4, 0.3 * torch.rand(1200, 1, 8, 8)
    images[torch.arange(1200), 0, 2 * truth] += 1
    labels = torch.where(torch.arange(1200) % 5 == 2, (truth + 1) % 4, truth)
    images[[400, 800]] = images[0].clone()
    fit(logs / "pictures", nn.Sequential(nn.Flatten(), nn.Linear(64, 4)), F.cross_entropy, images, labels, epochs=3)
    tab.visit("pictures", view="samples", cause="label")
    expect(tab(".detail .tile img")).to_have_count(6)
    expect(tab(".samples .absent")).to_have_count(0)
    tab.visit("pictures", view="samples", cause="all", rows=1200)
    expect(tab("tbody img")).to_have_count(1200)
    tiles = tab("tbody tr").evaluate_all("all => all.map(t => [+t.dataset.sample, t.querySelector('img')?.src])")
    for sample, source in tiles:
        pixels = np.array(Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))))
        assert np.corrcoef(pixels.flatten(), images[sample].flatten())[0, 1] > 0.9999
    assert tab(".samples img").first.evaluate("image => getComputedStyle(image).outlineStyle") == "solid"

    tab.visit("pictures", view="samples", cause="duplicate")
    expect(tab(".twins")).to_have_count(1)
    expect(tab(".twins img")).to_have_count(3)


def test_a_search_counts_every_text_or_says_how_many_it_had(tab, logs):
    def text(example):
        return f"review {example[2]} is {'Awful' if example[2] % 7 == 0 else 'fine'}"

    fit(logs / "texts", nn.Linear(3, 1), F.mse_loss, torch.randn(600, 3), torch.randn(600, 1), preview=text)
    tab.visit("texts", view="samples", search="awful")
    expect(tab(".samples .note")).to_have_text("86 of 600 samples match.")
    tab.field("Search samples").fill("#362")
    expect(tab("td.sample")).to_have_text(["362"])
    expect(tab(".detail .words").first).to_have_text("review 362 is fine")

    write(logs / "some texts", steady(), rows=ranked(50), previews={3: {"text": "awful", "caption": ""}})
    tab.visit("some texts", view="samples", search="awful")
    expect(tab(".samples .note")).to_contain_text("1 of 50 samples matches. Text was searched only in the 1 that")


def test_a_table_shows_its_extreme_columns(tab, logs):
    x, y = map(torch.tensor, load_breast_cancer(return_X_y=True))
    x = ((x - x.mean(0)) / x.std(0)).float()
    x[5, 17] = 40
    fit(logs / "table", nn.Linear(30, 2), F.cross_entropy, x, y)
    tab.visit("table", view="samples", sample=5)
    expect(tab(".detail .preview .field").first).to_contain_text("x[17]40")


def test_a_line_break_or_a_tab_that_is_to_blame_is_seen_shaded(tab, logs):
    tokens = {"text": ["One", "\n", "two", "\t", ""], "loss": [0.1, 4.0, 0.1, 4.0, 4.0], "gradient": None, "step": 1}
    previews = {1: {"text": "One\ntwo\t", "caption": "", "tokens": tokens}}
    write(logs / "breaks", steady(), rows=[row(1, 3.0, "hard")], previews=previews)
    tab.visit("breaks", view="samples")
    for part in (".detail", ".samples"):
        expect(tab(f"{part} .token")).to_have_count(5)
        widths = tab(f"{part} .token").evaluate_all("all => all.map(token => token.getClientRects()[0].width)")
        assert min(widths) > 4
