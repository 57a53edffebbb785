"""TensorBoard's events. A logging step is one event, as writing each scalar by itself takes longer than the step."""

import io
import math
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import summary as summaries

from lightning_pergrad.base.aliases import Array
from lightning_pergrad.base.library_internals import add_summary
from lightning_pergrad.output import formats
from lightning_pergrad.output.journal import Journal
from lightning_pergrad.output.messages import who
from lightning_pergrad.statistics.outliers import Outlier

_BINS, _SHOWN, _SIDE = 40, 8, 64


class EventFile:
    """Event files of our own in a folder."""

    def __init__(self, folder: formats.Location) -> None:
        # TensorBoard may follow only the last file of a folder, which has to be that of the user's own logger.
        name = "events.out.tfevents.0.{}.{}.pergrad"
        self._journal = Journal(lambda: formats.locate(folder, name.format(time.time_ns(), uuid.uuid4().hex[:8])))

    def add(self, summary: Summary, step: int) -> None:
        records = RecordWriter(data := io.BytesIO())
        if self._journal.begins_file:
            records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        records.write(Event(wall_time=time.time(), step=step, summary=summary).SerializeToString())
        self._journal.add(data.getvalue())


class SharedWriter:
    """The `SummaryWriter` of the user's logger."""

    def __init__(self, get_writer: Callable[[], Any]) -> None:
        self._get_writer = get_writer
        self._failures = self._skipped = 0

    def add(self, summary: Summary, step: int) -> None:
        self._skipped += 1
        if self._skipped < 2**self._failures:  # Each new try opens another event file.
            return
        self._skipped, writer = 0, self._get_writer()
        try:
            add_summary(writer, summary, step)
            writer.flush()
        except Exception:
            # After a failed write, a writer raises at every call, also at the Trainer's. This has it start afresh.
            self._failures, writer.file_writer, writer.all_writers = self._failures + 1, None, None
            raise


def scalars(values: Mapping[str, float]) -> Summary:
    return Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])


def layout(prefixes: Iterable[str]) -> Summary:
    """Charts with bands, for the Custom Scalars tab."""
    charts = {
        "Norm: median, 5% to 95%": ("Margin", "norm_median", "norm_p05", "norm_p95"),
        "Noise scale, 95% interval": ("Margin", "noise_scale", "noise_scale_interval/low", "noise_scale_interval/high"),
        "Noise scale and batch size": ("Multiline", "noise_scale$", "noise_scale_lower$", "batch_size$"),
    }
    categories = {}
    for prefix in prefixes:
        named = {title: [kind, [prefix + tag for tag in tags]] for title, (kind, *tags) in charts.items()}
        categories[prefix.rstrip("/")] = named
    return summaries.custom_scalars(categories)


def histogram(tag: str, norms: Array) -> Summary:
    """Of sorted `norms`. Bins grow geometrically, as norms span orders of magnitude."""
    if not len(norms):
        return Summary()
    low, high = float(norms[0]), float(norms[-1])
    limits = np.geomspace(max(low, high * 1e-6), high, _BINS) if high > low else np.array([high])
    counts = np.diff(np.searchsorted(norms, limits[:-1], "right"), prepend=0, append=len(norms))
    moments = len(norms), float(norms.sum()), float(np.square(norms).sum())
    return summaries.histogram_raw(tag, low, high, *moments, limits.tolist(), counts.tolist())


def outliers(prefix: str, extreme: list[Outlier]) -> Summary:
    """The most extreme as lines of text, and their images side by side in the same order. This holds training data."""
    lines = []
    for outlier in extreme[:_SHOWN]:
        layers = ", ".join(f"{name} {share:.0%}" for name, share in list(outlier.layers.items())[:3])
        lines.append(f"step {outlier.step}  {who(outlier)}  norm {outlier.norm:.4g}  {layers}")
        if isinstance(outlier.preview, str):
            lines += f"  {outlier.preview}".splitlines()
    # In an indented block, Markdown takes ids and previews as they are.
    summary = summaries.text(f"{prefix}outliers", "\n".join(f"    {line}" for line in lines))
    if images := [_tile(outlier.preview) for outlier in extreme[:_SHOWN] if isinstance(outlier.preview, Tensor)]:
        summary.MergeFrom(summaries.image(f"{prefix}outlier_images", torch.cat(images, 2), dataformats="CHW"))
    return summary


def _tile(image: Tensor) -> Tensor:
    zoom = max(1, math.floor(_SIDE / max(image.shape[1:])))
    image = image.repeat_interleave(zoom, 1).repeat_interleave(zoom, 2).expand(3, -1, -1)
    return F.pad(image, (0, _SIDE + 2 - image.shape[2], 0, _SIDE - image.shape[1]), value=128)
