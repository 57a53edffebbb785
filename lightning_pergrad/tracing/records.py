"""What the forward pass leaves on each autograd node, for the plan to read."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from lightning_pergrad.tracing.calls import Call, Operand, operator_name
from lightning_pergrad.tracing.owners import Owners, memoized


class Value(NamedTuple):
    """One output of a node. The last three fields are those of its `Label`."""

    owners: Owners
    lost: str | None
    foreign: bool
    sampled: bool


class Arguments(NamedTuple):
    """What `read` must give for a node that was made without the guard."""

    read: Callable[[Any], Hashable]
    values: Hashable


class NodeRecord(NamedTuple):
    """Records hold no tensor, so that later steps can use the same ones."""

    #: Each with the number of its output.
    values: tuple[tuple[int, Value], ...] = ()
    #: The call that made the node, if it read elements that had no owner.
    call: Call | None = None
    #: For a compiled graph, which is no one call: who reads the inputs at some of its edges.
    reads: tuple[tuple[int, Owners], ...] = ()
    #: And the outputs that are losses whose terms it reads, each with the edges of the earlier losses that it adds.
    terms: tuple[tuple[int, tuple[int, ...]], ...] = ()
    arguments: Arguments | None = None

    def value(self, output: int) -> Value | None:
        # Outputs are mostly noted in their order.
        if output < len(self.values) and self.values[output][0] == output:
            return self.values[output][1]
        return next((value for number, value in self.values if number == output), None)


def differentiable_operands(value: Any) -> list[int]:
    """The positions of a call's operands that need a gradient, which is the order of its node's edges."""
    if isinstance(value, Operand):
        return [value.position] if value.differentiable else []
    return (
        [position for item in value for position in differentiable_operands(item)] if isinstance(value, tuple) else []
    )


@memoized
def makes(operator: Any, node_name: str) -> bool:
    """Whether a node of this name is the derivative of `operator`."""
    expected = operator_name(operator).removesuffix("_forward").replace("_", "") + "backward"
    return node_name[-1].isdigit() and node_name.lower().rstrip("0123456789") == expected
