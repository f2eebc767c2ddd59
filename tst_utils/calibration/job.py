"""The whole of `tst calibrate`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from tst_utils.calibration import summary
from tst_utils.calibration.contest import Contest, simplest_within_noise, standings
from tst_utils.calibration.inputs import Subject, align, load_images
from tst_utils.config.products import CalibrateConfig
from tst_utils.console import Notes, say
from tst_utils.data.images import ImageSet
from tst_utils.data.splits import stratified_order
from tst_utils.errors import TstError
from tst_utils.evaluation.candidates import SHIFT_TEMPERATURE, fit_shift_aware
from tst_utils.evaluation.extra_data import ExtraData
from tst_utils.evaluation.predictors import outcomes_of, plain_predictor
from tst_utils.evaluation.record import Evaluation
from tst_utils.evaluation.scoring import EvaluationFeatures, score_all
from tst_utils.features import FeatureSet, FeatureStore
from tst_utils.metrics.predictions import Outcomes
from tst_utils.report.page import evaluation_section, write_page
from tst_utils.report.publish import write_results
from tst_utils.runtime import explaining_out_of_memory, runtime
from tst_utils.serving.assembly import assemble
from tst_utils.serving.folder import RECORD, Served, read_model_record, save_served
from tst_utils.storage import digest, remove_partial_files

FREE_SETTINGS = (
    "out",
    "model",
    "data",
    "data_dir",
    "cache_dir",
    "skip_damaged",
)  # Content digests stand for the inputs.
STARTED = ".calibrating"


@dataclass(frozen=True)
class Calibrated:
    evaluation: Evaluation
    sentences: list[str]


def calibrate(config: CalibrateConfig, load_subject: Callable[[], Subject]) -> Calibrated:
    world, notes = runtime(), Notes()
    with world.writing(config.out), explaining_out_of_memory("Pass fewer or smaller --latent-dims, or --limit."):
        earlier = world.on_main(lambda: _earlier_origin(config))
        subject = load_subject()
        subject.backbone.place(world.device)
        splits, access = load_images(subject, config, notes)
        classifier, classes, sets = align(subject, splits, config.keep_all_classes, notes)
        if config.shift_aware and classifier is None:
            raise TstError("--shift-aware rescales the model's own classifier, and that is for other classes.")
        contents = [(own.digest, own.labels.tolist()) for own in sets.values()]
        inputs = digest(subject.backbone.digest(), classes, contents)
        if earlier:
            if earlier["inputs"] != inputs:
                raise TstError(f"{config.out} was calibrated from another model or other images. Choose another --out.")
            say(f"{config.out} is already calibrated from this model and these images.")
            return Calibrated(Evaluation.load(config.out / "evaluation.json"), earlier["summary"])

        extra, precision = ExtraData(), world.precision(config.precision)
        extra.add_ood("", config.ood, subject.backbone.preprocessing.geometry, access, notes.warn)
        extra.add_shift("", sets["test"], config.shift, ["all"], access, notes.warn)
        store = FeatureStore(subject.backbone, access.cache, precision)
        images = sets | extra.ood | extra.shift
        stored = store.of_all(images)
        pool, train = stored["val"], stored.get("train")
        if classifier is not None and (suspicion := summary.suspicion_of_training_data(outcomes_of(classifier, pool))):
            notes.warn(suspicion)

        fitted, held_out, folds = Contest(config, classifier, len(classes), pool, train).run(notes)
        table = standings(held_out)
        chosen = simplest_within_noise(table)
        choice = summary.choice_table(table, "" if config.shift_aware else chosen, len(held_out[chosen].nll), folds)
        reference = (train or pool).reference()
        if config.shift_aware and classifier is not None:
            chosen = SHIFT_TEMPERATURE
            fitted[chosen], held_out[chosen] = _shift_aware(
                classifier, store, sets["val"], pool, reference if train else None
            )
        network = assemble(
            store.backbone,
            fitted[chosen],
            reference,
            pool if train else None,
            held_out[chosen],
            config.error_rate,
            notes.warn,
        )

        features = EvaluationFeatures(
            stored["test"], {d: [stored[d]] for d in extra.shift}, {d: stored[d] for d in extra.ood}, train or pool
        )
        rows = score_all(
            [plain_predictor(name, 0, model) for name, model in fitted.items()], lambda _: features, 10, 1000
        )
        settings = {"calibrate": config.to_dict(), "precision": precision, **world.describe(), "classes": list(classes)}
        sizes = {data: len(own) for data, own in images.items()}
        evaluation = Evaluation(
            config.model, rows, sizes, 10, extra.shift_kind, list(dict.fromkeys(notes.lines)), settings
        )
        dropped = 0 if classifier is None else subject.backbone.classifier.out_features - len(classes)
        sentences = summary.choice_sentences(evaluation, chosen, config.shift_aware, dropped)
        sentences.append(summary.verdict_sentence(network, stored["test"]))

        def write() -> None:
            (config.out / STARTED).touch()
            remove_partial_files(config.out)
            section = evaluation_section(evaluation, None)
            section.tables.insert(0, choice)
            write_results(config.out, evaluation)
            write_page(config.out, f"Calibration of {config.model}", {"": sentences}, [section])
            origin = {"settings": config.to_dict(), "inputs": inputs, "summary": sentences}
            save_served(
                Served(network, classes, store.backbone.preprocessing, chosen, subject.name), config.out, origin
            )
            (config.out / STARTED).unlink()

        world.on_main(write)
        return Calibrated(evaluation, sentences)


def _earlier_origin(config: CalibrateConfig) -> dict[str, Any] | None:
    out: Path = config.out
    if (out / RECORD).exists() and (origin := read_model_record(out)["origin"]):
        if differences := config.differences(CalibrateConfig.from_dict(origin["settings"]), FREE_SETTINGS):
            raise TstError(f"{out} has other settings: {'; '.join(differences)}. Use those, or another --out.")
        return origin
    if not (out / STARTED).exists() and any(not path.name.startswith(".") for path in out.iterdir()):
        raise TstError(f"{out} already holds other files. Choose a new or empty folder for --out.")
    return None


def _shift_aware(
    classifier: nn.Linear, store: FeatureStore, images: ImageSet, pool: FeatureSet, reference: Tensor | None
) -> tuple[nn.Module, Outcomes]:
    """Fit on part of the pool. The rest gives the threshold and, without a train split, the reference images."""
    order = stratified_order(pool.labels, "shift-aware")
    held_out, spare, rest = (np.sort(rows) for rows in np.split(order, [len(order) // 4, len(order) // 2]))
    if reference is None:
        reference = pool.subset(spare).reference()
    else:
        rest = np.union1d(spare, rest)
    model = fit_shift_aware(classifier, store, reference, images.subset(rest))
    return model, outcomes_of(model, pool.subset(held_out))
