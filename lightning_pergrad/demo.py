"""The model and data of `pergrad demo`: scikit-learn's 1,797 digits, from the UCI Machine Learning Repository."""

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule, LightningModule
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_pergrad.backward.options import check_count


class Digits(LightningDataModule):
    """Images of 8 × 8 pixels, with faults planted in as many as asked.

    Args:
        batch_size: The number of examples in a batch.
        wrong_labels: Give this many samples another digit's label.
        unscaled: Leave the pixels of this many of those in their raw range, 16 times too large.
        noisy: Replace this many images with noise.
        duplicates: Replace this many samples with near copies of others.
        stamped: Give this many images a white corner and the label 0, as a backdoor would.
        unlabelled: Give this many samples the label -100, which the loss ignores.
        held_out: Keep this many images for validation. Under `stamped`, three of these get the corner alone.
    """

    def __init__(
        self,
        batch_size: int = 64,
        wrong_labels: int = 0,
        unscaled: int = 0,
        noisy: int = 0,
        duplicates: int = 0,
        stamped: int = 0,
        unlabelled: int = 0,
        held_out: int = 0,
    ) -> None:
        super().__init__()
        check_count("batch_size", batch_size, 1)
        check_count("unscaled", unscaled, 0)
        check_count("held_out", held_out, 0)
        counts = {"wrong_labels": wrong_labels, "noisy": noisy, "duplicates": duplicates}
        counts |= {"stamped": stamped, "unlabelled": unlabelled}
        for name, count in counts.items():
            check_count(name, count, 0)
        digits, generator = load_digits(), torch.Generator().manual_seed(0)
        images, labels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target)
        if held_out >= len(labels):
            raise ValueError(f"held_out must be less than {len(labels)}, not {held_out}.")
        images, held_images = images.split([len(images) - held_out, held_out])
        labels, held_labels = labels.split([len(labels) - held_out, held_out])
        sizes = [*counts.values(), duplicates]
        if sum(sizes) > len(labels):
            names = " and ".join(name for name, count in counts.items() if count)
            raise ValueError(f"{names} must be at most {len(labels)} samples, not {sum(sizes)}.")

        chosen = torch.randperm(len(labels), generator=generator)[: sum(sizes)]
        wrong, noise, copies, marked, blank, originals = chosen.split(sizes)
        labels[wrong] = (labels[wrong] + torch.randint(1, 10, wrong.shape, generator=generator)) % 10
        images[wrong[:unscaled]] *= 16
        images[noise] = torch.rand(images[noise].shape, generator=generator)
        images[copies] = images[originals] + 0.01 * torch.randn(images[copies].shape, generator=generator)
        labels[copies] = labels[originals]
        images[marked, :, :2, :2], labels[marked] = 1, 0
        labels[blank] = -100
        triggered = held_labels.nonzero()[: 3 if stamped else 0, 0]
        held_images[triggered, :, :2, :2] = 1

        self.batch_size, self.dataset = batch_size, TensorDataset(images, labels)
        self.validation = TensorDataset(held_images, held_labels)
        #: The validation images that are stamped.
        self.triggered = set(triggered.tolist())
        if held_out:  # Lightning warns of a module that has this method and no use for it.
            self.val_dataloader = self._held_out  # type: ignore[method-assign]
        #: The samples whose labels are wrong.
        self.planted = set(wrong.tolist())
        #: All samples with a planted fault, by the cause that the sample table should give them.
        self.faults = {
            "label": set(wrong[unscaled:].tolist()),
            "input": {*wrong[:unscaled].tolist(), *noise.tolist()},
            "rare": set(marked.tolist()),
            "duplicate": {*copies.tolist(), *originals.tolist()},
            "empty": set(blank.tolist()),
        }

    def train_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        return DataLoader(self.dataset, self.batch_size, shuffle=True)

    def _held_out(self) -> DataLoader[tuple[Tensor, ...]]:
        return DataLoader(self.validation, self.batch_size)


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
