"""Fine-tune a chat model for one epoch with TRL, and save the dataset without the rows that look wrong.

The data asks what Python's functions do, and their docstrings answer. A few rows are spoiled on purpose, and the column
`fault` says how. Training never reads it: it is there to check the result.
"""

import argparse
import importlib
import inspect
import random

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from lightning_pergrad.huggingface import PerGradTrainerCallback

MODULES = ["calendar", "gettext", "heapq", "inspect", "math", "operator", "os.path", "shutil", "statistics", "zlib"]
SYSTEM = "You explain Python's standard library in a sentence or two."
FAULTS = ["empty", "repeated", "random words", "German", "too long"]
GERMAN = [
    "Gibt den größten Wert der Liste zurück, ohne sie dabei zu verändern.",
    "Öffnet die angegebene Datei und liest ihren Inhalt zeilenweise ein.",
    "Prüft, ob beide Objekte denselben Typ haben, und meldet sonst einen Fehler.",
]


def documented_functions():
    for module in MODULES:
        for name, function in inspect.getmembers(importlib.import_module(module), inspect.isroutine):
            words = (inspect.getdoc(function) or "").split("\n\n")[0].split()
            if not name.startswith("_") and 5 <= len(words) <= 25 and words[-1].endswith("."):
                yield f"What does {module}.{name} do?", " ".join(words)


def make_dataset(rows):
    """One row in 16 is spoiled."""
    draw, data = random.Random(0), []
    pairs = draw.sample(list(documented_functions()), rows)
    vocabulary = sorted({word for _, answer in pairs for word in answer.split() if word.isalpha()})
    for row, (question, answer) in enumerate(pairs):
        fault = FAULTS[row // 16 % len(FAULTS)] if row % 16 == 3 else ""
        spoiled = {
            "empty": "",
            "repeated": " ".join(answer.split()[:3] * 8),
            "random words": " ".join(draw.sample(vocabulary, 14)),
            "German": GERMAN[row % len(GERMAN)],
        }
        question = " ".join([question] * 40) if fault == "too long" else question
        prompt = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
        completion = [{"role": "assistant", "content": spoiled.get(fault, answer)}]
        data.append({"prompt": prompt, "completion": completion, "fault": fault})
    return Dataset.from_list(data)


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", rows=160, output="sft"):
    dataset, callback = make_dataset(rows), PerGradTrainerCallback()
    config = SFTConfig(
        output,
        num_train_epochs=1,
        max_length=128,
        shuffle_dataset=True,
        learning_rate=3e-4,
        bf16=torch.cuda.is_available(),
        gradient_checkpointing=False,
    )
    lora = LoraConfig(r=8, target_modules="all-linear")
    SFTTrainer(model, config, train_dataset=dataset, peft_config=lora, callbacks=[callback]).train()

    samples = callback.samples()
    suspects = samples[samples.cause.isin(["empty", "cut_off", "repetition", "unlike"])]
    suspects = suspects.assign(fault=[dataset[row]["fault"] for row in suspects["sample"].tolist()])
    print(suspects[["sample", "cause", "fault"]].to_string(index=False))

    # A row that TRL left out was never seen, and so is not in the table.
    unseen = set(range(len(dataset))) - set(samples["sample"])
    dropped = set(suspects["sample"]) | unseen
    cleaned = dataset.filter(lambda _, row: row not in dropped, with_indices=True)
    cleaned.to_json(f"{output}/cleaned.jsonl")
    print(f"TRL left out rows {sorted(unseen)}. {len(cleaned)} of {len(dataset)} rows are kept.")
    return dataset, samples, cleaned


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=160)
    parser.add_argument("--output", default="sft")
    main(**vars(parser.parse_args()))
