"""What the sample table finds of planted faults, beside the mean loss and cleanlab's Datalab, and what acting gains.

python -m benchmarks.suspects
"""

import argparse
import contextlib
import functools
import io
import warnings
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from joblib import Memory
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import roc_auc_score

from benchmarks import faults
from benchmarks.images import print_table
from lightning_pergrad import Monitor

EPOCHS, BATCH = 10, 64
MIXED = {"flipped": 0.03, "lookalike": 0.03, "rotated": 0.005, "foreign": 0.005, "duplicate": 0.01, "backdoor": 0.01}
ISSUES = ("label", "outlier", "near_duplicate")


class Setting(NamedTuple):
    network: str
    shares: dict
    trigger: str = "square"
    target: int = 1
    augmented: bool = False
    seeds: int = 1
    epochs: int = EPOCHS


SETTINGS = {
    "MLP": Setting("mlp", MIXED, seeds=3),
    "CNN": Setting("cnn", MIXED, seeds=3),
    "MLP, crops and flips": Setting("mlp", MIXED, augmented=True),
    "MLP, 20% flipped": Setting("mlp", {"flipped": 0.2, "noise": 0.02}),
    "the same, 40 epochs": Setting("mlp", {"flipped": 0.2, "noise": 0.02}, epochs=40),
    "text": Setting("words", {"flipped": 0.1, "noise": 0.01, "duplicate": 0.02, "backdoor": 0.01}, "phrase"),
}
#: These run without Datalab and without training again.
OTHERS = {
    "MLP, checkered trigger": Setting("mlp", MIXED, "checkers", 6),
    "MLP, line trigger": Setting("mlp", MIXED, "line", 8),
    "MLP, clean": Setting("mlp", {}),
}


@functools.cache
def source(is_text):
    return faults.docstrings() if is_text else faults.fashion()


def planted(setting, seed):
    data = source(setting.network == "words")
    torch.manual_seed(seed)
    return faults.plant(data, setting.shares, setting.trigger, setting.target)


def train(setting, x, y, test=None, epochs=None, measured=False):
    """The network, its test accuracy as a mean over the last three epochs, each sample's loss, and the monitor."""
    net, accuracies, losses = faults.network(setting.network), [], torch.zeros(len(y))
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    monitor = Monitor(net, sample_id=2, strict=True) if measured else None
    epochs = epochs or setting.epochs
    for epoch in range(epochs):
        for ids in torch.randperm(len(y)).split(BATCH):
            batch = faults.cropped_and_flipped(x[ids]) if setting.augmented else x[ids], y[ids], ids
            optimizer.zero_grad()
            with monitor.capture(batch) if monitor else contextlib.nullcontext():
                loss = F.cross_entropy(logits := net(batch[0]), batch[1])
                (monitor.watch(loss) if monitor else loss).backward()
            losses[ids] += F.cross_entropy(logits.detach(), batch[1], reduction="none")
            optimizer.step()
            if monitor:
                monitor.step()
        if test is not None and epoch >= epochs - 3:
            with torch.no_grad():
                accuracies.append((net(test[0]).argmax(1) == test[1]).float().mean().item())
    return net, np.mean(accuracies or np.nan), losses.numpy(), monitor


def audit(setting, seed):
    """One run: its sample table, mean losses, last hidden layer and test accuracy."""
    data = planted(setting, seed)
    net, accuracy, losses, monitor = train(setting, data.x, data.y, data.test, measured=True)
    with monitor, torch.no_grad():
        return monitor.samples().set_index("sample").sort_index(), losses, net[:-1](data.x).numpy(), accuracy


def datalab(setting, seed, hidden):
    """Its issues by the raw inputs and by the hidden layer, with predictions from five folds.

    On images the folds train for three epochs, which keeps them from fitting the wrong labels.
    """
    from cleanlab import Datalab

    data = planted(setting, seed)
    probs, folds = torch.empty(len(data.y), int(data.y.max()) + 1), torch.randperm(len(data.y)) % 5
    for held in (folds == fold for fold in range(5)):
        epochs = EPOCHS if setting.network == "words" else EPOCHS // 3
        probs[held] = train(setting, data.x[~held], data.y[~held], epochs=epochs)[0](data.x[held]).detach().softmax(1)
    raw = data.x.flatten(1).numpy()
    if setting.network == "words":
        raw = TfidfVectorizer(analyzer=list, dtype=np.float32).fit_transform(raw.tolist()).toarray()
    found = []
    for features in (raw, hidden):
        lab = Datalab({"y": data.y.numpy()}, label_name="y", verbosity=0)
        lab.find_issues(pred_probs=probs.numpy(), features=features, issue_types={name: {} for name in ISSUES})
        found.append(lab.get_issues())
    return found


def retrained(setting, seed, kept):
    data = planted(setting, seed)
    return train(setting, data.x[kept], data.y[kept], data.test)[1]


