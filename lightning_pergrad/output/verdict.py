"""What a run's history says about its noise, in words. The console and the dashboard both ask here, without torch."""

import dataclasses
import enum
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_pergrad.base.aliases import Json
from lightning_pergrad.base.reasons import Cause, Reason

#: An interval that holds the batch and spans more than this factor decides nothing.
_WIDE = 4
#: The noise scale moves with the batch and the learning rate, so advice goes no further than this factor.
_FARTHEST = 4
_WITHHELD = {
    "coupled": "examples are coupled",
    "ranks_coupled": "the ranks are coupled",
    "no_lags": "examples are coupled",
    "not_random": "batches are not random draws",
    "one_example": "a batch of one",
}


class VerdictKind(str, enum.Enum):
    NOT_FINITE = "not_finite"
    WITHHELD = "withheld"
    UNKNOWN = "unknown"
    NOISE = "noise"
    SIGNAL = "signal"
    BALANCED = "balanced"


@dataclass(frozen=True)
class Verdict:
    kind: VerdictKind
    headline: str
    #: The figures behind the headline, or the reason that there are none.
    detail: str
    #: The usual number of examples in a step.
    batch: int
    advice: str | None = None
    notes: tuple[str, ...] = ()
    #: Since when the gradient has not been finite, and the first such layer of that backward pass.
    step: int | None = None
    layer: str | None = None

    def stored(self) -> dict[str, Any]:
        """As plain data."""
        return dataclasses.asdict(self) | {"kind": self.kind.value}


def verdict(lines: Sequence[Json], flags: Iterable[tuple[int, float]] = (), status: Json | None = None) -> Verdict:
    """The verdict at the last of one optimizer's history lines.

    Version 1 lines say less, and need the optimizer's `flags` as steps and norms, and its `status` from the details.
    """
    line = lines[-1] if "usual_batch" in lines[-1] else _upgraded(lines, flags, status or {})
    return dataclasses.replace(_judge(line), notes=tuple(_notes(line)))


def onset(blow_up: Json) -> str:
    """How a history line's `blow_up` began."""
    step, sample, position, gap = (blow_up[name] for name in ("step", "sample", "position", "unmeasured"))
    unmeasured = ""
    if gap is not None:
        steps = f"steps {gap[0]:,} to {gap[1]:,}, which were" if gap[0] < gap[1] else f"step {gap[0]:,}, which was"
        unmeasured = f" The cause may lie in {steps} not measured."
    if position is not None:
        who = f"the example at position {position}" if sample is None else f"sample {sample!r}"
        return f"The gradients blew up after {who} stood out at step {step:,}.{unmeasured}"
    if gap is not None:
        return f"The gradients had blown up by step {gap[1] + 1:,}.{unmeasured}"
    return f"The gradients blew up from step {step:,} on, and no one example stood out. Look at the learning rate."


def withheld(why: Reason) -> dict[str, str]:
    """A history line's entry for why it has no noise scale."""
    return {"cause": why.cause.name.lower(), "reason": str(why)}


def advised_batch(scale: float, batch: int) -> int:
    """The batch, doubled or halved toward the noise scale for as long as it does not pass it."""
    doublings = int(math.log2(min(max(scale / batch, 1 / _FARTHEST), _FARTHEST)))
    return max(1, round(batch * 2.0**doublings))


def steps_needed(scale: float, batch: int, other: int) -> float:
    """The steps at another batch size, over those at this one: each needs `1 + scale / batch` (McCandlish et al.)."""
    return (1 + scale / other) / (1 + scale / batch)


def _judge(line: Json) -> Verdict:
    batch, (scale, lower, upper) = line["usual_batch"], line["noise"]
    if broken := line.get("not_finite"):
        step, layer = broken["step"], broken["layer"]
        where = f" The backward pass first met it in {layer}." if layer else ""
        detail = f"The gradient has been NaN or infinite since then, so there is no noise scale.{where}"
        detail += f" {onset(line['blow_up'])}" if "blow_up" in line else ""
        advice = 'Look at that step\'s examples and at the steps before it. skip="nonfinite" leaves such a step out.'
        advice = advice.partition(" skip")[0] if "skipped" in line else advice
        return Verdict(
            VerdictKind.NOT_FINITE, f"Not finite since step {step:,}", detail, batch, advice, (), step, layer
        )
    if why := line.get("withheld"):
        short, reason = _WITHHELD.get(why["cause"], "steps have no variance"), why["reason"]
        return Verdict(VerdictKind.WITHHELD, f"No noise scale: {short}", f"{reason[0].upper()}{reason[1:]}.", batch)
    if math.isnan(lower):
        return Verdict(VerdictKind.UNKNOWN, "Too early to tell", "The noise scale takes more steps.", batch)
    if line.get("early"):
        return Verdict(VerdictKind.UNKNOWN, "Too early to tell", _figures(line), batch)
    if lower > batch:
        return Verdict(VerdictKind.NOISE, "Mostly noise", _figures(line), batch, _advice(line))
    if upper < batch:
        return Verdict(VerdictKind.SIGNAL, "Mostly signal", _figures(line), batch, _advice(line))
    if math.isnan(scale) or upper > _WIDE * lower:
        return Verdict(VerdictKind.UNKNOWN, "Too early to tell", _figures(line), batch)
    return Verdict(VerdictKind.BALANCED, "As much noise as signal", _figures(line), batch, _advice(line))


