import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, default_collate

from lightning_pergrad import PerGradCallback, capture
from lightning_pergrad.base import torch_internals
from lightning_pergrad.base.containers import map_batch
from lightning_pergrad.batch.description import BatchFormat
from lightning_pergrad.batch.origin import Origin
from lightning_pergrad.batch.reading import read_batch
from tests import oracle
from tests.batch.forms import Frozen, listed, norm
from tests.training import fit

PACKED = BatchFormat(packed=True)


def model(kind="llama", attention="sdpa"):
    if kind == "gpt2":
        rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        config = hf.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, use_cache=False, **rates)
    else:
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = hf.LlamaConfig(vocab_size=50, num_hidden_layers=2, use_cache=False, **sizes)
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation=attention).train()


def documents(*lengths):
    return [torch.randint(1, 50, (n,)) for n in lengths]


def row(docs, length=0):
    """Padded as some collators do, with the position 0 again and again."""
    parts = {
        "input_ids": (docs, 0),
        "position_ids": ([torch.arange(len(doc)) for doc in docs], 0),
        "labels": ([F.pad(doc[1:], (1, 0), value=-100) for doc in docs], -100),
    }
    rest = max(0, length - sum(map(len, docs)))
    return {key: F.pad(torch.cat(each), (0, rest), value=pad) for key, (each, pad) in parts.items()}


def expected(net, docs):
    """Each document alone, weighted as in a mean over all targets."""
    weights = [(len(doc) - 1) * len(docs) / sum(len(each) - 1 for each in docs) for doc in docs]
    return torch.stack([norm(net, net(d[None], labels=d[None]).loss * w) for d, w in zip(docs, weights, strict=True)])


def own_loss(net, batch):
    return net(**batch).loss


def causes(step):
    return [why for why in step.coupled if "mean over targets" not in why]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_documents_are_exact_and_apart_though_every_row_has_one_shape(kind, attention):
    net, docs = model(kind, attention), documents(5, 9, 4, 7)
    data = [{"input_ids": doc.tolist()} for doc in docs]
    loader = DataLoader(data, 4, shuffle=True, collate_fn=hf.DataCollatorWithFlattening())
    steps = fit(Frozen(net, own_loss), loader, PerGradCallback(packed=True, strict=True), max_epochs=5)
    want = expected(net, docs)
    assert len({tuple(listed(step.sample_ids)) for step in steps.values()}) > 2
    for step in steps.values():
        assert (step.uncovered, causes(step)) == ({}, [])
        oracle.assert_close(step.norms, want[step.sample_ids])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_rows_that_the_dataset_has_packed_and_padded(attention):
    net, rows = model(attention=attention), [documents(4, 6), documents(12), documents(3, 2, 5), documents(7, 5)]
    loader = DataLoader([row(docs, 12) for docs in rows], 2, shuffle=True)
    for step in fit(Frozen(net, own_loss), loader, PerGradCallback(packed=True, strict=True), max_epochs=2).values():
        docs = [rows[int(each[0])][int(each[2])] for each in step.sample_ids]
        assert len(docs) == sum(len(rows[int(k)]) for k in {each[0] for each in step.sample_ids})
        assert (step.uncovered, causes(step)) == ({}, [])
        oracle.assert_close(step.norms, expected(net, docs))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_attention_across_documents_is_called_coupled_on_whichever_step_it_happens(attention):
    net, batch = model(attention=attention), {key: t[None] for key, t in row(documents(4, 4, 4)).items()}
    causal = torch.ones(12, 12).tril().bool()
    for crosses in False, False, False, True, False, True:
        mask = causal if crosses else causal & torch.block_diag(*[torch.ones(4, 4)] * 3).bool()
        with capture(net, batch, packed=True) as step:
            step.backward(net(**batch, attention_mask=torch.where(mask, 0, -1e9)[None, None]).loss)
        assert step.coupled == ["attention mixes the examples of a batch"] * crosses


def test_a_loss_for_each_token_is_not_coupled_by_the_shift():
    net, docs = model(), documents(4, 4, 4)
    with capture(net, batch := {key: t[None] for key, t in row(docs).items()}, packed=True) as step:
        logits = net(batch["input_ids"], position_ids=batch["position_ids"]).logits
        step.backward(F.cross_entropy(logits[0, :-1], batch["labels"][0, 1:], reduction="none").sum() / 9)
    assert step.coupled == []
    oracle.assert_close(step.norms, expected(net, docs))


def test_flat_tokens_with_cu_seqlens():
    net, docs = nn.Embedding(50, 3), documents(2, 5, 3)
    batch = {"tokens": torch.cat(docs), "cu_seqlens": torch.tensor([0, 2, 7, 10], dtype=torch.int32)}
    with capture(net, batch, packed=True, reduction="sum") as step:
        step.backward(net(batch["tokens"]).square().sum())
    oracle.assert_close(step.norms, torch.stack([norm(net, net(doc).square().sum()) for doc in docs]))


def test_without_the_option_a_row_is_one_example_and_the_option_is_named_once(capsys):
    task = Frozen(nn.Embedding(50, 3), lambda net, batch: net(batch["input_ids"]).square().mean())
    steps = fit(task, DataLoader([row(documents(3, 4)) for _ in range(4)], 2))
    assert [len(step.norms) for step in steps.values()] == [2, 2]
    assert capsys.readouterr().out.count("packed=True") == 1
    fit(task, DataLoader([row(documents(5), 7) for _ in range(4)], 2))
    assert "packed" not in capsys.readouterr().out


