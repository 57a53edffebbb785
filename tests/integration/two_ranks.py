"""Scenarios that `test_distributed` runs in two processes, one after another. Each asserts on both ranks."""

import contextlib
import copy
import logging
import pickle
import shutil
import sys
import warnings
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from lightning_pergrad import Monitor, PerGradCallback, read_explanations
from lightning_pergrad.engine.parameters import plain_name
from lightning_pergrad.run import batch_reader
from lightning_pergrad.statistics import step_queue
from tests import oracle
from tests.faults import Faults, modes
from tests.influence import dense
from tests.influence import test_scores as scored
from tests.influence.test_explain import Module as Explained
from tests.integration.test_no_harm import Plain
from tests.integration.test_settings import Manual, uneven
from tests.ranks import RANK, run_scenarios
from tests.tables import csv_rows
from tests.training import Steps, Task, dataset, fit, loader, losses, network, scalars, trainer

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def everyones(value):
    dist.all_gather_object(values := [None, None], value)
    return values


def train(task, data=None, callback=None, **options):
    return fit(task, data, callback, **{"strategy": "ddp", "devices": 2} | options)


def assert_global(task, steps, rtol=1e-4):
    seen = everyones(dict(task.batches))
    assert steps.keys() == seen[0].keys()
    for step, measurement in steps.items():
        whole = seen[0][step] + seen[1][step]
        norms, variance = task.expected(step, whole)
        assert not measurement.uncovered
        oracle.assert_close(measurement.norms, norms, rtol)
        oracle.assert_close(measurement.variance, variance, rtol)
        assert measurement.sample_ids.tolist() == [i for batch in whole for i in batch[2].tolist()]


def unequal():
    return uneven(*[(5, 2, 8, 3, 4), (3, 6, 1, 7, 2)][RANK])


@scenario
def ddp_with_a_padded_distributed_sampler():
    task = Task()
    assert_global(task, train(task, loader(27, 5, shuffle=True), max_epochs=2))
    dist.barrier()
    assert len(list(Path("logs/run").glob("events*"))) == len(list(Path("logs/run/pergrad").glob("history*"))) == 1
    assert sum(int(row["visits"]) for row in csv_rows(Path("logs/run/pergrad/samples.csv"))) == 56


@scenario
def ddp_with_accumulation_and_unequal_batches():
    for view in (False, True):
        task, strategy = Task(), DDPStrategy(gradient_as_bucket_view=view)
        options = {"accumulate_grad_batches": 2, "use_distributed_sampler": False, "strategy": strategy}
        assert_global(task, train(task, unequal(), **options))


@scenario
def ddp_with_unused_parameters():
    def forward(net, x):
        return net.body(x) + net.extra(x) if len(x) % 2 else net.body(x)

    task = Task(oracle.Net(forward, body=network(), extra=nn.Linear(6, 3), idle=nn.Linear(2, 2)))
    options = {"strategy": "ddp_find_unused_parameters_true", "use_distributed_sampler": False}
    assert_global(task, train(task, unequal(), **options))


@scenario
def a_pass_in_the_hook_before_the_step_is_named_on_that_step():
    class Late(Task):
        def on_before_optimizer_step(self, optimizer):
            if self.global_step == 1:
                losses(self.net, *self.batches[1][-1]).mean().backward()

    with pytest.warns(UserWarning, match="further backward pass"):
        steps = train(Late(), loader(48))
    assert [steps[step].variance is None for step in (0, 1)] == [False, True]


@scenario
def ddp_with_manual_optimization():
    task = Manual()
    assert_global(task, train(task, unequal(), use_distributed_sampler=False))


@scenario
def ranks_share_the_samples_that_they_explain_by():
    """The step talks to the other rank, which has a batch fewer."""
    seen = []

    def talking(model, x, y):
        seen.append(len(x))
        dist.barrier()
        return scored.classify(model, x, y)

    model, samples, queries = scored.mlp(), scored.data(60, 6), scored.data(2, 6)
    want = dense.expected(model, scored.classify, samples, queries)
    dense.assert_scores(scored.explain(model, scored.loader(samples, 20), queries, loss=talking), want)
    assert seen.count(20) == 4
    found = scored.explain(model, scored.loader(samples, 20), queries, loss=talking, max_bytes=500)
    assert (found.kept, found.top(1)["sample"].tolist()) == (12, want[1][1].topk(10).indices.tolist())
    assert found.top(1)["preview"].notna().all()
    with pytest.raises(ValueError, match="different samples under the same indices"):
        scored.explain(model, scored.loader([part[RANK::2] for part in samples]), queries, loss=talking)

    module, callback = Explained(), PerGradCallback(explain=2, strict=True)
    loaders = scored.loader([part[:9] for part in samples], 3, shuffle=True), scored.loader(scored.data(5, 6), 2)
    trainer([callback], strategy="ddp", devices=2).fit(module, *loaders)
    queries = loaders[1].dataset[callback.explanation.queries["sample"].tolist()]
    dense.assert_scores(callback.explanation, dense.expected(module, scored.classify, loaders[0].dataset[:], queries))
    dist.barrier()
    assert len(read_explanations("logs")) == 18


