import base64
import shutil
from pathlib import Path

import numpy as np
import pytest

from lightning_pergrad.dashboard import responses
from lightning_pergrad.dashboard.heat_map import CellKind, heat_map
from lightning_pergrad.dashboard.review import Review
from lightning_pergrad.output import formats
from lightning_pergrad.output.stored import Flag, History, callback_folders, read_details, read_history
from tests.dashboard.folders import NAN, line, row, steady, write
from tests.tables import csv_rows

STORED = Path(__file__).parents[1] / "fixtures/v1/pergrad"


def test_files_of_format_1_open_whole():
    history, details = read_history(STORED), read_details(STORED)
    assert [line["step"] for line in history.lines[0]] == [9, 19, 29, 39]
    assert [flag[:4] for flag in history.flags] == [(30, 0, 3, 3)]
    assert responses.overview(history, details, 0)["coverage"] == 1
    assert [row["path"] for row in heat_map(history, details, 0, "noise")["rows"]] == ["1", "3"]
    assert responses.step(history, details, 0, 30)["outliers"][0]["preview"]["png"]
    assert responses.sample(history, details, "3")["history"]
    table = list(csv_rows(STORED / formats.SAMPLES))
    assert [row["sample"] for row in Review(STORED).listing(100)["rows"]] == [row["sample"] for row in table]
    assert (len(table), table[0]["sample"], table[0]["format"]) == (16, "3", "1")


def test_files_that_were_cut_short_show_what_they_have():
    folder = Path(shutil.copytree(STORED, "copy"))
    for path in folder.glob("*.*"):
        path.write_bytes(path.read_bytes()[:-20])
    history = read_history(folder)
    assert [line["step"] for line in history.lines[0]] == [9, 19, 29]
    assert responses.step(history, read_details(folder), 0, 30)["examples"][0]["sample"] == "3"


def test_a_later_format_is_named():
    Path("history-0.jsonl").write_text('{"version": 99}')
    with pytest.raises(formats.LaterFormat, match="Upgrade"):
        read_history(Path())


def test_thinning_a_long_run_loses_no_flag_and_no_maximum():
    usual = line(0)
    lines = [usual | {"step": step} for step in range(20_000)]
    lines[12_345] = lines[12_345] | {"quantiles": [1.0] * 5 + [99.0]}
    flags = [Flag(step, 0, 0, 2**60 + step, 5.0) for step in range(0, 20_000, 3)]
    shown = responses.overview(History({0: lines}, flags), read_details(Path()), 0)
    assert len(shown["steps"]) <= 1500
    assert max(shown["quantiles"][-1]) == 99
    assert [(step, int(sample)) for step, sample, *_ in shown["flags"]] == [(f.step, f.sample) for f in flags]


def test_a_folded_module_is_the_sum_of_its_layers():
    lines = [line(0, sq_norms=[9.0, 16.0, NAN, 1.0], names=["m.a.x", "m.a.y", "m.a.frozen", "m.b"], frozen=[2])]
    shown = heat_map(History({0: lines}), read_details(Path()), 0, "norm")
    values = dict(zip([row["path"] for row in shown["rows"]], formats.unpack(shown["values"]), strict=True))
    assert values == pytest.approx({"m.a": 5, "m.a.x": 3, "m.a.y": 4, "m.a.frozen": NAN, "m.b": 1}, nan_ok=True)


def of_version_1(step, **fields):
    return {name: value for name, value in line(step, **fields).items() if name != "usual_batch"}


def test_version_1_tells_frozen_layers_from_those_that_were_not_covered():
    lines = [of_version_1(9, names=["m", "m.frozen", "m.lacking", "m.zero"], sq_norms=[1, NAN, NAN, 0], coverage=0.5)]
    details = read_details(Path()) | {"status": [{"optimizer": 0, "uncovered": {"m.lacking.weight": ["why", 3]}}]}
    shown = heat_map(History({0: lines}), details, 0, "norm")
    assert list(base64.b64decode(shown["kinds"])) == [
        CellKind.VALUE,
        CellKind.FROZEN,
        CellKind.UNKNOWN,
        CellKind.FROZEN_OR_ZERO,
    ]
    assert shown["rows"][0]["path"] == "m.(own parameters)"


def test_the_stale_noise_scale_of_a_version_1_run_that_went_nan_is_not_drawn():
    lines = [of_version_1(39), of_version_1(49, variance=NAN), of_version_1(59, norm=NAN)]
    history, details = History({0: lines}, [Flag(43, 0, 0, 7, NAN)]), read_details(Path())
    shown = responses.overview(history, details, 0)
    assert (shown["verdict"]["step"], shown["steps"]) == (43, [39, 42, 49, 59])
    np.testing.assert_equal([shown["noise"][0], shown["quantiles"][2]], [[100, NAN, NAN, NAN], [1, 1, NAN, NAN]])
    kinds = base64.b64decode(heat_map(history, details, 0, "noise")["kinds"])
    assert list(kinds[:3]) == [CellKind.VALUE, CellKind.NOT_FINITE, CellKind.NOT_FINITE]


def test_a_remote_run_is_read_as_a_local_one(tmp_path):
    write(tmp_path / "run", steady(), rows=[row("007", 2.0), row("NA")], label="pergrad_critic")
    system, inner = formats.file_system(remote := f"memory://{tmp_path.name}")
    system.put(str(tmp_path / "run"), inner, recursive=True)
    ((name, folder),) = callback_folders(remote)
    assert (name, len(read_history(folder).lines[0])) == ("pergrad_critic", 20)
    assert [row["sample"] for row in Review(folder).listing(9)["rows"]] == ["007", "NA"]
    system.rm(inner, recursive=True)
