import dataclasses
import inspect
import pickle
import random

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

from lightning_pergrad.batch.description import BatchFormat
from lightning_pergrad.integration import loaders
from lightning_pergrad.integration.loaders import tap


def origin(collate, items, **format):
    """That of one batch, with ids only if they can be trusted."""
    tapped = tap(DataLoader(items, len(items), collate_fn=collate), BatchFormat(**format))
    found = tapped.delivery_of(next(iter(tapped))).origin(BatchFormat(**format))
    return found if found.is_confirmed is None or found.is_confirmed() else dataclasses.replace(found, ids=None)


def epoch(collate, items, size, shuffle=True):
    """For each batch its ids: if they were trusted when it came, and if they are once the epoch is over."""
    tapped, at_once, origins = tap(DataLoader(items, size, shuffle, collate_fn=collate), BatchFormat()), [], []

    def trusted(found):
        return found.ids if found.is_confirmed is None or found.is_confirmed() else None

    for batch in tapped:
        origins.append(tapped.delivery_of(batch).origin(BatchFormat()))
        at_once.append(trusted(origins[-1]))
    return at_once, list(map(trusted, origins))


def tokenizer(side):
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["[PAD]", "[MASK]", *"abcdefghijklmnop"])}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", mask_token="[MASK]", padding_side=side
    )


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "build",
    [
        transformers.DataCollatorWithPadding,
        transformers.DataCollatorForSeq2Seq,
        lambda t: transformers.DataCollatorForLanguageModeling(t, mlm=False),
        lambda t: transformers.DataCollatorForLanguageModeling(t, mlm_probability=0.5),
    ],
)
def test_stock_collators_keep_their_ids(build, side):
    items = [{"input_ids": torch.randint(2, 18, (length,)).tolist()} for length in (5, 9, 3, 9)]
    collate = build(tokenizer(side))
    assert origin(collate, items).ids == [0, 1, 2, 3]
    assert origin(lambda items: collate(items[::-1]), items).ids is None


def test_padding_time_first():
    assert origin(pad_sequence, [torch.randn(length, 2) for length in (3, 2, 3)], dim=1).dim == 1


@given(
    st.lists(st.tuples(st.lists(st.integers(1, 2), min_size=1, max_size=3), st.integers(0, 1)), min_size=2, max_size=4),
    st.randoms(),
)
def test_an_order_is_confirmed_only_if_each_row_holds_its_item(items, random):
    order = random.sample(range(len(items)), len(items))

    def collate(given):
        shuffled = [given[k] for k in order if k < len(given)]
        return pad_sequence([torch.tensor(x) for x, _ in shuffled], True), torch.tensor([y for _, y in shuffled])

    assert (origin(collate, items).ids is not None) == ([items[k] for k in order] == items)


def encode(items):
    rows = [torch.tensor([ord(letter) for letter in text]) for text, _ in items]
    return pad_sequence(rows, True), torch.tensor([label for _, label in items])


@pytest.fixture(scope="module")
def prose():
    """Sentences from the docstrings of the standard library, and a tokenizer that splits words into pieces."""
    members = (member for module in (inspect, random, pickle, dataclasses) for _, member in inspect.getmembers(module))
    sentences = {" ".join(part.split()) for each in members for part in (inspect.getdoc(each) or "").split(".")}
    texts = random.Random(0).sample(sorted(text for text in sentences if 30 < len(text) < 200), 192)
    pieces = Tokenizer(models.BPE())
    pieces.pre_tokenizer = pre_tokenizers.ByteLevel()
    pieces.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=500, special_tokens=["[PAD]", "[MASK]"]))
    return texts, transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, pad_token="[PAD]", mask_token="[MASK]")


TOKENISING = {
    "padded": lambda words: lambda texts: words(texts, padding=True, return_tensors="pt"),
    "padded on the left": lambda words: (
        lambda texts: words(texts, padding=True, padding_side="left", return_tensors="pt")
    ),
    "cut to one length": lambda words: lambda texts: words(texts, truncation=True, max_length=7, return_tensors="pt"),
    "masked": lambda words: lambda texts: transformers.DataCollatorForLanguageModeling(words)(list(map(words, texts))),
}
REORDERING = {
    "sorted by length": lambda texts, _: sorted(texts, key=len),
    "sorted by tokens": lambda texts, words: sorted(texts, key=lambda text: -len(words.encode(text))),
    "alphabetical": lambda texts, _: sorted(texts),
    "reversed": lambda texts, _: texts[::-1],
    "rotated": lambda texts, _: texts[1:] + texts[:1],
}


@pytest.mark.parametrize("size", [2, 8, 32])
@pytest.mark.parametrize("way", TOKENISING)
def test_a_collator_that_tokenises_keeps_every_id_and_is_called_once_for_each_batch(prose, way, size):
    (texts, words), calls = prose, []
    collate = TOKENISING[way](words)
    _, ids = epoch(lambda given: calls.append(given) or collate(given), texts, size)
    assert [[texts[key] for key in batch] for batch in ids] == calls


