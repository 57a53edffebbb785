"""A small picture or a few words that show an example."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from lightning_pergrad.batch.structure import map_batch, tensors_in

_SIDE, _CHARACTERS, _VALUES = 64, 400, 24


@dataclass(frozen=True)
class Preview:
    #: An image `[C, H, W]` of bytes, or text.
    content: Tensor | str
    #: The example's scalars, such as its label, and the range of an image's values.
    caption: str

    @classmethod
    def of(cls, example: Any, shown: Any) -> "Preview":
        """A preview of `example`, with what the user chose to have `shown` or `None` for our choice."""
        tensors = list(tensors_in(example))
        shown = _choose(example, tensors) if shown is None else shown
        notes = [
            f"{tensor.item():.4g}" if tensor.is_floating_point() else str(tensor.item())
            for tensor in tensors
            if not tensor.ndim
        ]
        caption = f"label {', '.join(notes[:3])}" if notes else ""
        if isinstance(shown, str):
            return cls(shown[:_CHARACTERS], caption)
        if not isinstance(shown, Tensor | np.ndarray) or (image := _as_image(torch.as_tensor(shown))) is None:
            raise ValueError(f"preview must return text, or an image [H, W] or [C, H, W], not {shown!r:.80}")
        # Every picture is stretched to full contrast, which would hide a missed normalisation.
        extent = f"values {image.min():.3g} to {image.max():.3g}"
        return cls(_small(image), f"{caption}, {extent}" if caption else extent)

    def stored(self) -> dict[str, str]:
        """As plain data."""
        if isinstance(self.content, str):
            return {"text": self.content, "caption": self.caption}
        file = io.BytesIO()
        Image.fromarray(self.content.permute(1, 2, 0).squeeze(2).numpy()).save(file, "png", compress_level=1)
        return {"png": base64.b64encode(file.getvalue()).decode(), "caption": self.caption}


def _choose(example: Any, tensors: list[Tensor]) -> Tensor | str:
    pictures = (tensor for tensor in tensors if tensor.is_floating_point() or tensor.dtype == torch.uint8)
    if (picture := next((tensor for tensor in pictures if _as_image(tensor) is not None), None)) is not None:
        return picture
    texts: list[str] = []
    map_batch(lambda value: texts.append(value) if isinstance(value, str) else None, example)
    if texts or not tensors:
        return max(texts, key=len, default="")
    values = max(tensors, key=Tensor.numel).flatten()
    words = (f"{x:.3g}" if isinstance(x, float) else str(x) for x in values[:_VALUES].tolist())
    return " ".join(words) + (" …" if len(values) > _VALUES else "")


def _as_image(tensor: Tensor) -> Tensor | None:
    if tensor.ndim == 3 and tensor.shape[0] not in (1, 3) and tensor.shape[2] in (1, 3):
        tensor = tensor.permute(2, 0, 1)
    tensor = tensor[None] if tensor.ndim == 2 else tensor
    fits = tensor.ndim == 3 and tensor.shape[0] in (1, 3) and min(tensor.shape[1:]) > 3
    return tensor.detach().cpu().float() if fits else None


def _small(image: Tensor) -> Tensor:
    image = image.nan_to_num(0, 0, 0)
    if (longest := max(image.shape[1:])) > _SIDE:
        height, width = (max(1, side * _SIDE // longest) for side in image.shape[1:])
        image = F.adaptive_avg_pool2d(image, (height, width))
    low, high = image.aminmax()
    return ((image - low) * (255 / (high - low).clamp(min=1e-12))).round().byte()
