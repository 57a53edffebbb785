import pytest
import torch
from torch import nn
from torch.func import functional_call, jacrev

from lightning_pergrad import jacobian
from tests.oracle import Net, assert_close


def test_a_softplus_network_against_jacrev():
    model, x = nn.Sequential(nn.Linear(1, 4), nn.Softplus(), nn.Linear(4, 2, bias=False)), torch.randn(10, 1)
    want = jacrev(lambda weights: functional_call(model, weights, x))(
        {n: p.detach() for n, p in model.named_parameters()}
    )
    model[0].bias.grad = before = torch.ones(4)
    with torch.no_grad():
        got = jacobian(model, x)
    assert got["2.weight"].shape == (10, 2, 2, 4)
    assert_close(got, want)
    assert model[0].bias.grad is before
    assert model[0].weight.grad is None


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), ValueError, "depend on the other examples"),
        (Net(lambda m, x: m.a(x).T, a=nn.Linear(3, 3)), ValueError, "could not be traced"),
        (Net(lambda m, x: {"out": m.a(x)}, a=nn.Linear(3, 3)), TypeError, "must return a tensor"),
        (nn.Linear(3, 100_000), MemoryError, "over the limit"),
    ],
)
def test_what_has_no_jacobian_by_example_is_refused(model, error, message):
    with pytest.raises(error, match=message):
        jacobian(model, torch.randn(3, 3))
