"""How far any batch of a run has got, so that a run in which nothing is measured can say why."""

import enum


class Stage(enum.IntEnum):
    NOTHING = enum.auto()
    STEP = enum.auto()
    BATCH = enum.auto()
    LOSS = enum.auto()
    BACKWARD = enum.auto()
    DONE = enum.auto()


_STUCK = {
    Stage.STEP: "no batch was followed. Train for every_n_steps steps or more, in a loop inside monitor.capture.",
    Stage.BATCH: (
        "no loss was backpropagated where it could be seen. Under a Trainer, return the loss or call manual_backward; "
        "in a plain loop, pass it to monitor.watch."
    ),
    Stage.LOSS: (
        "no backward pass reached the selected parameters while the batch was followed. Call backward inside the "
        "`with monitor.capture(batch)` block, and check include and exclude."
    ),
    Stage.BACKWARD: (
        "no optimizer step followed the backward passes. Under a Trainer, step one of its optimizers; in a plain loop, "
        "call monitor.step()."
    ),
}


def why_idle(stage: Stage, final: bool) -> str | None:
    """Until the `final` report, a step may simply not have been due, or its gradients still be accumulating."""
    return _STUCK.get(stage) if final or Stage.STEP < stage < Stage.BACKWARD else None
