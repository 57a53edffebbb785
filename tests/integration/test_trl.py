import pytest
import torch
import torch.nn.functional as F

from tests.integration.language import QUIET, Measured, ids_of, llama, log_probs, norm_of, tokenizer, words

# isort: split
import transformers
import trl
from datasets import Dataset

from lightning_pergrad import explain
from lightning_pergrad.cli.listing import print_samples
from lightning_pergrad.samples.evidence import Examiner

TOKENIZER = tokenizer()


def tokens(text):
    return TOKENIZER(text)["input_ids"]


def answers(count=10):
    """Row 1's prompt is longer than 16 tokens."""
    prompts = [words(*[9] * 20) if row == 1 else words(row, *range(50, 51 + row % 3)) for row in range(count)]
    return Dataset.from_list(
        [
            {"prompt": prompt, "completion": " " + words(*range(100 + row, 101 + row + row % 4)), "id": f"row {row}"}
            for row, prompt in enumerate(prompts)
        ]
    )


def preferences(count=7):
    return answers(count).rename_column("completion", "chosen").add_column("rejected", [" w3 w4"] * count)


def sft(data, callbacks, **options):
    config = trl.SFTConfig(**QUIET | {"max_length": 16} | options)
    return trl.SFTTrainer(llama(), config, train_dataset=data, processing_class=TOKENIZER, callbacks=callbacks)


def assert_rows_of(data, callback, model, row_of=lambda sample: sample):
    """Each id's norm is that of the row that it names, under a mean over the step's answer tokens."""
    for step in callback.steps:
        rows = [data[row_of(sample)] for sample in ids_of(step)]
        texts = [(tokens(row["prompt"]), tokens(row["completion"] + " <eos>")) for row in rows]
        texts = [(prompt[:16], answer[: max(16 - len(prompt), 0)]) for prompt, answer in texts]
        mean_length = sum(len(answer) for _, answer in texts) / len(texts)
        norms = [norm_of(log_probs(model, *text).sum() / mean_length, model) for text in texts]
        assert step.norms.tolist() == pytest.approx(norms, rel=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle_dataset": True},
        {"packing": True, "shuffle_dataset": True, "per_device_train_batch_size": 2},
        {"packing": True, "pad_to_multiple_of": 2, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2},
    ],
    ids=["filtered and shuffled", "packed", "packed and padded"],
)
def test_ids_name_the_rows_that_were_passed(options):
    data = answers(12).shuffle(0).select([0, 2, 3, 4, 5, 6, 7, 9, 10, 11])
    trainer = sft(data, None, **options)
    trainer.add_callback(callback := Measured())
    trainer.train()
    assert_rows_of(data, callback, trainer.model)
    kept = [row for row in range(len(data)) if options.get("packing") or data[row]["id"] != "row 1"]
    assert sorted(sample for step in callback.steps for sample in ids_of(step)) == kept


@pytest.mark.parametrize("options", [{}, {"packing": True}], ids=["padded", "packed"])
def test_sample_id_names_a_column_that_the_trainer_removes(options):
    trainer = sft(data := answers(), [callback := Measured(sample_id="id")], **options)
    trainer.train()
    assert_rows_of(data, callback, trainer.model, data["id"][:].index)


def test_padding_free_batches_need_no_argument():
    data = answers().select([0, *range(2, 10)])
    trainer = sft(data, [callback := Measured()], padding_free=True, max_length=None)
    trainer.train()
    assert_rows_of(data, callback, trainer.model)


def test_a_packed_stream_is_measured_by_document():
    trainer = sft(answers(4).to_iterable_dataset(), [callback := Measured()], packing=True, max_steps=1)
    trainer.train()
    assert len(set(ids_of(callback.last))) == len(callback.last.norms) == 4


def test_the_parts_of_a_split_row_have_its_id():
    trainer = sft(answers(4), [callback := Measured()], packing=True, packing_strategy="bfd_split")
    trainer.train()
    assert sorted(ids_of(callback.last)) == [0, 1, 1, 2, 3]