def test_a_batch_that_marks_no_documents_is_refused():
    with pytest.raises(ValueError, match=r"position_ids or cu_seqlens, but it has \['input_ids'\]"):
        capture(nn.Embedding(5, 2), {"input_ids": torch.ones(1, 4).long()}, packed=True)


@given(st.lists(st.lists(st.integers(2, 5), min_size=1, max_size=3), min_size=1, max_size=3), st.booleans())
def test_each_document_is_found_on_the_host_with_its_padding(lengths, masked):
    rows = [[1 + torch.randperm(49)[:n] for n in each] for each in lengths]
    host = torch.utils.data.default_collate([row(docs, 17) for docs in rows])
    host |= {"attention_mask": host["input_ids"] > 0} if masked else {}
    batch, docs = read_batch(host, PACKED), [doc for each in rows for doc in each]
    assert [[t for t in batch.example(k)["input_ids"].tolist() if t] for k in range(batch.size)] == [
        doc.tolist() for doc in docs
    ]
    moved = map_batch(lambda tensor: tensor.to("meta"), host)
    assert read_batch(moved, PACKED, None, Origin(host=host)).size == len(docs)


def random_rows(rows, seed):
    """One row has a new length each time, as without padding. Several have one length."""
    lengths = torch.randint(2, 7, (rows, 2 + seed % 3), generator=torch.Generator().manual_seed(seed))
    docs = [documents(*each) for each in lengths.tolist()]
    batch = default_collate([row(each, 0 if rows == 1 else 26) for each in docs])
    return batch, [doc for each in docs for doc in each]


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_other_documents_on_every_step_are_replayed_and_a_mask_that_stops_parting_them_is_noticed(kind, rows):
    net, guarded = model(kind), []
    block = (net.model.layers if kind == "llama" else net.transformer.h)[1]

    def look(_, args, kwargs):
        guarded.append(bool(torch_internals.count_function_modes()))

    block.register_forward_pre_hook(look, with_kwargs=True)
    net.register_forward_pre_hook(lambda *_: guarded.clear())
    for seed in range(12):
        batch, docs = random_rows(rows, seed)
        want = expected(net, docs)
        net.zero_grad()
        with capture(net, batch, packed=True) as step:
            step.backward(own_loss(net, batch))
        assert (step.uncovered, causes(step)) == ({}, [])
        oracle.assert_close(step.norms, want)
    assert guarded == [False]
    with capture(net, batch, packed=True) as step:
        positions = torch.arange(batch["position_ids"].shape[1]).expand_as(batch["position_ids"]).clone()
        positions[:, 1:] -= 1  # A mask that parts only the first token from the others.
        step.backward(own_loss(net, batch | {"position_ids": positions}))
    assert causes(step) == ["attention mixes the examples of a batch"]


#: What is done to the tokens `[1, T, d]` between two layers, given each one's document.
TOKEN_MOVES = {
    "none": lambda x, _: x,
    "flipped": lambda x, _: x.flip(1),
    "rolled": lambda x, _: x.roll(1, 1),
    "shifted": lambda x, _: x[:, 1:],
    "cut": lambda x, _: x[:, :-2],
    "joined with itself": lambda x, _: torch.cat([x, x], 1),
    "joined along the features": lambda x, _: torch.cat([x[..., 1:], x[..., :1]], 2),
    "repeated": lambda x, _: x.repeat_interleave(2, 1),
    "transposed twice": lambda x, _: x.mT.contiguous().mT,
    "picked": lambda x, _: x[x[..., 0] > 0][None],
    "met by its neighbour": lambda x, _: x[:, 1:] * x[:, :-1],
    "summed up to here": lambda x, _: x.cumsum(1),
    "pooled by document": lambda x, docs: x.new_zeros(int(docs.max()) + 1, 3).index_add(0, docs, x[0])[None],
    "centred by document": lambda x, docs: x - x.new_zeros(int(docs.max()) + 1, 3).index_add(0, docs, x[0])[docs],
}


@settings(max_examples=25)
@given(st.lists(st.sampled_from(list(TOKEN_MOVES)), min_size=2, max_size=2), st.integers(0, 99))
def test_token_ids_give_what_the_documents_own_ids_give(moves, seed):
    torch.manual_seed(seed)
    net = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)]).double()
    for number in range(7):
        lengths = torch.randint(2, 5, (2 + number % 3,))
        docs = torch.arange(len(lengths)).repeat_interleave(lengths)
        x, positions = torch.randn(1, len(docs), 3).double(), torch.cat([torch.arange(n) for n in lengths])[None]
        steps = []
        for own, options in [(net, {"packed": True}), (copy.deepcopy(net), {"examples": lambda _: {x: docs[None]}})]:  # noqa: B023
            with capture(own, {"x": x, "position_ids": positions} if own is net else x, **options) as step:
                step.backward(own[1](TOKEN_MOVES[moves[number > 4]](own[0](x).tanh(), docs)).square().sum())
            steps.append(step)
        assert (steps[0].coupled, steps[0].uncovered) == (steps[1].coupled, steps[1].uncovered)
        oracle.assert_close(steps[0].param_norms, steps[1].param_norms, 1e-9)
