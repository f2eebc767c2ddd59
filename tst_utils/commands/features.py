"""`tst features`: a model's view of some images, as arrays for other tools."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from tst_utils.calibrators.base import Classifier, classifier_of, features_in
from tst_utils.commands.input_model import LoadedModel, check_same_pixels
from tst_utils.commands.served_model import show_beside
from tst_utils.commands.startup import start_runtime
from tst_utils.config.commands import FeaturesConfig
from tst_utils.config.inputs import ModelSettings
from tst_utils.config.names import locate_dataset, same_dataset
from tst_utils.console import warn
from tst_utils.data.classes import outputs_by_name
from tst_utils.data.feature_set import in_chunks
from tst_utils.data.groups import stratified_sample
from tst_utils.data.splits import DatasetLoader, Part, Splits, chosen_split, with_groups
from tst_utils.data.user_data import is_flat_folder
from tst_utils.data.vocabulary import distinct_names
from tst_utils.errors import NotAvailable, TstError, some
from tst_utils.serving.hub import fetched
from tst_utils.serving.model import CalibratedModel
from tst_utils.serving.torch_backend import TorchBackend
from tst_utils.storage.arrays import comment_of, write_npz
from tst_utils.storage.files import MODEL_RECORD
from tst_utils.storage.ownership import check_output
from tst_utils.training.features import FeatureStore
from tst_utils.training.run_images import load_splits
from tst_utils.training.runtime import Runtime

SIGNATURE = b"Made by tst features"


def main(config: FeaturesConfig) -> None:
    check_output(config.out, "features", lambda path: comment_of(path) == SIGNATURE)
    runtime = start_runtime()
    model, classifier = _open(config, runtime)
    loader = DatasetLoader.of(config, runtime)
    splits, split = _images(config, model, loader)
    splits = with_groups(replace(splits, sets={split: splits.sets[split]}), {})
    rows = stratified_sample(splits.sets[split].labels, config.limit, 0)
    images, part = splits.sets[split].subset(rows), splits.parts[split]
    cache = model.run.dataset_loader(config).cache if model.run else loader.cache
    store = FeatureStore(model.backbone, cache, runtime.precision(config.precision), runtime)
    features = store.of_all({split: images})[split].values
    paths = np.array([part.source.describe(row) for row in part.rows[rows]])
    arrays = {"features": features_in(features, model.backbone.channels), "paths": paths}
    if len(np.unique(images.grouping)) < len(images):
        arrays["groups"] = images.grouping
    if not model.backbone.has_features:
        warn(f"{config.model} gives no features, so they are left out.")
        del arrays["features"]

    classes = model.outputs
    if split != "all":
        outputs, unmatched = outputs_by_name(splits.classes, classes or (), warn)
        if unmatched and not model.backbone.has_features:
            raise TstError(f"The model has no output named {some(unmatched)}. Name its outputs with --classes FILE.")
        if unmatched:
            warn(f"The model has no output for {some(unmatched)}, so logits are left out: labels would not index them.")
            classifier, classes, outputs = None, splits.classes, list(range(len(splits.classes)))
        arrays["labels"] = np.array(outputs)[images.labels]
    if classifier:
        arrays["logits"] = in_chunks(classifier, features).astype(np.float32)
    if classes:
        arrays["classes"] = np.array(distinct_names(classes))
    runtime.on_main(lambda: write_npz(config.out, arrays, SIGNATURE))
    shapes = ", ".join(f"{name} {values.shape}" for name, values in arrays.items())
    show_beside(config.out, f"Wrote {config.out}: {shapes}.")


def _open(config: FeaturesConfig, runtime: Runtime) -> tuple[LoadedModel, Classifier | None]:
    """The model, and what gives its logits. For a calibrated model, those are the calibrated ones."""
    folder = Path(config.model)
    with suppress(NotAvailable):  # As a classifier, it may still load from the Hub's cache, or else says why not.
        folder = fetched(config.model) or folder
    if not (folder / MODEL_RECORD).exists():
        model = LoadedModel.of(config, runtime)
        if model.why_no_classifier:
            warn(f"The logits of {config.model} are left out. {model.why_no_classifier}")
            model = replace(model, outputs=None)
        return model, classifier_of(model.backbone) if model.outputs else None
    ModelSettings.refuse(config, f"does not go with {config.model}, which is calibrated")
    calibrated = CalibratedModel.open_weights(folder, str(runtime.device), config.trust)
    check_same_pixels(config.model, calibrated.preprocessing, config)
    backend = calibrated.backend
    assert isinstance(backend, TorchBackend)
    return LoadedModel(backend.backbone, calibrated.classes, backend.architecture), backend.postprocessor.logits


def _images(config: FeaturesConfig, model: LoadedModel, loader: DatasetLoader) -> tuple[Splits, str]:
    """One split, and its name. Unlabelled images are the split `all`."""
    run, geometry = model.run, model.backbone.preprocessing.geometry
    data = locate_dataset(config.data) if config.data else None
    if run and (data is None or same_dataset(data, run.config.dataset)):
        return load_splits(run, run.dataset_loader(config, loader.processes)), config.split or "test"
    if data is None:
        raise TstError(f"Say which images {config.model} should see, with --data.")
    if is_flat_folder(data):
        return loader.load(data, {"all": Part.whole(loader.ood_source(data))}, geometry), "all"
    sources = loader.sources(data)
    split = chosen_split(str(config.data), sources, config.split)
    return loader.load(data, {split: Part.whole(sources[split])}, geometry), split
