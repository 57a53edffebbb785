"""Measuring a batch with nothing taken from earlier ones."""

import contextlib
from collections.abc import Iterator

from lightning_pergrad.backward.options import Options
from lightning_pergrad.batch.description import Batch
from lightning_pergrad.engine.history import ModelHistory
from lightning_pergrad.engine.model import MeasuredModel
from lightning_pergrad.engine.parameters import Model, contents
from lightning_pergrad.engine.session import Session
from lightning_pergrad.engine.trial_step import require_known_torch


@contextlib.contextmanager
def one_session(model: Model, batch: Batch, options: Options) -> Iterator[Session]:
    """Every call is traced, and every parameter checked."""
    require_known_torch()
    tensors, own = contents(model)
    with contextlib.closing(MeasuredModel(model, tensors)) as measured:
        session = Session(measured, ModelHistory(), batch.size, options)
        session.open(batch, own)
        with contextlib.closing(session):
            yield session
