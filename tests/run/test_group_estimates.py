"""The figures by source against the oracle's gradients, and what is said of them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_pergrad import Monitor

COUNT = 3000


def losses(net, x, y):
    return (net(x) - y).square().sum(1)


def mixture(turns=(0, 0, 0), noises=(1, 1, 1), shares=(0.5, 0.3, 0.2), count=COUNT):
    """A regression in which each source's true map is turned by an angle from a common one."""
    source = torch.multinomial(torch.tensor(shares), count, replacement=True)
    x, angles, maps = torch.randn(count, 12), torch.tensor(turns)[source, None], torch.randn(2, 12, 6) / 12**0.5
    y = angles.cos() * (x @ maps[0]) + angles.sin() * (x @ maps[1])
    return x, y + torch.tensor(noises)[source, None] * torch.randn_like(y), source


def train(data, rate=0.0, steps=120, size=64, net=None, draw=None):
    if net is None:
        net = nn.Linear(12, 6, bias=False)
        nn.init.zeros_(net.weight)
    optimizer = torch.optim.SGD(net.parameters(), rate)
    with Monitor(net, group=2, sample_id=3, strict=True, preview=False) as monitor:
        for step in range(steps):
            rows = torch.randint(len(data[0]), (size,)) if draw is None else draw(step)
            with monitor.capture(batch := (*(column[rows] for column in data), rows)):
                monitor.watch(losses(net, *batch[:2]).mean()).backward()
            optimizer.step()
            monitor.step()
            optimizer.zero_grad()
    return monitor, net


def gradients(net, x, y, source):
    """Each source's, by `torch.func`."""
    each = torch.func.grad(lambda weight, x, y: losses(lambda x: x @ weight.T, x[None], y[None]).sum())
    rows = torch.func.vmap(each, (None, 0, 0))(net.weight.detach(), x, y).flatten(1)
    return [rows[source == group] for group in source.unique()]


def cosines(means):
    units = F.normalize(torch.stack(means))
    return (units @ units.T).numpy()


def test_figures_and_cosines_match_the_gradients():
    data = mixture(turns=(0, 1, 2.5), noises=(0.5, 2, 1))
    monitor, net = train(data, steps=200)
    table, rows = monitor.groups(), gradients(net, *data)
    means, variances = [each.mean(0) for each in rows], np.array([each.var(0).sum() for each in rows])
    shares, whole = np.array([len(each) / COUNT for each in rows]), torch.cat(rows).mean(0)
    scales = variances / [mean.square().sum() for mean in means]
    np.testing.assert_allclose(monitor.group_cosines(), cosines(means), atol=0.1)
    np.testing.assert_allclose(table.norm, [each.norm(dim=1).log().mean().exp() for each in rows], rtol=0.05)
    np.testing.assert_allclose(table.noise_share, shares * variances / (shares @ variances), atol=0.03)
    np.testing.assert_allclose(table.signal_share, shares * [m @ whole / (whole @ whole) for m in means], atol=0.06)
    np.testing.assert_allclose(table.noise_scale, scales, rtol=0.2)
    assert ((table.noise_scale_low < scales) & (scales < table.noise_scale_high)).sum() >= 2


def test_a_few_steps_tell_no_cosine():
    monitor, _ = train(mixture(), steps=4)
    assert monitor.group_cosines().isna().all(axis=None)
    assert monitor.groups().noise_scale.isna().all()


def test_sources_that_take_turns_have_their_cosines():
    data = mixture(turns=(0, 1, 2.5))
    members = [(data[2] == group).nonzero()[:, 0] for group in range(3)]
    monitor, net = train(data, draw=lambda step: members[step % 3][torch.randint(len(members[step % 3]), (32,))])
    np.testing.assert_allclose(monitor.group_cosines(), cosines([g.mean(0) for g in gradients(net, *data)]), atol=0.1)


def test_rows_of_one_sample_add_no_bias():
    data = mixture(turns=(0, 1, 2.5), noises=(2, 2, 2))
    monitor, net = train(data, draw=lambda _: torch.randint(COUNT, (32,)).repeat(4), steps=250)
    np.testing.assert_allclose(monitor.group_cosines(), cosines([g.mean(0) for g in gradients(net, *data)]), atol=0.12)
    assert monitor.groups().noise_scale.isna().all()


@pytest.mark.parametrize(("rate", "count"), [(0.3, 3000), (0.02, 60), (0, 60)])
def test_alike_sources_do_not_conflict_near_a_minimum(rate, count, capsys):
    data = mixture(shares=(0.6, 0.4, 0), count=count)
    net = nn.Linear(12, 6, bias=False)
    net.weight.data = torch.linalg.lstsq(data[0], data[1]).solution.T.clone()
    monitor, _ = train(data, rate, net=net, size=16)
    assert not (monitor.group_cosines() < -0.1).any(axis=None)
    assert "The source" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"turns": (0, 0, 3)}, "pulls against the rest"),
        ({"noises": (0.3, 0.3, 3)}, "of the noise"),
        ({"noises": (0.1, 0.1, 0.1), "turns": (0, 0, 1.2)}, "has a loss that is not falling"),
    ],
)
def test_the_source_that_stands_out_gets_one_sentence(options, words, capsys):
    train(mixture(**options), rate=0.02)
    (sentence,) = [line for line in capsys.readouterr().out.splitlines() if "The source" in line]
    assert sentence.strip().startswith("The source 2, with ")
    assert words in sentence
