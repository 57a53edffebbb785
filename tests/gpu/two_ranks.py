"""Two ranks with a GPU each, which test_ranks.py starts. They fork before CUDA is touched, to share the imports."""

import multiprocessing
import os
import sys

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_pergrad import PerGradCallback
from tests import oracle
from tests.training import Task, dataset, fit, losses, network

SAMPLES = 32


def train(net, precision, **options):
    task, callback = Task(net), PerGradCallback(strict=True)
    settings = {"accelerator": "cuda", "devices": 2, "strategy": DDPStrategy(), "log_every_n_steps": 2, "logger": False}
    fit(task, DataLoader(dataset(SAMPLES), 4), callback, precision=precision, **settings, **options)
    step, batches = callback.last.step, [None, None]
    dist.all_gather_object(batches, [[tensor.cpu() for tensor in batch] for batch in task.batches[step]])
    batches = [batch for own in batches for batch in own]
    assert callback.last.sample_ids.tolist() == torch.cat([batch[2] for batch in batches]).tolist()
    assert callback.last.uncovered == {}
    assert dist.get_rank() or len(callback.samples()) == SAMPLES
    return task, callback.last, batches


def mixed_precision_with_accumulation():
    task, last, batches = train(network(), "16-mixed", accumulate_grad_batches=2)
    norms, variance = task.expected(last.step, batches)
    oracle.assert_close(last.norms, norms, 1e-2)
    oracle.assert_close(last.variance, variance, 1e-2)


def synchronised_batch_norm():
    """An example's share is the part of the gradient that passes through its own row, in one batch of all ranks'."""
    net = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3))
    task, last, batches = train(net, "32-true", sync_batchnorm=True)
    assert [why for why in last.coupled if "batch normalisation" not in why] == [] != last.coupled
    net, (x, y, _) = task.plain[0], map(torch.cat, zip(*batches, strict=True))
    net.load_state_dict(task.weights[last.step])
    layers, outputs = [net[0], net[1], net[3]], []
    for layer in layers:
        layer.register_forward_hook(lambda layer, inputs, output: outputs.append(output))
    grads, squares = torch.autograd.grad(losses(net, x, y).sum(), outputs, retain_graph=True), torch.zeros(len(x))
    for layer, output, grad in zip(layers, outputs, grads, strict=True):
        for row in range(len(x)):
            shares = torch.autograd.grad(output[row], list(layer.parameters()), grad[row], retain_graph=True)
            squares[row] += torch.nn.utils.get_total_norm(shares) ** 2
    oracle.assert_close(last.norms, squares.sqrt(), 2e-3)


def run(rank):
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    torch.cuda.set_device(rank)
    dist.init_process_group(
        dist.get_default_backend_for_device("cuda"), f"file://{os.getcwd()}/store", rank=rank, world_size=2
    )
    torch.manual_seed(0)
    mixed_precision_with_accumulation()
    synchronised_batch_norm()
    assert not torch._C._cuda_hasPrimaryContext(1 - rank), "a context was opened on the other rank's GPU"
    dist.destroy_process_group()


if __name__ == "__main__":
    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(rank,)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(300)
        process.kill()
    sys.exit(any(process.exitcode != 0 for process in ranks))
