"""One test over the registry, so a new entry is tested by being there."""

import numpy as np
import pytest
import torch
from helpers import assert_onnx_agrees, encode, in_pytorch, random_images
from scipy.special import softmax

import tst_utils
from tst_utils.calibrators.base import FitInputs, LastLayer, fit_calibrator, reads_layers
from tst_utils.config.commands import Promise
from tst_utils.data.augment import ToInput
from tst_utils.data.feature_set import FeatureSet
from tst_utils.decisions.guarantee import ThresholdSetter
from tst_utils.decisions.ood import Neighbours, unit_length
from tst_utils.decisions.thresholds import HeldOut
from tst_utils.models.backbone import Backbone
from tst_utils.models.heads import HeadShape
from tst_utils.models.networks import SmallCnn
from tst_utils.registry import CALIBRATORS
from tst_utils.serving.assembly import OodReference
from tst_utils.serving.postprocess import Postprocessor
from tst_utils.serving.pytorch import TorchNetwork
from tst_utils.serving.served import Served


@pytest.mark.parametrize("name", list(CALIBRATORS))
def test_it_is_fitted_saved_loaded_and_exported_with_the_answers_that_are_reported(name, tmp_path):
    torch.manual_seed(0)
    preprocessing = tst_utils.Preprocessing.of(32, [0.5] * 3, [0.01] * 3)
    backbone, pixels = Backbone(SmallCnn(3), preprocessing), random_images(200)
    backbone = backbone.with_hooks() if reads_layers(name) else backbone
    with torch.no_grad():
        features = backbone.features(ToInput(preprocessing, torch.device("cpu"))(torch.from_numpy(pixels))).numpy()
    classifier = LastLayer.of(backbone.classifier)
    labels = (classifier(features[:, :84]) / 2 + np.random.default_rng(0).gumbel(size=(200, 3))).argmax(1)
    data = FeatureSet(features[50:], labels[50:])
    head = HeadShape("vtst", 84, 3, 4, 3).build([0, 1])
    fit_inputs = FitInputs(
        data, 3, classifier, "cpu", lambda: features[:50], lambda: [1.5 * data.values], head, backbone.channels
    )

    fitted = fit_calibrator(name, fit_inputs, print)
    ood = OodReference.of(Neighbours(unit_length(features[:50, :84])), FeatureSet(data.values[:, :84], data.labels))
    held_out = HeldOut.of(fitted(data.values), data.labels, "shared", 150)
    setter = ThresholdSetter(Promise(0.5, coverage=0.8, per_class=True), held_out, "abc", print)
    decider = Postprocessor(fitted, setter.applied_to(ood.thresholds), ood.score)
    served = Served(TorchNetwork(backbone, decider), ("a", "b", "c"), preprocessing, name, "cnn")
    tst_utils.CalibratedModel(served).save(tmp_path / "model")
    model, files = tst_utils.load(tmp_path / "model"), [encode(image) for image in pixels[:12]]

    answers = [list(model.predict(file).probabilities.values()) for file in files]
    np.testing.assert_allclose(answers, softmax(fitted(features[:12]), 1), atol=1e-4)
    assert (np.abs(answers - softmax(classifier(features[:12, :84]), 1)).max() > 1e-3) == (name != "base")
    model.export_onnx(tmp_path / "model.onnx")
    assert_onnx_agrees(in_pytorch(tmp_path / "model"), tmp_path / "model.onnx", files)
