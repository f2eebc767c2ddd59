"""The whole of `tst calibrate`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import nn

from tst_utils.calibrators.choice import Contest, simplest_within_noise, standings
from tst_utils.calibrators.fitting import SHIFT_TEMPERATURE, fit_shift_aware
from tst_utils.config.job_settings import CalibrateConfig
from tst_utils.config.names import locate_dataset
from tst_utils.data.catalog import DATASETS
from tst_utils.data.flaws import data_warnings
from tst_utils.data.splits import stratified_order
from tst_utils.errors import TstError
from tst_utils.evaluation.extra_data import ExtraData
from tst_utils.evaluation.predictors import outcomes_of, plain_predictor
from tst_utils.evaluation.results import Evaluation
from tst_utils.evaluation.rows import EvaluationFeatures, score_all
from tst_utils.jobs.calibrate import summary
from tst_utils.jobs.calibrate.earlier import STARTED, earlier_origin, reason_to_redo
from tst_utils.jobs.calibrate.eligible import ineligible_images
from tst_utils.jobs.calibrate.subject import Subject, align, check_enough, load_images
from tst_utils.jobs.evaluate.publish import write_results
from tst_utils.metrics.outcomes import Outcomes
from tst_utils.report.page import check_replaceable, evaluation_section, write_page
from tst_utils.report.table import Table
from tst_utils.serving.assembly import assemble
from tst_utils.serving.model_folder import RECORD, Served, save_served
from tst_utils.serving.onnx import check_exportable
from tst_utils.storage.files import digest, remove, remove_partial_files
from tst_utils.system.console import Notes, say, warn
from tst_utils.training.feature_store import FeatureSet, FeatureStore
from tst_utils.training.runtime import explaining_out_of_memory, runtime

BINS, RESAMPLES = 10, 1000


@dataclass(frozen=True)
class Calibrated:
    evaluation: Evaluation
    sentences: list[str]
    choice: str
    """The table behind the choice, as text."""


def calibrate(config: CalibrateConfig, load_subject: Callable[[], Subject]) -> Calibrated:
    world = runtime()
    with world.writing(config.out), explaining_out_of_memory("Pass fewer or smaller --latent-dims, or --limit."):
        earlier = world.on_main(lambda: earlier_origin(config))
        job = Job(config, load_subject())
        if not earlier:
            return job.run()
        if earlier.get("inputs") != job.inputs_digest:
            raise TstError(
                f"{config.out} was calibrated from another model, on other images or for other classes. "
                "Choose another --out."
            )
        if reason := world.on_main(lambda: reason_to_redo(config.out, earlier, job.ood_digests)):
            check_replaceable(config.out)
            say(f"{config.out} is calibrated again. {reason}")
            return job.run()
        if job.left_out > earlier.get("left_out", 0):
            warn(f"{config.out} was made with the images that are now left out. Calibrate with another --out.")
        else:
            say(f"{config.out} is already calibrated from this model and these images.")
        return Calibrated(Evaluation.load(config.out / "evaluation.json"), earlier["summary"], earlier["choice"])


class Job:
    def __init__(self, config: CalibrateConfig, subject: Subject) -> None:
        """Load and check all input, before any long work."""
        self.config, self.subject, self.notes = config, subject, Notes()
        self.precision = runtime().precision(config.precision)
        backbone, data = subject.backbone.place(runtime().device), locate_dataset(config.data)
        splits, access = load_images(subject, config, self.notes)
        self.classifier, splits = align(subject, splits, config.keep_all_classes, self.notes)
        if config.shift_aware and self.classifier is None:
            raise TstError("--shift-aware rescales the model's own classifier, and that is for other classes.")
        contents = [(images.digest, images.labels.tolist()) for images in splits.sets.values()]
        self.inputs_digest = digest(backbone.digest(), splits.classes, contents)

        splits = splits.without({"test": splits.sets["test"].labels < 0})
        ineligible = ineligible_images(splits, subject.run, access, self.notes)
        self.left_out = sum(int(mask.sum()) for mask in ineligible.values())
        splits = splits.without(ineligible)
        check_enough(config.data, splits)
        if data not in DATASETS:
            self.notes.lines += data_warnings(splits)
        self.classes, self.sets = splits.classes, splits.sets

        self.extra = ExtraData()
        self.extra.add_ood(data, config.ood, backbone.preprocessing.geometry, access, self.notes.warn)
        self.extra.add_shift("", self.sets["test"], config.shift, ["all"], access, self.notes.warn)
        self.ood_digests = {name: images.digest for name, images in self.extra.ood.items()}
        self.store = FeatureStore(backbone, access.cache, self.precision)

    def run(self) -> Calibrated:
        config, notes, backbone = self.config, self.notes, self.subject.backbone
        if self.subject.name is None:
            check_exportable(backbone)  # It can only be stored as ONNX.
        stored = self.store.of_all(self.sets | self.extra.ood | self.extra.shift)
        pool, train = stored["val"], stored.get("train")
        if self.classifier and (suspicion := summary.suspicion_of_training_data(outcomes_of(self.classifier, pool))):
            notes.warn(suspicion)

        fitted, held_out, folds = Contest(config, self.classifier, len(self.classes), pool, train).run(notes)
        table = standings(held_out)
        chosen = SHIFT_TEMPERATURE if config.shift_aware else simplest_within_noise(table)
        choice = summary.choice_table(table, chosen, len(held_out[table[0].name].nll), folds)
        if config.shift_aware:
            fitted[chosen], held_out[chosen] = self._shift_aware(pool, train)
        reference, unseen = (train.reference(), pool) if train else (pool.reference(), None)
        network = assemble(backbone, fitted[chosen], reference, unseen, held_out[chosen], config.error_rate, notes.warn)

        # Only now, with everything fitted and chosen, is the test set read.
        evaluation = self._evaluate(fitted, stored)
        dropped = backbone.classifier.out_features - len(self.classes) if self.classifier else 0
        sentences = summary.choice_sentences(evaluation, chosen, config.shift_aware, dropped)
        result = Calibrated(evaluation, [*sentences, summary.verdict_sentence(network, stored["test"])], choice.text())
        served = Served(network, self.classes, backbone.preprocessing, chosen, self.subject.name)
        runtime().on_main(lambda: self._write(served, result, choice))
        return result

    def _shift_aware(self, pool: FeatureSet, train: FeatureSet | None) -> tuple[nn.Module, Outcomes]:
        """A quarter of the pool gives the threshold. Without a train split, another is the reference."""
        assert self.classifier is not None
        order = stratified_order(pool.labels, "shift-aware")
        held_out, spare, rest = (np.sort(rows) for rows in np.split(order, [len(order) // 4, len(order) // 2]))
        images = self.sets["val"].subset(np.union1d(spare, rest) if train else rest)
        model = fit_shift_aware(self.classifier, self.store, (train or pool.subset(spare)).reference(), images)
        return model, outcomes_of(model, pool.subset(held_out))

    def _evaluate(self, fitted: dict[str, nn.Module], stored: dict[str, FeatureSet]) -> Evaluation:
        shifted, ood = (
            {data: [stored[data]] for data in self.extra.shift},
            {data: stored[data] for data in self.extra.ood},
        )
        features = EvaluationFeatures(stored["test"], shifted, ood, stored.get("train", stored["val"]))
        predictors = [plain_predictor(name, 0, model) for name, model in fitted.items()]
        return Evaluation(
            self.config.model,
            score_all(predictors, lambda _: features, BINS, RESAMPLES),
            {data: len(own) for data, own in stored.items()},
            BINS,
            self.extra.shift_kind,
            list(dict.fromkeys(self.notes.lines)),
            {
                "calibrate": self.config.to_dict(),
                "precision": self.precision,
                **runtime().describe(),
                "classes": list(self.classes),
            },
        )

    def _write(self, served: Served, result: Calibrated, choice: Table) -> None:
        out = self.config.out
        (out / STARTED).touch()  # Tells a later attempt that the files here are ours.
        remove(out / RECORD)  # An earlier one must not vouch for files that are half replaced.
        remove_partial_files(out)
        section = evaluation_section(result.evaluation, None)
        section.tables.insert(0, choice)
        write_results(out, result.evaluation)
        write_page(out, f"Calibration of {self.config.model}", {"": result.sentences}, [section])
        save_served(
            served,
            out,
            {
                "settings": self.config.to_dict(),
                "inputs": self.inputs_digest,
                "ood": self.ood_digests,
                "left_out": self.left_out,
                "summary": result.sentences,
                "choice": result.choice,
            },
        )
        (out / STARTED).unlink()
