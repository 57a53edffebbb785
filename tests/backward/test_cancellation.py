"""Terms that begin to cancel between two checks."""

import copy

import pytest
import torch
from torch import nn

from lightning_pergrad import capture
from tests import oracle


def in_three_calls(net, x, step):
    return net(x + step) + net(x - step) - 2 * net(x)


def in_one_call(net, x, step):
    above, below, between = net(torch.cat([x + step, x - step, x], 1)).chunk(3, 1)
    return above + below - 2 * between


@pytest.mark.parametrize("difference", [in_three_calls, in_one_call])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_finite_difference_is_exact_on_the_step_where_it_begins_to_cancel(difference, device):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 96), nn.Tanh(), nn.Linear(96, 96), nn.Tanh(), nn.Linear(96, 1, bias=False))
    wide, net = copy.deepcopy(net).double(), net.to(device)

    def losses(net, x):
        return (difference(net, x, step) / step**2 - 1).square().mean((1, 2))

    for step in (30.0, 30.0, 30.0, 30.0, 0.03):  # noqa: B007
        x = torch.randn(16, 3, 3)
        with capture(net, on_device := x.to(device)) as measured:
            measured.backward(losses(net, on_device).mean())
    expected = oracle.per_example(wide, (x.double(),), losses)["2.weight"].flatten(1).norm(dim=1)
    torch.testing.assert_close(measured.param_norms["2.weight"].cpu().double(), expected, rtol=0.02, atol=0)
