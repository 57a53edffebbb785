import pytest
import torch
from torch import nn

from lightning_pergrad import Monitor
from tests import oracle
from tests.training import Task, dataset, events, fit, losses, network, scalars


def test_a_plain_loop_writes_what_the_callback_does():
    task = Task()
    fit(task)
    model = nn.ModuleDict({"net": task.plain[0]})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Monitor(model, "plain", log_every_n_steps=1, sample_id=2, strict=True) as monitor:
        for start in (0, 8, 16):
            with monitor.capture(batch := dataset()[start : start + 8]):
                monitor.watch(losses(model["net"], *batch).mean()).backward()
            optimizer.step()
            monitor.step()
            optimizer.zero_grad()
    tags = events("plain").Tags()
    assert set(events().Tags()["scalars"]) - set(tags["scalars"]) <= {"hp_metric"}
    assert (tags["histograms"], tags["tensors"]) == (["pergrad/norms"], ["custom_scalars__config__"])
    for tag in tags["scalars"]:
        assert scalars(tag, "plain") == pytest.approx(scalars(tag), rel=1e-3)
    with open("plain/pergrad/samples.csv") as ours, open("logs/run/pergrad/samples.csv") as theirs:
        assert ours.read() == theirs.read()


def test_scaling_accumulation_and_clipping_are_undone():
    model, scaler = network(), torch.amp.GradScaler("cpu")
    rows, optimizer = (
        oracle.flat(oracle.per_example(model, dataset(9)[:], losses)),
        torch.optim.SGD(model.parameters(), 1),
    )
    optimizer.zero_grad()
    monitor = Monitor(model, strict=True)
    for part in (slice(0, 6), slice(6, 9)):
        with monitor.capture(batch := dataset(9)[part]):
            scaler.scale(monitor.watch(losses(model, *batch).mean()) * len(batch[0]) / 9).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    scaler.step(optimizer)
    optimizer.zero_grad()
    monitor.step()
    oracle.assert_close(monitor.last.norms, rows.norm(dim=1))
    oracle.assert_close(monitor.last.weights, torch.full((9,), 1 / 9))
    oracle.assert_close(monitor.last.variance, rows.var(0).sum())


def test_gradients_that_were_never_zeroed_give_no_variance():
    model = network()
    with pytest.warns(UserWarning, match="not zeroed"), Monitor(model) as monitor:  # noqa: PT031
        for _ in range(2):
            with monitor.capture(batch := dataset(8)[:]):
                monitor.watch(losses(model, *batch).mean()).backward()
            monitor.step()
    assert monitor.last.variance is None


def test_a_batch_whose_gradient_was_thrown_away_is_not_counted():
    model = network()
    monitor = Monitor(model, sample_id=2, strict=True)
    for part in (slice(0, 4), slice(4, 8)):
        model.zero_grad(set_to_none=False)
        with monitor.capture(batch := dataset(8)[part]):
            monitor.watch(losses(model, *batch).mean()).backward()
    monitor.step()
    assert monitor.last.sample_ids.tolist() == [4, 5, 6, 7]
    oracle.assert_close(monitor.last.variance, oracle.flat(oracle.per_example(model, batch, losses)).var(0).sum())


def test_misuse_is_named():
    model, batch = network(), dataset(8)[:]
    monitor = Monitor(model)
    with pytest.raises(RuntimeError, match="inside the `with"):
        monitor.watch(losses(model, *batch).mean())
    with pytest.warns(UserWarning, match="without monitor.watch"), monitor.capture(batch):
        losses(model, *batch).mean().backward()
    monitor.close()
    with pytest.raises(RuntimeError, match="closed"), monitor.capture(batch):
        pass


def test_state_carries_the_step_and_the_statistics():
    model, monitors = network(), []
    for _ in range(2):
        monitors.append(monitor := Monitor(model, strict=True))
        monitor.load_state_dict(monitors[0].state_dict())
        with monitor.capture(batch := dataset(8)[:]):
            monitor.watch(losses(model, *batch).mean()).backward()
        monitor.step()
        model.zero_grad()
    assert monitor.last.step == 1
    assert len(monitor.state_dict()["trackers"][0]["recent_norms"]) == 16
