"""Choosing a subcommand. Those that need no Lightning start without importing it."""

import os
import sys

_HELP = """\
usage: pergrad <command> [options]

  demo      train on made-up text and on digits, with planted faults, and find them.
            With options it trains only on the digits, or after `demo text` only on the text
  fit       train with per-example gradients measured: --config FILE, --model CLASS, --data CLASS
  verify    hold a model's per-example gradients against a backward pass for each example
  cost      time a model's training steps with and without the measuring, on the config's device
  samples   print the most suspect samples of a run
  explain   find the training samples behind a checkpoint's worst validation samples: --config FILE --ckpt_path FILE
  validate, test, predict
            as in any LightningCLI

Each command takes --help."""


def main() -> None:
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in ("-h", "--help"):
        print(_HELP)
    elif command == "samples":
        from lightning_pergrad.cli.listing import print_samples

        print_samples(arguments)
    elif command in ("demo", "fit", "verify", "cost", "explain", "validate", "test", "predict") or command.startswith(
        "-"
    ):
        from lightning_pergrad.cli import commands

        sys.path.insert(0, os.getcwd())  # For the user's own classes, as `python -m` would.
        commands.run(command, arguments)
    else:
        print(f"pergrad: there is no command {command!r}.\n\n{_HELP}", file=sys.stderr)
        sys.exit(2)
