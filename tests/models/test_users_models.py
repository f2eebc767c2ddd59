"""Models whose names, channels or precision differ from the data's, through the commands."""

import json

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from helpers import (
    NO_PROMISE,
    QUICK_EVALUATION,
    assert_onnx_agrees,
    encode,
    in_pytorch,
    random_images,
    refusal,
    run_tst,
)
from onnx import helper, numpy_helper
from onnx_models import write_onnx
from PIL import Image
from scipy.special import log_softmax, softmax

import tst_utils

SCALING = ("--mean", 0.5, "--std", 0.5)
NAMES = [f"thing {number}" for number in range(100)]
NAMES[25:28] = "couch", "crab", "crocodile"
PATTERNS = np.random.default_rng(0).choice([-1.0, 1.0], (100, 1, 8, 8))


def pattern_images(labels, noise=0.15):
    """Each class's pattern under noise, and the logits that are calibrated for such images."""
    values = 0.1 * PATTERNS[labels, 0] + noise * np.random.default_rng(1).standard_normal((len(labels), 8, 8))
    images = np.clip(127.5 * (values + 1), 0, 255).round().astype(np.uint8)
    return images, (images / 127.5 - 1).reshape(-1, 64) @ PATTERNS.reshape(100, -1).T * 0.1 / noise**2


def pattern_model(folder, names=NAMES, ending=None):
    (folder / "classes.txt").write_text("\n".join(names))
    file = write_onnx(folder / "m.onnx", PATTERNS[: len(names)] * 0.1 / 0.3**2, ending)
    return "--model", file, "--classes", folder / "classes.txt", *SCALING, "--output-name", "scores", *NO_PROMISE


def write_cifar100(folder):
    """As the Hub has it."""
    labels, names = np.arange(600) % 100, [name.replace("crab", "cra") for name in NAMES]
    cells = [{"bytes": encode(image.repeat(4, 0).repeat(4, 1))} for image in pattern_images(labels)[0]]
    info = {"info": {"features": {"fine_label": {"names": names}}}}
    table = pa.table({"img": cells, "fine_label": labels}, metadata={"huggingface": json.dumps(info)})
    (folder / "cifar100").mkdir()
    pq.write_table(table[:200], folder / "cifar100/train-00000-of-00001.parquet")
    pq.write_table(table[200:], folder / "cifar100/test-00000-of-00001.parquet")
    return folder / "cifar100"


@pytest.mark.parametrize(("by_path", "spelling"), [(False, "crab"), (True, "cra")])
def test_the_hubs_cifar100_has_a_crab(tmp_path, by_path, spelling):
    path = write_cifar100(tmp_path)
    data = ("--data", path) if by_path else ("--data", "cifar100", "--data-dir", tmp_path)
    model = pattern_model(tmp_path, [name.replace("crab", spelling) for name in NAMES])
    run_tst("calibrate", *model, *data, "--out", tmp_path / "out")
    assert tst_utils.load(tmp_path / "out").classes == tuple(NAMES)


def test_a_run_that_holds_the_hubs_spelling_goes_on_and_is_evaluated(tmp_path):
    write_cifar100(tmp_path)
    run = tmp_path / "run"
    training = "train-base", "--model", "cnn", "--dataset", "cifar100", "--data-dir", tmp_path, "--out", run
    run_tst(*training, "--epochs", 1)
    record = yaml.safe_load((run / "config.yaml").read_text())
    assert record["classes"] == NAMES
    record["classes"][26], record["files"] = "cra", dict.fromkeys(record["files"], "of other names")
    (run / "config.yaml").write_text(yaml.safe_dump(record))
    run_tst(*training, "--epochs", 2)
    run_tst("evaluate", run, *QUICK_EVALUATION)
    assert '"cra"' in (run / "evaluation.json").read_text()


@pytest.mark.parametrize(
    ("names", "named"),
    [
        ([*NAMES[:2], "pants", *NAMES[3:9]], "1 of the data's 9 classes: 'pants' (nearest: 'thing 2')"),
        (["couches", "crabs"], "'couches' (nearest: 'couch'), 'crabs' (nearest: 'crab')"),
    ],
)
def test_a_few_other_names_are_named(tmp_path, names, named):
    labels = np.arange(200) % len(names)
    np.savez(tmp_path / "data.npz", images=pattern_images(labels)[0], labels=labels, classes=names)
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 9 if len(names) == 9 else 2))
    outputs = NAMES[:9] if len(names) == 9 else NAMES[25:27]
    options = {"classes": outputs, "image_size": 8, "mean": 0.5, "std": 0.5, "error_rate": "none"}
    with pytest.raises(tst_utils.TstError, match="--new-classifier") as refused:
        tst_utils.calibrate(network, tmp_path / "data.npz", tmp_path / "out", **options)
    assert named in str(refused.value)


