"""What a folder or a table turned out to hold: each split's files and labels, and how that was found."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

from tst_utils.console import Description
from tst_utils.data.groups import FEW_GROUPS, NO_GROUPS, group_columns, merged, plain_id
from tst_utils.data.images import FileSource, Source, number_classes, sorted_classes
from tst_utils.data.tables import Column, Table
from tst_utils.data.vocabulary import SPLITS, column_key, folded, letters_and_digits, split_named
from tst_utils.errors import TstError, some

UNREAD_SPLITS = "may hold splits, and is not read. For that, give it as the data. --split-column none passes over it."

Pairs = list[tuple[str, str]]
"""Paths with their labels."""


class NoLabels(TstError):
    """Nothing in a folder or a table could be the labels of images."""


def file_source(name: str, pairs: Pairs) -> FileSource:
    return FileSource(name, [path for path, _ in pairs], *number_classes([label for _, label in pairs]))


@dataclass
class Listing:
    sources: dict[str, Source]
    evidence: str
    """Where the labels and the splits came from, as the end of a sentence."""
    warnings: list[str] = field(default_factory=list)
    unnamed_labels: str | None = None
    """The columns that were taken for the labels although no name says so."""

    @property
    def files(self) -> set[str]:
        return {source.describe(row) for source in self.sources.values() for row in range(len(source.labels))}

    @property
    def classes(self) -> tuple[str, ...]:
        return sorted_classes({name for source in self.sources.values() for name in source.classes})

    def add(self, split: str, other: "Listing") -> None:
        """All of `other`, which has no splits of its own."""
        self.sources[split] = other.sources["train"]
        self.warnings += other.warnings
        self.unnamed_labels = self.unnamed_labels or other.unnamed_labels

    def description(self, location: str) -> str:
        sizes = {split: len(self.sources[split].labels) for split in SPLITS if split in self.sources}
        splits = ", ".join(f"{split} {size:,}" for split, size in sizes.items())
        images = "one image" if sum(sizes.values()) == 1 else f"{sum(sizes.values()):,} images"
        if list(sizes) != ["train"]:
            images += f" ({splits})"
        classes = f"{len(self.classes):,} classes" if len(self.classes) > 1 else "one class"
        return f"{location}: {images} of {classes} ({some(self.classes, 5)}), {self.evidence}."


def one_spelling(splits: Mapping[str, Pairs]) -> tuple[dict[str, Pairs], list[str]]:
    """Where splits write one class in different cases, the first split's way wins. Also returns those that lost."""
    names = {split: {label for _, label in splits[split]} for split in SPLITS if split in splits}
    spelling: dict[str, str] = {}
    for name in (name for of_split in names.values() for name in sorted(of_split)):
        spelling.setdefault(name.casefold(), name)
    # Letters such as a and A may be classes of their own.
    distinct = {key for of_split in names.values() for key, n in Counter(map(str.casefold, of_split)).items() if n > 1}
    renamed = {name: spelling[name.casefold()] for of_split in names.values() for name in of_split}
    renamed = {name: first for name, first in renamed.items() if name != first and name.casefold() not in distinct}
    respelt = {split: [(path, renamed.get(label, label)) for path, label in pairs] for split, pairs in splits.items()}
    return respelt, sorted(renamed)


def case_twins(labels: Iterable[str]) -> tuple[str, str] | None:
    """The first two labels that differ only in case. Letters such as a and A may be classes of their own."""
    spellings: dict[str, str] = {}
    pairs = ((spellings.setdefault(label.casefold(), label), label) for label in labels if len(label) > 1)
    return next(((first, label) for first, label in pairs if first != label), None)


def refuse_twin_classes(classes: Iterable[str]) -> None:
    """Not while reading, since a stored run may have such classes."""
    first: dict[str, str] = {}
    for name in classes:
        if (twin := first.setdefault(folded(name), name)) != name:
            raise TstError(f"'{twin}' and '{name}' look like one class. Spell it one way, or pass --as-is.")


