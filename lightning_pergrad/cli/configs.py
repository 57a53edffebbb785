"""Reading config files, and telling where in them, or on the command line, an error lies."""

import itertools
import json
import re
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import yaml

#: What jsonargparse wraps around the cause of an error.
_WRAPPING = re.compile(
    r"^\W*(Does not validate|Subtypes:|Errors:|Given value|Expected a <class 'NoneType'>|Problem with given class).*"
    r'|Parser key "[^"]*":|Type .*? (?=expects a function)',
    re.MULTILINE,
)


class ConfigError(Exception):
    """Its message says where."""


class Key(NamedTuple):
    name: str
    #: As it was typed, if it is a single value.
    value: str | None
    #: The file and the line, or the command line.
    place: str


class Sources:
    """The keys that a command was given. As in parsing, the command line counts over the files."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._files: list[str] = []
        self._in_files: list[Key] = []
        self._typed: list[Key] = []
        for argument, following in itertools.pairwise([*arguments, None]):
            name, equals, value = str(argument).partition("=")
            if name.startswith("--") and name != "--config":
                self._typed.append(Key(name[2:].rstrip("+"), value if equals else following, "on the command line"))

    def read(self, file: str, content: bytes) -> str:
        """The text of a config, whose keys are noted."""
        try:
            text = content.decode(json.detect_encoding(content))  # JSON has the encodings that YAML has.
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            raise ConfigError(f"{file}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
        lines = text.splitlines()
        for number, row in enumerate(lines, 1):
            if re.match(r"[ \w.:-]*?(^ *|:|\b(?=\xa0+:))\xa0", row):
                raise ConfigError(f"{file}, line {number}: there is a no-break space in {row!r}. Type a plain space.")
        try:
            root = yaml.compose(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))  # As jsonargparse chooses.
        except yaml.MarkedYAMLError as error:
            mark = error.context_mark or error.problem_mark
            number, problem = min(mark.line, len(lines) - 1), ", ".join(filter(None, [error.context, error.problem]))
            raise ConfigError(f"{file}, line {number + 1}: {lines[number]!r} is not valid YAML: {problem}.") from None
        except yaml.YAMLError as error:
            raise ConfigError(f"{file} is not valid YAML: {error}") from None
        if not isinstance(root, yaml.MappingNode):
            raise ConfigError(f"{file} {'is empty' if root is None else 'has no keys'}. It needs keys such as model.")
        self._files.append(file)
        self._in_files += _keys(root, file, ())
        return text

    def explain(self, message: str) -> str:
        """An error of the parser's or of a constructor's, cut down to its cause, after the key that it is about."""
        rows = (row.strip(" -") for row in _WRAPPING.sub("", message).splitlines())
        cause = re.sub(r"<class '([\w.]+)'>|typing\.", r"\1", "; ".join(dict.fromkeys(filter(None, rows))))
        cause = re.sub(r"^Subcommand '\w+' does not accept option '.*'", "there is no such key.", cause)
        if (key := self._blame(message, cause)) is not None:
            return f"{key.place}, {key.name}: {cause}"
        return f"{' or '.join(self._files)}: {cause}" if self._files and not self._typed else cause

    def _blame(self, message: str, cause: str) -> Key | None:
        keys = [*self._typed[::-1], *self._in_files[::-1]]
        if named := re.match(r"""Parser key "([^"]+)"|.* does not accept option '([^']+)'""", message):
            scope = named[1] or named[2]
            keys = [key for key in keys if f"{_short(key.name)}.".startswith(f"{scope}.")]
        own = " ".join([cause, *re.findall(r'Parser key "([^"]+)"', message)[1:]])
        # A nested key is named by its last part alone, so the value settles which is meant.
        mentioned = [key for key in keys if key.value is not None and _mentions(own, key.name.rpartition(".")[2])]
        wholes = [key for key in keys if named and _short(key.name) in (scope, f"{scope}.class_path")]
        return max(mentioned or wholes, default=None, key=lambda key: _mentions(message, key.value or ""))


def _mentions(text: str, word: str) -> bool:
    return bool(word) and re.search(rf"(?<![\w-]){re.escape(word)}(?!\w)", text) is not None


def _short(name: str) -> str:
    return name.replace(".init_args", "")


def _keys(node: yaml.Node, file: str, above: tuple[str, ...]) -> Iterator[Key]:
    if len(above) > 16:  # An alias may hold itself.
        return
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _keys(item, file, above)
    lines: dict[str, int] = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        path, line = (*above, str(key.value)), key.start_mark.line + 1
        name, place = ".".join(path), f"{file}, line {line}"
        if lines.setdefault(name, line) != line:
            print(f"pergrad: {place}, {name}: this replaces the same key on line {lines[name]}.", file=sys.stderr)
        yield Key(name, value.value if isinstance(value, yaml.ScalarNode) else None, place)
        yield from _keys(value, file, path)
