"""What a step costs the host when its rows have other owners every time: packed documents and graphs.

python -m benchmarks.ragged
"""

import contextlib
import copy
import statistics

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Batch
from torch_geometric.nn import GATConv, GCNConv, GINConv, global_mean_pool

from benchmarks import published, trial
from benchmarks.images import print_table
from examples.graph_classifier import KINDS, graph
from lightning_pergrad import capture

_CPU, _ROUNDS, _WARM_UP = torch.device("cpu"), 100, 8
_LAYERS = {
    "GIN": lambda width: GINConv(nn.Sequential(nn.Linear(width, 16), nn.ReLU(), nn.Linear(16, 16))),
    "GCN": lambda width: GCNConv(width, 16),
    "GAT": lambda width: GATConv(width, 8, heads=2),
}


class GraphNetwork(nn.Module):
    def __init__(self, layer, depth=5):
        super().__init__()
        self.layers = nn.ModuleList(layer(16 if position else 8) for position in range(depth))
        self.head = nn.Linear(16, len(KINDS))

    def forward(self, graphs):
        nodes = graphs.x
        for layer in self.layers:
            nodes = layer(nodes, graphs.edge_index).relu()
        return F.cross_entropy(self.head(global_mean_pool(nodes, graphs.batch)), graphs.y)


class Packed(nn.Module):
    def __init__(self, build):
        super().__init__()
        self.model = build()[0].model

    def forward(self, rows):
        return self.model(**rows, use_cache=False).loss


def packed_rows(count=2, length=48):
    """Each row is cut into four documents, anywhere."""
    starts = torch.zeros(count, length, dtype=torch.bool)
    for row in starts:
        row[0] = row[2 + 2 * torch.randperm(length // 2 - 1)[:3]] = True
    places, tokens = torch.arange(length), torch.randint(1, 64, (count, length))
    positions = places - (places * starts).cummax(1).values
    return {"input_ids": tokens, "position_ids": positions, "labels": tokens.masked_fill(starts, -100)}


def graphs(count=32):
    return Batch.from_data_list([graph(KINDS[i % 3], i % 3) for i in range(count)])


#: A model, a function that draws a batch, and the arguments of `capture`.
CASES = {
    **{
        f"{name}, packed": (lambda name=name: Packed(published.NARROW[name]), packed_rows, {"packed": True})
        for name in ("GPT-2", "Llama")
    },
    **{name: (lambda layer=layer: GraphNetwork(layer), graphs, {}) for name, layer in _LAYERS.items()},
}


def stepper(model, options):
    """A function that trains on a batch: under `capture`, unless there are no `options`."""
    optimizer = torch.optim.AdamW(model.parameters(), trial.LR, fused=True)

    def step(batch):
        with contextlib.nullcontext() if options is None else capture(model, batch, **options) as measured:
            loss = model(batch)
            measured.backward(loss) if measured else loss.backward()
        assert not measured or (measured.norms.shape and not measured.uncovered)
        optimizer.step()
        optimizer.zero_grad()

    return step


def row(name):
    torch.manual_seed(0)
    build, draw, options = CASES[name]
    model = build()
    steps = stepper(copy.deepcopy(model), None), stepper(model, options)
    batches = [draw() for _ in range(_WARM_UP + _ROUNDS)]
    pairs = [[trial.seconds(lambda s=s, b=b: s(b), _CPU) for s in steps] for b in batches][_WARM_UP:]
    plain, ratio = statistics.median(seconds for seconds, _ in pairs), trial.ratios(pairs, in_total=False)[0]
    return [name, f"{1000 * plain:.1f} ms", f"{ratio:.2f}"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_table(["model", "plain step", "capture"], [row(name) for name in CASES])