def group_ids(table: Table, asked_for: str | None, labels: Column | None = None) -> dict[str, np.ndarray]:
    """For `Source.group_ids`. A digest means the same in any table, and a run can store it without naming anyone."""
    if asked_for is None:
        columns = [c for c in table.columns if group_columns([c.name.rpartition(".")[2].removesuffix("s")], None)]
        is_one_hot = labels is not None and labels not in table.columns  # Then `person` may be a class.
        columns = [c for c in columns if c is not labels and not c.is_matrix and not (is_one_hot and c.is_yes_or_no)]
        columns = [column for column in columns if not all(map(split_named, set(column.texts)))]
    else:
        columns = table.all_named([column_key(asked_for)])
    found = {}
    for column in columns:
        ids, name = map(plain_id, column.texts), letters_and_digits(column.name)
        digests = (xxhash.xxh3_64_intdigest(f"{name}={id}".encode()) if id else 0 for id in ids)
        found[column.name] = np.fromiter(digests, np.uint64)
    return found


def _ids_by_column(sources: Sequence[Source]) -> dict[str, np.ndarray]:
    """Of all splits together. Their tables may spell a column's name differently, or lack it."""
    ids = [{letters_and_digits(name): ids for name, ids in source.group_ids.items()} for source in sources]
    names = {letters_and_digits(name): name for source in sources for name in source.group_ids}
    blanks = [np.zeros(len(source.labels), np.uint64) for source in sources]
    return {
        name: np.concatenate([own.get(key, blank) for own, blank in zip(ids, blanks, strict=True)])
        for key, name in names.items()
    }


def number_groups(sources: Sequence[Source], asked_for: str | None) -> list[str]:
    """Set the `groups` of a data set's splits from their ids, and say what was found."""
    columns, lines = _ids_by_column(sources), []
    if asked_for not in (None, NO_GROUPS) and not columns:
        raise TstError(
            f"--group-column names '{asked_for}', and no table of {sources[0].name} has such a column. "
            "Add it, or pass --group-column none."
        )
    classes = np.concatenate([np.array(source.classes)[source.labels] for source in sources]) if columns else ()
    for name, ids in list(columns.items()):
        pairs = set(zip(ids.tolist(), classes, strict=True))
        repeats_labels = 1 < len(pairs) == len(set(classes)) == len(np.unique(ids))
        if repeats_labels and asked_for:
            raise TstError(f"--group-column names {name}, which only repeats the labels. Name another column, or none.")
        if repeats_labels:
            lines.append(f"The column {name} only repeats the labels, so it is not taken for groups.")
        if repeats_labels or not ids.any():
            del columns[name]
    kept = set(map(letters_and_digits, columns))
    for source in sources:
        source.group_ids = {name: ids for name, ids in source.group_ids.items() if letters_and_digits(name) in kept}
    if columns:
        groups = merged(*(np.where(ids > 0, ids, np.arange(len(ids), dtype=np.uint64)) for ids in columns.values()))
        for source, own in zip(sources, np.split(groups, np.cumsum([len(s.labels) for s in sources])), strict=False):
            source.groups = own
        blank = np.sum(~np.any([*columns.values()], axis=0))
        alone = f", with one for each of the {blank:,} images without an id" if blank else ""
        lines.append(
            f"The images are in {groups.max() + 1:,} groups by {some(list(columns))}{alone}. "
            "--group-column names another column, or none."
        )
    return list(map(Description, lines))


def refuse_few_groups(sources: Iterable[Source], asked_for: str | None) -> None:
    """Taking a doubtful column would leave next to nothing to split, and passing it over might break a promise."""
    for name, ids in _ids_by_column(list(dict.fromkeys(sources))).items():
        if asked_for is None and (count := len(np.unique(ids[ids > 0]))) <= FEW_GROUPS and count < np.sum(ids > 0):
            raise TstError(
                f"The column {name} is named like one of patients or other groups, but has only {count} different "
                f"ids. If its images do belong together, pass --group-column '{name}'. If not, name another column, "
                "or pass --group-column none."
            )
