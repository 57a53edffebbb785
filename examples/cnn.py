"""The callback on a small CNN. The module knows nothing about it."""

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_pergrad import PerGradCallback


class CNN(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10)
        )

    def training_step(self, batch):
        images, labels = batch
        return F.cross_entropy(self.net(images), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def main(steps=500):
    digits = load_digits()
    data = TensorDataset(torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target))

    callback = PerGradCallback()
    trainer = L.Trainer(max_steps=steps, log_every_n_steps=10, callbacks=[callback])
    trainer.fit(CNN(), DataLoader(data, batch_size=64, shuffle=True))
    return callback


if __name__ == "__main__":
    last = main().last
    print(f"The last step's largest norm was {last.norms.max():.3g}, of sample {last.sample_ids[last.norms.argmax()]}.")
