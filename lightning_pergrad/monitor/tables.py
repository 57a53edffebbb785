"""From a rank's share of a step to its two tables, on the device."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from lightning_pergrad.engine.parameters import is_sharded
from lightning_pergrad.engine.results import stacked
from lightning_pergrad.monitor.measurement import ByExample
from lightning_pergrad.monitor.roster import Roster
from lightning_pergrad.monitor.window import MicroBatch, Part, Share
from lightning_pergrad.tracking.candidates import OFFERED, Candidates, Excerpt


def tabulate(
    share: Share,
    roster: Roster,
    dropped: Collection[str],
    blank: Tensor,
    candidates: Candidates,
    serial: int,
    start: int,
) -> tuple[Tensor, Tensor]:
    """The tables by example and by layer, without the `dropped` parameters. Extreme examples go to `candidates`.

    Args:
        blank: A zero for each layer, with the dtype and device of the tables.
        start: The number of examples on the ranks before this one.
    """
    columns, moment = [], blank
    for part in share.parts:
        names = [name for name in part.entries if name not in dropped]
        mass = part.unit / part.size if part.source.recorder.options.reduction == "mean" else part.unit
        if names:
            layers = roster.by_layer(names, stacked([part.entries[name].sq_norms for name in names]).to(blank))
            sq_shares, moment = layers.sum(0), moment + layers.sum(1) / mass
            order = [roster.layer_numbers[name] for name in part.order]
            ranks = priorities(sq_shares / mass**2, part.source)
            candidates.add(serial, start, part.source.excerpt or excerpt(part.source, ranks), layers, ranks, order)
            if part.source.requested is not None:
                candidates.add(serial, start, part.source.requested, layers, None, order)
        else:
            sq_shares = blank.new_full((part.size,), torch.nan)
        columns.append(_by_example(part, sq_shares, mass))
        start += part.size

    def by_layer(values: Mapping[str, Tensor], sharded: bool | None = None) -> Tensor:
        names = [n for n in values if n not in dropped and sharded in (None, is_sharded(roster.tensors[n]))]
        return roster.by_layer(names, stacked([values[name] for name in names]).to(blank)) if names else blank

    shards = by_layer(share.totals, True) if roster.sharded else blank
    wholes = by_layer(share.totals, False if roster.sharded else None)
    examples = columns[0] if len(columns) == 1 else torch.cat([blank.new_empty(len(ByExample), 0), *columns], 1)
    return examples, torch.stack([moment, wholes, shards, by_layer(share.strays)])


def priorities(sq_norms: Tensor, micro: MicroBatch) -> Tensor:
    """Inputs that are not finite come first, then gradients that are not, then the largest."""
    ranks = sq_norms.nan_to_num(1e37, 1e37)
    return ranks if micro.inputs is None else ranks.masked_fill_(micro.inputs[0].isinf().to(ranks.device), torch.inf)


def excerpt(micro: MicroBatch, ranks: Tensor) -> Excerpt:
    """The micro-batch's most extreme examples."""
    options = micro.recorder.options
    return Excerpt.of(micro.batch, ranks.topk(min(OFFERED, options.size)).indices, options.size, options.batch_dim)


def _by_example(part: Part, sq_shares: Tensor, mass: Tensor | float) -> Tensor:
    level, roughness = part.source.inputs or (None, None)
    may_overflow = None
    if part.loss is not None and any(entry.dtype == torch.float16 for entry in part.entries.values()):
        may_overflow = (part.loss.isfinite().all() & (part.unit > 1)).expand(part.size)
    fit, unknown = part.fit, torch.full_like(sq_shares, torch.nan)
    masses = mass.expand(part.size) if isinstance(mass, Tensor) else torch.full_like(sq_shares, mass)
    rows = sq_shares, masses, fit.loss, fit.targets, fit.sq_error, level, roughness, may_overflow
    return stacked([unknown if row is None else row for row in rows]).to(sq_shares.dtype)
