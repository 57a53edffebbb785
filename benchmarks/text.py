"""distilgpt2 on real text with garbled and repeated-token passages planted, after a check against the oracle.

python -m benchmarks.text
"""

import logging
import random
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, DataCollatorForLanguageModeling

from benchmarks.images import print_table
from examples.finetune_gpt2 import LanguageModel, paragraphs
from lightning_pergrad import PerGradCallback
from tests.tables import csv_rows

MODEL, CLEAN, PLANTED = "distilbert/distilgpt2", 380, 5
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


def against_the_oracle(loader):
    """Each sequence's term of the real batch loss, with the dropout masks of the measured step."""

    class Seeded(LanguageModel):
        def training_step(self, batch):
            torch.manual_seed(1)
            return super().training_step(batch)

    batch, callback = next(iter(loader)), PerGradCallback(strict=True)
    L.Trainer(max_steps=1, callbacks=[callback], **QUIET).fit(Seeded(MODEL), DataLoader([batch], None))
    model, targets = LanguageModel(MODEL).model, batch["labels"][:, 1:]
    torch.manual_seed(1)
    logits = model(**batch).logits[:, :-1].flatten(0, 1)
    losses = F.cross_entropy(logits, targets.flatten(), reduction="none").view_as(targets).sum(1)
    norms = []
    for term in losses * len(losses) / (targets != -100).sum():
        grads = torch.autograd.grad(term, list(model.parameters()), retain_graph=True)
        norms.append(sum(grad.double().square().sum() for grad in grads).sqrt())
    error = (callback.last.norms / torch.stack(norms) - 1).abs().max()
    print(f"Uncovered: {callback.last.uncovered or 'nothing'}. Largest relative error of a norm: {error:.1e}.\n")


def main():
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    L.seed_everything(0, verbose=False)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    texts = [tokenizer(text)["input_ids"] for text in paragraphs()]
    kinds = {
        "clean": [tokens[:48] for tokens in random.sample(texts, CLEAN)],
        "clean, four times as long": [tokens[:192] for tokens in sorted(texts, key=len)[-PLANTED:]],
        "clean, six tokens": [tokens[:6] for tokens in random.sample(texts, PLANTED)],
        "garbled": [random.choices(range(50_000), k=40) for _ in range(PLANTED)],
        "one token repeated": [[random.randrange(1000, 20_000)] * 40 for _ in range(PLANTED)],
    }
    labels = np.array([kind for kind, passages in kinds.items() for _ in passages])
    passages = [{"input_ids": tokens} for passages in kinds.values() for tokens in passages]
    loader = DataLoader(passages, 8, shuffle=True, collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False))
    against_the_oracle(loader)

    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(max_epochs=2, callbacks=[PerGradCallback(strict=True)], default_root_dir=folder, **QUIET)
        trainer.fit(LanguageModel(MODEL), loader)
        table = list(csv_rows(Path(folder, "pergrad/samples.csv")))
    rows = []
    for kind in kinds:
        own = [(rank, row) for rank, row in enumerate(table, 1) if labels[int(row["sample"])] == kind]
        ranks = ", ".join(str(rank) for rank, _ in own[:PLANTED]) + (", …" if len(own) > PLANTED else "")
        causes = Counter(row["cause"] for _, row in own if row["cause"])
        named = ", ".join(f"{cause} {count}" for cause, count in causes.items())
        rows.append([kind, len(own), ranks, named, sum(row["flags"] != "0" for _, row in own)])
    print_table(["passages", "count", f"ranks by score, of {len(table)}", "causes", "flagged"], rows)


if __name__ == "__main__":
    main()
