"""Teach a language model to answer questions on Python's library, with LoRA and without padding.

Each batch is one row of packed documents, and `packed=True` makes each document an example.
"""

import argparse
import importlib
import inspect

import lightning as L
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening

from lightning_pergrad import PerGradCallback

MODULES = ["calendar", "heapq", "itertools", "math", "operator", "os.path", "shutil", "statistics", "textwrap"]


class InstructionModel(L.LightningModule):
    def __init__(self, name):
        super().__init__()
        # With a cache, transformers lets each document attend to those before it.
        model = AutoModelForCausalLM.from_pretrained(name, use_cache=False)
        self.model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")).train()

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=5e-4)


def instructions():
    """A question on each function, which the first paragraph of its docstring answers."""
    for module in MODULES:
        for name, function in inspect.getmembers(importlib.import_module(module), inspect.isroutine):
            if not name.startswith("_") and (text := inspect.getdoc(function)):
                yield f"What does {module}.{name} do?\n", " ".join(text.split("\n\n")[0].split())


def encode(tokenizer, question, answer):
    """Only the answer is trained on."""
    prompt, reply = tokenizer.encode(question), [*tokenizer.encode(answer)[:48], tokenizer.eos_token_id]
    return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}


def main(model="distilbert/distilgpt2", steps=60):
    tokenizer = AutoTokenizer.from_pretrained(model)
    documents = [encode(tokenizer, *pair) for pair in instructions()]
    loader = DataLoader(documents, 8, shuffle=True, collate_fn=DataCollatorWithFlattening())

    callback = PerGradCallback(packed=True, preview=lambda document: tokenizer.decode(document["input_ids"]))
    trainer = L.Trainer(max_steps=steps, log_every_n_steps=5, enable_checkpointing=False, callbacks=[callback])
    trainer.fit(InstructionModel(model), loader)
    return callback


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=60)
    main(**vars(parser.parse_args()))
