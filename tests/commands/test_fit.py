"""Arrays in: `tst_utils.fit`, `tst calibrate --predictions` and `tst predict` on predictions."""

import json
import pickle
import re
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    ROOT,
    contents,
    finish,
    held_out_rows,
    mean_result,
    overconfident_logits,
    record_of,
    refusal,
    run_tst,
    start,
)
from scipy.special import expit, softmax
from sklearn.metrics import log_loss

import tst_utils
from tst_utils import TstError
from tst_utils.calibrators.scaling import best_temperature
from tst_utils.config.commands import CalibrateConfig

LOGITS, LABELS = overconfident_logits(600, 3)
SKEWED = LOGITS + np.array([6.0, 0, 0])
NAMES = ["cat", "dog", "Gnu"]


def test_the_choice_is_plain_unless_another_is_clearly_better_and_a_method_can_be_named():
    assert [tst_utils.fit(logits, LABELS).method for logits in (LOGITS / 3, LOGITS)] == ["base", "temperature"]
    skewed = tst_utils.fit(SKEWED, LABELS)
    assert "scaling" in skewed.method
    assert re.search(f"^{skewed.method} +chosen", skewed.choice, re.MULTILINE)
    assert tst_utils.fit(SKEWED, LABELS, method="temperature").method == "temperature"


@pytest.mark.parametrize("method", ["auto", "vector-scaling", "matrix-scaling-loose"])
def test_a_class_without_examples_keeps_its_scores_and_is_named(method, capsys):
    logits, labels = overconfident_logits(4000, 4)
    logits, kept = logits + np.array([6.0, 0, 0, 0]), np.flatnonzero(labels[:2000] != 3)
    calibrator = tst_utils.fit(logits[kept], labels[kept], method=method)
    assert "of the class '3', so no promise" in capsys.readouterr().err
    named, as_given = (guesses == labels for guesses in (calibrator.decide(logits).label, logits.argmax(1)))
    assert named[labels == 3].mean() > as_given[labels == 3].mean() - 0.02
    assert named.mean() > as_given.mean() + 0.01  # The other classes are still corrected.


def test_without_an_error_rate_every_row_serves_the_fit_and_nothing_is_withheld():
    logits, labels = overconfident_logits(2400)
    answers = tst_utils.fit(logits, labels, method="temperature").decide(logits)
    np.testing.assert_allclose(answers.probabilities, softmax(logits / best_temperature(logits, labels), 1), atol=1e-6)
    np.testing.assert_allclose(answers.probabilities.sum(1), 1, atol=1e-12)
    assert np.array_equal(answers.label, logits.argmax(1))
    assert not answers.abstain.any()


@pytest.mark.parametrize(
    ("form", "labels"),
    [
        (lambda logits: softmax(logits, 1), LABELS),
        (lambda logits: 100 * softmax(logits, 1), LABELS[:, None]),
        (lambda logits: (logits + 1000).tolist(), LABELS.tolist()),
        (lambda logits: torch.tensor(logits, requires_grad=True), torch.tensor(LABELS)),
        (lambda logits: list(torch.tensor(logits, requires_grad=True)), LABELS.astype(float)),
        (lambda logits: pd.Series(list(logits)), pd.Series(LABELS, dtype="Int64")),
        (pd.DataFrame, pd.Series(LABELS, dtype="category")),
        (lambda logits: pd.DataFrame(logits, columns=NAMES), pd.Series(np.array(NAMES)[LABELS], dtype="category")),
        (lambda logits: pd.DataFrame(logits, columns=NAMES).add_prefix("logit_"), [NAMES[label] for label in LABELS]),
    ],
)
def test_every_form_of_the_same_predictions_gives_the_same_calibrator(form, labels):
    logits = SKEWED / 2  # So that no probability lies below the floor.
    expected, calibrator = tst_utils.fit(logits, LABELS), tst_utils.fit(form(logits), labels)
    np.testing.assert_allclose(
        calibrator.predict_proba(form(logits[:9])), expected.predict_proba(logits[:9]), atol=1e-5
    )
    assert tst_utils.score(form(logits), labels).nll == pytest.approx(log_loss(LABELS, softmax(logits, 1)), rel=1e-5)


