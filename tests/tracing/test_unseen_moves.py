"""Rows and gradients that move where no operator shows it are followed or named, on traced and on replayed steps."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lightning_pergrad import capture, keeps_examples_apart
from tests import oracle
from tests.oracle import Net, assert_norms

B, STEPS = 4, 6


class Image(torch.Tensor):
    pass


def net(forward):
    return Net(forward, a=nn.Linear(B, B), b=nn.Linear(B, B))


def steps(model, loss=lambda model, x: oracle.squares(model, x).mean()):
    for x in randn(STEPS, B, B):
        model.zero_grad()
        with capture(model, x) as step:
            step.backward(loss(model, x))
        yield step


def shuffled_order(m, x):
    order = torch.arange(B)
    np.random.RandomState(0).shuffle(order.numpy())
    return m.b(m.a(x[order]))[order.argsort()]


@keeps_examples_apart
def brightened(x):
    x.numpy()[:] *= 2
    return x


FOLLOWED = {
    "subclass of data": lambda m, x: m.b(m.a(x.flip(0).as_subclass(Image).as_subclass(torch.Tensor))).flip(0),
    "subclass of activations": lambda m, x: m.b(m.a(x.roll(1, 0)).as_subclass(Image).tanh()).roll(-1, 0),
    "order shuffled by NumPy": shuffled_order,
    "read by NumPy": lambda m, x: m.b(h := m.a(x)) + 0 * float(h.detach().numpy().sum()) + h,
    "written by declared code": lambda m, x: m.b(m.a(brightened(x + 1))),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_followed(name):
    model = net(FOLLOWED[name])
    for x in randn(STEPS, B, B):
        assert not assert_norms(model, (x,)).coupled


def test_rows_that_are_shuffled_through_numpy_are_named():
    def forward(m, x):
        np.random.RandomState(0).shuffle((rows := x + 1).numpy())
        return m.a(rows) + m.b(x)

    assert all("NumPy" in " ".join([*step.uncovered.values(), *step.coupled]) for step in steps(net(forward)))


class Centred(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dim):
        ctx.dim = dim
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(ctx.dim, keepdim=True), None


def centred(dim):
    return lambda grad: grad - grad.mean(dim, keepdim=True)


def by_data(hidden, dim):
    hidden.data = hidden.data.flip(dim)


#: Each works along a dimension, which mixes the examples only if it is the first.
MIXERS = {
    "tensor hook": lambda h, dim: h.register_hook(centred(dim)),
    "hook in place": lambda h, dim: h.register_hook(lambda grad: (grad.copy_(grad.flip(dim)), None)[1]),
    "hook before a node": lambda h, dim: h.grad_fn.register_prehook(lambda grads: (grads[0].roll(1, dim),)),
    "hook after a node": lambda h, dim: h.grad_fn.register_hook(lambda grads, _: (centred(dim)(grads[0]), None)),
    "custom backward": lambda h, dim: Centred.apply(h, dim),
    "assignment to data": by_data,
}


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", MIXERS)
def test_gradient_that_moves_between_examples_couples_them(name, dim):
    def forward(m, x):
        result = MIXERS[name](hidden := 2 * m.a(x), dim)
        return m.b(result if isinstance(result, torch.Tensor) else hidden)

    assert [bool(step.coupled) for step in steps(net(forward))] == [dim == 0] * STEPS


def test_a_modules_backward_hook_is_followed_and_is_the_users_own_afterwards():
    model = net(lambda m, x: m.b(m.a(x)))
    model.b.register_full_backward_hook(lambda _, grads, __: (centred(0)(grads[0]),))
    assert all(step.coupled == ["a gradient hook mixes the examples of a batch"] for step in steps(model))


def without_nan(total, count):
    mean = total / count
    mean[mean != mean] = 0.0
    return mean


GUARDS = {
    "where": lambda total, count: torch.where(count == 0, 0, total / torch.where(count == 0, 1, count)),
    "clamp": lambda total, count: total / count.clamp(min=1),
    "epsilon": lambda total, count: total / (count + 1e-8),
    "nan_to_num": lambda total, count: (total / count).nan_to_num(0, 0, 0),
    "assignment": without_nan,
}


@pytest.mark.parametrize("name", GUARDS)
def test_a_guarded_mean_is_a_mean(name):
    def loss(model, x):
        mask = x == x
        return GUARDS[name]((model(x).square() * mask).sum(), mask.sum())

    assert not any(step.coupled or step.uncovered for step in steps(nn.Linear(B, B), loss))


def test_a_loss_that_is_cut_off_at_a_threshold_is_no_sum():
    def loss(model, x):
        return torch.where((mean := model(x).square().mean()) > 0.1, mean, 0)

    assert all(step.coupled for step in steps(nn.Linear(B, B), loss))


@pytest.mark.parametrize("is_sorted", [False, True])
def test_the_lengths_of_unpacked_sequences_couple_nothing(is_sorted):
    def losses(model, x, lengths):
        y, lengths = pad_packed_sequence(pack_padded_sequence(x, lengths, True, is_sorted), True, total_length=5)
        return (model(x) - y).square().sum(2).masked_fill(torch.arange(5) >= lengths[:, None], 0).sum(1)

    model, lengths = nn.Linear(2, 2), torch.tensor([5, 4, 2, 1] if is_sorted else [2, 5, 1, 4])
    assert not any(assert_norms(model, (x, lengths), losses).coupled for x in randn(STEPS, B, 5, 2))


def test_adversarial_inputs_couple_nothing():
    def losses(model, x, y):
        (slope,) = torch.autograd.grad(F.cross_entropy(model(x := x.clone().requires_grad_()), y), x)
        return F.cross_entropy(model((x + 0.1 * slope.sign()).detach()), y, reduction="none")

    model = nn.Linear(3, 3)
    assert not any(assert_norms(model, (x, torch.randint(3, (B,))), losses).coupled for x in randn(STEPS, B, 3))


def test_regions_belong_to_their_images_and_so_does_what_is_made_of_one_images_boxes():
    ops = pytest.importorskip("torchvision.ops")

    def losses(model, images, boxes):
        kept = [own[ops.nms(own, own[:, 0], 0.99)] for own in boxes]
        scores = model.head(ops.roi_align(model.body(torch.stack(images)), kept, 2).flatten(1)).square().sum(1)
        return torch.stack([part.sum() for part in scores.split(list(map(len, kept)))])

    model = Net(None, body=nn.Conv2d(3, 2, 3), head=nn.Linear(8, 2))
    boxes = [torch.tensor([0.0, 0, 3, 3]) + 3 * torch.rand(count, 1) for count in (1, 3, 3, 1)]
    assert not assert_norms(model, (list(map(torch.clone, randn(B, 3, 8, 8))), boxes), losses).coupled


def test_declared_code_whose_inputs_disagree_about_the_rows_is_named():
    joined = keeps_examples_apart(lambda a, b: torch.from_numpy(a.numpy() + b.numpy()))
    assert all(
        "different rows" in step.uncovered["a.weight"] for step in steps(net(lambda m, x: m.a(joined(x, x.flip(0)))))
    )
