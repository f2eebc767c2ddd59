"""`tst check` and `tst_utils.check`."""

import json
import shutil
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, call_tst, contents, overconfident_logits, refusal, run_tst, streamed, write_class_folders
from PIL import Image, ImageFilter
from scipy.special import softmax

import tst_utils
from tst_utils import TstError
from tst_utils.evaluation import monitor

NAMES = ["cat", "dog", "Gnu"]
LOGITS, LABELS = overconfident_logits(3000, 3)
NEW, NEW_LABELS = overconfident_logits(3000, 3, seed=1)


@pytest.fixture(scope="module")
def calibrator():
    return tst_utils.fit(LOGITS, LABELS, classes=NAMES, error_rate=0.15, coverage=0.9)


@pytest.fixture
def saved(calibrator, tmp_path):
    calibrator.save(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.fixture(scope="module")
def shipped(stored_run, tmp_path_factory):
    """A model, its calibration images, new labelled ones, and those blurred in a flat folder."""
    folder = tmp_path_factory.mktemp("shipped")
    old, new = write_class_folders(folder / "old", 100), write_class_folders(folder / "new", 40, skip=100)
    run_tst("calibrate", "--model", stored_run, "--data", old, "--out", folder / "model", "--error-rate", 0.1)
    (folder / "blurred").mkdir()
    for file in new.rglob("*.png"):
        Image.open(file).filter(ImageFilter.GaussianBlur(1.5)).save(folder / "blurred" / f"<i>{file.name}")
    return folder


def test_labelled_figures_are_those_of_the_answers(calibrator):
    found, answers = tst_utils.check(calibrator, NEW, NEW_LABELS), calibrator.decide(NEW)
    right, answered = answers.label == NEW_LABELS, answers.decision == "answer"
    covered = answers.shortlist[np.arange(3000), NEW_LABELS]
    for figures, true, predicted in (
        (found, NEW_LABELS >= 0, NEW_LABELS >= 0),
        (found["per_class"]["dog"], NEW_LABELS == 1, answers.label == 1),
    ):
        expected = {
            "n": true.sum(),
            "accuracy": 100 * right[true].mean(),
            "coverage": 100 * covered[true].mean(),
            "answered": 100 * answered[predicted].mean(),
            "error_among_answered": 100 * (~right)[answered & predicted].mean(),
            "ece": tst_utils.score(answers.probabilities[predicted], NEW_LABELS[predicted]).ece,
        }
        assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-4)
        assert all(low < figures[name] < high for name, (low, high) in figures["intervals"].items())
    assert list(found["class_shares"].values()) == pytest.approx(np.bincount(NEW_LABELS) / 30)
    assert found["estimated_accuracy"] == pytest.approx(found["accuracy"], abs=3)
    assert (found["drift"], found["promise_contradicted"]) == (False, False)
    assert "accuracy" not in tst_utils.check(calibrator, NEW)


def test_a_kept_promise_is_seldom_contradicted_and_a_broken_one_is():
    contradicted = 0
    for seed in range(30):
        fitted = tst_utils.fit(*overconfident_logits(200, 3, seed=seed + 2), method="temperature", coverage=0.9)
        contradicted += tst_utils.check(fitted, NEW, NEW_LABELS)["promise_contradicted"]
    assert contradicted <= 3  # A binomial test, which forgets that the promise is a mean, contradicts 40%.
    per_class = tst_utils.fit(LOGITS, LABELS, classes=NAMES, error_rate=0.15, coverage=0.9, per_class=True)
    found = tst_utils.check(per_class, NEW, np.where((NEW_LABELS == 1) & (np.arange(3000) % 3 == 0), 0, NEW_LABELS))
    assert any("answers of dog are wrong" in line for line in found["contradictions"])
    assert any("images of cat" in line for line in found["contradictions"])
    assert not any("Gnu" in line for line in found["contradictions"])


