"""After the first measured step, one that does not log does not wait for the device, but as the reference says."""

import contextlib

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn, randint, randn
from torch.utils.data import DataLoader, TensorDataset

from lightning_pergrad import Monitor, PerGradCallback, capture
from tests.gpu.waits import counting_waits
from tests.oracle import Net
from tests.test_device import language_model
from tests.training import network, trainer

pytestmark = pytest.mark.gpu
#: Enough for a step with checks, and for those after a logging step.
STEPS, LOGGING_STEP = 20, 18


class Task(L.LightningModule):
    """Counts the waits from the end of the first measured step on, but for those of the step that logs."""

    def __init__(self, net, first):
        super().__init__()
        self.net, self.first, self.counting, self.waits = net, first, contextlib.ExitStack(), []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        done, micro_batch = divmod(batch_idx + 1, self.trainer.accumulate_grad_batches)
        if not micro_batch and done in (self.first, LOGGING_STEP):
            self.waits.append(self.counting.enter_context(counting_waits()))
        elif not micro_batch and done in (LOGGING_STEP - 1, STEPS):
            self.counting.close()

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


def convolutions():
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))
    return net, randn(200, 3, 4, 4), randint(3, (200,))


def gpt2():
    def forward(m, tokens):
        """The mask begins with a position that is no example's, as in prompt tuning."""
        mask = torch.cat([torch.ones_like(tokens[:, :1]), tokens[:, 1:] > 3], 1)
        return m.gpt2(tokens, attention_mask=mask).logits.mT

    config = transformers.GPT2Config(vocab_size=30, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return Net(forward, gpt2=transformers.GPT2LMHeadModel(config)), *randint(30, (2, 200, 6))


def lstm():
    net = Net(lambda m, x: m.head(m.rnn(x)[0][:, -1]), rnn=nn.LSTM(4, 4, batch_first=True), head=nn.Linear(4, 3))
    return net, randn(200, 3, 4), randint(3, (200,))


def perceptron():
    return network(), randn(200, 6), randint(3, (200,))


@pytest.mark.parametrize(
    ("build", "options", "arguments"),
    [
        (perceptron, {"precision": "32-true"}, {}),
        (perceptron, {"precision": "16-mixed", "accumulate_grad_batches": 2}, {"sample_id": 2}),
        (perceptron, {"precision": "bf16-true"}, {"every_n_steps": 3}),
        (convolutions, {"precision": "16-mixed", "accumulate_grad_batches": 2}, {}),
        (gpt2, {"precision": "bf16-mixed"}, {}),
        (lstm, {"precision": "16-mixed"}, {}),
    ],
    ids=["32-true", "ids from the batch", "one step in three", "coupled", "gpt2", "lstm"],
)
def test_the_callback_adds_no_wait(build, options, arguments):
    def waits(callbacks):
        net, x, y = build()
        task = Task(net, first=arguments.get("every_n_steps", 1))
        data = DataLoader(TensorDataset(x, y, torch.arange(len(x))), 3, shuffle=True)
        with task.counting:
            settings = {"accelerator": "cuda", "devices": 1, "max_steps": STEPS, "log_every_n_steps": LOGGING_STEP}
            trainer(callbacks, **settings, **options).fit(task, data)
        before, after = task.waits
        return before + after

    ours, plain = waits([callback := PerGradCallback(strict=True, **arguments)]), waits([])
    assert ours.total() == plain.total(), (ours, plain)
    assert callback.last.uncovered == {}


def test_a_monitor_never_waits():
    model, tokens = language_model().cuda(), randint(50, (2, 20), device="cuda")

    def step():
        with monitor.capture(tokens):
            monitor.watch(F.cross_entropy(model(tokens), tokens)).backward()
        monitor.step()
        model.zero_grad()

    with Monitor(model, strict=True) as monitor:
        step()
        with counting_waits() as waits:
            for _ in range(STEPS):
                step()
        assert not waits
        assert monitor.last.variance > 0


def test_the_norms_of_a_capture_never_wait():
    model, x = network().cuda(), randn(4, 6, device="cuda")

    def norms():
        with capture(model, x) as step:
            step.backward(model(x).square().mean())
        return step.norms

    first = norms()
    with counting_waits() as waits:
        later = [norms() for _ in range(STEPS)]
    assert not waits
    torch.testing.assert_close(later[-1], first)
