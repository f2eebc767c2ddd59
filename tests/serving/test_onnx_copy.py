"""The ONNX model in a calibrated folder, and an exported file on its own."""

import json
import shutil

import numpy as np
import onnx
import pytest
from helpers import ROOT, call_tst, contents, edit_record, in_pytorch, record_of, refusal, run_tst, write_class_folders

import tst_utils
from tst_utils import TstError
from tst_utils.decisions.thresholds import Thresholds

STORED = ROOT / "tests/stored"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_class_folders(tmp_path_factory.mktemp("photos"), 60)


@pytest.fixture(scope="module")
def files(photos):
    return sorted(photos.rglob("*.png"))[::6]


@pytest.fixture(scope="module")
def calibrated(stored_run, photos, tmp_path_factory):
    out, promise = tmp_path_factory.mktemp("calibrated") / "model", ("--error-rate", 0.2, "--coverage", 0.9)
    run_tst("calibrate", "--model", stored_run, "--data", photos, *promise, "--out", out)
    return out


@pytest.fixture
def folder(calibrated, tmp_path):
    return shutil.copytree(calibrated, tmp_path / "model")


def assert_same_answers(one, other, files):
    for ours, theirs in zip(one.predict_many(files), other.predict_many(files), strict=True):
        assert ours.probabilities == pytest.approx(theirs.probabilities, abs=1e-5)
        assert ours.ood_score == pytest.approx(theirs.ood_score, abs=1e-5)
        assert (ours.decision, ours.shortlist) == (theirs.decision, theirs.shortlist)


def test_a_cpu_runs_the_onnx_model_and_gives_the_answers_of_the_weights(calibrated, files, backbone_passes):
    model = tst_utils.load(calibrated)
    model.predict(files[0])
    assert backbone_passes == []
    assert_same_answers(model, in_pytorch(calibrated), files)


def test_an_exported_file_is_predicted_and_checked_as_its_folder_is(calibrated, photos, tmp_path):
    run_tst("export", calibrated, "--onnx", file := tmp_path / "alone.onnx")
    onnx.checker.check_model(file)
    for command, *flags in (["predict"], ["predict", "--error-rate", 0.001], ["check"]):
        alone, whole = (run_tst(command, model, photos, "--json", *flags).stdout for model in (file, calibrated))
        assert alone == whole
    tst_utils.load(file).save(tmp_path / "again")
    assert run_tst("check", tmp_path / "again", photos, "--json").stdout == whole


def test_new_thresholds_change_those_constants_of_the_onnx_model_and_no_others(calibrated, tmp_path):
    run_tst("export", calibrated, "--error-rate", 0.001, "--coverage", 0.95, "--per-class", "--out", tmp_path / "new")
    before, after = (
        {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(file).graph.initializer}
        for file in (calibrated / "model.onnx", tmp_path / "new/model.onnx")
    )
    old, new = (
        Thresholds.from_dict(record_of(folder)["thresholds"]).cutoffs(3)._asdict()
        for folder in (calibrated, tmp_path / "new")
    )
    assert not np.array_equal(old["abstain_below"], new["abstain_below"])
    del old["unusual_rule"], new["unusual_rule"]  # This network has no such rule.
    np.testing.assert_equal(before, before | old)
    np.testing.assert_equal(after, before | new)


def test_edits_of_the_record_are_served_or_refused(folder, files):
    edit_record(folder, lambda record: record["thresholds"].update(ood_below=2))
    edit_record(folder, lambda record: record.update(classes=["a", "b", "c"]))
    assert {(answer.decision, answer.label in "abc") for answer in tst_utils.load(folder).predict_many(files)} == {
        ("reject", True)
    }
    edit_record(folder, lambda record: record["backbone"]["preprocessing"].update(size=[16, 16]))
    assert "the ONNX model takes [32, 32]" in refusal("predict", folder, files[0])


