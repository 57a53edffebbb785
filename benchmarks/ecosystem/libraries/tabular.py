"""An MLP with embeddings of categories."""

import numpy as np
import pandas as pd
from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
from pytorch_tabular.models import CategoryEmbeddingModelConfig

from benchmarks.ecosystem.inputs import BATCH, COUNT, FAULTY

random = np.random.default_rng(0)
FRAME = pd.DataFrame(random.normal(size=(COUNT, 3)), columns=["a", "b", "c"])
FRAME["kind"] = random.choice(["red", "green", "blue"], COUNT)
FRAME["target"] = (FRAME.a - FRAME.b / 2 + (FRAME.kind == "red")).astype("float32")
FRAME.loc[FAULTY, "target"] += 6
PLANTED = set(FRAME.target[FAULTY].tolist())


def train(callbacks):
    model = TabularModel(
        data_config=DataConfig(target=["target"], continuous_cols=["a", "b", "c"], categorical_cols=["kind"]),
        model_config=CategoryEmbeddingModelConfig(task="regression", layers="32-16", learning_rate=0.01),
        optimizer_config=OptimizerConfig(),
        trainer_config=TrainerConfig(
            batch_size=BATCH, max_epochs=3, accelerator="cpu", progress_bar="none", load_best=False
        ),
    )
    model.fit(train=FRAME, validation=FRAME[:20], callbacks=callbacks)


def keys(batch):
    return batch["target"][:, 0].tolist()
