"""The model and data of `pergrad demo text`: a tiny language model that answers questions on made-up stories."""

import random
import re
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_pergrad.backward.options import check_count

_STORY = "On a {weather} {day}, the {mood} {animal} {walked} to the {place} with {count} {colour} {things}."
_SLOTS = {
    "weather": "sunny rainy foggy windy cold warm stormy snowy mild frosty",
    "day": "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
    "mood": "sleepy proud shy hungry cheerful grumpy curious brave young old",
    "animal": "fox badger otter heron goat rabbit owl wolf mouse donkey beaver crow",
    "walked": "walked hurried wandered marched crept returned strolled raced",
    "place": "harbour market mill library bridge orchard station castle bakery lake school farm",
    "count": "two three four five six seven eight nine",
    "colour": "red green blue yellow black white brown purple",
    "things": "kites drums apples lamps books boots baskets candles spoons maps hats bells",
}
#: Each prompt, its answer, and the slot that a wrong answer gets wrong.
_QUESTIONS = [
    ("Where did it go?", "It went to the {place}.", "place"),
    ("Who was it?", "It was the {mood} {animal}.", "animal"),
    ("What did it carry?", "It carried {count} {things}.", "things"),
    ("When was that?", "That was on {day}.", "day"),
]
_HEADLINE = "Write a headline.", "Local {animal} seen at {place}!", "place"
_SOURCES = {"questions": 1800, "headlines": 900, "forum": 300}
_LENGTH, _IGNORED = 32, -100


class Words:
    """A tokenizer in which each word, with the space before it, is a token."""

    pad_token_id = 0

    def __init__(self) -> None:
        texts = [_STORY, *(f"\n{text}" for task in (*_QUESTIONS, _HEADLINE) for text in task[:2])]
        texts += [f" {words}" for words in _SLOTS.values()]
        self.tokens = ["", *sorted(set(self._split(re.sub(r" ?\{\w+\}", "", "".join(texts)))))]
        self.vocab_size = len(self.tokens)
        self._ids = {token: number for number, token in enumerate(self.tokens)}

    @staticmethod
    def _split(text: str) -> list[str]:
        return re.findall(r" ?\w+|\W", text)

    def encode(self, text: str) -> list[int]:
        return [self._ids[token] for token in self._split(text)]

    def decode(self, ids: list[int]) -> str:
        return "".join(self.tokens[number] for number in ids)


class Stories(LightningDataModule):
    """3,000 stories from three sources, each with a prompt and its answer. Only the answers are trained on.

    Args:
        batch_size: The number of examples in a batch.
        wrong_answers: Get one word wrong in this many of the forum's answers.
        unanswered: Cut this many samples off before their answers.
        duplicates: Replace this many samples with copies of others.
    """

    def __init__(self, batch_size: int = 32, wrong_answers: int = 0, unanswered: int = 0, duplicates: int = 0) -> None:
        super().__init__()
        check_count("batch_size", batch_size, 1)
        for name, count in {"wrong_answers": wrong_answers, "unanswered": unanswered, "duplicates": duplicates}.items():
            check_count(name, count, 0)
            if count > _SOURCES["forum"]:
                raise ValueError(f"{name} must be at most {_SOURCES['forum']}, not {count}.")
        self.batch_size, self.tokenizer, self._random = batch_size, Words(), random.Random(0)
        sources = [source for source, size in _SOURCES.items() for _ in range(size)]
        self._random.shuffle(sources)
        forum = [at for at, source in enumerate(sources) if source == "forum"]
        others = [at for at, source in enumerate(sources) if source != "forum"]
        wrong, cut = set(self._random.sample(forum, wrong_answers)), set(self._random.sample(others, unanswered))
        self.dataset: Any = [self._sample(source, at in wrong, at in cut) for at, source in enumerate(sources)]
        twins = self._random.sample([at for at in others if at not in cut], 2 * duplicates)
        for copy, original in zip(twins[::2], twins[1::2], strict=True):
            self.dataset[copy] = self.dataset[original]
        #: All samples with a planted fault, by the cause that the sample table should give them.
        self.faults = {"label": wrong, "empty": cut, "duplicate": set(twins)}

    def _sample(self, source: str, is_wrong: bool, is_cut: bool) -> dict[str, Any]:
        words = {slot: self._random.choice(choices.split()) for slot, choices in _SLOTS.items()}
        question, answer, slot = _HEADLINE if source == "headlines" else self._random.choice(_QUESTIONS)
        prompt = self.tokenizer.encode(f"{_STORY.format(**words)}\n{question}\n")
        if is_wrong:
            words[slot] = self._random.choice([word for word in _SLOTS[slot].split() if word != words[slot]])
        reply = [] if is_cut else self.tokenizer.encode(answer.format(**words))
        padding = _LENGTH - len(prompt) - len(reply)
        return {
            "input_ids": torch.tensor(prompt + reply + [Words.pad_token_id] * padding),
            "labels": torch.tensor([_IGNORED] * len(prompt) + reply + [_IGNORED] * padding),
            "source": source,
        }

    def train_dataloader(self) -> DataLoader[dict[str, Any]]:
        return DataLoader(self.dataset, self.batch_size, shuffle=True)


class Answerer(LightningModule):
    """A causal transformer of two small blocks."""

    def __init__(self) -> None:
        super().__init__()
        width, vocab_size = 48, Words().vocab_size
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Parameter(torch.randn(_LENGTH, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))

    def training_step(self, batch: dict[str, Any]) -> Tensor:
        hidden = self.tokens(batch["input_ids"]) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(_LENGTH, self.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        loss = F.cross_entropy(self.head(hidden[:, :-1]).flatten(0, 1), batch["labels"][:, 1:].flatten())
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 5e-3)
