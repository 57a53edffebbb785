from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

from lightning_pergrad import Monitor, PerGradCallback, capture
from lightning_pergrad.base.containers import map_batch, tensors_in
from lightning_pergrad.batch.description import BatchFormat
from lightning_pergrad.batch.origin import Origin
from lightning_pergrad.batch.reading import read_batch
from lightning_pergrad.output.stored import read_details
from tests import oracle
from tests.batch import forms
from tests.batch.forms import FORMS, Frozen, listed, norm
from tests.training import fit


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_exact_under_its_ids_while_its_rows_change_from_step_to_step(form):
    case = form()
    steps = case.fit()
    assert sorted(i for step in steps.values() for i in listed(step.sample_ids)) == sorted([*range(len(case.data))] * 2)
    for step in steps.values():
        assert (step.uncovered, list(step.coupled)) == ({}, [])
        oracle.assert_close(step.norms, case.norms(step.sample_ids))


@pytest.mark.parametrize("form", [form for form in FORMS if form not in (forms.as_long_as_the_batch, forms.pairs)])
def test_each_form_is_read_without_a_loader(form):
    case = form()
    with Monitor(case.net, strict=True, **case.options) as monitor:
        for ids in [0, 1, 2, 3], [5, 4, 7, 6], [1, 3, 0, 2], [8, 2, 6]:
            with monitor.capture(batch := case.collate([case.data[i] for i in ids])):
                monitor.watch(case.loss(case.net, batch)).backward()
            monitor.step()
            case.net.zero_grad()
            oracle.assert_close(monitor.last.norms, case.norms(ids))
    with capture(case.net, batch := case.collate(case.data[:5]), **case.options) as step:
        step.backward(case.loss(case.net, batch))
    oracle.assert_close(step.norms, case.norms(range(5)))


@pytest.mark.parametrize("form", [form for form in FORMS if "text" not in form.__name__])
def test_an_example_holds_its_samples_data(form):
    case = form()
    batch = read_batch(case.collate(case.data[:5]), BatchFormat(**case.options), 5)
    for position in range(5):
        first = next(tensors_in(case.data[position]))
        assert any(torch.equal(tensor, first) for tensor in tensors_in(batch.example(position)))


def test_equal_shapes_are_views_unless_batch_size_says_otherwise():
    case = forms.sequences([6] * 4)
    for options, want in ({}, 6), ({"batch_size": 6}, 6), ({"batch_size": 4}, 4):
        with capture(case.net, case.data, **options) as step:
            step.backward(case.loss(case.net, case.data))
        assert len(step.norms) == want
    oracle.assert_close(step.norms, case.norms(range(4)))


@pytest.mark.parametrize("collate", [None, lambda items: [torch.stack(view) for view in zip(*items, strict=True)]])
def test_as_many_views_as_examples_stay_views(collate):
    def loss(net, views):
        return (net(views[0]) - net(views[1]).tanh()).square().mean()

    net, data = nn.Linear(5, 3), [(torch.randn(5), torch.randn(5)) for _ in range(4)]
    for step in fit(Frozen(net, loss), DataLoader(data, 2, collate_fn=collate)).values():
        oracle.assert_close(step.norms, torch.stack([norm(net, loss(net, data[i])) for i in step.sample_ids]))


def test_channels_are_not_taken_for_examples():
    assert read_batch([torch.rand(3, 8 + k, 9) for k in range(5)], BatchFormat()).size == 5


def test_a_short_last_batch_of_lists_under_batch_size():
    case = forms.sequences()
    case.options = {"batch_size": 4}
    for step in case.fit().values():
        oracle.assert_close(step.norms, case.norms(step.sample_ids))


def test_a_sample_that_is_drawn_twice_is_not_given_to_one_of_its_places():
    case, ids = forms.detection(), [0, 1, 0, 2]
    with capture(case.net, batch := case.collate([case.data[i] for i in ids])) as step:
        step.backward(case.loss(case.net, batch))
    assert step.uncovered or torch.allclose(step.norms, case.norms(ids), rtol=1e-4)


def test_text_that_the_step_sorts_with_its_labels_keeps_its_place():
    case = forms.text_and_labels()

    def loss(net, batch):
        order = sorted(range(len(batch[0])), key=lambda k: batch[0][k])
        return case.loss(net, ([batch[0][k] for k in order], batch[1][order]))

    for step in fit(Frozen(case.net, loss), DataLoader(case.data, 4, collate_fn=case.collate)).values():
        oracle.assert_close(step.norms, case.norms(step.sample_ids))


@pytest.mark.parametrize("loss", [F.mse_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits])
def test_an_input_outside_the_batch_goes_to_the_target_that_it_meets(loss):
    net, x, y = nn.Linear(5, 2), torch.randn(4, 5), torch.rand(4, 2)
    with capture(net, y) as step:
        step.backward(loss(net(x), y))
    oracle.assert_close(step.norms, torch.stack([norm(net, loss(net(a), b)) for a, b in zip(x, y, strict=True)]))


@given(st.lists(st.integers(1, 5), min_size=1, max_size=6))
def test_a_packed_sequence_is_cut_into_its_sequences(lengths):
    rows = [torch.randn(n, 2) for n in lengths]
    batch = read_batch(pack_sequence(rows, enforce_sorted=False), BatchFormat())
    assert all(torch.equal(batch.example(k), row) for k, row in enumerate(rows))