def test_rounded_predictions_pass_for_drift_only_if_the_old_ones_were_not_and_that_is_said():
    old, new = (softmax(np.round(logits / 12) * 4, 1) for logits in (LOGITS, NEW))
    found = tst_utils.check(tst_utils.fit(old[:1500], LABELS[:1500]), new, NEW_LABELS)
    assert (found["drift"], found["estimated_accuracy"]) == (False, pytest.approx(found["accuracy"], abs=3))
    found = tst_utils.check(tst_utils.fit(softmax(LOGITS, 1), LABELS), softmax(NEW, 1).round(2))
    assert (found["drift"], "rounded to 0" in found["notes"][0]) == (True, True)


def test_constant_predictions_keep_their_accuracy_and_few_images_get_sane_intervals():
    labels = 1 * (np.arange(500) % 10 < 3)
    constant = tst_utils.fit(np.full(500, 0.1), labels)
    assert tst_utils.check(constant, np.full(99, 0.1))["estimated_accuracy"] == pytest.approx(70)
    for label in (0, 1):
        found = tst_utils.check(constant, [0.001], [label])
        assert found["intervals"]["ece"][0] <= found["ece"] < found["intervals"]["ece"][1] <= 100


def test_a_column_of_class_0_has_the_same_labels_in_a_file_and_in_memory(tmp_path):
    logits, labels = overconfident_logits(300, 2)
    column = softmax(logits, 1)[:, 0]
    fitted = tst_utils.fit(pd.Series(column, name="p_0"), labels)
    np.savez(tmp_path / "new.npz", probs=column, labels=labels)
    for found in (tst_utils.check(fitted, tmp_path / "new.npz"), tst_utils.check(fitted, column, labels)):
        assert found["accuracy"] == pytest.approx(100 * np.mean(logits.argmax(1) == labels), abs=2)


def test_every_form_of_a_predictions_file_gives_the_same_check(calibrator, saved, tmp_path):
    expected = tst_utils.check(calibrator, NEW[:200], np.array(NAMES)[NEW_LABELS[:200]])
    table = pd.DataFrame(NEW[:200], columns=NAMES)
    np.savez(tmp_path / "plain.npz", logits=NEW[:200], labels=NEW_LABELS[:200])
    np.savez(
        tmp_path / "turned.npz",
        logits=NEW[:200, [1, 2, 0]],
        labels=(NEW_LABELS[:200] - 1) % 3,
        classes=np.roll(NAMES, -1),
    )
    table.assign(label=NEW_LABELS[:200]).to_csv(tmp_path / "numbers.csv")
    table.iloc[:, ::-1].assign(label=np.array(NAMES)[NEW_LABELS[:200]]).to_csv(tmp_path / "names.csv", sep=";")
    np.savez(tmp_path / "names.npz", logits=NEW[:200], y_true=np.array(NAMES)[NEW_LABELS[:200]])
    for name in ("plain.npz", "names.npz", "turned.npz", "numbers.csv", "names.csv"):
        assert json.loads(run_tst("check", saved, tmp_path / name, "--json").stdout) == expected
    table.to_csv(tmp_path / "unlabelled.csv")
    assert tst_utils.check(saved, tmp_path / "unlabelled.csv") == tst_utils.check(calibrator, NEW[:200])

    table.iloc[:, ::-1].assign(label=NEW_LABELS[:200]).to_csv(tmp_path / "either.csv")
    assert "either order" in refusal("check", saved, tmp_path / "either.csv")
    table.assign(label="cow").to_csv(tmp_path / "cow.csv")
    assert "line 2: the label 'cow'" in refusal("check", saved, tmp_path / "cow.csv")
    assert tst_utils.check(saved, tmp_path / "cow.csv", unlabelled=True) == tst_utils.check(calibrator, NEW[:200])
    assert "takes a file of them" in refusal("check", saved, tmp_path)
    with pytest.raises(TstError, match="labels of"):
        tst_utils.check(calibrator, NEW, NEW_LABELS[1:])


