"""`evaluate.py --save-predictions`: the very test logits behind each line of the results, as `tst score` reads them."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tst_utils.evaluation.passes import Passes
from tst_utils.evaluation.predictors import Predictor
from tst_utils.evaluation.rows import EvaluationFeatures
from tst_utils.storage.npz_archive import write_npz
from tst_utils.storage.ownership import report_folder
from tst_utils.system.processes import ALONE


def _file_name(predictor: Predictor, seed: int) -> str:
    """A dot parts the pieces, since a head's own name may hold `-m10`."""
    samples = "" if predictor.mc_samples is None else f".m{predictor.mc_samples}"
    of_seed = f".seed{seed}" if len(predictor.seeds) > 1 else ""
    return f"{predictor.model}{samples}{of_seed}.npz"


def save_predictions(
    folder: Path,
    predictors: Sequence[Predictor],
    features_for: Callable[[Predictor], EvaluationFeatures],
    classes: Sequence[str],
) -> None:
    with report_folder(folder) as scratch:
        for predictor in predictors:
            test, seeds = features_for(predictor).test, iter(predictor.seeds)
            for predict in predictor.groups():
                chunks = [predictions.logits for _, _, predictions in Passes(predict, ALONE).predictions("test", test)]
                for logits in np.concatenate(chunks, 1, dtype=np.float32):
                    arrays = {"logits": logits, "labels": test.labels, "classes": np.array(classes)}
                    arrays |= {} if test.groups is None else {"groups": test.groups}
                    write_npz(scratch / _file_name(predictor, next(seeds)), arrays)
