"""CIFAR-10-C: reading it, and downloading it from a server on loopback."""

import hashlib
import io
import os
import tarfile
from dataclasses import replace

import numpy as np
import pytest
from helpers import contents, loopback_server, random_images, results, run_tst, training
from layouts import write_torchvision_layout

from tst_utils import TstError, __version__
from tst_utils.config.names import OFFICIAL, corruption_names
from tst_utils.data.shift import BENCHMARKS, official_sets
from tst_utils.data.splits import DatasetLoader

FOG = random_images(50, seed=OFFICIAL.index("fog"))[:10]


def write_benchmark(root):
    (folder := root / "CIFAR-10-C").mkdir(parents=True)
    np.save(folder / "labels.npy", np.tile(np.arange(10, dtype=np.uint8), 5))
    for seed, name in enumerate(OFFICIAL):
        np.save(folder / f"{name}.npy", random_images(50, seed=seed))
    return folder


@pytest.fixture(scope="module")
def payload(tmp_path_factory):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(write_benchmark(tmp_path_factory.mktemp("source")), "CIFAR-10-C")
    return archive.getvalue()


@pytest.fixture
def publish(monkeypatch):
    """Make CIFAR-10-C an archive at another address."""

    def at(url, archive):
        facts = {"url": url, "size": len(archive), "md5": hashlib.md5(archive).hexdigest()}
        monkeypatch.setitem(BENCHMARKS, "cifar10", replace(BENCHMARKS["cifar10"], **facts))

    return at


@pytest.fixture
def download(publish, payload, tmp_path):
    """The fog images of severity 1, downloaded from an address into an empty cache."""

    def fog(url):
        publish(url, payload)
        return official_sets("cifar10", ["fog"], DatasetLoader(cache_dir=tmp_path), True)["fog", 1].read(0, 10)

    return fog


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
    sets = official_sets("cifar10", ["fog"], DatasetLoader(tmp_path), False)
    assert np.array_equal(sets["fog", 3].read(0, 10), np.load(folder / "fog.npy")[20:30])
    assert isinstance(sets["fog", 3].store.base, np.memmap)
    limited = official_sets("cifar10", ["fog"], DatasetLoader(folder, limit=4), False)["fog", 5]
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
        official_sets("cifar10", ["paper"], DatasetLoader(tmp_path), True)


def test_the_benchmark_is_downloaded_only_on_request_and_only_once(tmp_path, publish, payload):
    requests, run, data = [], tmp_path / "run", write_torchvision_layout(tmp_path / "data", "cifar10")
    before = contents(data)
    run_tst(*training("cifar10", run), "--data-dir", data, "--cache-dir", tmp_path / "cache")
    with serving(payload, requests) as url:
        publish(url, payload)
        for shift, downloads in (("auto", 0), ("official", 1), ("auto", 1)):
            printed = run_tst("evaluate", run, "--ood", "none", "--resamples", 100, "--shift", shift).stdout
            assert (len(requests), "CIFAR-10-C" in printed) == (downloads, downloads)
    assert len({key[3] for key in results(run) if key[3].startswith("shift")}) == 13 * 5 + 1
    assert contents(data) == before

    (data / "CIFAR-10-C.tar").write_bytes(payload)
    assert len(official_sets("cifar10", ["all"], DatasetLoader(data, tmp_path / "second"), False)) == 95
    (data / "CIFAR-10-C.tar").write_bytes(payload[:-1])
    with pytest.raises(TstError, match="wrong md5"):
        official_sets("cifar10", ["all"], DatasetLoader(data, tmp_path / "third"), False)
    assert (data / "CIFAR-10-C.tar").exists()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_download_that_is_cut_off_resumes(tmp_path, download, payload, ranges):
    requests = []
    with serving(payload, requests, most=2**16) as url, pytest.raises(TstError, match="Run again to resume"):
        download(url)
    assert [path.name for path in contents(tmp_path)] == ["CIFAR-10-C.tar.part"]
    with serving(payload, requests, ranges=ranges) as url:
        assert np.array_equal(download(url), FOG)
    assert requests == [None, *(f"bytes={n * 2**16}-" for n in (1, 2, 3))]
    assert {path.suffix for path in contents(tmp_path)} == {".npy"}


def test_a_download_names_its_client_and_waits_out_a_busy_server(download, payload, monkeypatch):
    answers, clients, waits = [(503, {}, b""), (429, {"Retry-After": 20}, b""), (200, {}, payload)], set(), []
    monkeypatch.setattr("time.sleep", waits.append)
    with loopback_server(lambda request: clients.add(request.headers["User-Agent"]) or answers.pop(0)) as url:
        assert np.array_equal(download(url), FOG)
    assert clients == {f"tst-calibration/{__version__}"}
    assert 20 in waits


def test_a_wrong_checksum_or_a_missing_file_leaves_no_download(tmp_path, download, payload):
    with serving(payload[::-1], []) as url, pytest.raises(TstError, match="wrong md5"):
        download(url)
    assert not contents(tmp_path)
    with loopback_server(lambda _: (404, {}, b"gone")) as url, pytest.raises(TstError, match="404"):
        download(url)
    assert not any(contents(tmp_path).values())


def test_an_archive_cannot_write_outside_its_folder(tmp_path, publish):
    link = tarfile.TarInfo("CIFAR-10-C/link")
    link.type, link.linkname = tarfile.SYMTYPE, ".."
    with tarfile.open(archive := tmp_path / "CIFAR-10-C.tar", "w") as tar:
        for member in (link, tarfile.TarInfo("CIFAR-10-C/../../outside")):
            tar.addfile(member, io.BytesIO())
    publish("unused", archive.read_bytes())
    with pytest.raises(TstError, match=r"labels\.npy does not exist"):
        official_sets("cifar10", ["fog"], DatasetLoader(tmp_path, tmp_path / "cache"), False)
    assert set(map(str, contents(tmp_path))) == {archive.name, "cache/downloads/CIFAR-10-C/outside"}
    assert not any(path.is_symlink() for path in tmp_path.rglob("*"))


def test_a_benchmark_in_use_is_not_pruned(tmp_path):
    os.utime(write_benchmark(tmp_path / "downloads"), (0, 0))
    official_sets("cifar10", ["fog"], DatasetLoader(cache_dir=tmp_path), False)
    run_tst("cache", "--cache-dir", tmp_path, "--unused-days", 1)
    assert (tmp_path / "downloads/CIFAR-10-C/fog.npy").exists()
