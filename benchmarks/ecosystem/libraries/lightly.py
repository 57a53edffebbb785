"""SimCLR."""

from pathlib import Path

import pytorch_lightning as pl
import torch
from lightly.data import LightlyDataset
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from lightly.transforms import SimCLRTransform
from torch import nn
from torchvision.utils import save_image

from benchmarks.ecosystem.inputs import BATCH, FAULTY, QUIET, digits_and_noise

PLANTED = {f"{index:03}.png" for index in FAULTY}


class SimCLR(pl.LightningModule):
    def __init__(self):
        super().__init__()
        stages = [[nn.Conv2d(i, o, 3, 2, 1), nn.BatchNorm2d(o), nn.ReLU()] for i, o in ((3, 16), (16, 32))]
        self.backbone = nn.Sequential(*stages[0], *stages[1], nn.Flatten())
        self.head, self.criterion = SimCLRProjectionHead(512, 64, 32), NTXentLoss()

    def training_step(self, batch, index):
        return self.criterion(*(self.head(self.backbone(view)) for view in batch[0]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.06)


def train(callbacks):
    for index, image in enumerate(digits_and_noise(16)):
        save_image(image, f"{index:03}.png")
    dataset = LightlyDataset(str(Path.cwd()), transform=SimCLRTransform(input_size=16, min_scale=0.5, gaussian_blur=0))
    loader = torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, drop_last=True)
    pl.Trainer(max_epochs=3, callbacks=callbacks, **QUIET).fit(SimCLR(), loader)


def keys(batch):
    return list(batch[2])
