"""Each example's loss, against the same loss written out for each example."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_pergrad import Monitor, record_losses
from lightning_pergrad.statistics.measurement import table_of
from tests import oracle

T, C = 6, 5
CLASS_WEIGHTS = torch.tensor([0.5, 1.0, 2.0, 3.0, 0.1])


def make_batch(size, length=T):
    mask = (torch.arange(length) < torch.randint(1, length + 1, (size, 1))).float()
    labels = torch.randint(C, (size, length))
    return {
        "x": torch.randn(size, length, 4),
        "labels": labels,
        "padded": labels.masked_fill(mask == 0, -100),
        "mask": mask,
        "t": torch.rand(size, length, C).softmax(-1),
    }


def ce(z, labels, **options):
    return F.cross_entropy(z.flatten(0, 1), labels.flatten(), **options)


def each_ce(z, b):
    return -z.log_softmax(-1).gather(-1, b["labels"][..., None])[..., 0]


def plain(values):
    """The losses and the losses per target of a mean over all elements."""
    return values.flatten(1).mean(1), values.flatten(1).mean(1)


def weighted(values, weights):
    """The same for a weighted mean over the batch."""
    sums = (values * weights).sum(1)
    return len(sums) * sums / weights.sum(), sums / weights.sum(1)


def masked_ce(z, b):
    return weighted(each_ce(z, b), b["mask"])


def fused(function, **options):
    return (
        lambda z, b: function(z, b["t"], **options),
        lambda z, b: plain(function(z, b["t"], reduction="none", **options)),
    )


def chunks(z, b, function=ce):
    parts = [function(*pair, reduction="sum") for pair in zip(z.split(4, 1), b["padded"].split(4, 1), strict=True)]
    return sum(parts) / b["mask"].sum()


def row_chunks(z, b):
    pairs = zip(z.flatten(0, 1).split(7), b["padded"].flatten().split(7), strict=True)
    return torch.cat([F.cross_entropy(*pair, reduction="none") for pair in pairs]).sum() / b["mask"].sum()


def preference(z, b):
    scores = (each_ce(z, b) * b["mask"]).unflatten(1, (2, -1)).sum(2)
    return -F.logsigmoid(0.3 * (scores[:, :1] - scores[:, 1:]))


def vae(z, b):
    mean, log_var = z[..., :2], 2 * z[..., 2:4]
    error = ((mean + log_var.exp()).tanh() - b["t"][..., :2]).square()
    return error - 0.5 * (1 + log_var - mean.square() - log_var.exp())


def focal(z, b):
    each = ce(z, b["labels"], reduction="none").view(len(z), -1)
    return (1 - (-each).exp()) ** 2 * each


def kl(z, b):
    return (b["t"] * (b["t"].log() - z.log_softmax(-1))).flatten(1)


def cosines(z, b):
    return F.cosine_similarity(z, b["t"], dim=-1)


#: The loss as it is trained, and each example's loss with its loss per target.
LOSSES = {
    "cross-entropy": (lambda z, b: ce(z, b["padded"]), masked_ce),
    "classes second": (lambda z, b: F.cross_entropy(z.mT, b["padded"]), masked_ce),
    "time first": (lambda z, b: ce(z.transpose(0, 1), b["padded"].T), masked_ce),
    "sum over a count": (lambda z, b: ce(z, b["padded"], reduction="sum") / b["mask"].sum(), masked_ce),
    "mask": (
        lambda z, b: (ce(z, b["labels"], reduction="none") * b["mask"].flatten()).sum() / b["mask"].sum(),
        masked_ce,
    ),
    "picked": (lambda z, b: ce(z, b["labels"], reduction="none")[b["mask"].flatten() > 0].mean(), masked_ce),
    "gathered": (lambda z, b: (each_ce(z, b) * b["mask"]).sum() / b["mask"].sum(), masked_ce),
    "chunks": (chunks, masked_ce),
    "chunks across examples": (row_chunks, masked_ce),
    "checkpointed chunks": (
        lambda z, b: chunks(z, b, lambda *args, **options: checkpoint(ce, *args, use_reentrant=False, **options)),
        masked_ce,
    ),
    "mean of means": (
        lambda z, b: ((each_ce(z, b) * b["mask"]).sum(1) / b["mask"].sum(1)).mean(),
        lambda z, b: plain(masked_ce(z, b)[1][:, None]),
    ),
    "a loop over examples": (
        lambda z, b: sum(F.cross_entropy(*pair) for pair in zip(z, b["padded"], strict=True)) / len(z),
        lambda z, b: plain(masked_ce(z, b)[1][:, None]),
    ),
    "class weights": (
        lambda z, b: ce(z, b["padded"], weight=CLASS_WEIGHTS),
        lambda z, b: weighted(each_ce(z, b), b["mask"] * CLASS_WEIGHTS[b["labels"]]),
    ),
    "smoothing": (
        lambda z, b: ce(z, b["padded"], label_smoothing=0.2),
        lambda z, b: weighted(0.8 * each_ce(z, b) - 0.2 * z.log_softmax(-1).mean(-1), b["mask"]),
    ),
    "soft labels": (
        lambda z, b: F.cross_entropy(z.flatten(0, 1), b["t"].flatten(0, 1)),
        lambda z, b: plain(-(b["t"] * z.log_softmax(-1)).sum(-1)),
    ),
    "distillation": (
        lambda z, b: F.kl_div(z.log_softmax(-1), b["t"], reduction="batchmean"),
        lambda z, b: (kl(z, b).sum(1), kl(z, b).mean(1)),
    ),
    "l1": fused(F.l1_loss),
    "mse": fused(F.mse_loss),
    "huber": fused(F.huber_loss, delta=0.3),
    "smooth l1": fused(F.smooth_l1_loss, beta=0.4),
    "binary": fused(F.binary_cross_entropy_with_logits),
    "masked mse": (
        lambda z, b: (F.mse_loss(z, b["t"], reduction="none").mean(-1) * b["mask"]).sum() / b["mask"].sum(),
        lambda z, b: weighted((z - b["t"]).square().mean(-1), b["mask"]),
    ),
    "percentage": (lambda z, b: ((z - b["t"]).abs() / b["t"]).mean(), lambda z, b: plain((z - b["t"]).abs() / b["t"])),
    "preference": (lambda z, b: preference(z, b).mean(), lambda z, b: plain(preference(z, b))),
    "focal": (lambda z, b: focal(z, b).mean(), lambda z, b: plain(focal(z, b))),
    "vae": (lambda z, b: vae(z, b).mean(), lambda z, b: (vae(z, b).mean((1, 2)), vae(z, b).mean((1, 2)) / 2.5)),
    "cosine": (lambda z, b: (1 - cosines(z, b)).mean(), lambda z, b: plain(1 - cosines(z, b))),
    "cosine, pooled first": (lambda z, b: 1 - cosines(z, b).mean(), lambda z, b: plain(1 - cosines(z, b))),
    "two terms": (
        lambda z, b: ce(z, b["labels"]) + 0.5 * F.l1_loss(z, b["t"]),
        lambda z, b: (both := each_ce(z, b).mean(1) + 0.5 * (z - b["t"]).abs().mean((1, 2)), both / 1.5),
    ),
}


def measure(model, batches, loss, scale=1.0, **options):
    """The measurement of each step, and the model's outputs in it."""
    monitor = Monitor(model, strict=True, **options)
    for batch in batches:
        with monitor.capture(batch):
            outputs = model(batch["x"])
            (monitor.watch(loss(outputs, batch)) * scale).backward()
        monitor.step()
        model.zero_grad()
        yield monitor.last, outputs.detach(), batch


