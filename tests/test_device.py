"""What a GPU needs, held on any build of torch. tests/gpu has the rest."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_pergrad import Monitor
from tests import oracle


def language_model():
    def forward(m, tokens):
        hidden = m.block(m.table(tokens) + m.places(torch.arange(tokens.shape[1], device=tokens.device)))
        return F.linear(m.norm(m.mix(hidden.mT)).mT, m.table.weight).mT

    parts = {"table": nn.Embedding(50, 8), "places": nn.Embedding(20, 8), "mix": nn.Conv1d(8, 8, 3, padding=1)}
    return oracle.Net(
        forward, block=nn.TransformerEncoderLayer(8, 2, 64, batch_first=True), norm=nn.GroupNorm(2, 8), **parts
    )


def test_a_step_that_does_not_log_never_reads_a_value():
    """Tensors on the meta device have no values, so any wait or copy to the host raises."""
    model = language_model().to("meta")
    monitor = Monitor(model, log_every_n_steps=100, sample_id=2, strict=True)
    for _ in range(20):
        for size in (4, 3):
            batch = [torch.zeros(shape, dtype=torch.long, device="meta") for shape in [(size, 20), (size, 20), (size,)]]
            with monitor.capture(batch):
                (monitor.watch(F.cross_entropy(model(batch[0]), batch[1])) / 2).backward()
        monitor.step()
        model.zero_grad()
    assert (monitor.last.norms.shape, monitor.last.norms.device.type, monitor.last.uncovered) == ((7,), "meta", {})


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(16, 16), (16,)),
        (lambda: nn.Linear(16, 16), (4, 16)),
        (lambda: nn.Linear(16, 16), (64, 16)),
        (lambda: nn.LayerNorm(16), (4, 16)),
        (lambda: nn.BatchNorm2d(4), (4, 8, 8)),
        (lambda: nn.Conv2d(4, 4, 3, padding=1), (4, 8, 8)),
    ],
    ids=["row norms", "Gram matrices", "formed", "layer norm", "batch norm", "convolution"],
)
def test_like_layers_share_their_kernel_launches(layer, shape):
    def launches(step):
        with torch.profiler.profile() as profile:
            step()
        return sum(event.name in ("aten::bmm", "aten::sum", "aten::mul", "aten::cat") for event in profile.events())

    def added(depth, size):
        model, x = nn.Sequential(*(layer() for _ in range(depth))), torch.randn(size, *shape)
        for _ in range(3):
            oracle.measure(model, (x,))
        plain = launches(lambda: oracle.gradients(model, lambda: oracle.squares(model, x).mean()))
        return launches(lambda: oracle.measure(model, (x,))) - plain

    assert 0 < added(3, 4) == added(6, 4) == added(6, 8)