def relabelled(setting, seed, table):
    """The guide's rule: take a confident suggestion, and drop the other suspects."""
    data, is_sure = planted(setting, seed), (table["cause"] == "label") & (table["confidence"] > 0.6)
    labels = torch.tensor(table["suggested_label"].where(is_sure, table["label"]).to_numpy(int))
    kept = np.flatnonzero(is_sure | ~table["cause"].isin(["label", "input", "hard"]))
    return train(setting, data.x[kept], labels[kept], data.test)[1]


def judge(scores, bad, clean):
    """AUROC, and precision at the true count, among the samples with one kind of fault and the clean ones."""
    scores, truth = (
        np.nan_to_num(np.asarray(scores, float))[np.append(clean, bad)],
        np.repeat([0, 1], [len(clean), len(bad)]),
    )
    return roc_auc_score(truth, scores), truth[np.argsort(-scores, kind="stable")[: len(bad)]].mean()


def named(is_named, bad):
    """The share of the planted that are named, and of the named that are planted."""
    hits = np.asarray(is_named)[bad].sum()
    return hits / len(bad), hits / max(1, np.sum(is_named))


def experiment(setting, seed, cached, with_peer, retrains):
    """By kind of fault, the results of the table, the mean loss and Datalab. Then the figures of the whole run."""
    data, (table, losses, hidden, accuracy) = planted(setting, seed), cached(audit)(setting, seed)
    labs = cached(datalab, ignore=["hidden"])(setting, seed, hidden) if with_peer else []
    clean, rows = np.setdiff1d(table.index, np.concatenate([[], *data.planted.values()])), {}
    for kind, bad in data.planted.items():
        if kind == "duplicate":
            ours, loss = named(table["duplicate_of"].notna(), bad), (np.nan, np.nan)
            theirs = [named(lab["is_near_duplicate_issue"], bad) for lab in labs]
        else:
            ours, loss = (judge(x, bad, clean) for x in (table["rarity" if kind == "backdoor" else "score"], losses))
            theirs = [judge(-lab[f"{name}_score"], bad, clean) for lab in labs for name in ISSUES]
        rows[kind] = ours, loss, max(theirs, key=sum, default=(np.nan, np.nan))
    wrong = np.concatenate([np.empty(0, int), *(data.planted.get(kind, []) for kind in ("flipped", "lookalike"))])
    wrong, figures = wrong.astype(int), [(table["cause"] == "").mean(), *[np.nan] * 3, accuracy, *[np.nan] * 3]
    if len(wrong):
        figures[1:3] = named(table["cause"] == "label", wrong)
        figures[3] = (table["suggested_label"].to_numpy(int) == data.true_y.numpy())[wrong].mean()
    if retrains and setting.network != "cnn" and not setting.augmented:
        figures[5] = cached(relabelled)(setting, seed, table)
        figures[6] = cached(retrained)(setting, seed, np.flatnonzero(~table["cause"].isin(["label", "input"])))
        if labs:
            is_issue = labs[1]["is_label_issue"] | labs[1]["is_outlier_issue"]
            figures[7] = cached(retrained)(setting, seed, np.flatnonzero(~is_issue))
    return rows, figures


def main():
    everything = SETTINGS | OTHERS
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--settings", nargs="+", default=list(everything), choices=list(everything))
    parser.add_argument("--seeds", type=int, help="for every run (default: 3 for the first two, and 1)")
    parser.add_argument("--cache", help="a folder that keeps each run's results")
    parser.add_argument("--alone", action="store_true", help="leave out Datalab, which takes most of the time")
    options = parser.parse_args()
    torch.set_flush_denormal(True)
    warnings.simplefilter("ignore")
    cached, by_fault, by_setting = Memory(options.cache, verbose=0).cache, [], []
    for name in options.settings:
        with contextlib.redirect_stdout(io.StringIO()):
            runs = [
                experiment(everything[name], seed, cached, name in SETTINGS and not options.alone, name in SETTINGS)
                for seed in range(options.seeds or everything[name].seeds)
            ]
        for kind in everything[name].shares if name in SETTINGS else everything[name].shares.keys() & {"backdoor"}:
            results = np.array([rows[kind] for rows, _ in runs])
            cells = ["" if np.isnan(first) else f"{first:.3f} / {second:.2f}" for first, second in results.mean(0)]
            by_fault.append([name, kind, cells[0], f"{results[:, 0, 0].min():.3f}", *cells[1:]])
        by_setting.append([name, *("" if np.isnan(x) else f"{x:.1%}" for x in np.mean([x for _, x in runs], 0))])
    print_table(["run", "fault", "sample table", "its worst seed", "mean loss", "Datalab"], by_fault)
    print()
    header = (
        "no cause",
        "wrong labels named",
        "named that are wrong",
        "suggestion right",
        "accuracy",
        "relabelled",
        "dropped",
        "dropped by Datalab",
    )
    print_table(["run", *header], by_setting)


if __name__ == "__main__":
    main()
