import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import (
    NO_ONNX,
    assert_onnx_agrees,
    call_tst,
    encode,
    in_pytorch,
    load_run,
    mean_result,
    random_images,
    refusal,
    run_tst,
    saved_timm,
    stored_backbone,
    write_class_folders,
)
from PIL import Image
from scipy.stats import binom
from sklearn.metrics import roc_auc_score
from torch import nn

import tst_utils
from tst_utils.config.stages import BaseConfig
from tst_utils.models import pretrained
from tst_utils.models.backbone import Backbone
from tst_utils.models.build import load_backbone, new_backbone, save_backbone
from tst_utils.models.networks import SmallCnn


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_class_folders(tmp_path_factory.mktemp("images"), 15)


@pytest.mark.parametrize(("head", "row"), [("temperature", "temperature"), ("vtst-z8", "vtst-z8+first-seed")])
def test_a_runs_row_is_served_as_evaluated_and_stands_alone(evaluated_run, tmp_path, head, row):
    run_tst("export", evaluated_run, "--head", head, "--error-rate", 0.45, "--out", tmp_path / "model", status=0)
    model, loaded_run = tst_utils.load(tmp_path / "model"), load_run(evaluated_run)
    sets = loaded_run.splits.sets | {"ood": loaded_run.loader.load_ood("demo-held-out", loaded_run.geometry)}
    val, test, ood = (
        [model.predict(Image.fromarray(pixels)) for pixels in sets[name].read(0, 300)]
        for name in ("val", "test", "ood")
    )
    nll = -np.log(
        [list(answer.probabilities.values())[label] for answer, label in zip(test, sets["test"].labels, strict=True)]
    )
    assert nll.mean() == pytest.approx(mean_result(evaluated_run, row, "test", "nll"), rel=1e-5)
    auroc = roc_auc_score([1] * 300 + [0] * 300, [answer.ood_score for answer in test + ood])
    assert auroc == pytest.approx(mean_result(evaluated_run, "base", "ood", "auroc_knn"), abs=1e-4)

    # The test images prove the rate, and the validation images set the OOD threshold.
    truth = np.array(model.classes)[sets["test"].labels]
    wrong = [answer.label != name for answer, name in zip(test, truth, strict=True) if answer.decision == "answer"]
    assert len(wrong) > 100
    assert binom.cdf(sum(wrong), len(wrong), 0.45) <= 0.05
    assert sum(answer.ood for answer in val) in (15, 16)


def test_a_scaling_cannot_pass_for_a_head(evaluated_run, images):
    assert "Unknown --head" in refusal("predict", evaluated_run, images, "--head", "vtst-z8+temperature")


def test_the_same_image_always_gets_the_same_answer(evaluated_run, images):
    file = min(images.glob("Sandal/*"))
    alone = run_tst("predict", evaluated_run, file, "--head", "vtst-z8", "--json").stdout
    torch.manual_seed(123)
    assert alone in run_tst("predict", evaluated_run, images, "--head", "vtst-z8", "--json").stdout
    model = tst_utils.load(evaluated_run, head="vtst-z8")
    assert model.predict(str(file)) == model.predict(file.read_bytes()) == model.predict(Image.open(file))
    assert json.loads(alone).items() >= {"path": str(file), **vars(model.predict(file))}.items()


def test_a_transformers_model_is_served_after_a_move_without_its_source_or_cache(tiny_vit, images, tmp_path):
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    source = shutil.copytree(tiny_vit, tmp_path / "source")
    tst_utils.calibrate(f"hf:{source}", images, tmp_path / "model", cache_dir=tmp_path / "cache")
    shutil.rmtree(source)
    shutil.rmtree(tmp_path / "cache")
    model, files = (
        tst_utils.load(shutil.move(tmp_path / "model", tmp_path / "moved")),
        sorted(images.rglob("*.png"))[::9],
    )
    assert model.classes == ("Trouser", "Sandal", "Coat")
    theirs = AutoImageProcessor.from_pretrained(tiny_vit)(Image.open(files[0]), return_tensors="pt")["pixel_values"]
    np.testing.assert_allclose(model.preprocess(files[0]), theirs[0], atol=0.01)
    logits = AutoModelForImageClassification.from_pretrained(tiny_vit)(theirs).logits
    torch.testing.assert_close(stored_backbone(tmp_path / "moved")(theirs), logits)
    assert model.export_onnx(tmp_path / "m.onnx") < 1e-4
    assert_onnx_agrees(model, tmp_path / "m.onnx", files)


def test_a_timm_model_keeps_its_own_preprocessing_and_names(images, tmp_path, backbone_passes):
    import timm
    from timm.models._hub import save_for_hf

    network = timm.create_model("test_resnet", num_classes=3).eval()
    save_for_hf(network, tmp_path / "source", {"label_names": ["coat", "sandal", "trouser"]}, safe_serialization=True)
    tst_utils.calibrate(f"timm:local-dir:{tmp_path / 'source'}", images, tmp_path / "model")
    shutil.rmtree(tmp_path / "source")
    model, image = tst_utils.load(tmp_path / "model"), Image.fromarray(random_images(1, 300)[0][:233])
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    np.testing.assert_allclose(model.preprocess(image), transform(image), atol=1e-5)
    assert model.classes == ("Coat", "Sandal", "Trouser")
    backbone_passes.clear()
    model.predict(image)
    assert backbone_passes == []  # It runs in onnxruntime.
    backbone = stored_backbone(tmp_path / "model")
    torch.testing.assert_close(backbone(transform(image)[None]), network(transform(image)[None]))