def test_a_new_classifier_can_be_asked_for(stored_run, images, tmp_path):
    (images / "Coat").rename(images / "Coats")
    words = "--model", stored_run, "--data", images, "--out", tmp_path / "out", *NO_PROMISE
    assert "'Coats' (nearest: 'Coat')" in refusal("calibrate", *words)
    run_tst("calibrate", *words, "--new-classifier")
    answers = tst_utils.load(tmp_path / "out").predict_many(sorted(images.glob("Coats/*")))
    assert [answer.label for answer in answers].count("Coats") >= 35


@pytest.mark.parametrize(
    ("outputs", "labels", "kept"),
    [
        (10, np.arange(150) % 5, 10),
        (100, np.random.default_rng(0).integers(0, 100, 36), 100),
        (30, np.arange(150) % 5, 5),
    ],
)
def test_classes_are_dropped_only_for_data_about_a_few_of_them(tmp_path, outputs, labels, kept):
    np.savez(tmp_path / "data.npz", images=pattern_images(labels)[0], labels=np.array(NAMES)[labels])
    model = pattern_model(tmp_path, NAMES[:outputs])
    run_tst("calibrate", *model, "--data", tmp_path / "data.npz", "--out", tmp_path / "out")
    assert tst_utils.load(tmp_path / "out").classes == tuple(NAMES[:kept])


def in_eight_bits(file, form):
    """Round the last node's outputs to 256 steps, in one of the ways that quantisers write that."""
    model, node = onnx.load(file), helper.make_node
    graph, ending = model.graph, model.graph.node.pop().op_type
    constants = {"step": np.float32(1 / 256), "zero": np.uint8(0), "coarse": np.float32(0.2), "middle": np.uint8(128)}
    graph.initializer.extend(numpy_helper.from_array(np.array(value), name) for name, value in constants.items())
    plain, back = node(ending, ["linear"], ["exact"]), node("DequantizeLinear", ["bytes", "step", "zero"], ["scores"])
    fused_inputs, settings = ["given", "coarse", "middle", "step", "zero"], {"opset": 13} if ending == "Softmax" else {}
    graph.node.extend(
        {
            "pairs": [plain, node("QuantizeLinear", ["exact", "step", "zero"], ["bytes"]), back],
            "fused": [
                node("QuantizeLinear", ["linear", "coarse", "middle"], ["given"]),
                node(f"QLinear{ending}", fused_inputs, ["bytes"], domain="com.microsoft", **settings),
                back,
            ],
            "floored": [
                plain,
                node("Div", ["exact", "step"], ["steps"]),
                node("Floor", ["steps"], ["whole"]),
                node("Mul", ["step", "whole"], ["scores"]),
            ],
        }[form]
    )
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, file)


@pytest.mark.parametrize("form", ["pairs", "fused", "floored"])
def test_an_int8_softmax_gives_its_logits_and_an_int8_sigmoid_is_refused(tmp_path, form):
    labels = np.arange(400) % 100
    images, logits = pattern_images(labels, noise=0.3)
    assert np.floor(256 * softmax(logits, 1)).sum(1).mean() / 256 < 0.96
    np.savez(tmp_path / "data.npz", images=images, labels=labels)
    data = "--data", tmp_path / "data.npz"

    model = pattern_model(tmp_path, ending="Sigmoid")
    in_eight_bits(model[1], form)
    assert "Multi-label" in refusal("calibrate", *model, *data, "--out", tmp_path / "out")

    model = pattern_model(tmp_path, ending="Softmax")
    in_eight_bits(model[1], form)
    run_tst("features", *model[1 : -len(NO_PROMISE)], *data, "--out", tmp_path / "arrays.npz")
    ours = log_softmax(np.load(tmp_path / "arrays.npz")["logits"], 1)
    np.testing.assert_allclose(ours, log_softmax(logits, 1), atol=0.25)
    if form == "pairs":
        run_tst("calibrate", *model, *data, "--out", tmp_path / "out")
        answer = tst_utils.load(tmp_path / "out").predict(Image.fromarray(images[0]))
        np.testing.assert_allclose(list(answer.probabilities.values()), softmax(logits[0]), atol=0.05)


