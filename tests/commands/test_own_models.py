"""`tst calibrate` and `tst features` on a network from a file of code, and on an ONNX file."""

import json
import pickle
import re
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import record_of, refusal, run_tst, stored_backbone, write_class_folders
from onnx_models import write_onnx
from PIL import Image

import tst_utils
from tst_utils.data.classes import imagenet_names

CLASSES = ("Trouser", "Sandal", "Coat")
SCALING = ("--mean", 0.5, "--std", 0.5)
NETWORK = """
from torch import nn

def net(depth=1, num_classes=10):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, num_classes, bias=False), nn.Softmax(1))
"""


def gray_input(file):
    return np.asarray(Image.open(file).convert("L").resize((8, 8), Image.Resampling.BILINEAR)) / 127.5 - 1


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    """Images, their classes, and a gray linear classifier as code with a checkpoint."""
    folder = tmp_path_factory.mktemp("given")
    images = write_class_folders(folder / "images", 25, CLASSES)
    means = np.stack([np.mean([gray_input(file) for file in (images / name).iterdir()], 0) for name in CLASSES])
    weight = (means - means.mean(0)).astype(np.float32)[:, None]
    np.save(folder / "weight.npy", weight)
    torch.save({"state_dict": {"module.1.weight": torch.tensor(weight).flatten(1)}, "epoch": 9}, folder / "last.ckpt")
    (folder / "net.py").write_text(NETWORK)
    (folder / "classes.txt").write_text("\n".join(CLASSES))
    return folder


@pytest.fixture
def weight(given):
    return np.load(given / "weight.npy")


def words(given, model, out, *flags):
    return "--model", model, "--data", given / "images", "--out", out, *flags


def temperature_in(text):
    return float(re.search(r"fitted temperature is ([\d.]+\d)", text)[1])


@pytest.mark.slow
def test_a_checkpoint_and_an_onnx_file_get_the_same_temperature_and_stand_alone(given, weight, tmp_path):
    source = shutil.copytree(given, tmp_path / "source", ignore=shutil.ignore_patterns("images"))
    flags = "--classes", source / "classes.txt", "--image-size", 8, *SCALING, "--background", "black"
    from_code = words(
        given, f"py:{source / 'net.py'}:net", tmp_path / "code", "--weights", source / "last.ckpt", *flags
    )
    from_onnx = words(given, write_onnx(source / "m.onnx", weight, "Softmax", external=True), tmp_path / "onnx", *flags)
    code, onnx = run_tst("calibrate", *from_code), run_tst("calibrate", *from_onnx)
    report = (tmp_path / "onnx/report.html").read_text()
    assert temperature_in(code.stdout) == pytest.approx(temperature_in(onnx.stdout), abs=1e-4)
    assert temperature_in(report) == temperature_in(onnx.stdout) != 1
    assert "Left out are the TST" in report
    assert "Left out" not in code.stderr

    # A repeat knows the weights and the classes by their content.
    shutil.copy(source / "last.ckpt", source / "renamed.ckpt")
    assert "already calibrated" in run_tst("calibrate", *from_code, "--weights", source / "renamed.ckpt").stderr
    assert "already calibrated" in run_tst("calibrate", *from_onnx).stderr
    torch.save({"1.weight": torch.ones(3, 64)}, source / "last.ckpt")
    assert "another model" in refusal("calibrate", *from_code)
    (source / "classes.txt").write_text("\n".join(reversed(CLASSES)))
    assert "other classes" in refusal("calibrate", *from_onnx)

    shutil.rmtree(source)
    files = sorted((given / "images").rglob("*.png"))[::15]
    probabilities, new = {}, write_class_folders(tmp_path / "unseen", 15, CLASSES, skip=200)
    for name, has_ood in {"code": True, "onnx": False}.items():
        answer = json.loads(run_tst("predict", tmp_path / name, files[0], "--json").stdout)
        probabilities[name] = answer["probabilities"]
        assert (answer["ood"] is not None) == has_ood
        assert record_of(tmp_path / name)["backbone"]["preprocessing"]["background"] == "black"
        assert json.loads(run_tst("check", tmp_path / name, new, "--json").stdout)["accuracy"] > 80
    assert probabilities["code"] == pytest.approx(probabilities["onnx"], abs=1e-4)

    run_tst(
        "export", tmp_path / "onnx", "--error-rate", 0.3, "--out", tmp_path / "new", "--onnx", tmp_path / "new.onnx"
    )
    model = pickle.loads(pickle.dumps(tst_utils.load(tmp_path / "new")))
    session = onnxruntime.InferenceSession(tmp_path / "new.onnx")
    probabilities, abstain, ood_score, ood, *_ = session.run(
        None, {"pixels": np.stack(list(map(model.preprocess, files)))}
    )
    answers = list(map(model.predict, files))
    np.testing.assert_allclose(probabilities, [list(answer.probabilities.values()) for answer in answers], atol=1e-4)
    assert abstain.tolist() == [answer.abstain for answer in answers]
    assert (np.isnan(ood_score).all(), ood.any()) == (True, False)
    assert "would write over" in refusal("export", tmp_path / "new", "--onnx", tmp_path / "new/classifier.onnx")


