import csv
import io

from lightning_pergrad.output import formats


def csv_rows(path):
    """A sample table's cells as text, without the apostrophe before an id."""
    rows = csv.DictReader(io.StringIO(formats.read(path).decode(), newline=""))
    return [row | {"sample": row["sample"].removeprefix("'")} for row in rows]
