"""The gradient noise scale, smoothed over as many steps as it stays steady for."""

from typing import Any

import torch
from scipy.special import stdtrit
from torch import Tensor
from torchmetrics import Metric

#: The time constants of the running means, in steps. No one of them suits every noise scale and every stage.
_HORIZONS = (32, 128, 512, 2048, 8192, 32768)
#: A longer mean is given up once it is this many standard errors away from a shorter one.
_DRIFT = 4.0


class NoiseScale(Metric):
    """The simple noise scale `tr Σ / ‖G‖²` of McCandlish et al. (2018), in examples per batch.

    Variance and signal are averaged separately and then divided. The average is the longest of several that agrees
    with all the shorter ones (Lepski's method), so it is precise when training is steady and follows it when it moves.

    Args:
        num_outputs: The number of noise scales tracked side by side, such as one for each layer.
    """

    is_differentiable = False
    full_state_update = True

    #: For each horizon and output, weighted sums of 1, v, s, v², s² and vs, and the sum of squared weights.
    sums: Tensor

    def __init__(self, num_outputs: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if isinstance(num_outputs, bool) or not isinstance(num_outputs, int) or num_outputs < 1:
            raise ValueError(f"num_outputs must be a positive integer, not {num_outputs!r}.")
        self.num_outputs = num_outputs
        self.add_state("sums", torch.zeros(7, len(_HORIZONS), num_outputs, dtype=torch.float64), dist_reduce_fx="mean")

    def update(self, variance: Tensor | float, signal: Tensor | float) -> None:
        """Add one step's unbiased estimates of `tr Σ` and `‖G‖²`, or those of several steps along a first dimension.

        Values that are not finite are left out.
        """
        v, s = (torch.as_tensor(x, dtype=torch.float64).detach().to(self.sums.device) for x in (variance, signal))
        if v.shape != s.shape or (self.num_outputs > 1 and v.shape[-1:] != (self.num_outputs,)):
            raise ValueError(f"Expected {self.num_outputs} variances and signals a step, not {v.shape} and {s.shape}.")
        v, s = v.reshape(-1, self.num_outputs), s.reshape(-1, self.num_outputs)
        valid = (v * v + s * s).isfinite()
        v, s, one = torch.where(valid, v, 0), torch.where(valid, s, 0), valid.double()
        decay = torch.stack([v.new_full((), 1 - 1 / horizon) for horizon in _HORIZONS])[:, None]
        weights = decay ** torch.arange(len(v) - 1, -1, -1, device=v.device)
        means = self.sums[:6] * decay ** len(v) + weights @ torch.stack([one, v, s, v * v, s * s, v * s])
        squares = self.sums[6] * decay ** (2 * len(v)) + weights.square() @ one
        self.sums = torch.cat([means, squares[None]])

    def compute(self) -> Tensor:
        """The noise scale, or NaN while the signal cannot be told from zero."""
        return self.estimate()[0]

    def estimate(self) -> tuple[Tensor, Tensor, Tensor]:
        """The noise scale and the two ends of its 95% interval, by Fieller's theorem.

        While the signal cannot be told from zero, the scale is NaN and the upper end is infinite: only the lower
        bound holds. All three are NaN until two steps are in.
        """
        v, s, freedom, c_vv, c_ss, c_vs = self._means()
        # The interval holds each ratio r with (v − rs)² ≤ t² Var(v − rs), which is ar² − 2br + c ≤ 0.
        # A negative mean signal counts as zero, or the interval could be empty.
        t2, s = _student(freedom).square(), s.clamp(min=0)
        a, b, c = s * s - t2 * c_ss, v * s - t2 * c_vs, v * v - t2 * c_vv
        root = (b * b - a * c).clamp(min=0).sqrt()
        resolved = a > 0
        lower = torch.where(c > 0, c / (b + root), 0).clamp(min=0).nan_to_num(0, posinf=0)
        results = torch.where(resolved, v / s, torch.nan), lower, torch.where(resolved, (b + root) / a, torch.inf)
        scale, lower, upper = (torch.where(freedom > 0.5, x, torch.nan).squeeze(0) for x in results)
        return scale, lower, upper

    def _means(self) -> Tensor:
        """The mean variance and signal, their degrees of freedom, and the three entries of their covariance."""
        weight, *totals, squares = self.sums
        v, s, vv, ss, vs = (total / weight for total in totals)
        freedom = weight.square() / squares - 1
        covariance = torch.stack([(vv - v * v).clamp(min=0), (ss - s * s).clamp(min=0), vs - v * s]) / freedom
        chosen = _longest_steady(torch.stack([v, s]), covariance[:2].sqrt())
        return torch.stack([v, s, freedom, *covariance]).gather(1, chosen.expand(6, 1, -1))[:, 0]


def margins(metric: NoiseScale) -> Tensor:
    """The mean variance, its 95% margin, the mean signal and its margin. Unlike a ratio, these add up over layers."""
    v, s, freedom, c_vv, c_ss, _ = metric._means()
    t = torch.where(freedom > 0.5, _student(freedom), torch.nan)
    return torch.stack([v, t * c_vv.sqrt(), s, t * c_ss.sqrt()])


def _longest_steady(means: Tensor, errors: Tensor) -> Tensor:
    """For `[2, H, N]` means and their errors, the index `[1, N]` of the last horizon before one disagrees."""
    gaps = (means[:, :, None] - means[:, None]).abs() > _DRIFT * errors[:, None] + 1e-9 * means[:, None].abs()
    shorter = torch.ones(gaps.shape[1:3], dtype=torch.bool, device=gaps.device).tril(-1)[..., None]
    drifted = (gaps & shorter).any(0).any(1)
    return (drifted.cumsum(0) == 0).sum(0, keepdim=True) - 1


def _student(freedom: Tensor) -> Tensor:
    """Student's 97.5% quantile."""
    return torch.as_tensor(stdtrit(freedom.numpy(force=True), 0.975), device=freedom.device)
