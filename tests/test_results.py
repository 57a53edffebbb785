"""The sample table and the history as users read them: from the callback, from the folder and in a terminal."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset

from lightning_pergrad import Monitor, PerGradCallback, read_history, read_marks, read_samples
from lightning_pergrad.cli.listing import print_samples
from lightning_pergrad.demo import Classifier, Digits
from tests.training import Task, dataset, fit, scalars, trainer

FIXTURES = Path(__file__).parent / "fixtures"
NUMBERS = [2**62 + 1 + index for index in range(30)]
TEXTS = ["007", "12", "-3", "NA", "=1+1", "'quoted", "Zoë, ½\n", *(f"doc-{index}" for index in range(23))]


def run(ids, folder="logs", **options):
    """A model that knows the labels. The first sample's is wrong, and the last two are copies."""
    model, y = nn.Linear(20, 3, bias=False), torch.arange(30) % 3
    x, model.weight.data = torch.randn(30, 20) + 9 * F.one_hot(y, 20), 0.5 * torch.eye(3, 20)
    y[0], x[-1], y[-1] = 2, x[-2], y[-2]
    with Monitor(model, folder, sample_id=lambda _: ids, strict=True, **options) as monitor:
        for _ in range(2):
            with monitor.capture((x, y)):
                monitor.watch(F.cross_entropy(model(x), y)).backward()
            monitor.step()
            model.zero_grad()
    return monitor


@pytest.mark.parametrize("ids", [NUMBERS, TEXTS], ids=["19 digits", "text"])
@pytest.mark.parametrize("folder", ["logs", "memory://logs/results"])
def test_the_folder_gives_the_monitor_s_table_with_ids_as_they_were_given(ids, folder):
    samples = run(ids, folder := f"{folder}/{type(ids[0]).__name__}", preview=lambda e: f"é {e[1]}").samples()
    pd.testing.assert_frame_equal(read_samples(folder), samples, rtol=1e-5)
    assert sorted(samples["sample"]) == sorted(ids)
    first, copies = samples.iloc[0], samples.dropna(subset="duplicate_of")
    assert first[["sample", "cause", "label", "suggested_label", "preview"]].tolist() == [ids[0], "label", 2, 0, "é 2"]
    assert dict(zip(copies["sample"], copies["duplicate_of"], strict=True)) == {ids[-1]: ids[-2], ids[-2]: ids[-1]}


def test_similar_samples_begin_with_a_copy_and_what_cannot_be_compared_is_named():
    monitor = run(NUMBERS)
    nearest = monitor.similar(np.int64(NUMBERS[-1]), 3)
    assert (nearest["sample"][0], nearest["label"].tolist()) == (NUMBERS[-2], [1, 1, 1])
    assert nearest["distance"][0] < 0.01 < nearest["distance"][1] <= nearest["distance"][2]
    with pytest.raises(KeyError, match="No sample 5 "):
        monitor.similar(5)
    (resumed := Monitor(nn.Linear(20, 3))).load_state_dict(monitor.state_dict())
    with pytest.raises(ValueError, match="not in checkpoints"):
        resumed.similar(NUMBERS[0])


def test_a_table_without_samples_has_its_columns_and_says_why():
    with pytest.warns(UserWarning, match="no samples.*sample_id="):
        samples = PerGradCallback().samples()
    assert (len(samples), list(samples)) == (0, list(run(NUMBERS).samples()))


def test_under_a_subset_the_table_has_the_base_index():
    fit(Task(), DataLoader(Subset(dataset(48), range(47, 0, -2)), 8), callback := PerGradCallback(strict=True))
    for samples in (callback.samples(), read_samples("logs")):
        assert (samples["base_index"] == 47 - 2 * samples["sample"]).all()


def test_each_kind_of_fault_in_the_digits_gets_its_cause():
    data = Digits(wrong_labels=40, unscaled=4, noisy=10, duplicates=10, stamped=18, unlabelled=3)
    trainer([callback := PerGradCallback(strict=True)], max_epochs=12, log_every_n_steps=50).fit(Classifier(), data)
    causes = callback.samples().set_index("sample")["cause"]
    audit = json.loads(Path("logs/run/pergrad/details.json").read_text())["audit"]
    for cause, planted in data.faults.items():
        assert (causes[list(planted)] == cause).mean() >= (0.4 if cause == "rare" else 0.8), cause
        assert set(audit["by_cause"][cause]) == set(causes.index[causes == cause])
    assert (causes.drop(list(set().union(*data.faults.values()))) == "").mean() > 0.93


def test_the_history_has_the_steps_and_the_layers_that_were_logged():
    task = Task()
    fit(task)
    steps, layers = read_history("logs")
    assert steps["step"].tolist() == [0, 1, 2]
    for step, row in steps.iterrows():
        norms, variance = task.expected(step)
        assert (row["norm_max"], row["variance"]) == pytest.approx((float(norms.max()), float(variance)), 1e-4)
    assert steps["norm_median"].tolist() == pytest.approx(list(scalars("pergrad/norm_median").values()))
    by_layer = layers.pivot(index="step", columns="layer", values="variance")
    assert list(by_layer) == ["net.0", "net.1", "net.3"]
    assert by_layer.sum(axis=1).tolist() == pytest.approx(steps["variance"].tolist(), 1e-4)


