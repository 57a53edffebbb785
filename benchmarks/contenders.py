"""Ways to fill `.grad` and get each example's gradient norm. Each takes a model and returns a function of a batch."""

import torch

from benchmarks.workloads import loss
from lightning_pergrad import capture


def plain(model, autocast):
    def step(x, y):
        with autocast():
            value = loss(model(x), y)
        value.backward()

    return step


def ours(model, autocast):
    def step(x, y):
        with capture(model, (x, y)) as measured:
            with autocast():
                value = loss(model(x), y)
            measured.backward(value)
        return measured.norms

    return step


def trained(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def total_norms(grads):
    return torch.stack([grad.flatten(1).norm(dim=1) for grad in grads]).norm(dim=0)


def opacus_hooks(model, autocast):
    from opacus import GradSampleModule

    wrapped = GradSampleModule(model, strict=False)

    def step(x, y):
        plain(wrapped, autocast)(x, y)
        norms = total_norms(parameter.grad_sample for parameter in trained(model).values())
        wrapped.set_grad_sample_to_none()
        return norms

    return step


def opacus_ghost(model, autocast):
    from opacus.grad_sample import GradSampleModuleFastGradientClipping

    wrapped = GradSampleModuleFastGradientClipping(model, strict=False, use_ghost_clipping=True)

    def step(x, y):
        plain(wrapped, autocast)(x, y)
        return wrapped.get_norm_sample()

    return step


def backpack_l2(model, autocast):
    from backpack import backpack, extend
    from backpack.extensions import BatchL2Grad

    extend(model)

    def step(x, y):
        with backpack(BatchL2Grad()):
            plain(model, autocast)(x, y)
        return len(x) * sum(parameter.batch_l2 for parameter in trained(model).values()).sqrt()

    return step


def vmap(model, autocast):
    def one(weights, x, y):
        with autocast():
            return loss(torch.func.functional_call(model, weights, x[None]), y[None])

    def step(x, y):
        weights = {name: parameter.detach() for name, parameter in trained(model).items()}
        grads = torch.vmap(torch.func.grad(one), (None, 0, 0), randomness="different")(weights, x, y)
        for name, parameter in trained(model).items():
            parameter.grad = grads[name].mean(0)
        return total_norms(grads.values())

    return step


LOOPS = {
    "capture": ours,
    "opacus-hooks": opacus_hooks,
    "opacus-ghost": opacus_ghost,
    "backpack": backpack_l2,
    "vmap": vmap,
}
