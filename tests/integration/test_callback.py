import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from lightning_pergrad import PerGradCallback
from tests import oracle
from tests.training import Task, assert_steps_match, dataset, events, fit, loader, scalars, trainer


def test_event_file_matches_a_backward_pass_per_example():
    task = Task()
    fit(task, max_epochs=2)
    histograms = {event.step: event.histogram_value for event in events().Histograms("pergrad/norms")}
    for step in range(6):
        norms, variance = task.expected(step)
        assert scalars("pergrad/norm_mean")[step] == oracle.approx(norms.mean(), rel=1e-4)
        assert scalars("pergrad/norm_max")[step] == oracle.approx(norms.max(), rel=1e-4)
        assert scalars("pergrad/variance")[step] == oracle.approx(variance, rel=1e-4)
        assert scalars("pergrad/coverage")[step] == 1
        assert (histograms[step].sum, sum(histograms[step].bucket)) == (oracle.approx(norms.sum(), rel=1e-4), 8)
        norms, variance = task.expected(step, names={"3.weight", "3.bias"})
        assert scalars("pergrad/per_layer/net.3/norm_rms")[step] == oracle.approx(
            norms.square().mean().sqrt(), rel=1e-4
        )
        assert scalars("pergrad/per_layer/net.3/variance")[step] == oracle.approx(variance, rel=1e-4)


def test_tags_share_the_step_axis_of_self_log_and_keep_the_maxima_between():
    class Logging(Task):
        def training_step(self, batch, batch_idx):
            self.log("own", 1.0)
            return super().training_step(batch, batch_idx)

    task = Logging()
    fit(task, loader(56, 4), log_every_n_steps=3, accumulate_grad_batches=2)
    assert list(scalars("own")) == [2, 5]
    largest = [float(task.expected(step)[0].max()) for step in range(7)]
    assert scalars("pergrad/norm_max") == pytest.approx({2: max(largest[:3]), 5: max(largest[3:6]), 6: largest[6]})


def test_every_n_steps_lines_up_with_logging():
    task = Task()
    steps = fit(task, loader(56), PerGradCallback(every_n_steps=3, strict=True))
    assert list(steps) == [2, 5]
    assert_steps_match(task, steps)


@pytest.mark.parametrize(
    "options", [{"include": "net.3"}, {"include": ["*.3.*"]}, {"exclude": ["net.0", "net.1.weight", "*1.bias"]}]
)
def test_include_and_exclude_choose_by_pattern(options):
    task = Task()
    assert_steps_match(task, fit(task, None, PerGradCallback(**options)), names={"3.weight", "3.bias"})


def test_patterns_that_match_nothing_are_named():
    with pytest.raises(ValueError, match=r"no parameter to measure.*net\.0\.weight"):
        fit(Task(), None, PerGradCallback(include="encoder"))
    with pytest.warns(UserWarning, match="'encoder' matches no parameter"):
        fit(Task(), None, PerGradCallback(exclude="encoder"))


@dataclasses.dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack", "options"),
    [
        (lambda x, y: {"in": {"x": x}, "y": y, "note": "a"}, lambda b: (b["in"]["x"], b["y"]), {}),
        (Pair, lambda b: (b.x, b.y), {}),
        (lambda x, y: (torch.ones(3), x, y), lambda b: b[1:], {"batch_size": 8}),
        (lambda x, y: (torch.ones(3), x, y), lambda b: b[1:], {"batch_size": lambda b: len(b[1])}),
        (lambda x, y: (x.T.contiguous(), y[None]), lambda b: (b[0].T, b[1][0]), {"batch_dim": 1}),
    ],
    ids=["dict", "dataclass", "number", "function", "time first"],
)
def test_batch_size_is_found(pack, unpack, options):
    class Packed(Task):
        def remember(self, batch):
            super().remember(unpack(batch))

        def training_step(self, batch, batch_idx):
            return super().training_step(unpack(batch), batch_idx)

    task = Packed()
    steps = fit(task, [pack(x, y) for x, y, _ in loader(21)], PerGradCallback(strict=True, **options))
    assert [len(step.norms) for step in steps.values()] == [8, 8, 5]
    assert_steps_match(task, steps)


def test_a_batch_size_that_is_in_doubt_is_not_guessed():
    with pytest.warns(UserWarning, match="disagree about its size.*Pass batch_size"):
        assert not fit(Task(), [(x, y, torch.ones(3)) for x, y, _ in loader()], PerGradCallback())


def test_one_line_of_coverage_is_printed(capsys):
    fit(Task())
    said = capsys.readouterr().out
    assert said.startswith(
        "pergrad: coverage 100% of 147 parameters. Previews of the training data are kept in logs/run/"
    )
    assert said.count("pergrad: coverage") == 1


