"""The rule for outputs: what a command may replace, how it writes, and what it passes on."""

import json
import os
import shutil
import stat
import subprocess
import sys
import threading
from pathlib import Path

import filelock
import numpy as np
import onnx
import pytest
import yaml
from helpers import (
    QUICK_EVALUATION,
    ROOT,
    contents,
    finish,
    overconfident_logits,
    refusal,
    run_tst,
    start,
    write_images,
)
from onnx_models import write_onnx

import tst_utils

STORED = ROOT / "tests/stored"
IMAGE, BOTH = STORED / "v1/image.png", STORED / "v5/model-both"
CLASSIFIER = STORED / "v4/model-onnx-classifier/classifier.onnx"
TST = sys.executable, "-m", "tst_utils"
LOGITS, LABELS = overconfident_logits(200, 3)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working folder with a model of images, a photo, a calibrator and predictions."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(BOTH, "model")
    write_images(tmp_path / "photos", "a.png")
    np.savez("p.npz", logits=LOGITS, labels=LABELS)
    tst_utils.fit(LOGITS, LABELS, method="temperature").save("calibrator")
    return tmp_path


def names_in(folder):
    return {path.name for path in Path(folder).iterdir()}


@pytest.mark.parametrize("owner", ["run", "study", "model-linear", "model-onnx"])
def test_no_job_writes_over_another_kinds_folder(tmp_path, owner):
    out = shutil.copytree(ROOT / "tests/stored/v1" / owner, tmp_path / "out")
    before = contents(out)
    np.savez(tmp_path / "p.npz", logits=np.eye(2), labels=[0, 1])
    commands = {
        "score": ("score", tmp_path / "p.npz"),
        "study": ("study", ROOT / "tests/stored/v1/study.yaml"),
        "run": ("train-base", "--dataset", "demo", "--model", "cnn", "--epochs", 1),
    }
    for kind in commands.keys() - {owner}:
        assert "would write over it" in refusal(*commands[kind], "--out", out)
    for file in [*out.glob("model.*"), *out.rglob("*.yaml")]:
        assert "would write over it" in refusal("export", ROOT / "tests/stored/v1/model-onnx", "--onnx", file)
    assert contents(out) == before


def test_two_files_of_one_name_get_a_score_report_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        (tmp_path / name).mkdir()
        np.savez(f"{name}/p.npz", logits=np.eye(2), labels=[0, 1])
    reports = [run_tst("score", f"{name}/p.npz").stdout.split()[-1] for name in "aba"]
    assert reports == ["runs/score-p/report.html", "runs/score-p-2/report.html", "runs/score-p/report.html"]


