"""Fine-tune GPT-2 on a mixture, and find the source that pulls against the rest though its loss looks ordinary.

The texts are made up. Those of the source "scraped" are like the others, but end with a line break where the others
have the end-of-text token, so they teach the model not to stop.
"""

import argparse
import random

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_pergrad import PerGradCallback

NAMES = "Anna Ben Chris David Emma Frank Grace Henry Jack Kate Laura Mark Nick Paul Sam Tom".split()
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()
TOPICS = {
    "sales": ("bought", "books shoes paint tickets flowers stamps tools wine chairs lamps maps toys".split()),
    "trips": ("visited", "Paris Rome Berlin Tokyo Cairo Boston Sydney Madrid Oslo Delhi Dublin Vienna".split()),
    "meals": ("cooked", "rice pasta soup fish beans eggs chicken potatoes noodles steak corn curry".split()),
}
SHARES = {"sales": 0.3, "trips": 0.25, "meals": 0.25, "scraped": 0.2}


class FineTuning(L.LightningModule):
    """Trains the last two blocks, which keeps the example quick on a CPU."""

    def __init__(self, name):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name).train().requires_grad_(False)
        self.model.transformer.h[-2:].requires_grad_()

    def training_step(self, batch):
        return self.model(batch["input_ids"], labels=batch["input_ids"]).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.transformer.h[-2:].parameters(), lr=2e-4)


def record(tokenizer):
    (source,) = random.choices(list(SHARES), list(SHARES.values()))
    verb, things = TOPICS.get(source) or random.choice(list(TOPICS.values()))
    end = "\n" if source == "scraped" else tokenizer.eos_token
    text = f" {random.choice(NAMES)} {verb} {random.choice(things)} on {random.choice(DAYS)}.{end}"
    return {"input_ids": torch.tensor(tokenizer(text).input_ids), "source": source}


def main(model="distilbert/distilgpt2", steps=120, seed=0):
    L.seed_everything(seed)
    tokenizer = AutoTokenizer.from_pretrained(model)
    loader = DataLoader([record(tokenizer) for _ in range(16 * steps)], 16, shuffle=True)

    callback = PerGradCallback(group="source", tokenizer=tokenizer)
    trainer = L.Trainer(max_epochs=1, devices=1, log_every_n_steps=5, enable_checkpointing=False, callbacks=[callback])
    trainer.fit(FineTuning(model), loader)
    print(callback.groups().round(2).to_string(index=False))
    print(callback.group_cosines().round(2))
    return callback


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
