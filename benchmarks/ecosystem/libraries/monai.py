"""A U-Net, on two crops of each scan."""

import lightning as L
import torch
from monai.data import DataLoader, Dataset
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.transforms import Compose, EnsureTyped, RandCropByPosNegLabeld, RandFlipd
from monai.utils import set_determinism

from benchmarks.ecosystem.inputs import BATCH, FAULTY, QUIET, digits

PLANTED = {f"scan {index}" for index in FAULTY}


class Segmenter(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = UNet(2, in_channels=1, out_channels=2, channels=(8, 16, 32), strides=(2, 2), num_res_units=2)
        self.loss = DiceCELoss(to_onehot_y=True, softmax=True)

    def training_step(self, batch, index):
        return {"loss": self.loss(self.net(batch["image"]), batch["label"])}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def train(callbacks):
    set_determinism(0)
    images, fields = digits(24)[0], ["image", "label"]
    masks = (images > 0.5).float()
    masks[FAULTY] = 1 - masks[FAULTY]
    scans = [{"image": images[index], "label": mask, "name": f"scan {index}"} for index, mask in enumerate(masks)]
    crop = RandCropByPosNegLabeld(fields, "label", (16, 16), num_samples=2)
    dataset = Dataset(scans, Compose([EnsureTyped(fields), crop, RandFlipd(fields, 0.5)]))
    L.Trainer(max_epochs=1, callbacks=callbacks, **QUIET).fit(
        Segmenter(), DataLoader(dataset, batch_size=BATCH, shuffle=True)
    )


def keys(batch):
    return list(batch["name"])
