"""The model and data of `pergrad demo`: scikit-learn's 1,797 digits, from the UCI Machine Learning Repository."""

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule, LightningModule
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_pergrad.execute.options import check_count


class Digits(LightningDataModule):
    """Images of 8 × 8 pixels.

    Args:
        batch_size: The number of examples in a batch.
        wrong_labels: Give this many samples another digit's label.
        unscaled: Leave the pixels of this many of those in their raw range, 16 times too large.
    """

    def __init__(self, batch_size: int = 64, wrong_labels: int = 0, unscaled: int = 0) -> None:
        super().__init__()
        check_count("batch_size", batch_size, 1)
        check_count("wrong_labels", wrong_labels, 0)
        check_count("unscaled", unscaled, 0)
        digits, generator = load_digits(), torch.Generator().manual_seed(0)
        images, labels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target)
        if wrong_labels > len(labels):
            raise ValueError(f"wrong_labels must be at most {len(labels)}, not {wrong_labels}.")
        chosen = torch.randperm(len(labels), generator=generator)[:wrong_labels]
        labels[chosen] = (labels[chosen] + torch.randint(1, 10, chosen.shape, generator=generator)) % 10
        images[chosen[:unscaled]] *= 16
        self.batch_size, self.dataset = batch_size, TensorDataset(images, labels)
        #: The samples whose labels are wrong.
        self.planted = set(chosen.tolist())

    def train_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        return DataLoader(self.dataset, self.batch_size, shuffle=True)


class Classifier(LightningModule):
    """A small convolutional network.

    Args:
        width: The number of channels in the first layer.
        lr: Adam's learning rate.
    """

    def __init__(self, width: int = 16, lr: float = 3e-3) -> None:
        super().__init__()
        check_count("width", width, 1)
        if not 0 <= lr < torch.inf:
            raise ValueError(f"lr must be a finite number of at least 0, not {lr}.")
        self.lr = lr
        self.features = nn.Sequential(
            nn.Conv2d(1, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, 2 * width, 3, 2, 1), nn.ReLU(), nn.Flatten()
        )
        self.head = nn.Sequential(nn.Linear(32 * width, 64), nn.ReLU(), nn.Linear(64, 10))

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        images, labels = batch
        loss = F.cross_entropy(self.head(self.features(images)), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.lr)
