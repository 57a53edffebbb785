"""The step is what the optimizer gets: whatever else reaches `.grad` is named."""

import gc
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import optimizer as optimizers

from lightning_pergrad import Monitor, PerGradCallback
from tests import oracle
from tests.training import Task, assert_steps_match, dataset, fit, hooks_on, loader, losses, network, scalars


def again(net, x, y):
    F.cross_entropy(net(x + 0.1), y).backward()


def again_and_clipped(net, x, y):
    again(net, x, y)
    nn.utils.clip_grad_norm_(net.parameters(), 0.01)


def of_a_middle_layer(net, *_):
    (10 * net[1].weight.square().sum()).backward()


def with_noise(net, *_):
    for parameter in net.parameters():
        parameter.grad += torch.randn_like(parameter)


def slimmed(net, *_):
    for parameter in net.parameters():
        parameter.grad.data.add_(parameter.data.sign())


def replaced(net, *_):
    net[0].weight.grad = net[0].weight.grad / 3


NAMED = {
    again: "further backward pass",
    again_and_clipped: "further backward pass",
    of_a_middle_layer: "replaced or added to",
    with_noise: "replaced or added to",
    slimmed: "replaced or added to",
    replaced: "replaced or added to",
}
CLIPPING = {
    "none": lambda *_: None,
    "by norm": lambda net, *_: nn.utils.clip_grad_norm_(net.parameters(), 0.01),
    "by value": lambda net, *_: nn.utils.clip_grad_value_(net.parameters(), 0.01),
    "a factor": lambda net, *_: [setattr(p, "grad", p.grad * 8) for p in net.parameters()],
    "another gradient": lambda net, x, y: torch.autograd.grad(net(x).sum(), list(net.parameters())),
}


def plain_loop(change, steps_first):
    net, (x, y, _) = network(), dataset(8).tensors
    # This optimizer adds its momentum to `.grad`.
    optimizer = torch.optim.SGD(net.parameters(), 0.0, 0.9, nesterov=True, foreach=True)
    hooks = set(optimizers._global_optimizer_pre_hooks)
    with Monitor(net, strict=True, log_every_n_steps=1) as monitor:
        for number in range(3):
            optimizer.zero_grad()
            batch = x * (1 + number), y
            with monitor.capture(batch):
                monitor.watch(losses(net, *batch).mean()).backward()
            if number == 2:
                change(net, *batch)
            for action in (optimizer.step, monitor.step)[:: 1 if steps_first else -1]:
                action()
        assert not hooks_on(net)
        assert set(optimizers._global_optimizer_pre_hooks) <= hooks
    return monitor.last, oracle.flat(oracle.per_example(net, batch, losses))


@pytest.mark.parametrize("steps_first", [True, False])
@pytest.mark.parametrize("change", NAMED, ids=lambda change: change.__name__)
def test_a_plain_loop_names_what_else_reached_the_gradient(change, steps_first):
    with pytest.warns(UserWarning, match=f"step 2 has no variance.*{NAMED[change]}"):
        last, _ = plain_loop(change, steps_first)
    assert last.variance is None


@pytest.mark.parametrize("steps_first", [True, False])
@pytest.mark.parametrize("name", CLIPPING)
def test_clipping_leaves_the_figures_of_the_loss(name, steps_first):
    last, rows = plain_loop(CLIPPING[name], steps_first)
    oracle.assert_close(last.variance, rows.var(0).sum(), 1e-4)


@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping"])
def test_a_pass_in_a_modules_hook_is_named_and_has_no_gradient_norm(hook):
    def attack(self, *_, **__):
        again_and_clipped(self.net, *self.batches[self.global_step][-1][:2])

    task = type("Adversarial", (Task,), {hook: attack})()
    with pytest.warns(UserWarning, match="further backward pass"):
        steps = fit(task)
    assert steps[2].variance is None
    assert not hooks_on(task)


