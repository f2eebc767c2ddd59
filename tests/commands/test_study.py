import csv
import functools
from dataclasses import replace

import pytest
from helpers import QUICK_HEAD, assert_each_table_is_its_own, contents, refusal, run_tst

from tst_utils.commands.study_file import published, shipped_studies
from tst_utils.commands.study_plan import make_plan
from tst_utils.config.commands import StudyConfig
from tst_utils.models.heads import head_class

SHRUNK = ("--dataset", "demo", "--model", "cnn", "--limit", 27, "--epochs", 1, "--seeds", 0)
SHRUNK += ("--ood", "none", "--shift", "none", "--set", "evaluation.resamples=100")
LARGEST = ("baselines", "future-work")
CALIBRATORS = {("base", None), ("temperature", None), ("temperature-truncated", None)}


def planned_rows(study):
    rows = set()
    for base in make_plan(StudyConfig(study=study)).bases:
        heads = {
            (head.label, m)
            for head in base.heads
            for m in head_class(head.method).sample_counts(base.evaluation.mc_samples)
        }
        fitted = {(name, None) for name in ("base", "temperature", *base.evaluation.calibrators)}
        rows |= {(base.signature, *row) for row in heads | fitted}
    return rows


def published_rows(kind, numbers=None):
    exhibits = [exhibit for number, exhibit in published()[kind].items() if numbers is None or number in numbers]
    return {tuple(row[1:4]) for exhibit in exhibits for row in exhibit["rows"]}


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return {row["Model"]: row for row in csv.DictReader(file)}


def test_every_published_row_has_a_planned_run_and_the_reverse_is_explained():
    theirs, ours = published_rows("tables") | published_rows("figures"), planned_rows("paper")
    sizes = {number: len(exhibit["rows"]) for number, exhibit in published()["tables"].items()}
    assert sizes == {1: 11, 2: 11, 3: 5, 4: 4, 5: 10, 6: 5, 7: 5, 8: 2, 9: 21, 10: 21, 12: 3, 13: 10, 14: 10}
    assert theirs <= ours
    for base, model, m in ours - theirs:
        # Neither kind costs any training: a temperature that the paper omits, or a published head at its other m.
        assert (model, m) in CALIBRATORS or (base, model, {1: 10, 10: 1}[m]) in theirs


@pytest.mark.parametrize(
    "names",
    [["cifar10", "cifar100"], ["cnn"], ["vit"], ["architectures"], ["head-depth"], ["train-samples"], ["focal"]],
)
def test_each_study_covers_the_tables_that_it_names_with_the_papers_protocol(names):
    plans = [make_plan(StudyConfig(study=name)) for name in names]
    wanted = published_rows("tables", plans[0].study.tables) | published_rows("figures", plans[0].study.figures)
    assert wanted
    assert wanted <= set().union(*map(planned_rows, names))
    columns = {
        column.partition("/")[0]
        for number in plans[0].study.tables
        for column in published()["tables"][number]["columns"]
    }
    for base in (base for plan in plans for base in plan.bases):
        assert ("shift" in columns, "ood" in columns) == (
            base.evaluation.shift == "official",
            len(base.evaluation.ood) == 2,
        )
        for head in base.heads:
            assert (head.seeds, head.epochs, head.views) == (("0-9",), *((5, 1) if names == ["vit"] else (40, 40)))


@pytest.fixture(scope="module")
def studied(tmp_path_factory):
    """Runs a shrunk study once, and gives what it printed, the latest page, and its report's folder."""
    out = tmp_path_factory.mktemp("studies")

    @functools.cache
    def study(name):
        with pytest.MonkeyPatch.context() as patch:
            # Each base's own figures are much of a shrunk study's time, and other tests draw them.
            patch.setattr("tst_utils.report.pages.evaluation_figures", lambda *_: [])
            one_seed = ["base.seed=1"] if name in LARGEST else []
            printed = run_tst("study", name, *SHRUNK, *one_seed, "--out", out).stdout
        return printed, (out / "report.html").read_text(), out / "reports" / name

    return study


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in LARGEST)) for name in shipped_studies()]
)
def test_every_study_runs_to_its_report(studied, name):
    (printed, page, report), study = studied(name), make_plan(StudyConfig(study=name)).study
    assert "shrunk" in printed
    assert "This study is shrunk" in page
    assert page == (report / "report.html").read_text()
    assert_each_table_is_its_own(report)
    for number in study.tables:
        assert table(report / f"tables/table-{number}.csv")
    for number in study.figures:
        assert (report / f"figures/figure-{number}.pdf").read_bytes().startswith(b"%PDF")


