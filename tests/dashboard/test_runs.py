import shutil
from pathlib import Path

import numpy as np
import pytest

from lightning_pergrad.dashboard import views
from lightning_pergrad.dashboard.runs import Flag, History, LaterFormat, read_details, read_history
from lightning_pergrad.reporting import formats

STORED = Path(__file__).parents[1] / "fixtures/v1/pergrad"


def test_files_of_format_1_open_whole():
    history, details = read_history(STORED), read_details(STORED)
    assert [line["step"] for line in history.lines[0]] == [9, 19, 29, 39]
    assert [flag[:4] for flag in history.flags] == [(30, 0, 3, 3)]
    assert views.overview(history, details, 0)["coverage"] == 1
    assert [row["path"] for row in views.heat_map(history, 0, "noise")["rows"]] == ["1", "3"]
    assert views.step(history, details, 0, 30)["outliers"][0]["preview"]["png"]
    assert views.sample(history, details, "3")["history"]
    table = list(formats.read_samples(STORED / formats.SAMPLES))
    assert [row["sample"] for row in views.samples(details)["rows"]] == [row["sample"] for row in table]
    assert (len(table), table[0]["sample"], table[0]["format"]) == (16, "3", "1")


def test_files_that_were_cut_short_show_what_they_have():
    folder = Path(shutil.copytree(STORED, "copy"))
    for path in folder.glob("*.*"):
        path.write_bytes(path.read_bytes()[:-20])
    history = read_history(folder)
    assert [line["step"] for line in history.lines[0]] == [9, 19, 29]
    assert views.step(history, read_details(folder), 0, 30)["examples"][0]["sample"] == "3"


def test_a_later_format_is_named():
    Path("history-0.jsonl").write_text('{"version": 2}')
    with pytest.raises(LaterFormat, match="Upgrade"):
        read_history(Path())


def test_thinning_a_long_run_loses_no_flag_and_no_maximum():
    line = {"quantiles": [1.0] * 6, "noise": [1.0] * 3, "batch_size": 8, "coverage": 1}
    lines = [line | {"step": step} for step in range(20_000)]
    lines[12_345] = lines[12_345] | {"quantiles": [1.0] * 5 + [99.0]}
    flags = [Flag(step, 0, 0, 2**60 + step, 5.0) for step in range(0, 20_000, 3)]
    shown = views.overview(History({0: lines}, flags), read_details(Path()), 0)
    assert len(shown["steps"]) <= 1500
    assert max(shown["quantiles"][-1]) == 99
    assert [(step, int(sample)) for step, sample, *_ in shown["flags"]] == [(f.step, f.sample) for f in flags]


def test_a_folded_module_is_the_sum_of_its_layers():
    rows = np.array([[9.0, 16.0, np.nan, 1.0]] * 6)
    line = {"step": 0, "layers": formats.pack(rows), "layer_names": ["m.a.x", "m.a.y", "m.frozen", "m.b"]}
    shown = views.heat_map(History({0: [line]}), 0, "norm")
    paths = [row["path"] for row in shown["rows"]]
    assert dict(zip(paths, formats.unpack(shown["values"]), strict=True)) == {
        "m.a": 5,
        "m.a.x": 3,
        "m.a.y": 4,
        "m.b": 1,
    }