def assert_losses(last, losses, per_target):
    assert table_of(last).facts[0].no_losses is None
    for got, want in [
        (last.losses, losses),
        (table_of(last).examples.terms, losses),
        (table_of(last).examples.losses, per_target),
    ]:
        torch.testing.assert_close(torch.as_tensor(got).float(), want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_each_examples_term_is_read_when_traced_replayed_resized_or_alone(name):
    loss, expected = LOSSES[name]
    batches = [make_batch(4) for _ in range(7)] + [make_batch(4, 8), make_batch(3), make_batch(1)]
    for last, outputs, batch in measure(nn.Linear(4, C), batches, loss, scale=0.25):
        assert_losses(last, *expected(outputs, batch))
        torch.testing.assert_close(last.weights @ last.losses, loss(outputs, batch))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(list(LOSSES)), st.floats(0.1, 3)), min_size=1, max_size=3), st.integers(1, 5))
def test_the_terms_of_any_weighted_sum_of_losses_add_up(parts, size):
    def loss(z, b):
        return sum(weight * LOSSES[name][0](z, b) for name, weight in parts)

    for last, z, b in measure(nn.Linear(4, C), [make_batch(size)], loss):
        want = sum(weight * LOSSES[name][1](z, b)[0] for name, weight in parts)
        torch.testing.assert_close(last.losses, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("size", [1, 4])
def test_a_penalty_is_in_every_loss_but_not_in_the_loss_per_target(size):
    model = nn.Linear(4, C)

    def penalty():
        return 0.3 * sum(p.pow(2).sum() for p in model.parameters())

    for last, z, b in measure(model, [make_batch(size)] * 3, lambda z, b: ce(z, b["padded"]) + penalty()):
        assert_losses(last, masked_ce(z, b)[0] + penalty().detach(), masked_ce(z, b)[1])


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_under_mixup_a_term_goes_to_the_sample_whose_label_it_uses(reduction):
    model, orders = nn.Linear(4, C), [torch.randperm(8) for _ in range(2)]
    monitor = Monitor(model, strict=True)
    for other in orders * 4:
        x, y = torch.randn(8, 4), torch.randint(C, (8,))
        with monitor.capture((x, y)):
            z = model(0.7 * x + 0.3 * x[other])
            own, lent = (F.cross_entropy(z, labels, reduction=reduction) for labels in (y, y[other]))
            monitor.watch((0.7 * own + 0.3 * lent).mean()).backward()
        monitor.step()
        model.zero_grad()
        own, lent = (F.cross_entropy(z.detach(), labels, reduction="none") for labels in (y, y[other]))
        want = (0.7 * own).index_add(0, other, 0.3 * lent)
        assert_losses(monitor.last, want, want)
        stats = table_of(monitor.last).examples
        assert stats.labels.tolist() == y.tolist()
        assert np.isnan(stats.rivals).all()


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("name", ["cross-entropy", "smoothing", "chunks"])
def test_an_example_without_targets_has_none_and_no_loss(name, size):
    batch = make_batch(size)
    batch["padded"][0] = -100
    ((last, _, _),) = measure(nn.Linear(4, C), [batch], LOSSES[name][0])
    assert table_of(last).examples.targets.tolist() == (batch["padded"] >= 0).sum(1).tolist()
    assert table_of(last).examples.losses[0] == 0


def dice(z, b):
    return 1 - 2 * (z.sigmoid() * b["t"]).sum() / (z.sigmoid().sum() + b["t"].sum())


@pytest.mark.parametrize(
    ("loss", "why"),
    [
        (dice, "`/` acts on totals over the batch"),
        (lambda z, b: ce(z, b["labels"]) + dice(z, b), "`/` acts on totals over the batch"),
        (lambda z, b: F.mse_loss(z, b["t"]).sqrt(), "`sqrt` acts on totals over the batch"),
        (lambda z, b: ce(z, b["labels"]) + z.exp().sum(0).tril().square().sum(), "`**` acts on totals"),
        (lambda z, b: (z - b["t"]).norm(), "`norm` is neither a sum"),
    ],
)
def test_a_loss_that_cannot_be_split_is_named_once_and_gives_no_numbers(loss, why, capsys):
    batches = [make_batch(4) | {"id": torch.arange(4)}] * 3
    for last, _, _ in measure(nn.Linear(4, C), batches, loss, sample_id="id", log_every_n_steps=1):
        assert last.losses.isnan().all()
        assert np.isnan(table_of(last).examples.losses).all()
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "ranked by their gradient's norm" in line]
    assert why in line


