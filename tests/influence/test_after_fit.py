"""`explain=` on the callbacks, `pergrad explain`, and what they write."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from lightning_pergrad import PerGradCallback, read_explanations
from lightning_pergrad.huggingface import PerGradTrainerCallback
from tests import oracle
from tests.cli.test_commands import pergrad  # noqa: F401
from tests.influence import dense
from tests.influence.test_explain import Module
from tests.influence.test_scores import classify, data, explain, loader
from tests.training import trainer

pytestmark = pytest.mark.filterwarnings("error:pergrad. could not")


def worst_of(module, queries, count):
    return F.cross_entropy(module.eval()(queries[0]), queries[1], reduction="none").topk(count).indices


def test_the_worst_validation_samples_are_explained_with_the_final_weights(capsys):
    module, samples, queries = Module(), data(12, 6), data(7, 6)
    halve = LambdaCallback(on_train_end=lambda _, module: module.net[0].weight.data.mul_(0.5))
    callback = PerGradCallback(explain=3, strict=True)
    fit = trainer([callback, halve])
    fit.fit(module, DataLoader(Subset(TensorDataset(*samples), range(11, 1, -1)), 4, True), loader(queries))
    found, worst = callback.explanation, worst_of(module, queries, 3)
    assert found.queries["sample"].tolist() == worst.tolist()
    want = dense.expected(module, classify, [x[2:].flip(0) for x in samples], [x[worst] for x in queries])
    dense.assert_scores(found, want)
    assert f"Hurt most by the training samples {want[1][0].argmin()}" in capsys.readouterr().out

    stored = read_explanations(".")
    oracle.assert_close(torch.tensor(stored["similarity"]), want[1][stored["query"], stored["sample"]], 1e-3)
    assert (len(stored), set(stored["sample"] + stored["base_index"])) == (30, {11})
    assert "on_train_end" not in vars(fit.strategy)
    assert pickle.loads(pickle.dumps(callback)).explanation is None


def test_a_fit_ends_the_same_with_and_without():
    def ending(count):
        torch.manual_seed(0)
        module, fit = Module(), trainer([PerGradCallback(explain=count, strict=True)])
        fit.fit(module, loader(data(8, 6), shuffle=True), loader(data(4, 6)))
        return repr([module.state_dict(), torch.rand(3), module.steps, module.training, fit.logged_metrics])

    assert ending(2) == ending(0)


class Endless(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        for number in range(10**9):
            yield {"x": self.samples[0][number % 20], "y": self.samples[1][number % 20], "id": number}


class OnDicts(Module):
    validation_step = None

    def training_step(self, batch):
        return classify(self, batch["x"], batch["y"])


def test_samples_that_training_never_reached_are_left_out():
    samples, callback = data(20, 6), PerGradCallback(explain=1, strict=True)
    trainer([callback], limit_train_batches=2).fit(Module(), loader(samples), loader(data(3, 6)))
    assert callback.explanation.sample_ids == list(range(8))

    callback = PerGradCallback(explain=1, sample_id="id", strict=True)
    queries = DataLoader([{"x": torch.ones(6), "y": 1, "id": 70}])
    trainer([callback], max_steps=3).fit(OnDicts(), DataLoader(Endless(samples), 4), queries)
    assert (callback.explanation.sample_ids, callback.explanation.queries["sample"][0]) == (list(range(12)), 70)


def test_what_is_in_the_way_is_said_when_training_begins():
    with pytest.raises(ValueError, match="explain must be at least 0"):
        PerGradCallback(explain=-1)
    fit = trainer([PerGradCallback(explain=2, strict=True)])
    with pytest.raises(ValueError, match="no validation data"):
        fit.fit(Module(), loader(data(8, 6)))
    assert fit.global_step == 0
    with pytest.warns(UserWarning, match="nothing will be explained: there is no validation data"):
        trainer([callback := PerGradCallback(explain=2)]).fit(Module(), loader(data(8, 6)))
    assert callback.explanation is None
    assert callback.last is not None


def test_a_failure_costs_one_warning_and_the_fit_ends_well():
    module = Module()
    module.validation_step = lambda *_: None
    fit = trainer([PerGradCallback(explain=2)])
    with pytest.warns(UserWarning, match="could not explain the worst validation samples.*as its target"):
        fit.fit(module, loader(data(8, 6)), loader(data(4, 6)[:1]))
    assert fit.state.finished


def test_a_transformers_trainer_and_the_words_that_count():
    config = transformers.GPT2Config(vocab_size=12, n_embd=4, n_layer=1, n_head=1, n_positions=6, eos_token_id=0)
    config.bos_token_id, model = 0, transformers.GPT2LMHeadModel(config)
    tokens = torch.randint(12, (11, 5))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    args = transformers.TrainingArguments(
        "out", num_train_epochs=1, per_device_train_batch_size=4, use_cpu=True, save_strategy="no", report_to=[]
    )
    callback = PerGradTrainerCallback(explain=2, strict=True)
    fit = transformers.Trainer(model, args, train_dataset=rows[:8], eval_dataset=rows[8:], callbacks=[callback])
    fit.train()

    def loss(row, times=1):
        return lambda: times * model.eval()(row[None], labels=row[None]).loss

    worst = torch.stack([loss(row)() for row in tokens[8:]]).topk(2).indices
    samples = dense.gradients(model, [loss(row, 4) for row in tokens[:8]])
    want = dense.scores(samples, dense.gradients(model, [loss(row) for row in tokens[8:][worst]]))
    dense.assert_scores(callback.explanation, want)
    dense.assert_scores(explain(fit, None, [rows[8 + at] for at in worst]), want)

    # The Trainer may upload all of its folder but what begins with an underscore.
    (path,) = Path("out").rglob("explained-previews.json")
    assert path.parts[1].startswith("_")
    words = json.loads(path.read_text())["words"][f"0 {want[1][0].argmax()}"]
    assert (len(words["text"]), words["part"][0], max(map(abs, words["part"][1:]))) == (5, None, 1)


def test_the_word_that_teaches_is_the_one_that_is_shaded():
    """Each token alone predicts the next, so only the position that has the query's pair can count for much."""
    model = torch.nn.Embedding(30, 30)
    tokens = torch.randperm(30).view(5, 6)

    def loss(model, x):
        return F.cross_entropy(model(x[:, :-1]).mT, x[:, 1:])

    found = explain(model, loader([tokens]), [tokens[3:4, 2:4]], loss=loss, log_dir="logs")
    words = json.loads(Path("logs/pergrad/explained-previews.json").read_text())["words"]["0 3"]
    assert found.top()["sample"][0] == 3
    assert words["text"][words["part"].index(1)].strip() == str(int(tokens[3, 3]))
    assert sorted(map(abs, words["part"][1:]))[-2] < 0.2


