"""`pergrad samples`."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_pergrad.output import formats
from lightning_pergrad.output.sample_frames import for_spreadsheet
from lightning_pergrad.results import read_samples
from lightning_pergrad.samples.causes import BASES, MEANINGS
from lightning_pergrad.samples.conversations import BRIEF


def print_samples(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("pergrad samples", description="Print the most suspect samples of a run.")
    parser.add_argument("log_dir", help="a run's folder, or one above it for the latest run")
    parser.add_argument("-n", "--top", type=int, help="how many samples (default: 20, or all for --export)")
    parser.add_argument("--cause", action="append", choices=list(MEANINGS), help="only this cause; may be repeated")
    parser.add_argument("--name", help="the callback's name, if the run has several")
    parser.add_argument("--export", type=Path, metavar="FILE.csv", help="write the samples for a spreadsheet instead")
    options = parser.parse_args(arguments)
    if options.top is not None and options.top < 1:
        parser.error(f"--top must be at least 1, not {options.top}")
    if options.export and options.export.suffix.lower() != ".csv":
        parser.error(f"--export writes CSV, so its file must end in .csv, which {options.export} does not")
    try:
        samples = read_samples(options.log_dir, options.name, brief=not options.export)
        chosen = _of_causes(samples, options.cause) if options.cause else samples
        if options.export:
            export(chosen := chosen[: options.top], options.export)
            print(f"Wrote {len(chosen):,} samples to {options.export}.")
        else:
            shown = chosen[: options.top or 20].dropna(axis=1, how="all").drop(columns="basis", errors="ignore")
            print(f"{samples.attrs['path']}\n{table(list(_rows(shown))) or 'No samples.'}{_summary(samples)}")
    except (OSError, ValueError) as error:
        parser.exit(1, f"pergrad samples: {error}\n")


def _of_causes(samples: pd.DataFrame, causes: list[str]) -> pd.DataFrame:
    """Rare samples have low scores, so alone they go by their rarity."""
    chosen = samples[samples["cause"].isin(causes)]
    return chosen.sort_values("rarity", ascending=False) if causes == ["rare"] else chosen


def _summary(samples: pd.DataFrame) -> str:
    """Nothing for a table of format 1, in which every sample has a cause."""
    if not (bases := set(samples["basis"]) - {""}):
        return ""
    counts = samples["cause"].value_counts()
    found = ", ".join(f"{cause} {counts[cause]:,}" for cause in MEANINGS if cause in counts)
    basis = "" if bases == {"loss"} else "\n" + BASES["mixed" if len(bases) > 1 else "gradient_norm"]
    return f"\n\nCauses among {len(samples):,} samples: {found or 'none'}.{basis}"


def _rows(samples: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """With the names of classes, and without pictures."""
    names = dict(enumerate(samples.attrs.get("class_names") or ()))
    for values in samples.astype(object).where(samples.notna(), "").itertuples(index=False, name=None):
        row = dict(zip(samples.columns, values, strict=True))
        row |= {key: f"{row[key]} ({names[row[key]]})" for key in ("label", "suggested_label") if row.get(key) in names}
        yield row | {"preview": ""} if row.get("preview", "").startswith("data:image/") else row


def export(samples: pd.DataFrame, path: Path) -> None:
    if path.resolve() == Path(samples.attrs["path"]).resolve():
        raise ValueError(f"{path} is the run's own table. Export to another file.")
    cells = pd.DataFrame(_rows(samples), columns=samples.columns, dtype=object)
    formats.write(path, for_spreadsheet(cells))


def table(rows: Sequence[dict[str, Any]]) -> str:
    """Rows in aligned columns, without those that are blank throughout."""
    names = [name for name in (rows[0] if rows else ()) if any(row[name] != "" for row in rows)]
    cells = [names, *([_shown(name, row[name]) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    widths = [0 if name == "preview" else width for name, width in zip(names, widths, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)).rstrip() for line in cells)


def _shown(name: str, cell: Any) -> str:
    if isinstance(cell, float):
        return f"{cell:.3g}"
    text = str(cell)
    if name == "preview":
        text = " ".join(text.split())
        text = text if len(text) <= BRIEF else f"{text[: BRIEF // 2]} … {text[3 - BRIEF // 2 :]}"
    return text if text.isprintable() else repr(text)
