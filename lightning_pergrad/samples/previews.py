"""A small picture or a few words that show an example: what the model read, and what it was to say."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_pergrad.base.containers import Path, is_graph, nodes_in
from lightning_pergrad.samples import columns, pictures
from lightning_pergrad.samples.conversations import Exchange
from lightning_pergrad.samples.field_roles import FieldRoles
from lightning_pergrad.samples.passages import ByPosition, Decoder, exchange_passage, passage

_CHARACTERS, _VALUES = 4000, 8
#: Where the step could not be followed, fields go by the names that are usual for them.
_INPUT = re.compile(r"x|inputs?|input_(ids|values|features)|tokens|pixel_values|im(g|age)s?|features|past_values")
_TARGET = re.compile(r"y|labels?|targets?|masks?|b?box(es)?|class(es|_labels)?|future_values")
#: These are never shown, though the model or the loss may read them.
_STRAY = re.compile(
    r"(?!.*input_ids).*(^|_)(u?ids?|idx|index|indices|weights?|lengths?|lens?|area|iscrowd)"
    r"|.*(attention|padding|loss|observed|pixel|completion)_mask"
)


@dataclass
class PreviewContext:
    """What holds for all of a run's examples."""

    decoder: Decoder = field(default_factory=Decoder)
    class_names: Sequence[str] | None = None
    roles: FieldRoles | None = None
    usual: dict[Path, columns.Columns] = field(default_factory=dict)
    #: The key of the batch that has the ids.
    id_key: str | int | None = None
    #: Gives the texts of an example that has several, if a library's layout of them is known.
    exchange_of: Callable[[Any], Exchange | None] | None = None

    def name(self, label: int) -> str | None:
        names = self.class_names
        return names[label] if names is not None and 0 <= label < len(names) else None

    def describe(self, label: int) -> str:
        return str(label) if (name := self.name(label)) is None else f"{label} ({name})"


class Seen(NamedTuple):
    """What training showed of one example."""

    sample: int | str | None = None
    step: int | None = None
    label: int | None = None
    positions: ByPosition = ByPosition()


@dataclass(frozen=True)
class Preview:
    #: An image `[C, H, W]` of bytes, or text.
    content: Tensor | str
    #: The example's target, and the range of its values.
    caption: str
    #: What the dashboard draws besides: a mask, boxes, a series, a row or tokens.
    parts: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, example: Any, shown: Any, context: PreviewContext | None = None, seen: Seen | None = None) -> "Preview":
        """A preview of `example`, with what the user chose to have `shown` or `None` for our choice."""
        fields = _Fields(example, context or PreviewContext(), seen or Seen())
        if shown is None:
            preview = fields.preview()
            return cls(preview.content, preview.caption, {**preview.parts, **fields.usual_target()})
        is_shaded = fields.tokens is not None and fields.exchange is None and any(fields.seen.positions[1:3])
        tokens = fields.passage().parts.get("tokens") if is_shaded else None
        parts = {"tokens": tokens, "custom": True} if tokens else {}
        if isinstance(shown, str):
            return cls(_cut(shown), fields.caption(), parts)
        shown = np.array(shown) if hasattr(shown, "__array_interface__") else shown  # Such as Pillow's images.
        if not isinstance(shown, Tensor | np.ndarray) or (image := pictures.as_image(torch.as_tensor(shown))) is None:
            raise ValueError(f"preview must return text, or an image [H, W] or [C, H, W], not {shown!r:.80}")
        return cls(pictures.small(image), fields.caption(_extent(image)), parts)

    def stored(self) -> dict[str, Any]:
        """As plain data."""
        main = {"text": self.content} if isinstance(self.content, str) else {"png": pictures.png(self.content)}
        return {**main, "caption": self.caption, **self.parts}


def opening_of(example: Any, context: PreviewContext) -> list[int]:
    """The tokens with which an example begins, if it is text."""
    fields = _Fields(example, context, Seen())
    if fields.exchange is not None:
        return fields.exchange.prompt
    return [] if fields.tokens is None else list(itertools.compress(*fields.real_tokens()))