@pytest.mark.slow
def test_any_module_is_calibrated_left_as_it_was_and_served_without_its_code(images, tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Flatten(), nn.Dropout(0.5), nn.Linear(192, 16), nn.ReLU(), nn.Linear(16, 3))
    options = {
        "preprocessing": tst_utils.Preprocessing.of(8, [0.5] * 3, [0.5] * 3),
        "classes": ["Coat", "Sandal", "Trouser"],
    }
    model = tst_utils.calibrate(module, images, tmp_path / "model", **options, latent_dims=[16], members=1)
    assert module.training
    assert all(parameter.requires_grad for parameter in module.parameters())
    assert "tst" in model.method
    assert "small new network" in (tmp_path / "model/report.html").read_text()
    run_tst("export", tmp_path / "model", "--onnx", tmp_path / "m.onnx", "--out", tmp_path / "copy")
    assert_onnx_agrees(model, tmp_path / "m.onnx", sorted(images.rglob("*.png"))[::9])
    assert run_tst("predict", tmp_path / "copy", images / "Trouser").stdout.count("\tTrouser\t") >= 12
    with pytest.raises(tst_utils.TstError, match="needs its preprocessing"):
        tst_utils.calibrate(module, images, tmp_path / "other")


@pytest.mark.parametrize("output", ["probabilities", "ood_score"])
def test_an_export_that_disagrees_is_not_kept(stored_run, tmp_path, monkeypatch, output):
    def shifted(session, names, *given, run=onnxruntime.InferenceSession.run):
        names = names or [own.name for own in session.get_outputs()]
        outputs = zip(names, run(session, names, *given), strict=True)
        return [values + 0.002 if name == output else values for name, values in outputs]

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", shifted)
    assert "was not kept" in refusal("export", stored_run, "--onnx", tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_damaged_images_are_listed_after_the_good_ones_are_answered(stored_run, tmp_path):
    for name, content in {"a.png": b"junk", "b.png": encode(random_images(1)[0]), "c.jpg": b""}.items():
        (tmp_path / name).write_bytes(content)
    output = call_tst("predict", stored_run, tmp_path)
    assert (output.returncode, output.stdout.count("\n")) == (2, 1)
    assert "a.png: not an image" in output.stderr
    assert "c.jpg: the file is empty" in output.stderr
    assert run_tst("predict", stored_run, tmp_path, "--skip-damaged").stdout == output.stdout
    assert "Did you mean 'temperature'" in refusal("predict", stored_run, tmp_path, "--head", "temp")
    assert "neither a calibrated model nor a run" in refusal("predict", tmp_path, tmp_path)


def test_threads_that_share_a_model_each_get_their_own_images_answer(stored_run, images):
    model, files = tst_utils.load(stored_run), sorted(images.rglob("*.png"))[::5]
    expected = [model.predict(file) for file in files]

    def pause(module, *_):
        """The features are caught by now, and another thread could put its own in their place."""
        if isinstance(module, SmallCnn):
            time.sleep(0.01)

    with nn.modules.module.register_module_forward_hook(pause), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(model.predict, files)) == expected


def test_the_python_api_turns_tf32_off_and_puts_the_callers_choice_back(stored_run, images, tmp_path, monkeypatch):
    convolutions, seen, features = torch.backends.cudnn.conv, set(), Backbone.features
    callers = convolutions.fp32_precision

    def watched(*own):
        if not torch.compiler.is_exporting():
            seen.add(convolutions.fp32_precision)
        return features(*own)

    monkeypatch.setattr(Backbone, "features", watched)
    tst_utils.calibrate(stored_run, images, tmp_path / "model", cache_dir=tmp_path / "cache")
    in_pytorch(tmp_path / "model").predict(next(images.rglob("*.png")))
    assert (seen, convolutions.fp32_precision) == ({"ieee"}, callers)
    assert callers != "ieee"


@pytest.mark.parametrize("classes", [0, 5])
def test_a_timm_models_own_arguments_survive_a_new_classifier_and_storing(tmp_path, classes):
    network, name = saved_timm(tmp_path / "source", classes, global_pool="max")
    stored = save_backbone(new_backbone(BaseConfig(model=name), ("a", "b", "c")), name, tmp_path / "once")
    stored = save_backbone(load_backbone(stored, tmp_path / "once"), stored["architecture"], tmp_path / "twice")
    pixels = torch.randn(2, 3, 160, 160)
    expected = network.forward_features(pixels).amax((2, 3))
    torch.testing.assert_close(load_backbone(stored, tmp_path / "twice").features(pixels), expected)


def test_a_timm_model_that_cannot_be_built_again_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "_model_args", lambda _: {})
    with pytest.raises(tst_utils.TstError, match="build another network"):
        pretrained.load_timm(saved_timm(tmp_path, 3, global_pool="max")[1].removeprefix("timm:"))


@pytest.mark.usefixtures("brief_heads")
def test_a_checkpoint_without_a_classifier_is_the_same_model_each_time(images, tmp_path):
    words = "--model", saved_timm(tmp_path / "source", 0)[1], "--data", images, "--out", tmp_path / "m", *NO_ONNX
    run_tst("calibrate", *words)
    assert "already calibrated" in run_tst("calibrate", *words).stderr


def test_a_module_that_cannot_be_exported_is_refused_before_any_pass(images, tmp_path, backbone_passes):
    class Opaque(nn.Linear):
        def forward(self, pixels):
            return super().forward(torch.tensor(np.sort(pixels.flatten(1).tolist()), dtype=torch.float32))

    module, preprocessing = (
        nn.Sequential(Opaque(192, 4), nn.Linear(4, 3)),
        tst_utils.Preprocessing.of(8, [0] * 3, [1] * 3),
    )
    with pytest.raises(tst_utils.TstError, match="cannot export"):
        tst_utils.calibrate(module, images, tmp_path / "model", preprocessing=preprocessing)
    assert backbone_passes == []
