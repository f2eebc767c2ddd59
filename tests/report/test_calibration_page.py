"""A calibration's page, against the answers of the model that it saved."""

import base64
import html
import io
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, held_out_rows, mean_result, overconfident_logits, run_tst, write_class_folders
from PIL import Image
from scipy.stats import fisher_exact

import tst_utils
from tst_utils.commands.calibrate_verdict import Verdict
from tst_utils.decisions.thresholds import Thresholds, threshold_text
from tst_utils.evaluation.monitor import LabelledSums
from tst_utils.metrics.intervals import beta_binomial_cdf

NAMES = ["cat", "<i>dog", "base"]
LOGITS, LABELS = overconfident_logits(3000, 3)
TEST = held_out_rows(3000)
DOT = r'<circle transform="translate\((.*?)\)'


def calibrated(folder, *flags, logits=LOGITS, labels=LABELS):
    np.savez(folder / "given.npz", logits=logits, labels=labels, classes=NAMES)
    printed = run_tst("calibrate", "--predictions", folder / "given.npz", "--out", folder / "out", *flags).stdout
    return (folder / "out/report.html").read_text(), printed


def text_of(page):
    return html.unescape(re.sub("<[^>]+>", " ", page.partition("<body>")[2]))


def drawn(page, chart, shape):
    """The points of a chart's shapes in its axes' units, read off its grid lines as a reader would."""
    svg = re.findall("<svg.*?</svg>", page, re.DOTALL)[chart]
    left, bottom, right, _ = np.array(re.findall(r"[\d.]+", re.search('points="(.*?)"', svg)[1]), float)
    top = float(re.findall(r'([\d.]+) " stroke="#E4E4E4"', svg)[-1])
    highest = max(map(float, re.findall(r'text-anchor="end"[^>]*>([\d.]+)<', svg)))
    x, y = np.array(re.findall(r"([\d.]+),([\d.]+)", " ".join(re.findall(shape, svg))), float).T
    return 100 * (x - left) / (right - left), highest * (bottom - y) / (bottom - top)


@pytest.fixture(scope="module")
def promised(tmp_path_factory):
    folder = tmp_path_factory.mktemp("promised")
    page, printed = calibrated(folder, "--error-rate", 0.15)
    return folder / "out", page, printed, tst_utils.load_calibrator(folder / "out").decide(LOGITS[TEST])


def test_the_answers_come_first_and_the_full_tables_are_folded(promised):
    out, page, printed, _ = promised
    opening = ["Ship", "does badly", "More photos would", "Promised with 95%", "it answers ", "uses temperature"]
    rest = ["<svg", "Classes, worst", "Error against the share", "confident mistakes", "Shift and OOD", "<details>"]
    for text, words in (
        (page.partition("<body>")[2], [*opening, *rest, "Test set, 1,500 images", "were read as logits"]),
        (printed, [*opening, "The fitted temperature", "The choice, on", "Test set"]),
    ):
        assert re.search(".*".join(map(re.escape, words)), text, re.DOTALL)
        assert "MCE" not in text
    assert mean_result(out, "temperature", "test", "mce") > 0
    assert set(re.findall('<tr class="marked"><td>([^< ]*)', page)) == {"temperature", "3,000"}
    assert ('class="warnings"' in page, "<i>" in page) == (False, False)


def test_the_charts_show_the_served_probabilities_and_decisions(promised):
    _, page, _, answers = promised
    confidence, right = answers.probabilities.max(1), answers.label == LABELS[TEST]
    bins = np.ceil(10 * confidence)
    x, y = drawn(page, 1, DOT)
    assert x == pytest.approx([100 * confidence[bins == edge].mean() for edge in np.unique(bins)], abs=0.1)
    assert y == pytest.approx([100 * right[bins == edge].mean() for edge in np.unique(bins)], abs=0.1)

    answered = answers.decision == "answer"
    x, y = drawn(page, 2, DOT)
    assert (*x, *y) == pytest.approx((100 * answered.mean(), 15), abs=0.1)  # These images' own error is flattered.
    assert f"{100 * (~right)[answered].mean():.1f}% of those" not in page
    assert "with a proved error of at most 15%" in page
    x, y = drawn(page, 2, 'points="([^"]*)" stroke="#0072B2"')
    wrong = ~right[np.argsort(-confidence)]
    assert y == pytest.approx([100 * wrong[: round(15 * share)].mean() for share in x], abs=0.1)
    threshold = float(re.search(r"Answers from a confidence of +([\d.]+)%", text_of(page))[1]) / 100
    assert confidence[~answered].max() - 5e-4 < threshold < confidence[answered].min() + 5e-4


