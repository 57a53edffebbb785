"""The operators that torch's layers call on a GPU, held against the oracle on a CPU."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.nn.utils import rnn

from tests.gpu import stand_ins
from tests.gpu.stand_ins import aten
from tests.oracle import Net, assert_exact, assert_norms
from tests.rules.test_layers import trained


@pytest.fixture(autouse=True)
def kernels():
    with stand_ins.installed():
        yield


def check(forward, shape=(4, 4, 4), coupled=False, **parts):
    """The operator sits between two layers, so that ownership must pass through it."""
    model = Net(lambda m, x: m.last(forward(m, m.first(x))), first=nn.Linear(4, 4), last=nn.Linear(4, 2), **parts)
    assert bool(assert_exact(model, (randn(shape),), rtol=1e-3).coupled) == coupled
    for _ in range(3):
        assert_norms(model, (randn(shape),), rtol=1e-3)


@pytest.mark.parametrize("operator", [aten.cudnn_batch_norm, aten.miopen_batch_norm])
def test_instance_norm(operator):
    def forward(m, x):
        weight, bias = m.norm.weight.repeat(4), m.norm.bias.repeat(4)
        return operator(x.view(1, 16, 4), weight, bias, None, None, True, 0.1, 0.1)[0].view(x.shape)

    check(forward, norm=trained(nn.InstanceNorm1d(4, affine=True)))


@pytest.mark.parametrize("operator", [aten.cudnn_batch_norm, aten.miopen_batch_norm])
def test_batch_norm_gives_the_shares_that_the_cpu_does(operator):
    def shares(operator):
        torch.manual_seed(0)
        model = Net(lambda m, x: operator(x, m.w, m.b, None, None, True, 0.1, 0.1)[0], w=randn(4), b=randn(4))
        return assert_exact(model, (randn(4, 4, 4),))

    assert shares(operator).coupled == shares(aten.native_batch_norm).coupled != []


def test_rms_norm():
    check(lambda m, x: aten._fused_rms_norm(x, [4], m.w, 1e-6)[0], w=randn(4))


@pytest.mark.parametrize("library", ["cudnn", "miopen"])
@pytest.mark.parametrize("form", ["batch first", "time first", "packed", "last state"])
@pytest.mark.parametrize(("layer", "mode"), [(nn.RNN, 1), (nn.LSTM, 2), (nn.GRU, 3)])
def test_recurrent_layers(layer, mode, form, library):
    def run(m, x, sizes=()):
        hx, weights = torch.zeros(4, 4, 2), m.rnn._flat_weights
        states, rest = (hx, hx if mode == 2 else None), (2, form == "batch first", 0.0, True, True, sizes, None)
        if library == "miopen":
            return aten.miopen_rnn(x, weights, 4, *states, mode, 2, *rest)
        return aten._cudnn_rnn(x, weights, 4, None, *states, mode, 2, 0, *rest)

    def forward(m, x):
        if form == "packed":
            packed = rnn.pack_padded_sequence(x, [2, 4, 1, 3], batch_first=True, enforce_sorted=False)
            return rnn.pad_packed_sequence(
                packed._replace(data=run(m, packed.data, packed.batch_sizes.tolist())[0]), True
            )[0]
        if form == "last state":
            return run(m, x.transpose(0, 1))[1].permute(1, 2, 0)
        return run(m, x)[0] if form == "batch first" else run(m, x.transpose(0, 1))[0].transpose(0, 1)

    check(forward, rnn=layer(4, 2, 2, bidirectional=True))


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell])
def test_recurrent_cells(cell):
    def forward(m, x):
        hidden = state = torch.zeros(4, 4)
        for rows in x.unbind(1):
            gates, biases = (F.linear(rows, m.a.weight_ih), F.linear(hidden, m.a.weight_hh)), (m.a.bias_ih, m.a.bias_hh)
            if cell is nn.LSTMCell:
                hidden, state, _ = aten._thnn_fused_lstm_cell(*gates, state, *biases)
            else:
                hidden, _ = aten._thnn_fused_gru_cell(*gates, hidden, *biases)
        return hidden

    check(forward, a=cell(4, 4))


@pytest.mark.parametrize(
    "attend",
    [
        aten._scaled_dot_product_flash_attention,
        aten._scaled_dot_product_fused_attention_overrideable,
        functools.partial(aten._scaled_dot_product_efficient_attention, attn_bias=None, compute_log_sumexp=True),
        functools.partial(aten._scaled_dot_product_cudnn_attention, attn_bias=None, compute_log_sumexp=True),
    ],
    ids=["flash", "overrideable", "efficient", "cudnn"],
)
def test_attention(attend):
    check(lambda m, x: attend(x, x.sin(), x.cos())[0], (4, 4, 4, 4))


def test_attention_in_a_frozen_block_on_mps():
    model = Net(lambda m, x: m.a(aten._scaled_dot_product_attention_math_for_mps(x, x, x)[0]), a=nn.Linear(4, 4))
    assert not assert_exact(model, (randn(4, 4, 4, 4),)).coupled


def test_a_spatial_transformer():
    def forward(m, x):
        return aten.cudnn_grid_sampler(x, aten.cudnn_affine_grid_generator(x[:, 0, :2, :3], 4, 4, 4, 4))

    check(forward, (4, 4, 4, 4))


def test_ctc():
    def losses(model, x, targets):
        return aten._cudnn_ctc_loss(
            model(x).log_softmax(2).transpose(0, 1), targets.flatten(), [4] * 4, [2] * 4, 0, True, False
        )[0]

    assert not assert_exact(nn.Linear(4, 4), (randn(4, 4, 4), torch.randint(1, 4, (4, 2))), losses).coupled


def test_record_stream():
    check(lambda m, x: x.record_stream(torch.Stream("cpu")) or x)
