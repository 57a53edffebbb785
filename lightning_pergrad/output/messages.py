"""What is said on the console."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from lightning_pergrad.base.reasons import Reason
from lightning_pergrad.statistics.coverage import Coverage
from lightning_pergrad.statistics.outliers import Outlier


def coverage_line(coverage: Coverage, optimizer: int | None, identified: bool, why_not: str | None) -> str:
    """One line that says what the numbers include."""
    # Rounded down, so that 100% means all.
    percent = f"{coverage.measured * 1000 // max(1, coverage.total) / 10:g}%"
    whose = "" if optimizer is None else f" of optimizer {optimizer}"
    parts = [f"pergrad: coverage {percent} of {coverage.total:,} parameters{whose}."]
    if coverage.uncovered:
        parts.append(not_measured({name: reason for name, (reason, _) in coverage.uncovered.items()}))
    if coverage.slow:
        operations = ", ".join(sorted(set(coverage.slow.values())))
        parts.append(f"Exact, but on the slow path ({operations}): {_some(coverage.slow)}.")
        parts.append("It runs such an operation's backward once more for each example.")
        if "RnnBackward" in operations:
            parts.append("A GPU hides the dropout between an RNN's layers: use single layers with nn.Dropout between.")
    if coverage.coupled:
        parts.append(
            f"Examples are coupled, so the variance is approximate: {'; '.join(sorted(map(str, coverage.coupled)))}."
        )
    if not identified:
        parts.append("Samples are unknown, so outliers go by step and position; sample_id= names them.")
        parts += [f"They are unknown because {why_not}."] if why_not else []
    return " ".join(parts)


def not_measured(uncovered: Mapping[str, Reason]) -> str:
    """Parameters by reason."""
    names = defaultdict(list)
    for name, reason in uncovered.items():
        names[reason].append(name)
    listed = "; ".join(f"{_some(group)} ({reason})" for reason, group in list(names.items())[:3])
    return f"Not measured: {listed}. `last.uncovered` has the full list."


def who(outlier: Outlier) -> str:
    """An outlier's sample, or failing that its place."""
    return f"position {outlier.position}" if outlier.sample_id is None else f"sample {outlier.sample_id!r}"


def not_finite(step: int, outliers: list[Outlier]) -> str:
    culprits = f", from {_some(map(who, outliers))}" if outliers else ""
    layer = f", first in {outliers[0].first_layer}" if outliers and outliers[0].first_layer else ""
    return f"the gradient of step {step} is not finite{culprits}{layer}. Such steps stay out of the running statistics."


def skipped(step: int, spoiled: bool, outliers: list[Outlier]) -> str:
    culprits = f", from {_some(map(who, outliers))}" if outliers else ""
    return f"pergrad: step {step} is skipped. Its gradient {'is not finite' if spoiled else 'has outliers'}{culprits}."


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")
