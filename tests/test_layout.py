"""The package's folders, and what may import what."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "lightning_pergrad"
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}
#: Each imports only from those before it.
ORDER = ["base", "tracing", "batch", "factors", "rules", "plan", "backward", "compiled", "engine"]


def imported_folders(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lightning_pergrad"):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name.split(".")[1] for name in names)


def test_each_folder_imports_only_from_those_before_it():
    wrong = [
        f"{path} imports {folder}"
        for path, tree in SOURCES.items()
        if path.parts[0] in ORDER
        for folder in imported_folders(tree)
        if folder not in ORDER[: ORDER.index(path.parts[0]) + 1]
    ]
    assert wrong == []
