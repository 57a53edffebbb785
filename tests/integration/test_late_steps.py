"""The demo and the GPT-2 example train on replayed plans, and match the oracle on a late step."""

import copy

import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from examples import finetune_gpt2
from lightning_pergrad import PerGradCallback
from lightning_pergrad.demo import Classifier, Digits
from lightning_pergrad.engine import history
from lightning_pergrad.plan.cache import PLANS
from lightning_pergrad.tracing.tracer import Tracer
from tests import oracle
from tests.test_examples import tiny_gpt2  # noqa: F401
from tests.training import trainer


class LastStep(L.Callback):
    """Notes what the oracle needs of the last step, and how much of it was analysed anew."""

    def __init__(self, monkeypatch):
        self.traced, follow = 0, Tracer.__torch_dispatch__

        def counted(*args, **kwargs):
            self.traced += 1
            return follow(*args, **kwargs)

        monkeypatch.setattr(Tracer, "__torch_dispatch__", counted)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.batch, self.weights = batch, copy.deepcopy(module.state_dict())
        self.traced, self.roles = 0, PLANS.roles_assigned
        torch.manual_seed(1)  # The oracle's seed, for the dropout.

    def assert_replayed_and_exact(self, last, twin, batch, losses):
        assert (PLANS.roles_assigned, last.uncovered) == (self.roles, {})
        assert self.traced <= 5  # Operators that hand a value to Python are traced on every step.
        twin.load_state_dict(self.weights)
        rows = oracle.flat(oracle.per_example(twin, batch, losses))
        oracle.assert_close(last.norms, rows.norm(dim=1))
        oracle.assert_close(last.variance, rows.var(0).sum())


def test_the_demo(monkeypatch):
    def losses(model, images, labels):
        return F.cross_entropy(model.head(model.features(images)), labels, reduction="none")

    callback, seen = PerGradCallback(strict=True), LastStep(monkeypatch)
    trainer([callback, seen], max_steps=20, log_every_n_steps=50).fit(Classifier(), Digits(wrong_labels=50))
    seen.assert_replayed_and_exact(callback.last, Classifier(), seen.batch, losses)


def test_gpt2_on_batches_of_changing_length(tiny_gpt2, monkeypatch):  # noqa: F811
    def terms(module, tokens, mask, labels):
        logits = module.model(tokens, attention_mask=mask).logits[:, :-1]
        return F.cross_entropy(logits.mT, labels[:, 1:], reduction="none").sum(1) * len(tokens) / mask[:, 1:].sum()

    def padded(length):
        tokens, mask = (
            torch.randint(400, (4, length)),
            (torch.arange(length) < length - torch.arange(4)[:, None]).long(),
        )
        return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}

    callback, seen = PerGradCallback(strict=True), LastStep(monkeypatch)
    batches = DataLoader([padded(length) for length in [9, 12, 10] * 7], None)
    trainer([callback, seen], log_every_n_steps=50).fit(finetune_gpt2.LanguageModel(tiny_gpt2), batches)
    twin = finetune_gpt2.LanguageModel(tiny_gpt2)
    seen.assert_replayed_and_exact(callback.last, twin, tuple(seen.batch.values()), terms)


def test_a_settled_run_does_not_search_the_model_for_hooks(monkeypatch):
    searches = []
    monkeypatch.setattr(history, "find_grad_hooks", lambda _: searches.append(1) or history.GradHooks.NONE)
    trainer([PerGradCallback(strict=True)], max_steps=12, log_every_n_steps=50).fit(Classifier(), Digits())
    assert 0 < len(searches) <= 3
