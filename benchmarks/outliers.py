"""How often clean examples are flagged, and whether an input that missed normalisation is.

python -m benchmarks.outliers
"""

import contextlib
import io
import itertools

import torch
import torch.nn.functional as F

from benchmarks.images import EPOCHS, classifier, load, print_table
from lightning_pergrad import Monitor


def train(data, kind, seed, spiked):
    """The places that were flagged, those of the wrongly predicted spikes, and the number of examples."""
    torch.manual_seed(seed)
    images, labels = load(data)
    net, flagged, planted = classifier(kind, images.shape[-1]), [], set()
    optimizer = torch.optim.Adam(net.parameters())
    batches = [index for _ in range(EPOCHS[data]) for index in torch.randperm(len(labels)).split(64)]
    with contextlib.redirect_stdout(io.StringIO()), Monitor(net, on_outlier=flagged.append, strict=True) as monitor:
        for step, index in enumerate(batches):
            x, y = images[index], labels[index]
            if spiked and step % (len(batches) // 20) == 5:
                wrong = torch.where(net(x * 255).argmax(1) != y)[0][:1]
                x[wrong] *= 255
                planted |= {(step, position) for position in wrong.tolist()}
            with monitor.capture((x, y)):
                monitor.watch(F.cross_entropy(net(x), y)).backward()
            optimizer.step()
            monitor.step()
            optimizer.zero_grad()
    return {(outlier.step, outlier.position) for outlier in flagged}, planted, sum(map(len, batches))


def main():
    torch.set_num_threads(1)
    rows = []
    for data, kind in itertools.product(EPOCHS, ("mlp", "cnn")):
        rates = [1000 * len(flagged) / count for flagged, _, count in (train(data, kind, s, False) for s in range(3))]
        flagged, planted, _ = train(data, kind, 0, True)
        rows.append(
            [data, kind, ", ".join(f"{rate:.2f}" for rate in rates), f"{len(flagged & planted)} of {len(planted)}"]
        )
    print_table(["data", "model", "clean examples flagged per 1,000, three seeds", "× 255 inputs flagged"], rows)


if __name__ == "__main__":
    main()
