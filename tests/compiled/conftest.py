import pytest
import torch

from lightning_pergrad.compiled import inside


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def large(monkeypatch):
    """Graphs behave as large ones do, which hand over no factor that nobody has asked for."""
    monkeypatch.setattr(inside, "_SPARE_BYTES", 0)
    monkeypatch.setattr(inside, "_PROBES", 0)