def test_one_column_is_the_second_of_two_classes_and_keeps_its_kind():
    logits, labels = overconfident_logits(600, 2, temperature=2)
    odds = logits[:, 1] - logits[:, 0]
    expected = tst_utils.fit(logits, labels).predict_proba([[0, 0.5]])
    np.testing.assert_allclose(tst_utils.fit(odds, labels == 1).predict_proba([0.5]), expected, atol=1e-6)
    np.testing.assert_allclose(tst_utils.fit(expit(odds), labels).predict_proba([expit(0.5)]), expected, atol=1e-6)


def test_a_single_column_that_pandas_named_is_never_taken_for_class_0(tmp_path):
    logits, labels = overconfident_logits(100, 2)
    column = softmax(logits, 1)[:, 1]
    calibrator = tst_utils.fit(pd.DataFrame(column), labels)
    assert (calibrator.classes, calibrator.decide(pd.DataFrame([0.9])).label) == (("0", "1"), [1])
    calibrator.save(tmp_path / "saved")
    (tmp_path / "new.csv").write_text("0\n0.9\n")
    assert "p_0 or p_1" in refusal("predict", tmp_path / "saved", tmp_path / "new.csv")
    (tmp_path / "new.csv").write_text("p_0\n0,9\n\n0,2\n")
    output = run_tst("predict", tmp_path / "saved", tmp_path / "new.csv")
    assert [line.split("\t")[1] for line in output.stdout.splitlines()] == ["0", "1"]
    assert "no prediction in line 3" in output.stderr


@pytest.mark.parametrize(
    ("header", "names"),
    [("score_v1.0", "01"), ("p_1", "01"), ("p_cat", ["dog", "cat"]), ("top10", "01"), ("is0", "10")],
)
def test_a_single_column_is_the_same_class_in_the_fit_and_in_the_answers(header, names):
    logits, labels = overconfident_logits(100, 2)
    frame, written = pd.DataFrame({header: softmax(logits, 1)[:, 1]}), [names[label] for label in labels]
    calibrator = tst_utils.fit(frame, written, method="temperature")
    answered = [calibrator.classes[label] for label in calibrator.decide(frame).label]
    assert answered == [names[label] for label in logits.argmax(1)]


def test_numpy_scalars_do_in_any_setting(tmp_path):
    settings = {"error_rate": np.float32(0.25), "split_seed": np.int64(1), "method": np.str_("temperature")}
    tst_utils.fit(LOGITS, LABELS, classes=np.array(NAMES), kind=np.str_("logits"), **settings).save(tmp_path)
    assert tst_utils.load_calibrator(tmp_path, trust_code=np.False_).classes == tuple(NAMES)
    assert tst_utils.score(LOGITS, LABELS, bins=np.int32(5)) == tst_utils.score(LOGITS, LABELS, bins=5)
    config = CalibrateConfig(model="", data="", out="", latent_dims=np.arange(1, 3), shift_aware=np.True_)
    preprocessing = tst_utils.Preprocessing.of(np.int64(8), np.zeros(3), np.ones(3), resize=np.int64(9))
    assert json.loads(json.dumps([config.to_dict()["latent_dims"], preprocessing.to_dict()["resize"]])) == [[1, 2], 9]


