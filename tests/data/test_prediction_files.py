"""Predictions as people save them give the true figures or a refusal that names its flag, and never other figures."""

import bz2
import json
import lzma
import zipfile

import numpy as np
import pyarrow as pa
import pytest
import safetensors.torch
import torch
from helpers import call_tst, refusal, run_tst
from prediction_forms import NAMES, draw, named, plain_figures, random_predictions, scored, write_table

import tst_utils
from tst_utils import limits

Z, P, Y = draw(3)
Z2, P2, Y2 = draw(2)
_, P12, Y12 = draw(12)
THREE, TWO = NAMES[:3], NAMES[:2]
WORDS, WORDS2 = np.array(THREE)[Y], np.array(TWO)[Y2]
NOISE = np.random.default_rng(1).uniform(0.5, 4, len(Y))
AS_TEXT = sorted(range(12), key=str)
PROBS = named("{}", THREE, P)


def figures_of(score):
    """Accuracy, ECE and, unless the file has only guesses, NLL."""
    return tuple(score[name] for name in ("accuracy", "ece", "nll") if score[name] is not None)


def assert_true_figures(path, probs=P, labels=Y, flags=()):
    assert figures_of(scored(path, *flags)) == pytest.approx(plain_figures(probs, labels), rel=1e-4)


