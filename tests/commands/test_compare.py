import csv
import shlex
import shutil
import subprocess

import numpy as np
import pytest
from helpers import QUICK_EVALUATION, TINY, assert_each_table_is_its_own, doc_blocks, refusal, run_tst, study_results
from scipy.special import softmax
from sklearn.metrics import log_loss

from tst_utils.evaluation.results import Evaluation
from tst_utils.report.tables import Number, Table

BASE = (*TINY, "--limit", 200, "--epochs", 2, "--lr", 3e-3)
HEAD = ("--method", "vtst", "--latent-dim", 4, "--seeds", "0-1", "--epochs", 1)
SEEDS = ("1", "2", "3")


def table(path):
    with path.open(newline="") as file:
        return {(row["Base"], row["Model"]): row for row in csv.DictReader(file)}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Three seeds of cross-entropy with a head, three that hardly learn, and one with mixup."""
    folder = tmp_path_factory.mktemp("runs")
    for seed in SEEDS:
        run_tst("train-base", *BASE, "--seed", seed, "--out", folder / f"a-{seed}")
        run_tst("train-head", "--base", folder / f"a-{seed}", *HEAD)
        run_tst("train-head", "--base", folder / f"a-{seed}", *HEAD, "--method", "tst")
        run_tst("train-base", *BASE, "--seed", seed, "--loss", "fl", "--lr", 1e-6, "--out", folder / f"b-{seed}")
    run_tst("train-head", "--base", folder / "b-2", *HEAD)
    run_tst("train-base", *BASE, "--mixup", 0.2, "--out", folder / "c")
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def compared(runs, tmp_path_factory):
    out = tmp_path_factory.mktemp("compared")
    words = "--corruptions", "noise", "--mc-samples", 3, "--resamples", 100, "--save-predictions"
    return out, run_tst("compare", *runs, *words, "--out", out).stdout


def test_a_row_is_the_mean_over_its_bases_seeds_with_its_error(compared, runs):
    out, printed = compared
    rows, results = table(out / "tables/comparison.csv"), study_results(out)
    assert list(dict.fromkeys(base for base, _ in rows)) == ["ce-lr0.003", "fl-lr1e-06", "ce-lr0.003-mixup0.2"]
    nlls = []
    for run in runs[:3]:
        of_head = [np.load(file) for file in run.glob("predictions/vtst-z4.m3.seed*.npz")]
        nlls.append(np.mean([log_loss(own["labels"], softmax(own["logits"], 1)) for own in of_head]))
    assert [results["ce-lr0.003", "vtst-z4", seed, "3", "test", "nll"] for seed in SEEDS] == pytest.approx(nlls)
    row = rows["ce-lr0.003", "vtst-z4, m=3"]
    assert (float(row["NLL"]), row["Seeds"], row["NLL low"]) == (pytest.approx(np.mean(nlls)), "3", "")
    assert float(row["NLL se"]) == pytest.approx(np.std(nlls, ddof=1) / 3**0.5, rel=1e-3)
    assert printed.count("Base  ") == 2
    assert_each_table_is_its_own(out)


@pytest.mark.parametrize(("model", "file"), [("deep-ensemble", "base"), ("tst-z4+deep-ensemble", "tst-z4.seed0")])
def test_a_deep_ensemble_is_the_mean_of_the_probabilities(compared, runs, model, file):
    members = [np.load(run / f"predictions/{file}.npz") for run in runs[:3]]
    probabilities = np.mean([softmax(member["logits"], 1) for member in members], 0)
    nll = study_results(compared[0])["ce-lr0.003", model, "1", "", "test", "nll"]
    assert nll == pytest.approx(log_loss(members[0]["labels"], probabilities), rel=1e-5)


def test_the_members_of_a_v_tst_ensemble_draw_their_own_noise(compared, runs):
    members = [np.load(run / "predictions/vtst-z4.m3.seed0.npz") for run in runs[:3]]
    shared = log_loss(members[0]["labels"], np.mean([softmax(member["logits"], 1) for member in members], 0))
    assert (
        1e-4
        < abs(study_results(compared[0])["ce-lr0.003", "vtst-z4+deep-ensemble", "1", "3", "test", "nll"] - shared)
        < 0.1
    )


def test_one_value_has_an_interval_and_one_seed_no_test(compared):
    out, printed = compared
    for name, columns in (
        ("comparison", ["Accuracy", "NLL"]),
        ("comparison-shift-and-ood", ["Shift NLL", "OOD AUROC"]),
    ):
        rows = table(out / f"tables/{name}.csv")
        for row in (rows["ce-lr0.003", "deep-ensemble"], rows["ce-lr0.003-mixup0.2", "base"]):
            assert all(float(row[f"{at} low"]) < float(row[at]) < float(row[f"{at} high"]) for at in columns)
    tested = table(out / "tables/differences.csv")
    assert set(tested) == {("fl-lr1e-06", model) for model in ("base", "temperature", "deep-ensemble")}
    assert table(out / "tables/comparison.csv")["fl-lr1e-06", "temperature"]["NLL mark"] == " (-)"
    assert "fl-lr1e-06: vtst-z4 is missing on seeds 1,3" in (out / "report.html").read_text()
    assert "With one seed, nothing can be tested of ce-lr0.003-mixup0.2" in printed


def test_a_reference_may_be_one_row(runs, tmp_path):
    words = *runs[:6], *QUICK_EVALUATION, "--heads", "--out", tmp_path
    assert "Did you mean" in refusal("compare", *words, "--reference", "fl-lr1e-06/bass")
    printed = run_tst("compare", *words, "--reference", "fl-lr1e-06/base").stdout
    rows, tested = table(tmp_path / "tables/comparison.csv"), table(tmp_path / "tables/differences.csv")
    assert len(tested) == len(rows) - 1
    for key, row in tested.items():
        assert float(row["NLL"]) == pytest.approx(float(rows[key]["NLL"]) - float(rows["fl-lr1e-06", "base"]["NLL"]))
    assert "worse than fl-lr1e-06/base" in printed
    assert "No row is tested" in run_tst("compare", *runs[:2], *words[6:], "--reference", "ce").stdout


def test_the_best_is_set_off_in_each_format():
    best = Table("name", "Title", ["Base", "NLL"], [["a", Number(1, 1, 0.1, is_best=True)], ["b", Number(2, 1)]])
    assert best.text().count("best") == best.markdown().count("**1.0 ± 0.1**") == best.latex().count("textbf") == 1
    assert [row[-1] for row in best.csv_rows()] == ["NLL best", "best", None]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_the_latex_compiles_and_with_graphicx_fits_the_page(compared, tmp_path, packages):
    inputs = "".join(rf"\input{{{file}}}\clearpage" for file in compared[0].glob("tables/*.tex"))
    page = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}{inputs}\end{{document}}"
    (tmp_path / "paper.tex").write_text(page)
    built = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, capture_output=True, text=True)
    assert built.returncode == 0, built.stdout
    assert ("Overfull" in built.stdout) == ("graphicx" not in packages)


def test_what_cannot_be_compared_is_refused_and_nothing_is_replaced(runs, stored_run, tmp_path):
    out = "--out", tmp_path / "out"
    assert "different test images" in refusal("compare", runs[0], stored_run, *out)
    copy = shutil.copytree(runs[1], tmp_path / "copy")
    assert "same weights" in refusal("compare", runs[1], copy, *out)
    shutil.rmtree(copy / "heads")
    run_tst("train-head", "--base", copy, *HEAD, "--lr", 0.5)
    assert "--lr is 0.0001 there and 0.5 here" in refusal("compare", runs[0], copy, *out)
    assert "holds a run" in refusal("compare", *runs[:2], "--out", copy)
    assert not (tmp_path / "out").exists()
    (tmp_path / "results.csv").write_text("mine")
    assert "not replaced" in refusal("compare", *runs[:2], "--out", tmp_path)


def test_runs_of_a_copied_script_are_told_apart_by_their_folders(runs, tmp_path, monkeypatch):
    monkeypatch.setattr("tst_utils.scripts.train_base.learning_rate", lambda *_: 1e-3)
    for seed in SEEDS[:2]:
        run_tst("train-base", *BASE, "--seed", seed, "--out", tmp_path / f"mine/seed{seed}")
    run_tst("compare", *runs[:2], *tmp_path.glob("mine/*"), *QUICK_EVALUATION, "--heads", "--out", tmp_path / "out")
    assert {key[0] for key in study_results(tmp_path / "out") if key[1] == "deep-ensemble"} == {"a", "mine"}


@pytest.mark.slow
def test_the_manuals_one_command_gives_a_new_loss_its_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tst_utils.report.pages.evaluation_figures", lambda *_: [])
    (tmp_path / "idea.py").write_text(doc_blocks("docs/comparing.md", "python")[0])
    words = shlex.split(doc_blocks("docs/comparing.md", "sh")[0])[1:]
    words += "--limit", 60, "--epochs", 1, "--shift", "none", "--ood", "none"
    first = run_tst(*words)
    report = tmp_path / "runs/studies/reports/three-seeds"
    page = (report / "report.html").read_text()
    assert page.index("The bases side by side") < page.index('<h2 class="base">')
    assert r"compact & temperature & 3 & " in (report / "tables/comparison.tex").read_text()
    assert {key[2] for key in study_results(report) if key[:2] == ("compact", "base")} == set(SEEDS)

    # A study and `tst compare` agree, and repeat only what is gone.
    runs = sorted(tmp_path.glob("runs/studies/bases/*"))
    run_tst("compare", *runs, "--shift", "none", "--ood", "none", "--mc-samples", 10)
    assert study_results(tmp_path / "runs/comparison") == study_results(report)
    ensembles = [
        file for file in tmp_path.glob("runs/studies/evaluations/*") if Evaluation.load(file).title == "deep-ensemble"
    ]
    ensembles[0].unlink()
    again = run_tst(*words)
    assert (again.stdout, again.stderr.count("The deep ensemble"), "Base 1" in again.stderr) == (first.stdout, 1, False)
    ensembles[0].unlink()
    shutil.rmtree(runs[0])
    ensembles[1].unlink()
    again = run_tst(*words)
    assert (again.stdout, "Base 1 of 1" in again.stderr) == (first.stdout, True)
