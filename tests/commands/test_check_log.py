"""A check of a log gives what a check of its images does."""

import csv
import gzip
import json
import shutil
import sys

import numpy as np
import pandas
import pytest
from helpers import refusal, run_tst

import tst_utils
from tst_utils.evaluation.findings import _are_picked_by_decision


@pytest.fixture(scope="module")
def logged(calibrated, tmp_path_factory):
    """New images with a copy and a calibration image among them, and their logs."""
    place = tmp_path_factory.mktemp("logs")
    new = shutil.copytree(calibrated.with_name("new"), place / "new")
    shutil.copy(min(new.glob("Coat/*")), new / "Coat/copy.png")
    shutil.copy(min(calibrated.parent.glob("photos/Coat/*")), new / "Coat/known.png")
    (place / "log.jsonl").write_text(text := run_tst("predict", calibrated, new, "--json").stdout)
    run_tst("predict", calibrated, new, "--csv", place / "log.csv")
    return place, [json.loads(line) for line in text.splitlines()]


def write_labels(path, records, key="id", **more):
    rows = [[record[key], record["path"].split("/")[-2], *(own(record) for own in more.values())] for record in records]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([[key, "label", *more], *rows])
    return path


def check(*words):
    return json.loads(run_tst("check", *words, "--json").stdout)


@pytest.mark.parametrize("name", ["log.jsonl", "log.csv"])
@pytest.mark.parametrize("key", [None, "id", "path"])
def test_a_log_gives_the_result_of_its_images(calibrated, logged, tmp_path, name, key):
    place, records = logged
    labels = ("--labels", write_labels(tmp_path / "labels.csv", records[::-1], key)) if key else ()
    expected = check(calibrated, place / "new", *() if key else ("--unlabelled",))
    assert (expected["n"], expected["independent"]) == (302, 300)
    assert check(calibrated, place / name, *labels) == expected


def test_a_log_is_read_as_people_save_it(calibrated, logged, tmp_path):
    place, text = logged[0], (logged[0] / "log.jsonl").read_text()
    (tmp_path / "powershell.txt").write_text(text, "utf-16", newline="\r\n")
    (tmp_path / "log.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    pandas.read_csv(place / "log.csv").to_csv(tmp_path / "excel.csv", sep=";", decimal=",", encoding="utf-8-sig")
    expected = check(calibrated, place / "log.jsonl")
    for file in tmp_path.iterdir():
        assert check(calibrated / "model.onnx", file) == expected


def test_labels_of_the_review_queue_give_no_overall_accuracy(calibrated, logged, tmp_path):
    place, records = logged
    records = [record for record in records if record["path"].split("/")[-1] not in ("copy.png", "known.png")]
    answered, held_back = ([own for own in records if (own["decision"] == "answer") == kind] for kind in (True, False))
    labels = write_labels(tmp_path / "labels.csv", held_back + answered[::20])
    found = tst_utils.check(calibrated, place / "log.jsonl", labels, out=tmp_path / "page")
    assert (found["labels_are_random"], found["accuracy"], found["coverage"], found["ece"]) == (False, None, None, None)
    for decision, figures in found["by_decision"].items():
        own = [record for record in held_back + answered[::20] if record["decision"] == decision]
        right = [100 * (record["label"] == record["path"].split("/")[-2]) for record in own]
        assert (figures["labelled"], figures["accuracy"]) == (len(own), pytest.approx(np.mean(right)) if own else None)
    assert found["error_among_answered"] == pytest.approx(100 - found["by_decision"]["answer"]["accuracy"])
    assert "no overall accuracy" in (tmp_path / "page/report.html").read_text()
    assert tst_utils.check(calibrated, place / "log.jsonl", write_labels(labels, records[::3]))["accuracy"] > 60


@pytest.mark.parametrize("labelled", [50, 300])
def test_a_random_sample_is_seldom_taken_for_a_picked_one(labelled):
    images, random = np.array([700, 250, 50]), np.random.default_rng(0)

    def share_flagged(weights):
        draws = random.multivariate_hypergeometric(weights, labelled, 300)
        return np.mean([_are_picked_by_decision(np.stack([images, drawn], 1)) for drawn in draws])

    assert share_flagged(images) <= 0.025
    assert share_flagged([150, 250, 50]) >= 0.98


def test_groups_come_with_the_labels(calibrated, logged, tmp_path):
    place, records = logged
    labels = write_labels(tmp_path / "labels.csv", records[:100], patient_id=lambda record: records.index(record) // 4)
    assert check(calibrated, place / "log.csv", "--labels", labels)["labelled"] == 25


def test_other_models_records_and_unclear_labels_are_not_taken(calibrated, logged, tmp_path):
    (place, records), log, labels = logged, tmp_path / "log.jsonl", tmp_path / "labels.csv"
    log.write_text(run_tst("predict", calibrated, place / "new/Coat", "--json", "--error-rate", 0.3).stdout)
    assert "No record" in refusal("check", calibrated, log)
    log.write_text(log.read_text() + (place / "log.jsonl").read_text())
    assert "102 records" in str(check(calibrated, log)["notes"])
    for text, message in {
        "id,label\nother,Coat": "No row",
        f"id,label\n{records[0]['id']},Coat\n{records[0]['id']},Sandal": "earlier row",
    }.items():
        labels.write_text(text)
        assert message in refusal("check", calibrated, log, "--labels", labels)
    assert "the model's own" in refusal("check", calibrated, log, "--labels", place / "log.csv")
    for damage in ({"probabilities": {"Coat": 1}}, {"ood_score": None}, {"ood_score": "(1)"}):
        log.write_text(json.dumps(records[0] | damage))
        assert "line 1" in refusal("check", calibrated, log)


def test_a_label_reaches_its_own_image_and_no_other(calibrated, logged, tmp_path):
    records, log, labels = logged[1][:3], tmp_path / "log.jsonl", tmp_path / "labels.csv"
    uploads = [record | {"path": "photo.png"} for record in (*records, records[0] | {"id": "again"})]
    log.write_text("\n".join(map(json.dumps, uploads)))
    labels.write_text("path,label\nphoto.png,Coat")
    assert "several different images" in refusal("check", calibrated, log, "--labels", labels)
    labels.write_text("id,path,label\nagain,photo.png,0\nrotated,photo.png,0")
    assert check(calibrated, log, "--labels", labels)["labelled"] == 1


def test_labels_that_were_corrected_in_place_are_not_passed_over(calibrated, logged, tmp_path):
    table, file = pandas.read_csv(logged[0] / "log.csv"), tmp_path / "corrected.csv"
    table.assign(label=table.path.str.split("/").str[-2]).to_csv(file, index=False)
    assert "--labels" in refusal("check", calibrated, file)
    assert check(calibrated, file, "--labels", file, "--label-column", "label") == check(calibrated, logged[0] / "new")


def test_an_archive_is_not_read_as_a_log_and_a_damaged_log_is_named(calibrated, logged, tmp_path, monkeypatch):
    (tmp_path / "log.jsonl.gz").write_bytes(gzip.compress((logged[0] / "log.jsonl").read_bytes())[:-200])
    assert "log.jsonl.gz" in refusal("check", calibrated, tmp_path / "log.jsonl.gz")
    monkeypatch.setitem(sys.modules, "pyarrow", None)  # As in the light install.
    archive = shutil.make_archive(tmp_path / "new", "zip", logged[0] / "new")
    assert check(calibrated, archive, "--unlabelled")["n"] == 302
