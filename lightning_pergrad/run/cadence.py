"""How many steps apart measurements are."""

from collections.abc import Callable

from lightning_pergrad.compiled.client import GraphHistory
from lightning_pergrad.statistics.ranks import Ranks


class Cadence:
    """Every step, unless the user has `asked` for fewer, or a compiled model runs eagerly when it is measured."""

    def __init__(self, asked: int | None, logging: int, ranks: Ranks, say: Callable[[str], None]) -> None:
        self.every = asked or 1
        self._asked, self._logging, self._ranks, self._say = asked, max(1, logging), ranks, say
        self._told: tuple[bool, bool] = False, False

    def review(self, graphs: GraphHistory) -> None:
        """Collective, as all ranks must measure the same steps."""
        told = self._ranks.exchange("cadence", (graphs.is_eager, graphs.refusal)).values()
        is_eager, reason = max(told, key=lambda each: (each[0], each[1] is not None))
        if reason is None or self._told >= (True, is_eager):
            return
        self._told = True, is_eager
        self.every = self._asked or (self._logging if is_eager else 1)
        which = (
            f"every {self.every} steps, so {100 / self.every:.3g}% of" if self.every > 1 else "on every step, so all"
        )
        advice = " every_n_steps changes that." if self.every > 1 and not self._asked else ""
        what = "the model is compiled, and" if is_eager else "a small part of the compiled model"
        self._say(
            f"pergrad: {what} runs eagerly when it is measured, {which} the samples get a score in each epoch.{advice} "
            f"A graph cannot be measured inside, because {reason}."
        )
