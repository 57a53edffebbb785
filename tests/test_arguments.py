"""Every way in takes the same arguments."""

import dataclasses
import inspect
import json
import types
from pathlib import Path

import pytest
import yaml

from lightning_pergrad import Monitor, PerGradCallback
from lightning_pergrad.cli.commands import _CLI
from lightning_pergrad.run.settings import Settings

NAMES = {field.name for field in dataclasses.fields(Settings)}
HERE = f"{__name__}.function"


def function(value):
    return value


TOKENIZER = types.SimpleNamespace(decode=str)
IMPORTED = {HERE: function, f"{__name__}.TOKENIZER": TOKENIZER}


class Shown:
    def __call__(self, example):
        return "text"


#: As a config has each value. Booleans, and the other functions, are found from the signature.
VALUES = [
    {"every_n_steps": 3, "reduction": "step_mean", "batch_dim": 1, "save_batches": 2, "name": "encoder"},
    {"tokenizer": f"{__name__}.TOKENIZER", "class_names": ["cat", "dog"], "skip": "nonfinite"},
    {"batch_size": 4, "include": "net.*", "exclude": ["net.0", "*.bias"], "sample_id": 2},
    {"include": ["net.0"], "exclude": "*.bias", "sample_id": "meta.id", "group": "source"},
    {"group": ["web", "007", 7]},
    {"group": False},
    {"group": 0},
]
for parameter in inspect.signature(PerGradCallback).parameters.values():
    if isinstance(parameter.default, bool):
        VALUES[0][parameter.name] = not parameter.default
    elif "Callable" in str(parameter.annotation):
        VALUES[1][parameter.name] = HERE


def test_the_callback_and_the_monitor_have_the_same_settings_with_the_same_defaults():
    callback, monitor = (inspect.signature(each).parameters for each in (PerGradCallback, Monitor))
    assert callback.keys() == NAMES | {"explain"}  # A monitor has no loaders.
    assert monitor.keys() - NAMES == {"model", "log_dir", "log_every_n_steps", "distributed", "loggers"}
    assert [name for name in NAMES if callback[name] != monitor[name]] == []
    assert [name for name in NAMES if f"{name}: " not in PerGradCallback.__doc__] == []


def test_every_argument_has_a_value_to_try():
    assert set().union(*VALUES) == NAMES


def parsed(*arguments):
    common = ["--model", "lightning_pergrad.demo.Classifier", "--trainer.logger=false"]
    cli = _CLI([*common, *arguments], run=False, save_config_callback=None)
    return cli, [each._settings for each in cli.trainer.callbacks if isinstance(each, PerGradCallback)]


@pytest.mark.filterwarnings("ignore:LightningCLI's args")
@pytest.mark.parametrize("values", VALUES, ids=range(len(VALUES)))
def test_a_config_and_the_command_line_give_what_python_does(values):
    want = PerGradCallback(**{name: IMPORTED.get(str(value), value) for name, value in values.items()})._settings
    cli, got = parsed(*(f"--pergrad.{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in values.items()))
    Path("saved.yaml").write_text(cli.parser.dump(cli.config, skip_none=False))
    assert got == parsed("--config", "saved.yaml")[1] == [want]
    assert yaml.safe_load(Path("saved.yaml").read_text())["pergrad"].keys() == NAMES | {"explain"}


@pytest.mark.filterwarnings("ignore:LightningCLI's args")
def test_a_config_lists_several_callbacks_and_takes_a_class_for_a_function():
    options = {"name": "a", "sample_id": HERE}, {"name": "b", "preview": {"class_path": f"{__name__}.Shown"}}
    callbacks = [{"class_path": "lightning_pergrad.PerGradCallback", "init_args": each} for each in options]
    Path("two.yaml").write_text(yaml.dump({"trainer": {"callbacks": callbacks}}))
    with pytest.warns(UserWarning, match="the pergrad section is not used"):
        first, second = parsed("--config", "two.yaml", "--pergrad.every_n_steps=2")[1]
    assert (first.name, first.sample_id, second.name, type(second.preview)) == ("a", function, "b", Shown)
