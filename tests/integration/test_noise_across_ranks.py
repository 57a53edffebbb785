"""The noise scale of coupled examples, and `skip`, with two processes."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from lightning_pergrad import Monitor
from tests.ranks import RANK, assert_ranks_succeed
from tests.run.test_noise import batch_norm, contrastive, train


def gathered(net, a, b):
    """Negatives from every rank, with a gradient only through this rank's own."""
    own = net(b)
    keys = [torch.empty_like(own) for _ in range(2)]
    dist.all_gather(keys, own.detach())
    keys[dist.get_rank()] = own
    return F.cross_entropy(net(a) @ torch.cat(keys).T, torch.arange(len(a)) + len(a) * dist.get_rank())


def steps_taken(net, faults):
    """Those that changed the weights, when an input of rank 1 is multiplied by the fault at some steps."""
    optimizer, taken = torch.optim.AdamW(net.parameters()), []
    with Monitor(net, skip="outliers", strict=True) as monitor:
        for step in range(10):
            x, y = torch.randn(32, 6), torch.randn(32, 4)
            x[0] *= faults.get(step, 1) if dist.get_rank() else 1
            with monitor.capture((x, y)):
                monitor.watch(F.mse_loss(net(x), y)).backward()
            before = net_weights(net)
            optimizer.step()
            monitor.step()
            optimizer.zero_grad()
            taken += [] if torch.equal(before, net_weights(net)) else [step]
    return taken


def net_weights(net):
    return torch.cat([(p.to_local() if hasattr(p, "to_local") else p).detach().flatten() for p in net.parameters()])


def main(rank):
    dist.init_process_group("gloo", rank=rank)
    torch.manual_seed(rank)
    net, loss, draw = batch_norm()
    (scale, _, _), truth = train(DistributedDataParallel(net), loss, ([draw(8)] for _ in range(250)))
    assert scale == pytest.approx(2 * truth, rel=0.2)  # The truth has counted one rank's examples.

    net, loss, draw = contrastive()
    for each, withheld in [(loss, False), (gathered, True)]:
        (_, lower, _), _ = train(DistributedDataParallel(net), each, ([draw(8)] for _ in range(6)))
        assert math.isnan(lower) == withheld

    for wrap in (DistributedDataParallel, fully_shard):
        assert steps_taken(wrap(nn.Linear(6, 4)), {2: math.nan, 7: 100}) == [0, 1, 3, 4, 5, 6, 8, 9]
    dist.destroy_process_group()


def test_two_ranks():
    assert_ranks_succeed(__name__, 600)


if __name__ == "__main__":
    main(RANK)
