import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_pergrad import capture
from tests import oracle
from tests.oracle import Net, assert_close, measure
from tests.training import hooks_on


def mlp():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)), (torch.randn(6, 3),)


def test_shares_of_a_linear_layer_on_sequences_sum_to_the_gradient():
    model, x = nn.Linear(2, 32), torch.randn(8, 5, 2)
    with capture(model, x, reduction="sum", grads=True) as step:
        step.backward(model(x).square().sum())
    assert_close(step.grads["weight"].sum(0), model.weight.grad)
    assert_close(step.grads, oracle.per_example(model, (x,), lambda m, x: m(x).square().sum((1, 2))))


def test_a_bare_tensor_under_a_loss_that_is_not_a_scalar():
    w, x, y = torch.randn(1, 5, requires_grad=True), torch.randn(10, 1), torch.randn(10, 5)
    with capture({"W": w}, (x, y), reduction="sum", grads=True) as step:
        step.backward((x.mm(w) - y) ** 2, torch.ones(10, 5))
    assert step.grads["W"].shape == (10, 1, 5)
    assert_close(step.grads["W"], (2 * x * (x * w.detach() - y))[:, None])


def test_every_statistic_matches_the_oracle():
    model, batch = mlp()
    want = oracle.per_example(model, batch)
    rows, step = oracle.flat(want), measure(model, batch, elementwise=True, cosines=True, gram=True)
    assert_close(step.norms, rows.norm(dim=1))
    assert_close(step.variance, rows.var(0).sum())
    assert_close(step.param_variances, {name: g.var(0).sum() for name, g in want.items()})
    assert_close(step.element_variances, {name: g.var(0) for name, g in want.items()})
    assert_close(step.snr, {name: g.mean(0).square() / g.var(0) for name, g in want.items()})
    assert_close(step.cosines, torch.cosine_similarity(rows, rows.mean(0, keepdim=True)))
    assert_close(step.gram, rows @ rows.T)
    assert not step.coupled


