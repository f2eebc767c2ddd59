"""Damaged tables and random folders end in an answer or a TstError, soon. `make fuzz` goes on for ten minutes."""

import faulthandler
import itertools
import os
import shutil
import time

import numpy as np
import pytest
import safetensors.numpy
from helpers import call_tst, encode, random_images, write_images
from prediction_forms import draw, random_predictions, write_table

from tst_utils import TstError
from tst_utils.config.inputs import DataSettings
from tst_utils.data.preprocessing import Geometry
from tst_utils.data.splits import DatasetLoader

SECONDS = float(os.environ.get("TST_FUZZ_SECONDS", "0"))
FIRST_SEED = int(os.environ.get("TST_FUZZ_SEED", "0"))
HANG_SECONDS = 120
CELLS = [
    *("", " ", "NA", "nan", "inf", "-inf", "-1", "-100", "0", "1", "1e999", "9" * 30, "0,5", "50%", "true", "²", "é"),
    *("[]", "[[1]]", "[1, 2", "['a', 'b']", "{}", "null", "a|b", "~x", "..", "/", "x" * 300, "\0", "\n", "\r", '"'),
    *(",", ";", "\t", "label", "path", "split", "train", "pred", "confidence", "logits", "p0", "p_cat", "a.png"),
]
FOLDERS = ["train", "Test", "val", "training_set", "images", "masks", "cat", "Cat", "dog", "fold1", "unlabelled", "1"]
FILES = ["a.png", "b.png", "a_mask.png", "c", "d.JPG", "e.txt", "metadata.csv", "train.csv", "f.parquet", "\udce9.png"]
SCORE_FLAGS = [
    *([], [], [], [], ["--skip-unlabelled"], ["--positive-class", "1"], ["--label-column", "*l*"]),
    *(["--score-columns", "*"], ["--class-names", "bird", "cat"], ["--kind", "probs"], ["--encoding", "utf-16"]),
]
DATA_FLAGS = [
    *({}, {}, {}, {"as_is": True}, {"skip_masks": True, "skip_unlabelled": True}, {"class_level": 2}),
    *({"split_column": "none"}, {"images": "images"}, {"label_column": "*"}),
]


def pick(random, options):
    return options[random.integers(len(options))]


def damage(path, random):
    content = path.read_bytes()
    for _ in range(random.integers(4)):
        start = random.integers(min(len(content), pick(random, [80, 10**9])) + 1)
        end = start + pick(random, [0, 1, 5, 40, len(content)])
        new = pick(random, [b"", random.bytes(1), content[start:end] * 2, *[pick(random, CELLS).encode()] * 3])
        content = content[:start] + new + content[end:]
    path.write_bytes(content)
    return path


def odd_table(folder, random, columns):
    """A whole file, with some odd headers, cells and columns."""
    columns = {name: np.asarray(cells).tolist() for name, cells in columns.items()}
    for _ in range(random.integers(4)):
        name, cell, rows = pick(random, list(columns)), pick(random, CELLS), len(next(iter(columns.values())))
        if random.random() < 0.4:
            columns[cell] = columns.pop(name)
        elif random.random() < 0.5:
            columns[name] = [cell if random.random() < 0.2 else str(old) for old in columns[name]]
        else:
            columns[pick(random, [name, cell])] = odd_array(random, rows)
    path = folder / pick(random, ["t.csv", "t.txt", "t.parquet", "t.jsonl", "t.json", "t.csv.gz"])
    return write_table(path, columns, pick(random, ",; \t"))


def odd_array(random, rows):
    shape = (rows, *pick(random, [(), (), (0,), (1,), (3,), (1, 3), (2, 2)]))
    values = random.choice(pick(random, [[0, 1], [-1, 0, 1, 2], [0.5, np.nan, np.inf, 1e300], [0.2, 0.7]]), shape)
    return values.astype(pick(random, [values.dtype, bool, str]))


def odd_arrays(folder, random):
    logits, _, labels = draw(3, 30)
    arrays = {"logits": logits, "labels": labels}
    for _ in range(random.integers(3)):
        name = pick(random, ["logits", "labels", "probs", "classes", "paths", "pred", "arr_0"])
        arrays[name] = odd_array(random, pick(random, [30, 30, 3, 1, 0]))
    if random.random() < 0.7 or any(values.dtype.kind == "U" for values in arrays.values()):
        np.savez(path := folder / "p.npz", **arrays)
    else:
        safetensors.numpy.save_file(arrays, path := folder / "p.safetensors")
    return path


def fuzz_predictions(folder, random):
    _, probs, labels = draw(2, pick(random, [1, 2, 30]))
    kind = random.integers(3)
    if kind == 0:
        path = random_predictions(folder, random.integers(1 << 30))[0]
    elif kind == 1:
        path = odd_table(folder, random, {"p0": probs[:, 0], "p1": probs[:, 1], "label": labels})
    else:
        path = odd_arrays(folder, random)
    path = damage(path, random) if kind == 0 or random.random() < 0.3 else path
    status = call_tst("score", path, "--json", *pick(random, SCORE_FLAGS)).returncode
    assert status in (0, 2)
    return status == 0


def random_folder(folder, random):
    levels = [random.choice(FOLDERS, random.integers(1, 4)) for _ in range(random.integers(4))]
    for parts in itertools.product(*levels):
        place = folder.joinpath(*parts[: pick(random, [9, 9, 9, 9, 1])])
        place.mkdir(parents=True, exist_ok=True)
        for name in random.choice(FILES, random.integers(4)):
            table = b"file_name,label\na.png,cat\nb.png,dog\n"
            (place / name).write_bytes(table if name.endswith(".csv") else encode(random_images(1, 4)[0]))
            if random.random() < 0.1:
                damage(place / name, random)
        if random.random() < 0.05 and not (place / "link").is_symlink():
            (place / "link").symlink_to(pick(random, [folder, "missing", "link"]))
    return folder


def fuzz_data(folder, random):
    (root := folder / "data").mkdir()
    if random.random() < 0.5:
        path = random_folder(root, random)
    else:
        paths = [f"images/{number}.png" for number in range(6)]
        columns = {"path": paths, "label": ["cat", "dog"] * 3, "split": ["train", "train", "test"] * 2}
        path = odd_table(write_images(root, *paths), random, columns)
        path = damage(path, random) if random.random() < 0.5 else pick(random, [path, root])
    if path.is_dir() and random.random() < 0.2:
        shutil.make_archive(folder / "data", "tar", root)
        path = damage(folder / "data.tar", random)
    loader = DatasetLoader(cache_dir=folder / "cache", layout=DataSettings(**pick(random, DATA_FLAGS)))
    try:
        for source in loader.sources(str(path)).values():
            source.load(np.arange(len(source.labels)), Geometry((4, 4)), loader.cache)
    except TstError:
        return False
    return True


@pytest.mark.parametrize("fuzz", [fuzz_predictions, fuzz_data])
def test_no_input_ends_in_a_traceback_or_a_hang(tmp_path, fuzz):
    deadline, were_read = time.monotonic() + SECONDS, []
    while len(were_read) < 100 or time.monotonic() < deadline:
        seed = FIRST_SEED + len(were_read)
        (folder := tmp_path / f"seed-{seed}").mkdir()  # It stays if its trial fails.
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=2)
        try:
            were_read.append(fuzz(folder, np.random.default_rng(seed)))
        finally:
            faulthandler.cancel_dump_traceback_later()
        shutil.rmtree(folder)
    if SECONDS:
        print(f"{len(were_read):,} inputs, of which {sum(were_read):,} were read")
    assert 0.1 < np.mean(were_read) < 0.9