def test_a_term_whose_rows_are_lost_gives_no_losses():
    net = nn.Linear(4, C)

    def loss(z, b):
        return ce(z, b["labels"]) + net(torch.from_numpy(b["x"].numpy().copy())).square().mean()

    ((last, _, _),) = measure(net, [make_batch(4)], loss)
    assert last.losses.isnan().all()


@pytest.mark.parametrize("without_diagonal", [lambda pairs: pairs.fill_diagonal_(0), lambda p: p.triu(1) + p.tril(-1)])
def test_totals_that_an_einsum_takes_over_the_batch_may_be_masked(without_diagonal):
    def loss(z, _):
        pairs = -torch.einsum("btd,bsd->ts", z.detach().softmax(-1), z.log_softmax(-1))
        return without_diagonal(pairs).sum() / len(z)

    for last, z, _ in measure(nn.Linear(4, C), [make_batch(4) for _ in range(5)] + [make_batch(3)], loss):
        torch.testing.assert_close(last.losses, torch.stack([loss(row, None) for row in z.split(1)]))


def test_terms_that_do_not_add_up_are_withheld():
    def loss(z, b):
        total = ce(z, b["labels"])
        total.data *= 2
        return total

    ((last, _, _),) = measure(nn.Linear(4, C), [make_batch(4)], loss)
    assert last.losses.isnan().all()
    assert "do not add up" in str(table_of(last).facts[0].no_losses)


