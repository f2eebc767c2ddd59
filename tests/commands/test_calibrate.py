import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import (
    NO_ONNX,
    calibration_images,
    contents,
    edit_record,
    fingerprint,
    image_counts,
    load_run,
    mean_result,
    record_of,
    refusal,
    results,
    run_tst,
    set_aside,
    training,
    write_class_folders,
)
from safetensors.torch import load_file, save_file

from tst_utils import TstError, calibrate, fit, load
from tst_utils.console import Notes
from tst_utils.data.classes import match_classes
from tst_utils.training.run import Run


@pytest.mark.parametrize(
    ("classes", "outputs", "expected"),
    [
        (["cat", "Golden_Retriever"], ["golden retriever", "bird", "cat"], [2, 0]),
        (["tabby", "bullfrog"], ["bullfrog, Rana catesbeiana", "tabby, tabby cat"], [1, 0]),
        (["T-shirt_top", "Coat"], ["Coat", "T-shirt/top"], [1, 0]),
        (["0", "1", "2"], ["a", "b", "c"], [0, 1, 2]),
        (["1", "2"], ["2", "1"], [1, 0]),
        (["0", "1"], list("abcdefgh"), None),
        (["cat", "dgo"], ["cat", "dog"], None),
        (["crane", "cat"], ["crane", "crane", "cat"], None),
        (["a", "b"], None, None),
    ],
)
def test_classes_are_matched_by_name(classes, outputs, expected):
    notes = Notes()
    assert match_classes(classes, outputs, notes.add) == expected
    assert ("new classifier" in "".join(notes.lines)) == (expected is None)


@pytest.mark.parametrize(("wrong", "is_suspected"), [(2, True), (30, False)])
def test_a_nearly_perfect_calibration_set_is_suspected(capsys, wrong, is_suspected):
    fit(np.c_[np.zeros(1000), np.linspace(1, 2, 1000)], 1 * (np.arange(1000) >= wrong), method="temperature")
    assert ("probably trained on" in capsys.readouterr().err) == is_suspected