def _figures(line: Json) -> str:
    batch, (scale, lower, upper), tokens = line["usual_batch"], line["noise"], line.get("tokens")
    if not math.isnan(scale):
        found = f"The noise scale is {_number(scale)} examples ({_number(lower)} to {_number(upper)})"
    elif lower > 0:
        found = f"The noise scale is at least {_number(scale := lower)} examples"
    else:
        return f"The signal cannot be told from zero yet. The batch has {batch:,} examples."
    in_tokens = f" In tokens, that is {_number(scale * tokens)} against {_number(batch * tokens)}." if tokens else ""
    return f"{found}, and the batch has {batch:,}.{in_tokens}"


def _advice(line: Json) -> str:
    batch, (scale, lower, _), accumulation = line["usual_batch"], line["noise"], line.get("accumulation")
    scale = lower if math.isnan(scale) else scale
    other = advised_batch(scale, batch)
    if other == batch and math.isnan(line["noise"][0]):
        return "This batch is not too large. Whether a larger one would pay is not known yet."
    if other == batch:
        steps = steps_needed(scale, batch, 2 * batch)
        return f"Keep this batch size. Twice as large a batch should take {_trade(steps, 2)}."
    how = f"a batch of {other:,}"
    if accumulation and accumulation * other % batch == 0:
        name, count = line.get("setting", "accumulate_grad_batches"), accumulation * other // batch
        setting = f"{name}={count}" if name else f"{count} of these batches a step"
        # Other micro-batches would couple the examples in another way, and so have another gradient.
        how = f"{setting}, for {how}" if line.get("coupled") else f"{how} (or {setting})"
    trade = _trade(steps_needed(scale, batch, other), other / batch)
    return f"Try {how}, and tune the learning rate again: the same progress should take {trade}."


def _trade(steps: float, growth: float) -> str:
    as_many = "as many steps" if f"{steps:.2g}" == "1" else f"{steps:.2g} times the steps"
    return f"about {as_many} and {steps * growth:.2g} times the compute"


def _notes(line: Json) -> Iterable[str]:
    share, spikes, skipped = line.get("outlier_share", 0), line.get("spikes", 0), line.get("skipped_total")
    if (share > 0.5 or (spikes and share > 0.1)) and not line.get("not_finite"):
        lead = "Outliers dominate the noise: they" if share > 0.5 else "Outliers"
        left = f" The noise scale leaves out {counted(spikes, 'step')} with a spike." if spikes else ""
        left = "" if line.get("withheld") else left
        yield f"{lead} hold {math.floor(100 * share)}% of the recent squared gradient norms.{left}"
    if "blow_up" in line and not line.get("not_finite"):
        yield onset(line["blow_up"])
    if skipped:
        yield f"{counted(skipped, 'step')} {'was' if skipped == 1 else 'were'} skipped."


def _upgraded(lines: Sequence[Json], flags: Iterable[tuple[int, float]], status: Json) -> Json:
    """The last of these version 1 lines, with what version 2 would say as far as that can be told."""
    line = dict(lines[-1], usual_batch=max(each["batch_size"] for each in lines[-20:]))
    spoiled = list(itertools.takewhile(_has_no_finite_norm, reversed(lines)))
    flagged = sorted(step for step, norm in flags if not math.isfinite(norm) and step <= line["step"])
    # A line's norms cover all its steps and its variance only the last, so it may have begun in the line before.
    before = [each for each in lines[: len(lines) - len(spoiled)] if math.isfinite(each["variance"])]
    recent = [step for step in flagged if step > (before[-1]["step"] if before else -1)]
    if spoiled or (recent and math.isnan(line["variance"]) and line["usual_batch"] > 1):
        line["not_finite"] = {"step": recent[0] if recent else spoiled[-1]["step"], "layer": None}
    elif coupled := [why for why in status.get("coupled", ()) if why != Cause.TOKEN_MEAN.value]:
        line["withheld"] = {"cause": "coupled", "reason": f"{coupled[0]}, which version 1 did not allow for"}
    elif line["usual_batch"] == 1:
        line["withheld"] = withheld(Reason(Cause.ONE_EXAMPLE))
    elif status.get("no_variance") and math.isnan(line["noise"][1]):
        line["withheld"] = {"cause": "other", "reason": status["no_variance"]}
    return line


def _has_no_finite_norm(line: Json) -> bool:
    return bool(line["coverage"]) and math.isnan(line["quantiles"][-1])


def counted(count: int, noun: str) -> str:
    """Such as "1 step" or "1,200 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _number(value: float) -> str:
    """To three digits, or two below 10."""
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 10 else f"{value:.2g}"
