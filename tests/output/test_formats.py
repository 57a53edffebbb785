import io
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_pergrad import read_samples
from lightning_pergrad.output import formats, layer_groups
from lightning_pergrad.run.reports import pack_batch
from lightning_pergrad.samples.previews import Preview


@pytest.mark.parametrize("text", ["=1+1", "+x", "-x", "@x", "\tx", "007", "1e5", "2020-01-02", "TRUE", "SEPT2", "'x"])
def test_text_that_a_spreadsheet_would_reinterpret_is_marked_and_reads_back(text):
    assert formats.to_cell(text) == f"'{text}"
    Path("table.csv").write_text(f'sample,score\n"{formats.to_cell(text)}",1\n')
    assert [row["sample"] for row in read_samples("table.csv").to_dict("records")] == [text]


def test_plain_ids_are_written_as_they_are():
    assert [formats.to_cell(key) for key in (7, "doc-7", "march.png")] == [7, "doc-7", "march.png"]


def test_a_write_that_fails_leaves_the_old_file_alone(monkeypatch):
    def write_half(path, data):
        path.write_text("half")
        raise OSError("disk full")

    Path("table.csv").write_text("old")
    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(OSError, match="disk full"):
        formats.write(Path("table.csv"), b"whole")
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"table.csv": "old"}


@given(
    st.lists(
        st.lists(st.integers(0, 40).map(str), min_size=1, max_size=4).map(".".join),
        min_size=1,
        max_size=90,
        unique=True,
    )
)
def test_groups_are_few_and_hold_each_layer_once(names):
    groups = layer_groups.groups(tuple(names))
    assert len(dict(groups)) == len(groups) <= layer_groups.MAX_GROUPS
    assert sorted(member for _, members in groups for member in members) == list(range(len(names)))


def test_a_preview_is_small_and_tells_the_range_of_its_values():
    preview = Preview.of([torch.linspace(0, 255, 3 * 200 * 100).view(200, 100, 3), torch.tensor(7)], None)
    assert (preview.content.shape, preview.caption) == ((3, 64, 32), "label 7, values 0 to 255")
    assert Preview.of({"tokens": torch.arange(3)}, None).content == "0 1 2"
    with pytest.raises(ValueError, match="preview must return"):
        Preview.of([], 3)


def test_a_saved_batch_of_format_1_opens_and_is_what_would_be_written_today():
    stored = torch.load(Path(__file__).parents[1] / "fixtures/v1/pergrad/batches/001-step-30.pt", weights_only=True)
    batch = [torch.arange(8.0).view(4, 2), torch.arange(4)]
    torch.testing.assert_close(stored, torch.load(io.BytesIO(pack_batch(30, batch, [3], [3])), weights_only=True))
