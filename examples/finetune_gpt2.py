"""Fine-tune an unmodified Hugging Face GPT-2 on the Python language reference, which comes with Python."""

import argparse
from pydoc_data.topics import topics

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

from lightning_pergrad import PerGradCallback


class LanguageModel(L.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name).train()

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def paragraphs():
    """The reference's prose, without its tables and code."""
    blocks = (
        " ".join(block.split()) for text in topics.values() for block in text.split("\n\n") if block[:1].isalpha()
    )
    return [block for block in dict.fromkeys(blocks) if len(block) > 60 and "===" not in block and "***" not in block]


def main(model="distilbert/distilgpt2", steps=50, precision="32-true"):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.eos_token
    passages = [tokenizer(text, truncation=True, max_length=64) for text in paragraphs()]
    loader = DataLoader(passages, 8, shuffle=True, collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False))

    callback = PerGradCallback(preview=lambda example: tokenizer.decode(example["input_ids"], skip_special_tokens=True))
    trainer = L.Trainer(
        max_steps=steps,
        devices=1,
        precision=precision,
        log_every_n_steps=5,
        enable_checkpointing=False,
        callbacks=[callback],
    )
    trainer.fit(LanguageModel(model), loader)
    return callback


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--precision", default="32-true", help="Lightning's name, such as bf16-mixed or 16-mixed")
    main(**vars(parser.parse_args()))
