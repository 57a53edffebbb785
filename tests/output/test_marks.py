"""Ids on their way through the table, the export, a spreadsheet and `read_marks`."""

import csv
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_pergrad import Monitor, read_marks, read_samples, write_marks
from lightning_pergrad.cli.listing import print_samples
from lightning_pergrad.output.marks import marks_csv, parse_marks

LONG = [2**62 + 1, -(2**63), 10**18, 10**12, 5]
TEXTS = ["00123", "1234567890123", "int:12", "1/2", '~"a"', " a ", "a\rb\0", "Zoë", os.fsdecode(b"caf\xe9.jpg")]


def train(ids):
    net, x = nn.Linear(4, 1), torch.randn(len(ids), 4)
    with Monitor(net, "logs", sample_id=lambda _: ids) as monitor:
        with monitor.capture(x):
            monitor.watch(net(x).square().mean()).backward()
        monitor.step()
    return monitor


def as_a_spreadsheet_saves(cell):
    """It keeps 15 digits of a number, drops leading zeros, and makes dates and formulas of some text."""
    if re.fullmatch(r"-?\d+", cell):
        return str(int(cell)) if len(cell) < 12 else f"{int(cell):.5E}"
    return "#NAME?" if re.match(r"[-=+@]|\d+/\d+$", cell) else cell


@pytest.mark.parametrize("ids", [LONG, TEXTS], ids=["long", "text"])
def test_ids_come_back_from_an_export_that_was_marked_in_a_spreadsheet(ids):
    train(ids)
    assert sorted(read_samples("logs")["sample"]) == sorted(ids)
    print_samples(["logs", "--export", "out.csv"])
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    with open("marks.csv", "w", encoding="utf-8-sig", newline="") as file:
        marked = [[*map(as_a_spreadsheet_saves, row), "drop"] for row in rows]
        unmarked = [["1", *[""] * len(header)]]
        csv.writer(file, delimiter=";").writerows([["sep=", ""], ["Suspects"], [*header, "Action"], *marked, *unmarked])
    assert sorted(read_marks("marks.csv")["sample"]) == sorted(ids)


@given(
    st.lists(st.integers(-(2**63), 2**63 - 1), unique=True)
    | st.lists(st.text(st.characters() | st.sampled_from("0123456789'\"~, \n"), min_size=1), unique=True)
)
def test_any_ids_come_back_from_the_marks_that_we_write(ids):
    marks = pd.DataFrame({"sample": pd.Series(ids, dtype=object), "action": "drop"})
    assert parse_marks(marks_csv(marks), "marks.csv")["sample"].tolist() == ids


def test_marks_are_written_from_the_table_with_their_base_index_and_checked_first():
    marks = pd.DataFrame({"sample": ["12", "13"], "action": ["relabel", "keep"], "label": [2.0, np.nan], "score": 1.5})
    write_marks(marks.assign(base_index=[1234567, 8]), "marks.csv")
    with pytest.raises(ValueError, match="line 2: the action is 'remove'"):
        write_marks(marks.assign(action="remove"), "marks.csv")
    assert list(read_marks("marks.csv")) == ["sample", "action", "label"]
    found = read_marks("marks.csv", base_index=True).fillna({"label": -1})
    assert found.to_numpy().tolist() == [["12", "relabel", 2, 1234567], ["13", "keep", -1, 8]]


@pytest.mark.parametrize("cell", ["1152921504606840000", "-1.15292E+18", "00123", '"1,234"', "1.000", "2-Jan", "#REF!"])
def test_an_id_that_may_have_been_altered_is_refused_with_its_line(cell):
    Path("marks.csv").write_text(f"Marks\nsample,action,label\n{cell},drop,\n")
    with pytest.raises(ValueError, match=r"line 3: .*(rounded|may not be the id)"):
        read_marks("marks.csv")


def test_a_long_id_that_ends_in_zeros_is_trusted_beside_one_that_was_not_rounded():
    marks = parse_marks(f"sample,action\n{10**18},drop\n{10**18 + 1},drop\n7.0,keep\n".encode("utf-16"), "marks.csv")
    assert marks["sample"].tolist() == [10**18, 10**18 + 1, 7]


@pytest.mark.parametrize(
    ("ids", "said"),
    [
        (torch.tensor([2**63 + 5, 7], dtype=torch.uint64), "9223372036854775813, which does not fit"),
        ([2**70, 7], "does not fit"),
        (["a", "b" * 32_001], "32,001 characters"),
        (["a", ""], "0 characters"),
        (["a", 1], "all of one kind"),
    ],
    ids=["unsigned", "huge", "long", "empty", "mixed"],
)
def test_an_id_that_could_not_come_back_is_refused_at_once(ids, said):
    with pytest.warns(UserWarning, match=said):
        assert train(ids).last.sample_ids is None


def test_paths_and_unsigned_integers_that_fit_are_ids():
    assert train([Path("a/b.png"), Path("c.png")]).last.sample_ids == ["a/b.png", "c.png"]
    assert train(np.array([2**63 - 1, 7], np.uint64)).last.sample_ids.tolist() == [2**63 - 1, 7]
