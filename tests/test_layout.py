"""The package's folders, what may import what, and where the private names of other libraries are."""

import ast
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "lightning_pergrad"
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}
#: Each imports only from those before it.
ORDER = ["base", "tracing", "batch", "factors", "rules", "plan", "backward", "compiled", "engine"]
ORDER += ["statistics", "samples", "output", "dashboard", "results", "run", "influence", "api", "integration"]
ORDER += ["huggingface", "demo", "demo_text", "cli", "__init__", "__main__"]
#: Public, in spite of the underscore.
OF_NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace"}


def part_of(path):
    return path.parts[0].removesuffix(".py")


def imported_modules(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def nodes(*kinds):
    return ((path, node) for path, tree in SOURCES.items() for node in ast.walk(tree) if isinstance(node, kinds))


def repeated(pairs):
    places = defaultdict(list)
    for name, path in pairs:
        places[name].append(str(path))
    return {name: paths for name, paths in places.items() if len(paths) > 1}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_each_folder_imports_only_from_those_before_it():
    wrong = [
        f"{path} imports {module}"
        for path, tree in SOURCES.items()
        for module in imported_modules(tree)
        if module.startswith("lightning_pergrad.")
        and module.split(".")[1] not in ORDER[: ORDER.index(part_of(path)) + 1]
    ]
    assert wrong == []


def test_no_two_files_share_a_name():
    assert repeated((path.name, path) for path in SOURCES if path.name != "__init__.py") == {}


def test_no_two_classes_share_a_name():
    assert repeated((node.name.lstrip("_"), path) for path, node in nodes(ast.ClassDef)) == {}


def test_private_names_of_other_libraries_are_used_in_one_place():
    """A private attribute is ours if the same folder defines it, as a method or on `self`."""
    own = defaultdict(set)
    for path, node in nodes(ast.FunctionDef, ast.Attribute):
        if isinstance(node, ast.FunctionDef):
            own[part_of(path)].add(node.name)
        elif isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            own[part_of(path)].add(node.attr)
    ways_in = own["api"] | own["integration"]
    own |= {part: own[part] | ways_in for part in ("integration", "huggingface", "cli")}
    used = [(path, node.attr) for path, node in nodes(ast.Attribute) if ast.unparse(node.value) not in ("self", "cls")]
    for path, node in nodes(ast.Call):
        if ast.unparse(node.func).rpartition(".")[2] in ("getattr", "hasattr", "attrgetter"):
            used += [(path, each.value) for each in node.args if isinstance(getattr(each, "value", None), str)]
    for path, tree in SOURCES.items():
        foreign = (module for module in imported_modules(tree) if not module.startswith("lightning_pergrad"))
        used += [(path, name) for module in foreign for name in module.split(".")]
    wrong = {
        f"{path}: {name}"
        for path, name in used
        if is_private(name) and name not in own[part_of(path)] | OF_NAMED_TUPLES
        if not path.match("base/*_internals.py")
    }
    assert sorted(wrong) == []
