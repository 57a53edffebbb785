import pytest
import torch
import torch.nn.functional as F

from tests.integration.language import QUIET, SIZES, Measured, ids_of, norm_of, tokenizer, words

# isort: split
st = pytest.importorskip("sentence_transformers")
import transformers  # noqa: E402
from datasets import Dataset, DatasetDict  # noqa: E402
from sentence_transformers.sentence_transformer import losses  # noqa: E402

from lightning_pergrad.backward.accumulator import NormAccumulator  # noqa: E402
from lightning_pergrad.huggingface import PerGradTrainerCallback  # noqa: E402

COLUMNS = ("anchor", "positive", "negative")


def encoder(dropout=0.0):
    torch.manual_seed(0)
    config = transformers.BertConfig(**SIZES, hidden_dropout_prob=dropout, attention_probs_dropout_prob=0)
    transformers.BertModel(config).save_pretrained("encoder")
    tokenizer(template=None).save_pretrained("encoder")
    return st.SentenceTransformer("encoder", device="cpu")


def texts(count=10, columns=2):
    def text(row, column):
        return words(5, *range(50 * column + row, 50 * column + row + 1 + (row + column) % 3))

    return Dataset.from_list([{COLUMNS[k]: text(row, k) for k in range(columns)} for row in range(count)])


def train(model, data, loss, callback, **options):
    args = st.SentenceTransformerTrainingArguments(**QUIET | {"per_device_train_batch_size": 5} | options)
    st.SentenceTransformerTrainer(model, args, data, loss=loss, callbacks=[callback] * bool(callback)).train()
    return callback


def shares(model, rows):
    """The norm of what reaches the weights through each row's own texts, under the summed contrastive loss."""
    embedded = [
        torch.cat([model(model.preprocess([text]))["sentence_embedding"] for text in each]) for each in rows.values()
    ]
    anchors, *others = (F.normalize(each) for each in embedded)
    loss = F.cross_entropy(20 * anchors @ torch.cat(others).T, torch.arange(len(anchors)), reduction="sum")
    grads = torch.autograd.grad(loss, embedded, retain_graph=True)
    own = sum((each * grad).sum(1) for each, grad in zip(embedded, grads, strict=True))
    return [norm_of(term, model) for term in own]


@pytest.mark.parametrize(
    ("pieces", "columns", "accumulation"),
    [(None, 2, 1), (1, 2, 1), (2, 3, 2)],
    ids=["uncached", "one by one", "triplets"],
)
def test_a_row_of_texts_is_one_example(pieces, columns, accumulation):
    model, data = encoder(), texts(10, columns)
    loss = losses.MultipleNegativesRankingLoss(model)
    if pieces:
        loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=pieces)
    callback = train(model, data, loss, Measured(), gradient_accumulation_steps=accumulation)
    for step in callback.steps:
        ids = ids_of(step)
        expected = [norm for start in range(0, len(ids), 5) for norm in shares(model, data[ids[start : start + 5]])]
        assert step.norms.tolist() == pytest.approx(expected, rel=2e-3)
        assert step.coupled
        assert step.variance.isfinite()
    assert callback.previews() == {k: "\n".join(map(": ".join, row.items())) for k, row in enumerate(data)}
    assert "embed_minibatch" not in vars(loss)


def test_a_cached_loss_learns_the_same_under_dropout():
    weights = []
    for callback in (None, Measured()):
        model = encoder(dropout=0.2)
        loss = losses.MatryoshkaLoss(model, losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2), [8, 4])
        train(model, texts(), loss, callback, learning_rate=0.01, optim="sgd")
        weights.append((model.state_dict(), torch.get_rng_state()))
    torch.testing.assert_close(*weights)


def test_layers_whose_factors_would_undo_the_saving_of_memory_are_named(monkeypatch):
    measure = NormAccumulator.held_bytes
    monkeypatch.setattr(NormAccumulator, "held_bytes", lambda self: dict.fromkeys(measure(self), 50 << 20))
    model, data = encoder(), texts()
    loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=3)
    last = train(model, data, loss, PerGradTrainerCallback(strict=True)).last
    assert 0 < len(last.uncovered) < len(list(model.parameters())) - 5
    assert all("from one column to the next" in why for why in last.uncovered.values())
    for name, parameter in model.named_parameters():
        parameter.requires_grad = name not in last.uncovered
    assert last.norms.tolist() == pytest.approx(shares(model, data[ids_of(last)]), rel=2e-3)


def test_pieces_that_are_cut_by_tokens_are_declined():
    model = encoder()
    loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_num_tokens=6)
    data = Dataset.from_dict({"anchor": [words(k) for k in range(5)], "positive": [words(k, 7, 8) for k in range(5)]})
    last = train(model, data, loss, PerGradTrainerCallback(strict=True)).last
    assert last.norms.isnan().all()
    assert all("cut at different rows" in why and "mini_batch_size" in why for why in last.uncovered.values())


def test_several_datasets_name_their_own_rows():
    model, data = encoder(), DatasetDict(pairs=texts(5), triplets=texts(4, 3))
    cached = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)
    callback = train(model, data, {"pairs": losses.MultipleNegativesRankingLoss(model), "triplets": cached}, Measured())
    assert len(callback.steps) == 2
    for step in callback.steps:
        names, rows = zip(*(sample.split(":") for sample in ids_of(step)), strict=True)
        batch = data[names[0]][list(map(int, rows))]
        batch.pop("dataset_name")
        assert step.norms.tolist() == pytest.approx(shares(model, batch), rel=2e-3)
