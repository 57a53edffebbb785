import collections
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

from lightning_pergrad.batch.description import BatchFormat
from lightning_pergrad.integration import loaders
from lightning_pergrad.integration.loaders import tap


def origin(collate, items, **format):
    tapped = tap(DataLoader(items, len(items), collate_fn=collate), BatchFormat(**format))
    return tapped.delivery_of(next(iter(tapped))).origin(BatchFormat(**format))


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


@given(st.lists(st.tuples(st.text("ab", min_size=1, max_size=3), st.integers(0, 1)), min_size=2, max_size=4))
def test_text_that_is_sorted_by_length_has_ids_only_if_nothing_moved(items):
    def by_length(items):
        return sorted(items, key=lambda item: -len(item[0]))

    assert origin(encode, items).ids == list(range(len(items)))
    assert (origin(lambda items: encode(by_length(items)), items).ids is not None) == (by_length(items) == items)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("masks", [False, True])
def test_a_collator_that_tokenises_keeps_its_ids(side, masks):
    words, items = tokenizer(side), [{"text": text} for text in ("a b c", "d e f g h", "b a c", "p")]
    finish = transformers.DataCollatorForLanguageModeling(words, masks, mlm_probability=0.5, seed=3)

    def collate(items):
        return finish([words(item.pop("text")) for item in items])

    assert origin(collate, [dict(item) for item in items]).ids == [0, 1, 2, 3]
    assert "reorders" in origin(lambda items: collate(items[::-1]), items).why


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


CALLS = 0


def counting(items):
    global CALLS
    CALLS += 1
    return *encode(items), torch.full((len(items),), CALLS)


def with_closure():
    streams, seen, tally = (random.Random(0), np.random.default_rng(0), torch.Generator()), [], collections.Counter()
    calls = 0

    def collate(items):
        nonlocal calls
        calls += 1
        seen.append(items)
        tally.update(text for text, _ in items)
        draws = streams[0].random() + streams[1].random() + torch.rand((), generator=streams[2]).item()
        draws += random.random() + np.random.rand() + torch.rand(()).item()
        return *encode(items), torch.full((len(items),), draws + calls + len(seen) + tally.total())

    return collate


class Curriculum:
    def __init__(self):
        self.step, self.random = 0, np.random.RandomState(0)

    def advance(self):
        self.step += 1
        return self.step + self.random.rand()

    def __call__(self, items):
        return *encode(items), torch.full((len(items),), self.advance())


def with_iterator():
    steps = itertools.count()
    return lambda items: (*encode(items), torch.full((len(items),), next(steps)))


def with_library():
    words = tokenizer("right")
    mask = transformers.DataCollatorForLanguageModeling(words, mlm_probability=0.5, seed=3)
    return lambda items: tuple(
        mask([words(" ".join("abcdefghijklmnop"[ord(c) % 16] for c in w)) for w, _ in items]).values()
    )


@pytest.mark.parametrize("build", [lambda: counting, with_library, with_closure, Curriculum, with_iterator])
def test_collating_items_alone_leaves_no_trace_in_later_batches(build):
    def run(wrap):
        global CALLS
        CALLS = 0
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        loader = wrap(DataLoader([(word, 0) for word in "pear fig kiwi apple lime yam".split()], 2, collate_fn=build()))
        return loader, [[tensor.tolist() for tensor in batch] for batch in loader]

    tapped, batches = run(lambda loader: tap(loader, BatchFormat()))
    assert batches == run(lambda loader: loader)[1]
    last = tapped.deliveries[-1].origin(BatchFormat())
    assert "iterator" in last.why if build is with_iterator else last.ids == [4, 5]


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
    first, second = sent([("ab", 0), ("c", 1)]).origins
    assert "cannot be pickled" in first.why
    assert len(set(second.ids)) == 2


@pytest.mark.parametrize("words", [["fig", "banana", "pear"], ["pear", "kiwi", "lime"]])
def test_text_and_ids_that_stay_in_order_do_not_vouch_for_tokens_that_were_sorted(words):
    def collate(items, order=list):
        tokens, _ = encode(order(items))
        return tokens, (tokens > 0).long(), *default_collate(items)

    items = [(word, index) for index, word in enumerate(words)]
    assert origin(collate, items).ids == [0, 1, 2]
    assert origin(lambda items: collate(items, sorted), items).ids is None


def test_a_collator_that_adds_a_larger_tensor_keeps_its_ids():
    def collate(items):
        rows = pad_sequence(items, True)
        return rows, (rows[:, :, None] > 0) & (rows[:, None] > 0)

    assert origin(collate, [torch.arange(1, n) for n in (4, 2, 6)]).ids == [0, 1, 2]
