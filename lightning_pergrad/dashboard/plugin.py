"""The routes of the tab."""

import fnmatch
import functools
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tensorboard import plugin_util
from tensorboard.backend import http_util
from tensorboard.plugins import base_plugin
from werkzeug import Request

from lightning_pergrad.base.aliases import Json
from lightning_pergrad.dashboard import heat_map, responses, review
from lightning_pergrad.dashboard.review import Review
from lightning_pergrad.output import formats
from lightning_pergrad.output.formats import Location
from lightning_pergrad.output.link import whereabouts
from lightning_pergrad.output.stored import (
    History,
    callback_folders,
    read_details,
    read_history,
    stamp,
)

_STATIC = Path(__file__).parent / "static"
_TYPES = {".js": "text/javascript", ".css": "text/css"}
# JSON has no word for these. Strings come first in the pattern, so that nothing inside one is touched.
_NOT_FINITE = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")|NaN|-?Infinity')


class _BadParameter(Exception):
    pass


class PerGradPlugin(base_plugin.TBPlugin):  # type: ignore[misc]
    """Found by TensorBoard through the package's entry point."""

    plugin_name = "pergrad"

    def __init__(self, context: Any) -> None:
        self._context = context

    def is_active(self) -> bool:
        """Always, as the empty tab says how to get data."""
        return True

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(
            es_module_path="/static/index.js", tab_name="Per-sample gradients", disable_reload=True
        )

    def get_plugin_apps(self) -> dict[str, Any]:
        routes = {
            "/runs": self._runs,
            "/optimizers": self._optimizers,
            "/overview": self._overview,
            "/layers": self._layers,
            "/causes": self._causes,
            "/samples": self._samples,
            "/samples.csv": self._table,
            "/sample": self._sample,
            "/step": self._step,
        }
        for path in (path for path in _STATIC.rglob("*") if path.suffix in _TYPES):
            routes[f"/static/{path.relative_to(_STATIC).as_posix()}"] = functools.partial(_file, path)
        return {route: Request.application(functools.partial(_respond, handler)) for route, handler in routes.items()}

    def _folders(self, request: Request, wanted: str = "") -> Iterator[tuple[str, Location]]:
        """Each callback with a history in a run that TensorBoard lists. One with a name goes by its own folder's."""
        flags, environ = self._context.flags, request.environ
        context, experiment = plugin_util.context(environ), plugin_util.experiment_id(environ)
        roots = [("", flags.logdir)] if flags.logdir else list(map(_named_root, (flags.logdir_spec or "").split(",")))
        for run in self._context.data_provider.list_runs(context, experiment_id=experiment):
            for prefix, root in roots if wanted.startswith(run.run_name) or not wanted else ():
                if run.run_name.startswith(prefix):
                    inside = [part for part in run.run_name.removeprefix(prefix).split("/") if part != "."]
                    for label, folder in callback_folders(formats.locate(os.path.expanduser(root), *inside)):
                        yield run.run_name if label == formats.FOLDER else f"{run.run_name}/{label}", folder

    def _folder(self, request: Request) -> Location:
        run = request.args.get("run", "")
        if (folder := next((folder for name, folder in self._folders(request, run) if name == run), None)) is None:
            raise _BadParameter("run must be a run that TensorBoard lists, with per-sample gradients.")
        return folder

    def _read(self, request: Request) -> tuple[History, Json, int]:
        folder = self._folder(request)
        history = read_history(folder)
        optimizer = _integer(request, "optimizer", min(history.lines, default=0))
        if optimizer not in history.lines:
            raise _BadParameter("This run has no steps for that optimizer.")
        return history, read_details(folder), optimizer

    def _runs(self, request: Request) -> list[Json]:
        """Without reading their histories, of which there may be many."""
        runs = []
        for name, folder in self._folders(request):
            files = stamp(folder)
            runs.append(
                {
                    "run": name,
                    "changed": max(changed for *_, changed in files),
                    "size": sum(size for _, size, _ in files),
                    "folder": whereabouts(folder),
                    # Tells this run from an earlier one in the same folder.
                    "started": min(name for name, *_ in files if fnmatch.fnmatch(name, formats.HISTORY)),
                }
            )
        return sorted(runs, key=lambda run: run["run"])

    def _optimizers(self, request: Request) -> list[int]:
        return sorted(read_history(self._folder(request)).lines)

    def _overview(self, request: Request) -> Json:
        history, details, optimizer = self._read(request)
        return responses.overview(history, details, optimizer, _zoom(request)) | {
            "optimizer": optimizer,
            "optimizers": sorted(history.lines),
        }

    def _layers(self, request: Request) -> Json:
        if (metric := request.args.get("metric", "norm")) not in heat_map.METRICS:
            raise _BadParameter(f"metric must be one of {', '.join(heat_map.METRICS)}.")
        return heat_map.heat_map(*self._read(request), metric, _zoom(request))

    def _causes(self, request: Request) -> Json:
        return Review(self._folder(request)).causes()

    def _samples(self, request: Request) -> Json:
        search, cause, sort = (request.args.get(name, "") for name in ("search", "cause", "sort"))
        if sort and sort.removeprefix("-") not in review.COLUMNS:
            raise _BadParameter(f"sort must be one of {', '.join(review.COLUMNS)}, after a - for the largest first.")
        return Review(self._folder(request)).listing(_integer(request, "rows", review.TOP), search, cause, sort)

    def _table(self, request: Request) -> tuple[bytes, str]:
        if not stamp(folder := self._folder(request), formats.SAMPLES):
            raise _BadParameter("This run has no sample table.")
        return formats.read(formats.locate(folder, formats.SAMPLES)), "text/csv"

    def _sample(self, request: Request) -> Json:
        history, details, _ = self._read(request)
        if (key := request.args.get("id")) is None:
            raise _BadParameter("id is missing.")
        return responses.sample(history, details, key) | Review(self._folder(request)).about(key)

    def _step(self, request: Request) -> Json:
        return responses.step(*self._read(request), _integer(request, "step"))


def _named_root(entry: str) -> tuple[str, str]:
    """An entry of `--logdir_spec`: the prefix of its runs' names, and its folder."""
    name, colon, root = entry.partition(":")
    return (f"{name}/", root) if colon and not (Path(entry).is_absolute() or root.startswith("//")) else ("", entry)


def _zoom(request: Request) -> range:
    return range(_integer(request, "from", 0), _integer(request, "to", responses.ALL_STEPS[-1]) + 1)


def _integer(request: Request, name: str, otherwise: int | None = None) -> int:
    if otherwise is not None and name not in request.args:
        return otherwise
    if not re.fullmatch(r"[0-9]{1,18}", text := request.args.get(name, "")):
        raise _BadParameter(f"{name} must be a whole number.")
    return int(text)


def _file(path: Path, _: Request) -> tuple[bytes, str]:
    return path.read_bytes(), _TYPES[path.suffix]


def _respond(handler: Callable[[Request], Any], request: Request) -> Any:
    try:
        result = handler(request)
    except (_BadParameter, formats.LaterFormat) as error:
        return http_util.Respond(request, str(error), "text/plain", code=400)
    if isinstance(result, tuple):
        return http_util.Respond(request, *result)
    text = _NOT_FINITE.sub(lambda match: match[1] or "null", json.dumps(result, separators=(",", ":")))
    return http_util.Respond(request, text, "application/json")
