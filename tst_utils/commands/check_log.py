"""A log of answers as the new data of a check, with any labels that came later."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PureWindowsPath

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


def logged_answers(model: CalibratedModel, log: Log, config: CheckConfig, notes: Notes) -> NewData:
    ids, paths, broken, others = [], [], [], 0
    for place, record in log.records():
        if record is None:
            broken.append(place)
        elif record.get("model") == model.identity:
            ids.append(as_written(record.get("id")))
            paths.append(as_written(record.get("path")))
        else:
            others += 1
    if not ids:
        raise TstError(
            f"No record in {log.path} is from this model with these thresholds. Check it with the model that wrote it. "
            "If that had a flag such as --error-rate, `tst export --out` with the same flag stores it."
        )
    if broken:
        notes.warn(f"Leaving out {len(broken):,} lines that are not whole, such as {broken[0]}.")
    if others:
        notes.warn(f"Leaving out {others:,} records of {log.path} that are from another model or other thresholds.")
    labels, groups = np.full(len(ids), UNLABELLED), None
    if config.labels and not config.unlabelled:
        labels, groups = _later_labels(read_table(config.labels, config), ids, paths, model, config, notes)
    elif config.group_column not in (None, NO_GROUPS):
        raise TstError("A log has no groups. Give them in the table of --labels, in which a label may be empty.")

    def batches() -> Iterator[Batch]:
        records = ((place, own) for place, own in log.records() if own and own.get("model") == model.identity)
        for start in range(0, len(ids), BLOCK_IMAGES):
            rows = slice(start, start + BLOCK_IMAGES)
            logged = as_arrays(list(itertools.islice(records, BLOCK_IMAGES)), model.classes)
            names = [path or id for path, id in zip(paths[rows], ids[rows], strict=True)]
            yield Batch(logged.output, labels[rows], names.__getitem__, logged=logged)

    return NewData(len(ids), bool((labels != UNLABELLED).any()), batches(), groups=groups)


def _later_labels(
    table: Table, ids: list[str], paths: list[str], model: CalibratedModel, config: CheckConfig, notes: Notes
) -> tuple[np.ndarray, np.ndarray | None]:
    """Each record's label and group, from a table with a row for some of them."""
    if not (named := label_columns(table, config)):
        raise TstError(f"{table.name} has no column named label, only: {some(table.header, 12)}. Pass --label-column.")
    written = labels_in(column := named[0])
    missing, row_of = missing_labels(written, [name.lower() for name in model.classes]), np.full(len(ids), -1)
    for row, records in enumerate(_records_of_rows(table, ids, paths, config, notes)):
        for record in records:
            earlier = written[row_of[record]] if row_of[record] >= 0 else ""
            if len({earlier, written[row]} - missing - {""}) > 1:
                raise column.error(row, f"this image is '{written[row]}' here, and '{earlier}' in an earlier row")
            row_of[record] = row if earlier in ("", *missing) else row_of[record]

    labels = np.full(len(ids), UNLABELLED)
    if given := [record for record, row in enumerate(row_of) if row >= 0 and written[row] not in missing]:
        labels[given] = labels_among(model.classes, *number_classes([written[row] for row in row_of[given]]), notes)
    say(f"{table.name} labels {np.sum(labels != UNLABELLED):,} of the {len(ids):,} records.")

    columns = group_ids(table, config.group_column, column)
    if config.group_column not in (None, NO_GROUPS) and not columns:
        raise TstError(f"--group-column names '{config.group_column}', and {table.name} has no such column.")
    alone = np.arange(len(ids), dtype=np.uint64)
    groupings = [np.where((row_of >= 0) & (own[row_of] > 0), own[row_of], alone) for own in columns.values()]
    return labels, merged(*groupings) if groupings else None


def _records_of_rows(
    table: Table, ids: list[str], paths: list[str], config: CheckConfig, notes: Notes
) -> list[list[int]]:
    """The records that each row names: by their id, by their path, or by a file's name that only one path has."""
    by_key, by_name = defaultdict(list), defaultdict(set)
    for record, (id, path) in enumerate(zip(ids, paths, strict=True)):
        for key in filter(None, {id, path}):
            by_key[key].append(record)
        by_name[PureWindowsPath(path).name].add(path)  # It knows both kinds of slash.
    for name, (path, *rivals) in by_name.items():
        if path and not rivals:
            by_key.setdefault(name, by_key[path])
    keys = (
        table.chosen(config.path_column, "--path-column")
        if config.path_column
        else table.all_named(["id", *PATH_COLUMNS])
    )
    found = max(
        ([by_key.get(key, []) for key in own.texts] for own in keys), key=lambda own: sum(map(bool, own)), default=[]
    )
    if not any(found):
        raise TstError(
            f"No row of {table.name} names a record of the log. It needs a column `id` with the records' ids, "
            "or `path` with their paths. --path-column names another."
        )
    if unknown := len(found) - sum(map(bool, found)):
        notes.warn(f"{unknown:,} rows of {table.name} name no record of the log, and are left out.")
    return found
