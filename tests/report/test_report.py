import csv
import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from helpers import QUICK_EVALUATION, QUICK_HEAD, TINY, run_tst
from PIL import Image

from tst_utils.data.feature_set import FeatureSet
from tst_utils.evaluation.results import Evaluation
from tst_utils.evaluation.scoring import EvaluationSets, Predictor, score_models
from tst_utils.metrics.intervals import Interval
from tst_utils.report.drawing import ticks
from tst_utils.report.html import short_paths
from tst_utils.report.pages import run_page
from tst_utils.report.tables import Number, Table, headline_tables
from tst_utils.report.verdict import verdict

NAME = "=<b id=injected>$x_1$ & 100%|"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@pytest.fixture(scope="module")
def reported(stored_run, tmp_path_factory):
    run = shutil.copytree(stored_run, tmp_path_factory.mktemp("report") / "<i id=injected>run")
    run_tst("train-head", "--base", run, *QUICK_HEAD, "--name", NAME)
    run_tst("evaluate", run, "--corruptions", "noise", "--resamples", 100)
    return run


def test_the_page_is_one_file_and_names_stay_text(reported):
    page = (reported / "report.html").read_text()
    assert html.escape(NAME) in page
    assert not re.search("<[bi] id", page)
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]{5})', page))
    for path in (reported / "results.csv", reported / "tables/test.csv"):
        with path.open(newline="") as file:
            assert list(csv.reader(file))[-1][0] == f"'{NAME}"
    assert (
        r"=\textless{}b id=injected\textgreater{}\$x\_1\$ \& 100\%\textbar{} &"
        in (reported / "tables/test.tex").read_text()
    )
    assert r"| =\<b id=injected\>\$x\_1\$ \& 100%\| |" in (reported / "tables/test.md").read_text()
    figures = {"reliability", "reliability-shift", "ece-by-severity", "roc", "training"}
    assert {path.name for path in reported.glob("figures/[!.]*")} == {
        f"{name}.{kind}" for name in figures for kind in ("png", "pdf")
    }


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
def test_the_page_opens_in_chromium_and_fits_wide_and_narrow_screens(reported, tmp_path):
    shutil.copy(reported / "report.html", tmp_path)
    (tmp_path / "frames.html").write_text(
        """<iframe width=1300 src=report.html></iframe><iframe width=380 src=report.html></iframe><pre></pre><script>
        const [shown, both] = [document.querySelector("pre"), [frames[0], frames[1]]];
        onload = () => shown.textContent = JSON.stringify(both.map(({document}) => ({
            overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
            charts: [...document.querySelectorAll("svg")].map(chart => chart.viewBox.baseVal.width),
            injected: document.querySelectorAll("#injected").length,
            opening: document.querySelector(".summary p").textContent,
        })))</script>"""
    )
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += [
        "--disable-component-update",
        "--disable-sync",
        "--allow-file-access-from-files",
        f"--user-data-dir={tmp_path}/profile",
    ]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    shown = subprocess.run(
        [CHROMIUM, *flags, "--dump-dom", (tmp_path / "frames.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    wide, narrow = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", shown.stdout)[1]))
    assert wide == narrow
    assert (wide["overflow"], wide["injected"], sorted(wide["charts"])[-12:]) == (0, 0, [250] * 10 + [400] * 2)
    assert wide["opening"] == verdict(Evaluation.load(reported / "evaluation.json"))[0]


def test_a_figures_file_has_its_dots_where_the_page_has_them(reported):
    page = (reported / "report.html").read_text().partition("<summary>Training curves")[2]
    x, y = map(float, re.search(r'<circle transform="translate\((.*?),(.*?)\)', page).groups())
    pixels = np.asarray(Image.open(reported / "figures/training.png").convert("RGB"))
    title_height, scale = 25, 2
    assert pixels[round(scale * (title_height + y)), round(scale * x)].tolist() == [0xD5, 0x5E, 0x00]