def shard(module, mesh):
    """Over gloo, older torch sums where it is asked to average, and none can scale as it sums."""
    fully_shard(module, mesh=mesh["data_parallel"]).set_force_sum_reduction_for_comms(True)
    return module


class Sharded(Task):
    def configure_model(self):
        for module in (self.net[0], self.net[3], self.net):
            shard(module, self.device_mesh)


@scenario
def fsdp2_with_accumulation_and_unequal_batches():
    for accumulation in (1, 2):
        task, strategy = Sharded(), ModelParallelStrategy(2, 1)
        options = {"accumulate_grad_batches": accumulation, "use_distributed_sampler": False, "strategy": strategy}
        assert_global(task, train(task, unequal(), **options))


@scenario
def gradients_that_are_summed_over_ranks_have_no_variance():
    class Summed(Task):
        def configure_model(self):
            shard(self.net, self.device_mesh).set_gradient_divide_factor(1.0)

    steps = train(Summed(), loader(32), strategy=ModelParallelStrategy(2, 1))
    assert [(len(step.norms), step.variance) for step in steps.values()] == [(16, None)] * 2


@scenario
def fsdp2_with_unused_parameters():
    class Idle(Task):
        def configure_model(self):
            shard(self.net, self.device_mesh)

    task = Idle(oracle.Net(lambda net, x: net.body(x), body=network(), idle=nn.Linear(2, 2)))
    assert_global(task, train(task, loader(32), strategy=ModelParallelStrategy(2, 1)))


class FSDPOnTheCPU(FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)


@scenario
def fsdp_strategy():
    class Wrapped(Task):
        def remember(self, batch):
            step = self.trainer.fit_loop.epoch_loop._batches_that_stepped
            with FullyShardedDataParallel.summon_full_params(self.trainer.model, writeback=False):
                weights = {plain_name(name): p.detach().clone() for name, p in self.net.named_parameters()}
            self.weights.setdefault(step, weights)
            self.batches[step].append(batch)

        def on_train_batch_start(self, batch, batch_idx):
            pass

    units = {"auto_wrap_policy": ModuleWrapPolicy({nn.Linear})}
    for options in (units, units | {"use_orig_params": False}, {"sharding_strategy": ShardingStrategy.NO_SHARD}):
        task, strategy, callback = Wrapped(), FSDPOnTheCPU(), PerGradCallback(strict=True)
        strategy.kwargs |= options
        steps = Steps(callback)
        early = LambdaCallback(on_train_batch_start=lambda _, task, batch, __: task.remember(batch))
        # Lightning insists on a GPU for this strategy, though torch's wrapper runs without.
        with mock.patch.object(_AcceleratorConnector, "_check_strategy_and_fallback"):
            fitted = trainer(
                [early, callback, steps],
                strategy=strategy,
                devices=2,
                accumulate_grad_batches=2,
                use_distributed_sampler=False,
            )
        fitted.fit(task, unequal())
        assert_global(task, steps.seen)
        assert list(callback.noise_scales()) == ["", "net.0", "net.1", "net.3"]