def drawn(generator, shares, images, skill=2.0):
    """Logits that are exact where the classes are equally common. Class 0 is harder to tell than the others."""
    labels = generator.choice(len(shares), images, p=np.divide(shares, np.sum(shares)))
    skills = skill * np.where(np.arange(len(shares)), 1, 0.7)
    return skills * (np.diag(skills)[labels] + generator.standard_normal((images, len(shares))) - skills / 2), labels


def test_the_advice_follows_the_evidence_and_the_labels_that_it_asks_for_settle_it():
    generator = np.random.default_rng(0)
    fitted = tst_utils.fit(*drawn(generator, [1, 1, 1], 4000, 3), method="temperature", error_rate=0.05)
    same, (other_shares, labels) = drawn(generator, [1, 1, 1], 1000, 3)[0], drawn(generator, [1, 3, 3], 1000, 3)
    assert tst_utils.check(fitted, same)["advice"] == "carry on"
    found = tst_utils.check(fitted, other_shares)
    count, (low, high) = found["images_to_label"], found["estimated_accuracy_interval"]
    assert (found["advice"], low < 100 * np.mean(other_shares.argmax(1) == labels) < high) == ("label", True)
    assert tst_utils.check(fitted, other_shares[:count], labels[:count])["advice"] == "carry on"
    twice_the_rate = (
        tst_utils.check(fitted, logits, (fitted.decide(logits).label + (generator.random(count) < 0.1)) % 3)["advice"]
        for logits in (drawn(generator, [1, 3, 3], count, 3)[0] for _ in range(60))
    )
    assert np.mean([advice == "calibrate again" for advice in twice_the_rate]) > 0.7
    found = tst_utils.check(fitted, generator.standard_normal((1000, 3)))
    assert [found[key] for key in ("advice", "estimated_accuracy", "images_to_label")] == [
        "calibrate again",
        None,
        None,
    ]


def test_a_check_never_says_carry_on_for_want_of_evidence_or_against_it():
    unpromised = tst_utils.fit(LOGITS, LABELS, method="temperature")
    assert tst_utils.check(unpromised, NEW, NEW_LABELS)["advice"] == "carry on"
    assert tst_utils.check(unpromised, NEW, (NEW_LABELS + 1) % 3)["advice"] == "calibrate again"
    assert tst_utils.check(unpromised, NEW[:3])["advice"] == "label"


def test_predictions_that_collapse_onto_a_rare_class_get_no_estimate():
    generator = np.random.default_rng(0)
    fitted = tst_utils.fit(*drawn(generator, [50, 50, 1], 400, 4), method="temperature", error_rate=0.1)
    assert tst_utils.check(fitted, drawn(generator, [1, 1, 50], 200, 4)[0])["estimated_accuracy"] is None


def test_a_rare_class_that_grows_is_drift_and_is_named(tmp_path):
    generator, old, new, names = np.random.default_rng(0), [49, 50, 1], [47, 47, 6], ["cat", "dog", "gnu"]
    caught = alarms = 0
    for _ in range(20):
        fitted = tst_utils.fit(*drawn(generator, old, 3000, 4), classes=names, method="temperature", error_rate=0.05)
        grown = drawn(generator, new, 1000, 4)[0]
        found = tst_utils.check(fitted, grown)
        caught += found["drift"] and list(found["drifted_classes"]) == ["gnu"]
        alarms += tst_utils.check(fitted, drawn(generator, old, 1000, 4)[0])["drift"]
    assert (caught >= 18, alarms <= 1) == (True, True)
    assert found["drifted_classes"]["gnu"]["new"] == pytest.approx(6, abs=2)
    fitted.save(tmp_path / "model")
    np.savez(tmp_path / "new.npz", logits=grown)
    output = call_tst("check", tmp_path / "model", tmp_path / "new.npz", "--fail-on-drift", "--out", tmp_path / "page")
    assert (output.returncode, "'gnu' went from" in output.stdout.splitlines()[1]) == (3, True)
    assert "predicted as gnu" in (tmp_path / "page/report.html").read_text()