def test_of_several_callbacks_one_must_be_named():
    run(NUMBERS, name="first"), run(TEXTS, name="second")
    with pytest.raises(ValueError, match="name of one: first, second"):
        read_samples("logs")
    assert read_samples("logs", "second")["sample"][0] == read_samples("logs/pergrad_second")["sample"][0] == "007"


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_run_opens_whole(version, monkeypatch):
    monkeypatch.chdir(
        folder := FIXTURES / f"v{version}"
    )  # From version 3 on, a state names the folder of its previews.
    samples, stored = read_samples(folder), pd.read_csv(folder / "pergrad/samples.csv").fillna({"cause": ""})
    if version == 1:
        assert samples["sample"][samples["cause"] != ""].tolist() == [3]
        samples["cause"] = samples.pop("cause_as_written")
    for name in stored.columns.drop("format"):
        assert samples[name].dropna().tolist() == pytest.approx(stored[name].dropna().tolist()), name
    assert samples["preview"].notna().any()
    assert read_history(folder).steps["outliers"].sum() == samples["flags"].sum() == 1

    (monitor := Monitor(nn.Linear(1, 1), strict=True)).load_state_dict(
        torch.load(folder / "state.pt", weights_only=True)
    )
    restored, samples = (table.set_index("sample").sort_index() for table in (monitor.samples(), samples))
    same = ["relative_loss", "mean_norm", "visits", "flags", "label", "suggested_label", "confidence", "preview"]
    pd.testing.assert_frame_equal(restored[same], samples[same], rtol=1e-5)
    pd.testing.assert_series_equal(restored["rarity"], samples["rarity"], rtol=1e-5)
    assert restored["score"].idxmax() == samples["score"].idxmax()


def test_a_run_goes_on_from_a_state_of_format_1_and_gains_the_new_columns():
    model, x = nn.Sequential(nn.Linear(6, 3)), torch.randn(16, 6)
    with Monitor(model, "logs", sample_id=2, strict=True) as monitor:
        monitor.load_state_dict(torch.load(FIXTURES / "v1/state.pt", weights_only=True))
        with monitor.capture(batch := (x, torch.arange(16) % 3, torch.arange(16))):
            monitor.watch(F.cross_entropy(model(x), batch[1])).backward()
        monitor.step()
    before, after = (read_samples(folder).set_index("sample").sort_index() for folder in (FIXTURES / "v1", "logs"))
    assert (after["visits"].tolist(), after["label"].tolist()) == ([41] * 16, batch[1].tolist())
    assert after["relative_loss"].tolist() == pytest.approx(before["relative_loss"].tolist(), 0.1)
    assert after["confidence"].min() > 1 / 3 - 0.01


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"sample,score\r\n1,2.0\r\n" + b"\0" * 200_000, "damaged"),
        (b"sample,score,visits\n1,2.0,3\n2,1.", "damaged at line 3"),
        (b"sample,score\n1,high\n", "damaged at line 2.*high"),
        (b"sample;score\n1;2,0\n", "not a sample table"),
        (b"", "not a sample table"),
        (b"sample,score\nZo\xeb,1\n", "not UTF-8"),
        (b"sample,score,format\n1,2,99\n", "format 99.*Upgrade"),
    ],
    ids=["zeros", "cut short", "word", "semicolons", "empty", "encoding", "later"],
)
def test_a_table_that_cannot_be_read_is_named(content, said):
    Path("samples.csv").write_bytes(content)
    with pytest.raises(ValueError, match=said):
        read_samples("samples.csv")


def test_the_command_shows_labels_and_text_and_filters_by_cause(capsys):
    run(TEXTS, preview=lambda example: f"line\n\x1b{example[1]}")
    capsys.readouterr()
    print_samples(["logs", "--cause", "label"])
    _, header, row, _, summary = capsys.readouterr().out.splitlines()
    cells = dict(zip(header.split(), row.split(maxsplit=len(header.split()) - 1), strict=True))
    assert [cells[name] for name in ("sample", "label", "suggested_label", "preview")] == [
        "007",
        "2",
        "0",
        r"'line \x1b2'",
    ]
    assert summary.startswith("Causes among 30 samples: label 1, duplicate 2")


@pytest.mark.parametrize("ids", [NUMBERS, TEXTS], ids=["19 digits", "text"])
def test_the_export_keeps_accents_and_long_ids_and_makes_no_formula(ids):
    run(ids, preview=lambda _: "=é")
    print_samples(["logs", "--export", "out.csv"])
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbfsample,")
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert (rows[0]["sample"], rows[0]["preview"]) == ("'007" if ids is TEXTS else f"int:{ids[0]}", "'=é")
    assert sorted(row["sample"].removeprefix("'").removeprefix("int:") for row in rows) == sorted(map(str, ids))
    assert Path("logs/pergrad/samples.csv").read_text().splitlines()[1].startswith(("4611686018427387905,", "'007,"))


def test_reading_a_run_does_not_import_torch():
    code = f"import sys, lightning_pergrad as p; p.read_samples({str(FIXTURES)!r}); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "text",
    [
        "sample,action,label\r\n'7,drop,\r\n'007,relabel,2\r\né,keep,\r\n",
        "\ufeff\nSample; Action ;Label;note\n'7;Drop\n;;\n'007;relabel; 2.0;sure\né;keep;;\n'7;drop;",
    ],
)
def test_marks_are_read_as_they_are_downloaded_or_saved_again(text):
    Path("marks.csv").write_text(text, encoding="utf-8", newline="")
    marks = read_marks("marks.csv")
    assert marks.fillna({"label": -1}).to_numpy().tolist() == [
        ["7", "drop", -1],
        ["007", "relabel", 2],
        ["é", "keep", -1],
    ]


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ("1,remove,", "'remove'"),
        ("1,relabel,", "new label"),
        ("4.61169E+18,drop,", "in full"),
        ("0,drop,", "another"),
        ("n/a,drop,", "both"),
    ],
)
def test_a_mark_that_cannot_be_applied_is_named_with_its_line(row, said):
    Path("marks.csv").write_text(f"sample,action,label\n0,keep,\n{row}\n")
    with pytest.raises(ValueError, match=f"line 3: .*{said}"):
        read_marks("marks.csv")
