"""`LabelledData`, which every reader of a user's images returns, and the ids that put those images in groups."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

from tst_utils.data.classes import number_classes, sorted_classes
from tst_utils.data.columns import Column, Table
from tst_utils.data.groups import FEW_GROUPS, NO_GROUPS, cut_like, group_columns, merged, plain_id
from tst_utils.data.images import ImageFiles, Source
from tst_utils.data.vocabulary import SPLITS, column_key, folded, letters_and_digits, split_named
from tst_utils.errors import TstError, some

LabelledFiles = list[tuple[str, str]]
"""Paths with their labels."""


class NoLabels(TstError):
    """Nothing in a folder or a table could be the labels of images."""


@dataclass
class LabelledData:
    """The splits that a reader found, and what the user should hear about them."""

    sources: dict[str, Source]
    evidence: str
    """Where the labels and the splits came from, as the end of a sentence."""
    warnings: list[str] = field(default_factory=list)
    labels_guessed: bool = False
    """Whether columns were taken for the labels although no name says so."""

    @property
    def files(self) -> set[str]:
        return {source.describe(row) for source in self.sources.values() for row in range(len(source.labels))}

    @property
    def classes(self) -> tuple[str, ...]:
        return sorted_classes({name for source in self.sources.values() for name in source.classes})

    def add(self, split: str, other: "LabelledData") -> None:
        """Take all of `other`, which has no splits of its own, for one split."""
        self.sources[split] = other.sources["train"]
        self.warnings += other.warnings
        self.labels_guessed |= other.labels_guessed

    def description(self, location: str) -> str:
        sizes = {split: len(self.sources[split].labels) for split in SPLITS if split in self.sources}
        splits = ", ".join(f"{split} {size:,}" for split, size in sizes.items())
        images = "one image" if sum(sizes.values()) == 1 else f"{sum(sizes.values()):,} images"
        if list(sizes) != ["train"]:
            images += f" ({splits})"
        classes = f"{len(self.classes):,} classes" if len(self.classes) > 1 else "one class"
        return f"{location}: {images} of {classes} ({some(self.classes, 5)}), {self.evidence}."


def file_source(name: str, files: LabelledFiles) -> Source:
    return Source(ImageFiles(name, [path for path, _ in files]), *number_classes([label for _, label in files]))


def refuse_twin_classes(classes: Iterable[str]) -> None:
    """Refuse two spellings of one class. The readers do not, since a stored run may have such classes."""
    first: dict[str, str] = {}
    for name in classes:
        if (twin := first.setdefault(folded(name), name)) != name:
            raise TstError(f"'{twin}' and '{name}' look like one class. Spell it one way, or pass --as-is.")


def group_ids(table: Table, asked_for: str | None, labels: Column | None = None) -> dict[str, np.ndarray]:
    """A table's ids, as in `Source.group_ids`. `asked_for` is the value of --group-column.

    A digest means the same in any table, and a run can store it without naming anyone.
    """
    if asked_for is None:
        columns = [column for column in table.columns if _holds_ids(column, table, labels)]
    else:
        columns = table.all_named([column_key(asked_for)])
    found = {}
    for column in columns:
        ids, name = map(plain_id, column.texts), letters_and_digits(column.name)
        digests = (xxhash.xxh3_64_intdigest(f"{name}={id}".encode()) if id else 0 for id in ids)
        found[column.name] = np.fromiter(digests, np.uint64)
    return found


def _holds_ids(column: Column, table: Table, labels: Column | None) -> bool:
    """Whether a column has a usual name for ids, and gives neither the labels nor the splits."""
    if column is labels or not group_columns([column.name.rpartition(".")[2].removesuffix("s")], None):
        return False
    is_one_hot_class = labels is not None and labels not in table.columns and column.is_yes_or_no  # Such as `person`.
    return not (column.is_matrix or is_one_hot_class or all(map(split_named, set(column.texts))))


def number_groups(sources: Sequence[Source], asked_for: str | None) -> list[str]:
    """Set the `groups` of a data set's splits from their ids, and return the lines that say what was found."""
    columns = _ids_by_column(sources)
    if asked_for not in (None, NO_GROUPS) and not columns:
        raise TstError(
            f"--group-column names '{asked_for}', and no table of {sources[0].name} has such a column. "
            "Add it, or pass --group-column none."
        )
    repeating = [name for name, ids in columns.items() if _repeats_labels(ids, sources)]
    if repeating and asked_for:
        raise TstError(
            f"--group-column names {repeating[0]}, which only repeats the labels. Name another column, or none."
        )
    lines = [f"The column {name} only repeats the labels, so it is not taken for groups." for name in repeating]
    columns = {name: ids for name, ids in columns.items() if name not in repeating and ids.any()}
    kept = set(map(letters_and_digits, columns))
    for source in sources:
        source.group_ids = {name: ids for name, ids in source.group_ids.items() if letters_and_digits(name) in kept}
    if not columns:
        return lines

    groups = merged(*(np.where(ids > 0, ids, np.arange(len(ids), dtype=np.uint64)) for ids in columns.values()))
    for source, own in zip(sources, cut_like(groups, [source.labels for source in sources]), strict=True):
        source.groups = own
    blank = np.sum(~np.any([*columns.values()], axis=0))
    alone = f", with one for each of the {blank:,} images without an id" if blank else ""
    found = f"The images are in {groups.max() + 1:,} groups by {some(list(columns))}{alone}."
    return [*lines, f"{found} --group-column names another column, or none."]


def _ids_by_column(sources: Sequence[Source]) -> dict[str, np.ndarray]:
    """The ids of all splits together. Their tables may spell a column's name differently, or lack it."""
    of_splits = [{letters_and_digits(name): ids for name, ids in source.group_ids.items()} for source in sources]
    names = {letters_and_digits(name): name for source in sources for name in source.group_ids}
    blanks = [np.zeros(len(source.labels), np.uint64) for source in sources]
    return {
        name: np.concatenate([ids.get(key, blank) for ids, blank in zip(of_splits, blanks, strict=True)])
        for key, name in names.items()
    }


def _repeats_labels(ids: np.ndarray, sources: Sequence[Source]) -> bool:
    classes = np.concatenate([np.array(source.classes)[source.labels] for source in sources])
    pairs = set(zip(ids.tolist(), classes, strict=True))
    return 1 < len(pairs) == len(set(classes)) == len(np.unique(ids))


def refuse_few_groups(sources: Iterable[Source], asked_for: str | None) -> None:
    """Refuse a column of few ids that no flag named. Using it leaves little to split; not using it risks a promise."""
    for name, ids in _ids_by_column(list(dict.fromkeys(sources))).items():
        if asked_for is None and (count := len(np.unique(ids[ids > 0]))) <= FEW_GROUPS and count < np.sum(ids > 0):
            raise TstError(
                f"The column {name} is named like one of patients or other groups, but has only {count} different "
                f"ids. If its images do belong together, pass --group-column '{name}'. If not, name another column, "
                "or pass --group-column none."
            )
