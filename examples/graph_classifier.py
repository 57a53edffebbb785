"""Tell three kinds of random graph apart with torch_geometric. Each graph is an example, and a few are mislabelled."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GINConv, global_mean_pool
from torch_geometric.utils import degree, to_undirected

from lightning_pergrad import PerGradCallback

KINDS = ["ring", "tree", "star"]
MISLABELLED = [7, 70, 170]


def graph(kind, label):
    size = int(torch.randint(8, 30, ()))
    nodes = torch.arange(size)
    earlier = (torch.rand(size) * nodes).long()
    neighbours = {"ring": nodes.roll(1), "tree": earlier, "star": earlier % 2}[kind]
    edges = to_undirected(torch.stack([nodes, neighbours])[:, nodes != neighbours])
    features = F.one_hot(degree(edges[0], size).long().clamp(max=7), 8).float()
    return Data(features, edges, y=torch.tensor([label]))


class GraphClassifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(GINConv(nn.Sequential(nn.Linear(width, 32), nn.Tanh())) for width in (8, 32))
        self.head = nn.Linear(32, len(KINDS))

    def training_step(self, graphs):
        nodes = graphs.x
        for layer in self.layers:
            nodes = layer(nodes, graphs.edge_index)
        return F.cross_entropy(self.head(global_mean_pool(nodes, graphs.batch)), graphs.y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def main(epochs=10):
    L.seed_everything(0)
    data = [graph(KINDS[i % 3], (i + (i in MISLABELLED)) % 3) for i in range(192)]

    callback = PerGradCallback()
    trainer = L.Trainer(max_epochs=epochs, log_every_n_steps=6, enable_checkpointing=False, callbacks=[callback])
    trainer.fit(GraphClassifier(), DataLoader(data, batch_size=32, shuffle=True))
    return callback


if __name__ == "__main__":
    main()
    print(f"The graphs with wrong labels were {MISLABELLED}.")