@pytest.mark.parametrize(
    "change",
    [lambda record: record["thresholds"].update(ood_below=2), lambda record: record.update(classes=["a", "b", "c"])],
)
def test_an_export_has_the_edits_of_the_record(change, folder, files, tmp_path):
    edit_record(folder, change)
    run_tst("export", folder, "--out", tmp_path / "new")
    assert tst_utils.load(tmp_path / "new/model.onnx").predict_many(files) == tst_utils.load(folder).predict_many(files)
    assert "part of a calibrated model" in refusal("export", folder, "--onnx", folder / "model.onnx")


@pytest.mark.parametrize("stored", [None, "v3/model-onnx"])
def test_an_export_holds_the_model_and_none_of_the_users_images(stored, calibrated, files, tmp_path):
    source = shutil.copytree(STORED / stored if stored else calibrated, tmp_path / "source")
    (source / "report.html").write_text("With pictures.")
    for _ in range(2):
        run_tst("export", source, "--out", tmp_path / "new")
    assert not {"report.html", "tables", "evaluation.json"} & {path.name for path in (tmp_path / "new").iterdir()}
    assert tst_utils.load(tmp_path / "new").predict_many(files) == tst_utils.load(source).predict_many(files)


def test_new_thresholds_are_stored_in_both_the_onnx_model_and_the_weights(calibrated, files, tmp_path):
    run_tst("export", calibrated, "--error-rate", 0.001, "--out", new := tmp_path / "new")
    alone = tst_utils.load(new / "model.onnx")
    assert all(answer.abstain for answer in alone.predict_many(files))
    assert not all(answer.abstain for answer in tst_utils.load(calibrated).predict_many(files))
    assert_same_answers(alone, in_pytorch(new), files)
    assert not (new / "report.html").exists()


def test_calibrating_into_a_used_folder_names_what_differs(stored_run, photos, folder):
    words = "calibrate", "--data", photos, "--error-rate", 0.2, "--out", folder
    message = refusal(*words, "--model", stored_run)
    assert all(part in message for part in ("--coverage is 0.9 there and not given here", f"`tst export {folder}"))
    assert f"holds a calibration of {stored_run}" in refusal(*words, "--model", "timm:resnet18")


def test_a_model_whose_folder_is_gone_is_still_saved(folder, files, tmp_path, capsys):
    model = tst_utils.load(folder)
    shutil.rmtree(folder)
    model.save(tmp_path / "new")
    assert "without the weights" in capsys.readouterr().err
    assert_same_answers(tst_utils.load(tmp_path / "new"), model, files)


def test_the_folders_onnx_model_is_not_written_over_or_used_when_damaged(folder, photos):
    before = contents(folder)
    run_tst("export", folder, "--onnx", folder / "model.onnx")
    output = call_tst("export", folder, "--error-rate", 0.5, "--onnx", folder / "model.onnx")
    assert "part of a calibrated model" in output.stderr
    assert contents(folder) == before
    (folder / "model.onnx").write_bytes((folder / "model.onnx").read_bytes()[:-1])
    assert "model.onnx is damaged" in refusal("predict", folder, photos)


