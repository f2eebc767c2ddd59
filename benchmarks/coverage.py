"""How often the 95% intervals cover a known truth: `python -m benchmarks.coverage`."""

import argparse

import numpy as np
from scipy import stats

from tst_utils.metrics.intervals import resample
from tst_utils.metrics.outcomes import Outcomes
from tst_utils.report.tables import Cell, Number, Table

CONFIDENCE = stats.beta(3, 1, loc=0.3, scale=0.699)


def chance_right(confidence: np.ndarray, ece: float) -> np.ndarray:
    """Overconfident in proportion to the doubt, by `ece` percent on average."""
    return confidence - ece / 100 * (1 - confidence) / (1 - CONFIDENCE.mean())


def outcomes(confidence: np.ndarray, correct: np.ndarray) -> Outcomes:
    nll, brier = -np.log(np.where(correct, confidence, 1 - confidence)), 2 * (confidence - correct) ** 2
    return Outcomes(confidence[None], correct[None].astype(float), nll[None], brier[None])


def simulate(images: int, ece: float, trials: int, resamples: int = 400) -> dict[str, float]:
    """Shares of trials, for two models with this true ECE and a calibrated one, tested on the same images."""
    grid = CONFIDENCE.ppf((np.arange(200_000) + 0.5) / 200_000)
    right, wrong, chance = outcomes(grid, grid > 0), outcomes(grid, grid < 0), chance_right(grid, ece)
    truth = {"ece": ece, "accuracy": 100 * chance.mean(), "nll": (chance * right.nll + (1 - chance) * wrong.nll).mean()}
    rng, tallies = np.random.default_rng([images, round(100 * ece)]), []
    for _ in range(trials):
        difficulty, confidences = rng.random(images), CONFIDENCE.rvs((3, images), random_state=rng)
        one, twin, calibrated = (
            resample(outcomes(confidence, difficulty < chance_right(confidence, error)), 10, resamples)
            for confidence, error in zip(confidences, (ece, ece, 0), strict=True)
        )
        intervals, equal, apart = one.intervals(), one.minus(twin), one.minus(calibrated)["ece"]
        tally = {
            f"{name} covered": intervals[name].low <= value <= intervals[name].high for name, value in truth.items()
        }
        tally["ece difference covered"] = apart.low <= ece <= apart.high
        tallies.append(tally | {f"{name} called different": equal[name].excludes_zero for name in truth})
    return {name: float(np.mean([tally[name] for tally in tallies])) for name in tallies[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=400)
    trials = parser.parse_args().trials
    rows: list[list[Cell]] = []
    for images, ece in [(500, 0), (500, 3), (500, 10), (2000, 0), (2000, 3), (2000, 10), (10_000, 1)]:
        shares = simulate(images, ece, trials)
        rows.append([str(images), str(ece), *(Number(100 * share, 1) for share in shares.values())])
    print(Table("coverage", f"Percent of {trials} trials", ["Images", "True ECE", *shares], rows).markdown())


if __name__ == "__main__":
    main()
