"""Scenarios under DeepSpeed and under the transformers Trainer's FSDP, which `test_sharded` runs on two ranks.

The libraries are imported once, and the ranks are forked from there.
"""

import copy
import functools
import importlib.util
import logging
import os
import sys
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, DistributedType, GradientState, PartialState
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

from lightning_pergrad import Monitor, PerGradCallback
from lightning_pergrad.engine.parameters import plain_name
from lightning_pergrad.huggingface import PerGradTrainerCallback
from lightning_pergrad.statistics.measurement import coverage_of, table_of
from tests import oracle
from tests.integration import test_huggingface as hf
from tests.ranks import run_scenarios
from tests.training import Task, dataset, fit, loader, losses, network

HAS_DEEPSPEED = importlib.util.find_spec("deepspeed") is not None
SCENARIOS = {}


def scenario(*cases):
    def register(function):
        for case in cases or [None]:
            name = function.__name__ if case is None else f"{function.__name__}-{case}"
            SCENARIOS[name] = function if case is None else functools.partial(function, case)

    return register


def everyones(value):
    dist.all_gather_object(values := [None, None], value)
    return values


def whole_weights(model):
    """Collective."""
    if any(hasattr(tensor, "ds_id") for tensor in model.parameters()):
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}
    state = {plain_name(name): tensor for name, tensor in model.state_dict().items()}
    return {name: t.full_tensor() if hasattr(t, "full_tensor") else t.clone() for name, t in state.items()}


def assert_equal(weights, others):
    assert weights.keys() == others.keys()
    assert all(torch.equal(weights[name], others[name]) for name in weights)


def zero(stage, accumulation=2, **options):
    """By default ZeRO-3 keeps small parameters whole, which here would be all."""
    sharding = {"stage": stage, "stage3_param_persistence_threshold": 10, "reduce_bucket_size": 100}
    sharding |= {"stage3_prefetch_bucket_size": 50, **options.pop("zero", {})}
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": accumulation}
    config |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    return config | {"zero_optimization": sharding} | options


# Under a plain loop.

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
LOOPS = {
    "0": zero(0),
    "1": zero(1),
    "2": zero(2, gradient_clipping=0.1),
    "3": zero(3, gradient_clipping=0.1),
    "2-offload": zero(2, zero=OFFLOAD),
    "3-offload": zero(3, zero=OFFLOAD),
    "1-bf16": zero(1, bf16={"enabled": True}, data_types={"grad_accum_dtype": "fp32"}),
    "2-bf16": zero(2, bf16={"enabled": True}),
    "3-fp16": zero(3, fp16={"enabled": True, "initial_scale_power": 6}),
}


def loop(config, steps=4, size=4, **settings):
    """Gives the last weights, and for each measured step its measurement, its weights and its batches."""
    torch.manual_seed(0)
    net, seen, rank = network(), {}, dist.get_rank()
    engine, *_ = deepspeed.initialize(model=net, optimizer=torch.optim.SGD(net.parameters(), 0.1), config=config)
    dtype, accumulation = next(net.parameters()).dtype, config["gradient_accumulation_steps"]
    with Monitor(engine, **{"strict": True} | settings) as monitor:
        for step in range(steps):
            weights, batches = whole_weights(net), []
            for number in range(accumulation):
                x, y, _ = dataset(size + (size > 1) * rank, seed=100 * step + 10 * number + rank)[:]
                batches.append(batch := (x.to(dtype), y))
                with monitor.capture(batch):
                    engine.backward(monitor.watch(losses(engine, *batch).float().mean()))
                engine.step()
                monitor.step()
            if monitor.last is not None and monitor.last.step == step:
                seen[step] = monitor.last, weights, [batch for theirs in everyones(batches) for batch in theirs]
    assert "allreduce_gradients" not in vars(engine)
    return whole_weights(net), seen


def assert_loop_matches(seen, rtol=1e-4):
    task = Task()
    for step, (last, task.weights[step], batches) in seen.items():
        norms, variance = task.expected(step, batches)
        assert (last.uncovered, coverage_of(last).slow, coverage_of(last).measured) == ({}, {}, 147)
        oracle.assert_close(last.norms, norms, rtol)
        oracle.assert_close(last.variance, variance, rtol)
        assert last.losses.isfinite().all()


