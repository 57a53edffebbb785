import copy
import gc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_pergrad import Monitor
from lightning_pergrad.statistics.ledger import Ledger

SHAPES = st.sampled_from([(), (0,), (3,), (2, 5), (700, 200)])
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool])


@settings(max_examples=25)
@given(st.lists(st.tuples(st.lists(st.tuples(SHAPES, DTYPES), max_size=4), st.booleans()), max_size=6))
def test_what_is_written_is_read_back_whenever_pages_are_sent(writes):
    ledger, written = Ledger(), []
    for kinds, sends in writes:
        tensors = {str(k): torch.randint(9, shape).to(dtype).t() for k, (shape, dtype) in enumerate(kinds)}
        written.append((copy.deepcopy(tensors), ledger.write(tensors | {"absent": None})))
        for tensor in tensors.values():
            tensor.zero_()  # As a CUDA graph overwrites its outputs.
        ledger.send() if sends else ledger.send_full()
    for tensors, spans in written:
        torch.testing.assert_close({name: span.on_device() for name, span in spans.items()}, tensors)
        torch.testing.assert_close({name: span.on_host() for name, span in spans.items()}, tensors)


def train(monitor, net, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        x, ids = torch.randn(12 - step % 3, 8, generator=generator), torch.randint(40, (12,), generator=generator)
        x[0] *= 1000 if step % 25 == 24 else 1
        with monitor.capture(batch := (x, ids[: len(x)] % 5, ids[: len(x)])):
            monitor.watch(F.cross_entropy(net(x), batch[1])).backward()
        monitor.step()
        net.zero_grad()


def test_steps_that_wait_for_a_report_hold_no_tensors_of_their_own():
    """Small allocations that outlive their step fragment the heap, by the size of the logits for each step."""

    def tensors():
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    monitor = Monitor(net := nn.Linear(8, 5), sample_id=2, log_every_n_steps=500, strict=True)
    train(monitor, net, range(20))
    before = tensors()
    train(monitor, net, range(20, 60))
    assert tensors() <= before


def test_the_statistics_do_not_depend_on_how_many_steps_a_table_has():
    net, found = nn.Linear(8, 5), []
    for every in (1, 7, 100):
        outliers = []
        with Monitor(net, sample_id=2, log_every_n_steps=every, on_outlier=outliers.append, strict=True) as monitor:
            train(monitor, net, range(60))
        table = monitor.samples().set_index("sample").sort_index()[["relative_loss", "mean_norm", "visits", "flags"]]
        found.append(([(each.step, each.position, each.threshold) for each in outliers], monitor.noise_scales(), table))
    assert found[0][0]
    for outliers, scales, table in found[1:]:
        assert outliers == found[0][0]
        assert scales[""] == pytest.approx(found[0][1][""], 1e-9, nan_ok=True)
        np.testing.assert_allclose(table, found[0][2], 1e-5)
