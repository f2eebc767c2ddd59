"""Groups, ranks and rounding in files of predictions, and what a calibrator remembers of its file."""

import io
import json
import re
import zipfile

import numpy as np
import pandas as pd
import pytest
from helpers import refusal, run_tst
from prediction_forms import NAMES, draw, named, plain_figures, scored, write_table
from scipy.special import softmax

import tst_utils

Z, P, Y = draw(4, 240)
Z2, P2, Y2 = draw(2, 240)
_, P12, Y12 = draw(12, 240)
AS_TEXT = sorted(range(12), key=str)
FOUR, ROWS = np.array(NAMES[:4]), np.arange(240)
FILES = [f"{row}.jpg" for row in ROWS]


def save(path, columns):
    if path.suffix == ".npz":
        np.savez(path, **columns)
        return path
    return write_table(path, columns)


def calibrated(path, *flags):
    out = path.parent / "calibrator"
    run_tst("calibrate", "--predictions", path, "--out", out, "--error-rate", "none", *flags)
    return out


def accuracy_of_answers(folder, path, labels, *flags):
    lines = run_tst("predict", folder, path, "--json", *flags).stdout.splitlines()
    return 100 * np.mean([json.loads(line)["label"] == str(label) for line, label in zip(lines, labels, strict=True)])


def independent(path, *flags):
    result = run_tst("score", path, "--json", *flags)
    said = re.search(r"count as ([\d,]+) independent", result.stderr)
    return int(said[1].replace(",", "")) if said else json.loads(result.stdout)["n"]


