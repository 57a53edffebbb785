"""How good, how fast and how large `explain` is. Every experiment calls it with its default settings.

    python -m benchmarks.influence [datamodels] [backdoor] [answers] [memory] [--seeds 0 1]

The first sets Kronfluence beside it, if that is installed. What takes long to train is kept in the folder `--cache`.
"""

import argparse
import copy
import importlib.util
import math
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import datamodels, faults
from benchmarks.images import print_table
from lightning_pergrad import explain

#: The batch size of the passes over images, ours and Kronfluence's.
BATCH = 250
SHARES = {"flipped": 0.03, "lookalike": 0.03, "rotated": 0.005, "foreign": 0.005, "duplicate": 0.01, "backdoor": 0.01}
#: The class of the backdoor, and the number of queries that each try to find it alone.
TARGET, TRIGGERED = 1, 20


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def ours(model, samples, queries):
    return explain(model, DataLoader(TensorDataset(*samples), BATCH), queries, loss=classify, progress=False)


def kronfluence(model, samples, queries):
    """EK-FAC with its heuristic damping, which is the better of its two here."""
    from kronfluence.analyzer import Analyzer, prepare_model
    from kronfluence.arguments import ScoreArguments
    from kronfluence.task import Task

    class Classification(Task):
        def compute_train_loss(self, batch, model, sample=False):
            logits = model(batch[0])
            labels = torch.distributions.Categorical(logits=logits.detach()).sample() if sample else batch[1]
            return F.cross_entropy(logits, labels, reduction="sum")

        def compute_measurement(self, batch, model):
            return self.compute_train_loss(batch, model)

    task, samples, queries = Classification(), TensorDataset(*samples), TensorDataset(*queries)
    with tempfile.TemporaryDirectory() as folder:
        prepared = prepare_model(copy.deepcopy(model), task)
        analyzer = Analyzer("peer", prepared, task, cpu=True, disable_tqdm=True, output_dir=folder)
        analyzer.fit_all_factors("factors", samples, per_device_batch_size=BATCH)
        analyzer.compute_pairwise_scores(
            "scores", "factors", queries, samples, len(queries), BATCH, score_args=ScoreArguments(damping_factor=None)
        )
        return analyzer.load_pairwise_scores("scores")["all_modules"]


def predicting_retraining(options):
    contenders = {"explain": lambda *arguments: ours(*arguments).influence}
    if importlib.util.find_spec("kronfluence"):
        importlib.import_module("kronfluence")
        contenders["Kronfluence"] = kronfluence
    rows = []
    for seed in options.seeds:
        model, (samples, queries) = datamodels.trained(seed), datamodels.data(seed)
        for name, contender in contenders.items():
            start = time.process_time()
            scores = contender(model, samples, queries)
            seconds = time.process_time() - start
            rows.append([seed, name, f"{datamodels.score(scores, seed, options.cache):.3f}", f"{seconds:.1f}"])
    print_table(["seed", "scores", "linear datamodeling score", "CPU seconds"], rows)


def with_a_backdoor(kind, seed):
    """A model, its data, and test images that it takes for the backdoor's class only once they have the trigger."""
    torch.manual_seed(seed)
    data, model = faults.plant(faults.fashion(), SHARES, target=TARGET), faults.network(kind)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    for rows in (rows for _ in range(10) for rows in torch.randperm(len(data.y)).split(64)):
        optimizer.zero_grad()
        classify(model, data.x[rows], data.y[rows]).backward()
        optimizer.step()
    clean = data.test[0][:200]
    stamped = faults.triggered(clean.clone(), "square")
    is_fooled = (model(stamped).argmax(1) == TARGET) & (model(clean).argmax(1) != TARGET)
    return model, data, stamped[is_fooled][:TRIGGERED]


def finding_a_backdoor(options):
    rows = []
    for seed in options.seeds:
        for kind in ("mlp", "cnn"):
            model, data, images = with_a_backdoor(kind, seed)
            found = ours(model, (data.x, data.y), (images, torch.full((len(images),), TARGET)))
            planted = torch.from_numpy(data.planted["backdoor"])
            cells = []
            for scores in (found.similarity, found.influence):
                precision = torch.isin(scores.topk(len(planted)).indices, planted).float().mean(1)
                cells.append(f"{precision.median():.2f} ({precision.min():.2f} to {precision.max():.2f})")
            rows.append([seed, kind, *cells])
    print_table(["seed", "model", "precision of `similarity`", "of `influence`"], rows)


def bm25(texts, question, saturation=1.2, length_weight=0.75):
    """Robertson's score of each text, with Lucene's weights for the words."""
    documents = [Counter(re.findall(r"\w+", text.lower())) for text in texts]
    lengths = torch.tensor([float(document.total()) for document in documents])
    scores = torch.zeros(len(texts))
    for word in set(re.findall(r"\w+", question.lower())):
        counts = torch.tensor([float(document[word]) for document in documents])
        having = int(counts.count_nonzero())
        weight = math.log(1 + (len(texts) - having + 0.5) / (having + 0.5))
        half = saturation * (1 - length_weight + length_weight * lengths / lengths.mean())
        scores += weight * counts * (saturation + 1) / (counts + half)
    return scores


def finding_false_answers(options):
    from benchmarks import false_answers

    data = false_answers.rows()
    train, queries = false_answers.loaders(data)
    model = false_answers.fine_tuned(train, options.cache)
    found = explain(model, train, queries, loss=lambda model, batch: model(**batch).loss, log_dir=options.cache)
    rows = []
    for query, (question, answer, planted) in enumerate(zip(data.questions, data.answers, data.planted, strict=True)):
        rankings = found.similarity[query], found.influence[query], bm25(data.texts, question + answer)
        counts = [len(set(planted) & set(scores.topk(20).indices.tolist())) for scores in rankings]
        rows.append([answer.strip(), f"{math.exp(-found.queries['loss'][query]):.2f}", *counts])
    print_table(["false answer", "its probability", "in the top 20 of `similarity`", "of `influence`", "of BM25"], rows)


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def memory(options):
    """The peak above what the process held before the call, which only Linux tells."""
    model, rows = datamodels.trained(0), []
    parameters = sum(parameter.numel() for parameter in model.parameters())
    for times in (1, 10):
        samples, queries = datamodels.data(0, times)
        Path("/proc/self/clear_refs").write_text("5")
        before, start = resident_bytes("VmRSS"), time.process_time()
        shape = ours(model, samples, queries).influence.shape
        sizes = resident_bytes("VmHWM") - before, 8 * shape.numel(), 4 * shape[1] * parameters
        cells = (f"{size / 2**20:,.0f}" for size in sizes)
        rows.append([f"{shape[1]:,}", f"{shape[0]:,}", *cells, f"{time.process_time() - start:.0f}"])
    header = ["samples", "queries", "peak MiB", "of which scores", "all gradients would take", "CPU seconds"]
    print_table(header, rows)


EXPERIMENTS = {
    "memory": memory,  # First, as memory that other experiments have freed would be used again unseen.
    "datamodels": predicting_retraining,
    "backdoor": finding_a_backdoor,
    "answers": finding_false_answers,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiments", nargs="*", help="all by default")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir(), "pergrad-influence"))
    options = parser.parse_args()
    if unknown := set(options.experiments) - EXPERIMENTS.keys():
        parser.error(f"there is no experiment {unknown.pop()!r}")
    options.cache.mkdir(parents=True, exist_ok=True)
    for name in options.experiments or EXPERIMENTS:
        EXPERIMENTS[name](options)
        print()


if __name__ == "__main__":
    main()
