"""Odd names, other processes, and what a kill leaves behind."""

import io
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import threading
import time

import numpy as np
import pytest
import torch
from helpers import (
    QUICK_EVALUATION,
    QUICK_HEAD,
    ROOT,
    contents,
    encode,
    finish,
    random_images,
    refusal,
    run_tst,
    start,
    write_class_folders,
)
from PIL import Image

import tst_utils
from tst_utils.storage.files import atomic_path, write_atomically

V1 = ROOT / "tests/stored/v1"
IMAGE = V1 / "image.png"
LATIN_1 = os.fsdecode("café".encode("latin-1"))


def test_a_class_folder_whose_name_is_not_utf8_is_named(stored_run, tmp_path):
    images = write_class_folders(tmp_path / "images", 15)
    (images / "Coat").rename(images / LATIN_1)
    assert "is not UTF-8" in refusal("train-base", "--model", "cnn", "--dataset", images, "--out", tmp_path / "run")
    assert "is not UTF-8" in refusal("calibrate", "--model", stored_run, "--data", images, "--out", tmp_path / "model")


def test_data_in_a_folder_whose_name_is_not_utf8_goes_through_every_step(tmp_path):
    images = write_class_folders(tmp_path / LATIN_1 / LATIN_1, 15)
    ood, run = write_class_folders(tmp_path / f"{LATIN_1} 2", 5, ["Shirt"]), tmp_path / "run"
    shutil.copy(min(images.glob("Coat/*")), images / f"Coat/{LATIN_1}.png")
    run_tst("train-base", "--model", "cnn", "--dataset", images, "--epochs", 1, "--out", run)
    run_tst("train-head", "--base", run, *QUICK_HEAD)
    run_tst("evaluate", run, *QUICK_EVALUATION, "--ood", ood)
    assert "caf\\xe9 2" in (run / "report.html").read_text()
    assert run_tst("predict", run, images).stdout.count("\n") == 46
    np.savez(images / f"{LATIN_1}.npz", logits=np.eye(2), labels=[0, 1])
    run_tst("score", images / f"{LATIN_1}.npz", "--out", tmp_path / LATIN_1 / "score")


def test_weights_are_not_written_where_they_could_not_be_read_again(stored_run, tmp_path):
    out = tmp_path / LATIN_1 / "out"
    for words in (
        ("train-base",),
        ("calibrate", "--model", stored_run, "--data", "demo"),
        ("export", V1 / "model-head"),
    ):
        assert "is not UTF-8" in refusal(*words, "--out", out)
    assert "is not UTF-8" in refusal("predict", shutil.copytree(V1 / "model-head", out), IMAGE)


def test_a_truncated_or_closed_pil_image_is_a_named_error():
    model, data = tst_utils.load(V1 / "model-onnx"), encode(random_images(1)[0])
    with Image.open(io.BytesIO(data)) as closed:
        closed.close()
    for image in (Image.open(io.BytesIO(data[:500])), closed):
        for method in (model.predict, model.preprocess):
            with pytest.raises(tst_utils.TstError, match="The image: "):
                method(image)


@pytest.mark.parametrize("name", ["model-onnx", "model-head"])
def test_a_model_can_be_pickled_for_a_process_pool(name, tmp_path, monkeypatch):
    monkeypatch.chdir(V1)
    model = tst_utils.load(name)
    pickled = pickle.dumps(model)
    monkeypatch.chdir(tmp_path)
    assert pickle.loads(pickled).predict(IMAGE) == model.predict(IMAGE)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_another_thread_predicts_answers_in_the_child():
    model, inside = tst_utils.load(V1 / "model-linear"), threading.Event()

    def linger(module, *_):
        if getattr(module, "out_features", None) != len(model.classes):  # Only in the last layer.
            return
        torch.ones(1 << 20).exp()  # Large enough to need OpenMP's threads, which a child does not inherit.
        inside.set()
        time.sleep(0.3)

    hook = torch.nn.modules.module.register_module_forward_hook(linger)
    torch.set_num_threads(2)
    try:
        expected = model.predict(IMAGE)
        inside.clear()
        (other := threading.Thread(target=model.predict, args=(IMAGE,))).start()
        inside.wait()
        child = multiprocessing.get_context("fork").Process(
            target=lambda: os._exit(model.predict(IMAGE).label != expected.label)
        )
        child.start()
        child.join(30)
        child.kill()
        other.join()
    finally:
        hook.remove()
        torch.set_num_threads(1)
    assert child.exitcode == 0


