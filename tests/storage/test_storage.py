import errno
import os
import time

import numpy as np
import psutil
import pytest
from helpers import contents, run_tst

from tst_utils import TstError
from tst_utils.storage.arrays import map_array
from tst_utils.storage.files import atomic_path, derive_seed
from tst_utils.storage.formats import Format
from tst_utils.storage.migrations import Migration

OLDER, OLD, NEW = (f"{digit * 32}.npy" for digit in "012")


@pytest.mark.parametrize("is_folder", [False, True])
def test_a_failed_write_leaves_the_old_content_and_no_litter(tmp_path, is_folder):
    def write(text, fail):
        with atomic_path(tmp_path / "target") as scratch:
            if is_folder:
                scratch.mkdir()
            (scratch / text if is_folder else scratch).write_text(text)
            if fail:
                raise OSError(errno.ENOSPC, "No space left on device")

    write("old", False)
    with pytest.raises(OSError, match="target"):
        write("new", True)
    assert list(contents(tmp_path).values()) == [b"old"]
    write("new", False)
    assert list(contents(tmp_path).values()) == [b"new"]
    assert [path.name for path in tmp_path.iterdir()] == ["target"]


def test_a_record_is_migrated_through_each_later_version_and_a_newer_one_is_refused(tmp_path):
    path = tmp_path / "record.yaml"
    steps = [Migration(lambda record, step=step: {"steps": [*record["steps"], step]}) for step in (2, 3)]
    first, second, third = (Format("kind", tuple(steps[:count])) for count in range(3))
    first.write(path, {"steps": []})
    assert [kind.read(path)["steps"] for kind in (first, second, third)] == [[], [2], [2, 3]]
    second.write(path, {"steps": []})
    assert third.read(path) == {"steps": [3]}
    with pytest.raises(TstError, match=r"format version 2, from a newer release.*Upgrade"):
        first.read(path)
    with pytest.raises(TstError, match="not in the format 'other'"):
        Format("other").read(path)
    path.write_text("format: kind\nformat_version: 0")
    with pytest.raises(TstError, match="damaged"):
        third.read(path)


def test_derived_seeds_keep_their_parts_apart():
    assert len({derive_seed(1, 23), derive_seed(12, 3), derive_seed("1", 23), derive_seed(23, 1)}) == 4


def test_the_cache_is_shown_and_pruned_by_last_use(tmp_path):
    (tmp_path / "features").mkdir()
    for name, days in {OLD: 30, OLDER: 60, NEW: 0, "mine.npy": 90, ".busy.partial": 0}.items():
        (tmp_path / "features" / name).write_bytes(bytes(1_000_000))
        os.utime(tmp_path / "features" / name, (time.time() - days * 86400,) * 2)

    def left(*flags):
        run_tst("cache", "--cache-dir", tmp_path, *flags)
        return {path.name for path in (tmp_path / "features").iterdir()} - {"mine.npy", ".busy.partial"}

    assert "3.0 MB  in 3 entries" in run_tst("cache", "--cache-dir", tmp_path).stdout
    assert left("--max-gb", 0.002) == {OLD, NEW}
    assert left("--unused-days", 7) == {NEW}
    assert left("--max-gb", 0) == set()
    assert len(list((tmp_path / "features").iterdir())) == 2


def test_an_array_larger_than_memory_can_be_mapped(tmp_path):
    rows = 4 * psutil.virtual_memory().total // 1024
    np.lib.format.open_memmap(tmp_path / "sparse.npy", "w+", np.uint8, (rows, 1024))
    assert map_array(tmp_path / "sparse.npy")[rows - 1].sum() == 0