def test_a_dynamically_quantised_model_gives_an_image_the_same_logits_in_any_batch(tmp_path):
    words = pattern_model(tmp_path)[1 : -len(NO_PROMISE)]
    model = onnx.load(words[0])
    model.graph.node[0].input[0] = "rounded"
    model.graph.node.insert(0, helper.make_node("DequantizeLinear", ["bytes", "step", "zero"], ["rounded"]))
    model.graph.node.insert(0, helper.make_node("DynamicQuantizeLinear", ["image"], ["bytes", "step", "zero"]))
    onnx.save(model, words[0])
    labels = np.arange(100)
    images = pattern_images(labels)[0]
    for name, others in (("alone", images[1:]), ("beside", random_images(99, 8)[..., 0])):
        np.savez(tmp_path / "data.npz", images=np.concatenate([images[:1], others]), labels=labels)
        run_tst("features", *words, "--data", tmp_path / "data.npz", "--out", tmp_path / f"{name}.npz")
    np.testing.assert_array_equal(*(np.load(tmp_path / f"{name}.npz")["logits"][0] for name in ("alone", "beside")))


@pytest.fixture(scope="module")
def flipping(tmp_path_factory):
    """Red and blue images, and a model behind MobileViT's processor that tells them apart in BGR."""
    from transformers import MobileViTImageProcessor, RegNetConfig, RegNetForImageClassification

    folder = tmp_path_factory.mktemp("flipping")
    labels, pixels = np.arange(80) % 2, random_images(80, 20) // 2
    pixels[np.arange(80), :, :, 2 * labels] += 120
    for row, image in enumerate(pixels):
        path = folder / "images" / ("red", "blue")[labels[row]] / f"{row}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(image))
    processor = MobileViTImageProcessor(size={"shortest_edge": 18}, crop_size={"height": 16, "width": 16})
    torch.manual_seed(0)
    shape = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "groups_width": 8, "layer_type": "x"}
    network = RegNetForImageClassification(RegNetConfig(**shape, id2label={0: "red", 1: "blue"})).eval()
    with torch.no_grad():
        features = network.regnet(**processor(list(pixels), return_tensors="pt")).pooler_output.flatten(1)
        means = torch.stack([features[0::2].mean(0), features[1::2].mean(0)])
        network.classifier[1].weight.copy_(means - means.mean(0))
        network.classifier[1].bias.copy_(-(means - means.mean(0)) @ means.mean(0))
    network.save_pretrained(folder / "model")
    processor.save_pretrained(folder / "model")
    return folder, processor


def test_a_processors_channel_order_is_followed(flipping, tmp_path):
    (folder, processor), out = flipping, tmp_path / "out"
    run_tst("calibrate", "--model", f"hf:{folder / 'model'}", "--data", folder / "images", "--out", out, *NO_PROMISE)
    run_tst("export", out, "--onnx", tmp_path / "m.onnx")
    files = sorted(folder.glob("images/*/*.png"))[::10]
    theirs = processor(Image.open(files[0]), return_tensors="np")["pixel_values"][0]
    for model in (tst_utils.load(out), in_pytorch(out), tst_utils.load(tmp_path / "m.onnx")):
        assert [model.predict(file).label for file in files] == [file.parent.name for file in files]
        np.testing.assert_allclose(model.preprocess(files[0]), theirs, atol=0.01)
    assert_onnx_agrees(tst_utils.load(out), tmp_path / "m.onnx", files)


def test_the_channel_order_outlasts_other_preprocessing_and_training(flipping, tmp_path):
    name, images = f"hf:{flipping[0] / 'model'}", flipping[0] / "images"
    red = Image.new("RGB", (16, 16), "red")
    quick = {"error_rate": "none", "precision": "bf16"}  # In bf16, no ONNX model is written.
    run_tst("train-base", "--model", name, "--dataset", images, "--limit", 40, "--epochs", 1, "--out", tmp_path / "run")
    models = [
        tst_utils.calibrate(name, images, tmp_path / "flags", image_size=16, mean=0, std=1, **quick),
        tst_utils.calibrate(
            name, images, tmp_path / "given", preprocessing=tst_utils.Preprocessing.of(16, [0] * 3, [1] * 3), **quick
        ),
        tst_utils.load(tmp_path / "run", error_rate="none"),
    ]
    assert [model.preprocess(red)[:, 8, 8].round().tolist() for model in models] == [[0, 0, 1]] * 3
    with pytest.raises(tst_utils.TstError, match="another order"):
        tst_utils.calibrate(name, images, tmp_path / "rgb", channel_order="rgb", **quick)