def test_published_figures_stand_beside_ours_with_misprints_marked(studied):
    *_, report = studied("focal")
    rows = table(report / "tables/table-9.csv")
    with (report / "results.csv").open() as file:
        ours = {tuple(row[:6]): float(row[6]) for row in list(csv.reader(file))[1:]}
    expected = ours["wrn-fla", "vtst-z128-epochs1", "0", "10", "test", "ece"]
    assert (float(rows["V10-FLA-CE"]["ECE"]), float(rows["V10-FLA-CE"]["ECE, paper"])) == (expected, 0.80)
    assert float(rows["V10-FLA-CE"]["ECE, difference"]) == pytest.approx(expected - 0.80)
    assert (rows["CE-TS (published fit)"]["ECE, paper"], rows["CE-TS (converged)"]["ECE, paper"]) == ("4.7", "")
    assert {"V1-CE2‡", "V1-FL2"} <= rows.keys()
    marks = {name: row["Shift ECE, paper mark"] for name, row in table(report / "tables/table-10.csv").items()}
    assert {name for name, mark in marks.items() if mark} == {"CE-FL", "V10-CE-FL"}


def test_z_is_chosen_on_validation(studied):
    *_, report = studied("latent-dim")
    rows = [row for name, row in table(report / "tables/wrn-ce/choice-wrn-ce.csv").items() if name.startswith("tst")]
    assert len(rows) == 5
    assert [row for row in rows if row["Choice"]] == [min(rows, key=lambda row: float(row["Validation NLL"]))]


def test_a_dry_run_counts_the_passes_that_follow_and_finished_work_is_skipped(tmp_path, backbone_passes):
    words = "cnn", *SHRUNK, "head.latent_dim=4", "--cache-dir", tmp_path / "cache", "--out", tmp_path / "out"
    before = run_tst("study", *words, "--dry-run").stdout
    assert not list(tmp_path.iterdir())
    first = run_tst("study", *words)
    [total] = [line.split()[1] for line in before.splitlines() if line.startswith("total")]
    assert int(total) == sum(backbone_passes) + 2 * 27
    assert "to do" not in run_tst("study", *words, "--dry-run").stdout
    again = run_tst("study", *words)
    assert ("Base 1 of 1" in first.stderr, "Base 1" in again.stderr, "Table 3" in again.stdout) == (True, False, True)


def test_a_dry_run_needs_no_data(tmp_path):
    assert "to do" in run_tst("study", "cifar10", "--data-dir", tmp_path, "--out", tmp_path, "--dry-run").stdout


def test_studies_share_their_bases_and_heads():
    first, second = (make_plan(StudyConfig(study=name)).bases[0] for name in ("cifar10", "focal"))
    assert first.config == second.config
    assert set(first.heads) < set(second.heads)
    assert replace(first, name="other").key == first.key != second.key


def planned(tmp_path, text, *changes):
    (tmp_path / "study.yaml").write_text(text)
    return {base.name: base for base in make_plan(StudyConfig(study=str(tmp_path / "study.yaml"), set=changes)).bases}


def test_bases_take_seeds_and_a_grid(tmp_path):
    text = "bases: {a: {loss: [ce, fl], mixup: [0, 0.2], seeds: 1-2}, b: {seed: [3, 4], value_range: [0, 9]}}\n"
    bases = planned(tmp_path, text + "heads: [{bases: [a]}, {method: vtst, bases: [a-fl-mixup0.2, b]}]")
    names = [f"a-{loss}-mixup{alpha}-seed{seed}" for loss in ("ce", "fl") for alpha in (0, 0.2) for seed in (1, 2)]
    assert list(bases) == [*names, "b-seed3", "b-seed4"]
    assert [len(base.heads) for base in bases.values()] == [1] * 6 + [2, 2, 1, 1]
    last = bases["a-fl-mixup0.2-seed2"].config
    assert (last.loss, last.mixup, last.seed, bases["b-seed4"].config.value_range) == ("fl", 0.2, 2, (0, 9))
    assert bases["a-ce-mixup0-seed1"].config == planned(tmp_path, "bases: {plain: {}}")["plain"].config
    assert list(planned(tmp_path, text, "base.seed=7", "base.lr=[1, 2]"))[-2:] == ["a-fl-mixup0.2-lr2", "b-lr2"]


def test_a_base_is_not_named_after_a_loss_that_it_no_longer_has():
    plan = make_plan(StudyConfig(study="three-seeds", dataset="demo", set=("base.loss=fl",), reference="tst-z128"))
    assert (list(plan.groups), plan.reference) == (["fl"], (None, "tst-z128"))


