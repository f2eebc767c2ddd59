"""`tst calibrate --predictions`. It needs no torch."""

from typing import Any

import numpy as np

from tst_utils.calibrators.choice import SCALINGS
from tst_utils.calibrators.fitting import check_offered
from tst_utils.config.job_settings import CalibrateConfig
from tst_utils.config.names import printable
from tst_utils.data.feature_set import FeatureSet
from tst_utils.data.prediction_arrays import labelled_logits
from tst_utils.data.prediction_files import read_predictions
from tst_utils.data.sampling import TEST_FRACTION, stratified_sample, stratified_split
from tst_utils.evaluation.rows import EvaluationFeatures
from tst_utils.jobs.calibrate import summary
from tst_utils.jobs.calibrate.flow import Calibrated, Calibration, Choice, calibrate_once
from tst_utils.jobs.fit import as_examples, contest_of_logits
from tst_utils.serving.assembly import assemble
from tst_utils.serving.fitted_calibrator import FittedCalibrator, open_calibrator
from tst_utils.storage.digests import digest
from tst_utils.system.console import say
from tst_utils.system.processes import ALONE


def calibrate_predictions(config: CalibrateConfig) -> Calibrated:
    config = config.with_located_code()
    return calibrate_once(config, ALONE, lambda: PredictionCalibration(config))


class PredictionCalibration(Calibration):
    def __init__(self, config: CalibrateConfig) -> None:
        super().__init__(config, ALONE)
        assert config.predictions is not None
        for name in config.calibrators:
            check_offered(name, {"logits"})
        predictions = labelled_logits(read_predictions(config.predictions, config.kind))
        for line in predictions.notes:
            say(line)
            self.notes.add(line)
        self.title, self.classes, self.form = printable(config.predictions.stem), predictions.classes, predictions.form
        whole = as_examples(predictions)
        self.inputs_digest = digest(np.ascontiguousarray(whole.values).data, whole.labels.data, self.classes)
        rows = stratified_split(whole.labels, TEST_FRACTION, config.split_seed, "test")
        self.test, self.pool = (self._limited(whole.subset(of_split)) for of_split in rows)
        summary.check_enough_to_calibrate(str(config.predictions), len(self.pool))

    def _limited(self, data: FeatureSet) -> FeatureSet:
        return data.subset(stratified_sample(data.labels, self.config.limit, self.config.split_seed))

    def choose(self) -> Choice:
        config, warn = self.config, self.notes.warn
        contest = contest_of_logits(self.pool, [*SCALINGS, *config.calibrators], config.split_seed, warn)
        name = contest.winner
        decider = assemble(contest.fitted[name], contest.held_out[name], config.error_rate, warn)
        return Choice(contest, contest.fitted, name, decider)

    def test_data(self) -> tuple[EvaluationFeatures, dict[str, int]]:
        return EvaluationFeatures(self.test), {"val": len(self.pool), "test": len(self.test)}

    def save(self, choice: Choice, origin: dict[str, Any]) -> None:
        fitted = FittedCalibrator(choice.decider, choice.name, self.classes, self.form, origin["choice"])
        fitted._write(self.config.out, origin)

    def open_saved(self) -> FittedCalibrator:
        return open_calibrator(self.config.out, self.config.trust)
