"""Small images of an example, with its mask or its boxes."""

import base64
import colorsys
import io
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

SIDE = 64
_BOXES, _IGNORED_PIXEL = 50, 255


def as_image(tensor: Tensor) -> Tensor | None:
    """`[1 or 3, H, W]`, if the tensor has the shape of an image."""
    if tensor.ndim == 3 and tensor.shape[0] not in (1, 3) and tensor.shape[2] in (1, 3):
        tensor = tensor.permute(2, 0, 1)
    tensor = tensor[None] if tensor.ndim == 2 else tensor
    fits = tensor.ndim == 3 and tensor.shape[0] in (1, 3) and min(tensor.shape[1:]) > 3
    return tensor.detach().cpu().as_subclass(Tensor).float() if fits else None


def view_of(tensor: Tensor) -> Tensor | None:
    """The same, where a clip or a volume shows its middle frame, and an image of many channels its first."""
    if tensor.ndim == 4 and tensor.numel():
        frames = int(tensor.shape[0] <= tensor.shape[1])
        tensor = tensor.select(frames, tensor.shape[frames] // 2)
    if (image := as_image(tensor)) is None and tensor.ndim == 3:
        return as_image(tensor[: 3 if len(tensor) > 2 else 1])
    return image


def small(image: Tensor) -> Tensor:
    """Bytes, stretched to full contrast."""
    image = image.nan_to_num(0, 0, 0)
    if max(image.shape[1:]) > SIDE:
        image = F.adaptive_avg_pool2d(image, _shrunk(image))
    low, high = image.aminmax()
    return ((image - low) * (255 / (high - low).clamp(min=1e-12))).round().byte()


def _shrunk(image: Tensor) -> tuple[int, int]:
    height, width = image.shape[-2:]
    longest = max(height, width, SIDE)
    return max(1, height * SIDE // longest), max(1, width * SIDE // longest)


def png(image: Tensor) -> str:
    """An image `[C, H, W]` of bytes, in base64."""
    file = io.BytesIO()
    Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()).save(file, "png", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()


def mask_of(target: Tensor, image: Tensor) -> Tensor | None:
    """A colour for each pixel's class or instance, `[4, H, W]`, if `target` is a mask of `image`."""
    if target.ndim not in (2, 3) or target.shape[-2:] != image.shape[1:] or not target.numel():
        return None
    if target.is_floating_point() and not ((target == 0) | (target == 1)).all():
        return None
    layers = target.as_subclass(Tensor).reshape(-1, *target.shape[-2:]).long()
    classes = layers[0] if len(layers) == 1 else (layers.argmax(0) + 1) * layers.bool().any(0)
    if int(classes.max()) == _IGNORED_PIXEL and len(classes.unique()) == 2 and int(classes.min()) == 0:
        classes = classes.sign()  # A mask that was saved as black and white.
    classes = F.interpolate(classes[None, None].float(), _shrunk(image), mode="nearest-exact")[0, 0].long()
    present, places = classes.unique(return_inverse=True)
    return torch.tensor([_colour(number) for number in present.tolist()], dtype=torch.uint8)[places].permute(2, 0, 1)


def _colour(number: int) -> list[int]:
    """Steps of the golden ratio keep neighbouring classes' hues apart."""
    if number <= 0 or number == _IGNORED_PIXEL:
        return [0, 0, 0, 0]
    return [*(round(255 * part) for part in colorsys.hsv_to_rgb((number - 1) * 0.618 % 1, 0.9, 1)), 128]


def boxes_of(boxes: Any, image: Tensor) -> tuple[list[list[float]], str]:
    """The corners of `[N, 4]` boxes as fractions of the image, and the format that they were taken to have."""
    (height, width), values = image.shape[1:], boxes.as_subclass(Tensor)[:_BOXES].float().nan_to_num()
    is_relative = bool((values <= 1).all())
    has_corners = not is_relative and bool((values[:, 2:] >= values[:, :2]).all())
    form = getattr(getattr(boxes, "format", None), "name", "").lower()
    form = form or ("xyxy" if has_corners else "cxcywh" if is_relative else "xywh")
    first, second = (values if is_relative else values / values.new_tensor([width, height] * 2)).split(2, 1)
    corners = {"xyxy": (first, second), "xywh": (first, first + second)}.get(
        form, (first - second / 2, first + second / 2)
    )
    return [[round(value, 4) for value in box] for box in torch.cat(corners, 1).tolist()], form
