"""Train real libraries with the callback and without: python -m benchmarks.ecosystem [NAME ...]"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.ecosystem.environments import REQUIREMENTS, prepare

COLUMNS = ("library", "model", "weights", "coverage", "error of the norms", "ids", "planted", "previews in the tab")


def run(name: str, root: Path) -> dict:
    """The library's row of the table, and under "faults" the checks that failed. What it prints goes to a log."""
    python, log = prepare(name, root), root / name / "log.txt"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with tempfile.TemporaryDirectory() as folder, log.open("w") as output:
        command = [python, "-m", "benchmarks.ecosystem.check", name]
        status = subprocess.run(command, cwd=folder, env=environment, stdout=output, stderr=output).returncode
        if status:
            return {"library": REQUIREMENTS[name][0], "faults": [f"it stopped with an error, which is in {log}"]}
        return json.loads(Path(folder, "result.json").read_text())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all: {', '.join(REQUIREMENTS)}")
    parser.add_argument("--root", type=Path, default=Path(".venv-ecosystem"), help="where the environments are kept")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(REQUIREMENTS):
        parser.error(f"there is no script for {', '.join(sorted(unknown))}. Choose from {', '.join(REQUIREMENTS)}")

    print(f"| {' | '.join(COLUMNS)} |\n{'| --- ' * len(COLUMNS)}|", flush=True)
    rows = []
    for name in arguments.names or REQUIREMENTS:
        try:
            rows.append(run(name, arguments.root))
        except subprocess.CalledProcessError:
            rows.append({"library": REQUIREMENTS[name][0], "faults": ["it could not be installed"]})
        print(f"| {' | '.join(rows[-1].get(column, '') for column in COLUMNS)} |", flush=True)
    for row in rows:
        for note in row.get("notes", ()):
            print(f"{row['library']}: {note}")
        for fault in row["faults"]:
            print(f"FAILED {row['library']}: {fault}")
    return any(row["faults"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())
