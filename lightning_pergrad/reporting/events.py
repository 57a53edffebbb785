"""The summaries for TensorBoard's own tabs, other than scalars."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_pergrad.reporting.interval import Interval
from lightning_pergrad.reporting.messages import who
from lightning_pergrad.tracking.outliers import Outlier

_BINS, _SHOWN, _SIDE = 40, 8, 64


def revive(writer: Any) -> None:
    """After a failed write, a `SummaryWriter` raises at every call, also at the Trainer's. This has it start afresh."""
    if hasattr(writer, "all_writers"):
        writer.file_writer = writer.all_writers = None


def write_layout(writer: Any, prefixes: Iterable[str]) -> None:
    """Charts with bands, for the Custom Scalars tab."""
    layout = {}
    for prefix in prefixes:

        def tags(*names: str, prefix: str = prefix) -> list[str]:
            return [prefix + name for name in names]

        interval = tags("noise_scale", "noise_scale_interval/low", "noise_scale_interval/high")
        layout[prefix.rstrip("/")] = {
            "Norm: median, 5% to 95%": ["Margin", tags("norm_median", "norm_p05", "norm_p95")],
            "Noise scale, 95% interval": ["Margin", interval],
            "Noise scale and batch size": ["Multiline", tags("noise_scale$", "noise_scale_lower$", "batch_size$")],
        }
    writer.add_custom_scalars(layout)


def write_histogram(writer: Any, interval: Interval) -> None:
    """Bins grow geometrically, as norms span orders of magnitude."""
    if not len(norms := interval.norms):
        return
    low, high = float(norms[0]), float(norms[-1])
    limits = np.geomspace(max(low, high * 1e-6), high, _BINS) if high > low else np.array([high])
    counts = np.diff(np.searchsorted(norms, limits[:-1], "right"), prepend=0, append=len(norms))
    moments = len(norms), float(norms.sum()), float(np.square(norms).sum())
    tag, step = f"{interval.prefix}norms", interval.latest.step
    writer.add_histogram_raw(tag, low, high, *moments, limits.tolist(), counts.tolist(), step)


def write_outliers(writer: Any, prefix: str, outliers: list[Outlier], step: int) -> None:
    """The most extreme as lines of text, and their images side by side in the same order."""
    if not (outliers := outliers[:_SHOWN]):
        return
    lines = []
    for outlier in outliers:
        layers = ", ".join(f"{name} {share:.0%}" for name, share in list(outlier.layers.items())[:3])
        lines.append(f"step {outlier.step}  {who(outlier)}  norm {outlier.norm:.4g}  {layers}")
        lines += [f"  {outlier.preview}"] if isinstance(outlier.preview, str) else []
    # In an indented block, Markdown takes ids and previews as they are.
    writer.add_text(f"{prefix}outliers", "\n".join(f"    {row}" for line in lines for row in line.splitlines()), step)
    if images := [_tile(outlier.preview) for outlier in outliers if isinstance(outlier.preview, Tensor)]:
        writer.add_image(f"{prefix}outlier_images", torch.cat(images, 2), step)


def _tile(image: Tensor) -> Tensor:
    zoom = max(1, math.floor(_SIDE / max(image.shape[1:])))
    image = image.repeat_interleave(zoom, 1).repeat_interleave(zoom, 2).expand(3, -1, -1)
    return F.pad(image, (0, _SIDE + 2 - image.shape[2], 0, _SIDE - image.shape[1]), value=128)