@pytest.mark.parametrize("options", [{}, {"elementwise": True, "cosines": True, "gram": True}], ids=["norms", "all"])
@pytest.mark.parametrize("positions", [1, 4, 600])
def test_no_tensor_holds_batch_times_parameters(positions, options):
    class Largest(TorchDispatchMode):
        numel = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.numel = max(self.numel, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    model, x = nn.Linear(1024, 1024), torch.randn(4, positions, 1024)
    with Largest() as largest:
        assert measure(model, (x,), **options).norms.isfinite().all()
    assert largest.numel <= max(x.numel(), 1024 * 1024)


def test_batch_size_alone_marks_the_data_that_enters_the_model():
    model, batch = mlp()
    want = oracle.per_example(model, batch)
    with capture(model, batch_size=6, grads=True) as step:
        step.backward(oracle.squares(model, *batch).mean())
    assert_close(step.grads, want)


def test_data_that_is_not_the_batch_is_not_guessed_at():
    model, (x,) = mlp()
    other = torch.randn(6, 3)
    with capture(model, x) as step:
        step.backward(oracle.squares(model, other).mean())
    assert step.uncovered.keys() == dict(model.named_parameters()).keys()
    assert step.norms.isnan().all()


def test_watch_undoes_a_later_scale():
    model, batch = mlp()
    want = oracle.flat(oracle.per_example(model, batch))
    with capture(model, batch) as step:
        (step.watch(oracle.squares(model, *batch).mean()) * 512).backward()
    assert_close(step.norms, want.norm(dim=1))
    assert_close(step.variance, want.var(0).sum())


def test_a_term_added_after_watch_leaves_its_parameter_uncovered():
    model, batch = mlp()
    with capture(model, batch) as step:
        (step.watch(oracle.squares(model, *batch).mean()) + model[0].weight.square().sum()).backward()
    assert list(step.uncovered) == ["0.weight"]


def test_a_backward_pass_that_was_not_watched_is_named():
    model, batch = mlp()
    with capture(model, batch) as step:
        oracle.squares(model, *batch).mean().backward()
    assert all("not followed" in reason for reason in step.uncovered.values())
    assert len(step.uncovered) == 4


def test_frozen_and_unused_parameters_are_neither_measured_nor_uncovered():
    model = Net(lambda m, x: m.b(m.a(x)), a=nn.Linear(3, 3).requires_grad_(False), b=nn.Linear(3, 1), c=nn.Linear(1, 1))
    assert list(oracle.assert_exact(model, (torch.randn(4, 3),)).param_norms) == ["b.weight", "b.bias"]


def test_one_example_has_no_variance():
    assert oracle.assert_exact(mlp()[0], (torch.randn(1, 3),)).variance is None


def test_a_variance_below_its_rounding_error_is_unresolved():
    model = mlp()[0].bfloat16()
    step = measure(model, ((torch.randn(1, 3) + 1e-3 * torch.randn(8, 3)).bfloat16(),))
    assert step.variance is None
    assert len(step.unresolved) == 4


def test_an_example_that_is_not_finite_spoils_only_its_own_norm():
    model, (x,) = mlp()
    want = oracle.flat(oracle.per_example(model, (x,))).norm(dim=1)
    x[2, 0] = torch.nan
    norms = measure(model, (x,)).norms
    assert norms.isnan().tolist() == [index == 2 for index in range(6)]
    assert_close(norms[3:], want[3:])


@pytest.mark.parametrize("positions", [1, 3, 40])
def test_half_precision_does_not_overflow_under_a_loss_scale(positions):
    model, x = nn.Linear(16, 16), torch.randn(4, positions, 16)
    want = oracle.flat(oracle.per_example(model, (x,), lambda m, x: m(x).square().mean((1, 2))))
    with capture(model, x) as step:
        with torch.autocast("cpu", torch.float16):
            loss = model(x).float().square().mean()
        (step.watch(loss) * 2.0**17).backward()
    assert step.norms.dtype == torch.float32
    assert_close(step.norms, want.norm(dim=1), 5e-3)


def test_full_gradients_over_the_limit_are_refused_with_their_size():
    with pytest.raises(MemoryError, match=r"would take 3\.7 GiB, over the limit of 1\.0 GiB"):
        capture(nn.Linear(1000, 1000), torch.randn(1000, 1000), grads=True)


@pytest.mark.parametrize("batch_given", [True, False])
def test_nothing_of_ours_stays_on_the_model_or_holds_the_graph(batch_given):
    model, (x,) = mlp()
    attributes = [set(vars(item)) for item in (*model.modules(), *model.parameters())]
    gc.disable()
    try:
        with capture(model, x if batch_given else None, batch_size=6) as step:
            hidden = model[:2](x)
            step.backward(model[2](hidden).square().mean())
        hidden = weakref.ref(hidden.untyped_storage())
        assert hidden() is None
    finally:
        gc.enable()
    assert not hooks_on(model)
    assert attributes == [set(vars(item)) for item in (*model.modules(), *model.parameters())]
    assert step.norms.shape == (6,)


def test_an_exception_in_the_block_passes_through_and_cleans_up():
    model, batch = mlp()
    with pytest.raises(KeyError, match="theirs"), capture(model, batch_size=6):
        raise KeyError("theirs")
    assert not hooks_on(model)
    oracle.assert_exact(copy.deepcopy(model), batch)


def test_deterministic_mode_leaves_gradients_bit_for_bit():
    model = nn.Sequential(nn.Conv1d(3, 4, 3), nn.Linear(30, 4), nn.Linear(4, 4))
    batch = (torch.randn(5, 3, 32),)
    torch.use_deterministic_algorithms(True)
    want = oracle.gradients(model, lambda: oracle.squares(model, *batch).mean())
    measure(model, batch)
    assert all(torch.equal(p.grad, want[name]) for name, p in model.named_parameters())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch": None}, "Pass the batch"),
        ({"batch": (torch.ones(2), torch.ones(3))}, "disagree"),
        ({"batch": ["text"]}, "holds no tensor"),
        ({"batch_size": 5}, "no tensor in the batch has that size"),
        ({"reduction": "none"}, "reduction"),
        ({"batch_dim": -1}, "batch_dim"),
        ({"model": [torch.ones(1)]}, "nn.Module or a dict"),
        ({"on_layer": 1}, "on_layer"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        capture(**{"model": nn.Linear(3, 1), "batch": torch.ones(4, 3)} | arguments)


def test_results_that_were_not_asked_for_say_how_to_get_them():
    with pytest.raises(AttributeError, match="grads=True"):
        _ = measure(*mlp()).grads


def test_no_hook_stays_on_a_graph_that_outlives_the_block():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)), torch.randn(4, 3)
    for _ in range(4):
        with capture(model, x) as step:
            loss = step.watch(model(x).square().mean())
            assert hooks_on(model, loss)
            loss.backward(retain_graph=True)
        assert not hooks_on(model, loss)


def test_coupling_is_named_by_the_line_of_code_that_causes_it():
    def preference_loss(scores):
        with torch.no_grad():
            (scores[1:] - scores[:-1]).abs().mean()  # A metric, which couples nothing.
        return (scores - scores.roll(1, 0)).square().mean()

    layer, x = nn.Linear(3, 1), torch.randn(6, 3)
    line = preference_loss.__code__.co_firstlineno + 3
    for _ in range(4):
        with capture(layer, x) as step:
            step.backward(preference_loss(layer(x)))
        assert step.coupled == [f"`-` in preference_loss (test_capture.py:{line}) combines different examples"]