def test_the_first_step_with_a_pass_after_ours_has_no_variance_either():
    class Late(Task):
        def on_before_optimizer_step(self, optimizer):
            if self.global_step == 1:
                again(self.net, *self.batches[1][-1][:2])

    task = Late()
    with pytest.warns(UserWarning, match="further backward pass"):
        steps = fit(task)
    assert steps[0].variance is not None
    assert steps[1].variance is None
    oracle.assert_close(steps[1].norms, task.expected(1)[0], 1e-4)
    assert list(scalars("pergrad/grad_norm")) == list(scalars("pergrad/variance")) == [0]


def test_a_hook_that_writes_through_data_is_named_on_that_step():
    class Slimming(Task):
        def on_after_backward(self):
            if self.global_step == 1:
                slimmed(self.net)

    with pytest.warns(UserWarning, match="step 1 has no variance.*replaced or added to"):
        steps = fit(Slimming())
    assert [step.variance is None for step in steps.values()] == [False, True, False]


@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_passes_of_an_attack_count_for_nothing_once_they_are_zeroed(accumulation):
    class Attacked(Task):
        def training_step(self, batch, batch_idx):
            for _ in range(2):
                F.cross_entropy(self.net(batch[0] + torch.zeros(6, requires_grad=True)), batch[1]).backward()
            return super().training_step(batch, batch_idx)

    task = Attacked()
    if accumulation == 1:
        assert_steps_match(task, fit(task))
    else:  # Lightning zeroes only before the first micro-batch's pass.
        assert len(fit(task, accumulate_grad_batches=2)[0].uncovered) == 6


def test_a_hook_that_only_looks_changes_nothing():
    class Looking(Task):
        def on_before_optimizer_step(self, optimizer):
            self.log("norm", nn.utils.get_total_norm([p.grad for p in self.parameters()]))

    task = Looking()
    assert_steps_match(task, fit(task, gradient_clip_val=0.01))
    assert len(scalars("pergrad/grad_norm")) == 3


def test_after_gradient_surgery_the_losses_and_norms_are_of_one_pass_and_that_is_said():
    class Surgery(Task):
        def training_step(self, batch, batch_idx):
            optimizer, out, grads = self.optimizers(), self.net(batch[0]), []
            for loss in (out.square().mean(), F.cross_entropy(out, batch[1])):
                optimizer.zero_grad()
                self.manual_backward(loss, retain_graph=True)
                grads.append([p.grad.clone() for p in self.parameters()])
            for parameter, first, second in zip(self.parameters(), *grads, strict=True):
                parameter.grad = first + second
            optimizer.step()

    task = Surgery(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.0))
    task.automatic_optimization = False
    with pytest.warns(UserWarning, match="replaced or added to"):
        last = fit(task)[2]
    assert last.variance is None
    oracle.assert_close(last.norms, task.expected(2)[0], 1e-4)
    oracle.assert_close(last.losses, losses(task.net, *task.batches[2][0]), 1e-4)


@pytest.mark.parametrize("factor", [1, 0.5])
def test_a_hook_on_one_parameter_that_scales_anothers_gradient_is_named(factor):
    task, callback = Task(), PerGradCallback(strict=True)
    task.net[0].weight.register_hook(lambda _: task.net[3].weight.grad.data.mul_(factor).numel() and None)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        steps = fit(task, loader(16), callback, accumulate_grad_batches=2)
    if factor == 1:
        assert_steps_match(task, steps)
    assert (steps[0].variance is None) == any("a hook works on .grad" in str(w.message) for w in said) == (factor != 1)


def test_the_hooks_of_monitors_that_were_never_closed_do_not_pile_up():
    net, (x, y, _), hooks = network(), dataset(8).tensors, set(optimizers._global_optimizer_pre_hooks)
    for _ in range(2):
        monitor = Monitor(net, strict=True)
        with monitor.capture((x, y)):
            monitor.watch(losses(net, x, y).mean()).backward()
    assert len(set(optimizers._global_optimizer_pre_hooks) - hooks) == 2
    gc.collect()
    monitor.close()
    assert set(optimizers._global_optimizer_pre_hooks) <= hooks