def test_recorded_losses_take_the_place_of_the_terms():
    def loss(z, b):
        record_losses((z - b["t"]).abs().amax((1, 2)))
        return dice(z, b)

    for last, z, b in measure(nn.Linear(4, C), [make_batch(4), make_batch(4), make_batch(1)], loss):
        assert_losses(last, *[(z - b["t"]).abs().amax((1, 2))] * 2)
    record_losses(torch.ones(99))  # Nothing is being measured.
    with pytest.raises(ValueError, match="one value for each of the 4 examples"):
        list(measure(nn.Linear(4, C), [make_batch(4)], lambda z, b: record_losses(z.mean())))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_micro_batches_passes_and_a_loss_divided_in_place_keep_their_units(reduction):
    model, want = nn.Linear(4, C), []
    monitor = Monitor(model, reduction=reduction, strict=True)
    for size in (4, 1, 2):
        x, y = torch.randn(size, 4), torch.randint(C, (size,))
        with monitor.capture((x, y)):
            for times in (1, 2):
                loss = monitor.watch(F.cross_entropy(model(times * x), y, reduction=reduction))
                loss /= 3
                loss.backward()
        want.append(sum(F.cross_entropy(model(times * x), y, reduction="none") for times in (1, 2)))
    monitor.step()
    torch.testing.assert_close(monitor.last.losses, torch.cat(want).detach())


@pytest.mark.parametrize("size", [1, 6])
@pytest.mark.parametrize("binary", [False, True])
def test_a_classifier_gives_each_label_and_its_likeliest_rival(size, binary):
    batch = {"x": torch.randn(size, 4), "y": torch.randint(2 if binary else C, (size,))}

    def loss(z, b):
        if binary:
            return F.binary_cross_entropy_with_logits(z[:, 0], b["y"].float(), pos_weight=torch.tensor(3.0))
        return F.cross_entropy(z, b["y"], CLASS_WEIGHTS, label_smoothing=0.1)

    ((last, z, _),) = measure(nn.Linear(4, C), [batch], loss)
    probs = torch.stack([(-z[:, 0]).sigmoid(), z[:, 0].sigmoid()], 1) if binary else z.softmax(1)
    stats, rivals = table_of(last).examples, probs.scatter(1, batch["y"][:, None], -1).max(1)
    assert (stats.labels.tolist(), stats.rivals.tolist()) == (batch["y"].tolist(), rivals.indices.tolist())
    np.testing.assert_allclose(stats.label_probs, probs[range(size), batch["y"]], rtol=1e-4)
    np.testing.assert_allclose(stats.rival_probs, rivals.values, rtol=1e-4)


def test_a_loss_is_supervised_if_it_reads_a_field_that_the_model_does_not():
    for target, expected in [("t", True), ("x", False)]:
        ((last, _, _),) = measure(
            nn.Linear(4, 4), [make_batch(4)], lambda z, b, key=target: F.l1_loss(z, b[key][..., :4])
        )
        assert table_of(last).facts[0].is_supervised is expected


@pytest.mark.parametrize("share", [0.0, 0.5], ids=["rows", "rows and columns"])
def test_a_contrastive_loss_has_terms_but_its_numbers_are_no_labels(share):
    def loss(z, b):
        scores, numbers = z[:, 0] @ z[:, 1].T, torch.arange(len(z))
        by_row = F.cross_entropy(scores, numbers)
        return (1 - share) * by_row + share * F.cross_entropy(scores.T, numbers) if share else by_row

    for last, z, _ in measure(nn.Linear(4, C), [make_batch(4)] * 7, loss):
        by_row, by_column = (-(z[:, 0] @ z[:, 1].T).log_softmax(dim).diagonal() for dim in (1, 0))
        assert_losses(last, *[(1 - share) * by_row + share * by_column] * 2)
        assert np.isnan(table_of(last).examples.labels).all()


@pytest.mark.parametrize("name", ["cross-entropy", "l1", "distillation"])
def test_losses_are_read_and_checked_without_any_value(name):
    batch = {key: tensor.to("meta") for key, tensor in make_batch(4).items()}
    for last, _, _ in measure(nn.Linear(4, C).to("meta"), [batch] * 7, LOSSES[name][0], log_every_n_steps=99):
        assert (last.losses.shape, last.losses.device.type) == ((4,), "meta")


@pytest.mark.parametrize("name", ["cross-entropy", "l1", "smoothing", "mask"])
def test_losses_are_read_in_half_precision(name):
    model = oracle.Net(lambda m, x: torch.autocast("cpu", torch.bfloat16)(m.layer)(x), layer=nn.Linear(4, C))
    for last, z, b in measure(
        model, [make_batch(4)] * 2, lambda z, b: LOSSES[name][0](z, b | {"t": b["t"].to(z.dtype)})
    ):
        torch.testing.assert_close(last.losses, LOSSES[name][1](z.float(), b)[0], rtol=0.05, atol=0.02)
