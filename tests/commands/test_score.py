import numpy as np
import pytest
import torch
from helpers import refusal, run_tst
from prediction_forms import scored
from scipy.special import softmax
from sklearn.metrics import log_loss

import tst_utils

PROBS = np.array([[0.7, 0.2, 0.1], [0.1, 0.65, 0.25], [0.15, 0.1, 0.75], [0.55, 0.4, 0.05]])
LABELS = np.array([0, 1, 1, 0])
# Bins (.5, .6]: .55 right. (.6, .7]: .7 and .65 right. (.7, .8]: .75 wrong.
EXPECTED = {
    "n": 4,
    "accuracy": 75,
    "ece": 100 * (0.45 + 0.65 + 0.75) / 4,
    "mce": 75,
    "nll": -np.log([0.7, 0.65, 0.1, 0.55]).mean(),
}
EXPECTED["brier"] = ((PROBS - np.eye(3)[LABELS]) ** 2).sum(1).mean()


def table(header="label,a,b,c", labels="0110", values=PROBS, row="{label},{values}"):
    lines = [
        row.format(index=n, label=labels[n], values=",".join(map(str, own))) for n, own in enumerate(values.tolist())
    ]
    return "\n".join([header, *lines]) + "\n"


def assert_expected(found, tolerance=1e-5):
    assert {name: found[name] for name in EXPECTED} == pytest.approx(EXPECTED, rel=tolerance)


TABLES = {
    "plain": table(),
    "semicolons with decimal commas": table().replace(",", ";").replace(".", ","),
    "tabs": table().replace(",", "\t"),
    "mark and CRLF": "\ufeff" + table().replace("\n", "\r\n"),
    "title and blank rows": "Predictions, run 3\n\n" + table().replace("\n", "\n,,,\n\n"),
    "a title with a number": "# Run 0.5\n" + table().replace(",", "\t").replace(".", ","),
    "another delimiter in a header": table("label,a,b,c,where; why", row="{label},{values},here"),
    "bars in the headers": table("label,P(a|x),P(b|x),P(c|x)", "abba"),
    "quotes in a header": table("label,a,b,c,the 'best' one", row="{label},{values},not this one"),
    "pandas index": table(",label,a,b,c", row="{index},{label},{values}"),
    "pandas index, read and saved again": table("Unnamed: 0,label,a,b,c", row="{index},{label},{values}"),
    "header case and label last": table("A,B,C, Label", row="{values}, {label}"),
    "names": table("label,cat,dog,bird", ["cat", "dog", "Dog", "cat"]),
    "prefixed names in another order": table("label,p_bird,p_dog,p_cat", ["cat", "dog", "dog", "cat"], PROBS[:, ::-1]),
    "numbered columns in another order": table("label,prob_2,prob_1,prob_0", values=PROBS[:, ::-1]),
    "numbered from one": table("label,1,2,3", "1221"),
    "labels as floats": table(labels=["0.0", "1.0", "1.0", "0.0"]),
    "paths and ids": table("id,where,label,a,b,c", row="{index},C:\\img\\{index}.png,{label},{values}"),
    "the prediction beside them": table("label,a,b,c,y_pred,confidence", row="{label},{values},{index},0.5"),
    "a count beside them": table("sample,label,a,b,c", row="{index},{label},{values}"),
    "a fraction beside them": table("label,a,b,c,glare", row="{label},{values},0.{index}5"),
    "logits": table(values=np.log(PROBS) + 5),
    "percentages": table(values=100 * PROBS),
}


@pytest.mark.parametrize("form", TABLES)
def test_every_form_of_a_table_gives_the_same_figures(tmp_path, form):
    (tmp_path / "p.csv").write_text(TABLES[form], newline="")
    found = scored(tmp_path / "p.csv")
    assert_expected(found)
    assert found["kind"] == (form if form in ("logits", "percentages") else "probabilities")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table().replace("0.65", "nan"), "line 3 has a NaN"),
        (table().replace("0.65", ""), "line 3: '' in the column b"),
        (table().replace("0.65", "high"), "line 3: 'high'"),
        (table().replace("0.65", '"0,65"'), "decimal commas and decimal points"),
        (table().replace("0.65", "0.25"), "line 3 is no set of probabilities"),
        (table().replace("0.65", "65"), "line 3 is no set of probabilities"),
        (table(labels="0130"), "line 4 has the label 3"),
        (table(labels=["0", "-1", "0", "0"]), "line 3: '-1' is no label"),
        (table(labels="abda"), "line 4: the label 'd' has no column"),
        (table("label,a,b,c,batch", values=np.log(PROBS), row="{label},{values},7"), "column batch of"),
        ("label,a,b\n", "no rows"),
        ("", "no header"),
    ],
)
def test_faulty_predictions_name_the_file_and_the_cause(tmp_path, text, message):
    (tmp_path / "p.csv").write_text(text)
    error = refusal("score", tmp_path / "p.csv", "--json")
    assert message in error
    assert "p.csv" in error


