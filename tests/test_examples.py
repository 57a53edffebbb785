from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from tokenizers import ByteLevelBPETokenizer
from torch.utils.data import DataLoader

from examples import cnn, finetune_gpt2, finetune_lora, graph_classifier, mixture, plain_loop, wgan_gp
from lightning_pergrad import PerGradCallback
from tests import oracle
from tests.tables import csv_rows
from tests.training import trainer

pytestmark = pytest.mark.filterwarnings("error:pergrad. could not")


@pytest.fixture
def tiny_gpt2(tmp_path):
    words = ByteLevelBPETokenizer()
    words.train_from_iterator(finetune_gpt2.paragraphs(), 400, special_tokens=["<end>"], show_progress=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words._tokenizer, eos_token="<end>").save_pretrained(tmp_path)
    config = transformers.GPT2Config(vocab_size=400, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    return str(tmp_path)


def assert_measured(measurement, size):
    assert measurement.norms.shape == (size,)
    assert measurement.variance > 0
    assert measurement.uncovered == {}


@pytest.mark.parametrize("example", [cnn, plain_loop])
def test_an_example_on_digits(example):
    last = example.main(steps=12).last
    assert_measured(last, 64)
    assert len(last.sample_ids) == 64


def test_the_wgan_example():
    critic, generator = wgan_gp.main(steps=6).by_optimizer.values()
    assert_measured(critic, 64)
    assert_measured(generator, 64)


def test_the_gpt2_example(tiny_gpt2):
    last = finetune_gpt2.main(tiny_gpt2, steps=6).last
    assert_measured(last, 8)
    assert len(last.sample_ids) == 8


def test_the_lora_example_measures_each_document_apart(tiny_gpt2):
    last = finetune_lora.main(tiny_gpt2, steps=7).last
    assert_measured(last, 8)
    assert len(set(last.sample_ids.tolist())) == 8
    assert [why for why in last.coupled if "mean over targets" not in why] == []


def test_the_mixture_example_counts_each_source(tiny_gpt2, monkeypatch):
    monkeypatch.setattr(mixture, "DataLoader", lambda rows, *_, **__: DataLoader(rows, 1))  # Its words are longer here.
    groups = mixture.main(tiny_gpt2, steps=2).groups()
    assert (set(groups.group), groups.examples.sum()) == (set(mixture.SHARES), 32)


def test_the_sft_example_drops_the_rows_that_it_names_and_those_that_trl_left_out(tiny_gpt2):
    from examples import clean_sft_data

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_gpt2)
    turns = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    tokenizer.chat_template = turns + "{% if add_generation_prompt %}a:{% endif %}"
    tokenizer.save_pretrained(tiny_gpt2)
    dataset, samples, cleaned = clean_sft_data.main(tiny_gpt2, rows=80)
    assert [dataset[row]["fault"] for row in samples.query("cause == 'empty'")["sample"].tolist()] == ["empty"]
    assert {"empty", "repeated", "too long"}.isdisjoint(cleaned["fault"])


def test_the_graph_example_finds_its_wrong_labels():
    assert_measured(graph_classifier.main(epochs=4).last, 32)
    rows = list(csv_rows(next(Path().rglob("samples.csv"))))
    assert sorted(int(row["sample"]) for row in rows[:3]) == graph_classifier.MISLABELLED


def test_gpt2_with_padding_and_its_own_mean_over_tokens_matches_the_oracle(tiny_gpt2):
    class Seeded(finetune_gpt2.LanguageModel):
        def training_step(self, batch):
            torch.manual_seed(1)
            return super().training_step(batch)

    def terms(model, tokens, mask, labels):
        each = F.cross_entropy(model(tokens, attention_mask=mask).logits[:, :-1].mT, labels[:, 1:], reduction="none")
        return each.sum(1) * len(tokens) / mask[:, 1:].sum()

    tokens, mask = torch.randint(400, (5, 5)), (torch.arange(5) < torch.tensor([[5], [2], [4], [5], [3]])).long()
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}
    rows = oracle.flat(oracle.per_example(Seeded(tiny_gpt2).model, tuple(batch.values()), terms))
    trainer([callback := PerGradCallback(strict=True)]).fit(Seeded(tiny_gpt2), DataLoader([batch], None))
    oracle.assert_close(callback.last.norms, rows.norm(dim=1))
    oracle.assert_close(callback.last.variance, rows.var(0).sum())
    assert "mean over targets" in callback.last.coupled[0]
