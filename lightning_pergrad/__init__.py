"""Per-example gradient norms and gradient variance for PyTorch and Lightning."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_pergrad.api.batch_statistics import Results
    from lightning_pergrad.api.capture import Step, capture
    from lightning_pergrad.api.jacobian import jacobian
    from lightning_pergrad.api.monitor import Monitor
    from lightning_pergrad.api.verify import Verification, VerifiedParameter, verify
    from lightning_pergrad.factors import Factor, Outer, Scattered
    from lightning_pergrad.influence.explanation import Explanation
    from lightning_pergrad.integration.callback import PerGradCallback
    from lightning_pergrad.integration.explaining import explain
    from lightning_pergrad.results import (
        read_explanations,
        read_group_cosines,
        read_groups,
        read_history,
        read_marks,
        read_samples,
        write_marks,
    )
    from lightning_pergrad.rules import Decline, Use, register_rule
    from lightning_pergrad.run.micro_batch import record_losses
    from lightning_pergrad.statistics.measurement import Measurement
    from lightning_pergrad.statistics.noise_scale import NoiseScale
    from lightning_pergrad.statistics.outliers import Outlier
    from lightning_pergrad.tracing.declared import keeps_examples_apart

__all__ = [
    "Decline",
    "Explanation",
    "Factor",
    "Measurement",
    "Monitor",
    "NoiseScale",
    "Outer",
    "Outlier",
    "PerGradCallback",
    "Results",
    "Scattered",
    "Step",
    "Use",
    "Verification",
    "VerifiedParameter",
    "capture",
    "explain",
    "jacobian",
    "keeps_examples_apart",
    "read_explanations",
    "read_group_cosines",
    "read_groups",
    "read_history",
    "read_marks",
    "read_samples",
    "record_losses",
    "register_rule",
    "verify",
    "write_marks",
]

# Names load on first use, so that a plain loop never imports Lightning, and TensorBoard never imports torch.
_HOMES = {
    "Decline": "rules",
    "Explanation": "influence.explanation",
    "Factor": "factors",
    "Measurement": "statistics.measurement",
    "Monitor": "api.monitor",
    "NoiseScale": "statistics.noise_scale",
    "Outer": "factors",
    "Outlier": "statistics.outliers",
    "PerGradCallback": "integration.callback",
    "Results": "api.batch_statistics",
    "Scattered": "factors",
    "Step": "api.capture",
    "Use": "rules",
    "Verification": "api.verify",
    "VerifiedParameter": "api.verify",
    "capture": "api.capture",
    "explain": "integration.explaining",
    "jacobian": "api.jacobian",
    "keeps_examples_apart": "tracing.declared",
    "read_explanations": "results",
    "read_group_cosines": "results",
    "read_groups": "results",
    "read_history": "results",
    "read_marks": "results",
    "read_samples": "results",
    "record_losses": "run.micro_batch",
    "register_rule": "rules",
    "verify": "api.verify",
    "write_marks": "results",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
