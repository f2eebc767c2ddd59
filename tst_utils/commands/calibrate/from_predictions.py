"""`tst calibrate --predictions`. It needs no torch."""

from typing import Any

import numpy as np

from tst_utils.calibrators.base import check_offered, given_logits, inputs_offered
from tst_utils.calibrators.selection import SCALINGS
from tst_utils.commands.calibrate import fitness
from tst_utils.commands.calibrate.chosen import Choice
from tst_utils.commands.calibrate.flow import Calibrated, Calibration, calibrate_once
from tst_utils.commands.calibrate.from_arrays import as_examples, choose_for_logits, served_logits
from tst_utils.config.commands import CalibrateConfig
from tst_utils.config.inputs import PredictionSettings
from tst_utils.config.names import printable
from tst_utils.console import say
from tst_utils.data.feature_set import FeatureSet
from tst_utils.data.groups import TEST_FRACTION, one_of_each, stratified_sample, stratified_split
from tst_utils.data.prediction_files import read_predictions
from tst_utils.data.predictions import Guesses, labelled_logits
from tst_utils.errors import TstError
from tst_utils.evaluation.rows import EvaluationFeatures
from tst_utils.parallel import ALONE
from tst_utils.serving.fitted_calibrator import ServedLogits
from tst_utils.storage.files import digest


def calibrate_predictions(config: CalibrateConfig) -> Calibrated:
    config = config.with_located_code()
    return calibrate_once(config, ALONE, lambda: PredictionCalibration(config))


class PredictionCalibration(Calibration):
    def __init__(self, config: CalibrateConfig) -> None:
        super().__init__(config, ALONE)
        assert config.predictions is not None
        for name in config.calibrators:
            check_offered(name, inputs_offered(given_logits))
        given = read_predictions(config.predictions, PredictionSettings.of(config))
        if isinstance(given, Guesses):
            raise TstError(
                f"{config.predictions} has only each guess's confidence, which `tst score` can measure. "
                "Calibration needs every class's logit or probability."
            )
        predictions = labelled_logits(given)
        for line in predictions.notes:
            say(line)
            self.notes.add(line)
        self.title, self.classes = printable(config.predictions.stem), predictions.classes
        self.predictions = predictions
        whole = as_examples(predictions)
        self.inputs_digest = digest(np.ascontiguousarray(whole.values).data, whole.labels.data, self.classes)
        test, pool = stratified_split(whole.labels, TEST_FRACTION, config.split_seed, "test", groups=whole.groups)
        test = test[one_of_each(whole.grouping[test], config.split_seed)]
        self.test_rows, pool_rows = self._limited(whole, test), self._limited(whole, pool)
        self.left_out = len(whole) - len(np.unique(whole.grouping))
        self.test, self.pool = whole.subset(self.test_rows), whole.subset(pool_rows)
        fitness.check_enough_to_calibrate(str(config.predictions), len(self.pool))

    def _limited(self, whole: FeatureSet, rows: np.ndarray) -> np.ndarray:
        limit, seed = self.config.limit, self.config.split_seed
        return rows[stratified_sample(whole.labels[rows], limit, seed, whole.grouping[rows])]

    def choose(self) -> Choice:
        names = [*SCALINGS, *self.config.calibrators]
        return choose_for_logits(self.pool, self.classes, names, self.config, self.notes.warn, to_store=True)

    def test_data(self) -> tuple[EvaluationFeatures, dict[str, int]]:
        return EvaluationFeatures(self.test), {"val": len(self.pool), "test": len(self.test)}

    def test_image(self, row: int) -> tuple[str, None]:
        return self.predictions.row(int(self.test_rows[row])), None

    def save(self, choice: Choice, origin: dict[str, Any]) -> None:
        served_logits(choice, self.predictions).write(self.config.out, origin)

    def open_saved(self) -> ServedLogits:
        return ServedLogits.open(self.config.out, self.config.trust)
