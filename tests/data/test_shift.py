import hashlib
import io
import os
import tarfile
import time
from dataclasses import replace

import numpy as np
import pytest
from helpers import contents, loopback_server, random_images, results, run_tst
from layouts import write_torchvision_layout

from tst_utils import TstError, __version__
from tst_utils.config.names import OFFICIAL, corruption_names
from tst_utils.data.download import download, unpack_folder
from tst_utils.data.shift import BENCHMARKS, official_sets
from tst_utils.data.splits import DataAccess
from tst_utils.storage.cache import prune

PAYLOAD = np.random.default_rng(0).bytes(500_000)
MD5 = hashlib.md5(PAYLOAD).hexdigest()


def write_benchmark(root):
    (folder := root / "CIFAR-10-C").mkdir(parents=True)
    np.save(folder / "labels.npy", np.tile(np.arange(10, dtype=np.uint8), 5))
    for seed, name in enumerate(OFFICIAL):
        np.save(folder / f"{name}.npy", random_images(50, seed=seed))
    return folder


def serving(payload, requests, most=None, ranges=True):
    def respond(request):
        requests.append(request.headers.get("Range"))
        start = int(requests[-1].removeprefix("bytes=").rstrip("-")) if ranges and requests[-1] else 0
        return 206 if start else 200, {"Content-Length": len(payload) - start}, payload[start:][:most]

    return loopback_server(respond)


def test_corruption_lists_are_the_papers():
    sizes = [
        len(corruption_names([group], data))
        for group, data in [("paper", "cifar10"), ("paper", "cifar100"), ("standard", "cifar10"), ("all", "cifar10")]
    ]
    assert sizes == [13, 18, 15, 19]
    assert "fog" not in corruption_names(["paper"], "cifar100")


def test_severities_are_blocks_of_a_memory_mapped_file(tmp_path):
    folder = write_benchmark(tmp_path)
    sets = official_sets("cifar10", ["fog"], DataAccess(tmp_path), False)
    assert np.array_equal(sets["fog", 3].read(0, 10), np.load(folder / "fog.npy")[20:30])
    assert isinstance(sets["fog", 3].store.base, np.memmap)
    limited = official_sets("cifar10", ["fog"], DataAccess(folder, limit=4), False)["fog", 5]
    assert np.array_equal(limited.read(0, 4), np.load(folder / "fog.npy")[40 + limited.labels])


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.unlink(),
        lambda file: file.write_bytes(file.read_bytes()[:9000]),
        lambda file: np.save(file, random_images(49)),
    ],
)
def test_a_faulty_corruption_file_is_named(tmp_path, damage):
    damage(write_benchmark(tmp_path) / "snow.npy")
    with pytest.raises(TstError, match=r"snow\.npy"):
        official_sets("cifar10", ["paper"], DataAccess(tmp_path), True)


def test_the_benchmark_is_downloaded_only_on_request_and_only_once(tmp_path, monkeypatch):
    archive, requests, run = io.BytesIO(), [], tmp_path / "run"
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(write_benchmark(tmp_path / "source"), "CIFAR-10-C")
    payload, data = archive.getvalue(), write_torchvision_layout(tmp_path / "data", "cifar10")
    before = contents(data)
    run_tst(
        "train-base",
        "--model",
        "cnn",
        "--epochs",
        1,
        "--data-dir",
        data,
        "--cache-dir",
        tmp_path / "cache",
        "--out",
        run,
    )
    with serving(payload, requests) as url:
        facts = {"url": url, "size": len(payload), "md5": hashlib.md5(payload).hexdigest()}
        monkeypatch.setitem(BENCHMARKS, "cifar10", replace(BENCHMARKS["cifar10"], **facts))
        for shift, downloads in (("auto", 0), ("official", 1), ("auto", 1)):
            printed = run_tst("evaluate", run, "--ood", "none", "--resamples", 100, "--shift", shift).stdout
            assert (len(requests), "CIFAR-10-C" in printed) == (downloads, downloads)
    assert len({key[3] for key in results(run) if key[3].startswith("shift")}) == 13 * 5 + 1
    assert contents(data) == before

    (data / "CIFAR-10-C.tar").write_bytes(payload)
    assert len(official_sets("cifar10", ["all"], DataAccess(data, tmp_path / "second"), False)) == 95
    (data / "CIFAR-10-C.tar").write_bytes(payload[:-1])
    with pytest.raises(TstError, match="wrong md5"):
        official_sets("cifar10", ["all"], DataAccess(data, tmp_path / "third"), False)
    assert (data / "CIFAR-10-C.tar").exists()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_download_that_is_cut_off_resumes(tmp_path, ranges):
    requests = []
    with serving(PAYLOAD, requests, most=2**16) as url, pytest.raises(TstError, match="Run again to resume"):
        download(url, tmp_path / "file", len(PAYLOAD), MD5)
    assert not (tmp_path / "file").exists()
    with serving(PAYLOAD, requests, ranges=ranges) as url:
        download(url, tmp_path / "file", len(PAYLOAD), MD5)
    assert requests == [None, *(f"bytes={n * 2**16}-" for n in (1, 2, 3))]
    assert list(contents(tmp_path).values()) == [PAYLOAD]


def test_a_download_names_its_client_and_waits_out_a_busy_server(tmp_path):
    answers, seen = [(503, {}, b""), (429, {"Retry-After": 2}, b""), (200, {}, PAYLOAD)], []

    def respond(request):
        seen.append((request.headers["User-Agent"], time.monotonic()))
        return answers.pop(0)

    with loopback_server(respond) as url:
        download(url, tmp_path / "file", len(PAYLOAD), MD5)
    assert (tmp_path / "file").read_bytes() == PAYLOAD
    assert {client for client, _ in seen} == {f"tst-calibration/{__version__}"}
    assert seen[2][1] - seen[1][1] >= 2


def test_a_wrong_checksum_or_a_missing_file_leaves_no_download(tmp_path):
    with serving(PAYLOAD[::-1], []) as url, pytest.raises(TstError, match="wrong md5"):
        download(url, tmp_path / "file", len(PAYLOAD), MD5)
    assert not contents(tmp_path)
    with loopback_server(lambda _: (404, {}, b"gone")) as url, pytest.raises(TstError, match="404"):
        download(url, tmp_path / "file", len(PAYLOAD), MD5)
    assert not any(contents(tmp_path).values())


@pytest.mark.parametrize(("name", "kind"), [("set/../../outside", tarfile.REGTYPE), ("set/link", tarfile.SYMTYPE)])
def test_an_archive_cannot_write_outside_its_folder(tmp_path, name, kind):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, ".."
    with tarfile.open(tmp_path / "set.tar", "w") as tar:
        tar.addfile(member, io.BytesIO())
    with pytest.raises(TstError, match="was not unpacked"):
        unpack_folder(tmp_path / "set.tar", tmp_path / "cache/set")
    assert [path.name for path in tmp_path.rglob("*") if not path.is_dir()] == ["set.tar"]


def test_a_benchmark_in_use_is_not_pruned(tmp_path):
    os.utime(write_benchmark(tmp_path / "downloads"), (0, 0))
    official_sets("cifar10", ["fog"], DataAccess(cache_dir=tmp_path), False)
    assert prune(tmp_path, None, 3600) == []
