"""Runs itself in two processes."""

import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn

from lightning_pergrad.compiled import collector
from tests.compiled.graphs import Backend
from tests.integration.two_ranks import assert_global, shard, train
from tests.oracle import Net
from tests.ranks import RANK, assert_ranks_succeed
from tests.training import Task, loader, network


def test_ddp_and_fsdp2_are_measured_inside_their_graphs():
    assert_ranks_succeed(__name__, 300)


class Sharded(Task):
    def __init__(self, by_block):
        super().__init__(
            Net(lambda m, x: m.b(m.a(x)), a=Net(lambda m, x: m.f(x).tanh(), f=nn.Linear(6, 6)), b=network())
        )
        self.by_block, self.backend = by_block, None

    def configure_model(self):
        if self.by_block:
            self.net.a.compile(backend=self.backend)
        for module in (self.net.a, self.net):
            shard(module, self.device_mesh)
        if not self.by_block:
            self.net.compile(backend=self.backend)


def check(task, **options):
    torch.compiler.reset()
    backend = task.backend = Backend()
    steps = train(
        task if isinstance(task, Sharded) else torch.compile(task, backend=backend),
        loader(64),
        log_every_n_steps=50,
        **options,
    )
    assert_global(task, steps)
    assert len(steps) == 4 // options.get("accumulate_grad_batches", 1)
    assert backend.runs >= 4
    return backend


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo", rank=RANK)
    torch.manual_seed(0)
    collector._SPARE_BYTES = 0
    wide = nn.Sequential(nn.Linear(6, 520), nn.Tanh(), nn.Linear(520, 520), nn.Tanh(), nn.Linear(520, 3))
    pieces = check(Task(wide), strategy=DDPStrategy(bucket_cap_mb=1), accumulate_grad_batches=2).backwards
    assert len(pieces) > 1
    for by_block in (True, False):
        check(Sharded(by_block), strategy=ModelParallelStrategy(2, 1))
    torch.distributed.destroy_process_group()
