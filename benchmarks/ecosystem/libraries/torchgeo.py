"""A classification task with a ResNet-18."""

import lightning as L
import torch
from torchgeo.trainers import ClassificationTask

from benchmarks.ecosystem.inputs import BATCH, FAULTY, QUIET, checksums, digits

IMAGES, LABELS = digits(16)
IMAGES[FAULTY] *= 255  # Scenes that were never scaled.
PLANTED = set(checksums(IMAGES[FAULTY]))


def train(callbacks):
    scenes = [{"image": image, "label": label} for image, label in zip(IMAGES, LABELS, strict=True)]
    task = ClassificationTask(model="resnet18", in_channels=1, num_classes=10)
    loaders = torch.utils.data.DataLoader(scenes, BATCH, shuffle=True), torch.utils.data.DataLoader(scenes[:2], 2)
    L.Trainer(max_epochs=1, callbacks=callbacks, **QUIET).fit(task, *loaders)


def keys(batch):
    return checksums(batch["image"])