@pytest.mark.parametrize(
    "promise", [{"error_rate": 0.15}, {"coverage": 0.9}, {"error_rate": 0.15, "per_class": True}], ids=str
)
def test_a_broken_promise_comes_first_and_fails_the_check(promise, tmp_path):
    fitted = tst_utils.fit(LOGITS, LABELS, method="temperature", **promise)
    fitted.save(tmp_path / "model")
    spoilt = (np.arange(3000) % 5 == 0) & ((NEW_LABELS == 1) | ("per_class" not in promise))
    labels = (NEW_LABELS + spoilt) % 3
    np.savez(tmp_path / "kept.npz", logits=NEW, labels=NEW_LABELS)
    np.savez(tmp_path / "broken.npz", logits=NEW, labels=labels)
    run_tst("check", tmp_path / "model", tmp_path / "kept.npz", "--fail-on-drift")
    output = call_tst("check", tmp_path / "model", tmp_path / "broken.npz", "--fail-on-drift")
    assert (output.returncode, output.stdout.startswith("Calibrate again: the promise is broken")) == (3, True)
    assert f"the accuracy is {np.mean(NEW.argmax(1) == labels):.1%}" in output.stdout
    assert ("No drift" in output.stdout, "estimated accuracy" in output.stdout) == (True, False)
    assert "Calibrate on new" in refusal(
        "check", tmp_path / "model", tmp_path / "broken.npz", "--reweight", tmp_path / "new"
    )


def test_repeated_rows_and_a_patients_rows_count_once(calibrator, saved, tmp_path):
    once = tst_utils.check(calibrator, NEW[:60], NEW_LABELS[:60])
    logits, labels = np.tile(NEW[:60], (40, 1)), np.tile(NEW_LABELS[:60], 40)
    found = tst_utils.check(calibrator, logits, labels)
    assert (found["n"], found["independent"], found["drift"]) == (2400, 60, False)
    assert found["intervals"]["accuracy"] == once["intervals"]["accuracy"]
    table = pd.DataFrame(logits + np.random.default_rng(0).normal(0, 0.01, logits.shape), columns=NAMES)
    table.assign(label=labels).to_csv(tmp_path / "unknown.csv")
    table.assign(label=labels, patient_id=np.arange(2400) % 60).to_csv(tmp_path / "patients.csv")
    assert call_tst("check", saved, tmp_path / "unknown.csv", "--fail-on-drift").returncode == 3
    assert (
        json.loads(run_tst("check", saved, tmp_path / "patients.csv", "--fail-on-drift", "--json").stdout)["labelled"]
        == 60
    )


def test_with_100_classes_reweighting_changes_nothing_or_gains(tmp_path):
    generator, equal, unequal = np.random.default_rng(0), np.ones(100), np.where(np.arange(100) < 10, 36, 1)
    fitted = tst_utils.fit(*drawn(generator, equal, 2000, 3), method="temperature", error_rate=0.15)
    fitted.save(tmp_path / "model")
    np.savez(tmp_path / "same.npz", logits=drawn(generator, equal, 500, 3)[0])
    output = run_tst("check", tmp_path / "model", tmp_path / "same.npz", "--json", "--reweight", tmp_path / "same")
    assert "no adjustment" in output.stderr
    assert list(json.loads(output.stdout)["class_shares"].values()) == pytest.approx(equal, abs=0.3)
    same, (later, labels) = tst_utils.load_calibrator(tmp_path / "same"), drawn(generator, unequal, 2000, 3)
    np.testing.assert_equal(vars(same.decide(later)), vars(fitted.decide(later)))
    assert same.guaranteed
    tst_utils.check(fitted, later[:500], reweight=tmp_path / "other")
    before, after = (
        model.decide(later).label == labels for model in (fitted, tst_utils.load_calibrator(tmp_path / "other"))
    )
    assert after.mean() > before.mean() + 0.05


