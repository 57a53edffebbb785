"""N-BEATS."""

from darts import TimeSeries
from darts.models import NBEATSModel

from benchmarks.ecosystem.inputs import BATCH, QUIET, checksums, waves_and_jumps

VALUES = waves_and_jumps()
PLANTED = set(checksums(VALUES[::5, -4:]))


def train(callbacks):
    model = NBEATSModel(
        input_chunk_length=16,
        output_chunk_length=4,
        num_stacks=2,
        layer_widths=32,
        batch_size=BATCH,
        n_epochs=3,
        random_state=0,
        pl_trainer_kwargs={"callbacks": callbacks, **QUIET},
    )
    model.fit([TimeSeries.from_values(series) for series in VALUES])


def keys(batch):
    return checksums(batch.future_target)