@pytest.mark.parametrize(
    ("channels", "options"),
    [(3, {"batch": 1}), (3, {"batch": 4, "channels_last": True}), (1, {"channels_last": True, "ending": "LogSoftmax"})],
)
def test_an_onnx_file_gives_its_logits_whatever_its_input(given, weight, tmp_path, channels, options):
    model = write_onnx(tmp_path / "m.onnx", weight.repeat(channels, 1) / channels, **options)
    flags = "--classes", given / "classes.txt", *SCALING, "--limit", 7
    run_tst("features", model, "--data", given / "images", "--out", tmp_path / "arrays.npz", *flags)
    arrays = np.load(tmp_path / "arrays.npz")
    expected = np.stack([gray_input(path).flatten() for path in arrays["paths"]]) @ weight.reshape(3, -1).T
    np.testing.assert_allclose(np.diff(arrays["logits"]), np.diff(expected), atol=0.2)
    assert "features" not in arrays


def test_a_saturated_sigmoid_with_a_fixed_batch_is_mirrored_calibrated_and_exported(given, weight, tmp_path):
    images = write_class_folders(tmp_path / "images", 15, CLASSES[:2])
    file = write_onnx(tmp_path / "m.onnx", 100 * (weight[1:2] - weight[:1]), "Sigmoid", batch=1)
    # With the mirror, its graph is in the export twice.
    options = {"classes": CLASSES[:2], "mean": 0.5, "std": 0.5, "mirror": True}
    model, sandal = tst_utils.calibrate(file, images, tmp_path / "model", **options), min(images.glob("Sandal/*"))
    assert model.predict(sandal).label == "Sandal"
    assert stored_backbone(tmp_path / "model")(torch.tensor(model.preprocess(sandal))[None])[0, 1] > 100
    assert model.export_onnx(tmp_path / "out.onnx") < 1e-4
    assert onnxruntime.InferenceSession(tmp_path / "out.onnx").get_inputs()[0].shape == [1, 3, 8, 8]


def test_imagenet_folders_meet_a_model_with_a_background_class(given, weight, tmp_path):
    folders, outputs = list(imagenet_names()), np.zeros((1001, 1, 8, 8))
    outputs[[1, 135, 518]] = weight
    for name, position in zip(CLASSES, (0, 134, 517), strict=True):
        shutil.copytree(given / "images" / name, tmp_path / "images" / folders[position])
        (write_class_folders(tmp_path / "new", 15, [name], skip=200) / name).rename(
            tmp_path / "new" / folders[position]
        )
    (tmp_path / "names.txt").write_text("\n".join(imagenet_names().values()))
    options = {"classes": tmp_path / "names.txt", "mean": 0.5, "std": 0.5}
    file = write_onnx(tmp_path / "m.onnx", outputs)
    model = tst_utils.calibrate(file, tmp_path / "images", tmp_path / "model", **options, output_name="scores")
    assert model.classes == (folders[0], folders[134], folders[517])
    assert tst_utils.check(model, tmp_path / "new")["accuracy"] > 80


