"""Users' labelled images, wherever they are: folders, archives, tables, parquet files, arrays and Hub ids."""

from pathlib import Path

from tst_utils.config.input_settings import DataSettings
from tst_utils.config.names import printable
from tst_utils.data.archives import is_archive, unpacked_folder
from tst_utils.data.array_files import ARRAY_SUFFIXES
from tst_utils.data.class_matching import respelt
from tst_utils.data.data_folder import folder_listing, has_metadata
from tst_utils.data.hub import hub_listing
from tst_utils.data.image_arrays import array_listing
from tst_utils.data.image_files import image_files
from tst_utils.data.image_tables import table_listing
from tst_utils.data.images import Source
from tst_utils.data.listing import Listing, file_source
from tst_utils.data.parquet import holds_images, parquet_listing
from tst_utils.data.vocabulary import SPLITS
from tst_utils.errors import NotAvailable, TstError
from tst_utils.system.console import Description, say, warn
from tst_utils.system.processes import ALONE, Processes

NO_FLAGS = DataSettings()


def _of_archive(archive: Path, settings: DataSettings, cache: Path) -> Listing:
    """Messages name the archive, and not the cache."""
    folder = unpacked_folder(archive, cache)
    names = str(folder), str(archive)
    try:
        listing = folder_listing(folder, settings)
    except TstError as error:
        raise TstError(str(error).replace(*names)) from error
    for source in listing.sources.values():
        source.shown_as = names
    return Listing(
        listing.sources, listing.evidence.replace(*names), [line.replace(*names) for line in listing.warnings]
    )


def list_data(path: Path, settings: DataSettings, cache: Path) -> Listing:
    """Of a folder or a file."""
    if is_archive(path):
        return _of_archive(path, settings, cache)
    if path.is_dir():
        return folder_listing(path, settings)
    if path.suffix.lower() == ".parquet" and holds_images(path, settings):
        return parquet_listing([path], settings)
    return (array_listing if path.suffix.lower() in ARRAY_SUFFIXES else table_listing)(path, settings)


def user_sources(
    location: str, cache: Path, processes: Processes = ALONE, settings: DataSettings = NO_FLAGS, quiet: bool = False
) -> dict[str, Source]:
    """The splits that the user's data has, by the names train, val and test. It says how it has read them."""
    path = Path(location)
    if path.is_dir() or path.is_file():
        listing = list_data(path, settings, cache)
    elif path.is_absolute():
        raise NotAvailable(f"{path} does not exist. If the data has moved, give its new place with --data-dir.")
    else:
        listing = hub_listing(location, SPLITS, cache, processes, settings)
    if not listing.sources:
        raise TstError(f"{location} has no split with images and labels.")
    if all(source.classes[25:28] == ("couch", "cra", "crocodile") for source in listing.sources.values()):
        listing.warnings.append("The class 'cra' is read as 'crab', which the Hub's CIFAR-100 misspells.")
        for source in listing.sources.values():
            source.classes = respelt(source.classes)
    description, warnings = printable(listing.description(location)), list(map(printable, listing.warnings))
    if not quiet:
        say(description)
        for warning in warnings:
            warn(warning)
    for source in listing.sources.values():
        source.notes = (Description(description), *warnings)
    return listing.sources


def is_flat_folder(location: str) -> bool:
    """Whether it holds images, and neither class folders nor a table of their labels."""
    path = Path(location)
    files = image_files(path) if path.is_dir() else []
    return bool(files) and all(file.parent == path for file in files) and not has_metadata(path)


def unlabelled_source(location: str, cache: Path, processes: Processes = ALONE) -> Source:
    """Images for OOD detection: every image in a folder or an archive, or the last split of any other data."""
    path = Path(location)
    folder = unpacked_folder(path, cache) if is_archive(path) else path
    if folder.is_dir() and (files := image_files(folder)):
        return file_source(location, [(str(file), "unknown") for file in files])
    as_is = DataSettings(as_is=True)  # Its labels are not used, so none is a fault.
    on_disk = user_sources(location, cache, processes, as_is) if path.is_absolute() or path.exists() else None
    for split in reversed(SPLITS):
        if split in (sources := on_disk or hub_listing(location, [split], cache, processes, as_is).sources):
            return sources[split]
    raise TstError(f"{location} has no split with images and labels.")
