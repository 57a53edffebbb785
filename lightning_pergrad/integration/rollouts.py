"""Following each completion of GRPO and its kin from its prompt to the step that trains on it.

Such a trainer generates for several steps at once, shuffles the completions, and deals them out. It does that to every
list in the dictionary that it has generated, so the prompts' places travel in one more list.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from lightning_pergrad.batch.origin import Origin

_PLACES = "pergrad_prompts"
_UNKNOWN = Origin(why="the Trainer makes its completions in a way of its own")


class Rollouts:
    def __init__(self) -> None:
        #: That of the prompts which the running training step was given.
        self.prompts: Origin | None = None
        self._generated = _UNKNOWN

    def generate(self, method: Callable[..., Any], *args: Any) -> Any:
        """Stands in for the method that samples completions, which evaluation calls too."""
        completions = method(*args)
        if self.prompts is not None:
            self._generated = self.prompts
            completions[_PLACES] = list(range(len(completions["completion_ids"])))
        return completions

    def take(self, inputs: dict[str, Any]) -> tuple[dict[str, Any], Origin]:
        """The inputs of the loss as they would be without us, and their origin."""
        if _PLACES not in inputs:
            return inputs, _UNKNOWN
        origin = dataclasses.replace(self._generated.taken(inputs[_PLACES]), count=None, host=None)
        return {name: value for name, value in inputs.items() if name != _PLACES}, origin