THRICE = {"logits": np.tile(Z[:80], (3, 1)), "label": np.tile(Y[:80], 3)}
PLAIN = {"logits": Z, "label": Y}
GROUPED = {
    "repeated rows": ("p.npz", THRICE, [], 80),
    "repeated probabilities of one class": ("p.csv", {"p": np.tile(P2[:80, 1], 3), "label": Y2}, [], 80),
    "beside row numbers": ("p.csv", THRICE | {"index": ROWS}, [], 80),
    "equal rows with their own ids": ("p.parquet", THRICE | {"image_id": ROWS}, [], 240),
    "a patient": ("p.jsonl", PLAIN | {"Patient ID": ROWS // 4}, [], 60),
    "an array of groups": ("p.npz", PLAIN | {"groups": ROWS // 4}, [], 60),
    "patients, where they are known": ("p.csv", PLAIN | {"patient": ["a"] * 41 + ["NA"] * 199}, [], 200),
    "a named column": ("p.csv", named("{}", FOUR, Z) | {"cam": ROWS % 7, "label": Y}, ["--group-column", "cam"], 7),
    "none": ("p.csv", PLAIN | {"video": ROWS // 4}, ["--group-column", "none"], 240),
    "views of one file": ("p.csv", PLAIN | {"path": FILES[:40] * 6}, [], 40),
    "names that start again in each class": ("p.csv", PLAIN | {"file": np.repeat(FILES[:60], 4)}, [], 240),
    "names that start again in each folder": ("p.csv", PLAIN | {"file": FILES[:40] * 6, "folder": ROWS // 40}, [], 240),
    "a column of class names": ("p.csv", PLAIN | {"name": FOUR[Y]}, [], 240),
    "rows without a label": ("p.npz", {"logits": Z, "label": np.where(ROWS < 40, -100, Y), "video": ROWS // 4}, [], 50),
}


@pytest.mark.parametrize("form", GROUPED)
def test_rows_count_as_their_independent_images(tmp_path, form):
    name, columns, flags, count = GROUPED[form]
    assert independent(save(tmp_path / name, columns), *flags) == count


def test_groups_may_come_with_the_labels(tmp_path):
    path = save(tmp_path / "p.csv", {"path": FILES, "logits": Z})
    labels = save(tmp_path / "labels.csv", {"path": FILES[::-1], "label": Y[::-1], "subject": ROWS[::-1] // 3})
    assert independent(path, "--labels", labels) == 80


@pytest.mark.parametrize(
    "coarsened",
    [
        lambda z: softmax(z, 1).round(2),
        lambda z: softmax(z, 1)[:, 1].round(5),
        lambda z: softmax(z, 1).astype(np.float16),
        lambda z: np.floor(256 * softmax(z, 1)) / 256,
        lambda z: softmax(40 * z.astype(np.float32), 1).clip(1e-7, 1 - 1e-7),
        lambda z: softmax(3 * z.astype(np.float32), 1)[:, 1],
        lambda z: (z / 0.07).round() * 0.07,
        lambda z: softmax((z / 0.07).round().astype(np.float32) * 0.07, 1),
    ],
)
def test_rounded_and_saturated_rows_of_different_images_all_count(tmp_path, coarsened):
    logits, _, labels = draw(2, 2000)
    assert len(np.unique(values := coarsened(logits), axis=0)) < 2000
    assert independent(save(tmp_path / "p.npz", {"outputs": values, "label": labels})) == 2000


def test_copies_narrow_no_interval_and_lower_no_noise_floor():
    once, five_times = tst_utils.score(Z, Y), tst_utils.score(np.tile(Z, (5, 1)), np.tile(Y, 5))
    assert (five_times.n, five_times.accuracy) == (1200, pytest.approx(once.accuracy))
    assert five_times.ece_noise_floor == pytest.approx(once.ece_noise_floor)
    for name, interval in once.intervals.items():
        assert five_times.intervals[name] == pytest.approx(interval, rel=0.02)


def test_a_data_frames_group_column_is_no_class():
    frame = pd.DataFrame(named("{}", FOUR, Z) | {"patient_id": ROWS // 4})
    assert tst_utils.score(frame, Y) == tst_utils.score(Z, Y, groups=ROWS // 4) != tst_utils.score(Z, Y)


def test_an_interval_over_unequal_groups_covers_the_accuracy():
    covered = 0
    for seed in range(40):
        generator = np.random.default_rng(seed)
        patient = np.repeat(np.arange(30), generator.integers(1, 20, 30))
        is_right = generator.random(len(patient)) < generator.beta(0.7, 0.3, 30)[patient]
        score = tst_utils.score(generator.uniform(0.6, 1, len(patient)), 1 * is_right, groups=patient)
        low, high = score.intervals["accuracy"]
        covered += low <= 70 <= high
    assert covered >= 35


def test_a_calibrator_reads_new_files_as_it_read_its_own(tmp_path):
    columns, accuracy = named("p{}", range(12), P12[:, AS_TEXT]) | {"label": Y12}, plain_figures(P12, Y12)[0]
    path = save(tmp_path / "p.csv", columns)
    run_tst("export", calibrated(path, "--class-names", *AS_TEXT), "--out", folder := tmp_path / "exported")
    expected = accuracy_of_answers(folder, path, Y12)
    assert expected == pytest.approx(accuracy, abs=3)
    for new, flags in (
        (save(tmp_path / "reversed.parquet", dict(reversed(columns.items()))), []),
        (save(tmp_path / "array.npz", {"probs": P12[:, AS_TEXT]}), []),
        (save(tmp_path / "listed.npz", {"probs": P12, "classes": range(12)}), []),
        (save(tmp_path / "anew.csv", named("p{}", range(12), P12)), ["--class-names", *range(12)]),
    ):
        assert accuracy_of_answers(folder, new, Y12, *flags) == expected
    unclear = save(tmp_path / "unclear.csv", named("prob_{}", range(12), P12))
    assert "--class-names" in refusal("predict", folder, unclear)

    calibrator, frame = tst_utils.load_calibrator(folder), pd.DataFrame(columns).drop(columns="label")
    for values in (frame, frame.to_numpy()):
        answers = np.array(calibrator.classes, int)[calibrator.decide(values).label]
        assert 100 * np.mean(answers == Y12) == expected
    for checked in (tst_utils.check(folder, path), tst_utils.check(calibrator, frame, Y12)):
        assert checked["accuracy"] == pytest.approx(expected)


REMEMBERED = {
    "swapped": (named("p{}", (0, 1), P2[:, ::-1]), ["--class-names", "1", "0"]),
    "one class": ({"p1": P2[:, 0]}, ["--positive-class", "0"]),
    "one of two models": (named("a_{}", (0, 1), Z2) | named("b_{}", (0, 1), -Z2), ["--score-columns", "a_*"]),
    "misnamed probabilities": ({"logits": P2}, ["--kind", "probs"]),
    "small logits": ({"probs": P2}, ["--kind", "logits"]),
}


@pytest.mark.parametrize("form", REMEMBERED)
def test_each_flag_of_a_reading_is_remembered(tmp_path, form):
    columns, flags = REMEMBERED[form]
    folder, new = (
        calibrated(save(tmp_path / "p.csv", columns | {"label": Y2}), *flags),
        save(tmp_path / "n.csv", columns),
    )
    assert run_tst("predict", folder, new, "--json").stdout == run_tst("predict", folder, new, "--json", *flags).stdout
    assert accuracy_of_answers(folder, new, Y2) == pytest.approx(plain_figures(P2, Y2)[0], abs=3)
    if flags[0] == "--score-columns":
        assert "fitted on a_*" in refusal("predict", folder, save(tmp_path / "b.csv", named("b_{}", (0, 1), -Z2)))
        assert accuracy_of_answers(folder, save(tmp_path / "plain.npz", {"logits": Z2}), Y2) > 80


def ranked(probs, ranks=None):
    order = np.argsort(-probs, 1)[:, :ranks]
    return order, np.take_along_axis(probs, order, 1)


def in_columns(order, probs, index="index_{}", prob="prob_{}"):
    return named(index, range(order.shape[1]), order) | named(prob, range(order.shape[1]), probs)


RANKED = {
    "columns": ("p.csv", in_columns, Y),
    "lists": ("p.csv", lambda order, probs: {"index": order, "prob": probs}, Y),
    "arrays": ("p.npz", lambda order, probs: {"top_classes": order, "top_probs": probs}, Y),
    "names": ("p.csv", lambda order, probs: in_columns(FOUR[order], probs, "top{}", "top{}_score"), FOUR[Y]),
    "both": ("p.csv", lambda order, probs: {"index": order, "label": FOUR[order], "prob": probs}, FOUR[Y]),
    "a pipeline's records": (
        "p.jsonl",
        lambda order, probs: {"out": np.frompyfunc(lambda c, p: {"label": c, "score": p}, 2, 1)(FOUR[order], probs)},
        FOUR[Y],
    ),
}


@pytest.mark.parametrize("form", RANKED)
def test_ranks_are_undone_and_a_few_give_accuracy_and_ece(tmp_path, form):
    name, columns, labels = RANKED[form]
    truth, (accuracy, ece, nll) = save(tmp_path / "labels.csv", {"label": labels}), plain_figures(P, Y)
    for ranks, expected in ((4, pytest.approx(nll, rel=1e-4)), (2, None)):
        found = scored(save(tmp_path / name, columns(*ranked(P, ranks))), "--labels", truth)
        assert [found["accuracy"], found["ece"]] == pytest.approx([accuracy, ece], rel=1e-4)
        assert found["nll"] == expected


def test_ranks_are_undone_in_every_command(tmp_path):
    path, accuracy = save(tmp_path / "p.csv", in_columns(*ranked(P2)) | {"label": Y2}), plain_figures(P2, Y2)[0]
    assert scored(path, "--score-columns", "prob_0", "prob_1")["accuracy"] == pytest.approx(accuracy)
    folder, plain = calibrated(path), save(tmp_path / "plain.npz", {"probs": P2})
    expected = accuracy_of_answers(folder, plain, Y2)
    assert expected == pytest.approx(accuracy, abs=3)
    order, probs = ranked(P2, 1)
    top_one = save(tmp_path / "one.csv", {"filename": FILES, "index": order[:, 0], "prob": probs[:, 0]})
    assert accuracy_of_answers(folder, path, Y2) == accuracy_of_answers(folder, top_one, Y2) == expected
    assert tst_utils.check(folder, path)["accuracy"] == pytest.approx(expected)


def test_ranks_that_cannot_serve_are_refused(tmp_path):
    few = save(tmp_path / "few.csv", in_columns(*ranked(P, 2)) | {"label": Y})
    assert "every class's" in refusal("calibrate", "--predictions", few, "--out", tmp_path / "out")
    tst_utils.fit(P, Y, method="temperature").save(tmp_path / "calibrator")
    assert "each class's probability" in refusal("predict", tmp_path / "calibrator", few)
    logits = save(tmp_path / "z.csv", in_columns(*ranked(Z + 9, 2), prob="score_{}") | {"label": Y})
    assert "no probabilities" in refusal("score", logits, "--json")
    guess = {"filename": FILES, "index": P.argmax(1), "label": FOUR[P.argmax(1)], "prob": P.max(1)}
    assert "--labels" in refusal("score", save(tmp_path / "one.csv", guess), "--json")
    bare = save(tmp_path / "bare.csv", named("prob_{}", range(4), ranked(P)[1]) | {"label": Y})
    assert "top classes" in refusal("score", bare, "--json", "--score-columns", "prob_*")


def test_eight_bit_probabilities_calibrate_almost_as_exact_ones(tmp_path):
    generator = np.random.default_rng(0)
    logits = 3 * generator.normal(size=(3000, 50))
    labels, probs = (logits + generator.gumbel(size=logits.shape)).argmax(1), softmax(1.7 * logits, 1)
    floored = np.floor(256 * probs).clip(0, 255) / 256
    tst_utils.fit(floored[:1000], labels[:1000], method="temperature").save(tmp_path / "calibrator")
    served = tst_utils.load_calibrator(tmp_path / "calibrator").predict_proba(floored[1000:])
    assert tst_utils.score(served, labels[1000:]).ece < 5  # With zeros as 1e-12, it is 18.
    for values in (floored, np.float32(1.00001) * softmax(20 * logits, 1).astype(np.float32)):
        found = scored(save(tmp_path / "p.npz", {"probs": values, "labels": labels}))
        assert found["accuracy"] == pytest.approx(100 * np.mean(values.argmax(1) == labels))


def test_guesses_are_found_under_longer_names(tmp_path):
    guesses = {"pred_class_id": P.argmax(1), "pred_class_name": FOUR[P.argmax(1)], "pred_confidence": P.max(1)}
    found = scored(save(tmp_path / "p.csv", guesses | {"true_class_name": FOUR[Y]}))
    assert (found["accuracy"], found["ece"]) == pytest.approx(plain_figures(P, Y)[:2], rel=1e-4)


@pytest.mark.parametrize("orient", ["index", "columns", "split"])
def test_json_may_be_keyed_by_file_name(tmp_path, orient):
    pd.DataFrame({"prob": P.tolist()}, FILES).to_json(tmp_path / "p.json", orient=orient)
    pd.Series(Y[::-1], FILES[::-1]).to_json(tmp_path / "labels.json")
    found = scored(tmp_path / "p.json", "--labels", tmp_path / "labels.json")
    assert found["nll"] == pytest.approx(plain_figures(P, Y)[2], rel=1e-4)


def test_a_header_that_claims_too_many_rows_meets_the_size_limit(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**10, 10)})
    (tmp_path / "p.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "p.npz", "w") as archive:
        archive.writestr("logits.npy", header.getvalue())
    for name in ("p.npy", "p.npz"):
        assert "over the limit" in refusal("score", tmp_path / name, "--json")


@pytest.mark.parametrize(("no", "yes"), [("false", "true"), ("-1", "1")])
def test_a_positive_class_of_0_is_refused_where_no_label_is_0(tmp_path, no, yes):
    path = save(tmp_path / "one.csv", {"label": np.where(Y2, yes, no), "score": P2[:, 0]})
    assert "--positive-class is '0', and the classes are" in refusal("score", path, "--positive-class", 0)
    figures = json.loads(run_tst("score", path, "--json", f"--positive-class={no}").stdout)
    assert figures["accuracy"] == pytest.approx(100 * np.mean(P2.argmax(1) == Y2))


def test_a_calibrator_of_guesses_remembers_its_column_of_labels(tmp_path):
    columns = {"verdict_of_lab": FOUR[Y2], "predicted": FOUR[P2.argmax(1)], "confidence": P2.max(1)}
    path = save(tmp_path / "guesses.csv", columns)
    folder = calibrated(path, "--label-column", "verdict_of_lab")
    assert json.loads(run_tst("check", folder, path, "--json").stdout)["labelled"] == len(Y2)