def test_classes_and_mistakes_are_those_of_the_served_answers(promised):
    out, _, _, answers = promised
    right = answers.label == LABELS[TEST]
    accuracy = {name: 100 * right[LABELS[TEST] == label].mean() for label, name in enumerate(NAMES)}
    classes = pd.read_csv(out / "tables/classes.csv")
    assert classes["Class"].tolist() == sorted(accuracy, key=accuracy.get)
    assert classes["Accuracy"].tolist() == pytest.approx(sorted(accuracy.values()))
    surest = np.argsort(np.where(right, 0, -answers.probabilities.max(1)))[:12]
    mistakes = pd.read_csv(out / "tables/mistakes.csv")
    assert [int(name.split()[-1]) for name in mistakes["Image"]] == TEST[surest].tolist()
    assert mistakes["Labelled"].tolist() == [NAMES[label] for label in LABELS[TEST][surest]]


def test_the_pictures_are_the_mistaken_images(stored_run, tmp_path):
    images, out = write_class_folders(tmp_path / "images", 40, ["Shirt", "Pullover", "Coat"]), tmp_path / "model"
    run_tst("calibrate", "--model", stored_run, "--data", images, "--out", out)
    page, mistakes = (out / "report.html").read_text(), pd.read_csv(out / "tables/mistakes.csv")
    pictures, model = re.findall('<figure><img[^>]*base64,([^"]*)', page), tst_utils.load(out)
    assert len(pictures) > 1
    for picture, mistake in zip(pictures, mistakes.itertuples(), strict=True):
        for image in (Image.open(io.BytesIO(base64.b64decode(picture))), mistake.Image):
            answer = model.predict(image)
            assert (answer.label, answer.confidence) == (mistake.Predicted, pytest.approx(mistake.Confidence, abs=1e-4))
        assert mistake.Predicted != mistake.Labelled == mistake.Image.split("/")[-2]
    warnings = re.search('<div class="warnings">.*?</div>', page)[0]
    assert ("answers nothing" in warnings, "labelled by" in warnings) == (True, False)
    assert page.index(warnings) < page.index("What was chosen")


def sure_logits(images, spoilt=lambda labels: 0 * labels):
    """Right on 97%, but for the labels that are `spoilt` by adding to them."""
    logits, labels = overconfident_logits(images, 3, temperature=1)
    labels = (7 * logits + np.random.default_rng(1).gumbel(size=logits.shape)).argmax(1)
    return {"logits": 7 * logits, "labels": (labels + spoilt(labels)) % 3}


@pytest.mark.parametrize(
    ("given", "flags", "verdict", "more"),
    [
        (sure_logits(6000), ("--error-rate", 0.1), "Ship: it answers 100%", "More photos would buy little"),
        (sure_logits(6000), ("--error-rate", "none"), "Ship with these limits: no error rate", "No class does badly"),
        ({}, ("--error-rate", 0.1), "Ship with these limits: it answers only", "No class does badly"),
        (sure_logits(100), (), "Not yet: an error rate of 5% is not proved", "More photos would help"),
        ({"labels": LABELS[::-1]}, ("--error-rate", 0.9), "Not yet: its accuracy", "cannot be told from chance"),
        (
            sure_logits(6000, lambda labels: (labels == 0) & (np.arange(6000) % 3 == 0)),
            ("--error-rate", 0.2),
            "Ship with these limits: it does badly on",
            "The class '<i>dog' does badly",
        ),
        (
            sure_logits(6000, lambda labels: (labels == 0) & (np.arange(6000) % 3 == 0)),
            ("--error-rate", 0.1, "--per-class"),
            "Ship with these limits",
            "It never answers 'cat'",
        ),
    ],
)
def test_the_first_line_says_what_to_do(tmp_path, given, flags, verdict, more):
    page, printed = calibrated(tmp_path, *flags, **given)
    assert (printed[: len(verdict)], more in printed) == (verdict, True), printed
    assert html.unescape(re.search('</h1>\\s*<p class="verdict">(.*?)</p>', page)[1]) == printed.splitlines()[0]