@pytest.mark.parametrize(
    ("span", "expected"),
    [((0, 13.2), [0, 5, 10, 15]), ((-3, 0.5), [-3, -2, -1, 0, 1]), ((0, 0), [0, 0.1]), ((0, 2, 1), [0, 1, 2])],
)
def test_an_axis_takes_in_its_data_with_round_ticks(span, expected):
    assert ticks(*span) == pytest.approx(expected)


def simulated(**overconfidence):
    rng = np.random.default_rng(0)
    truth = rng.uniform(0.5, 0.8, 3000)
    truth[:3] = 0.15
    correct = rng.random(3000) < truth
    correct[:3] = True
    predictors = []
    for model, excess in overconfidence.items():
        confidence = truth + excess + rng.normal(0, 0.01, 3000)
        logits = np.log(np.column_stack([confidence, *[(1 - confidence) / 9] * 9]))
        predictors.append(Predictor.of(model, logits.__getitem__))
    sets = EvaluationSets(FeatureSet(np.arange(3000), np.where(correct, 0, 1)))
    return Evaluation("", score_models([(model, sets) for model in predictors], 10, 200), {"test": 3000}, 10)


def test_the_verdict_says_when_temperature_scaling_wins():
    found, ece, nll, floor = verdict(simulated(base=0.15, temperature=0, head=0.1))
    assert re.fullmatch(
        r"With temperature scaling, the ECE falls from 1\d\.\d\d% to .* No other method beats .*", found
    )
    assert ece.startswith("The lowest test ECE is that of temperature scaling")
    assert (ece.count("beyond noise"), nll.count("beyond noise")) == (2, 2)
    assert "temperature scaling cannot be told from one" in floor


def test_the_finding_names_a_head_only_where_it_beats_the_temperature():
    found = verdict(simulated(base=0.15, temperature=0.08, head=0))[0]
    assert re.fullmatch("With head, .* That ECE beats temperature scaling beyond noise.", found)


def test_a_runs_charts_show_the_model_of_its_finding():
    evaluation = simulated(base=0.15, head=0, temperature=0)
    evaluation.row("temperature").settings["temperature"] = 1.5
    page = run_page(evaluation, [])
    assert page.sections[0].topics[0].tables[0].tags == {"head": "lowest ECE"}
    assert page.answers["The finding"][0].startswith("With temperature scaling")
    assert (page.charts[1].title, page.facts) == ("After: temperature scaling", {"Fitted temperature": "1.5000"})


def test_the_finding_says_what_a_lower_ece_costs_in_accuracy():
    evaluation = simulated(base=0.15, temperature=0.08, head=0)
    assert "accuracy" not in verdict(evaluation)[0]
    evaluation.row("head").figures["test"]["accuracy"] = [10.0]
    assert re.search(r"the accuracy goes from 6\d\.\d\d% to 10.00%", verdict(evaluation)[0])


@pytest.mark.parametrize(
    ("text", "parts", "short"),
    [
        ("py:/home/me/net.py:build", 1, "py:net.py:build"),
        ("Check of /srv/model on /srv/new/", 1, "Check of model on new/"),
        ("/a/b/val/cat/1.png = /a/b/test/cat/1.png.", 3, "val/cat/1.png = test/cat/1.png."),
        ("hf:microsoft/resnet-50, https://host/a/b/c/d, /cat/1.png, either/or", 3, None),
    ],
)
def test_only_absolute_paths_are_shortened(text, parts, short):
    assert short_paths(text, parts) == (short or text)


def test_the_verdict_does_not_crown_noise():
    found, ece, nll, floor = verdict(simulated(base=0, temperature=0, head=0))
    assert found.startswith("No method lowers")
    assert "beyond noise" not in ece + nll
    assert "cannot be told from one" in floor


def test_one_of_many_methods_needs_a_wider_lead():
    few, many = (simulated(base=0.15, temperature=0.08, **dict.fromkeys(heads, 0)) for heads in ("a", "abcdefgh"))
    for row in few.rows[2:] + many.rows[2:]:
        row.versus["temperature"]["ece"] = Interval(-1, -1.9, -0.1)
    assert "beats temperature scaling beyond noise" in verdict(few)[0]
    assert verdict(many)[0].startswith("With temperature scaling")