@pytest.mark.parametrize("is_wrapped", [True, False], ids=["wrapped", "replaced"])
def test_rows_that_cannot_be_followed_get_ids_that_are_no_row_numbers(is_wrapped):
    options = {"packing": True, "packing_strategy": "wrapped"} if is_wrapped else {}
    trainer = sft(answers(5), [callback := Measured()], **options)
    if not is_wrapped:
        trainer.train_dataset = trainer.train_dataset.select([2, 0])
    with pytest.warns(UserWarning, match="could not be followed back"):
        trainer.train()
    assert sorted(ids_of(callback.last)) == [f"train_dataset[{row}]" for row in range(len(trainer.train_dataset))]


def test_watching_changes_no_dataset_and_no_weight(monkeypatch):
    watched = sft(answers(), [Measured()], packing=True, shuffle_dataset=True, learning_rate=0.01)
    watched.train()
    for name in ("map", "filter", "shuffle", "with_format", "select_columns", "remove_columns"):
        monkeypatch.setattr(Dataset, name, getattr(Dataset, name).__wrapped__)
    plain = sft(answers(), None, packing=True, shuffle_dataset=True, learning_rate=0.01)
    plain.train()
    assert plain.train_dataset[:] == watched.train_dataset[:]
    torch.testing.assert_close(plain.model.state_dict(), watched.model.state_dict())


def test_a_plain_trainer_measures_the_documents_of_a_flattening_collator():
    rows = [{"input_ids": list(range(3 + row, 6 + 2 * row)), "key": 100 - row} for row in range(4)]
    model, collate = llama(use_cache=False), transformers.DataCollatorWithFlattening()
    args, callback = transformers.TrainingArguments(**QUIET), Measured(sample_id="key")
    transformers.Trainer(model, args, collate, Dataset.from_list(rows), callbacks=[callback]).train()
    texts = [rows[100 - key]["input_ids"] for key in ids_of(callback.last)]
    norms = [norm_of(log_probs(model, text[:1], text[1:]).sum() / 3.5, model) for text in texts]
    assert callback.last.norms.tolist() == pytest.approx(norms, rel=1e-3)


def margin(model, row):
    chosen, rejected = (
        log_probs(model, tokens(row["prompt"]), tokens(row[key] + " <eos>")).sum() for key in ("chosen", "rejected")
    )
    return chosen - rejected


@pytest.mark.parametrize("precomputed", [False, True])
def test_a_preference_pair_is_one_example(precomputed):
    data, model, reference, callback = preferences(), llama(), llama(seed=1), Measured()
    config = trl.DPOConfig(**QUIET, max_length=16, precompute_ref_log_probs=precomputed)
    trl.DPOTrainer(
        model, reference, config, train_dataset=data, processing_class=TOKENIZER, callbacks=[callback]
    ).train()
    assert sorted(sample for step in callback.steps for sample in ids_of(step)) == [0, 2, 3, 4, 5, 6]
    for step in callback.steps:
        rows = [data[sample] for sample in ids_of(step)]
        losses = [-F.logsigmoid(0.1 * (margin(model, row) - margin(reference, row).detach())) for row in rows]
        assert not step.coupled
        assert step.losses.tolist() == pytest.approx([loss.item() for loss in losses], rel=1e-3)
        assert step.norms.tolist() == pytest.approx([norm_of(loss, model) for loss in losses], rel=1e-3)


def test_a_reward_models_pair_is_one_example():
    data, callback = preferences().add_column("margin", [0.1 * row for row in range(7)]), Measured()
    model, config = (
        llama(transformers.LlamaForSequenceClassification, num_labels=1),
        trl.RewardConfig(**QUIET, max_length=16),
    )
    trl.RewardTrainer(model, config, train_dataset=data, processing_class=TOKENIZER, callbacks=[callback]).train()

    def loss(row):
        texts = (tokens(f"{row['prompt']}{row[key]} <eos>") for key in ("chosen", "rejected"))
        chosen, rejected = (model(torch.tensor([text])).logits.sum() for text in texts)
        return -F.logsigmoid(chosen - rejected - row["margin"])

    for step in callback.steps:
        losses = [loss(data[sample]) for sample in ids_of(step)]
        assert step.losses.tolist() == pytest.approx([each.item() for each in losses], rel=1e-3)
        assert step.norms.tolist() == pytest.approx([norm_of(each, model) for each in losses], rel=1e-3)