@scenario(*LOOPS)
def deepspeed_under_a_monitor(name):
    weights, seen = loop(LOOPS[name])
    assert list(seen) == [0, 1, 2, 3]
    assert_loop_matches(seen, 5e-2 if "16" in name else 1e-4)
    assert_equal(weights, loop(LOOPS[name], every_n_steps=1000)[0])


@scenario()
def deepspeed_with_one_example_and_every_other_step():
    for size in (1, 4):
        _, seen = loop(zero(3), size=size, every_n_steps=2)
        assert list(seen) == [1, 3]
        assert_loop_matches(seen)


@scenario(2, 3)
def deepspeed_with_a_pass_that_is_not_measured(stage):
    net, (x, y, _) = network(), dataset(4, seed=dist.get_rank())[:]
    engine, *_ = deepspeed.initialize(
        model=net, optimizer=torch.optim.SGD(net.parameters(), 0.1), config=zero(stage, 1)
    )
    with Monitor(engine, log_every_n_steps=1) as monitor:
        engine.backward(losses(engine, x + 1, y).mean())
        with monitor.capture((x, y)):
            engine.backward(monitor.watch(losses(engine, x, y).mean()))
        engine.step()
        with pytest.warns(UserWarning, match="more than the measured") if dist.get_rank() == 0 else nullcontext():
            monitor.step()
        assert monitor.last.variance is None


@scenario(0, 1, 2, 3)
def deepspeed_zeroed_in_the_middle_of_a_step(stage):
    """What the weights moved by tells which batches the step had."""
    net, batches = network(), [dataset(4, seed=2 * dist.get_rank() + number)[:] for number in range(2)]
    engine, *_ = deepspeed.initialize(
        model=net, optimizer=torch.optim.SGD(net.parameters(), 1), config=zero(stage, gradient_clipping=0)
    )
    task = Task()
    task.weights[0] = before = whole_weights(net)
    with Monitor(engine, strict=True) as monitor:
        for batch in batches:
            net.zero_grad()
            with monitor.capture(batch):
                engine.backward(monitor.watch(losses(engine, *batch).mean()))
            engine.step()
            monitor.step()
    kept = [batch for theirs in everyones(batches[stage < 2 :]) for batch in theirs]
    norms, variance = task.expected(0, kept)
    oracle.assert_close(monitor.last.norms, norms)
    oracle.assert_close(monitor.last.variance, variance)
    task.net.load_state_dict(before)
    (sum(losses(task.net, *batch).mean() for batch in kept) / 4).backward()
    moved = {name: before[name] - after for name, after in whole_weights(net).items()}
    oracle.assert_close(moved, {name: tensor.grad for name, tensor in task.net.named_parameters()})


@scenario()
def deepspeed_says_that_it_cannot_skip():
    with pytest.warns(UserWarning, match="no step is skipped under DeepSpeed"):
        assert_loop_matches(loop(zero(2), 1, skip="nonfinite", strict=False)[1])


@scenario()
def deepspeed_with_tensor_parallelism_is_named():
    autotp = mock.patch.object(deepspeed.DeepSpeedEngine, "autotp_size", return_value=2)
    engine, *_ = deepspeed.initialize(
        model=(net := network()), optimizer=torch.optim.SGD(net.parameters()), config=zero(1)
    )
    with autotp, pytest.warns(UserWarning, match="under DeepSpeed's tensor parallelism"):
        Monitor(engine).close()


# Under Lightning.


class DeepSpeedOnTheCPU(DeepSpeedStrategy):
    """Lightning insists on a GPU for this strategy, though DeepSpeed runs without."""

    setup_environment = DDPStrategy.setup_environment
    root_device = torch.device("cpu", 0)

    def setup_distributed(self):
        self.set_world_ranks()


class Gathering(Task):
    def remember(self, batch):
        self.weights.setdefault(step := self.trainer.model.global_steps, whole_weights(self.net))
        self.batches[step].append(batch)


