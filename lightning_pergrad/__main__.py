"""`python -m lightning_pergrad` is the `pergrad` command."""

from lightning_pergrad.cli.main import main

if __name__ == "__main__":
    main()