@pytest.mark.parametrize("paired", [False, True])
def test_kto_names_the_rows_through_its_shuffle(paired):
    data = preferences(5) if paired else answers(9).add_column("label", [row % 2 == 0 for row in range(9)])
    model, callback, config = llama(), Measured(), trl.KTOConfig(**QUIET, max_length=16)
    trl.KTOTrainer(model, llama(), config, train_dataset=data, processing_class=TOKENIZER, callbacks=[callback]).train()
    found = sorted(each for step in callback.steps for each in zip(ids_of(step), step.norms.tolist(), strict=True))
    expected = []
    for sample, row in enumerate(data):
        for key in ("chosen", "rejected") if paired else ("completion",):
            # The policy is the reference, where the slope of the loss is a quarter of beta.
            loss = log_probs(model, tokens(row["prompt"]), tokens(row[key] + " <eos>")).sum() * 0.1 / 4
            expected += [(sample, norm_of(loss, model))] * (sample != 1)
    torch.testing.assert_close(torch.tensor(found), torch.tensor(sorted(expected)), rtol=1e-3, atol=0)
    for sample, preview in callback.previews().items():
        row = data[sample]
        assert preview in [f"{row['prompt']}{row.get(key)} <eos>" for key in ("completion", "chosen", "rejected")]


class NotingGRPO(trl.GRPOTrainer):
    def _compute_loss(self, model, inputs):
        self.noted = [*getattr(self, "noted", []), inputs]
        return super()._compute_loss(model, inputs)


def grpo(callbacks, kind=NotingGRPO, **options):
    data = Dataset.from_list([{"prompt": words(row, 60), "key": 10 * row} for row in range(4)])
    config = trl.GRPOConfig(**QUIET | options, num_generations=2, max_completion_length=3, loss_type="grpo")

    def reward(completion_ids, **_):
        return [float(sum(ids)) for ids in completion_ids]

    trainer = kind(llama(), reward, config, train_dataset=data, processing_class=tokenizer(), callbacks=callbacks)
    trainer.train()
    return trainer


@pytest.mark.parametrize(
    ("options", "column"),
    [({"gradient_accumulation_steps": 2}, None), ({"steps_per_generation": 2, "num_iterations": 2}, "key")],
    ids=["accumulated", "generated ahead and used twice"],
)
def test_a_completions_norm_goes_to_its_own_prompt(options, column):
    trainer = grpo([callback := Measured(sample_id=column)], **options)
    ids, norms, texts = [], [], set()
    for inputs in trainer.noted:
        assert "pergrad_prompts" not in inputs
        keys = ("prompt_ids", "completion_ids", "completion_mask", "advantages")
        for prompt, completion, mask, advantage in zip(*map(inputs.get, keys), strict=True):
            loss = advantage * log_probs(trainer.model, prompt.tolist(), completion[mask > 0].tolist()).mean()
            ids.append((prompt[0].item() - 3) * (10 if column else 1))
            norms.append(norm_of(loss, trainer.model))
            asked, said = (TOKENIZER.decode(each) for each in (prompt, completion[mask > 0]))
            texts.add((ids[-1], f"prompt: {asked}\ncompletion: {said}"))
    assert len(callback.previews()) == 4
    assert callback.previews().items() <= texts
    assert [sample for step in callback.steps for sample in ids_of(step)] == ids
    assert torch.cat([step.norms for step in callback.steps]).tolist() == pytest.approx(norms, rel=1e-3)


def test_grpo_samples_and_learns_the_same():
    plain, watched = (grpo(callbacks, learning_rate=0.01) for callbacks in (None, [Measured()]))
    torch.testing.assert_close(plain.noted, watched.noted)
    torch.testing.assert_close(plain.model.state_dict(), watched.model.state_dict())


