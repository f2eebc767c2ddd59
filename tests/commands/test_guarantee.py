"""Promises as users meet them: in `fit`, `tst calibrate`, `tst predict` and `tst export`."""

import csv
import json
import pickle
import re
import shutil
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import (
    NO_ONNX,
    NO_PROMISE,
    ROOT,
    assert_onnx_agrees,
    call_tst,
    contents,
    load_run,
    mean_result,
    overconfident_logits,
    record_of,
    refusal,
    run_tst,
    set_aside,
    training,
    write_class_folders,
)
from safetensors.numpy import load_file
from scipy.special import softmax

import tst_utils
from tst_utils import TstError
from tst_utils.training.run import Run

LOGITS, LABELS = overconfident_logits(2000, 3)
STORED = ROOT / "tests/stored"
MEMORY = """
from dataclasses import dataclass
import numpy as np, tst_utils

@dataclass
class Memory(tst_utils.Calibrator):
    rows: np.ndarray
    truth: np.ndarray

    @classmethod
    def fit(cls, data):
        return cls(data.logits, np.eye(3, dtype="float32")[data.labels])

    def log_probabilities(self, inputs):
        return inputs.logits + 9 * (inputs.logits[:, None] == self.rows).all(2).astype("float32") @ self.truth
"""


@dataclass
class Spy(tst_utils.Calibrator):
    seen: ClassVar[set] = set()

    @classmethod
    def fit(cls, data):
        cls.seen.update(map(bytes, data.logits.astype(np.float32)))
        return cls()

    def log_probabilities(self, inputs):
        return inputs.logits


def test_the_rows_that_set_the_thresholds_are_in_no_fit(monkeypatch, tmp_path):
    monkeypatch.setattr("tst_utils.calibrators.scaling.Unchanged", Spy)
    tst_utils.fit(LOGITS, LABELS, method="base", error_rate=0.2).save(tmp_path)
    held_out = load_file(tmp_path / "held-out.safetensors")["logits"]
    assert (len(held_out), len(Spy.seen)) == (1000, 1000)
    assert not Spy.seen & set(map(bytes, held_out))


@pytest.mark.usefixtures("brief_heads")
@pytest.mark.parametrize("flags", [(), ("--shift-aware",)], ids=["plain", "shift-aware"])
def test_the_images_that_set_the_thresholds_shape_nothing_else(wrn_run, tmp_path, flags):
    """They are replaced, and the calibrator, its choice, the OOD reference and the rule for unusual images stay."""
    images, spare = write_class_folders(tmp_path / "images", 30), write_class_folders(tmp_path / "spare", 30, skip=30)
    words = "calibrate", "--model", wrn_run, "--data", images, "--error-rate", 0.6, *NO_ONNX, *flags
    words += "--latent-dims", 2, "--members", 1, "--out"
    run_tst(*words, tmp_path / "one", status=0)
    for file in set_aside(tmp_path / "one", sorted(images.rglob("*.png"))):
        min(spare.glob(f"{file.parent.name}/*")).replace(file)
    run_tst(*words, tmp_path / "two")
    one, two = contents(tmp_path / "one"), contents(tmp_path / "two")
    same = {str(name) for name in one if one[name] == two[name]}
    assert {"calibrator.safetensors", "tables/choice.csv"} <= same
    assert "held-out.safetensors" not in same
    for key in ("ood_below", "unusual_above", "margin_offset", "margin_slope"):
        first, second = (record_of(tmp_path / name)["thresholds"][key] for name in ("one", "two"))
        assert first == second not in (0, None)


@pytest.mark.parametrize("confidence", [None, 0.95])
def test_too_few_rows_answer_nothing_and_say_how_many_would_do(capsys, confidence):
    sure = 20 * np.eye(3)[LABELS] + LOGITS / 9
    few = tst_utils.fit(sure[:117], LABELS[:117], error_rate=0.05, confidence=confidence)
    assert re.search("takes 118 independent calibration images, and there are 117", capsys.readouterr().err)
    assert (few.guaranteed, set(few.decide(sure).decision)) == (False, {"review"})
    enough = tst_utils.fit(sure[:118], LABELS[:118], error_rate=0.05, confidence=confidence)
    assert enough.guaranteed
    assert np.mean(enough.decide(sure).decision == "answer") > 0.9
    assert not tst_utils.fit(LOGITS, LABELS).guaranteed