@scenario(1, 2, 3)
def deepspeed_under_lightning(stage):
    """An epoch has three batches. From the second, Lightning zeroes the gradients within the engine's steps."""
    task, strategy = Gathering(), DeepSpeedOnTheCPU(config=zero(stage))
    del strategy.config["gradient_accumulation_steps"]
    options = {"strategy": strategy, "devices": 2, "accumulate_grad_batches": 2, "max_epochs": 2}
    callback, seen = PerGradCallback(strict=True), []
    task.on_train_batch_end = lambda *_: seen.append(callback.last)
    fit(task, loader(24, 4, shuffle=True), callback, **options)
    assert seen[0] is None
    batches = everyones(dict(task.batches))
    for step, last in enumerate(seen[1::2]):
        kept = slice(0 if stage == 2 or not step else 1, None)
        norms, variance = task.expected(step, whole := batches[0][step][kept] + batches[1][step][kept])
        oracle.assert_close(last.norms, norms)
        oracle.assert_close(last.variance, variance)
        assert last.sample_ids.tolist() == [sample for batch in whole for sample in batch[2].tolist()]


# Under the transformers Trainer.


class Recording(hf.Recording):
    def training_step(self, model, inputs, num_items_in_batch=None):
        self.weights[self.state.global_step + 1] = whole_weights(self.model)
        return transformers.Trainer.training_step(self, model, inputs, num_items_in_batch)


def tied_model():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**hf.SIZES, tie_word_embeddings=True))


def assert_trainer_is_measured(**options):
    finals = []
    for is_measured in (True, False):
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        callback, model = PerGradTrainerCallback(strict=True), tied_model()
        callbacks = [callback, steps := hf.Steps(callback)] if is_measured else []
        defaults = {"data": hf.texts(30), "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
        trainer = hf.make(callbacks, model, kind=Recording, optim="sgd", **defaults | copy.deepcopy(options))
        trainer.train()
        finals.append(whole_weights(trainer.model))
        if is_measured:
            assert list(steps.seen) == [1, 2, 3, 4]
            hf.assert_means_over_tokens(trainer, steps.seen)
            assert not any(coverage_of(last).slow for last in steps.seen.values())
            assert table_of(steps.seen[4]).facts[0].classes == 32
    assert_equal(*finals)
    return trainer


@scenario(1, 2, 3, "3-checkpointed")
def deepspeed_under_transformers(case):
    config = zero(int(str(case)[0]), "auto", train_micro_batch_size_per_gpu="auto", gradient_clipping="auto")
    over_gloo = mock.patch.object(PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_CPU))
    with mock.patch.dict(os.environ, ACCELERATE_USE_DEEPSPEED="true"), over_gloo:
        trainer = assert_trainer_is_measured(
            deepspeed=config, use_cpu=False, gradient_checkpointing=case == "3-checkpointed"
        )
    assert trainer.model_wrapped.zero_optimization_stage() == config["zero_optimization"]["stage"]


@scenario(1, 2)
def fsdp_under_transformers(version):
    """accelerate shards only on accelerators, though torch's wrappers run without."""
    start = AcceleratorState.__init__

    def as_on_a_gpu(state, *args, fsdp_plugin=None, **options):
        start(state, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            state.device = torch.device("cpu")

    config = {"version": version, "transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"], "sync_module_states": False}
    with mock.patch.object(AcceleratorState, "__init__", as_on_a_gpu), mock.patch.dict(os.environ):
        trainer = assert_trainer_is_measured(fsdp=True, fsdp_config=config)
    assert ("FSDP", "FullyShardedDataParallel")[2 - version] in type(trainer.model_wrapped).__name__


def run(name):
    try:
        SCENARIOS[name]()
    finally:
        torch.nn.functional.linear = torch._C._nn.linear  # ZeRO-3 replaces it for good.


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("lightning").setLevel(logging.ERROR)
    if HAS_DEEPSPEED:
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled, and serves inference.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True  # Where the CPU lacks it, torch emulates it.
    chosen = sys.argv[1:] or [name for name in SCENARIOS if HAS_DEEPSPEED or not name.startswith("deepspeed")]
    child = os.fork()
    rank = 0 if child else 1
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    run_scenarios(run, chosen, rank)
    if child:
        os.waitpid(child, 0)