READ = {
    "a duration": (named("{}", THREE, Z) | {"seconds": NOISE, "label": WORDS}, P, Y),
    "any number beside probabilities": (PROBS | {"glare": NOISE / 4, "zoom": NOISE, "label": WORDS}, P, Y),
    "logits and probabilities": (named("logit_{}", THREE, Z) | named("prob_{}", THREE, P) | {"label": WORDS}, P, Y),
    "the same with numbers": (named("logit_{}", THREE, Z) | named("prob_{}", THREE, P) | {"label": Y}, P, Y),
    "another name for the truth": (PROBS | {"True Label": WORDS}, P, Y),
    "a list in a cell": ({"probs": P, "label": Y}, P, Y),
    "a NumPy array in a cell": ({"out": [np.array2string(row, 20, 6) for row in Z], "label": Y}, P, Y),
    "a tensor in a cell": ({"logits": [repr(torch.tensor(row)) for row in Z], "label": Y}, P, Y),
    "brackets": (named("P({})", THREE, P) | {"label": WORDS}, P, Y),
    "one-hot columns": (named("prob_{}", THREE, P) | named("true_{}", THREE, np.eye(3)[Y]), P, Y),
    "names beside their numbers": (named("{}", THREE[::-1], P[:, ::-1]) | {"label": Y, "class_name": WORDS}, P, Y),
    "a coarser grouping": (PROBS | {"label": WORDS, "category": np.where(Y, "mammal", "other")}, P, Y),
    "numbers sorted as text": (named("p({})", AS_TEXT, P12[:, AS_TEXT]) | {"label": Y12}, P12, Y12),
    "columns from 1": (named("V{}", (1, 2, 3), Z) | {"label": Y}, P, Y),
    "classes like a family": (named("{}", ("normal", "type1", "type2"), P) | {"label": Y}, P, Y),
    "a fold's number": ({"p_fold0": P2[:, 1], "label": Y2}, P2, Y2),
    "a class named loss": ({"win": P2[:, 0], "loss": P2[:, 1], "label": Y2}, P2, Y2),
    "a weight": ({"probability": P2[:, 1], "weight": NOISE, "label": Y2}, P2, Y2),
    "any number beside one probability": ({"probability": P2[:, 1], "glare": NOISE, "label": Y2}, P2, Y2),
    "a guess and its confidence": ({"predicted": P2.argmax(1), "score": P2.max(1), "label": Y2}, P2, Y2),
    "a guess and a probability": ({"predicted": P2.argmax(1), "score": P2[:, 1], "label": Y2}, P2, Y2),
    "plus and minus one": ({"p": P2[:, 1], "label": 2 * Y2 - 1}, P2, Y2),
    "true and false": ({"p0": P2[:, 0], "p1": P2[:, 1], "label": Y2 == 1}, P2, Y2),
    "ignored rows": ({"probs": P, "label": np.r_[Y[:-5], [-100] * 5]}, P[:-5], Y[:-5]),
    "minus one beside every class": ({"probs": P, "label": np.r_[Y[:-5], [-1] * 5]}, P[:-5], Y[:-5]),
    "features beside a probability": ({"prob": P2[:, 1], "feats": Z, "label": Y2}, P2, Y2),
    "corners beside a probability": ({"prob": P2[:, 1], "y1": Y, "y2": Y12, "label": Y2}, P2, Y2),
    "components beside probabilities": (PROBS | named("PC{}", (1, 2, 3), -Z) | {"label": Y}, P, Y),
    "components beside named logits": (
        named("logit_{}", TWO, Z2) | named("PC{}", (1, 2, 3), Z) | {"label": Y2},
        P2,
        Y2,
    ),
    "a probability beside its confidence": ({"confidence": P2.max(1), "p": P2[:, 1], "label": Y2}, P2, Y2),
    "logits beside their guess": (
        named("{}", THREE, Z) | {"pred": Z.argmax(1), "confidence": 100 * P.max(1), "label": Y},
        P,
        Y,
    ),
    "logits beside their confidence": (named("V{}", (1, 2), Z2) | {"conf": P2.max(1), "label": Y2}, P2, Y2),
    "a logit and its probability": ({"logit": Z2 @ [-1, 1], "prob": P2[:, 1], "label": Y2}, P2, Y2),
    "the largest logit": (named("logit_{}", THREE, Z) | {"logit_max": Z.max(1), "label": Y}, P, Y),
    "a class named like a column": (named("{}", ("T-shirt/top", "target", "bag"), Z) | {"label": Y}, P, Y),
    "an unrelated category": ({"p": P2[:, 1], "label": Y2, "category": np.where(Y, "in", "out")}, P2, Y2),
    "tensors and NumPy's scalars": (
        {"probs": [str(list(row)) for row in P], "label": [f"tensor({label})" for label in Y]},
        P,
        Y,
    ),
    "a class without an example": (named("{}", THREE, Z[Y < 2]) | {"label": WORDS[Y < 2]}, P[Y < 2], Y[Y < 2]),
    "a patient's number": (named("{}", THREE, Z) | {"patient": np.arange(120) // 2, "label": Y}, P, Y),
    "a class named person": (named("{}", ("car", "person", "bus"), Z) | {"label": Y}, P, Y),
}


@pytest.mark.parametrize("form", READ)
def test_a_reading_that_the_evidence_settles_gives_the_true_figures(tmp_path, form):
    columns, probs, labels = READ[form]
    assert_true_figures(write_table(tmp_path / "p.csv", columns), probs, labels)


GUESS = np.array(THREE)[P.argmax(1)]
UNSETTLED = {
    "two truths": (PROBS | {"label": GUESS, "target": WORDS}, "--label-column target", P, Y),
    "the guess as the label": (PROBS | {"label": GUESS, "species": WORDS}, "--label-column species", P, Y),
    "no label": (PROBS | {"species": WORDS}, "--label-column species", P, Y),
    "a pipeline's answer": (
        {"true_label": Y2, "label": P2.argmax(1), "score": P2.max(1)},
        "--label-column true_label",
        P2,
        Y2,
    ),
    "another score": ({"pred": P2[:, 1], "blur_score": NOISE / 4, "label": Y2}, "--score-columns pred", P2, Y2),
    "two models' logits": ({"a": Z2 @ [-1, 1], "b": Z2 @ [-1, 2], "label": Y2}, "--score-columns a", P2, Y2),
    "labels from 1": (PROBS | {"label": Y + 1}, "--class-names 1 2 3", P, Y),
    "the same without the last": (
        {"probs": P[Y < 2], "label": Y[Y < 2] + 1},
        "--class-names 1 2 3",
        P[Y < 2],
        Y[Y < 2],
    ),
    "a stray number": (named("{}", THREE, Z) | {"zoom": NOISE, "label": WORDS}, "--score-columns bird cat dog", P, Y),
    "two models": (
        named("a_{}", THREE, Z) | named("b_{}", THREE, 2 * Z) | {"label": WORDS},
        "--score-columns a_*",
        P,
        Y,
    ),
    "two folds": ({"p_fold0": P2[:, 1], "p_fold1": P2[:, 1] ** 2, "label": Y2}, "--score-columns p_fold0", P2, Y2),
    "another order": (named("{}", THREE[::-1], P[:, ::-1]) | {"label": Y}, "--score-columns bird cat dog", P, Y),
    "swapped numbers": ({"p0": P2[:, 1], "p1": P2[:, 0], "label": Y2}, "--class-names 1 0", P2, Y2),
    "a model that is mostly wrong": (
        {"probs": P, "label": Y - 1 + 3 * (Y == 0)},
        "--class-names 0 1 2",
        P,
        Y - 1 + 3 * (Y == 0),
    ),
    "logits beside other probabilities": ({"logits": 2 * Z, "probs": P, "label": Y}, "--score-columns probs", P, Y),
    "the other class": ({"p_healthy": P2[:, 0], "label": Y2}, "--positive-class 0", P2, Y2),
    "a name that ends in 0": ({"net0": P2[:, 1], "label": Y2}, "--positive-class 1", P2, Y2),
    "one column and names": ({"score": P2[:, 1], "label": WORDS2}, "--positive-class cat", P2, Y2),
    "names and a list": ({"probs": P, "label": WORDS}, "--class-names bird cat dog", P, Y),
    "an empty label": (PROBS | {"label": ["", *WORDS[1:]]}, "--skip-unlabelled", P[1:], Y[1:]),
    "logits that are probabilities": ({"logits": P, "label": Y}, "--kind probs", P, Y),
}


@pytest.mark.parametrize("form", UNSETTLED)
def test_any_other_is_refused_with_the_flag_that_settles_it(tmp_path, form):
    columns, flags, probs, labels = UNSETTLED[form]
    path = write_table(tmp_path / "p.csv", columns)
    assert flags.split()[0] in refusal("score", path, "--json")
    assert_true_figures(path, probs, labels, flags.split())


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"score": P2.max(1), "label": Y2}, "confidence of a guess"),
        ({"score": 100 * P2[:, 1], "label": Y2}, "Divide percentages by 100"),
        ({"probs": P, "label": np.eye(3)[Y] + np.eye(3)[Y - 1]}, "Several labels an image are not supported"),
        ({"probs": P, "label": P}, "not one-hot"),
        ({"prob": 100 * P2[:, 1], "label": Y2}, "Divide percentages by 100"),
        ({"log_prob": np.log(P2[:, 1]), "label": Y2}, "is a log-probability"),
        ({"outputs": (255 * P).round(), "label": Y}, "look like counts"),
        ({"probs": -np.sort(-P), "label": Y}, "a list of the top classes"),
        ({"pred": P.argmax(1), "true_class_prob": P[range(120), Y], "label": Y}, "neither a guess's confidence"),
        ({"pred": P.argmax(1), "confidence": P.max(1), "label": Y + 1}, "count from 0"),
        ({"logit": [f"({-z})" if z < 0 else z for z in Z2[:, 1]], "label": Y2}, "is not a number"),
        ({"p": P2[:, 1], "label": np.where(Y2, "1", "(1)")}, "Say which of (1), 1 it is for"),
        ({"pred": GUESS, "confidence": P.max(1), "label": Y}, "Write both as names"),
    ],
)
def test_what_no_flag_mends_is_named(tmp_path, columns, message):
    assert message in refusal("score", write_table(tmp_path / "p.csv", columns), "--json")


