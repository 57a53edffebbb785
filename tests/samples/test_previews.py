"""What a preview shows of one example."""

import base64
import io
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from lightning_pergrad.samples.columns import Columns
from lightning_pergrad.samples.passages import ByPosition, Decoder
from lightning_pergrad.samples.previews import Preview, PreviewContext, Seen

SENTENCE = "the quick brown fox jumps over the lazy dog"


def show(example, seen=None, **context):
    return json.loads(json.dumps(Preview.of(example, None, PreviewContext(**context), seen).stored(), allow_nan=False))


def pixels(png):
    return np.array(Image.open(io.BytesIO(base64.b64decode(png))))


def make_tokenizer(kind="bytes"):
    tokenizer = Tokenizer(models.WordPiece() if kind == "pieces" else models.BPE())
    splitter, tokenizer.decoder, trainer = {
        "bytes": (pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel(), trainers.BpeTrainer),
        "spaces": (pre_tokenizers.Metaspace(), decoders.Metaspace(), trainers.BpeTrainer),
        "pieces": (pre_tokenizers.Whitespace(), decoders.WordPiece(), trainers.WordPieceTrainer),
    }[kind]
    tokenizer.pre_tokenizer = splitter
    alphabet = pre_tokenizers.ByteLevel.alphabet() if kind == "bytes" else []
    tokenizer.train_from_iterator([SENTENCE], trainer(initial_alphabet=alphabet, show_progress=False))
    return tokenizer


def test_an_image_has_its_label_by_name_and_never_the_id_or_a_path():
    example = {"idx": torch.tensor(31), "path": "a/b.png", "image": torch.rand(3, 8, 8), "label": torch.tensor(1)}
    shown = show(example, class_names=["cat", "dog"])
    assert pixels(shown["png"]).shape == (8, 8, 3)
    assert shown["caption"].startswith("label 1 (dog), values ")
    assert "31" not in show([torch.ones(8, 8), torch.tensor(31)], Seen(sample=31))["caption"]


def test_a_mask_lies_over_its_image():
    mask = torch.zeros(128, 128, dtype=torch.long)
    mask[:64, 64:], mask[64:, 64:], mask[64:, :64] = 1, 2, 255
    drawn = pixels(show([torch.rand(3, 128, 128), mask])["mask"])
    assert drawn[::32, ::32, 3].tolist() == [[0, 128], [0, 128]]
    assert drawn[0, 32].tolist() != drawn[32, 32].tolist()


@pytest.mark.parametrize("box", [[20.0, 5, 30, 15], [20.0, 5, 10, 10], [0.625, 0.5, 0.25, 0.5]])
def test_boxes_are_fractions_of_their_image(box):
    target = {"boxes": torch.tensor([box]), "labels": torch.tensor([1]), "image_id": torch.tensor(7)}
    shown = show([torch.rand(3, 20, 40), target], class_names=["cat", "dog"])
    assert shown["boxes"] == [[0.5, 0.25, 0.75, 0.75, "dog"]]


def test_an_image_that_is_the_target_stands_beside_the_input():
    assert pixels(show([torch.rand(1, 8, 8), torch.eye(8)[None] * 0.5])["target_png"]).diagonal().min() == 255


def test_a_series_is_a_line_that_keeps_its_spike_and_its_target():
    past = torch.zeros(1000, 2)
    past[501, 1], past[3, 0] = -9, torch.nan
    series = show({"x": past, "y": torch.ones(24, 2)})["series"]
    assert [len(line) for line in series["input"]] == [250, 250]
    assert (min(series["input"][1]), series["input"][0][0], series["target"]) == (-9, None, [[1] * 24] * 2)


def usual(rows):
    columns = Columns()
    columns.add(rows)
    return {(0,): columns}


