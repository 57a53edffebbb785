"""The arguments that `Monitor` and `PerGradCallback` share."""

import fnmatch
import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass, fields
from typing import Any, Literal

from lightning_pergrad.backward.options import Reduction, check_count, check_reduction
from lightning_pergrad.batch.description import BatchFormat, Examples
from lightning_pergrad.samples.vocabulary import check_vocabulary
from lightning_pergrad.statistics.group_names import MOST_GROUPS, TOO_MANY, as_names
from lightning_pergrad.statistics.outliers import Outlier

# A config's value takes the first type that fits, and any text fits `str`. A function that is named there would have
# to be annotated with the class that it returns, unless that is `Any`.
Patterns = Sequence[str] | str | None
BatchSize = int | Callable[[Any], int] | None
SampleIdSource = int | str | Callable[[Any], Any] | None
GroupSource = Sequence[str | int | None] | bool | int | str | Callable[[Any], Any] | None
PreviewSource = Callable[[Any], Any] | bool | None
OnOutlier = Callable[[Outlier], None] | None
Skip = Literal["nonfinite", "outliers"] | None
#: As `group`, this takes several loaders' examples apart also where their batches are of one size.
LOADER = "loader"


@dataclass(frozen=True)
class Settings:
    """See `PerGradCallback`."""

    every_n_steps: int | None
    reduction: Reduction | None
    batch_dim: int
    batch_size: BatchSize
    include: Patterns
    exclude: Patterns
    sample_id: SampleIdSource
    group: GroupSource
    preview: PreviewSource
    tokenizer: Any
    class_names: Sequence[str] | None
    on_outlier: OnOutlier
    save_batches: int
    skip: Skip
    fallback: bool
    strict: bool
    packed: bool
    examples: Examples
    name: str | None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Settings":
        """The settings among a function's `locals()`."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls)})

    def __post_init__(self) -> None:
        if not (self.name is None or (isinstance(self.name, str) and re.fullmatch(r"\w+", self.name))):
            raise ValueError(f"name must be of letters, digits and underscores, such as 'encoder', not {self.name!r}.")
        if self.every_n_steps is not None:
            check_count("every_n_steps", self.every_n_steps, 1)
        if self.skip not in (None, "nonfinite", "outliers"):
            raise ValueError(f"skip must be 'nonfinite', 'outliers' or None, not {self.skip!r}.")
        if self.skip == "outliers" and self.every_n_steps not in (None, 1):
            raise ValueError("skip='outliers' must measure every step. Drop every_n_steps, or use skip='nonfinite'.")
        check_reduction(self.reduction)
        check_count("batch_dim", self.batch_dim, 0)
        check_count("save_batches", self.save_batches, 0)
        if not (self.batch_size is None or callable(self.batch_size)):
            check_count("batch_size", self.batch_size, 1)
        for name in ("include", "exclude"):
            value = getattr(self, name)
            if not (value is None or (isinstance(value, Sequence) and all(isinstance(x, str) for x in value))):
                raise TypeError(f"{name} must be a pattern such as 'encoder.*', or a list of them, not {value!r}.")
        if not (self.sample_id is None or type(self.sample_id) in (str, int) or callable(self.sample_id)):
            raise TypeError(f"sample_id must be a key of the batch or a function of it, not {self.sample_id!r}.")
        if not (self.preview is None or isinstance(self.preview, bool) or callable(self.preview)):
            raise TypeError(f"preview must be a function, or False to keep no previews, not {self.preview!r}.")
        if not (self.on_outlier is None or callable(self.on_outlier)):
            raise TypeError(f"on_outlier must be a function, not {self.on_outlier!r}.")
        check_vocabulary(self.tokenizer, self.class_names)
        for name in ("fallback", "strict"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {value!r}.")
        _ = self.format

    @functools.cached_property
    def format(self) -> BatchFormat:
        group = self.group_source
        return BatchFormat(
            self.batch_dim,
            self.packed,
            self.examples,
            identifies=self.sample_id is None,
            carried=tuple(source for source in (self.sample_id, group) if isinstance(source, str) and source != LOADER),
            needs_indices=isinstance(group, tuple),
            splits_loaders=group == LOADER,
        )

    @functools.cached_property
    def group_source(self) -> Any:
        """The setting `group`, with a sequence of any kind as a tuple of names."""
        group: Any = self.group
        if group is None or group is False or type(group) in (str, int) or callable(group):
            return group
        if isinstance(group, Mapping | Set | bytes) or not hasattr(group, "__len__") or not len(group):
            raise TypeError(
                "group must be a key of the batch, a function of it, or a sequence with an entry for each sample, "
                f"not {group!r:.80}."
            )
        names = tuple(as_names(group))
        if len(set(names) - {None}) > MOST_GROUPS:
            raise ValueError(f"{TOO_MANY}.")
        return names

    @property
    def name_among_others(self) -> str | None:
        """The name, or else one made of the patterns, which does not depend on the order of the callbacks."""
        words = [*_listed(self.include), *(["without", *_listed(self.exclude)] if self.exclude else [])]
        return self.name or "_".join(re.findall(r"\w+", " ".join(words))) or None

    @property
    def cadence(self) -> int | None:
        """How many steps apart measurements must be, if that is settled."""
        return 1 if self.skip == "outliers" else self.every_n_steps

    def selects(self, name: str) -> bool:
        """Whether the parameter of this name is to be measured."""
        return (self.include is None or _matches(name, self.include)) and not _matches(name, self.exclude)

    def unmatched(self, names: Collection[str]) -> list[str]:
        """The patterns that name nothing."""
        patterns = (*_listed(self.include), *_listed(self.exclude))
        return [pattern for pattern in patterns if not any(_matches(name, pattern) for name in names)]


def _listed(patterns: Patterns) -> Sequence[str]:
    return [patterns] if isinstance(patterns, str) else patterns or []


def _matches(name: str, patterns: Patterns) -> bool:
    """A pattern names parameters, or the modules that hold them."""
    return any(fnmatch.fnmatchcase(name, form) for pattern in _listed(patterns) for form in (pattern, f"{pattern}.*"))