def test_a_reweighted_model_keeps_its_rate_at_the_true_new_shares(tmp_path):
    generator, broken, answered = np.random.default_rng(0), 0, []
    later, labels = drawn(generator, [6, 1, 1], 20_000)
    for draw in range(40):
        fitted = tst_utils.fit(*drawn(generator, [1, 1, 1], 3000), method="temperature", error_rate=0.1)
        tst_utils.check(fitted, drawn(generator, [6, 1, 1], 1000)[0], reweight=tmp_path / str(draw))
        answers = tst_utils.load_calibrator(tmp_path / str(draw)).decide(later)
        answered.append(np.mean(~answers.abstain))
        broken += np.mean((answers.label != labels) & ~answers.abstain) > 0.1 * answered[-1]
    assert (broken <= 4, np.mean(answered) > 0.7) == (True, True)


def test_a_reweighted_model_is_checked_reweighted_and_exported_like_any_other(calibrator, saved, tmp_path):
    kept = (NEW_LABELS == 0) | (np.arange(3000) % 5 == 0)
    logits, labels = NEW[kept], NEW_LABELS[kept]
    np.savez(tmp_path / "new.npz", logits=logits)
    output = run_tst("check", saved, tmp_path / "new.npz", "--json", "--reweight", tmp_path / "adjusted")
    found, adjusted = json.loads(output.stdout), tst_utils.load_calibrator(tmp_path / "adjusted")
    assert found["signals"]["predicted classes"]["drift"]
    assert found["class_shares"]["cat"] == pytest.approx(100 * np.mean(labels == 0), abs=4)
    before, after = (tst_utils.score(model.predict_proba(logits), labels).nll for model in (calibrator, adjusted))
    assert (adjusted.guaranteed, after < 0.9 * before) == (True, True)
    again = tst_utils.check(adjusted, logits, labels)
    assert (again["drift"], again["promise_contradicted"]) == (False, False)
    tst_utils.check(adjusted, NEW, reweight=tmp_path / "back", error_rate=0.3)
    back = tst_utils.load_calibrator(tmp_path / "back")
    assert (back.guaranteed, np.abs(back.predict_proba(NEW) - calibrator.predict_proba(NEW)).mean() < 0.03) == (
        True,
        True,
    )
    run_tst("export", tmp_path / "adjusted", "--error-rate", 0.1, "--out", tmp_path / "stricter")
    stricter = tst_utils.check(tmp_path / "stricter", logits, labels)
    assert (stricter["promise"]["guaranteed"], stricter["promise_contradicted"]) == (True, False)
    assert stricter["answered"] < again["answered"]

    np.savez(tmp_path / "dull.npz", logits=logits / 2)
    assert "confidence changed" in refusal("check", saved, tmp_path / "dull.npz", "--reweight", tmp_path / "other")
    assert not (tmp_path / "other").exists()
    with pytest.raises(TstError, match="at least 50 images"):
        tst_utils.check(calibrator, logits[:9], reweight=tmp_path / "few")
    assert "not empty" in refusal("check", saved, tmp_path / "new.npz", "--reweight", saved)


def test_a_grown_class_without_held_out_images_proves_nothing(tmp_path):
    generator = np.random.default_rng(0)
    tst_utils.fit(*drawn(generator, [1, 1, 0], 2000, 3), method="temperature", error_rate=0.2).save(tmp_path / "model")
    logits, labels = drawn(generator, [2, 2, 1], 200, 3)
    np.savez(tmp_path / "new.npz", logits=logits, labels=labels)
    words = "check", tmp_path / "model", tmp_path / "new.npz", "--reweight"
    assert call_tst(*words, tmp_path / "unproved").returncode == 4
    run_tst(*words, tmp_path / "free", "--error-rate", "none")
    unproved, free = (tst_utils.load_calibrator(tmp_path / name) for name in ("unproved", "free"))
    assert (unproved.decide(logits).abstain.all(), free.decide(logits).abstain.any()) == (True, False)
    assert (unproved.guaranteed, free.guaranteed) == (False, False)
    assert call_tst("export", tmp_path / "free", "--error-rate", 0.5, "--out", tmp_path / "again").returncode == 4


