import pytest
import torch

from lightning_pergrad.tracking import candidates
from lightning_pergrad.tracking.candidates import Candidates, Excerpt


@pytest.mark.parametrize("widths", [1, 30], ids=["one shape", "many shapes"])
def test_the_buffer_is_bounded_and_keeps_the_most_extreme(widths, monkeypatch):
    monkeypatch.setattr(candidates, "_MAX_BYTES", 200_000)
    buffer = Candidates()
    for serial in range(300):
        norms = torch.rand(16) + 9 * (torch.arange(16) == 5) * (serial == 7)
        batch = {"x": torch.arange(16.0)[:, None].repeat(1, 1000 + serial % widths), "text": list("abcdefghijklmnop")}
        buffer.add(serial, 32, Excerpt.of(batch, norms.topk(8).indices, 16, 0), norms)
        assert sum(block.nbytes for block in buffer._blocks) <= 200_000
    (found,) = buffer.drain({(7, 37)})
    assert (found.serial, found.position) == (7, 37)
    assert widths > 1 or (found.example["text"], found.example["x"][0]) == ("f", 5)
