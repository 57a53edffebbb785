"""A temporal fusion transformer."""

import lightning as L
import numpy as np
import pandas as pd
import torch
from pytorch_forecasting import QuantileLoss, TemporalFusionTransformer, TimeSeriesDataSet

from benchmarks.ecosystem.inputs import BATCH, QUIET, waves_and_jumps

VALUES = waves_and_jumps()
PLANTED = {(series, 29) for series in range(0, 30, 5)}
#: While an LSTM runs, the length of its sequences.
running = []


def train(callbacks):
    series, time = np.indices(VALUES.shape).reshape(2, -1)
    frame = pd.DataFrame({"series": [f"{each:02}" for each in series], "time": time, "value": VALUES.flatten()})
    training = TimeSeriesDataSet(
        frame,
        time_idx="time",
        target="value",
        group_ids=["series"],
        max_encoder_length=16,
        max_prediction_length=4,
        static_categoricals=["series"],
        time_varying_known_reals=["time"],
        time_varying_unknown_reals=["value"],
    )
    model = TemporalFusionTransformer.from_dataset(
        training,
        hidden_size=8,
        attention_head_size=2,
        hidden_continuous_size=4,
        loss=QuantileLoss(),
        learning_rate=0.03,
    )
    for lstm, lengths in ((model.lstm_encoder, 16), (model.lstm_decoder, 4)):
        lstm.register_forward_pre_hook(lambda *_, steps=lengths: running.append(steps))
        lstm.register_forward_hook(lambda *_: running.clear())
    trainer = L.Trainer(max_epochs=3, gradient_clip_val=0.1, callbacks=callbacks, **QUIET)
    trainer.fit(model, training.to_dataloader(train=True, batch_size=BATCH))


def keys(batch):
    return list(zip(batch[0]["groups"][:, 0].tolist(), batch[0]["decoder_time_idx"][:, -1].tolist(), strict=True))


def owners(output, batch):
    """Packed sequences are sorted by their lengths, and have time first."""
    if running:
        examples = torch.sort(batch[0]["encoder_lengths"], descending=True).indices
        return (examples.repeat(running[0]) if output.ndim == 2 else examples)[:, None]
    return None
