"""Calibrated models on the Hugging Face Hub: fetching hf:OWNER/NAME, and uploading a folder."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tst_utils.config.names import HUB_REPOSITORY
from tst_utils.console import say
from tst_utils.errors import NotAvailable, TstError, first_line, some
from tst_utils.libraries import require
from tst_utils.storage.files import MODEL_RECORD, files_in
from tst_utils.storage.ownership import MODEL, PARTS, REPORT

MODEL_FILES = [pattern for name in PARTS[MODEL] if name not in REPORT for pattern in (name, f"{name}/*")]
HUB_NAME = re.compile(rf"hf:({HUB_REPOSITORY})(?:@(.+))?")


@contextmanager
def _asking(action: str) -> Iterator[None]:
    require("The Hub", "huggingface_hub")
    try:
        yield
    except TstError:
        raise
    except Exception as error:  # The client's and its HTTP library's, which changes between releases.
        raise NotAvailable(
            f"Cannot {action}: {first_line(error)}. Check the name and the network, and log in with `hf auth login`."
        ) from error


def fetched(name: str) -> Path | None:
    """The folder in the Hub's cache with the calibrated model hf:OWNER/NAME[@REVISION]. None if it is no such model."""
    if not (match := HUB_NAME.fullmatch(name)):
        return None
    if (folder := Path(match[1])).exists():  # As in transformers, a folder wins over the Hub.
        return folder if (folder / MODEL_RECORD).exists() else None
    with _asking(f"fetch {name}"):
        from huggingface_hub import snapshot_download

        # The record first, since another model's weights have the same names as ours.
        folder = Path(snapshot_download(match[1], revision=match[2], allow_patterns=[MODEL_RECORD]))
        if not (folder / MODEL_RECORD).exists():
            return None
        say(f"Using {match[1]} at the commit {folder.name[:12]}.")
        return Path(snapshot_download(match[1], revision=folder.name, allow_patterns=MODEL_FILES))


def located(place: Path) -> Path:
    """A model's folder or file on this machine, fetched if it is named as on the Hub."""
    if not (name := place.as_posix()).startswith("hf:") or place.exists():
        return place
    if not (folder := fetched(name)):
        where = "a folder here" if Path(name[3:]).exists() else "a repository, as hf:OWNER/NAME"
        raise TstError(f"{name} is taken for {where}, and is no calibrated model. `tst calibrate` makes one.")
    return folder


def upload(folder: Path, repository: str, public: bool, overwrite: bool) -> str:
    """Put the folder's files in the repository in one commit, in place of an earlier model's. Returns its address."""
    with _asking(f"push to {repository}"):
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
        from huggingface_hub.utils import filter_repo_objects

        hub = HfApi()
        address = hub.create_repo(repository, private=not public, exist_ok=True)
        found = hub.model_info(repository)
        if bool(found.private) == public:  # Creating it leaves an existing one as it is.
            state, remedy = ("private", "Drop") if found.private else ("public", "Pass")
            raise TstError(f"{repository} exists and is {state}. {remedy} --public, or choose another name.")
        earlier = {file.rfilename for file in found.siblings or ()} - {".gitattributes"}
        if earlier and MODEL_RECORD not in earlier and not overwrite:
            raise TstError(f"{repository} holds {some(sorted(earlier))}. Choose another name, or pass --overwrite.")
        files = {file.relative_to(folder).as_posix(): file for file in files_in(folder)}
        stale = filter_repo_objects(sorted(earlier - files.keys()), allow_patterns=MODEL_FILES)
        changes: list[Any] = [*map(CommitOperationDelete, stale), *map(CommitOperationAdd, files, files.values())]
        hub.create_commit(repository, changes, commit_message="Upload a calibrated model", parent_commit=found.sha)
    return str(address)
