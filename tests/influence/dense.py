"""Both scores as docs/reference.md defines them, from ordinary backward passes and whole Kronecker products."""

import math

import torch

from tests import oracle


def gradients(model, losses):
    """For each parameter, the gradient of each of the functions in `losses`. An unused parameter's is zero."""
    rows = [oracle.gradients(model, loss) for loss in losses]
    model.zero_grad()
    trained = {name: p for name, p in model.named_parameters() if any(name in row for row in rows)}
    return {name: torch.stack([row.get(name, 0 * p.detach()) for row in rows]).double() for name, p in trained.items()}


def side(moment, is_whole):
    width = len(moment)
    moment = moment if is_whole else moment.diag().diag()
    return moment / moment.diag().mean() + 300 / width * torch.eye(width)


def scores(samples, queries, widest=4096):
    samples = {name: rows for name, rows in samples.items() if rows.any()}
    floor = 1e-6 * oracle.flat(samples).square().mean()
    products = of_samples = of_queries = 0
    for name, rows in samples.items():
        sizes = [size for size in rows.shape[1:] if size > 1]
        height = sizes[0] if len(sizes) > 1 else 1
        matrices, width = rows.reshape(len(rows), height, -1), math.prod(sizes) // height
        left = side((matrices @ matrices.mT).sum(0), height <= widest)
        right = side((matrices.mT @ matrices).sum(0), height > 1 and width <= widest)
        inverse = torch.linalg.inv((rows.square().mean() + floor) * torch.kron(left, right))
        g = rows.reshape(len(rows), -1)
        q = queries[name].reshape(-1, g.shape[1]) if name in queries else 0 * g[:1]
        products = products + q @ inverse @ g.T
        of_samples, of_queries = of_samples + (g @ inverse * g).sum(1), of_queries + (q @ inverse * q).sum(1)
    return products / products.shape[1], (products / of_samples.sqrt() / of_queries.sqrt()[:, None]).nan_to_num()


def alone(loss, model, batch):
    """The loss of each example in a batch of its own."""
    return [lambda k=k: loss(model, *(part[k : k + 1] for part in batch)) for k in range(len(batch[0]))]


def expected(model, loss, samples, queries, **options):
    was_training = model.training
    model.eval()
    found = scores(*(gradients(model, alone(loss, model, batch)) for batch in (samples, queries)), **options)
    model.train(was_training)
    return found


def assert_scores(found, want, rtol=1e-3):
    oracle.assert_close(found.influence, want[0], rtol)
    oracle.assert_close(found.similarity, want[1], rtol)
