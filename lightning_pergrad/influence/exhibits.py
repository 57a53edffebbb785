"""The examples that may have to be shown, kept from their way through the model until that is known."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_pergrad.backward.losses import ExampleLosses
from lightning_pergrad.base.aliases import Json, SampleId
from lightning_pergrad.base.containers import map_batch, nodes_in
from lightning_pergrad.batch.description import Batch
from lightning_pergrad.samples.columns import Columns
from lightning_pergrad.samples.excerpts import KeptExample, copy_to_host
from lightning_pergrad.samples.passages import ByPosition
from lightning_pergrad.samples.previews import Preview, PreviewContext, Seen

#: Past this many bytes only the examples that are wanted stay, and those over this many are drawn at once.
_MAX_BYTES, _LARGE = 256 << 20, 32 << 10
#: A vector of up to this many numbers is shown beside what is usual in each of its columns.
_WIDEST = 4096


class Exhibit(NamedTuple):
    seen: Seen
    #: Either the example or its preview.
    example: KeptExample | None
    preview: Json | None = None


class Exhibits:
    """Examples by a number of the caller's.

    Args:
        preview: The user's function, `None` for our own previews, or `False` for none.
    """

    def __init__(self, context: PreviewContext, preview: Callable[[Any], Any] | bool | None) -> None:
        self.context, self._preview = context, preview
        self.items: dict[int, Exhibit] = {}
        self._nbytes, self._limit = 0, _MAX_BYTES

    @property
    def is_full(self) -> bool:
        return self._nbytes > self._limit

    def copies(self, batch: Batch, positions: Sequence[int]) -> list[Any]:
        """Of these examples, which must be made before the step can write to them."""
        if self._preview is False:
            return [None] * len(positions)
        if batch.is_stacked and not batch.dim:
            for path, node in nodes_in(batch.data):
                is_vector = isinstance(node, Tensor) and node.is_floating_point() and node.shape[:-1] == (batch.size,)
                if is_vector and 0 < node.shape[1] <= _WIDEST:
                    columns = self.context.usual.setdefault(path, Columns())
                    if not columns.is_full:
                        columns.add(node.detach().clone())
        return [map_batch(copy_to_host, batch.example(position)) for position in positions]

    def put(
        self, keys: dict[int, int], copies: list[Any], ids: Sequence[SampleId] | None, losses: ExampleLosses
    ) -> None:
        """`keys` has the number for each position of the batch that was copied."""
        unknown = [None] * (max(keys) + 1)
        samples, labels = ids or unknown, classes_of(losses) or unknown
        by_position = [each if each is None else each.cpu() for each in losses.positions]
        for (position, key), copy in zip(keys.items(), copies, strict=True):
            if copy is not None:
                own = [each if each is None else each[position].clone() for each in by_position]
                seen = Seen(samples[position], None, labels[position], ByPosition(classes=losses.classes))
                self.items[key] = Exhibit(seen, example := KeptExample(copy, own))
                self._nbytes += example.nbytes

    def keep_only(self, wanted: Collection[int]) -> None:
        self.items, self._nbytes = {key: item for key, item in self.items.items() if key in wanted}, 0
        for key, item in self.items.items():
            if item.example is not None and item.example.nbytes > _LARGE and not item.seen.positions.classes:
                self.items[key] = Exhibit(item.seen, None, self.preview(key))
            elif item.example is not None:
                self._nbytes += item.example.nbytes
        self._limit = max(_MAX_BYTES, 2 * self._nbytes)

    def preview(self, key: int, shades: Tensor | None = None) -> Json | None:
        """As it is stored. `shades` has a value for each position, which takes the place of its gradient's norm."""
        if key not in self.items:
            return None
        seen, example, preview = self.items[key]
        if example is None:
            return preview
        positions = example.by_position(seen.positions.classes)
        seen = seen._replace(positions=positions if shades is None else positions._replace(norms=shades.tolist()))
        shown = self._preview(example.data) if callable(self._preview) else None
        return Preview.of(example.data, shown, self.context, seen).stored()

    def words(self, key: int, shades: Tensor) -> Json | None:
        """A text's tokens as a preview has them, each with its share of the largest of the `shades`."""
        tokens = (self.preview(key, shades / shades.abs().max().clamp(min=1e-30)) or {}).get("tokens")
        if not tokens or not tokens["gradient"]:
            return None
        return {"text": tokens["text"], "loss": tokens["loss"], "part": tokens["gradient"], "step": None}


def classes_of(losses: ExampleLosses) -> list[int | None] | None:
    """Each example's class, if it has just one."""
    if losses.labels is None:
        return None
    return [
        int(label) if label >= 0 and label == int(label) else None for label in losses.labels.nan_to_num(-1).tolist()
    ]
