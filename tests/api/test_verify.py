import pytest
import torch
from torch import nn

from lightning_pergrad import verify
from lightning_pergrad.rules import RULES
from tests.oracle import Net, squares


def test_the_table_gives_each_parameters_method_and_error(capsys):
    model = Net(
        lambda m, x: m.out(m.rnn(m.drop(x))[0]),
        drop=nn.Dropout(),
        rnn=nn.LSTM(3, 4, batch_first=True),
        out=nn.Linear(4, 1),
    )
    x = torch.randn(4, 4, 3)
    state = torch.get_rng_state()
    result = verify(model, squares, (x,))
    assert result.ok
    assert result.rows[-1].method == "rule"
    assert "6 of 6 parameters are exact" in capsys.readouterr().out
    assert torch.equal(state, torch.get_rng_state())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_shares_given_to_the_wrong_examples_are_caught_though_they_sum(monkeypatch):
    monkeypatch.setitem(RULES, "AddBackward0", lambda use: use.grad_output.roll(1, 0))
    result = verify(Net(lambda m, x: m.a(x) + m.b, a=nn.Linear(3, 3), b=torch.randn(3)), squares, (torch.randn(4, 3),))
    assert not result.ok
    assert {row.parameter: row.verdict for row in result.rows} == {"b": "WRONG", "a.weight": "exact", "a.bias": "exact"}


def test_coupled_and_uncovered_parameters_say_why():
    model = Net(
        lambda m, x: m.norm(m.a(x)).sin() + m.b(x.mean(0)), a=nn.Linear(3, 3), norm=nn.BatchNorm1d(3), b=nn.Linear(3, 3)
    )
    result = verify(model, lambda model, batch: squares(model, batch["x"]), {"x": torch.randn(4, 3)})
    verdicts = {row.parameter: row.verdict for row in result.rows}
    assert verdicts["a.weight"] == "unproven"
    assert verdicts["b.weight"].startswith("not covered: ")
    assert "batch normalisation" in str(result)
    assert model.norm.num_batches_tracked == 0


def test_a_loss_that_is_already_reduced_is_refused():
    with pytest.raises(ValueError, match="one loss for each of the 4 examples"):
        verify(nn.Linear(3, 1), lambda model, x: model(x).mean(), torch.randn(4, 3))
