"""The demo and the GPT-2 example train in half precision on the tuned path, and their last step matches the oracle.

To run them at full size, with all the digits and the real distilgpt2: pytest tests/gpu/test_examples.py --full-size
"""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

from examples import finetune_gpt2
from lightning_pergrad import PerGradCallback, read_samples
from lightning_pergrad.demo import Classifier, Digits
from tests import oracle
from tests.test_examples import tiny_gpt2  # noqa: F401
from tests.training import trainer

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error:pergrad. could not"),
    pytest.mark.parametrize(("precision", "rtol"), [("bf16-mixed", 3e-2), ("16-mixed", 1e-2)]),
]


class Remembering:
    """Keeps what the oracle needs to go over a LightningModule's last step again, with the same dropout masks."""

    def on_train_batch_start(self, batch, batch_idx):
        self.last_batch, self.last_random_state = batch, torch.cuda.get_rng_state()
        self.last_weights = {name: tensor.clone() for name, tensor in self.state_dict().items()}

    def last_norms(self, losses):
        self.load_state_dict(self.last_weights)
        self.cuda()
        torch.cuda.set_rng_state(self.last_random_state)
        with self.trainer.precision_plugin.forward_context():
            each = losses(self, self.last_batch)
        scale = 256  # Small gradients would vanish in float16.
        grads = (torch.autograd.grad(scale * loss, list(self.parameters()), retain_graph=True) for loss in each)
        return torch.stack([torch.nn.utils.get_total_norm(grad) / scale for grad in grads])


def test_the_demo(precision, rtol, triton_launches, full_size):
    def losses(model, batch):
        return F.cross_entropy(model.head(model.features(batch[0])), batch[1], reduction="none")

    class Task(Remembering, Classifier):
        pass

    task, data, callback = Task(), Digits(64 if full_size else 8), PerGradCallback(strict=True)
    if not full_size:
        data.dataset = TensorDataset(*data.dataset[:40])
    trainer([callback], accelerator="cuda", devices=1, precision=precision, max_epochs=2).fit(task, data)
    assert triton_launches
    assert (callback.last.uncovered, list(callback.last.coupled)) == ({}, [])
    oracle.assert_close(callback.last.norms, task.last_norms(losses), rtol)
    table = read_samples("logs/run").sort_values("sample")
    assert table["label"].tolist() == data.dataset.tensors[1].tolist()
    assert set(table["visits"]) == {2}


def test_the_gpt2_example(precision, rtol, triton_launches, full_size, request, monkeypatch):
    def losses(task, batch):
        """Each passage's part in the mean over the batch's targets."""
        logits = task.model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        targets = batch["labels"][:, 1:]
        sums = F.cross_entropy(logits[:, :-1].mT, targets, reduction="none").sum(1)
        return sums * len(sums) / (targets != -100).sum()

    class Task(Remembering, finetune_gpt2.LanguageModel):
        def on_fit_start(self):
            tasks.append(self)

    model = "distilbert/distilgpt2" if full_size else request.getfixturevalue("tiny_gpt2")
    tasks, passages = [], finetune_gpt2.paragraphs()[:16]
    monkeypatch.setattr(finetune_gpt2, "LanguageModel", Task)
    monkeypatch.setattr(finetune_gpt2, "paragraphs", lambda: passages)
    callback = finetune_gpt2.main(model, steps=6, precision=precision)
    assert triton_launches
    assert callback.last.uncovered == {}
    oracle.assert_close(callback.last.norms, tasks[0].last_norms(losses), rtol)
    table = read_samples("lightning_logs").sort_values("sample")
    assert table["sample"].tolist() == list(range(len(passages)))
    assert (set(table["visits"]), set(table["basis"])) == ({3}, {"loss"})