@pytest.mark.parametrize("name", ["p.parquet", "p.xlsx", "p.jsonl", "p.json", "p.csv.gz", "p.txt"])
@pytest.mark.parametrize("columns", [PROBS | {"label": WORDS}, {"logits": Z, "label": Y}], ids=["columns", "lists"])
def test_every_kind_of_table_is_read(tmp_path, name, columns):
    assert_true_figures(write_table(tmp_path / name, columns, " " if name == "p.txt" else ","))


def test_other_compression_and_numpys_text_are_read(tmp_path):
    plain = write_table(tmp_path / "p.csv", PROBS | {"label": WORDS})
    (tmp_path / "p.csv.xz").write_bytes(lzma.compress(plain.read_bytes()))
    (tmp_path / "p.csv.bz2").write_bytes(bz2.compress(plain.read_bytes()))
    (tmp_path / "p.csv.ZST").write_bytes(pa.compress(plain.read_bytes(), "zstd", asbytes=True))
    with zipfile.ZipFile(tmp_path / "p.zip", "w") as archive:
        archive.write(plain, "p.csv")
    np.savetxt(tmp_path / "bare.txt", np.c_[Y, Z])
    np.savetxt(tmp_path / "headed.txt", np.c_[Z, Y], header="a b c label")
    for name in ("p.csv.xz", "p.csv.bz2", "p.csv.ZST", "p.zip", "bare.txt", "headed.txt"):
        assert_true_figures(tmp_path / name)


