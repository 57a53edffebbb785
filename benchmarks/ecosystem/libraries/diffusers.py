"""A denoising U-Net with attention."""

import lightning as L
import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DModel

from benchmarks.ecosystem.inputs import BATCH, FAULTY, QUIET, checksums, digits_and_noise

IMAGES = 2 * digits_and_noise(16) - 1
PLANTED = set(checksums(IMAGES[FAULTY]))


class Diffusion(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.scheduler = DDPMScheduler(num_train_timesteps=1000)
        self.net = UNet2DModel(
            sample_size=16,
            in_channels=1,
            out_channels=1,
            layers_per_block=1,
            block_out_channels=(8, 16),
            norm_num_groups=4,
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        )

    def training_step(self, batch, index):
        images = batch["images"]
        noise, timesteps = torch.randn_like(images), torch.randint(1000, (len(images),))
        return F.mse_loss(self.net(self.scheduler.add_noise(images, noise, timesteps), timesteps).sample, noise)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.003)


def train(callbacks):
    loader = torch.utils.data.DataLoader([{"images": image} for image in IMAGES], BATCH, shuffle=True)
    L.Trainer(max_epochs=2, callbacks=callbacks, **QUIET).fit(Diffusion(), loader)


def keys(batch):
    return checksums(batch["images"])
