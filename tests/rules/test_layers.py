"""Each kind of use, with every size equal to the batch's wherever it can be."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.nn.utils import parametrizations, rnn

from lightning_pergrad.plan.cache import PLANS
from tests.oracle import Net, assert_exact, assert_norms


def tokens():
    return torch.randint(4, (4, 4))


def tied():
    return Net(lambda m, x: F.linear(m.table(x).tanh(), m.table.weight), table=nn.Embedding(40, 4))


def trained(norm):
    for tensor in (*norm.parameters(), *(b for b in norm.buffers() if b.is_floating_point())):
        tensor.data.uniform_(0.5, 1.5)
    return norm


def packed(m, x):
    sequences = rnn.pack_padded_sequence(x, [2, 4, 1, 4], batch_first=True, enforce_sorted=False)
    return rnn.pad_packed_sequence(m.rnn(sequences)[0], batch_first=True)[0]


CASES = {
    "linear": lambda: (nn.Linear(4, 4), randn(4, 4)),
    "linear, few positions": lambda: (nn.Linear(16, 16), randn(4, 2, 2, 16)),
    "linear, many positions": lambda: (nn.Linear(4, 3), randn(4, 30, 4)),
    "weight on the left": lambda: (Net(lambda m, x: (m.w @ x.T).T, w=randn(4, 4)), randn(4, 4)),
    "vector": lambda: (Net(lambda m, x: x @ m.w, w=randn(4)), randn(4, 4)),
    "einsum": lambda: (Net(lambda m, x: torch.einsum("bhi,hio->bho", x, m.w), w=randn(4, 4, 4)), randn(4, 4, 4)),
    "conv1d": lambda: (nn.Conv1d(4, 4, 3, 2, 2, 2), randn(4, 4, 9)),
    "conv2d, large map": lambda: (nn.Conv2d(4, 4, 3, padding=1), randn(4, 4, 12, 12)),
    "conv2d, small map": lambda: (nn.Conv2d(64, 64, 3, 2, 1), randn(4, 64, 4, 3)),
    "conv3d": lambda: (nn.Conv3d(2, 4, 2), randn(4, 2, 4, 4, 4)),
    "grouped": lambda: (nn.Conv2d(4, 8, 3, groups=4, padding="same", padding_mode="reflect"), randn(4, 4, 4, 4)),
    "transposed": lambda: (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), randn(4, 4, 4, 4)),
    "embedding": lambda: (nn.Embedding(9, 4, padding_idx=1), tokens()),
    "sparse embedding": lambda: (nn.Embedding(9, 4, sparse=True), tokens()),
    "embedding bag": lambda: (nn.EmbeddingBag(9, 4, padding_idx=1), tokens()),
    "indexed table": lambda: (Net(lambda m, x: m.w[x], w=randn(4, 4)), tokens()),
    "layer norm": lambda: (trained(nn.LayerNorm([4, 4])), randn(4, 4, 4, 4)),
    "rms norm": lambda: (trained(nn.RMSNorm(4)), randn(4, 4, 4)),
    "group norm": lambda: (trained(nn.GroupNorm(2, 4)), randn(4, 4, 4, 4)),
    "instance norm": lambda: (trained(nn.InstanceNorm1d(4, affine=True)), randn(4, 4, 4)),
    "batch norm in eval mode": lambda: (trained(nn.BatchNorm2d(4)).eval(), randn(4, 4, 4, 4)),
    "scale and shift": lambda: (
        Net(lambda m, x: (1 + m.a) * x / m.b.exp() - m.c, a=randn(4), b=randn(4, 1), c=randn(())),
        randn(4, 4, 4),
    ),
    "prelu": lambda: (nn.PReLU(4), randn(4, 4, 4)),
    "tied head": lambda: (tied(), tokens()),
    "reused layer": lambda: (Net(lambda m, x: m.a(m.a(x).tanh()), a=nn.Linear(4, 4)), randn(4, 4)),
    "in place": lambda: (
        Net(lambda m, x: m.b(m.a(x).relu_()).mul_(2).add_(x), a=nn.Linear(4, 4), b=nn.Linear(4, 4)),
        randn(4, 4, 4),
    ),
    "weight norm": lambda: (parametrizations.weight_norm(nn.Conv1d(4, 4, 2)), randn(4, 4, 4)),
    "spectral norm": lambda: (parametrizations.spectral_norm(nn.Linear(4, 4)).eval(), randn(4, 4)),
    "adapter": lambda: (
        Net(lambda m, x: x @ (m.w + m.a @ m.b), w=randn(4, 4), a=randn(4, 2), b=randn(2, 4)),
        randn(4, 4),
    ),
    "positions": lambda: (
        Net(lambda m, x: x + m.at(torch.arange(4, device=x.device)), at=nn.Embedding(6, 4)),
        randn(4, 4, 4),
    ),
    "learned query": lambda: (
        Net(lambda m, x: torch.cat([m.q.expand(4, -1, -1), x], 1).cumsum(1), q=randn(1, 4, 4)),
        randn(4, 4, 4),
    ),
    "slices of a fused weight": lambda: (
        Net(lambda m, x: (x @ m.w[:, :4]) * (x @ m.w[:, 2:6]), w=randn(4, 8)),
        randn(4, 4),
    ),
    "attention": lambda: (
        Net(lambda m, x: m.a(x, x.sin(), x.cos())[0], a=nn.MultiheadAttention(4, 2, 0.1, batch_first=True)),
        randn(4, 4, 4),
    ),
    "gru": lambda: (
        Net(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(4, 4, 2, batch_first=True, bidirectional=True)),
        randn(4, 4, 4),
    ),
    "lstm": lambda: (Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(4, 4, batch_first=True)), randn(4, 4, 4)),
    "lstm, last states": lambda: (
        Net(
            lambda m, x: torch.cat(m.rnn(x.transpose(0, 1))[1]).transpose(0, 1),
            rnn=nn.LSTM(4, 4, 2, bias=False, bidirectional=True),
        ),
        randn(4, 4, 4),
    ),
    "packed lstm": lambda: (Net(packed, rnn=nn.LSTM(4, 4, 2, bidirectional=True)), randn(4, 4, 4)),
    "plain rnn": lambda: (Net(lambda m, x: m.rnn(x)[0], rnn=nn.RNN(4, 4, batch_first=True)), randn(4, 4, 4)),
    "lstm cell": lambda: (Net(lambda m, x: m.a(x[:, 1], m.a(x[:, 0]))[0], a=nn.LSTMCell(4, 4)), randn(4, 4, 4)),
    "gru cell": lambda: (Net(lambda m, x: m.a(x[:, 1], m.a(x[:, 0])), a=nn.GRUCell(4, 4)), randn(4, 4, 4)),
    "1 × 1 convolution": lambda: (
        nn.Conv2d(4, 6, 1, 2),
        randn(4, 4, 7, 4).contiguous(memory_format=torch.channels_last),
    ),
    "like layers": lambda: (
        nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(4, 4), trained(nn.LayerNorm(4)), nn.Tanh()))),
        randn(4, 4, 4),
    ),
    "like convolutions": lambda: (
        nn.Sequential(
            *(layer for _ in range(3) for layer in (nn.Conv2d(4, 4, 3, 1, 1), trained(nn.BatchNorm2d(4)).eval()))
        ),
        randn(4, 4, 4, 4),
    ),
}
ANY_PATH = {
    "lstm with projections": lambda: (
        Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(4, 4, batch_first=True, proj_size=2)),
        randn(4, 4, 4),
    ),
    "bilinear": lambda: (Net(lambda m, x: m.a(x, x.sin()), a=nn.Bilinear(4, 4, 4)), randn(4, 4)),
    "maximum of a bag": lambda: (nn.EmbeddingBag(9, 4, mode="max"), tokens()),
    "power": lambda: (Net(lambda m, x: x.abs() ** m.w, w=randn(4)), randn(4, 4)),
}


@pytest.mark.parametrize("name", CASES | ANY_PATH)
def test_exact(name):
    model, x = (CASES | ANY_PATH)[name]()
    assert not assert_exact(model, (x,), slow=False if name in CASES else None).coupled


@pytest.mark.parametrize("name", CASES | ANY_PATH)
def test_exact_on_replayed_steps_with_fresh_data(name):
    build = (CASES | ANY_PATH)[name]
    model = build()[0]
    for step in range(6):
        plans = PLANS.plans_made
        torch.manual_seed(step)
        assert_norms(model, (build()[1],))
        assert step < 3 or PLANS.plans_made == plans


@pytest.mark.parametrize("name", ["like layers", "like convolutions", "1 × 1 convolution", "tied head", "attention"])
def test_half_precision(name):
    model, x = CASES[name]()

    def losses(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x).float().flatten(1).square().sum(1)

    for _ in range(3):
        assert_norms(model, (x,), losses, rtol=3e-2)
