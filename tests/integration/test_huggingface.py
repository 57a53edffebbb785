import contextlib
import copy
import csv
import inspect
import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from lightning_pergrad import PerGradCallback, read_samples
from lightning_pergrad.integration.training import Training
from lightning_pergrad.output import formats, stored
from lightning_pergrad.output.verdict import verdict
from tests import oracle
from tests.tables import csv_rows
from tests.training import hooks_on, scalars

transformers = pytest.importorskip("transformers")
from lightning_pergrad.huggingface import PerGradTrainerCallback  # noqa: E402

SIZES = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def language_model():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def classifier(dropout=0.0):
    torch.manual_seed(0)
    config = transformers.BertConfig(**SIZES, hidden_dropout_prob=dropout, attention_probs_dropout_prob=0)
    return transformers.BertForSequenceClassification(config)


def texts(count=11):
    """Each begins with its own index plus 1."""
    generator = torch.Generator().manual_seed(0)
    rows = (
        [index + 1, *torch.randint(1, 32, (2 + index % 4,), generator=generator).tolist()] for index in range(count)
    )
    return [{"input_ids": row} for row in rows]


def padded(items):
    rows = [torch.tensor(item["input_ids"]) for item in items]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": tokens.masked_fill(tokens == 0, -100)}


def with_classes(items):
    return (batch := padded(items)) | {"labels": batch["input_ids"][:, 1] % 2}