def test_many_images_stream_in_bounded_memory_and_are_all_counted(calibrator, monkeypatch):
    monkeypatch.setattr(monitor, "SAMPLE_IMAGES", 1000)
    confident, dull = ((logits[:500], NEW_LABELS[:500]) for logits in (NEW, NEW / 9))
    peaks = []
    for times in (1, 10):
        tracemalloc.start()
        whole = streamed(calibrator, [confident] * 7 * times + [dull] * 3 * times)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
    assert (whole.images, whole.labelled.images.sum(), len(whole.sample.probabilities)) == (50_000, 50_000, 1000)
    expected = np.average(
        [calibrator.predict_proba(logits).max(1).mean() for logits, _ in (confident, dull)], weights=[7, 3]
    )
    assert whole.sample.probabilities.max(1).mean() == pytest.approx(expected, abs=0.025)


def test_new_images_are_checked_as_they_are_predicted(shipped):
    model, files = tst_utils.load(shipped / "model"), sorted((shipped / "new").rglob("*.png"))
    output = run_tst("check", shipped / "model", shipped / "new", "--json", "--fail-on-drift")
    found, answers = json.loads(output.stdout), [model.predict(file) for file in files]
    assert (found["n"], found["drift"], found["notes"]) == (120, False, [])
    right = [answer.label == file.parent.name for answer, file in zip(answers, files, strict=True)]
    assert found["accuracy"] == pytest.approx(100 * np.mean(right))
    assert found["rejected"] == pytest.approx(100 * np.mean([answer.ood for answer in answers]))
    assert tst_utils.check(model, shipped / "new") == found
    assert tst_utils.check(model, map(Image.open, files), [file.parent.name for file in files]) == found
    old = tst_utils.check(model, shipped / "old")
    assert (old["n"], "accuracy" in old, old["advice"], old["drift"]) == (300, False, "label", False)
    mixed = [*files, *sorted((shipped / "old").rglob("*.png"))[::5]]
    mixed = tst_utils.check(model, mixed, [file.parent.name for file in mixed])
    assert (mixed["labelled"], "60 of the images also calibrated" in mixed["notes"][0]) == (120, True)
    copied = tst_utils.check(model, files + files[:3] * 40, [file.parent.name for file in files + files[:3] * 40])
    assert (copied["n"], copied["independent"], copied["drift"]) == (240, 120, False)
    assert copied["intervals"]["accuracy"] == found["intervals"]["accuracy"]


def test_a_file_of_images_is_checked_and_one_of_predictions_is_refused(shipped, tmp_path):
    files = sorted((shipped / "new").rglob("*.png"))
    images, labels = np.stack([Image.open(file) for file in files]), [file.parent.name for file in files]
    np.savez(tmp_path / "images.npz", images=images, labels=labels)
    assert tst_utils.check(shipped / "model", tmp_path / "images.npz")["labelled"] == 120
    np.savez(tmp_path / "logits.npz", logits=NEW, labels=NEW_LABELS)
    assert "Predictions go with" in refusal("check", shipped / "model", tmp_path / "logits.npz")


def test_a_patients_photos_count_once_also_after_a_damaged_one(shipped, tmp_path):
    data = shutil.copytree(shipped / "new", tmp_path / "data")
    files = sorted(data.rglob("*.png"))
    files[0].write_bytes(b"junk")
    table = pd.DataFrame(
        {"path": [file.relative_to(data) for file in files], "label": [file.parent.name for file in files]}
    )
    table.assign(patient_id=np.minimum(np.arange(120), 80)).to_csv(data / "labels.csv", index=False)
    found = tst_utils.check(shipped / "model", data / "labels.csv", skip_damaged=True)
    assert (found["n"], {name: figures["n"] for name, figures in found["per_class"].items()}) == (
        119,
        {"Coat": 39, "Sandal": 40, "Trouser": 1},
    )


