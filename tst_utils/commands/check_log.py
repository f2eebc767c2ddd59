"""A log of answers as the new data of a check, with any labels that came later."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PureWindowsPath
from typing import NamedTuple

import numpy as np

from tst_utils.config.commands import CheckConfig
from tst_utils.console import Notes, say
from tst_utils.data.classes import number_classes
from tst_utils.data.columns import Table, as_written
from tst_utils.data.groups import NO_GROUPS, merged
from tst_utils.data.images import BLOCK_IMAGES
from tst_utils.data.labelled_data import group_ids
from tst_utils.data.labels import label_columns, labels_in, missing_labels
from tst_utils.data.tables import read_table
from tst_utils.data.vocabulary import PATH_COLUMNS
from tst_utils.errors import TstError, some
from tst_utils.evaluation.monitor import UNLABELLED, Batch, NewData, labels_among
from tst_utils.serving.log import Log, as_arrays
from tst_utils.serving.model import CalibratedModel
from tst_utils.storage.migrations import Record


class Entry(NamedTuple):
    """What a table of labels can know a record by."""

    id: str
    path: str
    fingerprint: str


def logged_answers(model: CalibratedModel, log: Log, config: CheckConfig, notes: Notes) -> NewData:
    entries, broken, others = [], [], 0
    for place, record in log.records():
        if record is None:
            broken.append(place)
        elif record.get("model") == model.identity:
            entries.append(Entry(*(as_written(record.get(name)) for name in Entry._fields)))
        else:
            others += 1
    if not entries:
        raise TstError(
            f"No record in {log.path} is from this model with these thresholds. Check it with the model that wrote it. "
            "If that had a flag such as --error-rate, `tst export --out` with the same flag stores it."
        )
    if broken:
        notes.warn(f"Leaving out {len(broken):,} lines that are not whole, such as {broken[0]}.")
    if others:
        notes.warn(f"Leaving out {others:,} records of {log.path} that are from another model or other thresholds.")
    labels, groups = np.full(len(entries), UNLABELLED), None
    if config.labels and not config.unlabelled:
        labels, groups = _later_labels(read_table(config.labels, config), entries, model, config, notes)
    elif config.group_column not in (None, NO_GROUPS):
        raise TstError("A log has no groups. Give them in the table of --labels, in which a label may be empty.")

    def batches() -> Iterator[Batch]:
        records = ((place, own) for place, own in log.records() if own and own.get("model") == model.identity)
        for start in range(0, len(entries), BLOCK_IMAGES):
            rows, block = slice(start, start + BLOCK_IMAGES), list(itertools.islice(records, BLOCK_IMAGES))
            logged = as_arrays(block, model.classes, model.thresholds)
            names = [own.path or own.id for own in entries[rows]]
            if not (config.labels or config.unlabelled):
                _refuse_corrected_labels(block, logged.output.probabilities, model.classes)
            yield Batch(logged.output, labels[rows], names.__getitem__, logged=logged)

    return NewData(len(entries), bool((labels != UNLABELLED).any()), batches(), groups=groups)


def _refuse_corrected_labels(
    records: list[tuple[str, Record]], probabilities: np.ndarray, classes: tuple[str, ...]
) -> None:
    for (place, record), own in zip(records, probabilities, strict=True):
        if (label := record.get("label")) in classes and own[classes.index(label)] < own.max():
            raise TstError(
                f"{place}: the label is not the model's own. If the labels are now the true ones, also give the file "
                "as --labels, with --label-column label. Or pass --unlabelled."
            )


def _later_labels(
    table: Table, entries: list[Entry], model: CalibratedModel, config: CheckConfig, notes: Notes
) -> tuple[np.ndarray, np.ndarray | None]:
    """Each record's label and group, from a table with a row for some of them."""
    if not (named := label_columns(table, config)):
        raise TstError(f"{table.name} has no column named label, only: {some(table.header, 12)}. Pass --label-column.")
    written = labels_in(column := named[0])
    missing = missing_labels(written, [name.lower() for name in model.classes])
    row_of, label_of = np.full(len(entries), -1), dict[int, str]()
    for row, records in enumerate(_records_of_rows(table, entries, config, notes)):
        row_of[records] = row
        for record in () if written[row] in missing else records:
            if (earlier := label_of.setdefault(record, written[row])) != written[row]:
                raise column.error(row, f"this image is '{written[row]}' here, and '{earlier}' in an earlier row")

    labels = np.full(len(entries), UNLABELLED)
    if label_of:
        labels[list(label_of)] = labels_among(model.classes, *number_classes(list(label_of.values())), notes, True)
    say(f"{table.name} labels {np.sum(labels != UNLABELLED):,} of the {len(entries):,} records.")

    columns = group_ids(table, config.group_column, column)
    if config.group_column not in (None, NO_GROUPS) and not columns:
        raise TstError(f"--group-column names '{config.group_column}', and {table.name} has no such column.")
    alone = np.arange(len(entries), dtype=np.uint64)
    groupings = [np.where((row_of >= 0) & (own[row_of] > 0), own[row_of], alone) for own in columns.values()]
    return labels, merged(*groupings) if groupings else None


def _records_of_rows(table: Table, entries: list[Entry], config: CheckConfig, notes: Notes) -> list[list[int]]:
    """The records that each row names: by their id, or else by their path or their file's name."""
    by_key = defaultdict(list)
    for record, entry in enumerate(entries):
        for key in filter(None, {entry.id, entry.path, PureWindowsPath(entry.path).name}):  # It knows both slashes.
            by_key[key].append(record)
    columns = table.all_named(["id", *PATH_COLUMNS])
    if config.path_column:
        columns = table.chosen(config.path_column, "--path-column")
    if (column := next((own for own in columns if not by_key.keys().isdisjoint(own.texts)), None)) is None:
        raise TstError(
            f"No row of {table.name} names a record of the log. It needs a column `id` with the records' ids, "
            "or `path` with their paths. --path-column names another."
        )
    found = [by_key.get(key, []) for key in column.texts]
    for row, records in enumerate(found):
        if len({entries[record].fingerprint for record in records}) > 1:
            raise column.error(row, f"'{column.texts[row]}' names several different images in the log. Give their ids")
    if unknown := sum(not records for records in found):
        notes.warn(f"{unknown:,} rows of {table.name} name no record of the log, and are left out.")
    # Only the first of identical images counts, so it needs a label that a later request for it has got.
    first = {entry.fingerprint: record for record, entry in reversed(list(enumerate(entries)))}
    return [records and [*records, first[entries[records[0]].fingerprint]] for records in found]