def test_a_model_that_cannot_be_exported_says_so_and_runs_in_pytorch(stored_run, photos, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("no such operator")

    monkeypatch.setattr("torch.onnx.export", refuse)
    assert "without an ONNX model" in run_tst("export", stored_run, "--out", tmp_path / "model").stderr
    output = run_tst("predict", tmp_path / "model", photos)
    assert all(words in output.stderr for words in ("runs in PyTorch", "no such operator"))
    assert output.stdout == run_tst("predict", stored_run, photos).stdout


def test_a_released_folder_says_how_to_get_an_onnx_model(files, tmp_path):
    old = STORED / "v1/model-head"
    assert f"`tst export {old} --out NEW`" in run_tst("predict", old, files[0]).stderr
    run_tst("export", old, "--out", tmp_path / "new")
    assert "PyTorch" not in run_tst("predict", tmp_path / "new", files[0]).stderr
    assert_same_answers(tst_utils.load(tmp_path / "new"), tst_utils.load(old), files)


@pytest.mark.parametrize("version", ["v1", "v3"])
def test_a_file_that_an_earlier_release_exported_is_served(version, files, tmp_path):
    folder = STORED / version / "model-onnx"
    model = tst_utils.load(shutil.copy(folder / "model.onnx", tmp_path))
    assert model.predict_many(files) == tst_utils.load(folder).predict_many(files)
    assert "earlier release" in refusal("check", tmp_path / "model.onnx", files[0].parent)
    with pytest.raises(TstError, match="can only be served"):
        model.save(tmp_path / "new")


def test_other_onnx_files_are_refused_by_their_cause(calibrated, files, tmp_path):
    assert "is not calibrated" in refusal("predict", STORED / "v4/model-onnx-classifier/classifier.onnx", files[0])
    (tmp_path / "cut.onnx").write_bytes((calibrated / "model.onnx").read_bytes()[:5000])
    assert "whole ONNX file" in refusal("predict", tmp_path / "cut.onnx", files[0])
    model = onnx.load(calibrated / "model.onnx")
    facts = {fact.key: fact.value for fact in model.metadata_props}
    newer = facts | {"tst": json.dumps(json.loads(facts["tst"]) | {"format_version": 99})}
    for metadata, message in (({}, "lost its metadata"), (newer, "from a newer release")):
        onnx.helper.set_model_props(model, metadata)
        onnx.save(model, tmp_path / "odd.onnx")
        assert message in refusal("predict", tmp_path / "odd.onnx", files[0])


def test_plain_answers_say_accept_only_for_an_answer(folder, photos):
    edit_record(folder, lambda record: record["thresholds"].update(abstain_below=0.6))
    answers = [json.loads(line) for line in run_tst("predict", folder, photos, "--json").stdout.splitlines()]
    assert any(answer["ood"] and not answer["abstain"] for answer in answers)
    plain = run_tst("predict", folder, photos)
    accepted = [line.split("\t")[3] == "accept" for line in plain.stdout.splitlines()]
    assert accepted == [answer["decision"] == "answer" for answer in answers]
    assert "answers nothing" not in plain.stderr


@pytest.mark.parametrize("flags", [(), ("--error-rate", 0.001)], ids=["stored", "asked for"])
def test_a_model_that_answers_nothing_says_so_once(folder, photos, flags):
    edit_record(folder, lambda record: record["thresholds"].update(abstain_below=2, guaranteed=False))
    output = run_tst("predict", folder, photos, *flags)
    assert (output.stderr.count("answers nothing"), output.stdout.count("\tabstain\t")) == (1, 180)


def test_a_file_whose_threshold_an_optimiser_merged_gets_no_new_promise(calibrated, tmp_path):
    model = onnx.load(calibrated / "model.onnx")
    for node in model.graph.node:
        node.input[:] = ["class_bias" if name == "shortlist_from" else name for name in node.input]
    onnx.save(model, merged := tmp_path / "merged.onnx")
    message = refusal("export", merged, "--coverage", 0.8, "--onnx", tmp_path / "new.onnx")
    assert "no threshold `shortlist_from`" in message
    assert not (tmp_path / "new.onnx").exists()


def test_a_large_bias_in_the_graph_is_taken_off_only_by_an_export(calibrated, folder, files, tmp_path):
    edit_record(folder, lambda record: record["thresholds"].update(class_bias=[-1000.0, 0.0, 0.0]))
    run_tst("export", folder, "--out", barred := tmp_path / "barred")
    edit_record(barred, lambda record: record["thresholds"].update(class_bias=0.0))
    assert "large `class_bias`" in refusal("predict", barred, files[0])
    run_tst("export", barred, "--out", tmp_path / "restored")
    assert_same_answers(tst_utils.load(calibrated), tst_utils.load(tmp_path / "restored"), files)