def test_drift_has_its_exit_status_and_its_page_shows_the_most_unusual(shipped, tmp_path):
    words = "check", shipped / "model", shipped / "blurred", "--out", tmp_path / "page"
    output = call_tst(*words, "--fail-on-drift")
    assert (output.returncode, "sharpness is lower" in output.stdout) == (3, True)
    assert run_tst(*words).stdout == output.stdout
    page, model = (tmp_path / "page/report.html").read_text(), tst_utils.load(shipped / "model")
    assert (page.count("<figure>"), "<i>" in page) == (24, False)
    assert ("&lt; 0.0001" in page, ">0.0000<" in page) == (True, False)
    order = sorted((shipped / "blurred").iterdir(), key=lambda file: model.predict(file).ood_score)
    assert pd.read_csv(tmp_path / "page/tables/unusual.csv")["Image"].tolist() == list(map(str, order[:24]))
    assert json.loads((tmp_path / "page/check.json").read_text())["drift"] is True

    before = contents(shipped / "model")
    assert "holds a calibrated model" in refusal(*words[:-1], shipped / "model")
    assert "would count as images" in refusal(*words[:-1], shipped / "blurred/page")
    assert "holds a check's report" in refusal("score", "any.npz", "--out", tmp_path / "page")
    assert contents(shipped / "model") == before


def test_folders_that_are_no_classes_and_damaged_images_are_said(shipped, tmp_path):
    data = shutil.copytree(shipped / "new", tmp_path / "data")
    (data / "Coat").rename(data / "Cape")
    found = tst_utils.check(shipped / "model", data)
    assert (found["n"], found["labelled"], "no class Cape" in found["notes"][0]) == (120, 120, True)
    assert (found["accuracy"] <= 100 * 80 / 120, found["promise_contradicted"]) == (True, True)
    shutil.copy(min(data.glob("Cape/*")), data / "loose.png")
    assert "pass --unlabelled" in refusal("check", shipped / "model", data)
    assert tst_utils.check(shipped / "model", data, unlabelled=True)["n"] == 121
    (data / "loose.png").unlink()
    (data / "Sandal").rename(data / "2026-01")
    (data / "Trouser").rename(data / "2026-02")
    (data / "2026-01/broken.png").write_bytes(b"junk")
    assert "broken.png: not an image" in refusal("check", shipped / "model", data)
    found = tst_utils.check(shipped / "model", data, skip_damaged=True)
    assert (found["n"], "accuracy" in found, len(found["notes"])) == (120, False, 2)
    assert "needs many images" in refusal("check", shipped / "model", data / "2026-01/broken.png")


def test_a_reweighted_model_of_images_exports_its_new_probabilities(shipped, tmp_path):
    files = [*sorted(shipped.glob("new/Coat/*")), *sorted(shipped.glob("new/Sandal/*"))[:10]]
    tst_utils.check(shipped / "model", files, reweight=tmp_path / "adjusted")
    old, new = (tst_utils.load(folder).predict(files[-1]) for folder in (shipped / "model", tmp_path / "adjusted"))
    assert new.probabilities["Coat"] > old.probabilities["Coat"]
    run_tst("features", tmp_path / "adjusted", "--data", files[-1].parent, "--out", tmp_path / "f.npz")
    np.testing.assert_allclose(
        softmax(np.load(tmp_path / "f.npz")["logits"][9]), list(new.probabilities.values()), atol=1e-5
    )


@pytest.mark.parametrize("model", ["model-linear", "model-onnx"])
def test_a_model_of_the_first_release_is_checked_by_labels_and_else_says_what_to_run(shipped, model):
    folder = ROOT / "tests/stored/v1" / model
    found = tst_utils.check(folder, shipped / "new")
    assert (found["drift"], found["labelled"], found["promise"]["guaranteed"]) == (None, 120, False)
    assert "Run `tst calibrate`" in refusal("check", folder, shipped / "blurred")
    assert "Run `tst calibrate`" in refusal("check", folder, shipped / "new", "--fail-on-drift")
