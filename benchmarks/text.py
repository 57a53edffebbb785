"""One epoch of tuning small pretrained models on real text with planted faults, and the causes that those get.

python -m benchmarks.text

Each question asks what a function of Python's standard library does, and its answer is the opening of the docstring.
"""

import argparse
import ast
import contextlib
import io
import random
import sysconfig
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.images import print_table
from lightning_pergrad import Monitor

CHAT, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
BATCH, LENGTH, SHARE = 8, 64, 0.025
#: Where Debian's fortunes-de installs its German quotations.
GERMAN = Path("/usr/share/games/fortunes/de/zitate.u8")
#: Each fault, and the cause that it should get.
FAULTS = {
    "empty answer": "empty",
    "cut in mid-sentence": "cut_off",
    "over the length limit": "cut_off",
    "a phrase repeated": "repetition",
    "random words": "unlike",
    "German": "unlike",
    "swapped": "swapped",
}


def questions():
    """Pairs of a question and its answer, in a random order. No two answers begin alike."""
    found = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            text = ast.get_docstring(node) if isinstance(node, ast.FunctionDef | ast.ClassDef) else None
            words = " ".join((text or "").split("\n\n")[:2]).split()
            if len(words) >= 8 and not any(mark in text for mark in (">>>", "--", "->")):
                found[tuple(words[:5])] = f"What does {node.name} do?", " ".join(words)
    return random.sample(list(found.values()), len(found))


def german():
    if not GERMAN.exists():
        raise SystemExit("The German text is missing: apt-get install fortunes-de")
    quotations = (text.partition("\t\t--")[0].split() for text in GERMAN.read_text().split("\n%\n"))
    return [" ".join(words) for words in quotations if 8 <= len(words) <= 14]


class Chats:
    def __init__(self, name):
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        pairs = questions()
        self.short = [pair for pair in pairs if len(self.row(*pair, limit=None)[0]) <= LENGTH]
        self.long = [pair for pair in pairs if len(self.row(*pair, limit=None)[0]) > LENGTH + 2]

    def row(self, question, answer, limit=LENGTH):
        """Its tokens, and its labels, which are those of the answer alone."""
        prompt = self.tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
        answer = self.tokenizer.encode(f"{answer}<|im_end|>\n")
        return torch.tensor(prompt + answer)[:limit], torch.tensor([-100] * len(prompt) + answer)[:limit]

    def answers(self, count):
        """Rows for supervised tuning, and the fault of each."""
        kinds = planted(list(FAULTS)[:-1], count)
        words, foreign = sorted({word for _, text in self.short for word in text.split() if word.isalpha()}), german()
        rows = []
        for kind, (question, answer), long in zip(kinds, self.short, self.long * 100, strict=False):
            own = answer.split()
            if kind == "empty answer":
                answer = ""
            elif kind == "cut in mid-sentence":
                answer = " ".join(own[: random.choice([n for n in range(3, len(own)) if own[n - 1][-1] != "."])])
            elif kind == "over the length limit":
                question, answer = long
            elif kind == "a phrase repeated":
                phrase = own[2 : random.randint(3, 7)]
                answer = " ".join(own[:2] + phrase * (18 // len(phrase))) + "."
            elif kind == "random words":
                answer = " ".join(random.choices(words, k=min(len(own), 24))) + "."
            elif kind == "German":
                answer = random.choice(foreign)
            rows.append(self.row(question, answer))
        return rows, kinds


def planted(faults, count):
    kinds = [kind for kind in faults for _ in range(int(SHARE * count))]
    return np.array(random.sample(kinds + ["clean"] * (count - len(kinds)), count))


def one_epoch(model, blocks, count, batch_of, loss_of):
    """The sample table after training these blocks. A batch ends with its ids."""
    model.requires_grad_(False)
    weights = [weight for block in blocks for weight in block.requires_grad_().parameters()]
    optimizer = torch.optim.AdamW(weights, 2e-4, fused=True)
    with contextlib.redirect_stdout(io.StringIO()), Monitor(model, sample_id=2, strict=True) as monitor:
        for ids in torch.randperm(count).split(BATCH):
            with monitor.capture(batch := (*batch_of(ids.tolist()), ids)):
                monitor.watch(loss_of(*batch[:2])).backward()
            optimizer.step()
            monitor.step()
            optimizer.zero_grad()
        return monitor.samples().set_index("sample").sort_index()


def answers():
    """Supervised tuning of a chat model's last four blocks."""
    rows, kinds = Chats(CHAT).answers(600)
    model = AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32)

    def batch_of(ids):
        tokens, labels = zip(*(rows[key] for key in ids), strict=True)
        return pad_sequence(tokens, True), pad_sequence(labels, True, -100)

    blocks = model.model.layers[-4:]
    return one_epoch(model, blocks, len(rows), batch_of, lambda x, y: model(x, labels=y).loss), kinds


def preferences(is_shuffled):
    """A reward model, with a new head. The rejected answer has the true one's words shuffled, or is another's."""
    pairs, tokenizer = questions(), AutoTokenizer.from_pretrained(ENCODER)
    kinds, rows = planted(["swapped"] * 2, len(pairs)), []
    for kind, (question, answer) in zip(kinds, pairs, strict=True):
        own, other = answer.split()[:12], random.choice(pairs)[1].split()[:12]
        sides = [(question, " ".join(words)) for words in (own, random.sample(own, len(own)) if is_shuffled else other)]
        rows.append(sides[::-1] if kind == "swapped" else sides)
    model = AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=1)

    def batch_of(ids):
        encoded = tokenizer([side for key in ids for side in rows[key]], padding=True, return_tensors="pt")
        return [encoded[name].unflatten(0, (-1, 2)) for name in ("input_ids", "attention_mask")]

    def loss_of(tokens, mask):
        rewards = model(tokens.flatten(0, 1), mask.flatten(0, 1)).logits.view(-1, 2)
        return -F.logsigmoid(rewards[:, 0] - rewards[:, 1]).mean()

    blocks = [*model.bert.encoder.layer[-2:], model.bert.pooler, model.classifier]
    return one_epoch(model, blocks, len(rows), batch_of, loss_of), kinds


RUNS = {"answers": answers, "shuffled": lambda: preferences(True), "unrelated": lambda: preferences(False)}


def figures(table, kinds):
    for kind in ("clean", *(kind for kind in FAULTS if kind in kinds)):
        causes, both = table["cause"][kinds == kind], np.isin(kinds, [kind, "clean"])
        others = Counter(cause for cause in causes if cause not in ("", FAULTS.get(kind)))
        named = f"{(causes == FAULTS[kind]).mean():.0%}" if kind in FAULTS else ""
        auroc = f"{roc_auc_score(kinds[both] == kind, table['score'][both]):.3f}" if kind in FAULTS else ""
        yield [kind, len(causes), named, ", ".join(f"{cause} {count}" for cause, count in others.items()), auroc]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", nargs="+", default=list(RUNS), choices=list(RUNS))
    parser.add_argument("--seed", type=int, default=0)
    options, results = parser.parse_args(), []
    for run in options.runs:
        random.seed(options.seed), torch.manual_seed(options.seed)
        results += [[run, *row] for row in figures(*RUNS[run]())]
    print_table(["run", "rows", "count", "named with the right cause", "other causes", "AUROC of the score"], results)


if __name__ == "__main__":
    main()
