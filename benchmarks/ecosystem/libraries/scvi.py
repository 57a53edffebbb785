"""scVI, on counts of genes."""

import anndata
import numpy as np
import scvi

from benchmarks.ecosystem.inputs import BATCH, COUNT, FAULTY, checksums

random = np.random.default_rng(0)
RATES = random.gamma(0.7, 6, (3, 40))[random.integers(3, size=COUNT)]
RATES[FAULTY] = random.permuted(RATES[FAULTY], axis=1)
COUNTS = random.poisson(RATES).astype("float32")
PLANTED = set(checksums(COUNTS[FAULTY]))


def train(callbacks):
    scvi.settings.seed = 0
    cells = anndata.AnnData(COUNTS)
    scvi.model.SCVI.setup_anndata(cells)
    model = scvi.model.SCVI(cells, n_hidden=32)
    model.train(25, accelerator="cpu", batch_size=BATCH, callbacks=callbacks, enable_progress_bar=False)


def keys(batch):
    return checksums(batch["X"])
