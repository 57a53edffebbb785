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
        if not any(map(_KNOWN.fullmatch, names)):
            return Reason(Cause.NO_LAGS, f"it is not known how {names[0]} carries a gradient into later steps")
        found |= set(map(_of_group, optimizer.param_groups))
    if not found:
        return Reason(Cause.NO_LAGS, "no optimizer of torch has been seen to step")
    if len(found) > 1 and not all(each.is_heavy for each in found):
        return Reason(Cause.NO_LAGS, "the parameters have different kinds of momentum")
    return Momentum(min(found).beta, sum(each.nesterov for each in found) / len(found))


def _of_group(group: dict[str, Any]) -> Momentum:
    beta = group["betas"][0] if "betas" in group else group.get("momentum") or group.get("beta1") or 0
    return Momentum(float(beta), float(group.get("nesterov", 0)))
