"""The routes of the tab."""

import fnmatch
import functools
import json
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tensorboard import plugin_util
from tensorboard.backend import http_util
from tensorboard.plugins import base_plugin
from werkzeug import Request

from lightning_pergrad.base.aliases import Json
from lightning_pergrad.dashboard import explained, heat_map, responses, review, sources
from lightning_pergrad.dashboard.question import Question, Refusal
from lightning_pergrad.output import formats
from lightning_pergrad.output.formats import Location
from lightning_pergrad.output.link import whereabouts
from lightning_pergrad.output.stored import callback_folders, has_ended, stamp

_STATIC = Path(__file__).parent / "static"
_TYPES = {".js": "text/javascript", ".css": "text/css"}
_LARGEST_FILE = 32 << 20
# JSON has no word for these. Strings come first in the pattern, so that nothing inside one is touched.
_NOT_FINITE = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")|NaN|-?Infinity')


#: What answers each request about a run: with plain data, or with a file's bytes and its type.
_ANSWERS: dict[str, Callable[[Question], Any]] = {
    "/optimizers": lambda question: sorted(question.history.lines),
    "/overview": lambda question: responses.overview(*question.subject, question.zoom),
    "/layers": lambda question: heat_map.heat_map(
        *question.subject, question.choice("metric", heat_map.METRICS, "norm"), question.zoom
    ),
    "/causes": review.causes,
    "/samples": review.listing,
    "/samples.csv": review.download,
    "/sample": review.sample,
    "/tiles": review.tiles,
    "/marks": review.marks,
    "/sources": sources.sources,
    "/queries": explained.queries,
    "/explanation": explained.samples,
    "/step": lambda question: responses.step(*question.subject, question.integer("step")),
}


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
        routes: dict[str, Callable[[Request], Any]] = {"/runs": self._runs}
        routes |= {route: functools.partial(self._ask, answer) for route, answer in _ANSWERS.items()}
        for path in (path for path in _STATIC.rglob("*") if path.suffix in _TYPES):
            routes[f"/static/{path.relative_to(_STATIC).as_posix()}"] = functools.partial(_file, path)
        return {route: Request.application(functools.partial(_respond, handler)) for route, handler in routes.items()}

    def _folders(self, request: Request, wanted: str = "") -> Iterator[tuple[str, Location]]:
        """Each callback with a history in a run that TensorBoard lists. One with a name goes by its own folder's."""
        flags, environ = self._context.flags, request.environ
        context, experiment = plugin_util.context(environ), plugin_util.experiment_id(environ)
        roots = [("", flags.logdir)] if flags.logdir else list(map(_named_root, (flags.logdir_spec or "").split(",")))
        runs = {run.run_name for run in self._context.data_provider.list_runs(context, experiment_id=experiment)}
        # A run without a logger has events only in the callback's own folder, and one of version 0.1 has none.
        runs |= {posixpath.dirname(run) for run in runs if "/" in run and formats.label_of(posixpath.basename(run))}
        for run in sorted(runs | {f"{prefix}." for prefix, root in roots if root}):
            for prefix, root in roots if wanted.startswith(run) or not wanted else ():
                if run.startswith(prefix):
                    inside = [part for part in run.removeprefix(prefix).split("/") if part != "."]
                    for label, folder in callback_folders(formats.locate(os.path.expanduser(root), *inside)):
                        yield run if label == formats.FOLDER else f"{run}/{label}", folder

    def _ask(self, answer: Callable[[Question], Any], request: Request) -> Any:
        """Parameters that are too long for a URL come as a form. Any other body is a file."""
        if (request.content_length or 0) > _LARGEST_FILE:
            raise Refusal(f"The file is larger than {_LARGEST_FILE >> 20} MiB.")
        run = request.values.get("run", "")
        upload = request.get_data() if request.method == "POST" and not request.form else None
        for name, folder in self._folders(request, run):
            if name == run:
                return answer(Question(folder, request.values, upload))
        raise Refusal("run must be a run that TensorBoard lists, with per-sample gradients.")

    def _runs(self, request: Request) -> list[Json]:
        """Without reading their histories, of which there may be many."""
        runs = []
        for name, folder in self._folders(request):
            files = stamp(folder)
            runs.append(
                {
                    "run": name,
                    "changed": max(changed for name, _, changed in files if name != formats.MARKS),
                    "ended": has_ended(folder),
                    "size": sum(size for _, size, _ in files),
                    "files": [name for name, *_ in files],
                    "folder": whereabouts(folder),
                    # Tells this run from an earlier one in the same folder. One that has only explanations has none.
                    "started": min(fnmatch.filter((name for name, *_ in files), formats.HISTORY), default=""),
                }
            )
        return sorted(runs, key=lambda run: run["run"])


def _named_root(entry: str) -> tuple[str, str]:
    """An entry of `--logdir_spec`: the prefix of its runs' names, and its folder."""
    name, colon, root = entry.partition(":")
    return (f"{name}/", root) if colon and not (Path(entry).is_absolute() or root.startswith("//")) else ("", entry)


def _file(path: Path, _: Request) -> tuple[bytes, str]:
    return path.read_bytes(), _TYPES[path.suffix]


def _respond(handler: Callable[[Request], Any], request: Request) -> Any:
    try:
        result = handler(request)
    except (Refusal, formats.LaterFormat) as error:
        return http_util.Respond(request, str(error), "text/plain", code=400)
    if isinstance(result, tuple):
        return http_util.Respond(request, *result)
    text = _NOT_FINITE.sub(lambda match: match[1] or "null", json.dumps(result, separators=(",", ":")))
    return http_util.Respond(request, text, "application/json")
