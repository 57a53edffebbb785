import numpy as np

from lightning_pergrad.tracking.host_stats import Coverage, HostStats


def host_stats(norms, step=0, **known):
    """A step that has only these norms and whatever else is given."""
    unknown = np.full(len(norms), np.nan)
    fields = dict.fromkeys(("weights", "losses", "targets", "levels", "roughness"), unknown)
    fields |= dict.fromkeys(("terms", "labels", "label_probs", "rivals", "rival_probs"), unknown)
    fields |= dict.fromkeys(("layer_sq_norms", "layer_variances", "layer_signals"), np.ones(1))
    fields |= {"ids": None, "layers": ("all",), "variance": 1.0, "signal": 1.0, "no_variance": None}
    fields |= {"size": len(norms), "all_ids": known.get("ids"), "positions": np.arange(len(norms))}
    coverage = Coverage(1, {}, {}, frozenset())
    return HostStats(step, step, 0, coverage, False, norms=np.asarray(norms, float), **fields | known)
