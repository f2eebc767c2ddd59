"""Plain checkpoints in their own libraries, and ONNX files that take a photo."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
import torchvision
import transformers
from helpers import NO_ONNX, NO_PROMISE, ROOT, contents, edit_record, record_of, refusal, run_tst, saved_timm
from PIL import Image
from safetensors.torch import load_file

import tst_utils
from tst_utils.calibrators.base import CalibratedClassifier, LastLayer
from tst_utils.calibrators.linear import as_last_layer
from tst_utils.calibrators.scaling import Temperature, Unchanged, VectorScaling
from tst_utils.data.preprocessing import Geometry, Preprocessing
from tst_utils.serving.onnx_preprocessing import with_photo_input

RANDOM = np.random.default_rng(0)
CLASSES = ["Coat", "Sandal", "Trouser"]


def calibrate(model, images, out, *flags):
    """Without an ONNX model, which takes seconds, and then served in fp32 as a checkpoint is."""
    run_tst("calibrate", "--model", model, "--data", images, *NO_PROMISE, *NO_ONNX, *flags, "--out", out)
    edit_record(out, lambda record: record["backbone"].pop("precision"))
    run_tst("export", out, "--checkpoint", out.with_name("plain"))
    photo = Image.open(next(images.glob("Coat/*"))).resize((50, 42))
    return out.with_name("plain"), photo, tst_utils.load(out).predict(photo).probabilities


def in_pipeline(folder, photo):
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    answers = transformers.pipeline("image-classification", str(folder), image_processor=processor)(photo)
    return {answer["label"]: answer["score"] for answer in answers}


@pytest.mark.parametrize(
    "calibrator", [Unchanged(), Temperature(np.array(2.5)), VectorScaling(RANDOM.random(3), RANDOM.random(3))]
)
def test_a_folded_layer_gives_the_calibrators_logits(calibrator):
    fitted = CalibratedClassifier("", calibrator, LastLayer(RANDOM.random((3, 5)), RANDOM.random(3)))
    features = RANDOM.random((7, 5))
    np.testing.assert_allclose(as_last_layer(fitted)(features), fitted(features), rtol=1e-6)


@pytest.mark.parametrize("flags", [(), ("--new-classifier", "--image-size", 224, "--resize", 240)])
def test_a_transformers_checkpoint_gives_our_probabilities_in_a_pipeline(tiny_vit, images, tmp_path, flags):
    folder, photo, ours = calibrate(f"hf:{tiny_vit}", images, tmp_path / "model", *flags)
    assert in_pipeline(folder, photo.resize((240, 300))) == pytest.approx(
        tst_utils.load(tmp_path / "model").predict(photo.resize((240, 300))).probabilities, abs=1e-4
    )
    assert list(ours) == list(json.loads((folder / "config.json").read_text())["id2label"].values())


def test_a_distilled_model_folds_into_both_of_its_layers():
    from tst_utils.models.backbone import Backbone
    from tst_utils.serving.checkpoint_export import _with_last_layer

    network = timm.create_model("deit_tiny_distilled_patch16_224", num_classes=5, img_size=32, depth=1)
    backbone, pixels = Backbone(network, Preprocessing.of(32, [0] * 3, [1] * 3)), torch.rand(2, 3, 32, 32)
    layer = LastLayer(RANDOM.random((3, backbone.width), np.float32), RANDOM.random(3, np.float32))
    with torch.no_grad():
        folded = _with_last_layer(backbone, layer, CLASSES).network(pixels)
        np.testing.assert_allclose(folded, layer(backbone.features(pixels).numpy()), atol=1e-4)


@pytest.mark.parametrize("library", ["timm", "hf"])
def test_a_timm_checkpoint_gives_our_probabilities_in_both_libraries(images, tmp_path, library):
    name = {"timm": saved_timm(tmp_path / "timm", 7)[1], "hf": f"hf:{tmp_path}/timm"}[library]
    flags = "--image-size", 32, "--resize", 37, "--mean", 0.3, "--std", 0.2
    folder, photo, ours = calibrate(name, images, tmp_path / "model", *flags)
    network = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(network))(photo)
    theirs = zip(network.pretrained_cfg["label_names"], network(pixels[None]).softmax(1)[0].tolist(), strict=True)
    assert dict(theirs) == pytest.approx(ours, abs=1e-4)
    assert in_pipeline(folder, photo) == pytest.approx(ours, abs=1e-4)


@pytest.mark.slow
def test_a_torchvision_checkpoint_gives_our_probabilities(images, tmp_path):
    network = torchvision.models.shufflenet_v2_x0_5(num_classes=3).eval()
    torch.save(network.state_dict(), tmp_path / "best.pth")
    flags = "--weights", tmp_path / "best.pth", "--image-size", 32, "--new-classifier"
    folder, photo, ours = calibrate("torchvision:shufflenet_v2_x0_5", images, tmp_path / "model", *flags)
    network.load_state_dict(load_file(folder / "model.safetensors"))
    pixels = torch.tensor(tst_utils.load(tmp_path / "model").preprocess(photo))
    assert network(pixels[None]).softmax(1)[0].tolist() == pytest.approx(list(ours.values()), abs=1e-4)


@pytest.mark.slow
def test_the_best_linear_calibrator_stands_in_and_its_cost_is_said(tiny_vit, images, tmp_path):
    calibrate(f"hf:{tiny_vit}", images, tmp_path / "model", "--shift-aware")
    run_tst("export", tmp_path / "model", "--out", tmp_path / "copy")
    said = run_tst("export", tmp_path / "copy", "--checkpoint", tmp_path / "plain").stdout  # The same files again.
    linear = record_of(tmp_path / "model")["linear"]
    rows = [row.split(",") for row in (tmp_path / "model/results.csv").read_text().splitlines()]
    nll = {row[0]: float(row[-1]) for row in rows if row[3:5] == ["test", "nll"]}
    assert (linear["nll"], linear["served_nll"]) == pytest.approx(
        (nll[linear["method"]], nll["shift-temperature"]), abs=1e-5
    )
    assert f"has {linear['method']} instead" in said
    assert f"{linear['nll']:.4f} against {linear['served_nll']:.4f}" in said
    assert "do not travel" in said


def test_what_has_no_checkpoint_is_refused_and_nothing_is_replaced(calibrated, tmp_path):
    stored, out = ROOT / "tests/stored/v1", tmp_path / "plain"
    assert "timm or torchvision" in refusal("export", calibrated, "--checkpoint", out)
    assert "no linear one is stored" in refusal("export", stored / "model-head", "--checkpoint", out)
    run_tst("export", stored / "model-linear", "--out", tmp_path / "model")
    (out / "config.json").parent.mkdir(exist_ok=True)
    (out / "config.json").write_text("mine")
    before = contents(tmp_path)
    assert "not empty" in refusal("export", tmp_path / "model", "--checkpoint", out)
    for place in ("model", "model/model"):
        assert "write over it" in refusal("export", tmp_path / "model", "--checkpoint", tmp_path / place, "--overwrite")
    assert contents(tmp_path) == before
    (out / "adapter_config.json").touch()
    assert "would apply" in refusal("export", tmp_path / "model", "--checkpoint", out, "--overwrite")


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(
    ("resize", "round_crop"), [(None, False), (37, True), (37, False), ((41, 36), True), (21, False)]
)
def test_the_graphs_preprocessing_is_pillows(interpolation, resize, round_crop):
    geometry = Geometry((32, 30), resize, interpolation, round_crop)
    preprocessing = Preprocessing(geometry, (0.4, 0.5, 0.6), (1 / 255,) * 3, bgr=round_crop)
    text = '<ir_version: 8, opset_import: ["": 13]> g (float[N, 3, 32, 30] pixels) => (float[N, 3, 32, 30] same) {'
    plain = onnx.parser.parse_model(text + " same = Identity(pixels) }").SerializeToString()
    session = onnxruntime.InferenceSession(with_photo_input(plain, preprocessing))
    for size in [(32, 30), (1, 1), (37, 38), (400, 301), (90, 700), (5, 19)]:
        photo = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
        height, width = geometry.resized(*size)  # Across first, which Pillow 13 does only for some shapes.
        narrow = Image.fromarray(photo).resize((width, size[0]), Image.Resampling[interpolation.upper()])
        expected = preprocessing.normalised(replace(geometry, resize=(height, width)).apply(narrow)[None])
        levels = np.abs(session.run(None, {"image": photo})[0] - expected)
        assert levels.max() < 2.01
        assert levels.mean() < 0.05


def test_a_file_with_its_preprocessing_decides_as_the_model_does(calibrated, tmp_path):
    file = tmp_path / "photo.onnx"
    for _ in range(2):  # It replaces its own.
        run_tst("export", calibrated, "--onnx", file, "--with-preprocessing")
    onnx.checker.check_model(file, full_check=True)
    model, session = tst_utils.load(calibrated), onnxruntime.InferenceSession(file)
    for number, path in enumerate(sorted(calibrated.parent.glob("new/*/*"))[::10]):
        photo = Image.open(path).resize((20 + 7 * number, 150 - 3 * number))
        probabilities, decision = session.run(["probabilities", "decision"], {"image": np.asarray(photo)})
        answer = model.predict(photo)
        assert ("answer", "review", "reject")[decision.item()] == answer.decision
        assert probabilities[0].tolist() == pytest.approx(list(answer.probabilities.values()), abs=2e-3)
    assert "for other runtimes" in refusal("predict", file, path)
    assert "needs --onnx" in refusal("export", calibrated, "--out", tmp_path / "out", "--with-preprocessing")
    with pytest.raises(tst_utils.TstError, match="lacks the filter box"):
        with_photo_input(file.read_bytes(), replace(model.preprocessing, geometry=Geometry((32, 32), None, "box")))


def test_a_stored_stand_in_gives_its_checkpoint(tmp_path):
    stored = ROOT / "tests/stored/v7"
    assert "instead" in run_tst("export", stored / "model-stand-in", "--checkpoint", tmp_path / "plain").stdout
    expected = json.loads((stored / "checkpoint.json").read_text())
    assert in_pipeline(tmp_path / "plain", Image.open(stored / "tinted.png")) == pytest.approx(expected, abs=1e-4)