@pytest.mark.parametrize("form", [forms.bags, forms.point_clouds])
def test_owners_are_read_from_the_batch_as_it_was_on_the_host(form):
    case = form()
    host = case.collate(case.data[:4])
    moved = map_batch(lambda tensor: tensor.to("meta"), host)
    batch = read_batch(moved, BatchFormat(**case.options), None, Origin(host=host))
    assert case.data[2][0].shape in [tensor.shape for tensor in tensors_in(batch.example(2))]


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        (lambda b: b[1], "must return a dict"),
        (lambda b: {b[0]: b[1][:3]}, r"for each row of a tensor of shape \(5, 3\)"),
        (lambda b: {b[0]: b[1].float()}, "an integer"),
        (lambda b: {b[0]: b[1] + 1, b[1]: None}, "names example 2, but the rest of the batch has 2"),
        (lambda b: {}, "leaves out"),
    ],
)
def test_wrong_owners_are_named(examples, message):
    batch = torch.randn(5, 3), torch.tensor([0, 0, 1, 1, 1]), torch.randn(2)
    with pytest.raises(ValueError, match=message):
        capture(nn.Linear(3, 1), batch, examples=examples)


def test_rows_that_merely_number_the_batch_are_flagged_and_examples_makes_them_exact():
    net = nn.ModuleDict({"image": nn.Linear(5, 3), "object": nn.Linear(2, 3)})
    batch = images, objects, owner = torch.randn(4, 5), torch.randn(4, 2), torch.tensor([1, 1, 1, 2])

    def losses():
        return net.image(images).index_add(0, owner, net.object(objects)).square().sum(1)

    with capture(net, batch) as step:
        step.backward(losses().mean())
    assert step.uncovered or step.coupled
    with capture(net, batch, examples=lambda batch: {batch[1]: batch[2]}) as step:
        step.backward(losses().mean())
    oracle.assert_close(step.norms, torch.stack([norm(net, losses()[k]) for k in range(4)]))


def test_an_empty_micro_batch_adds_no_examples():
    net, x = nn.Linear(5, 3), torch.randn(4, 5)
    task, callback = Frozen(net, lambda net, x: net(x).square().sum()), PerGradCallback(reduction="sum", strict=True)
    rows = oracle.flat(oracle.per_example(net, (x,), lambda net, x: net(x).square().sum(1)))
    for step in fit(task, [x[:0], x, x[:0], x[:2], x[:0], x[2:]], callback, accumulate_grad_batches=3).values():
        oracle.assert_close(step.norms, rows.norm(dim=1))
        oracle.assert_close(step.variance, rows.var(0).sum())


def test_a_penalty_in_an_empty_micro_batch_is_no_examples_gradient():
    task = Frozen(nn.Linear(5, 3), lambda net, x: net(x).square().sum() + net.bias.sum())
    with pytest.warns(UserWarning, match="no variance"):
        steps = fit(task, [torch.randn(0, 5), torch.randn(4, 5)], PerGradCallback(), accumulate_grad_batches=2)
    assert (len(steps[0].norms), steps[0].variance) == (4, None)


def test_as_many_entries_as_bags():
    bag, tokens, offsets = nn.EmbeddingBag(9, 3), torch.tensor([4, 1, 7, 2]), torch.tensor([0, 2, 2, 3])
    with capture(bag, (tokens, offsets), reduction="sum") as step:
        step.backward(bag(tokens, offsets).square().sum())
    oracle.assert_close(step.norms, torch.stack([norm(bag, bag(tokens, offsets)[k].square().sum()) for k in range(4)]))


@pytest.mark.parametrize("options", [{}, {"sample_id": "id"}])
def test_text_beside_a_tensor_that_the_step_never_reads(options, capsys):
    case = forms.text_alone()
    task = Frozen(case.net, lambda net, batch: case.loss(net, batch["text"]))
    data = DataLoader([{"text": word, "id": i} for i, word in enumerate(case.data)], 4, shuffle=True)
    first, *later = fit(task, data, PerGradCallback(strict=True, **options)).values()
    assert bool(first.uncovered) == (not options)
    for step in later:
        oracle.assert_close(step.norms, case.norms(step.sample_ids))
    assert capsys.readouterr().out.count("in the order of the texts") == 1


@pytest.mark.parametrize("form", [forms.point_clouds, forms.slices_beside_labels])
def test_a_compiled_model_follows_owners_that_change(form):
    case = form()
    task = Frozen(torch.compile(case.net, backend="aot_eager"), case.loss)
    loader = DataLoader(case.data, 5, shuffle=True, collate_fn=case.collate)
    steps = fit(task, loader, PerGradCallback(every_n_steps=1, **case.options), max_epochs=4)
    assert len(steps) == 8
    for step in steps.values():
        oracle.assert_close(step.norms, case.norms(step.sample_ids))


@pytest.mark.parametrize("form", [forms.detection, forms.packed_sequence, forms.bags, forms.point_clouds])
def test_each_samples_preview_is_of_its_own_data(form):
    def size(example):
        return str(max(tensor.numel() for tensor in tensors_in(example) if tensor.ndim))

    case = form()
    case.options["preview"] = size
    case.fit(max_epochs=1)
    samples = read_details(Path("logs/run/pergrad"))["samples"]
    assert {i: found["preview"]["text"] for i, found in samples} == dict(enumerate(map(size, case.data)))


@pytest.mark.parametrize(
    ("case", "size", "options"),
    [
        (forms.sequences, 2, {"batch_size": 2}),
        (forms.pairs, 4, {"batch_size": 4}),
        (forms.as_long_as_the_batch, 4, {"examples": lambda batch: {x: [k] for k, x in enumerate(batch)}}),
    ],
)
def test_a_list_that_shapes_leave_in_doubt_is_read_as_the_user_says(case, size, options):
    case = case()
    with capture(case.net, batch := case.data[:size], **options) as step:
        step.backward(case.loss(case.net, batch))
    oracle.assert_close(step.norms, case.norms(range(size)))