def test_what_is_not_measured_is_named_and_left_out(capsys):
    net = oracle.Net(lambda m, x: m.head(m.body(x)), body=nn.Linear(6, 6), head=nn.Linear(6, 3))
    task = Task(net)
    net.head.bias.register_hook(lambda grad: grad * 2)
    steps = fit(task)
    assert "Not measured: net.head.bias (its shares do not sum to its gradient" in capsys.readouterr().out
    assert scalars("pergrad/coverage")[2] == oracle.approx(60 / 63)
    norms, variance = task.expected(2, names={"body.weight", "body.bias", "head.weight"})
    assert list(steps[2].uncovered) == ["net.head.bias"]
    oracle.assert_close({"n": steps[2].norms, "v": steps[2].variance}, {"n": norms, "v": variance})


def test_the_first_step_catches_a_rule_whose_shares_do_not_sum(monkeypatch):
    from lightning_pergrad.rules import RULES

    monkeypatch.setitem(RULES, "NativeLayerNormBackward0", lambda use: use.grad_output * 3)
    for step in fit(Task()).values():
        assert list(step.uncovered) == ["net.1.weight", "net.1.bias"]


def test_scalars_reach_other_loggers_and_callback_metrics():
    task, checkpoint = Task(), ModelCheckpoint("best", monitor="pergrad/variance")
    options = {"logger": CSVLogger("csv", "", 0), "log_every_n_steps": 50, "enable_checkpointing": True}
    fit(task, callbacks=[checkpoint], **options)
    assert scalars("pergrad/variance", "csv/version_0") == {2: pytest.approx(float(checkpoint.best_model_score))}
    assert float(checkpoint.best_model_score) == oracle.approx(task.expected(2)[1], rel=1e-4)
    with open("csv/version_0/metrics.csv") as file:
        assert "pergrad/norm_max" in file.readline()


def test_a_deep_model_has_few_tags():
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6)) for _ in range(150)))
    task = Task(nn.Sequential(blocks, nn.Linear(6, 3)))
    fit(task, max_steps=1)
    read = events()
    tags = [tag for tag in read.Tags()["scalars"] if tag.endswith("norm_rms")]
    assert 12 <= len(tags) <= 24
    total = sum(read.Scalars(tag)[0].value ** 2 for tag in tags)
    assert total == oracle.approx(task.expected(0)[0].square().mean(), rel=1e-3)


def test_a_batch_of_one_has_norms_and_no_variance():
    task = Task()
    for step, measurement in fit(task, loader(3, 1)).items():
        oracle.assert_close(measurement.norms, task.expected(step)[0])
        assert measurement.variance is None
        assert measurement.sample_ids.tolist() == [step]
    assert "pergrad/variance" not in events().Tags()["scalars"]


def test_a_gradient_that_is_not_finite_is_reported_and_poisons_nothing():
    class Skipping(Task):
        def on_before_optimizer_step(self, optimizer):
            for parameter in self.parameters():
                parameter.grad.nan_to_num_(0, 0, 0)

    data, callback = dataset(400), PerGradCallback(strict=True)
    data.tensors[0][19, 0] = math.nan
    with pytest.warns(UserWarning, match="step 2 is not finite, from sample 19, first in net.3"):
        steps = fit(Skipping(), DataLoader(data, 8), callback)
    assert steps[2].norms.isnan().tolist() == [index == 3 for index in range(8)]
    assert {step for step, count in scalars("pergrad/nonfinite").items() if count} == {2}
    assert all(map(math.isfinite, scalars("pergrad/norm_max").values()))
    assert all(map(math.isfinite, callback.noise_scales()[""]))


def test_the_noise_scale_replaces_its_lower_bound_once_the_signal_shows():
    fitted = trainer([PerGradCallback(strict=True)], max_epochs=3)
    fitted.fit(Task(optimizer=lambda p: torch.optim.SGD(p, 0)), loader(160, shuffle=True))
    lower, scale = scalars("pergrad/noise_scale_lower"), scalars("pergrad/noise_scale")
    assert not lower.keys() & scale.keys()
    assert min(lower) < min(scale)
    assert (
        scalars("pergrad/noise_scale_interval/low")[59] < scale[59] < scalars("pergrad/noise_scale_interval/high")[59]
    )
    assert fitted.callback_metrics["pergrad/noise_scale_lower"].isnan()


def test_a_mean_over_unequal_numbers_of_targets_is_called_coupled():
    class Tokens(Task):
        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self.net(batch[0]).flatten(0, 1), batch[1].flatten())

    x, y = torch.randn(4, 5, 6), torch.randint(3, (4, 5))
    assert not fit(Tokens(), [(x, y)])[0].coupled
    y[0, 2:] = -100
    assert all(
        "mean over targets" in step.coupled[0] for step in fit(Tokens(), [(x, y)] * 3, log_every_n_steps=3).values()
    )


@pytest.mark.parametrize(
    "options",
    [
        {"every_n_steps": 0},
        {"every_n_steps": 1.5},
        {"reduction": "none"},
        {"batch_dim": -1},
        {"batch_size": "8"},
        {"include": 3},
        {"exclude": [None]},
        {"sample_id": 1.5},
        {"preview": "text"},
        {"on_outlier": 1},
        {"save_batches": -1},
        {"strict": "yes"},
    ],
    ids=str,
)
def test_a_wrong_argument_fails_at_construction(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        PerGradCallback(**options)