def test_a_gain_too_small_to_matter_is_not_claimed(tmp_path):
    """Of two calibrators on either side of the temperature, one is better with hardly any noise."""
    run = tmp_path / "run"
    run_tst("train-base", *TINY, "--limit", 300, "--epochs", 1, "--lr", 1e-6, "--out", run)
    run_tst("evaluate", run, *QUICK_EVALUATION)
    temperature = json.loads((run / "evaluation.json").read_text())["rows"][1]["settings"]["temperature"]
    lines = ["import dataclasses, tst_utils"]
    for name, factor in {"Softer": 1.0001, "Sharper": 0.9999}.items():
        lines += [f"@dataclasses.dataclass\nclass {name}(tst_utils.Calibrator):"]
        lines += ["    fit = classmethod(lambda cls, data: cls())"]
        lines += [f"    log_probabilities = lambda self, inputs: inputs.logits / {factor * temperature}"]
    (code := tmp_path / "near.py").write_text("\n".join(lines))
    flags = "--shift", "synthetic", "--corruptions", "noise", "--resamples", 100
    shown = run_tst("evaluate", run, "--calibrators", f"{code}:Softer", f"{code}:Sharper", *flags).stdout
    leads = re.findall(r"lead over temperature scaling \(.*?\) is (\w+ \w+)", shown)
    assert "a trifle" in leads
    assert "beyond noise" not in leads
    assert "That ECE beats" not in shown
    assert re.search("Under synthetic shift, the ECE of temperature scaling is .* no method lowers it", shown)


def test_an_ece_that_is_lower_by_a_trifle_is_no_finding():
    evaluation = simulated(base=0.15, temperature=0, head=0)
    evaluation.row("head").versus["temperature"]["ece"] = Interval(-0.004, -0.005, -0.003)
    assert verdict(evaluation)[0].startswith("With temperature scaling")


def test_an_mce_that_a_few_images_set_is_marked():
    evaluation = simulated(base=0, temperature=0)
    assert evaluation.rows[0].images_behind_mce == 3
    assert "fewer than 30 images" in headline_tables(evaluation)[0].text()


def test_a_page_shows_a_share_in_percent_and_its_file_keeps_the_fraction():
    table = Table("t", "T", ["Model", "FPR95", "NLL"], [["a", Number(0.8704, 3, 0.012, unit="share"), Number(0.5, 2)]])
    shown = table.in_percent()
    assert (shown.header[1:], list(map(str, shown.rows[0]))) == (["FPR95 (%)", "NLL"], ["a", "87.0 ± 1.2", "0.50"])
    assert table.csv_rows() == [("Model", "FPR95", "FPR95 se", "NLL"), ("a", 0.8704, 0.012, 0.5)]


def test_a_p_value_is_never_shown_as_0():
    assert [str(Number(value, 4, is_p_value=True)) for value in (0, 4e-5, 0.0005)] == ["< 0.0001", "< 0.0001", "0.0005"]


def test_csv_keeps_numbers_whole_and_apart():
    table = Table("t", "T", ["Model", "ECE"], [["a", Number(-1.23456, 2, 0.5)], ["b", ""]])
    assert table.csv_rows() == [("Model", "ECE", "ECE se"), ("a", -1.23456, 0.5), ("b", "", None)]
    assert "-1.23 ± 0.50" in table.text()


@pytest.mark.parametrize("splits", ["", "(val 5,000, test 5,000) "])
def test_an_earlier_evaluation_does_not_warn_of_how_its_data_was_read(splits, tmp_path):
    evaluation, warning = simulated(base=0.15), "The classes are very unequal: the val split has 77 images of a."
    evaluation.notes = [f"/photos: 10,000 images {splits}of 3 classes (a, b, c), labelled by their folders.", warning]
    evaluation.save(path := tmp_path / "evaluation.json")
    record = json.loads(path.read_text())
    del record["descriptions"]
    path.write_text(json.dumps(record))
    assert Evaluation.load(path).warnings == [warning]
