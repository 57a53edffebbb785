"""Message passing on molecules."""

import itertools

import lightning as L
import numpy as np
from chemprop import data, featurizers, models, nn

from benchmarks.ecosystem.inputs import BATCH, COUNT, FAULTY, QUIET

CHAINS = (chain for length in range(2, 7) for chain in itertools.product(("C", "CO", "CN"), repeat=length))
SMILES = ["".join(chain) for chain in itertools.islice(CHAINS, COUNT)]
TARGETS = np.array([4 * each.count("O") / len(each) for each in SMILES]) + np.random.default_rng(0).normal(
    0, 0.02, COUNT
)
TARGETS[FAULTY] += 4
PLANTED = set(TARGETS[FAULTY].astype("float32").tolist())


def train(callbacks):
    points = [data.MoleculeDatapoint.from_smi(*pair) for pair in zip(SMILES, TARGETS[:, None], strict=True)]
    dataset = data.MoleculeDataset(points, featurizers.SimpleMoleculeMolGraphFeaturizer())
    head = nn.RegressionFFN(input_dim=32, hidden_dim=32)
    model = models.MPNN(nn.BondMessagePassing(d_h=32), nn.MeanAggregation(), head, batch_norm=True)
    trainer = L.Trainer(logger=False, max_epochs=3, callbacks=callbacks, **QUIET)
    trainer.fit(model, data.build_dataloader(dataset, batch_size=BATCH, seed=0))


def keys(batch):
    return batch.Y[:, 0].tolist()


def owners(output, batch):
    atoms = batch.bmg.batch
    bonds = atoms[batch.bmg.edge_index[0]]
    return {len(atoms): atoms[:, None], len(bonds): bonds[:, None]}.get(len(output))
