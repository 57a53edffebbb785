"""The noise scale from one batch a step, in live training, against a second batch at the same weights.

python -m benchmarks.live_noise [SEED]
"""

import contextlib
import copy
import io
import sys

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.images import load, print_table
from lightning_pergrad import Monitor

BATCH, LENGTHS = 64, (100, 300, 1000, 3000)


def convolution(inputs, outputs, stride=1, padding=0):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, padding, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def cnn():
    layers = convolution(1, 8, 2), convolution(8, 16), convolution(16, 32)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


def resnet():
    block = Residual(convolution(12, 12, padding=1), convolution(12, 12, padding=1))
    return nn.Sequential(convolution(1, 12, 3), block, nn.Flatten(), nn.Linear(192, 10))


def encoder():
    return nn.Sequential(nn.Flatten(), nn.Linear(98, 48), nn.ReLU(), nn.Linear(48, 16))


def classify(net, x, y):
    return F.cross_entropy(net(x), y)


def match_halves(net, x, _):
    """The top half of an image must find its bottom half among those of the batch."""
    top, bottom = (F.normalize(net(half)) for half in x.chunk(2, 2))
    return F.cross_entropy(top @ bottom.T / 0.2, torch.arange(len(x)))


def muon(parameters):
    """torch's Muon takes only matrices, so AdamW has the rest, as is usual."""
    matrices, others = ([p for p in parameters if (p.ndim == 2) == wanted] for wanted in (True, False))
    return [torch.optim.Muon(matrices, 0.01), torch.optim.AdamW(others, 3e-3)]


MODELS = {"CNN": (cnn, classify), "ResNet": (resnet, classify), "contrastive": (encoder, match_halves)}
CLIPPED = "AdamW, clipping, warm-up"
OPTIMIZERS = {
    "Adam": lambda weights: [torch.optim.Adam(weights, 3e-3, fused=True)],
    CLIPPED: lambda weights: [torch.optim.AdamW(weights, 1e-2, betas=(0.9, 0.95), fused=True)],
    "SGD, momentum": lambda weights: [torch.optim.SGD(weights, 0.05, 0.9)],
    "SGD, Nesterov": lambda weights: [torch.optim.SGD(weights, 0.05, 0.9, nesterov=True)],
    "SGD": lambda weights: [torch.optim.SGD(weights, 0.1)],
    "Muon": muon,
}


def follow(x, y, model, name):
    """At each length: the estimate, and the truth over the later half of the steps so far."""
    net, loss = MODELS[model][0](), MODELS[model][1]
    twin, optimizers, products = copy.deepcopy(net), OPTIMIZERS[name](list(net.parameters())), []
    for own, other in zip(twin.parameters(), net.parameters(), strict=True):
        own.data = other.data
    with contextlib.redirect_stdout(io.StringIO()), Monitor(net, strict=True) as monitor:
        for step in range(1, LENGTHS[-1] + 1):
            first, second = torch.randint(len(y), (2, BATCH))
            other = torch.autograd.grad(loss(twin, x[second], y[second]), twin.parameters())
            net.zero_grad()
            with monitor.capture(batch := (x[first], y[first])):
                monitor.watch(loss(net, *batch)).backward()
            own, other = map(nn.utils.parameters_to_vector, ([each.grad for each in net.parameters()], other))
            products.append(torch.stack([(own @ own + other @ other) / 2, own @ other]))
            if name == CLIPPED:
                nn.utils.clip_grad_norm_(net.parameters(), 1.0)
                optimizers[0].param_groups[0]["lr"] = 1e-2 * min(1, step / 300)
            for optimizer in optimizers:
                optimizer.step()
            monitor.step()
            if step in LENGTHS:
                power, signal = torch.stack(products[step // 2 :]).mean(0).tolist()
                yield *monitor.noise_scales()[""], BATCH * (power - signal) / signal


def cell(scale, lower, upper, true):
    if lower != lower:
        return f"{true:.0f}: withheld"
    found = f"at least {lower:.0f}" if scale != scale else f"{scale:.0f} ({lower:.0f} to {upper:.0f})"
    return f"{true:.0f}: {found}{'' if lower <= true <= upper else ' ✗'}"


def main():
    torch.set_num_threads(1)
    images, labels = load("fashion", 60_000)
    images, rows = F.avg_pool2d(images, 2), []
    for model in MODELS:
        for name in OPTIMIZERS:
            torch.manual_seed(int(sys.argv[1]) if sys.argv[1:] else 1)
            rows.append([model, name, *(cell(*found) for found in follow(images, labels, model, name))])
    print_table(["model", "optimizer", *(f"after {length:,} steps" for length in LENGTHS)], rows)


if __name__ == "__main__":
    main()
