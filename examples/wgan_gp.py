"""Manual optimization with two optimizers and a gradient penalty. Each optimizer gets statistics of its own."""

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

from lightning_pergrad import PerGradCallback


class WGAN(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 64), nn.Sigmoid())
        self.critic = nn.Sequential(nn.Linear(64, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))

    def training_step(self, real):
        for_critic, for_generator = self.optimizers()
        fake = self.generator(torch.randn(len(real), 16, device=self.device))

        mixed = torch.lerp(real, fake.detach(), torch.rand(len(real), 1, device=self.device)).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(mixed).sum(), mixed, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        self.descend(for_critic, self.critic(fake.detach()).mean() - self.critic(real).mean() + 10 * penalty)
        self.descend(for_generator, -self.critic(fake).mean())

    def descend(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters(), 1e-3, betas=(0.5, 0.9)) for net in (self.critic, self.generator)]


def main(steps=1000):
    callback = PerGradCallback()
    trainer = L.Trainer(max_steps=steps, log_every_n_steps=10, callbacks=[callback])
    trainer.fit(WGAN(), DataLoader(torch.tensor(load_digits().data).float() / 16, batch_size=64, shuffle=True))
    return callback


if __name__ == "__main__":
    for index, step in main().by_optimizer.items():
        print(f"Optimizer {index}: mean norm {step.norms.mean():.3g}, variance {step.variance:.3g}")