@pytest.fixture(scope="module")
def overconfident(stored_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("overconfident")
    weights = load_file(stored_run / "model.safetensors")
    save_file(
        {name: tensor * (5 if name.startswith("fc3") else 1) for name, tensor in weights.items()},
        folder / "w.safetensors",
    )
    run_tst(
        "train-base",
        "--dataset",
        "demo",
        "--model",
        "cnn",
        "--limit",
        300,
        "--init-weights",
        folder / "w.safetensors",
        "--epochs",
        0,
        "--out",
        folder / "run",
    )
    return folder / "run"


def test_an_overconfident_model_is_mended_from_one_pass(overconfident, tmp_path, backbone_passes):
    images, out = write_class_folders(tmp_path / "images", 60, ["Shirt", "Pullover", "Coat"]), tmp_path / "model"
    words = "--model", overconfident, "--data", images, "--out", out, "--cache-dir", tmp_path / "cache"
    output = run_tst("calibrate", *words)
    record = record_of(out)
    assert 180 <= sum(backbone_passes) < 200  # A few images check the ONNX model.
    assert record["classes"] == ["Pullover", "Coat", "Shirt"]
    assert "--keep-all-classes" in output.stderr
    assert mean_result(out, record["method"], "test", "nll") < 0.8 * mean_result(out, "base", "test", "nll")
    assert "The calibrated model uses" in (out / "report.html").read_text()
    assert not any("tst" in model for model, *_ in results(out))  # No head was asked for.
    assert "To try TST and V-TST heads too" in (out / "report.html").read_text()

    before = contents(out)
    assert run_tst("calibrate", *words).stdout == output.stdout
    assert "--error-rate is 0.05 there" in refusal("calibrate", *words, "--error-rate", 0.2)
    next(images.rglob("*.png")).unlink()
    assert "other images" in refusal("calibrate", *words)
    assert contents(out) == before


def test_a_folder_from_when_heads_were_the_default_is_found_finished(overconfident, images, tmp_path):
    out = tmp_path / "model"
    words = "--model", overconfident, "--data", images, "--out", out, *NO_ONNX
    run_tst("calibrate", *words)
    edit_record(out, lambda record: record["origin"]["settings"].update(latent_dims=[32, 64, 128]))
    assert "--latent-dims is [32, 64, 128] there" in refusal("calibrate", *words)
    edit_record(out, lambda record: record["origin"].pop("head_dims"))
    assert "already calibrated" in run_tst("calibrate", *words).stderr
    assert "already calibrated" in run_tst("calibrate", *words, "--latent-dims", 32, 64, 128).stderr
    assert "--latent-dims is" in refusal("calibrate", *words, "--latent-dims", 32)


@pytest.mark.usefixtures("brief_heads")
def test_test_images_take_no_part_in_the_fit_the_choice_or_the_thresholds(overconfident, tmp_path):
    flags = "--latent-dims", 2, "--members", 1, "--shift-aware", "--error-rate", 0.4, *NO_ONNX
    for name, skip in (("one", 40), ("two", 80)):
        data, out = tmp_path / name, tmp_path / f"{name}.model"
        write_class_folders(data / "val", 40, ["Shirt", "Coat"])
        write_class_folders(data / "test", 10, ["Shirt", "Coat"], skip=skip)
        run_tst("calibrate", "--model", overconfident, "--data", data, "--out", out, *flags)
    for name in ("calibrator.safetensors", "tables/choice.csv"):
        assert (tmp_path / "one.model" / name).read_bytes() == (tmp_path / "two.model" / name).read_bytes()
    one, two = (record_of(tmp_path / f"{name}.model") for name in ("one", "two"))
    assert (one["method"], one["thresholds"]) == ("shift-temperature", two["thresholds"])
    assert "shift-temperature was asked for" in one["origin"]["choice"]
    choice, heads = pd.read_csv(out / "tables/choice.csv"), {"tst-z2", "tst-z2+ensemble", "vtst-z2", "vtst-z2+ensemble"}
    assert set(choice["Images"]) == {40}
    assert heads <= set(choice["Candidate"]) & {model for model, *_ in results(out)}
    assert "--full-heads" not in "".join(one["origin"]["summary"])


def test_a_class_that_has_no_image_is_served_as_the_model_knows_it(overconfident, tmp_path):
    classes = [name for name in Run.open(overconfident).classes if name != "Trouser"]
    images = write_class_folders(tmp_path / "images", 25, [name for name in classes if "/" not in name])
    words = "--model", overconfident, "--data", images, "--out", tmp_path / "model", "--latent-dims", 32
    printed = run_tst("calibrate", *words).stdout
    assert not any("tst" in model for model, *_ in results(tmp_path / "model"))  # A head would never name it.
    assert re.search("'Trouser'.*, so no promise covers", printed)
    trousers = sorted(write_class_folders(tmp_path / "new", 50, ["Trouser"]).rglob("*.png"))
    calibrated, own = (
        np.mean([answer.label == "Trouser" for answer in model.predict_many(trousers)])
        for model in (load(tmp_path / "model"), load(overconfident, head="base"))
    )
    assert calibrated >= own - 0.02 > 0.5


@pytest.mark.usefixtures("brief_heads")
def test_other_classes_get_a_new_classifier_and_say_so(stored_run, tmp_path):
    images = write_class_folders(tmp_path / "images", 30, ["Trouser", "Sandal"])
    (images / "Trouser").rename(images / "<b>legs")
    output = run_tst("calibrate", "--model", stored_run, "--data", images, "--out", tmp_path / "model")
    assert "new classifier" in output.stderr
    page = (tmp_path / "model/report.html").read_text()
    assert "new classifier" in page
    assert "new classifier" not in re.search('<div class="warnings">.*?</div>', page)[0]
    assert "(a new linear classifier on the model" in page
    assert "<b>" not in page
    answers = run_tst("predict", tmp_path / "model", images / "<b>legs", "--json").stdout.splitlines()
    assert [json.loads(line)["label"] for line in answers].count("<b>legs") >= 27


def test_unusable_input_is_refused_early(stored_run, tmp_path, backbone_passes):
    def refused(images, out="model", *flags):
        return refusal("calibrate", "--model", stored_run, "--data", images, "--out", tmp_path / out, *flags)

    assert "single class" in refused(write_class_folders(tmp_path / "single", 40, ["Coat"]))
    assert "at least 20" in refused(write_class_folders(tmp_path / "few", 5))
    shutil.copytree(tmp_path / "few", tmp_path / "taken")
    assert "already holds other files" in refused(tmp_path / "few", "taken")
    enough = write_class_folders(tmp_path / "enough", 15)
    assert "own data" in refused(enough, "model", "--ood", tmp_path / "few/../enough")
    with pytest.raises(TstError, match="Did you mean hf:microsoft/resnet-50"):
        calibrate("microsoft/resnet-50", enough, tmp_path / "model")
    assert backbone_passes == []


def test_a_run_is_calibrated_on_its_own_validation_images_whatever_the_path_and_the_limit(tmp_path):
    images, run, out = write_class_folders(tmp_path / "images", 60), tmp_path / "run", tmp_path / "model"
    run_tst(*training(images, run))
    words = "calibrate", "--model", run, "--limit", 21, "--error-rate", 0.5, *NO_ONNX, "--out", out, "--data"
    run_tst(*words, images)
    val, test = (set(load_run(run).splits.sets[name].fingerprints.tolist()) for name in ("val", "test"))
    used, proving = calibration_images(out), set(map(fingerprint, set_aside(out, sorted(images.rglob("*.png")))))
    assert (len(used), used - test < val) == (21, True)
    assert set() < proving <= used & test  # The validation images picked the epoch.
    mistaken = set(map(fingerprint, pd.read_csv(out / "tables/mistakes.csv")["Image"]))
    assert (image_counts(out)["test"], mistaken <= test - used) == (len(test) / 2, True)

    (tmp_path / "link").symlink_to(images)
    shutil.copytree(images, tmp_path / "copy")
    for spelling in ("run/../images", "link", "copy"):
        assert "already calibrated" in run_tst(*words, tmp_path / spelling).stderr


def test_very_unequal_classes_stand_in_the_report(stored_run, tmp_path):
    write_class_folders(write_class_folders(tmp_path / "images", 100, ["Coat"]), 5, ["Shirt"])
    run_tst("calibrate", "--model", stored_run, "--data", tmp_path / "images", "--out", tmp_path / "model", *NO_ONNX)
    assert (
        "very unequal: the val split has 100 images of Coat and 5 of Shirt"
        in (tmp_path / "model/report.html").read_text()
    )