def test_an_npz_file_gets_a_report_and_says_what_was_assumed(tmp_path):
    np.savez(tmp_path / "p.npz", logits=np.log(PROBS), labels=LABELS)
    assert_expected(scored(tmp_path / "p.npz"))
    output = run_tst("score", tmp_path / "p.npz", "--out", tmp_path / "report")
    assert "read as logits" in output.stderr
    assert "46.250" in output.stdout
    assert (tmp_path / "report/figures/reliability.png").is_file()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"scores": PROBS, "species": LABELS}, "--label-column"),
        ({"probs": np.log(PROBS), "labels": LABELS}, "no set of probabilities"),
        ({"probs": PROBS, "labels": LABELS[:3]}, "not (4, 3) and (3,)"),
        ({"probs": PROBS[:0], "labels": LABELS[:0]}, "no predictions"),
        ({"probs": PROBS, "labels": LABELS.astype(object)}, "plain numeric arrays"),
    ],
)
def test_a_faulty_npz_file_is_explained(tmp_path, arrays, message):
    np.savez(tmp_path / "p.npz", **arrays)
    assert message in refusal("score", tmp_path / "p.npz", "--json")


def test_rounded_and_half_precision_probabilities_are_still_probabilities():
    rng = np.random.default_rng(0)
    probs = softmax(rng.standard_normal((5000, 10)), 1)
    labels = rng.integers(0, 10, 5000)
    exact = tst_utils.score(probs, labels)
    assert exact.nll == pytest.approx(log_loss(labels, probs))
    for coarse in (probs.round(2), probs.astype(np.float16), torch.tensor(probs).bfloat16()):
        found = tst_utils.score(coarse, torch.tensor(labels))
        assert (found.kind, found.n) == ("probabilities", 5000)
        assert found.ece == pytest.approx(exact.ece, abs=0.3)


def test_exact_zeros_and_ones_and_a_class_with_no_example():
    found = tst_utils.score([[1, 0, 0], [0, 1, 0]], [0, 0])
    assert (found.accuracy, found.ece, found.brier, found.nll) == pytest.approx((50, 50, 1, -np.log(1e-12) / 2))
    assert tst_utils.score([[0, -np.inf], [0, -np.inf]], [0, 1]).nll == pytest.approx(found.nll)


def test_one_column_is_the_second_of_two_classes(tmp_path):
    p, labels = np.array([0.9, 0.2, 0.6, 0.0]), [1, 0, 0, 0]
    expected = tst_utils.score(np.stack([1 - p, p], 1), labels)
    assert tst_utils.score(p, labels) == expected
    assert tst_utils.score([2.0, -1.0], [1, 1]).nll == pytest.approx(np.logaddexp(0, [-2, 1]).mean())
    (tmp_path / "p.csv").write_text(table("label,sick", ["sick", "well", "well", "well"], p[:, None]))
    assert scored(tmp_path / "p.csv")["ece"] == expected.ece
    (tmp_path / "p.csv").write_text(table("label,prob_0", "1000", 1 - p[:, None]))
    assert scored(tmp_path / "p.csv")["nll"] == pytest.approx(expected.nll)


def test_a_report_never_replaces_a_users_own_figures(tmp_path):
    (tmp_path / "p.csv").write_text(table())
    (tmp_path / "figures").mkdir()
    (tmp_path / "figures/mine.pdf").write_text("mine")
    assert "is not from a report" in refusal("score", tmp_path / "p.csv", "--out", tmp_path)
    assert (tmp_path / "figures/mine.pdf").read_text() == "mine"


def test_small_logits_are_not_guessed_at():
    with pytest.raises(tst_utils.TstError, match="--kind logits"):
        tst_utils.score([[0.1, 0.2]], [0])
    assert tst_utils.score([[0.1, 0.2]], [0], kind="logits").kind == "logits"


def test_the_metric_module_works_in_batches_and_as_a_trainers_compute_metrics(tiny_vit, tmp_path):
    from transformers import AutoModelForImageClassification, Trainer, TrainingArguments

    from tst_utils.libraries import import_evaluate

    metric = tst_utils.CalibrationMetric()
    assert isinstance(metric, import_evaluate().Metric)
    for rows in (slice(0, 1), slice(1, 4)):
        metric.add_batch(predictions=PROBS[rows], references=LABELS[rows])
    assert_expected(metric.compute() | {"n": 4})

    model, pixels = AutoModelForImageClassification.from_pretrained(tiny_vit), torch.randn(4, 3, 224, 224)
    examples = [{"pixel_values": image, "labels": int(label)} for image, label in zip(pixels, LABELS, strict=True)]
    arguments = TrainingArguments(str(tmp_path), report_to=[], use_cpu=True)
    figures = Trainer(model, arguments, compute_metrics=metric).evaluate(examples)
    assert figures["eval_nll"] == pytest.approx(figures["eval_loss"], rel=1e-5)
    assert figures["eval_ece"] == pytest.approx(tst_utils.score(model(pixels).logits, LABELS).ece, rel=1e-4)
