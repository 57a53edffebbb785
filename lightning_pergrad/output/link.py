"""The address that opens the tab on a run. `static/state.js` reads it."""

import os
from urllib.parse import quote

from lightning_pergrad.output import formats


def link(run: str | os.PathLike[str], view: str | None = None, step: int | None = None) -> str:
    """For a TensorBoard on its default port. `run` is a run's folder, or a callback's folder inside it."""
    fields = {"run": whereabouts(run), "view": view, "step": step}
    given = (f"&pergrad.{name}={quote(str(value), safe='/')}" for name, value in fields.items() if value is not None)
    return "http://localhost:6006/#pergrad" + "".join(given)


def whereabouts(run: str | os.PathLike[str]) -> str:
    """What names a run whatever folder TensorBoard was pointed at."""
    return formats.absolute(formats.locate(run)).removesuffix(f"/{formats.FOLDER}")