@scenario
def tensor_parallelism_is_named():
    class Split(Task):
        def configure_model(self):
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)

    task = Split(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not train(task, None, PerGradCallback(), strategy=ModelParallelStrategy(1, 2))
    assert sum("under tensor parallelism" in str(warning.message) for warning in caught) == (RANK == 0)
    assert task.trainer.global_step == 3


@scenario
def a_communication_hook_leaves_norms_and_no_variance():
    class Compressed(Task):
        def on_train_start(self):
            self.trainer.strategy.model.register_comm_hook(None, fp16_compress_hook)

    steps = train(Compressed(), loader(32))
    assert [(len(step.norms), step.variance) for step in steps.values()] == [(16, None)] * 2


@scenario
def collectives_are_few_and_small():
    def count(net, size):
        with mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as calls:
            train(Task(net), loader(size), log_every_n_steps=100, accumulate_grad_batches=2)
        return calls.call_count, len(pickle.dumps(calls.call_args_list[-2].args[1]))

    wide = nn.Sequential(nn.Linear(6, 200), *(nn.Linear(200, 200) for _ in range(8)), nn.Linear(200, 3))
    assert count(network(), 192)[0] - count(network(), 96)[0] == 3
    assert count(wide, 96)[1] < 3000


@scenario
def a_rank_that_fails_hangs_nobody():
    for owner, name in [(batch_reader.BatchReader, "identify"), (step_queue, "read_row")]:
        task = Task()
        with mock.patch.object(owner, name, autospec=True, side_effect=MemoryError if RANK else getattr(owner, name)):
            steps = train(task, loader(48), PerGradCallback())
        seen = everyones(dict(task.batches))[0]
        assert RANK or len(steps) == 3
        for step, measurement in steps.items():
            assert measurement.variance is None
            oracle.assert_close(measurement.norms[:8], task.expected(step, seen[step])[0])


@scenario
def a_fault_in_any_call_of_ours_on_one_rank_leaves_the_weights_as_they_were():
    """Rank 0, which also writes, has one fault in each step, until every call that it makes has failed once."""
    # The rest talks to no rank, and its faults come out at one of these calls. With `[""]`, every call fails.
    files = "run/run run/reports run/cadence statistics/ranks statistics/step_queue".split()
    faults, steps = Faults(["integration", "containment.py", *(f"{name}.py" for name in files)]), 4

    class Arming(L.Callback):
        def on_train_start(self, *_):
            if not RANK:
                faults.arm()

        on_train_batch_end = on_train_start

    def run(task, *callbacks):
        with faults:
            trainer(callbacks, strategy="ddp", devices=2, log_every_n_steps=2).fit(task, loader(8 * steps, 4))
        return torch.cat([parameter.flatten() for parameter in task.parameters()])

    net, count, harmed = network(), -1, []
    want = run(Plain(copy.deepcopy(net)))
    while count < (count := everyones(len(faults.failed))[0]):
        with warnings.catch_warnings(), contextlib.redirect_stdout(None):
            warnings.simplefilter("ignore")
            got = run(Plain(copy.deepcopy(net)), PerGradCallback(), Arming())
        harmed += [] if torch.equal(got, want) and not modes() else faults.failed[count:] or ["rank 1"]
        if not RANK:
            shutil.rmtree("logs")
    assert not harmed
    assert count > 100


@scenario
def uneven_inputs_under_join():
    model = nn.parallel.DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Monitor(model, log_every_n_steps=2) as monitor, model.join():
        for batch in loader(16 + 24 * RANK):
            with monitor.capture(batch):
                monitor.watch(losses(model, *batch).mean()).backward()
            optimizer.step()
            monitor.step()
            optimizer.zero_grad()
    assert (monitor.last.step, len(monitor.last.norms), monitor.last.variance) == (1 + 3 * RANK, 8, None)


@scenario
def a_gloo_group_that_one_rank_cannot_make():
    task = Task()
    with mock.patch.object(dist, "HashStore", side_effect=OSError if RANK else dist.HashStore):
        assert_global(task, train(task, loader(32)))


@scenario
def a_batch_that_cannot_be_pickled_is_not_saved():
    data = [(x * (torch.nan if k == RANK == 1 else 1), y, lambda: None) for k, (x, y, _) in enumerate(loader(24))]
    task = Plain()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(task, data, PerGradCallback(save_batches=1), use_distributed_sampler=False)
    assert task.trainer.global_step == 3
    assert any(everyones(any("could not" in str(warning.message) for warning in caught)))


@scenario
def an_outlier_on_rank_1_is_reported_by_rank_0():
    data, flagged = dataset(640), []
    data.tensors[0][601] *= 1000
    data.tensors[1][601] = data.tensors[0][601, :3].argmin()
    callback = PerGradCallback(
        strict=True, on_outlier=flagged.append, save_batches=1, sample_id=lambda b: list(map(str, b[2].tolist()))
    )
    train(
        Task(nn.Linear(6, 3)),
        DataLoader([data[i] for i in range(RANK, 640, 2)], 8),
        callback,
        use_distributed_sampler=False,
        log_every_n_steps=7,
    )
    assert [outlier.sample_id for outlier in flagged] == ([] if RANK else ["601"])
    if not RANK:
        assert flagged[0].layers == {"net": 1.0}
        assert 601 in torch.load(flagged[0].batch_path)["batch"][2]


@scenario
def a_checkpoint_for_one_rank_to_resume():
    train(Task(), loader(48), callbacks=[ModelCheckpoint("..", "two_ranks")], enable_checkpointing=True)


@scenario
def fabric():
    fabric = L.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    net = network()
    rows = oracle.flat(oracle.per_example(net, dataset(16)[:], losses))
    net.zero_grad()
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), 0.1))
    with Monitor(model, "logs/run", strict=True) as monitor:
        for start in (8 * RANK, 8 * RANK + 4):
            batch = dataset(16)[start : start + 4]
            with fabric.no_backward_sync(model, start % 8 == 0), monitor.capture(batch):
                fabric.backward(monitor.watch(losses(model, *batch).mean()) / 2)
        optimizer.step()
        monitor.step()
    oracle.assert_close(monitor.last.norms, rows.norm(dim=1))
    dist.barrier()
    assert scalars("pergrad/variance") == pytest.approx({0: float(rows.var(0).sum())}, rel=1e-4)


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("lightning").setLevel(logging.ERROR)
    run_scenarios(lambda name: SCENARIOS[name](), sys.argv[1:] or SCENARIOS, RANK)
