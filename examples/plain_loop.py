"""The same tracking and TensorBoard output without Lightning."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from lightning_pergrad import Monitor


def main(steps=500):
    digits = load_digits()
    images, labels = torch.tensor(digits.data).float() / 16, torch.tensor(digits.target)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters())

    with Monitor(model, "lightning_logs/plain_loop", log_every_n_steps=10, sample_id="index") as monitor:
        for _ in range(steps):
            index = torch.randint(len(labels), (64,))
            batch = {"x": images[index], "y": labels[index], "index": index}
            with monitor.capture(batch):
                monitor.watch(F.cross_entropy(model(batch["x"]), batch["y"])).backward()
            optimizer.step()
            monitor.step()
            optimizer.zero_grad()
    return monitor


if __name__ == "__main__":
    print("Noise scale {:.0f}, between {:.0f} and {:.0f}.".format(*main().noise_scales()[""]))