def test_a_model_that_answers_nothing_is_stored_and_ends_with_4_until_no_promise_is_asked(tmp_path):
    np.savez(tmp_path / "few.npz", logits=LOGITS[:60], labels=LABELS[:60])
    words = "calibrate", "--predictions", tmp_path / "few.npz", "--out"
    for _ in range(2):
        assert "takes 118" in run_tst(*words, tmp_path / "strict", status=4).stderr
    run_tst(*words, tmp_path / "free", *NO_PROMISE, status=0)
    run_tst("export", tmp_path / "strict", "--out", tmp_path / "copy", status=0)
    run_tst("export", tmp_path / "strict", *NO_PROMISE, "--out", tmp_path / "freed", status=0)
    strict, free, freed = (tst_utils.load_calibrator(tmp_path / name) for name in ("strict", "free", "freed"))
    assert [set(model.decide(LOGITS).decision) for model in (strict, free, freed)] == [{"review"}, *[{"answer"}] * 2]
    assert not any(model.guaranteed for model in (strict, free, freed))
    assert tst_utils.score(strict.predict_proba(LOGITS), LABELS).nll < 0.8 * tst_utils.score(LOGITS, LABELS).nll
    for flags, decision in (((), "review"), (NO_PROMISE, "answer")):
        lines = run_tst("predict", tmp_path / "strict", tmp_path / "few.npz", "--json", *flags).stdout.splitlines()
        assert {json.loads(line)["decision"] for line in lines} == {decision}


def test_too_few_images_of_every_class_answer_nothing(tmp_path):
    tst_utils.fit(LOGITS[:300], LABELS[:300], error_rate=0.3).save(tmp_path / "old")
    words = "export", tmp_path / "old", "--per-class", "--error-rate", 0.05, "--out", tmp_path / "new"
    assert "each class needs 160" in run_tst(*words, status=4).stderr
    new = tst_utils.load_calibrator(tmp_path / "new")
    assert (new.guaranteed, new.decide(LOGITS).abstain.all()) == (False, True)


def test_repeated_rows_and_rows_of_one_patient_count_once(tmp_path):
    """50 images are too few for a proof, and so are 250 that hold nothing more."""
    logits, labels = np.tile(20 * np.eye(3)[LABELS[:50]] + LOGITS[:50] / 9, (5, 1)), np.tile(LABELS[:50], 5)
    jittered, patients = logits + LOGITS[:250] / 100, np.tile(np.arange(50), 5)
    files = {"repeated": {"logits": logits}, "patients": {"logits": jittered, "patient_id": patients}}
    for name, arrays in files.items():
        np.savez(tmp_path / f"{name}.npz", labels=labels, **arrays)
        words = "calibrate", "--predictions", tmp_path / f"{name}.npz", "--out"
        assert "and there are 50." in run_tst(*words, tmp_path / name, status=4).stderr
    run_tst(*words, tmp_path / "apart", "--group-column", "none", status=0)
    assert not tst_utils.fit(jittered, labels, groups=patients, error_rate=0.05).guaranteed
    calibrator = tst_utils.fit(logits, labels, groups=range(250), error_rate=0.05)
    assert calibrator.guaranteed
    assert tst_utils.check(calibrator, jittered, labels, groups=patients)["independent"] == 50


