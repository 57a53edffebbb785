"""One function per operation, from a use of a parameter to its factor."""

from lightning_pergrad.rules import (  # noqa: F401
    chains,
    convolution,
    elementwise,
    embedding,
    fused,
    head_gradients,
    linear,
    norm,
    recurrent,
)
from lightning_pergrad.rules.chains import CHAINS, Link
from lightning_pergrad.rules.use import RULES, Decline, Use, register_rule

__all__ = ["CHAINS", "RULES", "Decline", "Link", "Use", "register_rule"]
