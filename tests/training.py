"""A small LightningModule that remembers what it trained on, so that the oracle can go over it afterwards."""

import copy
from collections import defaultdict
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.utils.data import DataLoader, TensorDataset

from lightning_pergrad import PerGradCallback
from tests import oracle

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


def network():
    return nn.Sequential(nn.Linear(6, 12), nn.LayerNorm(12), nn.Tanh(), nn.Linear(12, 3))


def dataset(count=24, seed=0):
    """Inputs, labels, and each sample's own index."""
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].argmax(1), torch.arange(count))


def loader(count=24, batch_size=8, **options):
    return DataLoader(dataset(count), batch_size, **options)


def losses(net, x, y, *_):
    return F.cross_entropy(net(x), y, reduction="none")


class Task(L.LightningModule):
    def __init__(self, net=None, optimizer=None, reduction="mean"):
        super().__init__()
        self.net, self.optimizer, self.reduction = net or network(), optimizer, reduction
        self.plain = [copy.deepcopy(self.net)]
        #: For each step: its weights, and its micro-batches.
        self.weights, self.batches = {}, defaultdict(list)

    def remember(self, batch):
        step = self.trainer.fit_loop.epoch_loop._batches_that_stepped
        state = {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in self.net.state_dict().items()}
        self.weights.setdefault(step, {k.replace("_orig_mod.", ""): v.clone() for k, v in state.items()})
        self.batches[step].append([tensor.clone() for tensor in batch])

    def on_train_batch_start(self, batch, batch_idx):
        self.remember(batch)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1], reduction=self.reduction)

    def configure_optimizers(self):
        return (self.optimizer or (lambda p: torch.optim.SGD(p, 0.1)))(self.parameters())

    def expected(self, step, batches=None, names=None, losses=losses):
        """The norms and the variance of one step, in double precision."""
        net = copy.deepcopy(self.plain[0]).double().requires_grad_()
        net.load_state_dict(self.weights[step])
        rows, weights = [], []
        for x, *rest in self.batches[step] if batches is None else batches:
            grads = oracle.per_example(net, (x.double().cpu(), *(t.cpu() for t in rest)), losses)
            full = {n: grads.get(n, p.new_zeros(len(x), *p.shape)) for n, p in net.named_parameters()}
            rows.append(oracle.flat({n: g for n, g in full.items() if names is None or n in names}))
            weights.append(torch.full((len(x),), 1 / len(x) if self.reduction == "mean" else 1.0))
        rows = torch.cat(rows)
        return rows.norm(dim=1), oracle.weighted_variance(rows, torch.cat(weights))


class Steps(L.Callback):
    """Collects `callback.last` after every batch."""

    def __init__(self, callback):
        self.callback, self.seen = callback, {}

    def on_train_batch_end(self, *_):
        if self.callback.last is not None:
            self.seen[self.callback.last.step] = self.callback.last


def trainer(callbacks=(), **options):
    logger = TensorBoardLogger("logs", name="", version="run")
    defaults = QUIET | {"accelerator": "cpu", "max_epochs": 1, "log_every_n_steps": 1, "logger": logger}
    return L.Trainer(callbacks=list(callbacks), **defaults | options)


def fit(task, data=None, callback=None, callbacks=(), ckpt_path=None, **options):
    """Train under a strict callback, and return each step's measurement."""
    callback = callback or PerGradCallback(strict=True)
    steps = Steps(callback)
    data = DataLoader(data, None, collate_fn=lambda batch: batch) if isinstance(data, list) else data
    trainer([callback, steps, *callbacks], **options).fit(task, loader() if data is None else data, ckpt_path=ckpt_path)
    return steps.seen


def assert_steps_match(task, steps, rtol=1e-4, **options):
    assert steps
    for step, measurement in steps.items():
        norms, variance = task.expected(step, **options)
        assert measurement.uncovered == {}
        oracle.assert_close(measurement.norms, norms, rtol)
        oracle.assert_close(measurement.variance, variance, rtol)


def events(folder="logs/run"):
    return EventAccumulator(str(Path(folder)), {"scalars": 0, "histograms": 0, "tensors": 0, "images": 0}).Reload()


def scalars(tag, folder="logs/run"):
    return {event.step: event.value for event in events(folder).Scalars(tag)}


def hooks_on(model, *outputs):
    """Every hook on the model's modules and parameters, and on the nodes of those and behind `outputs`."""
    tables = [t for module in model.modules() for name, t in vars(module).items() if "_hooks" in name]
    tables += [table for p in model.parameters() for table in (p._backward_hooks, p._post_accumulate_grad_hooks)]
    nodes = [get_gradient_edge(tensor).node for tensor in (*model.parameters(), *outputs) if tensor.requires_grad]
    for node in nodes:
        nodes += [source for source, _ in node.next_functions if source is not None and source not in nodes]
        # A node keeps all its hooks of a kind in one table, which a handle leads to.
        for handle in (node.register_prehook(print), node.register_hook(print)):
            handle.remove()
            tables.append(handle.hooks_dict_ref())
    return [hook for table in tables if table for hook in table.values()]
