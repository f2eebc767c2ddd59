"""`tst_utils.fit` on stored logits. Each draw fits on rows of one half, and is tested on the other half."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.special import log_softmax
from scipy.stats import t

import tst_utils
from benchmarks.quality.reference import NAME, fit_probmetrics
from tst_utils.report.tables import Cell, Number, Table

METHODS = ("base", "temperature", "matrix-scaling", "auto")
SIZES = (200, 1000, None)


def _test_nlls(logits: np.ndarray, labels: np.ndarray, size: int | None, draw: int) -> dict[str, float]:
    half, test = np.split(np.random.default_rng(draw).permutation(len(labels)), [len(labels) // 2])
    fit = logits[half[:size]], labels[half[:size]]
    log_probabilities = {
        method: np.log(tst_utils.fit(*fit, method=method, kind="logits").predict_proba(logits[test]))
        for method in METHODS
    }
    log_probabilities[NAME] = log_softmax(fit_probmetrics(*fit)(logits[test]), 1)
    return {name: -values[np.arange(len(test)), labels[test]].mean() for name, values in log_probabilities.items()}


def _mean_with_interval(values: np.ndarray) -> Number:
    mean, margin = values.mean(), t.ppf(0.975, len(values) - 1) * values.std(ddof=1) / np.sqrt(len(values))
    return Number(mean, 4, interval=(mean - margin, mean + margin), signed=True)


def _row(draws: list[dict[str, float]], worst_ratio: float) -> list[Cell]:
    nll = {name: np.array([draw[name] for draw in draws]) for name in draws[0]}
    means = [Number(values.mean(), 4) for values in nll.values()]
    return [*means, _mean_with_interval(nll["auto"] - nll[NAME]), Number(worst_ratio, 3)]


def logit_tables(data_dir: Path, draws: int) -> Iterator[Table]:
    files = {path.stem: np.load(path) for path in sorted(data_dir.glob("logits/*.npz"))}
    header = ["Logits", *METHODS, NAME, f"auto less {NAME}", "auto over temperature, worst draw"]
    for size in SIZES:
        results = {
            name: [_test_nlls(arrays["logits"], arrays["labels"].astype(np.int64), size, draw) for draw in range(draws)]
            for name, arrays in files.items()
        }
        worst = {name: max(draw["auto"] / draw["temperature"] for draw in of_file) for name, of_file in results.items()}
        rows = [[name, *_row(of_file, worst[name])] for name, of_file in results.items()]
        means = [
            {
                method: float(np.mean([of_file[draw][method] for of_file in results.values()]))
                for method in (*METHODS, NAME)
            }
            for draw in range(draws)
        ]
        rows.append(["Mean", *_row(means, max(worst.values()))])
        title = f"Test NLL after a fit on {f'up to {size:,} rows' if size else 'half the rows'}, over {draws} draws"
        yield Table("logits", title, header, rows)
