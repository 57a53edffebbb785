"""Per-example gradient norms and gradient variance for PyTorch and Lightning."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_pergrad.engine.step import Step, capture
    from lightning_pergrad.factors import Outer, Scattered
    from lightning_pergrad.rules import Decline, Use, register_rule

__all__ = ["Decline", "Outer", "Scattered", "Step", "Use", "capture", "register_rule"]

# Names load on first use, so that a plain loop never imports Lightning, and TensorBoard never imports torch.
_HOMES = {
    "Decline": "rules",
    "Outer": "factors",
    "Scattered": "factors",
    "Step": "engine.step",
    "Use": "rules",
    "capture": "engine.step",
    "register_rule": "rules",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
