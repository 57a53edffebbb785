"""The subcommands that are a LightningCLI."""

import argparse
import contextlib
import pkgutil
import shlex
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, NoReturn

import pandas as pd
from jsonargparse import Namespace
from jsonargparse.typing import Path_fr
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_pergrad.cli import listing
from lightning_pergrad.cli.configs import ConfigError, Sources
from lightning_pergrad.cli.cost import measure_cost
from lightning_pergrad.cli.from_checkpoint import CannotExplain, explain_checkpoint
from lightning_pergrad.cli.verification import verify_module
from lightning_pergrad.demo_text import Stories
from lightning_pergrad.influence.explanation import Explanation
from lightning_pergrad.integration.callback import PerGradCallback
from lightning_pergrad.results import read_samples

_TEXT_DEMO = [
    *("--model", "lightning_pergrad.demo_text.Answerer", "--data", "lightning_pergrad.demo_text.Stories"),
    *("--data.wrong_answers", "60", "--data.unanswered", "5", "--data.duplicates", "10", "--seed_everything", "0"),
    *("--trainer.max_epochs", "4", "--trainer.log_every_n_steps", "10", "--trainer.devices", "1"),
    *("--pergrad.group", "source"),
    "--trainer.logger={class_path: TensorBoardLogger, init_args: {save_dir: lightning_logs, name: text}}",
]
_DEMO = [
    *("--model", "lightning_pergrad.demo.Classifier", "--data", "lightning_pergrad.demo.Digits"),
    *("--data.wrong_labels", "40", "--data.unscaled", "1", "--data.noisy", "12", "--data.duplicates", "10"),
    *("--data.stamped", "15", "--data.unlabelled", "3", "--seed_everything", "0"),
    *("--trainer.max_epochs", "30", "--trainer.log_every_n_steps", "10", "--trainer.devices", "1"),
    *("--data.held_out", "200", "--pergrad.explain", "20"),
]
#: How many validation samples `pergrad explain` explains, unless the config says.
_EXPLAINED = 20


def _refuse(message: object) -> NoReturn:
    print(f"pergrad: {message}", file=sys.stderr)
    sys.exit(2)