def test_a_group_is_on_one_side_of_every_fold(tmp_path):
    """A calibrator that remembers its rows would win wherever it is judged on a patient whom it has seen."""
    (tmp_path / "memory.py").write_text(MEMORY)
    arrays = {"logits": LOGITS[:150], "labels": LABELS[:150], "subject": np.arange(150)}
    np.savez(tmp_path / "given.npz", **{name: values.repeat(4, axis=0) for name, values in arrays.items()})
    flags = "--calibrators", f"{tmp_path}/memory.py:Memory", "--error-rate", 0.4
    printed = run_tst("calibrate", "--predictions", tmp_path / "given.npz", "--out", tmp_path / "out", *flags).stdout
    assert "a random image of a new group" in printed
    with (tmp_path / "out/tables/choice.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert (rows[-1]["Images"], rows[-1]["NLL"]) == ("75", rows[0]["NLL"])
    assert mean_result(tmp_path / "out", "Memory", "test", "nll") == mean_result(
        tmp_path / "out", "base", "test", "nll"
    )


def test_a_served_run_proves_its_rate_on_its_test_images(stored_run, images, tmp_path):
    files = sorted(images.rglob("*.png"))
    strict = tst_utils.load(stored_run, error_rate=0.002)
    assert (strict.guaranteed, {answer.abstain for answer in strict.predict_many(files)}) == (False, {True})
    printed = run_tst("export", stored_run, "--error-rate", 0.3, "--out", tmp_path / "model", status=0).stdout
    assert "Promised with 95% confidence" in printed
    model = tst_utils.load(tmp_path / "model")
    assert model.guaranteed
    assert "answer" in {answer.decision for answer in model.predict_many(files)}
    test_labels = load_run(stored_run).splits.sets["test"].labels.tolist()
    held_out = iter(test_labels)
    assert all(label in held_out for label in load_file(tmp_path / "model/held-out.safetensors")["labels"])
    words = "export", tmp_path / "model", "--error-rate", 0.002, "--onnx", tmp_path / "strict.onnx"
    assert re.search(r"takes \S+ independent test images", run_tst(*words, status=4).stderr)
    assert "answer" not in {answer.decision for answer in tst_utils.load(words[-1]).predict_many(files)}


def test_a_rate_out_of_reach_is_said_with_one_that_can_be_had(tmp_path):
    np.savez(tmp_path / "given.npz", logits=LOGITS, labels=LABELS)
    words = "--predictions", tmp_path / "given.npz", "--out", tmp_path / "strict", "--error-rate", 0.01
    rate, share = re.search(
        r"can be promised is (\S+)% \(answering (\d+)%", run_tst("calibrate", *words, status=4).stderr
    ).groups()
    page = (tmp_path / "strict/report.html").read_text()
    assert ("cannot be promised" in page, "Promised with" in page) == (True, False)
    strict = tst_utils.load_calibrator(tmp_path / "strict")
    assert (strict.guaranteed, strict.decide(LOGITS).abstain.all()) == (False, True)
    printed = run_tst(
        "export", tmp_path / "strict", "--error-rate", float(rate) / 100, "--out", tmp_path / "new"
    ).stdout
    assert re.search(f"Promised with 95% confidence: .* at most {rate}%", printed)
    assert float(re.search(r"It answers (\S+)%", printed)[1]) == pytest.approx(int(share), abs=0.55)


def test_a_class_with_too_few_images_is_named_reviewed_and_always_listed(capsys):
    kept = ((LABELS != 2) & (LOGITS.argmax(1) != 2)) | (np.arange(2000) < 60)
    promise = {"error_rate": 0.25, "coverage": 0.95, "per_class": True}
    calibrator = tst_utils.fit(LOGITS[kept], LABELS[kept], classes=["cat", "dog", "gnu"], **promise)
    assert re.findall("Too few images .*(?:for|of) (.*), so", capsys.readouterr().err) == ["gnu", "gnu"]
    answers = calibrator.decide(LOGITS)
    assert calibrator.guaranteed
    assert set(answers.label[answers.decision == "answer"]) == {0, 1}
    assert answers.shortlist[:, 2].all()
    assert answers.shortlist[np.arange(2000), answers.label].all()


@pytest.mark.parametrize(
    ("promise", "message"),
    [
        ({"confidence": 0.9}, "needs --error-rate"),
        ({"per_class": True}, "needs something to promise"),
        ({"coverage": 95}, "For 95%, write 0.95"),
        ({"error_rate": "none", "confidence": 0.9}, "needs --error-rate"),
        ({"error_rate": 0}, "above 0"),
        ({"error_rate": 0.1, "confidence": 0.05}, "at least 0.5"),
    ],
)
def test_a_promise_that_means_nothing_is_named(promise, message):
    with pytest.raises(TstError, match=message):
        tst_utils.fit(LOGITS, LABELS, **promise)


def test_new_thresholds_are_those_of_a_new_fit_and_keep_what_is_not_given(tmp_path):
    tst_utils.fit(LOGITS, LABELS, error_rate=0.1, coverage=0.9, per_class=True).save(tmp_path / "old")
    tst_utils.fit(LOGITS, LABELS, error_rate=0.2, coverage=0.9).save(tmp_path / "direct")
    before = contents(tmp_path / "old")
    for _ in range(2):
        run_tst("export", tmp_path / "old", "--error-rate", 0.2, "--no-per-class", "--out", tmp_path / "new")
    assert contents(tmp_path / "new") == contents(tmp_path / "direct")
    assert "not empty" in refusal("export", tmp_path / "old", "--error-rate", 0.2, "--out", tmp_path / "old")
    assert "no network" in refusal("export", tmp_path / "old", "--onnx", tmp_path / "m.onnx")
    assert contents(tmp_path / "old") == before


def test_rows_that_served_the_fit_never_give_a_guarantee(tmp_path):
    tst_utils.fit(LOGITS, LABELS).save(tmp_path / "old")
    words = "export", tmp_path / "old", "--error-rate", 0.2, "--coverage", 0.9, "--out", tmp_path / "new"
    assert "No images were held out" in run_tst(*words, status=4).stderr
    new = tst_utils.load_calibrator(tmp_path / "new")
    assert (new.guaranteed, new.decide(LOGITS).abstain.all(), new.decide(LOGITS).shortlist.all()) == (False, True, True)


@pytest.mark.parametrize("model", ["v1/model-linear", "v1/model-onnx", "v2/calibrator"])
def test_a_model_from_before_the_promises_says_what_to_run(model, tmp_path):
    assert "Run `tst calibrate`" in refusal("export", STORED / model, "--error-rate", 0.2, "--out", tmp_path / "new")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stored_as", ["pytorch", "onnx"])
def test_a_model_changes_its_mind_without_images_and_onnx_decides_as_python(stored_run, tmp_path, stored_as):
    images = write_class_folders(tmp_path / "images", 60, ["Trouser", "Pullover", "Coat"])
    model, settings = stored_run, {"error_rate": 0.01, "cache_dir": tmp_path / "cache"}
    if stored_as == "onnx":
        backbone = (run := Run.open(stored_run)).load_backbone()
        model = backbone.network
        settings |= {"classes": run.classes, "preprocessing": backbone.preprocessing}
    tst_utils.calibrate(model, images, tmp_path / "old", **settings)
    files = [path.read_bytes() for path in sorted(images.rglob("*.png"))]  # The images on the thresholds among them.
    shutil.rmtree(images)
    shutil.rmtree(tmp_path / "cache")

    promise = "--error-rate", 0.6, "--confidence", 0.6, "--coverage", 0.8, "--per-class"
    run_tst("export", tmp_path / "old", *promise, "--out", tmp_path / "new", "--onnx", tmp_path / "new.onnx")
    shutil.rmtree(tmp_path / "old")
    new = tst_utils.load(tmp_path / "new")
    answers = [new.predict(file) for file in files]
    assert new.guaranteed
    assert {answer.decision for answer in answers} >= {"answer", "reject"}
    assert max(len(answer.shortlist) for answer in answers) > 1
    for answer in answers:
        assert answer.decision == ("reject" if answer.ood else "review" if answer.abstain else "answer")
        assert answer.shortlist == sorted({answer.label, *answer.shortlist}, key=answer.probabilities.get, reverse=True)
    assert_onnx_agrees(new, tmp_path / "new.onnx", files)
    assert not (tmp_path / "new/report.html").exists()
    strict = pickle.loads(pickle.dumps(tst_utils.load(tmp_path / "new", error_rate=0.01)))
    assert all(strict.predict(file).abstain for file in files[::20])


def test_the_csv_holds_what_the_json_does_and_outlives_a_damaged_image(stored_run, images, tmp_path):
    (images / "Coat").rename(images / "=1+1")
    run_tst("export", stored_run, "--coverage", 0.95, "--error-rate", 0.3, "--out", tmp_path / "model")
    words = "predict", tmp_path / "model", images
    answers = [json.loads(line) for line in run_tst(*words, "--json").stdout.splitlines()]
    (images / "broken.png").write_bytes(b"junk")
    assert call_tst(*words, "--csv", tmp_path / "answers.csv").returncode == 2
    with (tmp_path / "answers.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    for row, answer in zip(rows, answers, strict=True):
        assert json.loads(row.pop("shortlist")) == answer.pop("shortlist")
        answer |= {f"p_{name}": value for name, value in answer.pop("probabilities").items()}
        answer |= {"shift_score": None} | answer.pop("signals")
        assert row == {name: "" if value is None else str(value) for name, value in answer.items()}
    assert "part of a calibrated model" in refusal(*words, "--csv", tmp_path / "model/calibrated.yaml")
    assert "accuracy" not in tst_utils.check(tmp_path / "model", tmp_path / "answers.csv")  # Its labels are no truth.
    assert "an input" in refusal(*words, tmp_path / "answers.csv", "--csv", tmp_path / "answers.csv")


def test_a_prediction_can_be_built_as_in_the_first_release():
    assert tst_utils.Prediction("cat", 0.9, False, False, 0.5, {"cat": 0.9, "dog": 0.1}).label == "cat"


def test_equal_outputs_of_different_images_all_count():
    """A tree's unsure leaves have full precision. Merging them would hide its mistakes behind its sure leaves."""
    random = np.random.default_rng(0)
    leaves = np.r_[np.ones(30), random.uniform(0.5, 0.9, 30)]
    chance = random.choice(leaves, 4000)
    probabilities, labels = np.c_[1 - chance, chance], 1 * (random.random(4000) < chance)
    answered = tst_utils.fit(probabilities, labels, error_rate=0.05).decide(probabilities).decision == "answer"
    assert answered.mean() > 0.45
    assert (1 - chance[answered]).mean() <= 0.05


def test_saturated_rows_of_a_repeated_file_do_not_outweigh_its_mistakes(tmp_path):
    probabilities = np.where(np.arange(300)[:, None] % 2, np.eye(3)[LABELS[:300]], softmax(LOGITS[:300] / 3, 1))
    np.savez(tmp_path / "given.npz", probs=np.tile(probabilities, (5, 1)), labels=np.tile(LABELS[:300], 5))
    assert "1,500 rows count as 300 independent" in run_tst("score", tmp_path / "given.npz", "--json").stderr


def test_a_limit_does_not_favour_large_groups(tmp_path):
    """Lone images are hard, and those of large groups easy. A new group is mostly a lone image."""
    groups = np.r_[np.arange(1600), 1600 + np.arange(400).repeat(40)]
    rows = groups % 2000
    logits = np.where(groups[:, None] < 1600, LOGITS[rows] / 9 * [1, 0, 0], 9 * np.eye(3)[LABELS[rows]])
    np.savez(tmp_path / "given.npz", logits=logits, labels=LABELS[rows], patient=groups)
    run_tst("calibrate", "--predictions", tmp_path / "given.npz", "--limit", 1000, "--out", tmp_path / "out")
    answered = tst_utils.load_calibrator(tmp_path / "out").decide(logits[:1600]).decision == "answer"
    assert answered.mean() < 0.1


def test_a_column_of_a_studys_arms_cannot_blind_a_check(tmp_path):
    tst_utils.fit(LOGITS, LABELS, error_rate=0.2).save(tmp_path / "model")
    labels = np.where(np.arange(2000) % 3, LABELS, (LABELS + 1) % 3)
    np.savez(tmp_path / "new.npz", logits=LOGITS, labels=labels, group=np.tile(["control", "treated"], 1000))
    words = "check", tmp_path / "model", tmp_path / "new.npz", "--fail-on-drift"
    assert "count as only 2" in refusal(*words)
    run_tst(*words, "--group-column", "none", status=3)


def test_a_dataframes_ids_are_no_class_even_as_floats():
    frame = pd.DataFrame(LOGITS).assign(patient_id=np.r_[np.nan, np.arange(1999) // 2])
    assert tst_utils.score(frame, LABELS).accuracy == tst_utils.score(LOGITS, LABELS).accuracy
    assert tst_utils.fit(LOGITS, LABELS, groups=frame["patient_id"].astype("Int64"), error_rate=0.4).guaranteed


def test_a_runs_groups_and_validation_images_are_known_among_new_images(tmp_path):
    def table(name, files, first_case):
        cells = {"path": files, "label": [file.parent.name for file in files]}
        pd.DataFrame(cells | {"case": first_case + np.arange(len(files)) // 2}).to_csv(tmp_path / name, index=False)
        return tmp_path / name

    files, run = sorted(write_class_folders(tmp_path / "images", 90).rglob("*.png")), tmp_path / "run"
    run_tst(*training(table("old.csv", files[::3], 0), run), "--group-column", "case")
    words = "calibrate", "--model", run, *NO_ONNX, "--error-rate", 0.5, "--data"
    assert "Leaving out" in call_tst(*words, table("same.csv", files[1::3], 0), "--out", tmp_path / "same").stderr

    picked_the_epoch = files[::3][np.load(run / "split.npz")["val"][0]]
    new = table("new.csv", [*files[1::3], *files[2::3], picked_the_epoch], 1000)
    run_tst(*words, new, "--out", tmp_path / "new")
    assert pd.read_csv(tmp_path / "new/tables/choice.csv")["Images"].min() > 30

    run_tst("features", run, "--data", new, "--group-column", "case", "--out", tmp_path / "arrays.npz")
    assert "count as 91 independent" in run_tst("score", tmp_path / "arrays.npz", "--json").stderr
    assert "is an input" in refusal("predict", run, files[0], "--csv", tmp_path / "old.csv", "--overwrite")


def test_a_table_about_the_images_gives_their_groups(stored_run, images, tmp_path):
    names = [file.name for file in sorted(images.rglob("*.png"))]
    pd.DataFrame({"filename": names, "case_id": np.arange(120) // 2}).to_csv(images / "patient_info.csv", index=False)
    words = "calibrate", "--model", stored_run, "--data", images, *NO_ONNX, "--out", tmp_path / "model"
    assert "and there are 60." in run_tst(*words, status=4).stderr


def test_a_folder_of_the_release_is_not_vouched_for_where_it_is_wrong(tmp_path):
    np.savez(tmp_path / "given.npz", logits=LOGITS[:60], labels=LABELS[:60])
    for name, flags, status in (("estimated", (), 4), ("forgetful", ("--class-names", 0, 1, 2), 2)):
        words = "calibrate", "--predictions", tmp_path / "given.npz", *flags, "--out", tmp_path / name
        run_tst(*words, status=4)
        record = yaml.safe_load((file := tmp_path / name / "calibrated.yaml").read_text())
        record["thresholds"]["abstain_below"] = 0.5
        file.write_text(yaml.safe_dump(record | {"format_version": 5}))
        before = contents(tmp_path / name)
        assert "another --out" in run_tst(*words, status=status).stderr
        assert contents(tmp_path / name) == before
        assert "answer" in tst_utils.load_calibrator(tmp_path / name).decide(LOGITS).decision
