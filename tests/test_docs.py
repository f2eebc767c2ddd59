import re
import shlex
import sys

import pytest
from helpers import ROOT, doc_blocks, run_tst, start, write_class_folders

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


@pytest.mark.slow
def test_the_way_from_trainer_to_a_watched_model_runs(tiny_vit, hub, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_class_folders(tmp_path / "photos", 30)
    new = write_class_folders(tmp_path / "new-photos", 5, skip=30)
    (tune, calibrate, ask), names = doc_blocks("docs/from-trainer.md", "python"), {}
    lines = "".join(doc_blocks("docs/from-trainer.md", "sh")).splitlines()
    serve, *commands = (shlex.split(line, comments=True)[1:] for line in lines)
    exec(tune.replace("microsoft/resnet-50", str(tiny_vit)) + calibrate, names)
    assert (
        tst_utils.calibrate("hf:tuned", names["data"], "calibrated", error_rate=0.1).identity
        == names["calibrated"].identity
    )
    assert "already calibrated" in capsys.readouterr().err

    with start(sys.executable, "-m", "tst_utils", *serve, "--port", 0, cwd=tmp_path) as server:
        try:
            address = next(filter(None, (re.search(r"127.0.0.1:\d+", line) for line in server.stderr)))[0]
            exec(ask.replace("127.0.0.1:8000", address), {})
        finally:
            server.terminate()
    ids = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    rows = [f"{id},{path.parent.name}\n" for id, path in zip(ids, new.rglob("*.*"), strict=True)]
    (tmp_path / "labels.csv").write_text("id,label\n" + "".join(rows))
    outputs = [run_tst(*words).stdout for words in commands]
    assert "By the 15 labels" in outputs[1]
    assert "calibrated.yaml" in hub.repositories["me/flowers"]