DIGITS = "--model", "lightning_pergrad.demo.Classifier", "--data", "lightning_pergrad.demo.Digits"


@pytest.mark.filterwarnings("ignore:.*no `validation_step`")
def test_the_command_gives_from_a_checkpoint_what_the_callback_gave(pergrad):  # noqa: F811
    options = "--data.held_out=1700", "--trainer.max_epochs=2", "--trainer.accelerator=cpu"
    assert pergrad("fit", *DIGITS, *options, "--pergrad.explain=2")[0] == 0
    assert pergrad("fit", *DIGITS, *options, "--trainer.max_epochs=1")[0] == 0  # A later run, which is not meant.
    want, run = read_explanations("."), Path("lightning_logs/version_0")
    (run / "pergrad/explanations.json").unlink()
    checkpoint = shutil.move(next(run.glob("checkpoints/*")), "moved.ckpt")
    command = "explain", "--config", run / "config.yaml"

    status, said = pergrad(*command, "--ckpt_path", checkpoint)
    assert (status, "explained the worst 2 of the validation samples by 97 training samples" in said) == (0, True)
    got = read_explanations(run)
    both = got.merge(want, on=["query_sample", "sample"])  # Samples that are tied may come in any order.
    assert len(both) > 0.9 * len(want)
    assert both["similarity_x"].tolist() == pytest.approx(both["similarity_y"].tolist(), abs=1e-4)
    assert sorted(path.name for path in run.parent.iterdir()) == ["version_0", "version_1"]

    Path("text.ckpt").write_text("hello")
    for arguments, message in [
        ((), "needs --ckpt_path"),
        (("--ckpt_path", "none.ckpt"), "none.ckpt could not be read"),
        (("--ckpt_path", "text.ckpt"), "text.ckpt could not be read"),
        (("--ckpt_path", checkpoint, "--model.width=2"), "does not fit the config's model"),
        (("--ckpt_path", checkpoint, "--data.held_out=0"), "there is no validation data"),
    ]:
        status, said = pergrad(*command, *arguments)
        assert (status, message in said) == (2, True), said
