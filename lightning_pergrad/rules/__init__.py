"""One function per operation, from a use of a parameter to its factor."""

from lightning_pergrad.rules import chains, convolution, elementwise, embedding, fused, linear, norm, recurrent  # noqa: F401
from lightning_pergrad.rules.chains import CHAINS, Link
from lightning_pergrad.rules.use import RULES, Decline, Use, register_rule

__all__ = ["CHAINS", "RULES", "Decline", "Link", "Use", "register_rule"]
