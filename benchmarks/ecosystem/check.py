"""One library's quick start, three times from one seed: with the callback, without it, and under the oracle."""

import argparse
import contextlib
import importlib
import importlib.metadata
import json
import re
import sys
from pathlib import Path

import lightning
import pytorch_lightning
import torch
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.base_plugin import TBContext
from werkzeug.test import Client

from benchmarks.ecosystem.environments import REQUIREMENTS
from benchmarks.ecosystem.shares import Shares, stacked_owners
from lightning_pergrad import PerGradCallback, read_history, read_samples
from lightning_pergrad.dashboard.plugin import PerGradPlugin

#: The step that is held against the oracle. By then the forward pass is replayed, as in most of a run.
STEP = 6
#: The largest error of a norm, over the largest norm.
TOLERANCE = 1e-3
#: This share of the planted samples must have a cause, or be among twice as many of the highest scores.
FOUND = 0.8


class Witness(lightning.Callback, pytorch_lightning.Callback):
    """Keeps each step's keys and measurement, and the last weights."""

    def __init__(self, script):
        self.keys_of, self.keys, self.measured = script.keys, [], {}

    def __deepcopy__(self, memo):
        """Some libraries train with copies of their callbacks."""
        return self

    def __reduce__(self):
        """Others put them in their checkpoints."""
        return dict, ()

    def on_train_start(self, trainer, module):
        torch.use_deterministic_algorithms(True, warn_only=True)  # Otherwise fusion may change the last bits.
        self.loader = trainer.train_dataloader

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        for callback in trainer.callbacks:
            if isinstance(callback, PerGradCallback) and callback.last is not None:
                self.measured[callback.last.step] = callback.last

    def on_train_batch_start(self, trainer, module, batch, index):
        self.keys.append(self.keys_of(batch))

    def on_train_end(self, trainer, module):
        self.weights = [tensor.clone() for tensor in module.state_dict().values() if torch.is_tensor(tensor)]

    def key_of(self, sample):
        """Of the item that has this index in the loader's dataset."""
        dataset, is_batched = self.loader.dataset, self.loader.batch_sampler is not None
        return self.keys_of(self.loader.collate_fn([dataset[sample]] if is_batched else dataset[[sample]]))[0]


class Finished(Exception):
    pass


class Oracle(Witness):
    def __init__(self, script):
        super().__init__(script)
        self.owners, self.is_summed = getattr(script, "owners", None), getattr(script, "IS_SUMMED", False)

    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.global_step == STEP:
            self.size = len(self.keys_of(batch))
            self.shares = Shares(module.parameters(), lambda output: self.owners_of(output, batch)).__enter__()

    def owners_of(self, output, batch):
        given = self.owners and self.owners(output, batch)
        return stacked_owners(output, self.size) if given is None else given

    def on_before_backward(self, trainer, module, loss):
        if trainer.global_step == STEP:
            self.shares.__exit__(None, None, None)
            self.norms = self.shares.norms(loss, self.size) / (self.size if self.is_summed else 1)
            raise Finished


def train(script, folder, callbacks):
    Path(folder).mkdir()
    lightning.seed_everything(0, verbose=False)
    with contextlib.chdir(folder), contextlib.suppress(Finished):
        script.train(callbacks)


def ask_the_tab(folder, route, **question):
    multiplexer = EventMultiplexer().AddRunsFromDirectory(folder)
    provider, flags = MultiplexerDataProvider(multiplexer, folder), argparse.Namespace(logdir=folder)
    plugin = PerGradPlugin(TBContext(data_provider=provider, flags=flags))
    return Client(plugin.get_plugin_apps()[route]).get(query_string=question).json


def previews_in_the_tab(folder, samples):
    runs = ask_the_tab(folder, "/runs")
    if not runs:
        return 0
    answers = [ask_the_tab(folder, "/sample", run=runs[0]["run"], id=sample) for sample in samples]
    return sum(bool(answer and answer.get("preview")) for answer in answers)


def check(name):
    script = importlib.import_module(f"benchmarks.ecosystem.libraries.{name}")
    seen, plain, oracle = Witness(script), Witness(script), Oracle(script)
    train(script, "measured", [PerGradCallback(strict=True), seen])
    train(script, "plain", [plain])
    train(script, "oracle", [oracle])

    are_equal = all(
        torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in zip(seen.weights, plain.weights, strict=True)
    )
    coverage = read_history("measured")[0].coverage.min() * len(seen.measured) / len(seen.keys)
    error = float((seen.measured[STEP].norms - oracle.norms).abs().max() / oracle.norms.max())

    table = read_samples("measured")
    keys = {sample: seen.key_of(sample) for sample in table["sample"].tolist()}
    ids = {step: last.sample_ids.tolist() for step, last in seen.measured.items() if last.sample_ids is not None}
    right = sum([keys.get(sample) for sample in samples] == seen.keys[step] for step, samples in ids.items())
    planted = script.PLANTED & {key for step in seen.keys for key in step}
    top = table["sample"].tolist()[: 2 * len(planted)]
    named = table["sample"][table["cause"] != ""].tolist()
    found, shown = len(planted & {keys[sample] for sample in (*top, *named)}), previews_in_the_tab("measured", top)

    checks = {
        "the weights differ": are_equal,
        "the norms are wrong": error < TOLERANCE,
        "some steps or parameters were not measured": coverage == 1,
        "some ids are wrong": right == len(ids),
        "some samples have no id": len(keys) == len({key for step in seen.keys for key in step}),
        "planted samples were missed": found >= FOUND * len(planted) > 0,
        "the tab lacks previews": shown == len(top) > 0,
    }
    package = re.sub(r"\[.*", "", REQUIREMENTS[name][0])
    print(table.drop(columns="preview").head(len(top)).to_string())
    return {
        "library": f"{package} {importlib.metadata.version(package)}",
        "model": script.__doc__.splitlines()[0].rstrip("."),
        "weights": "equal" if are_equal else "differ",
        "coverage": f"{coverage:.0%}",
        "error of the norms": f"{error:.0e}",
        "ids": f"{right} of {len(seen.keys)} steps",
        "planted": f"{found} of {len(planted)}",
        "previews in the tab": f"{shown} of {len(top)}",
        "notes": sorted({f"not measured: {why}" for last in seen.measured.values() for why in last.uncovered.values()}),
        "faults": [fault for fault, holds in checks.items() if not holds],
    }


if __name__ == "__main__":
    Path("result.json").write_text(json.dumps(check(sys.argv[1])))
