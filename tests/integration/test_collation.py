import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models
from torch.nn.utils.rnn import pad_sequence

from lightning_pergrad.integration.collation import CheckedCollate


def tokenizer(side):
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["[PAD]", "[MASK]", *"abcdefghijklmnop"])}))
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
    assert CheckedCollate(collate, 0)(items).dim == 0
    assert CheckedCollate(lambda items: collate(items[::-1]), 0)(items).dim is None


def test_padding_time_first():
    assert CheckedCollate(pad_sequence, 1)([torch.randn(length, 2) for length in (3, 2, 3)]).dim == 1


@given(
    st.lists(st.tuples(st.lists(st.integers(1, 2), min_size=1, max_size=3), st.integers(0, 1)), min_size=2, max_size=4),
    st.randoms(),
)
def test_an_order_is_confirmed_only_if_each_row_holds_its_item(items, random):
    shuffled = random.sample(items, len(items))

    def collate(_):
        return pad_sequence([torch.tensor(x) for x, _ in shuffled], True), torch.tensor([y for _, y in shuffled])

    assert (CheckedCollate(collate, 0)(items).dim == 0) == (shuffled == items)