@pytest.mark.parametrize("size", [4, 16])
@pytest.mark.parametrize("way", ["padded", "cut to one length"])
@pytest.mark.parametrize("order", REORDERING)
def test_a_collator_that_tokenises_and_reorders_never_gets_ids(prose, order, way, size):
    texts, words = prose
    collate = TOKENISING[way](words)
    at_once, _ = epoch(lambda given: collate(REORDERING[order](given, words)), texts, size)
    assert not any(at_once)


def test_sorting_data_that_was_nearly_sorted_gives_no_ids(prose):
    texts, words = prose
    collate, by_tokens = TOKENISING["padded"](words), REORDERING["sorted by tokens"]
    at_once, _ = epoch(lambda given: collate(by_tokens(given, words)), sorted(texts, key=len)[::-1], 16, shuffle=False)
    assert not any(at_once)


@pytest.mark.parametrize("words", [lambda i: (i, i + 1, i + 2), lambda i: [(7 * i + 13 * j) % 200 for j in range(6)]])
@pytest.mark.parametrize("shuffle", [False, True])
def test_texts_of_one_length_are_told_apart_by_the_words_that_they_share_with_earlier_ones(words, shuffle):
    def collate(texts):
        return torch.tensor([list(map(int, text.split())) for text in texts])

    texts = [" ".join(map(str, words(i))) for i in range(96)]
    assert all(epoch(collate, texts, 8, shuffle)[1])
    assert not any(epoch(lambda given: collate(given[::-1]), texts, 8, shuffle)[0])


def test_labels_that_survive_vouch_for_pictures_or_show_that_they_moved():
    def collate(items):
        pixels = np.stack([image.resize((4, 4)) for image, _ in items])
        return torch.tensor(pixels) / 255, torch.tensor([label for _, label in items])

    items = [(Image.new("L", (9, 9), shade), shade % 3) for shade in range(64)]
    assert all(epoch(collate, items, 4)[1])
    assert not any(epoch(lambda given: collate(sorted(given, key=lambda item: item[1])), items, 4)[1])


def test_a_collator_that_begins_to_reorder_loses_its_ids(prose):
    (texts, words), calls = prose, []

    def collate(given):
        calls.append(given)
        return TOKENISING["padded"](words)(given if len(calls) <= 6 else given[::-1])

    at_once, _ = epoch(collate, texts, 16)
    assert (all(at_once[:6]), any(at_once[6:])) == (True, False)


@pytest.mark.parametrize(
    "normalise",
    [lambda x: x / 255, lambda x: (x - x.mean(0)) / x.std(0), lambda x: x.permute(0, 3, 1, 2).sqrt()],
    ids=["by a constant", "by the batch", "channels first"],
)
def test_a_collator_that_normalises_keeps_its_ids(normalise):
    def collate(items):
        return normalise(torch.stack([x for x, _ in items]).float()), torch.tensor([y for _, y in items])

    items = [(torch.randint(256, (5, 5, 3), dtype=torch.uint8), 1) for _ in range(6)]
    assert origin(collate, items).ids == list(range(6))
    assert origin(lambda items: collate(items[1:] + items[:1]), items).ids is None


def test_items_that_the_dataset_makes_lazily_are_not_used_up():
    class Lazy:
        def __len__(self):
            return 4

        def __getitems__(self, indices):
            return (torch.full((2,), float(index)) for index in indices)

    tapped = tap(DataLoader(Lazy(), 4, True, collate_fn=lambda items: default_collate(list(items))), BatchFormat())
    (batch,) = tapped
    assert tapped.delivery_of(batch).origin(BatchFormat()).ids == batch[:, 0].tolist()


def test_a_worker_that_is_spawned_needs_no_lambda_of_ours():
    format = BatchFormat(examples=lambda batch: {})
    sent = pickle.loads(pickle.dumps(loaders._LabellingCollate(encode, [format, BatchFormat()], True, True)))
    first, second = (each.origin for each in sent([("ab", 0), ("c", 1)]).origins)
    assert "cannot be pickled" in first.why
    assert len(set(second.ids)) == 2


@pytest.mark.parametrize("length", [8, 200])
def test_text_and_ids_that_stay_in_order_do_not_vouch_for_tokens_that_were_sorted(prose, length):
    def collate(items, order=list):
        tokens, _ = encode(order(items))
        return tokens, (tokens > 0).long(), *default_collate(items)

    items = [(text[:length], index) for index, text in enumerate(prose[0])]
    assert all(epoch(collate, items, 8)[1])
    assert not any(epoch(lambda items: collate(items, sorted), items, 8)[0])


def test_a_collator_that_adds_a_larger_tensor_keeps_its_ids():
    def collate(items):
        rows = pad_sequence(items, True)
        return rows, (rows[:, :, None] > 0) & (rows[:, None] > 0)

    assert origin(collate, [torch.arange(1, n) for n in (4, 2, 6)]).ids == [0, 1, 2]
