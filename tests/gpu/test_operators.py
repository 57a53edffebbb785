"""The operators that only a GPU has cause no false alarm: in the forward pass, or backward within it."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchgen
import yaml
from torch import nn, randn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_pergrad.tracing.axes import axis_rule
from lightning_pergrad.tracing.calls import operator_name
from tests import oracle, pretend_cuda
from tests.gpu.test_recurrent import batch_first, packed
from tests.oracle import Net
from tests.rules.test_layers import trained

aten = torch.ops.aten
NEED_NO_AXES = {
    "they take weights alone": """
        _cudnn_rnn_flatten_weight _convert_weight_to_int4pack _cslt_compress _to_sparse_semi_structured
    """,
    "they take no values": "_cudnn_init_dropout_state _fill_mem_eff_dropout_mask",
    "they prune in tiles that span rows, so an alarm is true": """
        _sparse_semi_structured_tile _sparse_semi_structured_apply _sparse_semi_structured_apply_dense
    """,
    "it has no derivative, and serves generation from a cache": "_flash_attention_forward_no_dropout_inplace",
}


def operators_of_cuda_alone():
    registry = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    for entry in yaml.load(registry.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        keys = {key for keys in entry.get("dispatch", ()) for key in keys.replace(",", " ").split()}
        if "CUDA" in keys and not any(key == "CPU" or key.startswith("CompositeExplicit") for key in keys):
            name, _, overload = entry["func"].partition("(")[0].partition(".")
            yield getattr(getattr(aten, name), overload or "default")


def test_every_operator_of_cuda_alone_is_known():
    operators = [op for op in operators_of_cuda_alone() if "Tensor" in str(op._schema).partition("->")[2]]
    assert len(operators) > 50
    unknown = {operator_name(op) for op in operators if axis_rule(op) is None}
    assert unknown <= {name for names in NEED_NO_AXES.values() for name in names.split()}


def attention(backend, dtype=torch.float16, biased=False):
    def attend(m, x):
        heads = x.repeat(1, 1, 1, 2).to(dtype)
        bias = (x @ x.mT).to(dtype) if biased else None
        with sdpa_kernel(backend):
            output = F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), bias, dropout_p=0.25)
        return output[..., :4].float()

    return attend


def transformed(m, x):
    """Torch takes cuDNN's sampler for these settings."""
    grid = aten.cudnn_affine_grid_generator(x[:, 0, :2, :3], 4, 4, 4, 4)
    return F.grid_sample(x, grid, align_corners=True)


def ctc(m, x):
    targets = torch.arange(8, dtype=torch.int32) % 3 + 1
    losses = F.ctc_loss(x[:, 0].log_softmax(2).transpose(0, 1), targets, [4] * 4, [2] * 4, reduction="none")
    return x * losses[:, None, None, None]


def cell(m, x):
    state = m.a(x[:, 0, 1], m.a(x[:, 0, 0]))
    return state[0] if isinstance(state, tuple) else state


def miopen_instance_norm(m, x):
    weight, bias = m.a.weight.repeat(4), m.a.bias.repeat(4)
    return aten.miopen_batch_norm(x.view(1, 16, 16), weight, bias, None, None, True, 0.1, 0.1)[0].view(x.shape)


def miopen_lstm(m, x):
    hx = x.new_zeros(4, 4, 2)
    return aten.miopen_rnn(x[:, 0], m.a._flat_weights, 4, hx, hx, 2, 2, 2, True, 0.0, True, True, [], None)[0]


def layer(m, x):
    return m.a(x)


def without_cudnn(m, x):
    with torch.backends.cudnn.flags(enabled=False):
        return m.a(x)


