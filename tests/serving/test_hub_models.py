import json

import numpy as np
from helpers import ROOT, overconfident_logits, refusal, run_tst

import tst_utils


def test_a_pushed_model_is_private_and_gives_the_same_answers(hub, calibrated, tmp_path):
    assert "private" in run_tst("push", calibrated, "team/clothes").stdout
    files, new = hub.repositories["team/clothes"], calibrated.with_name("new")
    assert hub.private == {"team/clothes"}
    assert {name.partition(".")[0] for name in files} == {"", "README", "calibrated", "calibrator", "held-out", "model"}
    assert not [name for name, content in files.items() if str(calibrated.parents[1]).encode() in content]

    card, model = files["README.md"].decode(), tst_utils.load("hf:team/clothes")
    for fact in (
        model.method,
        "10%",
        f"on {model.held_out.pool} independent",
        f"{100 * model.held_out.correct.mean():.1f}",
    ):
        assert fact in card
    for command, *words in (("predict", new / "Coat", "--json"), ("check", new, "--json")):
        assert run_tst(command, "hf:team/clothes", *words).stdout == run_tst(command, calibrated, *words).stdout
    assert tst_utils.check("hf:team/clothes", new) == tst_utils.check(calibrated, new)
    run_tst("export", "hf:team/clothes@main", "--out", tmp_path / "copy")
    assert tst_utils.load(tmp_path / "copy").identity == model.identity
    run_tst("features", "hf:team/clothes", "--data", new, "--limit", 5, "--out", tmp_path / "a.npz")


def test_a_second_push_takes_the_place_of_the_first(hub, tmp_path):
    stored = ROOT / "tests/stored/v1"
    run_tst("push", stored / "model-linear", "team/a")
    expected = json.loads((stored / "answers.json").read_text())["model-linear"]["label"]
    assert tst_utils.load("hf:team/a").predict(stored / "image.png").label == expected
    hub.repositories["team/a"]["LICENSE"] = b"ours"

    logits, labels = overconfident_logits(300, 2)
    (calibrator := tst_utils.fit(logits, labels, classes=["<b>[a](b)", "c"])).save(tmp_path / "model")
    run_tst("push", tmp_path / "model", "team/a")
    assert not [name for name in hub.repositories["team/a"] if name.startswith("model")]
    assert hub.repositories["team/a"]["LICENSE"] == b"ours"
    assert rb"\<b\>\[a\](b)" in hub.repositories["team/a"]["README.md"]
    np.testing.assert_equal(
        tst_utils.load_calibrator("hf:team/a").predict_proba(logits), calibrator.predict_proba(logits)
    )


def test_nothing_becomes_public_or_is_replaced_unasked(hub, calibrated):
    hub.repositories["team/theirs"] = theirs = {"model.safetensors": b"weights"}
    assert "is public" in refusal("push", calibrated, "team/theirs")
    assert "holds model.safetensors" in refusal("push", calibrated, "team/theirs", "--public")
    assert "no calibrated model" in refusal("predict", "hf:team/theirs", calibrated.with_name("new"))
    assert (theirs, hub.fetched()) == ({"model.safetensors": b"weights"}, [])
    run_tst("push", calibrated, "team/theirs", "--public", "--overwrite")
    assert "calibrated.yaml" in theirs
    hub.fail("/api/repos/create", 401)
    assert "hf auth login" in refusal("push", calibrated, "team/new")
    assert "Cannot fetch" in refusal("predict", "hf:team/none", calibrated.with_name("new"))
    assert "OWNER/NAME" in refusal("push", calibrated, "name")


def test_code_from_the_hub_does_not_run(hub, tmp_path):
    ran = tmp_path / "ran"
    (tmp_path / "idea.py").write_text(
        f"from tst_utils.calibrators.scaling import Temperature\nopen({str(ran)!r}, 'w').close()\n"
        "class Mine(Temperature): pass\n"
    )
    tst_utils.fit(*overconfident_logits(300), method=f"{tmp_path}/idea.py:Mine").save(tmp_path / "model")
    run_tst("push", tmp_path / "model", "team/code", "--trust-code")
    ran.unlink()
    assert "--trust-code" in refusal("export", "hf:team/code", "--out", tmp_path / "copy")
    assert not ran.exists()