class _Fields:
    """An example's inputs and targets, each by its path."""

    def __init__(self, example: Any, context: PreviewContext, seen: Seen) -> None:
        self.context, self.seen = context, seen
        self.exchange = None if context.exchange_of is None else context.exchange_of(example)
        nodes = {path: node for path, node in nodes_in(example) if path[:1] != (context.id_key,)}
        self.graph = next(filter(is_graph, nodes.values()), None)
        self.texts = {path: node for path, node in nodes.items() if isinstance(node, str) and node != seen.sample}
        numbers = {path: _as_tensor(node) for path, node in nodes.items()}
        self.tensors = {path: tensor for path, tensor in numbers.items() if tensor is not None}
        inputs, targets, *_ = self._roles()
        self.inputs = {path: self.tensors[path] for path in inputs}
        self.targets = {path: self.tensors[path] for path in targets}
        self.path: Path = next(iter(self.inputs), ())
        self.main = self.inputs.get(self.path)
        self.tokens = self.main if self.main is not None and _are_tokens(self.main) else None

    def _roles(self) -> FieldRoles:
        plain = [path for path in self.tensors if not _STRAY.fullmatch(_name(path))]
        if (roles := self.context.roles) is not None and (read := [p for p in roles.inputs if p in self.tensors]):
            # Ids that the model looks up are its input. A detector's heads read the boxes that they are to find.
            inputs = [path for path in read if path in plain or path == read[0] or not self.tensors[path].ndim]
            named = [path for path in inputs[1:] if _TARGET.fullmatch(_name(path))]
            targets = [path for path in plain if path in roles.targets or path in named]
            return FieldRoles(tuple(path for path in inputs if path not in named), tuple(targets))
        targets = [path for path in plain if _TARGET.fullmatch(_name(path))]
        rest = [path for path in plain if path not in targets and self.tensors[path].ndim]
        inputs = [path for path in rest if _INPUT.fullmatch(_name(path))] or [path for path in rest if not _name(path)]
        inputs = inputs[:1] or sorted(rest, key=lambda path: -self.tensors[path].numel())[:1]
        unnamed = [path for path in plain if not _name(path) and path not in inputs]
        others = [path for path in unnamed if self.tensors[path].ndim or self.tensors[path].item() != self.seen.sample]
        return FieldRoles(tuple(inputs), tuple(targets or others[:1]))

    def preview(self) -> Preview:
        main, usual = self.main, self.context.usual.get(self.path)
        if self.exchange is not None:
            text, brief, _ = exchange_passage(self.exchange, self.context.decoder)
            return Preview(text, self.exchange.caption, {"brief": brief})
        if self.graph is not None:
            sizes = f"a graph of {self.graph.num_nodes} nodes and {self.graph.num_edges} edges"
            return Preview(sizes, self.caption(_extent(main) if main is not None and main.is_floating_point() else ""))
        if main is None or not main.numel():
            return Preview(_cut(max(self.texts.values(), key=len, default="")), self.caption())
        if self.tokens is not None:
            return self.passage()
        form = usual.form if main.ndim == 1 and usual is not None and usual.fitted(len(main)) else None
        if form == "series" or columns.is_series(main) or (main.ndim == 1 and form is None and len(main) > 256):
            return self._series(main)
        if (image := pictures.view_of(main.view(round(len(main) ** 0.5), -1) if form == "image" else main)) is not None:
            return self._image(image)
        fields = [(_name(path) or "x", each, self.context.usual.get(path)) for path, each in self.inputs.items()]
        text, cells = columns.row([each for each in fields if each[1].ndim < 2 or each[1] is main])
        return Preview(text, self.caption(), {"row": cells})

    def real_tokens(self) -> tuple[list[int], list[bool]]:
        """The input's tokens, and for each whether it is more than padding."""
        assert self.tokens is not None
        ids = self.tokens.flatten().tolist()
        masks = (mask for path, mask in self.tensors.items() if _name(path) == "attention_mask")
        mask = next((mask.flatten().bool().tolist() for mask in masks if mask.shape == self.tokens.shape), None)
        return ids, mask or self.context.decoder.unpadded(ids)

    def passage(self) -> Preview:
        context, (ids, real), positions = self.context, self.real_tokens(), self.seen.positions
        if positions.labels is None and self.seen.label is None:
            labels = next((each for each in self.targets.values() if each.ndim == 1 and _are_tokens(each)), None)
            positions = positions._replace(labels=None if labels is None else labels.clamp(min=-1).tolist())
        text, brief, tokens = passage(ids, real, positions, context.decoder, lambda n: context.name(n) or str(n))
        parts = {} if tokens is None else {"tokens": tokens | {"step": self.seen.step}}
        source = self.texts.get(next((path for path in self.texts if _name(path) in ("text", "sentence")), (None,)))
        if source is not None and context.decoder.tokenizer is None:
            return Preview(_cut(source), self.caption(), {**parts, "custom": True} if parts else {})
        return Preview(text, self.caption(), {**parts, "brief": brief} if brief else parts)

    def _series(self, main: Tensor) -> Preview:
        curves = (each for each in self.targets.values() if each.is_floating_point() and each.ndim in (1, 2))
        target = next((each for each in curves if each.numel() > 1 and self.seen.label is None), None)
        series: dict[str, Any] = {"input": columns.lines(main, main), "length": max(main.shape)}
        axis = 0 if main.shape[0] > main.shape[-1] else -1
        series |= {"target": [] if target is None else columns.lines(target, main)}
        series |= {"target_length": 0 if target is None else target.shape[axis]}
        return Preview(f"a series of {max(main.shape)} points, {_extent(main)}", self.caption(), {"series": series})

    def _image(self, image: Tensor) -> Preview:
        parts: dict[str, Any] = {}
        notes = [_extent(image)]  # Every picture is stretched to full contrast, which hides a missed normalisation.
        for path, target in self.targets.items():
            if (mask := pictures.mask_of(target, image)) is not None:
                parts.setdefault("mask", pictures.png(mask))
            elif target.shape[1:] == (4,) and ("box" in _name(path) or not _name(path)):
                boxes, form = pictures.boxes_of(target, image)
                numbers = (
                    each for each in self.targets.values() if each.shape == target.shape[:1] and _are_tokens(each)
                )
                labels = [self.context.name(n) or str(n) for n in next(numbers, torch.zeros(0)).tolist()]
                parts["boxes"] = [[*box, label] for box, label in zip(boxes, labels or [""] * len(boxes), strict=False)]
                notes.insert(0, f"{len(target)} boxes, read as {form}")
            elif target.is_floating_point() and (other := pictures.view_of(target)) is not None:
                parts.setdefault("target_png", pictures.png(pictures.small(other)))
        words = (
            each for each in (*self.inputs.values(), *self.targets.values()) if each.ndim == 1 and _are_tokens(each)
        )
        if (
            self.context.decoder.tokenizer is not None
            and "boxes" not in parts
            and (ids := next(words, None)) is not None
        ):
            padding = getattr(self.context.decoder.tokenizer, "pad_token_id", None)
            notes.insert(0, self.context.decoder.text([n for n in ids.tolist() if n >= 0 and n != padding])[:200])
        return Preview(pictures.small(image), self.caption(*notes), parts)

    def usual_target(self) -> dict[str, Any]:
        """Where the target is one number, the range that it usually has."""
        if len(self.targets) == 1 and self.seen.label is None:
            ((path, target),) = self.targets.items()
            usual = self.context.usual.get(path)
            if target.numel() == 1 and usual is not None and usual.fitted(1):
                return {"usual": usual.usual_range()}
        return {}

    def caption(self, *notes: str) -> str:
        if self.seen.label is not None:
            return ", ".join(filter(None, [f"label {self.context.describe(self.seen.label)}", *notes]))
        return ", ".join(filter(None, [*(self._words(*each) for each in list(self.targets.items())[:3]), *notes]))

    def _words(self, path: Path, target: Tensor) -> str:
        """A target that is a few numbers, or a set of classes."""
        values, name = target.flatten(), _name(path)
        name = "" if _TARGET.fullmatch(name) else name
        if not target.is_floating_point() and len(values) == 1:
            return f"{name or 'label'} {values.item() if name else self.context.describe(int(values))}"
        if target.ndim > 1 or not len(values) or (self.tokens is not None and target.shape == self.tokens.shape):
            return ""
        if len(values) > 1 and ((values == 0) | (values == 1)).all():
            classes = [self.context.describe(label) for label in values.nonzero()[:_VALUES, 0].tolist()]
            return f"{name or 'labels'} {' '.join(classes) or 'none'}"
        if not target.is_floating_point():
            return ""
        numbers = [f"{value:.4g}" for value in values[:_VALUES].tolist()]
        return " ".join([name or "target", *numbers, *["…"] * (len(values) > _VALUES)])


def _as_tensor(node: Any) -> Tensor | None:
    if isinstance(node, Tensor):
        return None if node.is_complex() else node.detach()
    if isinstance(node, np.ndarray | np.generic):
        return torch.tensor(node) if node.dtype.kind in "fib" or node.dtype == np.uint8 else None
    return torch.tensor(node) if isinstance(node, float) or (type(node) is int and abs(node) < 1 << 63) else None


def _name(path: Path) -> str:
    """The last key, if it is a word. A graph's keys end with the attribute."""
    key = path[-1] if path else ""
    key = key[-1] if isinstance(key, tuple) else key
    return key.lower() if isinstance(key, str) else ""


def _are_tokens(tensor: Tensor) -> bool:
    return tensor.ndim in (1, 2) and tensor.dtype in (torch.int64, torch.int32, torch.int16)


def _extent(values: Tensor) -> str:
    return f"values {values.min():.3g} to {values.max():.3g}" if values.numel() else ""


def _cut(text: str) -> str:
    """The end of a long text stays, since that is where an answer is."""
    return text if len(text) <= _CHARACTERS else f"{text[: _CHARACTERS // 4]} … {text[-_CHARACTERS * 3 // 4 :]}"