def test_future_work_plans_each_proposal_at_full_size():
    bases = make_plan(StudyConfig(study="future-work")).bases
    runs = {(base.config.dataset, base.config.model, base.config.loss, base.config.augment) for base in bases}
    assert {("cifar10", model, "fl", "on") for model in ("wrn-28-10", "resnet50", "efficientnet-b5")} <= runs
    assert {("cifar10", "wrn-28-10", "ce", augment) for augment in ("off", "on", "trivial", "augmix")} <= runs
    assert {("cifar100", "wrn-28-10", "fl", "on"), ("cifar10", "wrn-28-10", "oko", "on")} <= runs
    heads = {(base.config.loss, head.loss, head.select, head.latent_dim) for base in bases for head in base.heads}
    assert {("fl", "fl", "ece", 128), ("fl", "ce", "loss", 1024), ("oko", "ce", "loss", 128)} <= heads
    assert {base.config.epochs for base in bases} == {600}
    assert bases[0].config == make_plan(StudyConfig(study="cifar10")).bases[0].config


def test_a_trained_base_is_adopted_and_left_unchanged(run, tmp_path):
    run_tst("train-head", "--base", run, *QUICK_HEAD, "--name", "mine")
    before, study = contents(run), tmp_path / "idea.yaml"
    study.write_text(
        "bases: {b: {}}\nseeds: 0\nheads: [{name: mine, latent_dim: 4, epochs: 1}]\n"
        "evaluation: {shift: none, ood: none}"
    )
    assert "mine" in run_tst("study", study, "--base", run, "--out", tmp_path / "out").stdout
    assert "--limit is 300 there" in refusal("study", study, "--base", run, "--limit", 9, "--dry-run")
    assert contents(run) == before
    [copy] = (tmp_path / "out/bases").iterdir()
    assert (copy / "model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()


def test_missing_evaluation_data_stops_a_study_before_it_trains(tmp_path):
    assert "svhn" in refusal("study", "cnn", *SHRUNK, "--ood", "svhn", "--out", tmp_path)
    assert not (tmp_path / "bases").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: {a: {}}", "Did you mean 'bases'"),
        ("bases: [a]", "'bases' cannot be"),
        ("bases: {a: {modle: cnn}}", "Did you mean 'model'"),
        ("bases: {a: {out: x}}", "cannot set 'out'"),
        ("bases: {a: {}}\nheads: [{bases: [b]}]", "Unknown base 'b'"),
        ("bases: {a: {}}\nheads: [{latent_dim: []}]", "empty list"),
        ("bases: {a: {}}\nheads: [{name: x, latent_dim: [4, 8]}]", "both named x"),
        ("bases: {a: {}}\ntables: [11]", "'11'"),
        ("include: [study.yaml]", "includes itself"),
        ("bases: {a: {seed: 1, seeds: 1-3}}", "Keep one"),
        ("bases: {a: {grad_accum: [1, 8]}}", "cannot vary"),
        ("bases: {a: {loss: []}}", "empty list"),
        ("bases: {a: {seeds: 1-2}, a-seed1: {loss: fl}}", "one seed of another"),
        ("bases: {a: {loss: [ce, fl]}, a-fl: {lr: 1}}", "Two bases named 'a-fl'"),
        ("bases: {a: {seeds: 0-999, loss: [ce, fl]}}", "limit"),
        ("bases: {a: {}}\nreference: a/temprature", "Did you mean 'a/temperature'"),
        ("title: empty", "needs 'bases'"),
    ],
)
def test_a_faulty_study_is_explained(tmp_path, text, message):
    (tmp_path / "study.yaml").write_text(text)
    assert message in refusal("study", tmp_path / "study.yaml", "--dry-run")


def test_a_study_whose_ood_set_is_its_own_data_is_refused_before_training(tmp_path):
    assert "own data" in refusal("study", "cifar10", "--dataset", "cifar100", "--out", tmp_path, "--dry-run")


def test_more_seeds_for_an_earlier_releases_base_are_tested_too(tmp_path, monkeypatch):
    monkeypatch.setattr("tst_utils.report.pages.evaluation_figures", lambda *_: [])
    (tmp_path / "idea.yaml").write_text("bases: {a: {}}")
    words = tmp_path / "idea.yaml", "--out", tmp_path, *SHRUNK
    run_tst("study", *words)
    [file] = tmp_path.glob("evaluations/*")
    file.write_text(file.read_text().replace('"left_out"', '"unknown"'))
    assert "Base 1" not in run_tst("study", *words).stderr
    assert "Base 2 of 2" in run_tst("study", *words, "base.seeds=1-2").stderr
    assert table(tmp_path / "reports/idea/tables/differences.csv")["base"]["NLL p"]


def test_bases_on_other_test_images_are_not_compared_and_that_is_said(tmp_path, monkeypatch):
    monkeypatch.setattr("tst_utils.report.pages.evaluation_figures", lambda *_: [])
    bases = "bases: {a: {dataset: demo, model: cnn, epochs: 1, limit: [20, 30]}}"
    (tmp_path / "idea.yaml").write_text(bases + "\nevaluation: {shift: none, ood: none, resamples: 100}")
    assert "images as a-limit20 or a-limit30" in run_tst("study", tmp_path / "idea.yaml", "--out", tmp_path).stdout
    assert not list(tmp_path.glob("reports/idea/tables/comparison*"))