@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.95, 0.05], [0.2] * 5], ids=str)
def test_equally_good_classes_are_seldom_said_to_do_badly_and_the_test_is_fishers(shares):
    random, alarms = np.random.default_rng(0), 0
    for _ in range(500):
        sums = LabelledSums(len(shares))
        sums.images[:] = random.multinomial(200, shares)
        sums.right[:] = random.binomial(sums.images, 0.8)
        verdict = Verdict("abcde"[: len(shares)], Thresholds(), SimpleNamespace(by_class=sums), 0, [])
        alarms += verdict.on_classes() != ["No class does badly beyond noise."]
    assert alarms <= 25
    assert beta_binomial_cdf(31, 39, 149, 13) == pytest.approx(fisher_exact([[31, 8], [149, 12]], "less").pvalue)


def test_the_learning_curve_foresees_what_four_times_the_rows_answer(tmp_path):
    calibrated(tmp_path, "--error-rate", 0.1, "--limit", 800)
    foreseen = pd.read_csv(tmp_path / "out/tables/learning-curve.csv")["Answered"].tolist()
    draws = (overconfident_logits(3200, 3, seed=seed) for seed in range(1, 11))
    answers = (tst_utils.fit(*draw, method="temperature", error_rate=0.1).decide(LOGITS) for draw in draws)
    assert foreseen[0] + 10 < foreseen[-1] == pytest.approx(100 * np.mean([~own.abstain for own in answers]), abs=12)


def test_the_page_says_when_nothing_changes_and_nothing_is_answered(tmp_path):
    logits, labels = overconfident_logits(3000, 3, temperature=1)
    page, _ = calibrated(tmp_path, "--error-rate", 0.005, "--limit", 2000, logits=logits, labels=labels)
    for words in ("Change nothing", "The model answers nothing", "no threshold is marked", "As it is: the base model"):
        assert words in page
    assert ("After:" in page, "<title>Answered " in page) == (False, False)


def test_a_rise_of_the_test_ece_is_judged(tmp_path):
    logits = LOGITS.copy()
    logits[TEST] /= 3
    page, _ = calibrated(tmp_path, logits=logits)
    assert "That rise is beyond noise. The choice is by NLL" in page


CUBE_ROOT = """
import numpy as np, tst_utils

class Mine(tst_utils.Calibrator):
    @classmethod
    def fit(cls, data):
        return cls()

    def log_probabilities(self, inputs):
        return np.cbrt(inputs.logits)
"""


def test_the_choice_is_named_in_plain_words(tmp_path):
    _, printed = calibrated(tmp_path, logits=LOGITS + 0.7 * np.roll(LOGITS, 1, axis=1))
    assert re.search(r"uses matrix-scaling\S* \(a linear map of the outputs\)", printed)


def test_a_users_calibrator_keeps_its_bare_name(tmp_path):
    (tmp_path / "mine.py").write_text(CUBE_ROOT)
    _, printed = calibrated(tmp_path, "--calibrators", f"{tmp_path}/mine.py:Mine", logits=(LOGITS / 3) ** 3)
    assert "uses Mine:" in printed


@pytest.mark.parametrize(
    ("threshold", "text"), [(0, "0.0%"), (0.6771, "67.7%"), (0.999993, "99.99930%"), (0.00012, "0.012%"), (2, "never")]
)
def test_a_threshold_near_an_end_keeps_its_digits(threshold, text):
    assert threshold_text(threshold) == text


LIGHT = """
import sys
sys.modules.update(matplotlib=None, torch=None, pyarrow=None)
from tst_utils.cli import main

def tst(line):
    sys.argv = ["tst", *line.split()]
    try:
        main()
    except SystemExit as end:
        assert not end.code

tst("calibrate --predictions given.npz --out out --error-rate 0.3")
tst("score given.npz --out scored")
tst("check out given.npz --out checked")
for name in [name for name in sys.modules if name.startswith(("jinja2", "tst_utils"))]:
    del sys.modules[name]
sys.modules["jinja2"] = None
from tst_utils.cli import main
tst("calibrate --predictions given.npz --out out --error-rate 0.3")
tst("check out given.npz")
"""


@pytest.mark.slow
def test_pages_need_no_matplotlib_and_the_console_no_jinja(tmp_path, monkeypatch):
    np.savez(tmp_path / "given.npz", logits=LOGITS[:500], labels=LABELS[:500])
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    done = subprocess.run([sys.executable, "-c", LIGHT], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "already calibrated" in done.stderr) == (0, True), done.stderr
    for folder in ("out", "scored", "checked"):
        page = (tmp_path / folder / "report.html").read_text()
        assert (page.count("<svg") > 1, "pip install matplotlib" in page) == (True, True)
        assert not list((tmp_path / folder).glob("figures/*.png"))
