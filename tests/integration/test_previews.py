"""Which samples have previews when a run ends, and of what."""

import random
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate

from lightning_pergrad import Monitor, PerGradCallback
from lightning_pergrad.output.stored import read_details
from lightning_pergrad.samples import excerpts
from tests.samples.test_previews import SENTENCE, make_tokenizer
from tests.training import trainer


class Task(L.LightningModule):
    def __init__(self, net, loss):
        super().__init__()
        self.net, self.loss = net, loss

    def training_step(self, batch, _):
        return self.loss(self.net, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def run(task, loader, log_every_n_steps=20, **options):
    """The stored details of each sample that has any, and the suspects in their order."""
    trainer([PerGradCallback(strict=True, **options)], log_every_n_steps=log_every_n_steps).fit(task, loader)
    return stored("logs/run")


def stored(folder):
    details = read_details(Path(folder, "pergrad"))
    return dict(details["samples"]), details["suspects"]["sample"]


def regression(net, batch):
    return F.l1_loss(net(batch[0])[:, 0], batch[1])


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


@pytest.mark.parametrize("whole", [1 << 20, 0], ids=["small batches", "large batches"])
@pytest.mark.parametrize("streams", [False, True], ids=["dataset", "stream"])
def test_every_top_suspect_has_its_own_preview_after_one_epoch(streams, whole, monkeypatch):
    monkeypatch.setattr(excerpts, "_WHOLE_BYTES", whole)
    monkeypatch.setattr(excerpts, "_FIRST_WHOLE_BYTES", whole)
    count = 3200
    data = TensorDataset(torch.randn(count, 4), torch.randn(count) ** 3, torch.arange(count))
    options = {"sample_id": 2} if streams else {}
    loader = DataLoader(Stream(data) if streams else data, 64)
    entries, suspects = run(Task(nn.Linear(4, 1), regression), loader, preview=lambda e: f"{e[1]:.4f}", **options)
    assert [entries[key]["preview"]["text"] for key in suspects[:100]] == [
        f"{data[key][1]:.4f}" for key in suspects[:100]
    ]


class Noisy(Dataset):
    classes = ("cat", "dog")

    def __len__(self):
        return 256

    def __getitem__(self, index):
        return torch.rand(1, 8, 8) * random.random() * np.random.rand(), index % 2


def test_reading_the_dataset_at_the_end_puts_the_random_streams_back(monkeypatch):
    monkeypatch.setattr(excerpts, "_MAX_BYTES", 1)

    def next_draws(callbacks):
        L.seed_everything(0, verbose=False)
        task = Task(nn.Sequential(nn.Flatten(), nn.Linear(64, 2)), lambda net, b: F.cross_entropy(net(b[0]), b[1]))
        trainer(callbacks, log_every_n_steps=8).fit(task, DataLoader(Noisy(), 32))
        return random.random(), np.random.rand(), torch.rand(()).item()

    assert next_draws([]) == next_draws([PerGradCallback(strict=True)])
    entries, suspects = stored("logs/run")
    for key in suspects[:100]:
        assert entries[key]["preview"]["caption"].startswith(["label 0 (cat)", "label 1 (dog)"][key % 2])


def test_a_preview_is_what_the_model_and_the_loss_read_whatever_the_names_and_sizes():
    def item(index):
        strays = {"number": index, "file": f"{index}.png", "cached": torch.rand(3, 16, 16), "noise": torch.rand(())}
        return strays | {"price": torch.tensor(index + 0.5), "measured": torch.randn(5)}

    task = Task(nn.Linear(5, 1), lambda net, b: F.mse_loss(net(b["measured"] / 2)[:, 0], b["price"]))
    entries, suspects = run(task, DataLoader([item(index) for index in range(32)], 8))
    for key in suspects:
        assert entries[key]["preview"]["caption"] == f"price {key}.5"
        assert sorted(cell[0] for cell in entries[key]["preview"]["row"]) == [f"measured[{n}]" for n in range(5)]


def test_text_that_the_step_tokenises_is_shown_with_its_label():
    def loss(net, batch):
        return F.cross_entropy(net(torch.tensor([list(text.encode()) for text in batch[0]])).mean(1), batch[1])

    data = [(f"text {n}", n % 2) for n in range(8)]
    entries, _ = run(Task(nn.Sequential(nn.Embedding(256, 4), nn.Linear(4, 2)), loss), DataLoader(data, 4))
    assert {key: (entry["preview"]["text"], entry["preview"]["caption"]) for key, entry in entries.items()} == {
        n: (text, f"label {label}") for n, (text, label) in enumerate(data)
    }


def test_a_list_of_images_has_previews_with_boxes():
    def loss(net, batch):
        pairs = zip(*batch, strict=True)
        return sum(F.l1_loss(net(image.mean((1, 2))), target["boxes"][0]) for image, target in pairs) / len(batch[0])

    data = [(torch.rand(3, 10 + n, 20), {"boxes": torch.tensor([[n, 0.0, 20, 10 + n]])}) for n in range(12)]
    loader = DataLoader(Stream(data), 4, collate_fn=lambda items: tuple(zip(*items, strict=True)))
    entries, _ = run(Task(nn.Linear(3, 4), loss), loader, sample_id=lambda b: [x.shape[1] - 10 for x in b[0]])
    assert {key: entry["preview"]["boxes"] for key, entry in entries.items()} == {
        n: [[n / 20, 0, 1, 1, ""]] for n in range(12)
    }


class Collator:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def __call__(self, texts):
        ids = default_collate([torch.tensor(self.tokenizer.encode(text).ids) for text, _ in texts])
        return {
            "id": [key for _, key in texts],
            "input_ids": ids,
            "labels": ids.masked_fill(torch.arange(ids.shape[1]) < 3, -100),
        }


@pytest.mark.parametrize(("size", "chunks"), [(4, 1), (4, 3), (1, 1)])
def test_tokens_are_decoded_by_the_collators_tokenizer_with_their_losses_and_gradients(size, chunks):
    tokenizer = make_tokenizer()
    net = nn.Sequential(nn.Embedding(tokenizer.get_vocab_size(), 4), nn.Linear(4, tokenizer.get_vocab_size()))
    texts = [SENTENCE.replace("jumps", word) for word in ("fox", "dog", "over", "lazy")]

    loader = DataLoader(list(zip(texts, range(4), strict=True)), size, collate_fn=Collator(tokenizer))

    def loss(net, b):
        pairs = zip(net(b["input_ids"])[:, :-1].chunk(chunks, 1), b["labels"][:, 1:].chunk(chunks, 1), strict=True)
        return sum(F.cross_entropy(z.flatten(0, 1), y.flatten(), reduction="sum") for z, y in pairs) / (6 * size)

    entries, _ = run(Task(net, loss), loader, sample_id="id")
    for key, text in enumerate(texts):
        preview, ids = entries[key]["preview"], torch.tensor(tokenizer.encode(text).ids)
        logits = net(ids[2:-1]).detach()
        norms = (logits.softmax(1) - F.one_hot(ids[3:], logits.shape[1])).norm(dim=1)
        assert preview["text"] == "".join(preview["tokens"]["text"]) == text
        assert preview["tokens"]["loss"][:3] == [None] * 3
        np.testing.assert_allclose(
            preview["tokens"]["loss"][3:], F.cross_entropy(logits, ids[3:], reduction="none"), 0.01
        )
        np.testing.assert_allclose(preview["tokens"]["gradient"][3:], norms / (6 * size), 0.01)


def test_each_packed_document_has_the_losses_of_its_own_tokens():
    net, lengths = nn.Sequential(nn.Embedding(20, 4), nn.Linear(4, 20)), [3, 6, 4]
    ids, places = torch.randperm(20)[None, :13], torch.cat([torch.arange(n) for n in lengths])[None]
    batch = {"input_ids": ids, "position_ids": places, "labels": ids.masked_fill(places == 0, -100)}
    with Monitor(net, "logs", packed=True, sample_id=lambda _: [0, 1, 2], strict=True) as monitor:
        with monitor.capture(batch):
            monitor.watch(F.cross_entropy(net(ids)[0], F.pad(batch["labels"], (0, 1), value=-100)[0, 1:])).backward()
        monitor.step()
    entries, _ = stored("logs")
    for key, own in enumerate(ids[0].split(lengths)):
        tokens, want = entries[key]["preview"]["tokens"], F.cross_entropy(net(own[:-1]), own[1:], reduction="none")
        assert list(map(int, tokens["text"])) == own.tolist()
        np.testing.assert_allclose(tokens["loss"][1:], want.detach(), 0.01)


def test_a_text_classifier_keeps_the_gradient_at_each_word():
    table, head = nn.Embedding(30, 4), nn.Linear(4, 2)
    ids, labels = torch.randperm(30)[:24].view(4, 6), torch.tensor([0, 1, 0, 1])

    def loss(vectors):
        return F.cross_entropy(head(vectors.tanh().mean(1)), labels)

    with Monitor(
        nn.ModuleList([table, head]), "logs", sample_id=2, class_names=["bad", "good"], strict=True
    ) as monitor:
        with monitor.capture((ids, labels, torch.arange(4))):
            monitor.watch(loss(table(ids))).backward()
        monitor.step()
    (want,) = torch.autograd.grad(loss(vectors := table(ids)), vectors)
    for key, entry in stored("logs")[0].items():
        assert entry["preview"]["caption"] == ["label 0 (bad)", "label 1 (good)"][key % 2]
        np.testing.assert_allclose(entry["preview"]["tokens"]["gradient"], want[key].norm(dim=1), 0.01)


@pytest.mark.parametrize("setting", [{"tokenizer": "gpt2"}, {"class_names": "ab"}, {"class_names": {0: "a"}}])
def test_a_wrong_tokenizer_or_list_of_names_is_refused(setting):
    with pytest.raises(TypeError, match=next(iter(setting))):
        PerGradCallback(**setting)


class Records(Dataset):
    """Reads through a file that it opens on first use."""

    file, reads = None, 0

    def __len__(self):
        return 256

    def __getitem__(self, index):
        self.file, self.reads = self.file or open("records", "rb", buffering=0), self.reads + 1  # noqa: SIM115
        self.file.seek(16 * index)
        return torch.frombuffer(bytearray(self.file.read(16)), dtype=torch.float32), torch.tensor(float(index))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("collates", [False, True])
def test_reading_for_previews_leaves_the_dataset_and_the_collator_as_they_were(workers, collates, monkeypatch):
    def collate(items):
        with open("calls", "a") as file:
            file.write(".")
        return default_collate(items)

    monkeypatch.setattr(excerpts, "_MAX_BYTES", 1)
    Path("records").write_bytes(torch.rand(256, 4).numpy().tobytes())
    loader = DataLoader(data := Records(), 32, num_workers=workers, collate_fn=collate if collates else None)
    entries, suspects = run(Task(nn.Linear(4, 1), regression), loader)
    assert [entries[key]["preview"]["caption"] for key in suspects[:100]] == [f"target {key}" for key in suspects[:100]]
    assert (data.reads, data.file and data.file.tell()) == ((0, None) if workers else (256, 256 * 16))
    assert not collates or Path("calls").read_text() == "." * 8


def test_the_search_for_a_tokenizer_runs_no_property_of_the_user_s():
    class Lazy(TensorDataset):
        opened = False

        @property
        def labels(self):
            self.opened = True

        classes = tokenizer = labels

    run(Task(nn.Linear(4, 1), regression), DataLoader(data := Lazy(torch.randn(8, 4), torch.randn(8)), 4))
    assert not data.opened