@pytest.mark.parametrize(
    "arrays",
    [
        {"y_prob": P, "y_true": Y},
        {"probs": P, "labels": np.eye(3)[Y]},
        {"probs": P, "labels": WORDS, "classes": THREE},
        {"probs": P, "labels": Y + 1, "classes": [1, 2, 3]},
        {"logits": Z, "labels": Y, "classes": ["2", "1", "0"], "features": np.c_[Z, Z], "notes": np.array([{}])},
        {"logits": Z, "labels": Y, "classes": [2, 0, 1]},
        {"arr_0": Z, "arr_1": Y},
    ],
)
def test_arrays_are_found_by_name_or_by_shape(tmp_path, arrays):
    np.savez(tmp_path / "p.npz", **arrays)
    assert_true_figures(tmp_path / "p.npz")


def test_tensors_are_read_and_nothing_else_is_unpickled(tmp_path):
    logits, labels = torch.tensor(Z, requires_grad=True), torch.tensor(Y)
    batches = {"logits": list(logits.split(50)), "targets": list(labels.split(50))}
    for content in ({"logits": logits, "labels": labels}, (logits, labels), batches):
        torch.save(content, tmp_path / "p.pt")
        assert_true_figures(tmp_path / "p.pt")
    coarse = logits.detach().bfloat16()
    safetensors.torch.save_file({"logits": coarse, "labels": labels}, tmp_path / "p.safetensors")
    assert_true_figures(tmp_path / "p.safetensors", coarse.double().softmax(1).numpy())
    torch.save({"logits": logits, "labels": labels, "model": torch.nn.ReLU()}, tmp_path / "p.pt")
    assert "could run code" in refusal("score", tmp_path / "p.pt", "--json")


def test_labels_may_come_from_a_second_file_whose_rows_agree(tmp_path):
    np.save(tmp_path / "scores.npy", Z)
    np.save(tmp_path / "truth.npy", Y)
    np.savetxt(tmp_path / "truth.txt", Y, "%d")
    assert "--labels" in refusal("score", tmp_path / "scores.npy", "--json")
    for name in ("truth.npy", "truth.txt"):
        assert_true_figures(tmp_path / "scores.npy", flags=["--labels", tmp_path / name])
    scores = write_table(tmp_path / "p.csv", PROBS | {"id": range(120)})
    shuffled = write_table(
        tmp_path / "truth.csv", {"image": range(119, -1, -1)} | named("{}", THREE, np.eye(3)[Y[::-1]])
    )
    assert_true_figures(scores, flags=["--labels", shuffled])
    others = write_table(tmp_path / "truth.csv", {"id": range(120, 0, -1), "label": WORDS})
    assert "differ in their column id" in refusal("score", scores, "--labels", others, "--json")


def test_a_guess_among_more_classes_gives_accuracy_and_ece_alone(tmp_path):
    path = write_table(tmp_path / "p.csv", {"label": WORDS, "predicted": GUESS, "confidence": P.max(1)})
    found, whole = scored(path, "--out", tmp_path / "r"), tst_utils.score(P, Y)
    assert (found["kind"], found["nll"], found["brier"], found["ece_classwise"]) == ("guesses", None, None, None)
    for name in ("accuracy", "ece", "mce", "aurc", "ece_noise_floor"):
        assert found[name] == pytest.approx(getattr(whole, name), rel=1e-4)
    assert "there is no NLL" in (tmp_path / "r/report.html").read_text()
    assert "every class's" in refusal("calibrate", "--predictions", path, "--out", tmp_path / "calibrator")


