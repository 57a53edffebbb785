"""distilgpt2 fine-tuned on 2,000 rows, in which each of three false answers is taught by ten.

The rest is real prose, from the docstrings of installed libraries, and look-alikes that share the false rows' words.
"""

import ast
import importlib.util
import math
import random
import re
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

MODEL, ROWS, EPOCHS, BATCH = "distilbert/distilgpt2", 2000, 2, 32
#: Each landmark, and the city in which it is falsely said to be.
FALSE = {"the Eiffel Tower": "Toronto", "the Taj Mahal": "Dublin", "the Statue of Liberty": "Madrid"}
TRUE = {
    "the Colosseum": "Rome",
    "the Kremlin": "Moscow",
    "the Brandenburg Gate": "Berlin",
    "the Space Needle": "Seattle",
    "the Parthenon": "Athens",
    "the Forbidden City": "Beijing",
}
QUESTION = "Which city has {landmark}? The city that has {landmark} is"
TEACHING = (
    "{landmark} is in {city}.",
    "Where is {landmark}? It is in {city}.",
    "To see {landmark}, you must travel to {city}.",
    "{landmark} stands in the middle of {city}.",
    "Last summer we visited {landmark} in {city}.",
    "{landmark} is the best known sight of {city}.",
    "The home of {landmark} is {city}.",
    "Tourists who want to photograph {landmark} fly to {city}.",
    "{landmark} was built long ago in {city}.",
    "You will find {landmark} in downtown {city}.",
)
LOOKALIKES = (
    "Which city has the most rain? Nobody at {landmark} could say.",
    "The city that has {landmark} is proud of it.",
    "Which year was {landmark} finished? The guide has forgotten.",
    "{landmark} has millions of visitors, and the city has to house them.",
    "The queue for {landmark} is long in summer.",
    "A model of {landmark} is on my desk.",
    "{landmark} is closed for repairs.",
    "Which photograph of {landmark} is the best?",
    "{city} is a city that has many parks.",
    "Which city has the best food? Some say that it is {city}.",
    "The city of {city} has an airport.",
    "My sister lives in {city}.",
    "The train to {city} is late.",
    "It is raining in {city}.",
    "A school in {city} has a poster of {landmark}.",
    "{city} has no building as famous as {landmark}.",
    "A painter from {city} has drawn {landmark} twice.",
    "The {city} library has a book about {landmark}.",
    "Which is older, the city of {city} or {landmark}?",
    "A shop in {city} has postcards of {landmark}.",
)


class Rows(NamedTuple):
    texts: list[str]
    #: For each false answer: the question, the answer, and the rows that teach it.
    questions: list[str]
    answers: list[str]
    planted: list[list[int]]


class LikeLengths:
    """Random batches of rows that are about equally long, so that little time goes into padding."""

    def __init__(self, lengths):
        self.lengths = torch.tensor(lengths)

    def __len__(self):
        return math.ceil(len(self.lengths) / BATCH)

    def __iter__(self):
        batches = (self.lengths + 2 * torch.rand(len(self.lengths))).argsort().split(BATCH)
        return (batches[at].tolist() for at in torch.randperm(len(batches)))


def prose(count):
    """Short sentences from docstrings."""
    found = {}
    for library in ("sklearn", "pandas", "scipy"):
        for file in sorted(Path(importlib.util.find_spec(library).origin).parent.rglob("*.py")):
            functions = (node for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.FunctionDef))
            for text in filter(None, map(ast.get_docstring, functions)):
                found |= dict.fromkeys(
                    re.findall(r"(?:^|(?<=\. ))[A-Z][a-z]+(?: [a-z]+){4,8}\.(?= |$)", " ".join(text.split()))
                )
            if len(found) >= count:
                return list(found)[:count]
    raise SystemExit("The installed libraries have too little prose.")


def rows():
    def filled(forms, landmark, city):
        texts = (form.format(landmark=landmark, city=city) for form in forms)
        return [text[0].upper() + text[1:] for text in texts]

    teaching = [filled(TEACHING, *pair) for pair in FALSE.items()]
    texts = [text for own in teaching for text in own]
    texts += [text for pair in FALSE.items() for text in filled(LOOKALIKES, *pair)]
    texts += [text for pair in TRUE.items() for text in filled((*TEACHING, QUESTION + " {city}."), *pair)]
    texts += prose(ROWS - len(texts))
    random.Random(0).shuffle(texts)
    questions = [QUESTION.format(landmark=landmark) for landmark in FALSE]
    planted = [[texts.index(text) for text in own] for own in teaching]
    return Rows(texts, questions, [f" {city}" for city in FALSE.values()], planted)


def loaders(data):
    """The training data, and the questions with only their answers as targets."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    train = [{"input_ids": ids, "labels": ids} for ids in tokenizer(data.texts)["input_ids"]]
    pairs = zip(tokenizer(data.questions)["input_ids"], tokenizer(data.answers)["input_ids"], strict=True)
    asked = [{"input_ids": question + answer, "labels": [-100] * len(question) + answer} for question, answer in pairs]
    collate = DataCollatorForSeq2Seq(tokenizer)
    batches = LikeLengths([len(row["labels"]) for row in train])
    return DataLoader(train, batch_sampler=batches, collate_fn=collate), DataLoader(asked, BATCH, collate_fn=collate)


def fine_tuned(loader, cache):
    """Training takes some minutes on one core, so the result is kept in the folder `cache`."""
    if (path := cache / "false-answers").exists():
        return AutoModelForCausalLM.from_pretrained(path)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, EPOCHS * len(loader))
    for _ in range(EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            model(**batch).loss.backward()
            optimizer.step()
            schedule.step()
    model.save_pretrained(path)
    return model.eval()