@pytest.mark.parametrize(
    ("words", "name", "content"),
    [
        ("predict model photos --csv labels.csv", "labels.csv", b"path,label\nphotos/a.png,Coat\n"),
        ("predict calibrator p.npz --csv photo.png", "photo.png", IMAGE.read_bytes()),
        (
            "export model --onnx net.onnx",
            "net.onnx",
            CLASSIFIER.read_bytes(),
        ),
        ("export model --onnx best.pth", "best.pth", b"weights"),
        ("check calibrator p.npz --out .", "check.json", b'{"n": 3, "drift": false}'),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_users_file_is_replaced_only_when_asked_and_our_own_always(here, words, name, content):
    Path(name).write_bytes(content)
    assert "--overwrite" in refusal(*words.split())
    assert Path(name).read_bytes() == content
    run_tst(*words.split(), "--overwrite")
    assert Path(name).read_bytes() != content
    Path(name).chmod(0o600)
    run_tst(*words.split())
    assert stat.S_IMODE(Path(name).stat().st_mode) == 0o600


def test_answers_to_which_a_user_added_a_column_are_theirs(here):
    run_tst(*(words := ("predict", "model", "photos", "--csv", "answers.csv")))
    Path("answers.csv").write_text(Path("answers.csv").read_text().replace("\n", ",truth\n"))
    assert "--overwrite" in refusal(*words)


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_an_input_is_never_replaced(here, link):
    run_tst("export", "model", "--onnx", "alone.onnx")
    for number, (words, source) in enumerate(
        [
            ("predict model photos --csv", "photos/a.png"),
            ("predict calibrator p.npz --csv", "p.npz"),
            ("predict model photos --csv", "model/model/model.safetensors"),
            ("predict alone.onnx photos --csv", "alone.onnx"),
            ("export model --error-rate 0.5 --onnx", "model/model.onnx"),
            ("export alone.onnx --onnx", "alone.onnx"),
        ]
    ):
        if link:
            link(source, f"link{number}")
        before = contents(here)
        message = refusal(*words.split(), f"link{number}" if link else source, "--overwrite")
        assert "is an input" in message or "part of a calibrated model" in message
        assert contents(here) == before
    assert "is an input" in refusal("export", "model", "--out", "model", "--overwrite")


def test_python_follows_the_same_rule(here):
    Path("mine.onnx").write_text("mine")
    with pytest.raises(tst_utils.TstError, match="not from `tst export`"):
        tst_utils.load("model").export_onnx("mine.onnx")
    tst_utils.load("model").export_onnx("mine.onnx", overwrite=True)
    with pytest.raises(tst_utils.TstError, match="is an input"):
        tst_utils.load("mine.onnx").export_onnx("mine.onnx", overwrite=True)


def test_features_replace_only_their_own_archive(stored_run, here):
    words = "features", stored_run, "--data", "photos", "--out", "f.npz"
    for _ in range(2):
        run_tst(*words)
    np.savez("f.npz", **dict(np.load("f.npz")))
    assert "not from `tst features`" in refusal(*words)


@pytest.mark.parametrize("name", ["report.html", "results.csv", "evaluation.json", "tables/mine.csv"])
def test_an_evaluation_spares_a_users_files_in_its_run(run, name):
    (run / name).parent.mkdir(exist_ok=True)
    (run / name).write_text("mine")
    assert "not from a report" in refusal("evaluate", run, *QUICK_EVALUATION)
    assert "not from a report" in refusal("demo", "--out", run)


def test_a_new_report_keeps_what_a_user_put_beside_its_tables(here):
    run_tst("check", "calibrator", "p.npz", "--out", "out")
    Path("out/tables/mine.tex").write_text("mine")
    assert "labelled.csv" in names_in("out/tables")
    run_tst("check", "calibrator", "p.npz", "--unlabelled", "--out", "out")
    assert names_in("out/tables") & {"labelled.csv", "mine.tex"} == {"mine.tex"}


def test_an_export_replaces_another_model_only_when_asked(here):
    Path("model/notes.txt").write_text("mine")
    assert "not empty" in refusal("export", "calibrator", "--out", "model")
    run_tst("export", "calibrator", "--out", "model", "--overwrite")
    assert contents(Path("model")) == contents(Path("calibrator")) | {Path("notes.txt"): b"mine"}


@pytest.mark.parametrize("out", [".", "../link", "../dangling"])
@pytest.mark.parametrize("words", ["export ../model", "export ../calibrator", "score ../p.npz"])
def test_the_working_folder_and_a_link_take_a_folders_files(here, words, out, monkeypatch):
    Path("empty").mkdir(0o700)
    Path("link").symlink_to("empty")
    Path("dangling").symlink_to("new")
    monkeypatch.chdir("empty")
    run_tst(*words.split(), "--out", out)
    assert {"calibrated.yaml", "report.html"} & names_in(out)
    assert {path.name for path in here.rglob(".*")} <= {".from-tst", ".scored"}
    assert (here / "link").is_symlink()
    assert (here / "dangling").is_symlink()
    assert stat.S_IMODE((here / "empty").stat().st_mode) == 0o700


@pytest.mark.parametrize("words", ["predict model photos --csv", "export model --onnx"])
def test_a_link_and_a_pipe_are_written_through(here, words):
    run_tst(*words.split(), "plain")
    Path("link").symlink_to("target")
    os.mkfifo("pipe")
    received = []
    (reader := threading.Thread(target=lambda: received.append(Path("pipe").read_bytes()), daemon=True)).start()
    for name in ("link", "link", "pipe"):
        run_tst(*words.split(), name)
    assert Path("link").is_symlink()
    assert Path("pipe").is_fifo()
    reader.join()
    assert received == [Path("target").read_bytes()] == [Path("plain").read_bytes()]


def test_standard_output_gets_the_table_alone_even_where_it_is_a_file(here):
    run_tst(*(words := ("predict", here / "calibrator", here / "p.npz", "--csv")), "plain")
    Path("log").write_text("earlier\n")
    with Path("log").open("a") as log:
        finish(start(*TST, *words, "/dev/stdout", stdout=log))
    assert Path("log").read_text() == "earlier\n" + Path("plain").read_text()


def test_of_two_exports_into_one_folder_the_later_is_refused(here):
    Path("out").mkdir()
    with filelock.FileLock("out/.lock"):  # As the first holds it while it writes.
        assert "Another job" in refusal("export", "model", "--out", "out")
    sources = "model", "calibrator"
    exports = [start(*TST, "export", here / source, "--out", here / "out") for source in sources]
    statuses = [(export.communicate(), export.returncode)[1] for export in exports]
    assert sorted(statuses) == [0, 2]
    assert names_in("out") == names_in(sources[statuses.index(0)])


def test_a_reader_that_leaves_stops_no_command_that_has_files_to_write(here):
    reader, writer = os.pipe()
    os.close(reader)
    for words, status in [
        (("calibrate", "--predictions", here / "p.npz", "--error-rate", "none", "--out", here / "new"), 0),
        (("export", here / "model", "--out", here / "copy", "--onnx", here / "copy.onnx"), 0),
        (("predict", here / "new", here / "p.npz"), 141),
    ]:
        finish(start(*TST, *words, stdout=writer, stderr=subprocess.STDOUT), status)
    os.close(writer)
    assert tst_utils.load("copy.onnx").predict(IMAGE) == tst_utils.load("copy").predict(IMAGE)


def test_control_codes_in_names_are_shown_as_text(here):
    name = "\x1b[2J\x9bcat\x07\r\u202e"
    np.savez("odd.npz", logits=LOGITS, labels=LABELS, classes=[name, "b", "c"])
    tst_utils.fit(LOGITS, LABELS, method="temperature", classes=[name, "b", "c"]).save("odd")
    outputs = [run_tst(command, "odd", "odd.npz") for command in ("predict", "check")]
    for text in [*(output.stdout + output.stderr for output in outputs), refusal("score", f"{name}.npz")]:
        assert r"\x1b[2J\x9bcat\x07\r\u202e" in text
        assert text.replace("\n", "").replace("\t", "").isprintable()


def assert_no_paths(source, here):
    run_tst("export", source, "--out", "passed/folder", "--onnx", "passed/file.onnx")
    assert [name for name, content in contents(here / "passed").items() if str(here).encode() in content] == []
    assert tst_utils.load("passed/folder").predict(IMAGE) == tst_utils.load(source).predict(IMAGE)
    assert tst_utils.load("passed/folder/model.onnx").predict(IMAGE) == tst_utils.load(source).predict(IMAGE)


@pytest.mark.parametrize("stored", ["v3/model-onnx", "v5/model-both"])
def test_a_read_only_folder_is_exported_without_the_paths_in_it(here, stored):
    source = shutil.copytree(STORED / stored, here / "source")
    record = yaml.safe_load((source / "calibrated.yaml").read_text())
    (source / "calibrated.yaml").write_text(yaml.safe_dump(record | {"origin": {"settings": {"data": str(here)}}}))
    for config in source.glob("model/config.json"):
        config.write_text(json.dumps(json.loads(config.read_text()) | {"tuned_from": {"file": f"{here}/a b/best.pth"}}))
    for path in (source, *source.rglob("*")):
        path.chmod(0o555)
    before = {path: path.stat().st_mtime_ns for path in (source, *source.rglob("*"))}
    assert_no_paths(source, here)
    assert before == {path: path.stat().st_mtime_ns for path in (source, *source.rglob("*"))}
    assert all(path.stat().st_mode & stat.S_IWUSR for path in Path("passed").rglob("*"))


def test_a_users_calibrator_is_exported_by_its_files_name(here):
    (code := here / "my ideas/idea.py").parent.mkdir()
    code.write_text("from tst_utils.calibrators.scaling import Temperature as Mine\n")
    tst_utils.fit(LOGITS, LABELS, method=f"{code}:Mine").save("saved")
    shutil.rmtree(code.parent)
    run_tst("export", "saved", "--out", "passed", "--trust-code")
    assert contents(Path("passed")) == contents(Path("saved"))
    assert not any(str(here).encode() in content for content in contents(Path("passed")).values())


def test_a_users_fp16_onnx_model_is_exported_and_without_its_paths(here, images):
    weight = np.random.default_rng(0).normal(size=(3, 3, 8, 8)) / 20 + 0.2  # Large logits, which lie close together.
    model = onnx.load(write_onnx(here / "net.onnx", weight))
    graph = model.graph
    graph.initializer[0].CopyFrom(
        onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(graph.initializer[0]).astype(np.float16), "weight")
    )
    del graph.output[1]
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    for part in (model, graph, *graph.node, *graph.input, *graph.initializer):
        part.doc_string = f"converted from {here}/best.pth"
        part.metadata_props.add(key="trace", value=f'File "{here}/my code/net.py", line 3')
    onnx.save(model, "net.onnx")
    settings = {"classes": ["Coat", "Sandal", "Trouser"], "mean": 0.5, "std": 0.5, "error_rate": "none"}
    assert 1e-4 < tst_utils.calibrate(here / "net.onnx", images, "half", **settings).export_onnx("half.onnx") < 0.02
    assert_no_paths("half", here)


def test_a_check_replaces_a_users_files_only_when_asked_and_no_input(here):
    Path("figures").mkdir()
    for name in ("report.html", "figures/mine.pdf", "results.csv"):
        Path(name).write_text("mine")
    words = "check", "calibrator", "p.npz"
    assert "--overwrite" in refusal(*words, "--out", ".")
    run_tst(*words, "--out", ".", "--overwrite")
    assert Path("report.html").read_text() != Path("figures/mine.pdf").read_text() == Path("results.csv").read_text()
    assert "--overwrite" in refusal(*words, "--reweight", "model")
    run_tst(*words, "--reweight", "model", "--overwrite")
    assert tst_utils.load_calibrator("model").method == "temperature"
    assert "is an input" in refusal(*words, "--reweight", "calibrator", "--overwrite")
    shutil.copy("p.npz", "tables")
    assert "is an input" in refusal("check", "calibrator", "tables/p.npz", "--out", ".", "--overwrite")


@pytest.mark.parametrize("name", ["split.npz", "seen.npz"])
def test_training_spares_a_users_split(here, name):
    np.savez(f"photos/{name}", train=[0], val=[1])
    assert "not a run" in refusal("train-base", "--dataset", "demo", "--model", "cnn", "--out", "photos")