def test_the_reading_is_said_with_what_it_leaves_out(tmp_path):
    columns = PROBS | {"seconds": NOISE, "label": np.r_[Y[:-5], [-100] * 5]}
    said = run_tst("score", write_table(tmp_path / "p.csv", columns), "--json").stderr
    assert "true classes are in label, and the predictions in bird, cat, dog. Not taken for a class: seconds." in said
    assert "5 rows are left out" in said


def test_new_predictions_come_in_the_same_forms_and_may_lack_some_labels(tmp_path):
    calibrator = tst_utils.fit(P, WORDS, classes=THREE, method="temperature")
    calibrator.save(tmp_path / "calibrator")
    columns = named("P({})", THREE[::-1], P[:, ::-1]) | {"zoom": NOISE, "truth": [""] * 20 + list(WORDS[20:])}
    path = write_table(tmp_path / "new.parquet", columns)
    answers = map(json.loads, run_tst("predict", tmp_path / "calibrator", path, "--json").stdout.splitlines())
    found = [list(answer["probabilities"].values()) for answer in answers]
    np.testing.assert_allclose(found, calibrator.predict_proba(P), atol=1e-6)
    checked = tst_utils.check(calibrator, path)
    assert (checked["n"], checked["accuracy"]) == (120, pytest.approx(plain_figures(P[20:], Y[20:])[0]))


def test_python_takes_the_same_labels_and_headers():
    import pandas as pd

    assert tst_utils.score(P, np.eye(3)[Y]) == tst_utils.score(P, Y)
    assert tst_utils.score(P2[:, 1], 2 * Y2 - 1) == tst_utils.score(P2[:, 1], Y2)
    assert tst_utils.score(np.r_[P, P[:5] * np.nan], np.r_[Y, [-100] * 5]) == tst_utils.score(P, Y)
    frame = pd.DataFrame(named("p({})", AS_TEXT, P12[:, AS_TEXT]))
    assert tst_utils.score(frame, Y12).nll == pytest.approx(plain_figures(P12, Y12)[2])


@pytest.mark.parametrize("names", [["猫", "犬", "鳥"], ["Bär", "Löwe", "é"], ["кошка", "пёс", "уж"], ["π", "λ", "ω"]])
def test_text_is_read_in_its_encoding_or_refused(tmp_path, names):
    columns = named("{}", names, P) | {"label": np.array(names)[Y]}
    local = {"猫": "gbk", "B": "cp1252", "к": "cp1251", "π": "utf-8-sig"}[names[0][0]]
    for encoding in ("utf-8", "utf-16", local):
        path, flags = write_table(tmp_path / "p.csv", columns, encoding=encoding), []
        if encoding in ("gbk", "cp1251"):
            assert "--encoding" in refusal("score", path, "--json")
            flags = ["--encoding", encoding]
        assert f"the predictions in {', '.join(names)}." in run_tst("score", path, "--json", *flags).stderr


def test_a_line_is_counted_past_titles_blank_rows_and_cells_of_two_lines(tmp_path):
    (tmp_path / "p.csv").write_text('Run 3\n\nlabel,a,b,note\n0,0.5,0.5,"two\nlines"\n\n,\n1,0.5,0.5,x,,\n1,?,0.5,x\n')
    assert "line 9: '?' in the column a" in refusal("score", tmp_path / "p.csv", "--json")


def test_a_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "TABLE_BYTES", limits.Limit(10_000, "bytes"))
    np.savez_compressed(tmp_path / "p.npz", logits=np.zeros((1000, 3)), labels=np.zeros(1000))
    for path in (tmp_path / "p.npz", write_table(tmp_path / "p.csv.gz", {"p": [0.5] * 9999, "label": [1] * 9999})):
        assert "unpacked, is over the limit" in refusal("score", path, "--json")


def test_random_mixes_of_forms_give_the_true_figures_or_a_named_refusal(tmp_path):
    refusals, trials = [], 120
    for seed in range(trials):
        path, expected = random_predictions(tmp_path, seed)
        if (result := call_tst("score", path, "--json")).returncode:
            refusals.append(result.stderr[result.stderr.index("error: ") :])
        else:
            found = figures_of(json.loads(result.stdout))
            assert found == pytest.approx(expected[: len(found)], rel=1e-4), path
    assert [message for message in refusals if "--" not in message] == []
    assert len(refusals) < trials / 2