class Recording(transformers.Trainer):
    """Remembers each step's weights and samples."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.plain, self.weights, self.batches = copy.deepcopy(self.model), {}, defaultdict(list)

    def training_step(self, model, inputs, num_items_in_batch=None):
        self.weights[step := self.state.global_step + 1] = copy.deepcopy(self.model.state_dict())
        self.batches[step].append((inputs["input_ids"][:, 0] - 1).tolist())
        return super().training_step(model, inputs, num_items_in_batch)

    def gradients(self, step, samples):
        """Of each sample alone, with its loss summed over its targets, and the number of those."""
        self.plain.load_state_dict(self.weights[step])
        rows, counts, self.loss = [], [], 0
        for sample in samples:
            alone = self.data_collator([texts(32)[sample]])
            logits, labels = self.plain(alone["input_ids"]).logits[0], alone["labels"][0]
            loss = F.cross_entropy(*((logits[:-1], labels[1:]) if labels.ndim else (logits, labels)), reduction="sum")
            self.loss += loss.item()
            trained = [p for p in self.plain.parameters() if p.requires_grad]
            rows.append(torch.cat([g.flatten() for g in torch.autograd.grad(loss, trained)]).double())
            counts.append(len(labels) - 1 if labels.ndim else 1)
        return torch.stack(rows), sum(counts)


class Steps(transformers.TrainerCallback):
    def __init__(self, callback):
        self.callback, self.seen = callback, {}

    def on_step_end(self, args, state, control, **kwargs):
        self.seen[state.global_step] = self.callback.last


def make(callbacks, model=None, collate=padded, data=None, kind=Recording, **options):
    defaults = {"per_device_train_batch_size": 3, "num_train_epochs": 1, "logging_steps": 1, "save_strategy": "no"}
    quiet = {"output_dir": "out", "use_cpu": True, "disable_tqdm": True, "report_to": "none", "learning_rate": 0.01}
    args = transformers.TrainingArguments(**defaults | quiet | options)
    return kind(model or language_model(), args, collate, data or texts(), callbacks=callbacks)


def train(settings=None, resume=None, **options):
    callback = PerGradTrainerCallback(strict=True, **settings or {})
    trainer = make([callback, steps := Steps(callback)], **options)
    trainer.train(resume)
    assert steps.seen
    return trainer, steps.seen, callback


def assert_means_over_tokens(trainer, seen):
    for step, last in seen.items():
        samples = last.sample_ids.tolist()
        rows, tokens = trainer.gradients(step, samples)
        rows *= len(rows) / tokens
        assert (last.step, last.uncovered) == (step, {})
        assert ["mean over targets" in why for why in last.coupled] == [True]
        assert last.losses.mean().item() == pytest.approx(trainer.loss / tokens, rel=1e-4)
        oracle.assert_close(last.norms, rows.norm(dim=1), 1e-4)
        oracle.assert_close(last.variance, rows.var(0).sum(), 1e-3)


def assert_ids(trainer, seen):
    want = {step: [sample for batch in batches for sample in batch] for step, batches in trainer.batches.items()}
    assert {step: last.sample_ids.tolist() for step, last in seen.items()} == want


def table(folder="out/pergrad"):
    return list(csv_rows(Path(folder, formats.SAMPLES)))


@pytest.mark.parametrize(
    "options",
    [
        {"per_device_train_batch_size": 6},
        {"gradient_accumulation_steps": 2, "num_train_epochs": 2, "max_grad_norm": 0.01},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 6},
        {"gradient_accumulation_steps": 2, "dataloader_num_workers": 1},
    ],
    ids=["whole", "accumulated and clipped", "one by one", "a worker"],
)
def test_a_language_models_norms_and_ids_are_exact_however_a_step_is_split(options):
    trainer, seen, _ = train(**options)
    assert_ids(trainer, seen)
    assert_means_over_tokens(trainer, seen)
    assert {row["visits"] for row in table()} == {str(options.get("num_train_epochs", 1))}


@pytest.mark.parametrize("takes_count", [False, True], ids=["divided by the Trainer", "ignores the count"])
def test_a_classifiers_norms_are_those_of_each_sample_alone(takes_count):
    model = classifier()
    model.accepts_loss_kwargs = takes_count
    trainer, seen, _ = train(model=model, collate=with_classes, gradient_accumulation_steps=2)
    assert_ids(trainer, seen)
    for step, last in seen.items():
        rows, _ = trainer.gradients(step, last.sample_ids.tolist())
        weights = torch.cat([torch.full((len(batch),), 1 / len(batch)) for batch in trainer.batches[step]])
        oracle.assert_close(last.norms, rows.norm(dim=1), 1e-4)
        oracle.assert_close(last.variance, oracle.weighted_variance(rows, weights), 1e-3)


def test_training_is_the_same_to_the_bit_and_nothing_is_left():
    found = []
    for callbacks in ([], [PerGradTrainerCallback(strict=True)]):
        trainer = make(callbacks, classifier(0.3), with_classes, gradient_accumulation_steps=2, num_train_epochs=2)
        trainer.train()
        entries = [(entry["step"], entry.get("loss")) for entry in trainer.state.log_history]
        found.append((trainer.batches, entries, torch.get_rng_state().tolist(), str(vars(trainer).keys())))
        found[-1] += ([p.tolist() for p in trainer.model.parameters()],)
    assert found[0] == found[1]
    assert not hooks_on(trainer.model)
    assert "backward" not in vars(trainer.accelerator)


def test_a_resumed_training_keeps_its_ids_and_continues_its_statistics():
    options = {"num_train_epochs": 3, "save_strategy": "steps", "save_steps": 5}
    whole = train(**options)[2].noise_scales(), table()
    trainer, seen, callback = train(resume="out/checkpoint-5", **options)
    assert_ids(trainer, seen)
    assert (min(seen), callback.noise_scales()[""]) == (6, pytest.approx(whole[0][""], rel=1e-4, nan_ok=True))
    assert [(row["sample"], row["visits"]) for row in table()] == [(row["sample"], "3") for row in whole[1]]
    assert [line["step"] for line in stored.read_history(Path("out/pergrad")).lines[0]] == list(range(1, 13))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(texts())


def test_a_streams_samples_have_the_same_ids_each_time_round():
    trainer, seen, _ = train(data=Stream(), max_steps=8)
    pairs = {
        pair
        for step in seen
        for pair in zip(trainer.batches[step][0], list(map(str, seen[step].sample_ids)), strict=True)
    }
    assert len(pairs) == len(dict(pairs)) == len(table()) == 11


def test_batches_that_a_trainer_reorders_get_no_ids():
    class Flipping(Recording):
        def get_batch_samples(self, *arguments):
            batches, count = super().get_batch_samples(*arguments)
            for batch in batches:
                batch.update({key: value.flip(0) for key, value in batch.items()})
            return batches, count

    assert [last.sample_ids for last in train(kind=Flipping)[1].values()] == [None] * 4


def test_scalars_are_beside_the_trainers_own_and_on_its_axis():
    trainer, seen, _ = train(report_to="tensorboard", logging_steps=2, data=texts(15))
    (folder,) = Path("out/runs").iterdir()
    want = {step: pytest.approx(float(seen[step].variance)) for step in (2, 4, 5)}
    assert (scalars("pergrad/variance", folder), list(scalars("train/loss", folder))) == (want, [2, 4])
    assert {entry["step"]: entry["pergrad/variance"] for entry in trainer.state.log_history} == want
    assert (len(list(folder.glob("events.*"))), len(table(folder / "pergrad"))) == (1, 15)


def test_wandb_and_mlflow_get_the_scalars_and_the_suspects(wandb, mlflow):
    _, seen, _ = train(report_to=["wandb", "mlflow"], logging_steps=3)
    ids, run, variance = [row["sample"] for row in table()], wandb.run, pytest.approx(float(seen[4].variance))
    assert run.summary["train/pergrad/variance"] == variance
    wandb.finish()
    (path,) = Path(run.dir).rglob("suspects*.table.json")
    assert [str(row[0]) for row in json.loads(path.read_text())["data"]] == ids
    (run,) = (client := mlflow.MlflowClient()).search_runs(["0"])
    assert (run.data.metrics["pergrad/variance"], mlflow.active_run()) == (variance, None)
    with open(client.download_artifacts(run.info.run_id, "pergrad/suspects.csv"), newline="") as file:
        assert [row["sample"] for row in csv.DictReader(file)] == ids


class Words:
    vocab_size = 32

    def decode(self, ids, **_):
        return "".join(f" w{int(token)}" for token in ids)


def test_the_table_is_a_frame_with_every_samples_text_from_the_trainers_tokenizer():
    trainer = make([callback := PerGradTrainerCallback(strict=True)], logging_steps=100)
    trainer.processing_class = Words()
    trainer.train()
    shown = dict(callback.samples()[["sample", "preview"]].values)
    assert {key: text.split() for key, text in shown.items()} == {
        index: [f"w{token}" for token in item["input_ids"]] for index, item in enumerate(texts())
    }


def test_a_step_that_is_not_finite_is_skipped():
    class Spoiled(Recording):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * (torch.nan if self.state.global_step == 1 else 1)

    weights = train({"skip": "nonfinite"}, kind=Spoiled)[0].weights
    moved = [not torch.equal(*(weights[step + k]["lm_head.weight"] for k in (0, 1))) for step in (1, 2, 3)]
    assert (moved, bool(weights[4]["lm_head.weight"].isfinite().all())) == ([True, False, True], True)


def test_several_callbacks_split_a_model():
    head, rest = (PerGradTrainerCallback(strict=True, **{key: "lm_head"}) for key in ("include", "exclude"))
    trainer = make([head, rest], gradient_accumulation_steps=2)
    trainer.train()
    rows, tokens = trainer.gradients(2, head.last.sample_ids.tolist())
    oracle.assert_close(head.last.norms.hypot(rest.last.norms), rows.norm(dim=1) * len(rows) / tokens, 1e-4)
    assert [len(table(f"out/pergrad_{name}")) for name in ("lm_head", "without_lm_head")] == [11, 11]
    assert "training_step" not in vars(trainer)


def test_the_users_exception_passes_and_what_was_measured_is_written():
    class Failing(Recording):
        def compute_loss(self, *args, **kwargs):
            if self.state.global_step == 2:
                raise ArithmeticError("theirs")
            return super().compute_loss(*args, **kwargs)

    trainer = make([PerGradTrainerCallback()], kind=Failing, logging_steps=100)
    with pytest.raises(ArithmeticError, match="theirs"):
        trainer.train()
    assert (len(table()), hooks_on(trainer.model), "compute_loss" in vars(trainer)) == (6, [], False)


def test_measuring_goes_on_after_an_error_that_the_trainer_itself_catches():
    class Forgiving(Recording):
        def compute_loss(self, *args, **kwargs):
            if self.state.global_step == 1:
                raise MemoryError
            return super().compute_loss(*args, **kwargs)

        def training_step(self, *args):
            with contextlib.suppress(MemoryError):
                return super().training_step(*args)
            return torch.zeros(())

    trainer, seen, _ = train(kind=Forgiving)
    assert_means_over_tokens(trainer, {step: seen[step] for step in (3, 4)})


def test_an_error_of_ours_gives_a_warning_and_one_of_the_users_functions_passes(monkeypatch):
    def fail(*_):
        raise ArithmeticError("theirs")

    with pytest.raises(ArithmeticError, match="theirs"):
        make([PerGradTrainerCallback(sample_id=fail)]).train()
    monkeypatch.setattr(Training, "_compute", fail)
    with pytest.warns(UserWarning, match="could not measure a step"):
        assert make([PerGradTrainerCallback()]).train().training_loss == make([]).train().training_loss


def test_previews_stay_out_of_what_is_pushed_to_the_hub():
    trainer = make([PerGradTrainerCallback(strict=True)])
    trainer.args.push_to_hub, trainer.push_in_progress = True, None
    trainer.train()
    assert (os.listdir("out"), len(table("out/_logs/pergrad"))) == (["_logs"], 11)
    assert 'ignore_patterns=["_*"' in inspect.getsource(transformers.Trainer.push_to_hub)


@pytest.mark.parametrize("log_dir", [None, "out/mine"])
@pytest.mark.parametrize("report_to", ["none", "tensorboard"])
def test_nothing_that_a_trainer_would_upload_has_previews_and_a_resumed_run_keeps_them(report_to, log_dir, capsys):
    def preview(example):
        return f"secret {example['input_ids'][0] - 1}"

    options = {"report_to": report_to, "save_strategy": "steps", "save_steps": 1}
    train({"preview": preview, "log_dir": log_dir}, **options)
    holding = [path for path in Path("out").rglob("*.*") if path.is_file() and b"secret" in path.read_bytes()]
    assert {path.parts[1] for path in holding} == {"_pergrad"}
    assert f"kept in {holding[0].parent};" in capsys.readouterr().out.partition("pergrad:")[2].splitlines()[0]
    assert set(read_samples(log_dir or "out")["preview"]) == {f"secret {index}" for index in range(11)}
    last = max(Path("out").glob("checkpoint-*"))
    resumed = PerGradTrainerCallback("elsewhere", strict=True)
    make([resumed], **options).train(str(last))
    assert resumed.samples()["preview"].str.startswith("secret").sum() == 11


def test_advice_names_the_trainers_own_argument():
    train(data=texts(30))
    line = stored.read_history(Path("out/pergrad")).lines[0][-1]
    advice = str(verdict([line | {"noise": [300, 250, 370]}]))
    assert "gradient_accumulation_steps=" in advice
    assert "accumulate_grad_batches" not in advice


def test_it_takes_the_settings_of_the_lightning_callback_and_checks_them_at_once():
    defaults = {name: each.default for name, each in inspect.signature(PerGradCallback).parameters.items()}
    assert (
        PerGradTrainerCallback(**defaults)._settings
        == PerGradTrainerCallback()._settings
        == PerGradCallback()._settings
    )
    with pytest.raises(TypeError, match="no argument 'every_n_step'"):
        PerGradTrainerCallback(every_n_step=2)
    with pytest.raises(ValueError, match="every_n_steps must be"):
        PerGradTrainerCallback(every_n_steps=0)


def test_two_processes_measure_one_step_together():
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([*launch, "-m", __name__], check=True, timeout=300, env=environment)
    assert [row["visits"] for row in table()] == ["1"] * 16


if __name__ == "__main__":
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "ddp_backend": "gloo"}
    trainer, seen, _ = train(data=texts(16), **options)
    assert [len(last.norms) for last in seen.values()] == [8, 8]
    assert_means_over_tokens(trainer, seen)
    (model := classifier()).accepts_loss_kwargs = True  # It ignores the count.
    options |= {"output_dir": "other", "average_tokens_across_devices": False}
    trainer, seen, _ = train(model=model, collate=with_classes, data=texts(16), **options)
    oracle.assert_close(seen[2].norms, trainer.gradients(2, seen[2].sample_ids.tolist())[0].norm(dim=1), 1e-4)