class _Parser(LightningArgumentParser):
    sources: Sources

    def parse_path(self, path: Any, *arguments: Any, **options: Any) -> Any:
        """Whatever the locale's encoding is."""
        file = Path_fr(path)
        try:
            text = self.sources.read(str(path), Path(file.absolute).read_bytes())
        except ConfigError as error:
            _refuse(error)
        with file.relative_path_context():
            return self.parse_string(text, Path(file.absolute).name, *arguments, **options)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Without the page of usage. A parser that only tries a value must still raise."""
        if not self.exit_on_error:
            super().error(message, ex)
        _refuse(self.sources.explain(message))


class _CLI(LightningCLI):
    """Adds a `PerGradCallback`, set up by the `pergrad` section of the config."""

    def __init__(self, args: list[str], **options: Any) -> None:
        self._sources = Sources(args)
        super().__init__(args=args, parser_kwargs={"prog": "pergrad"}, **options)

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        parser: Any = super().init_parser(**kwargs)
        parser.__class__, parser.sources = _Parser, self._sources
        return parser  # type: ignore[no-any-return]

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(PerGradCallback, "pergrad")
        parser.add_instantiator(_with_imports, PerGradCallback)

    def instantiate_classes(self) -> None:
        config = self.config[self.subcommand] if self.subcommand else self.config
        if config.get("pergrad") is None:  # A section with nothing in it.
            config["pergrad"] = Namespace(strict=False)
        try:
            super().instantiate_classes()
        except (MisconfigurationException, TypeError, ValueError) as error:
            _refuse(self._sources.explain(str(error)))

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        trainer: Any = super().instantiate_trainer(**kwargs)
        own = self._get(self.config_init, "pergrad")
        if not any(isinstance(callback, PerGradCallback) for callback in trainer.callbacks):
            trainer.callbacks.insert(0, own)
        elif own._settings != PerGradCallback()._settings or own._explain:
            warnings.warn("pergrad: the pergrad section is not used, as trainer.callbacks has its own.", stacklevel=1)
        return trainer  # type: ignore[no-any-return]

    def after_fit(self) -> None:
        board = next((logger for logger in self.trainer.loggers if isinstance(logger, TensorBoardLogger)), None)
        if board is None or not self.trainer.is_global_zero:
            return
        demo = sys.modules.get("lightning_pergrad.demo")  # Importing it would import scikit-learn.
        ours = [each for each in self.trainer.callbacks if isinstance(each, PerGradCallback)]  # type: ignore[attr-defined]
        by_index = all(each._settings.sample_id is None for each in ours)
        if isinstance(self.datamodule, Stories) and by_index:
            _show_answers(board.log_dir, self.datamodule.faults)
        if demo is not None and isinstance(self.datamodule, demo.Digits) and self.datamodule.planted and by_index:
            _show_suspects(board.log_dir, self.datamodule.planted, self.datamodule.faults)
            if (found := ours[0].explanation) is not None:
                _show_backdoor(found, self.datamodule.triggered, self.datamodule.faults["rare"])
        print(f"\nTo see the results:\n  tensorboard --logdir {shlex.quote(board.root_dir)}")


class _ExplainCLI(_CLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--ckpt_path", type=str | None, help="The checkpoint whose predictions are explained.")
        parser.add_argument(
            "--log_dir", type=str | None, help="Where the results go. By default, to the checkpoint's run."
        )
        parser.add_argument("--weights_only", type=bool | None, help=argparse.SUPPRESS)  # A saved config has it.


def _with_imports(kind: type[PerGradCallback], **arguments: Any) -> PerGradCallback:
    """The parser leaves text as it is where text is allowed. For these arguments, it may be an import path."""
    for name in ("sample_id", "group"):
        if isinstance(path := arguments.get(name), str) and "." in path and callable(function := _imported(path)):
            arguments[name] = function
    if isinstance(path := arguments.get("tokenizer"), str):
        if (tokenizer := _imported(path)) is None:
            raise ValueError(f"tokenizer must be the import path of one, such as mine.tokenizer, not {path!r}.")
        arguments["tokenizer"] = tokenizer
    return kind(**arguments)


def _imported(path: str) -> Any:
    with contextlib.suppress(AttributeError, ModuleNotFoundError, ValueError):
        return pkgutil.resolve_name(path)
    return None


def _show_suspects(log_dir: str, planted: set[int], faults: dict[str, set[int]]) -> None:
    """How the sample table compares with what the demo has planted."""
    try:
        table = read_samples(log_dir)
    except FileNotFoundError:
        return
    top = table[["sample", "score", "cause"]][: len(faults["label"] | faults["input"])]
    is_faulty = top["sample"].isin(set().union(*faults.values()))
    rows = top.assign(planted=is_faulty.map({True: "yes", False: "no"}))[:10].to_dict("records")
    print(f"\nThe most suspect samples, from {table.attrs['path']}:\n{listing.table(rows)}")
    found = top["sample"].isin(planted).sum()
    print(f"{len(planted)} wrong labels were planted. {found} of them are among the {len(top)} top suspects.\n")
    _show_causes(table, faults)


def _show_answers(log_dir: str, faults: dict[str, set[int]]) -> None:
    """The same for the text run."""
    with contextlib.suppress(FileNotFoundError):
        table = read_samples(log_dir)
        answered, wrong = table["sample"][table["cause"] != "empty"], faults["label"]
        found = answered[: len(wrong)].isin(wrong).sum()
        print(f"\n{len(wrong)} wrong answers were planted. {found} of them are among the {len(wrong)} top suspects.\n")
        _show_causes(table, faults)


def _show_causes(table: pd.DataFrame, faults: dict[str, set[int]]) -> None:
    rows = []
    for cause, own in faults.items():
        named = set(table["sample"][table["cause"] == cause])
        rows.append({"cause": cause, "planted": len(own), "found": len(own & named), "others named": len(named - own)})
    print(listing.table(rows))


def _show_backdoor(found: Explanation, triggered: set[int], stamped: set[int]) -> None:
    """Trace the worst of the wrong predictions that the demo's stamp has caused."""
    queries = found.queries[found.queries["sample"].isin(triggered) & (found.queries["predicted"] == 0)]
    if queries.empty:
        return
    query = queries.iloc[0]
    hurting = found.bottom(queries.index[0], k=10)[["sample", "label", "similarity"]]
    is_stamped = hurting["sample"].isin(stamped)
    print(
        f"\nValidation image {query['sample']:.0f} is a {query['label']:.0f} with a white corner, "
        "and the model takes it for a 0. The training samples that hurt it most:"
    )
    print(listing.table(hurting.assign(stamped=is_stamped.map({True: "yes", False: "no"})).to_dict("records")))
    print(f"{is_stamped.sum()} of these {len(hurting)} are among the {len(stamped)} that were stamped and labelled 0.")


