"""cuDNN runs all layers of an RNN as one operator, with its weights in one buffer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.nn.utils import rnn

from lightning_pergrad import Monitor, capture
from tests import oracle
from tests.oracle import Net

pytestmark = pytest.mark.gpu
LAYERS = {
    "rnn": lambda: nn.RNN(4, 4, 2, nonlinearity="relu"),
    "gru": lambda: nn.GRU(4, 2, 2, bidirectional=True),
    "lstm": lambda: nn.LSTM(4, 4, 2, bias=False),
    "projections": lambda: nn.LSTM(4, 5, 2, proj_size=2, bidirectional=True),
    "projections without bias": lambda: nn.LSTM(4, 5, proj_size=4, bias=False),
}


def time_first(layer, x):
    return layer(x.transpose(0, 1))[0].transpose(0, 1)


def batch_first(layer, x):
    layer.batch_first = True
    return layer(x)[0]


def packed(layer, x):
    sequences = rnn.pack_padded_sequence(x, [2, 4, 1, 3], batch_first=True, enforce_sorted=False)
    return rnn.pad_packed_sequence(layer(sequences)[0], batch_first=True)[0]


def twice(layer, x):
    return time_first(layer, x) * time_first(layer, x.flip(1))


def continued(layer, x):
    """The second call starts from the states of the first, and only its last states count."""
    sequences = rnn.pack_padded_sequence(x, [2, 4, 1, 3], batch_first=True, enforce_sorted=False)
    states = layer(sequences, layer(x.transpose(0, 1))[1])[1]
    last = torch.cat(states, 2) if isinstance(states, tuple) else states
    return last.transpose(0, 1).flatten(1).unflatten(1, (1, -1)).cumsum(2)[..., -4:]


def between_layers(form, layer):
    forward = lambda m, x: m.last(form(m.rnn, m.first(x)))  # noqa: E731
    return Net(forward, first=nn.Linear(4, 4), rnn=layer, last=nn.Linear(4, 2))


@pytest.mark.parametrize("form", [time_first, batch_first, packed, twice, continued])
@pytest.mark.parametrize("layer", LAYERS)
def test_exact_without_the_slow_path(layer, form):
    def losses_under_autocast(model, x):
        with torch.autocast("cuda"):
            return oracle.squares(model, x)

    model, x = between_layers(form, LAYERS[layer]()), randn(4, 4, 4)
    want = oracle.norms_of(oracle.per_example(copy.deepcopy(model).double(), (x.double(),)))
    model, x = model.cuda(), x.cuda()
    for losses, rtol in [(oracle.squares, 5e-3), (losses_under_autocast, 2e-2)] * 2:
        step = oracle.measure(model, (x,), losses)
        assert (step.uncovered, step.slow, step.coupled) == ({}, {}, [])
        oracle.assert_close(step.param_norms, want, rtol)


def test_a_first_state_from_another_example_is_noticed():
    def forward(m, x):
        sequences = rnn.pack_padded_sequence(x, [4, 3, 2, 1], batch_first=True)
        return rnn.pad_packed_sequence(m.rnn(sequences, x[None, :, 0].roll(1, 1))[0], batch_first=True)[0]

    assert oracle.measure(Net(forward, rnn=nn.GRU(4, 4)).cuda(), (randn(4, 4, 4, device="cuda"),)).coupled


def with_dropout():
    return between_layers(batch_first, nn.LSTM(4, 4, 2, dropout=0.5)).cuda()


def test_dropout_between_layers_is_exact_on_the_slow_path():
    step = oracle.assert_exact(with_dropout(), (randn(4, 4, 4, device="cuda"),), slow=True, rtol=5e-3)
    assert all(name.startswith("rnn.") for name in step.slow)


def test_the_first_step_says_what_dropout_between_layers_costs(capsys):
    model, x = with_dropout(), randn(4, 4, 4, device="cuda")
    with Monitor(model, strict=True) as monitor:
        with monitor.capture(x):
            monitor.watch(oracle.squares(model, x).mean()).backward()
        monitor.step()
        said = capsys.readouterr().out
    assert "once more for each example" in said
    assert "nn.Dropout" in said


class Scale(torch.autograd.Function):
    """It has no rule, so its backward is run again, with the random streams put back afterwards."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum((0, 1))


def test_cudnn_draws_the_dropout_masks_that_it_would_have():
    """Setting CUDA's random state, even to what it is, has cuDNN draw a new seed."""

    def outputs(measured):
        torch.manual_seed(0)
        model, x = (
            Net(lambda m, x: Scale.apply(m.a(x), m.w), a=with_dropout(), w=randn(2)).cuda(),
            randn(4, 4, 4).cuda(),
        )
        for _ in range(3):
            if measured:
                with capture(model, x) as step:
                    step.backward(oracle.squares(model, x).mean())
            else:
                oracle.squares(model, x).mean().backward()
        return F.dropout(model(x))

    assert torch.equal(outputs(True), outputs(False))
