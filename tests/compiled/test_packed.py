"""Packed documents inside compiled graphs, against each document alone."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, default_collate

from lightning_pergrad import PerGradCallback, capture
from lightning_pergrad.backward.documents import Documents
from lightning_pergrad.base.reasons import Cause
from tests.batch.forms import Frozen, norm
from tests.batch.test_documents import causes, documents, expected, model, own_loss, row
from tests.compiled.graphs import Backend, refusal
from tests.oracle import assert_close
from tests.training import fit


class Attention(nn.Module):
    """One layer with a tied head. `reach` lets each token also see so many before its document."""

    def __init__(self):
        super().__init__()
        self.table, self.norm, self.mix = nn.Embedding(50, 8), nn.LayerNorm(8), nn.Linear(8, 24)

    def forward(self, input_ids, position_ids, labels, reach=0):
        hidden, places = self.table(input_ids), torch.arange(input_ids.shape[1])
        back = places[:, None] - places
        mask = (back >= 0) & (back <= (position_ids + reach)[:, None, :, None])
        heads = self.mix(self.norm(hidden)).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        hidden = hidden + F.scaled_dot_product_attention(*heads, attn_mask=mask).transpose(1, 2).flatten(2)
        logits = F.linear(hidden, self.table.weight)
        return F.cross_entropy(logits.flatten(0, 1), F.pad(labels, (0, 1), value=-100)[:, 1:].flatten())


def alone(net, docs):
    weights = [(len(doc) - 1) * len(docs) / sum(len(each) - 1 for each in docs) for doc in docs]
    return torch.stack([norm(net, net(**default_collate([row([d])])) * w) for d, w in zip(docs, weights, strict=True)])


def measure(net, loss, rows, **arguments):
    batch = default_collate([row(docs) for docs in rows])
    net.zero_grad()
    with capture(net, batch, packed=True) as step:
        step.backward(loss(**batch, **arguments))
    return step


def test_one_variant_serves_any_cut_of_the_rows(large):
    net, backend = model("gpt2"), Backend()
    net.loss_type = "ForCausalLM"  # Otherwise it logs a warning, which breaks the graph.
    loss = torch.compile(lambda **batch: net(**batch).loss, backend=backend, fullgraph=True)
    for cut in [(4, 8), (3, 2, 7)], [(12,), (6, 6)], [(2, 2, 2, 6), (5, 4, 3)]:
        step = measure(net, loss, rows := [documents(*lengths) for lengths in cut])
        assert (refusal(step), step.uncovered, causes(step)) == (None, {}, [])
        assert_close(step.norms, expected(net, [doc for docs in rows for doc in docs]))
    assert (len(backend.backwards), backend.runs) == (1, 3)


def test_two_variants_serve_rows_without_padding_of_any_length(large):
    net, backend = Attention(), Backend()
    loss = torch.compile(net, backend=backend, fullgraph=True, dynamic=True)
    for lengths in (4, 7, 3, 3, 2), (9, 10, 5), (2, 30, 3, 2, 2, 2), (11, 4), (20, 5, 6):
        step = measure(net, loss, [docs := documents(*lengths)])
        assert (refusal(step), step.uncovered, causes(step)) == (None, {}, [])
        assert_close(step.norms, alone(net, docs))
    assert (len(backend.backwards), backend.runs) == (2, 5)


def test_a_mask_that_crosses_documents_is_noticed_on_its_step():
    net = Attention()
    loss = torch.compile(net, backend=Backend(), fullgraph=True)
    for reach in 0, 1, 0:
        step = measure(net, loss, [documents(4, 8), documents(7, 5)], reach=torch.tensor(reach))
        assert (refusal(step), causes(step)) == (None, ["attention mixes the examples of a batch"] * reach)


def test_tokens_that_meet_in_another_way_run_eagerly():
    net = nn.Embedding(50, 3)
    loss = torch.compile(lambda input_ids, **_: net(input_ids).cumsum(1).square().mean(), backend=Backend())
    step = measure(net, loss, [documents(4, 8)])
    assert refusal(step).cause is Cause.TOKENS_MEET
    assert causes(step)


def test_an_error_of_ours_inside_the_graph_is_named_and_leaves_training_alone(large, monkeypatch):
    monkeypatch.setattr(Documents, "factor", lambda *_: 1 / 0)
    net, docs = Attention(), documents(4, 8)
    want = torch.autograd.grad(net(**default_collate([row(docs)])), net.mix.weight)[0]
    step = measure(net, torch.compile(net, backend=Backend()), [docs])
    assert "ZeroDivisionError" in step.uncovered["mix.weight"]
    assert_close(net.mix.weight.grad, want)


@pytest.mark.parametrize("whole", [True, False], ids=["with the loss", "each block"])
def test_the_callback_gives_each_document_its_loss_on_every_step(large, whole):
    net, backend, rows = model(), Backend(), [documents(4, 8), documents(12), documents(3, 2, 7), documents(7, 5)]
    docs = {f"{number}/{k}": doc for number, own in enumerate(rows) for k, doc in enumerate(own)}
    losses = {name: net(doc[None], labels=doc[None]).loss.detach() for name, doc in docs.items()}
    twin = model()
    twin.load_state_dict(net.state_dict())
    for part in [net] if whole else net.model.layers:
        part.compile(backend=backend)
    loader = DataLoader([row(own) for own in rows], 2, shuffle=True)
    steps = fit(Frozen(net, own_loss), loader, PerGradCallback(packed=True, strict=True), max_epochs=2)
    assert (len(steps), backend.runs) == (4, 4 if whole else 8)
    for step in steps.values():
        assert (step.uncovered, causes(step)) == ({}, [])
        assert_close(step.norms, expected(twin, [docs[name] for name in step.sample_ids]))
        targets = torch.tensor([len(docs[name]) - 1.0 for name in step.sample_ids])
        assert_close(step.losses, torch.stack([losses[name] for name in step.sample_ids]) * targets / targets.mean())
