"""Many images: the same answers as one at a time, in order, in bounded memory, on any number of processes."""

import sys
import threading

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import (
    LAUNCH_TWO,
    ROOT,
    call_tst,
    encode,
    finish,
    in_pytorch,
    random_images,
    refusal,
    serve_in_batches,
    start,
)
from PIL import Image

import tst_utils
from tst_utils.data.batches import ToInput

FOLDER = ROOT / "tests/stored/v5/model-both"
PIXELS = random_images(21)
FILES = [encode(image) for image in PIXELS]


@pytest.fixture(params=["onnxruntime", "PyTorch", "PyTorch in a GPU's batches"])
def model(request, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    if "GPU" in request.param:
        serve_in_batches(monkeypatch, 8)
    return tst_utils.load(FOLDER) if request.param == "onnxruntime" else in_pytorch(FOLDER)


def test_an_image_gets_the_same_answer_alone_or_among_others(model):
    alone = [model.predict(file) for file in FILES]
    assert len({answer.ood_score for answer in alone}) > 10
    assert model.predict_many(FILES) == alone
    assert model.predict_many(FILES[::-2]) == alone[::-2]
    checked = tst_utils.check(model, FILES, [model.classes[0]] * len(FILES))
    assert checked["accuracy"] == pytest.approx(100 * np.mean([answer.label == model.classes[0] for answer in alone]))
    assert checked["rejected"] == pytest.approx(100 * np.mean([answer.ood for answer in alone]))


def test_a_damaged_image_costs_its_own_answer_alone(model, capsys):
    first, second = map(model.predict, FILES[:2])
    assert model.predict_many([FILES[0], b"junk", "absent.png", FILES[1]]) == [first, None, None, second]
    said = capsys.readouterr().err
    assert all(words in said for words in ("Image 1: not an image", "absent.png: No such file"))
    assert model.predict_many([b"junk"]) == [None]
    assert model.predict_many([]) == []


@pytest.fixture
def onnx_runs(monkeypatch):
    """For each run in onnxruntime, its thread and the number of threads that its session may use."""
    runs, run = [], onnxruntime.InferenceSession.run

    def watched(session, *given):
        runs.append((threading.get_ident(), session.get_session_options().intra_op_num_threads))
        return run(session, *given)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", watched)
    return runs


def test_a_stream_is_read_only_a_little_ahead(model, backbone_passes, onnx_runs):
    def stream():
        for taken in range(100):
            assert taken - sum(backbone_passes) - len(onnx_runs) < 30
            yield FILES[0]

    assert len(model.predict_many(stream())) == 100


@pytest.mark.parametrize(("asked", "threads"), [("1", 1), ("3", 3), ("", 8)])
def test_the_users_limit_on_threads_holds(asked, threads, monkeypatch, onnx_runs):
    monkeypatch.setattr("tst_utils.machine.usable_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    model = tst_utils.load(FOLDER)
    model.predict(FILES[0])
    assert onnx_runs.pop()[1] == threads
    model.predict_many(FILES)
    assert len({thread for thread, _ in onnx_runs}) <= threads


def test_a_pil_image_may_be_changed_as_soon_as_the_next_is_asked_for(model):
    def frames():
        with Image.new("RGB", (32, 32)) as frame:
            for pixels in PIXELS:
                frame.paste(Image.fromarray(pixels))
                yield frame

    assert model.predict_many(frames()) == [model.predict(file) for file in FILES]


@pytest.mark.parametrize("given", ["photos", b"one image", Image.new("RGB", (8, 8)), [3]])
def test_what_is_no_list_of_images_is_refused(given):
    with pytest.raises(tst_utils.TstError, match="Expected"):
        tst_utils.load(FOLDER).predict_many(given)


def test_serving_normalises_as_training_does():
    preprocessing = tst_utils.Preprocessing.of(32, [0.4, 0.5, 0.6], [0.2, 0.3, 0.1])
    trained = ToInput(preprocessing, torch.device("cpu"))(torch.from_numpy(PIXELS))
    np.testing.assert_allclose(preprocessing.normalised(PIXELS), trained, atol=1e-6)


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for number in range(601):  # More than two processes exchange at once.
        (tmp_path / f"photos/{number:03}.png").write_bytes(b"junk" if number == 7 else FILES[number % len(FILES)])
    return tmp_path / "photos"


@pytest.mark.slow
def test_two_processes_share_the_images_and_write_what_one_does(photos, tmp_path):
    assert call_tst("predict", FOLDER, photos, "--csv", tmp_path / "one.csv").returncode == 2
    words = "predict", FOLDER, photos, "--skip-damaged", "--csv", tmp_path / "two.csv"
    assert finish(start(*LAUNCH_TWO, "-m", "tst_utils", *words)).stderr.count("007.png") == 1
    assert (tmp_path / "two.csv").read_text() == (tmp_path / "one.csv").read_text()
    assert (tmp_path / "one.csv").read_text().count("\n") == 601


@pytest.mark.slow
def test_of_two_processes_one_exports(tmp_path):
    finish(start(*LAUNCH_TWO, "-m", "tst_utils", "export", FOLDER, "--out", tmp_path / "copy"))
    assert tst_utils.load(tmp_path / "copy").classes == tst_utils.load(FOLDER).classes


def test_a_gpu_that_is_asked_for_must_be_there(photos):
    assert "finds no GPU" in refusal("predict", FOLDER, photos, "--device", "cuda")


LOADED = """
import sys, tst_utils
from tst_utils.cli import run_command
model, photos = sys.argv[1:]
assert run_command("predict", [model, photos, "--skip-damaged"], "tst") == 0
tst_utils.load(model).predict(photos + "/000.png")
print(*sys.modules.keys() & {"scipy.linalg", "scipy.special", "scipy.optimize", "jinja2"}, file=sys.stderr, end="|")
assert run_command("check", [model, photos, "--skip-damaged"], "tst") == 0
assert not sys.modules.keys() & {"torch", "onnx", "pyarrow", "matplotlib"}
"""


@pytest.mark.parametrize("model", [FOLDER, FOLDER / "model.onnx"], ids=["folder", "file"])
def test_serving_loads_neither_torch_nor_another_slow_library(model, photos):
    assert "\n|" in finish(start(sys.executable, "-c", LOADED, model, photos)).stderr
