"""Each example's share of the gradient by its definition, with none of pergrad's code.

Wherever a weight meets data, the gradient of the result is cut down to one example's rows, and sent back through that
one call. That holds under dropout, batch norm and contrastive losses, where no example can be run alone.
"""

import torch
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map


def stacked_owners(output, size):
    """The examples are along a dimension of their own, or each has an equal run of the first."""
    if size in output.shape:
        later = output.ndim - output.shape.index(size) - 1
        return torch.arange(size).view(size, *[1] * later)
    if output.ndim and len(output) % size == 0:
        return along_rows(torch.arange(size).repeat_interleave(len(output) // size), output)
    return None


def along_rows(owners, output):
    return owners.view(-1, *[1] * (output.ndim - 1))


class Shares(TorchFunctionMode):
    """Run the forward pass inside, and then call `norms`.

    Args:
        owners: Gives the example of each element of a result, in a shape that broadcasts, or `None` if it has no rows.
    """

    def __init__(self, parameters, owners):
        super().__init__()
        self.parameters, self.owners = [each for each in parameters if each.requires_grad], owners
        #: The parameters, and all that was computed from them alone.
        self.weights = {id(each): each for each in self.parameters}
        #: For each use: its own aliases of the weights, and its results' edges and owners.
        self.uses = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        aliases = {id(each): each.view_as(each) for each in tensors if id(each) in self.weights}
        if not aliases or func.__name__ == "__get__" or not torch.is_grad_enabled():
            return func(*args, **kwargs or {})
        args, kwargs = tree_map(lambda each: aliases.get(id(each), each), (args, kwargs or {}))
        result = func(*args, **kwargs)
        outputs = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and each.requires_grad]
        meets_data = any(id(each) not in aliases for each in tensors)
        owners = [self.owners(each) if meets_data else None for each in outputs]
        if all(each is None for each in owners):
            self.weights.update({id(each): each for each in outputs})
        else:
            self.uses.append((list(aliases.values()), list(map(get_gradient_edge, outputs)), owners))
        return result

    def norms(self, loss, size):
        """The norm of each example's gradient, if `loss` is a mean over `size` of them."""
        arrived = iter(_grad([loss], [edge for _, edges, _ in self.uses for edge in edges], [None]))
        uses = [(aliases, edges, owners, [next(arrived) for _ in edges]) for aliases, edges, owners in self.uses]
        shares = torch.stack([self._share(uses, example) for example in range(size)])
        whole = self._flat(_grad([loss], self.parameters, [None]))
        assert (shares.sum(0) - whole).norm() < 1e-3 * shares.norm(), "the oracle's shares do not sum to the gradient"
        return size * shares.double().norm(dim=1)

    def _share(self, uses, example):
        weights, grads = [], []
        for aliases, edges, owners, arrived in uses:
            own = [
                None if grad is None else grad * (rows == example) for grad, rows in zip(arrived, owners, strict=True)
            ]
            edges, own = _without_none(edges, own)
            weights += aliases
            grads += _grad(edges, aliases, own) if edges else [None] * len(aliases)
        weights, grads = _without_none(weights, grads)
        return self._flat(_grad(weights, self.parameters, grads))

    def _flat(self, grads):
        pairs = zip(self.parameters, grads, strict=True)
        return torch.cat([(torch.zeros_like(each) if grad is None else grad).flatten() for each, grad in pairs])


def _grad(outputs, inputs, seeds):
    return torch.autograd.grad(outputs, inputs, seeds, retain_graph=True, allow_unused=True)


def _without_none(places, grads):
    kept = [index for index, grad in enumerate(grads) if grad is not None]
    return [places[index] for index in kept], [grads[index] for index in kept]