def test_a_row_leads_with_what_is_extreme_for_its_column():
    rows = torch.randn(500, 20) * torch.logspace(-2, 3, 20)
    row = rows[0].clone()
    row[1], row[7] = 0.5, torch.nan
    shown = show([row, torch.tensor(2.5)], usual=usual(rows))
    assert [cell[:2] for cell in shown["row"][:2]] == [["x[7]", None], ["x[1]", 0.5]]
    assert shown["row"][1][2] == pytest.approx(0.5 / rows[:, 1].std().item(), rel=0.2)
    assert shown["caption"] == "target 2.5"


def test_a_vector_is_drawn_as_the_others_are_however_odd_it_is():
    walks = torch.randn(200, 64).cumsum(1)
    blurred = torch.nn.functional.avg_pool2d(torch.randn(200, 1, 10, 10), 3, 1).flatten(1)
    assert "series" in show([torch.randn(64)], usual=usual(walks))
    assert pixels(show([torch.randn(64)], usual=usual(blurred))["png"]).shape == (8, 8)


@pytest.mark.parametrize(
    ("kind", "text"), [("bytes", "the 🦊 naïve dog"), ("spaces", "the boxer"), ("pieces", "the do jump")]
)
def test_tokens_join_up_to_the_text(kind, text):
    tokenizer = make_tokenizer(kind)
    ids = tokenizer.encode(text).ids
    shown = show([torch.tensor(ids)], Seen(positions=ByPosition(norms=[1.0] * len(ids))), decoder=Decoder(tokenizer))
    assert shown["text"] == "".join(shown["tokens"]["text"]).strip() == text


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from(["padded", "sliced", "apart"]), st.integers(6, 1500), st.data())
def test_each_loss_lies_on_the_token_that_was_predicted_however_long_the_text(shifting, length, data):
    """Token `n` is the number `n`, and the loss of predicting it is too, but for one that is far worse."""
    prompt = data.draw(st.integers(1, length - 3))
    worst = data.draw(st.integers(prompt, length - 2))
    labels = [n if n >= prompt else -1 for n in range(1, length)] + [-1] * (shifting == "padded")
    losses = [1e6 if n == worst else n % 100 for n in labels]
    ids = torch.arange(length - (shifting == "apart"))
    shown = show([ids], Seen(positions=ByPosition(labels, losses, losses, length)))
    tokens = shown["tokens"]
    found = {int(text): loss for text, loss in zip(tokens["text"], tokens["loss"], strict=True) if text != " … "}
    assert all(loss == (None if n < prompt else 1e6 if n == worst else n % 100) for n, loss in found.items())
    assert {0, prompt, worst} <= found.keys()
    assert len(tokens["text"]) <= 512
    assert shown["text"].split() == "".join(tokens["text"]).split()


def test_targets_that_are_not_the_next_tokens_are_shown_as_what_they_are():
    def text(labels, classes, **context):
        seen = Seen(positions=ByPosition(labels, [1.0] * len(labels), None, classes))
        return show([torch.tensor([20, 21, 22, 23])], seen, **context)["text"]

    assert text([7, 8, 9, -1], 30) == "20 21 22 23 → 7 8 9"
    assert text([7, -1, 9, -1], 30) == "20[7] 21 22[9] 23"
    assert text([0, 1, 1, -1], 2, class_names=["O", "name"]) == "20[O] 21[name] 22[name] 23"


def test_the_user_may_give_an_image_of_pillows():
    pixels = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)
    shown = Preview.of([torch.ones(4)], Image.fromarray(pixels)).content
    assert torch.equal(shown, Preview.of([torch.ones(4)], torch.tensor(pixels).permute(2, 0, 1)).content)


def test_padding_is_left_out_and_a_long_text_of_the_users_keeps_its_end():
    example = {"attention_mask": torch.tensor([0, 1, 1, 0]), "input_ids": torch.tensor([0, 5, 6, 0])}
    assert show(example)["text"] == "5 6"
    assert Preview.of(example, "question " * 999 + "answer").content.endswith("question answer")
