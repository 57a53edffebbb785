"""`pergrad samples`."""

import argparse
import csv
import itertools
from collections.abc import Sequence
from pathlib import Path

from lightning_pergrad.reporting import formats


def print_samples(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("pergrad samples", description="Print the most suspect samples of a run.")
    parser.add_argument("log_dir", type=Path, help="a run's folder, or one above it for the latest run")
    parser.add_argument("-n", "--top", type=int, default=20, help="how many samples to print (default: 20)")
    options = parser.parse_args(arguments)
    if options.top < 1:
        parser.error(f"--top must be at least 1, not {options.top}")
    try:
        path = find_table(options.log_dir)
        rows = list(itertools.islice(formats.read_samples(path), options.top))
    except csv.Error as error:
        parser.exit(1, f"pergrad samples: {path} is damaged: {error}.\n")
    except (OSError, ValueError) as error:
        parser.exit(1, f"pergrad samples: {error}\n")
    print(f"{path}\n{table(rows)}")


def find_table(log_dir: Path) -> Path:
    if not log_dir.exists():
        raise FileNotFoundError(f"{log_dir} does not exist.")
    for path in (log_dir, log_dir / formats.FOLDER / formats.SAMPLES, log_dir / formats.SAMPLES):
        if path.is_file():
            return path
    if tables := list(log_dir.rglob(f"{formats.FOLDER}/{formats.SAMPLES}")):
        return max(tables, key=lambda path: path.stat().st_mtime)
    raise FileNotFoundError(
        f"There is no {formats.FOLDER}/{formats.SAMPLES} under {log_dir}. A run writes one when its samples are "
        "known: with a map-style dataset, or with sample_id=."
    )


def table(rows: Sequence[dict[str, str]]) -> str:
    """Rows in aligned columns."""
    names = [name for name in (rows[0] if rows else ()) if name and name != "format"]
    cells = [names, *([_shown(name, row[name] or "") for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in cells)


def _shown(name: str, cell: str) -> str:
    if name != "sample" and "." in cell:
        return f"{float(cell):.3g}"
    return cell if cell.isprintable() else repr(cell)