#: An operator that must run, a function of `[4, 4, 4, 4]` that calls it, and its layer.
FORMS = {
    "flash attention": ("_flash_attention", attention(SDPBackend.FLASH_ATTENTION), None),
    "cuDNN's attention": ("_cudnn_attention", attention(SDPBackend.CUDNN_ATTENTION), None),
    "efficient attention": ("_efficient_attention", attention(SDPBackend.EFFICIENT_ATTENTION, biased=True), None),
    "instance norm": ("cudnn_batch_norm", layer, lambda: trained(nn.InstanceNorm2d(4, affine=True))),
    "frozen batch norm": ("cudnn_batch_norm", layer, lambda: trained(nn.BatchNorm2d(4)).eval()),
    "frozen batch norm without cuDNN": ("native_batch_norm", without_cudnn, lambda: trained(nn.BatchNorm2d(4)).eval()),
    "rms norm": ("_fused_rms_norm", layer, lambda: trained(nn.RMSNorm(4))),
    "dropout": ("native_dropout", layer, nn.Dropout),
    "lstm": ("_cudnn_rnn", lambda m, x: batch_first(m.a, x[:, 0]), lambda: nn.LSTM(4, 4, 4)),
    "packed gru": ("_cudnn_rnn", lambda m, x: packed(m.a, x[:, 0]), lambda: nn.GRU(4, 2, 2, bidirectional=True)),
    "lstm cell": ("_thnn_fused_lstm_cell", cell, lambda: nn.LSTMCell(4, 4)),
    "gru cell": ("_thnn_fused_gru_cell", cell, lambda: nn.GRUCell(4, 4)),
    "spatial transformer": ("cudnn_grid_sampler", transformed, None),
    "ctc": ("_cudnn_ctc_loss", ctc, None),
}
OF_OTHER_DEVICES = {
    "MIOpen's instance norm": ("miopen", miopen_instance_norm, lambda: trained(nn.InstanceNorm2d(4, affine=True))),
    "MIOpen's lstm": ("miopen", miopen_lstm, lambda: nn.LSTM(4, 2, 2, bidirectional=True)),
    "XPU's attention": (
        "overrideable",
        lambda m, x: aten._scaled_dot_product_fused_attention_overrideable(x, x.sin(), x.cos())[0],
        None,
    ),
}


@pytest.fixture(params=FORMS | OF_OTHER_DEVICES)
def form(request):
    """A function and the layer that it uses. Checks that torch does call the operator."""
    if request.param in OF_OTHER_DEVICES and not pretend_cuda.is_installed():
        pytest.skip("only the pretend device also has other devices' operators")
    operator, function, build = (FORMS | OF_OTHER_DEVICES)[request.param]
    model = Net(function, a=build() if build else nn.Identity()).cuda()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(randn(4, 4, 4, 4, device="cuda", requires_grad=True))
    assert any(operator in event.name for event in profile.events())
    return model


def assert_no_alarm(model, losses=oracle.squares):
    """Every size is the batch's, so that no dimension is found by its size."""
    model, batch = model.cuda(), (randn(4, 4, 4, 4, device="cuda"),)
    want = oracle.norms_of(oracle.per_example(model, batch, losses))
    for _ in range(3):
        step = oracle.measure(model, batch, losses)
        assert (step.uncovered, step.coupled) == ({}, [])
        oracle.assert_close(step.param_norms, want, 1e-2)
    assert not step.slow  # The first step may be, if an earlier test made the same call under another backend.


@pytest.mark.gpu
def test_between_two_layers(form):
    assert_no_alarm(nn.Sequential(nn.Linear(4, 4), form, nn.Linear(4, 2)))


@pytest.mark.gpu
def test_training_on_an_input_gradient(form):
    """As adversarial training does. The operator's backward runs within the forward pass."""

    def losses(model, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(oracle.squares(model, x).sum(), x)
        return oracle.squares(model, x.detach() + slope.tanh())

    assert_no_alarm(nn.Sequential(nn.Linear(4, 4), form, nn.Linear(4, 2)), losses)


@pytest.mark.gpu
@pytest.mark.parametrize("form", [name for name in FORMS if "norm" in name or "cell" in name], indirect=True)
def test_a_gradient_penalty(form):
    def losses(model, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(oracle.squares(model, x).sum(), x, create_graph=True)
        return slope.flatten(1).square().sum(1)

    model, batch = nn.Sequential(nn.Linear(4, 4), form, nn.Linear(4, 2)).cuda(), (randn(4, 4, 4, 4, device="cuda"),)
    for _ in range(2):
        assert not oracle.assert_norms(model, batch, losses, rtol=1e-2).coupled


@pytest.mark.gpu
@pytest.mark.skipif(not pretend_cuda.is_installed(), reason="only the pretend device also has MPS's operators")
def test_attention_in_a_frozen_block_on_mps():
    assert_no_alarm(
        Net(lambda m, x: m.a(aten._scaled_dot_product_attention_math_for_mps(x, x, x)[0]), a=nn.Linear(4, 4))
    )


@pytest.mark.gpu
def test_record_stream():
    def forward(m, x):
        hidden = m.a(x)
        hidden.record_stream(torch.cuda.current_stream())
        return m.b(hidden)

    assert_no_alarm(Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4)))