def test_completions_that_a_subclass_makes_get_no_ids():
    class Reversing(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            return super()._generate_and_score_completions(inputs[::-1])

    grpo([callback := Measured()], Reversing, max_steps=1)
    assert callback.last.sample_ids is None
    assert len(callback.last.norms) == 4


def chat(role, *numbers):
    return [{"role": role, "content": words(*numbers)}]


def questions(count=6):
    return [chat("system", *range(20, 40)) + chat("user", row, 60) for row in range(count)]


@pytest.mark.parametrize("options", [{}, {"packing": True}], ids=["padded", "packed"])
def test_previews_read_as_conversations(options, capsys):
    data = Dataset.from_list(
        [{"messages": asked + chat("assistant", 100 + k, 7)} for k, asked in enumerate(questions())]
    )
    sft(data, [callback := Measured()], max_length=80, **options).train()
    assert callback.previews() == {k: f"user: w{k} w60\nassistant: w{100 + k} w7" for k in range(6)}
    print_samples(["out"])
    assert "w5 w60 → w105 w7" in capsys.readouterr().out


def test_samples_that_were_not_kept_are_read_from_their_own_rows(monkeypatch):
    monkeypatch.setattr(Examiner, "keep", lambda *_: None)
    sft(data := answers(), [callback := Measured(sample_id="id")], packing=True, max_length=32).train()
    assert callback.previews() == {row["id"]: f"{row['prompt']}{row['completion']} <eos>" for row in data}


@pytest.mark.parametrize("is_reward", [False, True], ids=["DPO", "reward"])
def test_a_pairs_preview_labels_its_answers(is_reward):
    rows = [
        {"prompt": asked, "chosen": chat("assistant", 7, 8), "rejected": chat("assistant", 7, 9)}
        for asked in questions()
    ]
    given = {
        "train_dataset": Dataset.from_list(rows),
        "processing_class": TOKENIZER,
        "callbacks": [callback := Measured()],
    }
    if is_reward:
        model = llama(transformers.LlamaForSequenceClassification, num_labels=1)
        trl.RewardTrainer(model, trl.RewardConfig(**QUIET), **given).train()
    else:
        trl.DPOTrainer(llama(), llama(), trl.DPOConfig(**QUIET), **given).train()
    assert callback.previews() == {k: f"user: w{k} w60\nchosen: w7 w8\nrejected: w7 w9" for k in range(6)}


@pytest.mark.parametrize("options", [{"shuffle_dataset": True}, {"packing": True}], ids=["filtered", "packed"])
def test_groups_and_explanations_go_by_the_rows_that_were_passed(options):
    data = answers(12).add_column("source", ["even", "odd"] * 6)
    trainer = sft(data, [callback := Measured(group="source")], **options)
    trainer.train()
    table = callback.samples()
    assert table.group.tolist() == [data[row]["source"] for row in table["sample"].tolist()]
    found = explain(trainer, data, [data[7]], group="source", progress=False)
    top = found.top(0).iloc[0]
    assert (top["sample"], top["group"], top["similarity"]) == (7, "odd", pytest.approx(1, abs=1e-3))


@pytest.mark.parametrize("kind", ["DPO", "Reward"])
def test_a_swapped_preference_is_named(kind):
    rows = [{"prompt": words(row % 50), "chosen": " w101 w102", "rejected": " w103 w104"} for row in range(160)]
    rows[100] |= {"chosen": " w103 w104", "rejected": " w101 w102"}
    config = getattr(trl, f"{kind}Config")(**QUIET | {"learning_rate": 0.02, "train_sampling_strategy": "sequential"})
    models = {"model": llama(), "ref_model": llama()}
    if kind == "Reward":
        models = {"model": llama(transformers.LlamaForSequenceClassification, num_labels=1)}
    more = {
        "train_dataset": Dataset.from_list(rows),
        "processing_class": TOKENIZER,
        "callbacks": [callback := Measured()],
    }
    getattr(trl, f"{kind}Trainer")(args=config, **models, **more).train()
    assert callback.samples().query("cause == 'swapped'")["sample"].tolist() == [100]