def test_columns_are_matched_by_name():
    frame = pd.DataFrame(SKEWED, columns=NAMES)
    calibrator = tst_utils.fit(frame, LABELS)
    assert np.array_equal(calibrator.predict_proba(frame[["Gnu", "cat", "dog"]]), calibrator.predict_proba(SKEWED))
    in_other_order = tst_utils.fit(frame, np.array(NAMES)[LABELS], classes=NAMES[::-1])
    np.testing.assert_allclose(in_other_order.predict_proba(frame)[:, ::-1], calibrator.predict_proba(frame), atol=1e-5)
    assert tst_utils.score(pd.DataFrame(LOGITS)[[2, 0, 1]], LABELS).nll == pytest.approx(
        tst_utils.score(LOGITS, LABELS).nll
    )
    with pytest.raises(TstError, match="not the calibrator's classes"):
        calibrator.predict_proba(frame.rename(columns={"cat": "cow"}))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda fitted: fitted.predict_proba(softmax(LOGITS, 1)), "look like probabilities"),
        (lambda fitted: fitted.predict_proba(LOGITS[:, :2]), "takes 3 columns, not 2"),
        (lambda fitted: fitted.predict_proba(LOGITS[0]), "a batch of one row"),
        (lambda fitted: fitted.predict_proba([[0, np.nan, 1]]), "NaN"),
        (lambda _: tst_utils.fit(softmax(LOGITS, 1), LABELS).predict_proba(LOGITS), "no set of probabilities"),
        (lambda _: tst_utils.fit(LOGITS[:10], LABELS[:10]), "at least 20"),
        (lambda _: tst_utils.fit(LOGITS, 0 * LABELS), "single class"),
        (lambda _: tst_utils.fit(LOGITS, LABELS[1:]), "labels of"),
        (lambda _: tst_utils.fit(LOGITS, np.array(NAMES)[LABELS]), "need the columns' names"),
        (lambda _: tst_utils.fit(LOGITS, LABELS, classes=NAMES[:2]), "has 2 names"),
        (lambda _: tst_utils.fit(LOGITS, LABELS, method="temprature"), "Did you mean 'temperature'"),
        (lambda _: tst_utils.fit(LOGITS, LABELS, method="shift-temperature"), "needs `statistics`"),
        (lambda _: tst_utils.fit(LOGITS, LABELS, method="feature-temperature"), "Unknown method"),
        (lambda _: tst_utils.fit(LOGITS, LABELS, error_rate=5), "below 1"),
        (lambda _: tst_utils.load_calibrator(ROOT / "tests/stored/v1/model-linear"), "takes images"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(TstError, match=message):
        mistake(tst_utils.fit(LOGITS[:100], LABELS[:100], method="temperature"))


def test_a_saved_calibrator_answers_the_same_and_replaces_nothing(tmp_path):
    calibrator = tst_utils.fit(SKEWED, LABELS, error_rate=0.2, coverage=0.9)
    for _ in range(2):
        calibrator.save(tmp_path / "saved")
    expected = vars(calibrator.decide(SKEWED))
    assert 0 < expected["abstain"].sum() < len(SKEWED)
    for other in (tst_utils.load_calibrator(tmp_path / "saved"), pickle.loads(pickle.dumps(calibrator))):
        np.testing.assert_equal(vars(other.decide(SKEWED)), expected)
    with pytest.raises(TstError, match="not empty"):
        tst_utils.fit(LOGITS, LABELS).save(tmp_path / "saved")
    with pytest.raises(TstError, match="load_calibrator"):
        tst_utils.load(tmp_path / "saved")


def test_a_table_is_calibrated_reported_and_answered(tmp_path):
    table, out = pd.DataFrame(SKEWED, columns=NAMES).add_prefix("logit_"), tmp_path / "out"
    table.assign(label=np.array(NAMES)[LABELS]).to_csv(tmp_path / "given.csv")
    words = "calibrate", "--predictions", tmp_path / "given.csv", "--out", out, "--error-rate", 0.25
    printed = run_tst(*words).stdout
    method = record_of(out)["method"]
    assert "scaling" in method
    assert f"uses {method}" in printed
    assert f"uses {method}" in (out / "report.html").read_text()

    test = held_out_rows(len(LABELS))
    new = table.iloc[test, ::-1].assign(path=[f"{row}.png" for row in test])
    new.to_csv(tmp_path / "new.csv", sep=";", decimal=",", index=False)
    answers = [json.loads(line) for line in run_tst("predict", out, tmp_path / "new.csv", "--json").stdout.splitlines()]
    nll = -np.log([answer["probabilities"][NAMES[label]] for answer, label in zip(answers, LABELS[test], strict=True)])
    assert nll.mean() == pytest.approx(mean_result(out, method, "test", "nll"), rel=1e-6)
    assert f"it answers {np.mean([answer['decision'] == 'answer' for answer in answers]):.1%}" in printed
    assert (answers[0]["path"], answers[0]["ood"]) == (f"{test[0]}.png", None)
    assert run_tst("predict", out, tmp_path / "given.csv").stdout.splitlines()[0].count("\t") == 4

    before = contents(out)
    assert run_tst(*words).stdout == printed
    assert "--error-rate is 0.25 there" in refusal(*words[:-1], 0.2)
    table.assign(label=np.array(NAMES)[LABELS])[1:].to_csv(tmp_path / "given.csv")
    assert "Choose another --out" in refusal(*words)
    table.to_csv(tmp_path / "bare.csv", header=False, index=False)
    bare = run_tst("predict", out, tmp_path / "bare.csv")
    assert bare.stdout.count("\n") == len(table)
    assert "in their order" in bare.stderr
    assert "takes a file of them" in refusal("predict", out, ROOT / "tests/stored/v1/image.png")
    assert "takes images" in refusal("predict", ROOT / "tests/stored/v1/model-linear", tmp_path / "new.csv")
    assert contents(out) == before


def test_the_reported_rows_take_no_part_in_the_fit_or_the_choice(tmp_path):
    test = held_out_rows(len(LABELS))
    others = SKEWED.copy()
    others[test] *= -1
    records = []
    for name, logits in (("one", SKEWED), ("two", others)):
        np.savez(tmp_path / f"{name}.npz", logits=logits, labels=LABELS)
        run_tst("calibrate", "--predictions", tmp_path / f"{name}.npz", "--out", tmp_path / name)
        records.append(
            [(tmp_path / name / file).read_bytes() for file in ("calibrator.safetensors", "tables/choice.csv")]
        )
    assert records[0] == records[1]


WITHOUT_TORCH = """
import sys

sys.modules["torch"] = None
import numpy as np, tst_utils
from tst_utils.cli import run_command

for position, file in enumerate(sys.argv[2:]):
    out, stored = f"{sys.argv[1]}/{position}", np.load(file)
    logits, labels = stored["logits"], stored["labels"]
    tst_utils.fit(logits, labels).save(f"{out}.fit")
    calibrated = tst_utils.load_calibrator(f"{out}.fit").predict_proba(logits)
    assert tst_utils.score(calibrated, labels).nll < tst_utils.score(logits, labels).nll
    assert run_command("score", [file, "--json"], "tst") == 0
    assert run_command("calibrate", ["--predictions", file, "--out", out, "--error-rate", "0.4"], "tst") == 0
    assert run_command("export", [out, "--error-rate", "0.3", "--out", f"{out}.new"], "tst") == 0
    assert run_command("predict", [f"{out}.new", file], "tst") == 0
    assert run_command("check", [out, file, "--out", f"{out}.check", "--reweight", f"{out}.shares"], "tst") == 0
assert run_command("demo", [], "tst") == 2
"""


def test_all_of_it_works_where_torch_cannot_be_imported(tmp_path):
    np.savez(tmp_path / "given.npz", logits=LOGITS, labels=LABELS)
    output = finish(start(sys.executable, "-c", WITHOUT_TORCH, tmp_path, tmp_path / "given.npz"))
    assert output.stdout.count("ood-unknown") == 600
    assert "needs PyTorch" in output.stderr
