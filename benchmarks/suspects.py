"""How well the sample score finds planted faults, beside mean loss, area under the margin and cleanlab.

python -m benchmarks.suspects
"""

import argparse
import itertools
import logging
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from cleanlab.rank import get_label_quality_scores
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.images import EPOCHS, classifier, load, print_table
from lightning_pergrad import PerGradCallback
from lightning_pergrad.reporting.formats import read_samples

METHODS = ("score", "mean loss", "AUM", "cleanlab", "mean norm")
FAULTS = ("labels", "inputs", "both")


class Task(L.LightningModule):
    """An ordinary training step. The sums that it keeps are for the baselines, and the callback does not see them."""

    def __init__(self, net, count):
        super().__init__()
        self.net, self.losses, self.margins = net, torch.zeros(count), torch.zeros(count)

    def training_step(self, batch):
        logits = self.net(batch[0])
        self.latest = logits.detach()
        return F.cross_entropy(logits, batch[1])

    def on_train_batch_end(self, outputs, batch, batch_idx):
        _, labels, index = batch
        self.losses[index] += F.cross_entropy(self.latest, labels, reduction="none")
        others = self.latest.scatter(1, labels[:, None], -torch.inf).amax(1)
        self.margins[index] += self.latest.gather(1, labels[:, None])[:, 0] - others

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def plant(images, labels, fault):
    order, count = torch.randperm(len(labels)), len(labels)
    flipped, noisy = torch.zeros(2, count, dtype=torch.bool)
    flipped[order[: count // 10]] = fault != "inputs"
    noisy[order[-(count // 50) :]] = fault != "labels"
    labels = torch.where(flipped, (labels + torch.randint(1, 10, (count,))) % 10, labels)
    return (
        torch.where(noisy[:, None, None, None], torch.rand_like(images), images),
        labels,
        flipped.numpy(),
        noisy.numpy(),
    )


def cross_validated(kind, images, labels, epochs):
    """Out-of-sample probabilities from five more runs. Fewer epochs keep them from fitting the wrong labels."""
    probabilities, folds = torch.empty(len(labels), 10), torch.randperm(len(labels)) % 5
    for fold in range(5):
        net, rest = classifier(kind, images.shape[-1]), torch.where(folds != fold)[0]
        optimizer = torch.optim.Adam(net.parameters())
        for index in (part for _ in range(epochs) for part in rest[torch.randperm(len(rest))].split(64)):
            optimizer.zero_grad()
            F.cross_entropy(net(images[index]), labels[index]).backward()
            optimizer.step()
        probabilities[folds == fold] = net(images[folds == fold]).detach().softmax(1)
    return probabilities.numpy()


def experiment(data, kind, fault, seed):
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(seed)
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    images, labels, flipped, noisy = plant(*load(data), fault)
    task = Task(classifier(kind, images.shape[-1]), len(labels))
    with tempfile.TemporaryDirectory() as folder:
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = L.Trainer(
            max_epochs=EPOCHS[data], callbacks=[PerGradCallback(strict=True)], default_root_dir=folder, **quiet
        )
        trainer.fit(task, DataLoader(TensorDataset(images, labels, torch.arange(len(labels))), 64, shuffle=True))
        rows = sorted(read_samples(Path(folder, "pergrad/samples.csv")), key=lambda row: int(row["sample"]))
    score, norm = (np.array([float(row[name]) for row in rows]) for name in ("score", "mean_norm"))
    quality = get_label_quality_scores(labels.numpy(), cross_validated(kind, images, labels, EPOCHS[data] // 3))
    scores = score, task.losses.numpy(), -task.margins.numpy(), -quality, norm
    return dict(zip(METHODS, scores, strict=True)), flipped, noisy, np.array([row["cause"] == "input" for row in rows])


def judge(score, planted, clean):
    """AUROC, and precision at the true count, among the planted samples of one kind and the clean ones."""
    score, truth = score[planted | clean], planted[planted | clean]
    return roc_auc_score(truth, score), truth[np.argsort(-score)[: truth.sum()]].mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", nargs="+", default=list(EPOCHS), choices=list(EPOCHS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    settings, rows = list(itertools.product(options.data, ("mlp", "cnn"), FAULTS)), []
    with ProcessPoolExecutor(options.processes) as pool:
        runs = [[pool.submit(experiment, *setting, seed) for seed in range(options.seeds)] for setting in settings]
        for (data, kind, fault), futures in zip(settings, runs, strict=True):
            results = [future.result() for future in futures]
            for column, target in [(c, t) for c, t in enumerate(FAULTS[:2]) if fault in (t, "both")]:
                cells = []
                for method in METHODS:
                    judged = [
                        judge(scores[method], kinds[column], ~(kinds[0] | kinds[1])) for scores, *kinds in results
                    ]
                    cells.append("{:.4f} / {:.2f}".format(*np.mean(judged, 0)))
                right = np.mean([(kinds[2][kinds[column]] == column).mean() for _, *kinds in results])
                rows.append(
                    [data, kind, f"{target}, with both planted" if fault == "both" else target, *cells, f"{right:.1%}"]
                )
    print_table(["data", "model", "finding", *METHODS, "cause right"], rows)


if __name__ == "__main__":
    main()
