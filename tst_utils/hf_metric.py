"""The same metrics as a module of Hugging Face's `evaluate`."""

from typing import Any

import datasets

from tst_utils.commands.score import score_predictions
from tst_utils.config.names import PredictionKind
from tst_utils.config.stages import DEFAULT_BINS, checked_bins
from tst_utils.data.predictions import from_python
from tst_utils.libraries import import_evaluate

evaluate: Any = import_evaluate()


class CalibrationMetric(evaluate.Metric):
    """Accuracy, ECE, MCE, NLL and Brier score from logits or probabilities.

    An instance is also a `compute_metrics` function for `transformers.Trainer`.
    """

    def __init__(self, bins: int = DEFAULT_BINS, **options: Any) -> None:
        self.bins = checked_bins(bins)
        super().__init__(**{"keep_in_memory": True} | options)

    def _info(self) -> Any:
        columns = {"predictions": datasets.Sequence(datasets.Value("float64")), "references": datasets.Value("int64")}
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=datasets.Features(columns))

    def _compute(self, predictions: Any, references: Any, kind: PredictionKind = "auto") -> dict[str, float]:
        score, _ = score_predictions(from_python(predictions, references, kind, by_position=True), self.bins)
        figures = {name: value for name, value in vars(score).items() if isinstance(value, float)}
        for name, (low, high) in score.intervals.items():
            figures |= {f"{name}_low": low, f"{name}_high": high}
        return figures

    def __call__(self, evaluation: Any) -> dict[str, float]:
        """Takes the Trainer's EvalPrediction, or a pair of logits and labels."""
        logits, labels = evaluation[0], evaluation[1]
        logits = logits[0] if isinstance(logits, tuple) else logits  # Hidden states and attentions follow the logits.
        return self._compute(logits, labels, "logits")
