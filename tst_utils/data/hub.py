"""A user's data set on the Hub, named `OWNER/NAME` or `OWNER/NAME:CONFIGURATION`."""

import errno
import json
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.config.inputs import DataSettings
from tst_utils.console import warn
from tst_utils.data.download import retrying_hub_requests
from tst_utils.data.image_tables import BATCH_ROWS, ImageColumn, encoded_rows, image_column, is_small
from tst_utils.data.listing import Listing
from tst_utils.data.pixels import Encoded
from tst_utils.data.vocabulary import LABEL_COLUMNS, SPLIT_NAMES
from tst_utils.errors import NotAvailable, TstError, first_line, reading, some
from tst_utils.parallel import Processes
from tst_utils.storage.cache import files_digest, mark_used
from tst_utils.storage.files import digest, write_atomically

# A WebDataset's columns are the extensions of its files.
WEBDATASET_IMAGES = ("jpg", "jpeg", "png", "webp", "tif", "tiff", "bmp", "ppm")
WEBDATASET_LABELS = ("cls", "cls2", "json.label", "json.cls", "json.class")

ArrowFiles = dict[str, list[str]]
"""Where `datasets` keeps each split, by the split's name on the Hub."""


class HubImages(ImageColumn):
    def __init__(self, name: str, files: list[str], settings: DataSettings) -> None:
        import datasets

        self._files = [Path(file) for file in files]
        with reading(name, f"Remove {self._files[0].parent}, and it is fetched again."):
            dataset = datasets.concatenate_datasets([datasets.Dataset.from_file(file) for file in files])
        column = image_column(name, dataset.column_names, settings, WEBDATASET_IMAGES)
        self._images = dataset.data.table.select([column])
        others = dataset.data.table.drop_columns([column]).flatten()  # A field of the JSON becomes `json.FIELD`.
        others = others.select([field.name for field in others.schema if is_small(field)])
        labels = [name for name in WEBDATASET_LABELS if name in others.column_names]
        if labels and not {name.lower() for name in others.column_names} & set(LABEL_COLUMNS):
            others = others.rename_columns({labels[0]: "label"})
        super().__init__(name, others, {name: getattr(kind, "names", None) for name, kind in dataset.features.items()})

    def encoded(self, rows: np.ndarray) -> Iterable[Encoded]:
        return encoded_rows((batch.column(0) for batch in self._images.to_batches(BATCH_ROWS)), rows)

    def content_digest(self, rows: np.ndarray, cache: Path) -> str:
        return digest(files_digest(self._files, cache), rows.data)


def _builder(hub_id: str, configuration: str | None) -> Any:
    import datasets

    try:
        return datasets.load_dataset_builder(hub_id, configuration)
    except ValueError as error:
        if not str(error).startswith(("Config name is missing", "BuilderConfig")):
            raise
        known = [f"{hub_id}:{name}" for name in datasets.get_dataset_config_names(hub_id)]
        raise TstError(f"Name one of the configurations of {hub_id}: {some(known, 12)}.") from error


def _fetch(location: str, wanted: Collection[str]) -> ArrowFiles | None:
    """None if the Hub cannot be reached, and `datasets` has some earlier copy."""
    import datasets

    hub_id, _, configuration = location.partition(":")
    listed = _builder(hub_id, configuration or None).config.data_files
    if not listed:
        return None
    if others := [str(name) for name in listed if str(name).lower() not in SPLIT_NAMES]:
        if len(others) == len(listed):
            raise TstError(f"{location} has no split named train, val or test, only {some(others)}.")
        warn(f"Leaving out {some(others)} of {location}: not train, val or test.")
    files = {str(name): list(urls) for name, urls in listed.items() if SPLIT_NAMES.get(str(name).lower()) in wanted}
    if not files:
        return {}
    # Asked for by `split`, the others would be fetched too. The card's list of splits then no longer applies.
    return _arrow_files(
        datasets.load_dataset(hub_id, configuration or None, data_files=files, verification_mode="no_checks")
    )


def _arrow_files(loaded: Any) -> ArrowFiles:
    return {str(name): [file["filename"] for file in dataset.cache_files] for name, dataset in loaded.items()}


def _fetched_earlier(note: Path) -> ArrowFiles | None:
    if not note.exists():
        return None
    mark_used(note)
    with reading(note, "Remove it."):
        files = json.loads(note.read_text())
        return files if all(Path(file).exists() for of_split in files.values() for file in of_split) else None


def _files_of(location: str, wanted: Collection[str], cache: Path, processes: Processes) -> ArrowFiles:
    """The first process asks the Hub, and leaves a note of the outcome for the others and for use offline."""
    import datasets

    note = cache / "downloads" / f"{digest(location, sorted(wanted))}.json"
    earlier = _fetched_earlier(note)
    if earlier is not None and not processes.is_main:
        return earlier
    try:
        with retrying_hub_requests():
            files = _fetch(location, wanted)
            if files is None and earlier is None:
                return _arrow_files(datasets.load_dataset(*location.split(":")))
    except Exception as error:
        is_mistake = isinstance(error, TstError) and not isinstance(error, NotAvailable)
        if is_mistake or (isinstance(error, OSError) and error.errno == errno.ENOSPC):
            raise
        if earlier is None:
            raise NotAvailable(
                f"Cannot load '{location}' from the Hub ({first_line(error)}), and no folder has that name. "
                "Check the id, or download its parquet files and give their folder."
            ) from error
        files = None
    if files is None:
        assert earlier is not None
        warn(f"The Hub did not give {location}, so the copy that was fetched earlier is used.")
        return earlier
    write_atomically(note, json.dumps(files))
    return files


def hub_listing(
    location: str, wanted: Collection[str], cache: Path, processes: Processes, settings: DataSettings
) -> Listing:
    """Those of the `wanted` splits that the data set has with labels. No other split is fetched."""
    whole = Listing({}, "from the Hub")
    fetched = _files_of(location, wanted, cache, processes)
    for name, files in fetched.items():
        if (split := SPLIT_NAMES.get(name.lower(), "")) not in wanted:
            continue
        is_all = len(fetched) == 1 and len(wanted) > 1 and split == "train"  # Then a column may have the splits.
        try:
            listing = HubImages(f"{location} ({name})", files, settings).listing(settings, is_one_split=not is_all)
        except TstError as error:
            if split == "train":
                raise TstError(f"Cannot use the '{name}' split of {location}: {error}") from error
            warn(f"Leaving out the '{name}' split of {location}: {error}")
            continue
        if is_all:
            return listing
        whole.add(split, listing)
    return whole