def run(command: str, arguments: list[str]) -> None:
    # The arguments are ours to rewrite, and `sys.argv` must stay as it is for DDP to start the other ranks.
    warnings.filterwarnings("ignore", "LightningCLI's args parameter")
    if command == "demo":
        warnings.filterwarnings("ignore", ".*does not have many workers")
        warnings.filterwarnings("ignore", ".*but have no `validation_step`")
        if not arguments:
            run("fit", _TEXT_DEMO)
        command, arguments = "fit", _TEXT_DEMO + arguments[1:] if arguments[:1] == ["text"] else _DEMO + arguments
    if command == "verify":
        _verify(arguments)
    elif command == "cost":
        _cost(arguments)
    elif command == "explain":
        _explain(arguments)
    else:
        _CLI([command, *arguments], save_config_kwargs={"overwrite": True})


def _cost(arguments: list[str]) -> None:
    """The run leaves nothing behind: it logs to a temporary folder, and neither validates nor saves checkpoints."""
    with tempfile.TemporaryDirectory() as folder:
        limits = "max_epochs=-1", "max_steps=-1", "min_epochs=0", "min_steps=0", "limit_val_batches=0"
        quiet = "logger=true", f"default_root_dir={folder}", "enable_progress_bar=false", "enable_model_summary=false"
        settings = [f"--trainer.{setting}" for setting in (*limits, *quiet)]
        cli = _CLI([*arguments, *settings], run=False, save_config_callback=None)
        trainer: Any = cli.trainer
        trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, Checkpoint | EarlyStopping)]
        for each in trainer.callbacks:
            if isinstance(each, PerGradCallback):
                each._explain = 0
        try:
            cost = measure_cost(trainer, cli.model, cli.datamodule)
        except NotImplementedError as error:
            _refuse(error)
    if trainer.is_global_zero:
        print(f"\n{cost}")


def _explain(arguments: list[str]) -> None:
    """The Trainer's own logs go to a temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        limits = "max_epochs=1", "max_steps=-1", "min_epochs=0", "num_sanity_val_steps=0"
        quiet = "logger=true", f"default_root_dir={folder}"
        settings = [f"--trainer.{setting}" for setting in (*limits, *quiet)]
        cli = _ExplainCLI([*arguments, *settings], run=False, save_config_callback=None)
        if (path := cli.config["ckpt_path"]) is None:
            _refuse("explain needs --ckpt_path, after any --config.")
        trainer: Any = cli.trainer
        ours = next(each for each in trainer.callbacks if isinstance(each, PerGradCallback))
        count, log_dir = ours._explain or _EXPLAINED, cli.config["log_dir"]
        try:
            explain_checkpoint(trainer, cli.model, cli.datamodule, path, log_dir, count, ours._settings)
        except CannotExplain as error:
            _refuse(error)


def _verify(arguments: list[str]) -> None:
    cli = _CLI(arguments, run=False, save_config_callback=None)
    callback = next(c for c in cli.trainer.callbacks if isinstance(c, PerGradCallback))  # type: ignore[attr-defined]
    try:
        verification = verify_module(cli.model, cli.datamodule, callback._settings)
    except NotImplementedError as error:
        _refuse(error)
    print(verification)
    sys.exit(not verification.ok)
