import re
import shlex

import pytest
from helpers import ROOT, doc_blocks, run_tst, write_class_folders

import tst_utils
from tst_utils.cli.commands import COMMANDS
from tst_utils.cli.entry import parse

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
ABBREVIATIONS = {"ECE": "expected calibration error", "NLL": "negative log likelihood", "OOD": "out of distribution"}


def test_the_python_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    photos = write_class_folders(tmp_path / "photos", 20, ["Trouser", "Sandal"])
    (photos / "Trouser").rename(photos / "cat")
    (photos / "Sandal").rename(photos / "dog")
    min(photos.glob("cat/*")).replace(photos / "cat/0001.png")
    for example in doc_blocks("docs/your-model.md", "python"):
        exec(example, {})
    answer, fitted, score, nll = capsys.readouterr().out.splitlines()[-4:]
    assert fitted == "temperature (3, 4) (3,)"
    assert answer.split()[0] in ("cat", "dog")
    assert float(score.split()[0]) == pytest.approx(30)
    assert float(nll) == pytest.approx(0.180924, abs=1e-5)

    (tmp_path / "my-model").rename(tmp_path / "calibrated")
    [example] = doc_blocks("docs/serving.md", "python")
    exec(example, {})
    assert len(capsys.readouterr().out.splitlines()) == 1 + 20


def test_the_example_of_a_promise_runs(capsys):
    [example] = doc_blocks("docs/decisions.md", "python")
    exec(example, {})
    assert capsys.readouterr().out.split() == ["True", "(1000,)", "(1000,", "4)", "False", "False"]


def test_the_example_study_plans(tmp_path):
    [study] = doc_blocks("docs/studies.md", "yaml")
    (tmp_path / "idea.yaml").write_text(study)
    assert run_tst("study", tmp_path / "idea.yaml", "--dry-run").stdout.count("head vtst-z16") == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cifar10-corrupted.parquet").touch()  # The reader brings it, and --shift looks for it at once.
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    for line in "".join(doc_blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if match := re.search(r"(?:^tst |tst_utils |(?=\b\w+\.py))([\w-]+)(?:\.py)?([^#]*)", line):
            parse(COMMANDS[match[1].replace("_", "-")][0], shlex.split(match[2]), "tst")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_spells_out_its_abbreviations_or_links_to_the_terms(page):
    text = " ".join(page.read_text().replace("-", " ").split())
    for short, long in ABBREVIATIONS.items():
        if re.search(rf"\b{short}\b", text):
            assert long in text.lower() or (page.name != "README.md" and "(terms.md" in text), short


def test_the_reference_lists_the_public_api_and_every_command():
    reference = (ROOT / "docs/reference.md").read_text()
    assert sorted(re.findall(r"^\| `(\w+)", reference.partition("## Python")[2], re.MULTILINE)) == tst_utils.__all__
    assert all(getattr(tst_utils, name) for name in tst_utils.__all__)
    assert all(f"`tst {name}" in reference for name in COMMANDS)