FORKING = """
import os, signal, sys, torch, tst_utils
torch.set_num_threads(2)
torch.ones(1 << 20).exp()
folder, image = sys.argv[1:]
inherited = tst_utils.load(f"{folder}/model-onnx")
expected = inherited.predict(image)
if os.fork() == 0:
    signal.alarm(30)
    assert inherited.predict(image) == expected
    del inherited
    sys.exit(0)
if os.fork() == 0:
    signal.alarm(30)
    tst_utils.load(f"{folder}/run").predict(image)
    sys.exit(0)
print([os.wait()[1] for _ in range(2)])
"""


@pytest.mark.slow
def test_a_forked_child_loads_a_model_frees_an_inherited_one_and_ends(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")  # The product must set it.
    assert finish(start(sys.executable, "-c", FORKING, V1, IMAGE)).stdout == "[0, 0]\n"


def test_a_tab_or_a_line_break_in_a_name_keeps_the_columns(tmp_path):
    for name in ("a\tb.png", "c\nd.png", "e\rf\u2028.png"):
        shutil.copy(IMAGE, tmp_path / name)
    rows = [line.split("\t") for line in run_tst("predict", V1 / "model-onnx", tmp_path).stdout.splitlines()]
    assert [(row[0].rpartition("/")[2], len(row)) for row in rows] == [
        (r"a\tb.png", 5),
        (r"c\nd.png", 5),
        (r"e\rf\u2028.png", 5),
    ]


def test_a_model_that_is_stored_as_onnx_says_that_it_ignores_the_gpu(capsys):
    tst_utils.load(V1 / "model-onnx", device="cuda")
    assert "runs on the CPU" in capsys.readouterr().err


@pytest.mark.parametrize("source", ["run", "model-head", "model-onnx"])
@pytest.mark.slow
def test_an_export_is_repeated_after_a_kill_between_its_two_parts(tmp_path, source):
    out, source = tmp_path / "out", shutil.copytree(V1 / source, tmp_path / "source")
    run_tst("export", source, "--out", out)
    before = contents(out)
    run_tst("export", source, "--out", out, "--onnx", tmp_path / "m.onnx")
    assert (contents(out), (tmp_path / "m.onnx").exists()) == (before, True)
    assert "not empty" in refusal("export", ROOT / "tests/stored/v3/model-onnx", "--out", out)


KILLED_WRITER = """
import os, pathlib, signal, sys
from tst_utils.storage.files import atomic_path
with atomic_path(pathlib.Path(sys.argv[1])) as scratch:
    scratch.mkdir()
    (scratch / "half").touch()
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize(
    "clear",
    [lambda place: write_atomically(place / "next", ""), lambda place: run_tst("cache", "--cache-dir", place.parent)],
)
def test_what_a_kill_leaves_is_cleared_and_a_living_writers_file_is_not(tmp_path, clear):
    place = tmp_path / "features"
    with atomic_path(place / "living") as scratch:
        scratch.write_text("whole")
        finish(start(sys.executable, "-c", KILLED_WRITER, place / "killed"), -signal.SIGKILL)
        assert len(list(place.glob(".*.partial"))) == 2
        clear(place)
    assert {path.name for path in place.iterdir()} - {"next"} == {"living"}
    assert (place / "living").read_text() == "whole"
