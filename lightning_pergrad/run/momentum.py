"""How the optimizers carry a gradient into later steps, for those whose way of doing that is known."""

import re
from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer

from lightning_pergrad.base.reasons import Cause, Reason
from lightning_pergrad.output.loggers import class_names
from lightning_pergrad.statistics.lags import Momentum

#: Each of these moves by a running mean of the gradients, which it may rescale.
_KNOWN = re.compile(r"(Fused|Paged|R)?(Adam(W|ax)?|SGD|RMSprop|Ada(grad|delta|factor)|La(mb|rs)|Muon)(\d+bit)?", re.I)


def momentum_of(optimizers: Iterable[Optimizer]) -> Momentum | Reason:
    """The one that these share, or else why there is none."""
    found = set()
    for optimizer in optimizers:
        names = class_names(optimizer)
        if (kind := next(filter(_KNOWN.fullmatch, names), None)) is None:
            return Reason(Cause.NO_LAGS, f"it is not known how {names[0]} carries a gradient into later steps")
        found |= {_of_group(group, kind) for group in optimizer.param_groups}
    if not found:
        return Reason(Cause.NO_LAGS, "no optimizer of torch has been seen to step")
    if len({each._replace(beta=1) if each.is_heavy else each for each in found}) > 1:
        return Reason(Cause.NO_LAGS, "the parameters have different kinds of momentum")
    return min(found)


def _of_group(group: dict[str, Any], kind: str) -> Momentum:
    """Muon's orthogonalisation takes away most of the extra weight that Nesterov's method gives a new gradient."""
    beta = group["betas"][0] if "betas" in group else group.get("momentum") or group.get("beta1") or 0
    return Momentum(float(beta), bool(group.get("nesterov")) and kind != "Muon")
