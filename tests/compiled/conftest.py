import pytest
import torch

from lightning_pergrad.compiled import collector


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def large(monkeypatch):
    """Graphs behave as large ones do, which hand over no factor that nobody has asked for."""
    monkeypatch.setattr(collector, "_SPARE_BYTES", 0)
    monkeypatch.setattr(collector, "_PROBES", 0)