def test_what_is_missing_or_does_not_apply_is_named_before_any_pass(
    given, weight, stored_run, tmp_path, backbone_passes
):
    code, onnx = f"py:{given / 'net.py'}:net", write_onnx(tmp_path / "m.onnx", weight)
    weights, classes = ("--weights", given / "last.ckpt"), ("--classes", given / "classes.txt")
    (tmp_path / "two.txt").write_text("a\nb")
    (tmp_path / "others.txt").write_text("a\nb\nc")
    (tmp_path / "broken.onnx").write_text("junk")
    cases = [
        ("--image-size and --mean and --std", code, *weights),
        ("random weights", code, "--image-size", 8, *SCALING),
        ("Name its 3 classes with --classes", code, *weights, "--image-size", 8, *SCALING),
        (
            "3 outputs, but 2 class names",
            code,
            *weights,
            "--image-size",
            8,
            *SCALING,
            "--classes",
            tmp_path / "two.txt",
        ),
        ("--resize must be at least", code, *weights, "--image-size", 8, "--resize", 4, *SCALING),
        ("Divide both by 255", onnx, "--mean", 127.5, "--std", 127.5),
        ("pass --mean and --std", onnx),
        ("takes images of 8x8", onnx, "--image-size", 16, *SCALING),
        ("no features for a new classifier", onnx, *SCALING, "--classes", tmp_path / "others.txt"),
        ("gives none", onnx, *SCALING, *classes, "--shift-aware"),
        ("brings its own weights", onnx, *weights),
        ("Multi-label", write_onnx(tmp_path / "tags.onnx", weight, "Sigmoid"), *SCALING, *classes),
        ("whole ONNX model", tmp_path / "broken.onnx", *SCALING),
        ("does not exist", tmp_path / "absent.onnx", *SCALING),
        ("as --weights", given / "last.ckpt"),
        ("--mean does not go with", stored_run, *SCALING),
        ("own value range", stored_run, "--value-range", 0, 4095),
    ]
    for message, model, *flags in cases:
        assert message in refusal("calibrate", *words(given, model, tmp_path / "model", *flags))
    assert backbone_passes == []


def test_classes_in_the_wrong_order_are_refused_and_a_model_at_chance_is_said(given, weight, tmp_path):
    flags = "--classes", given / "classes.txt", *SCALING, "--error-rate", "none"
    swapped = write_onnx(tmp_path / "swapped.onnx", weight[[1, 0, 2]], "Softmax")
    message = refusal("calibrate", *words(given, swapped, tmp_path / "out", *flags))
    assert "takes Trouser for Sandal, Sandal for Trouser" in message
    for scale in (0, 1):
        model = write_onnx(tmp_path / "m.onnx", scale * weight, "Softmax")
        said = run_tst("calibrate", *words(given, model, tmp_path / f"out{scale}", *flags)).stderr
        assert ("no more than by chance" in said, "another order" in said) == (not scale, False)


def test_a_network_that_is_random_in_eval_mode_is_named(given, tmp_path):
    class Dropping(torch.nn.Linear):
        def forward(self, pixels):
            return super().forward(torch.nn.functional.dropout(pixels.flatten(1)))

    options = {"classes": CLASSES, "preprocessing": tst_utils.Preprocessing.of(8, [0.5] * 3, [0.5] * 3)}
    with pytest.raises(tst_utils.TstError, match="random in eval mode"):
        tst_utils.calibrate(Dropping(192, 3), given / "images", tmp_path / "out", **options)
