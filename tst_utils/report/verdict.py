"""A few plain sentences on which method is best, computed from the results."""

from tst_utils.evaluation.results import Evaluation, Row
from tst_utils.metrics.bootstrap import Interval
from tst_utils.metrics.definitions import METRICS
from tst_utils.registry import BASE_MODEL, TEMPERATURE
from tst_utils.report.tabulation import REFERENCES, shift_name

FORMS = {"ece": ".2f", "nll": ".4f"}


def _name(row: Row) -> str:
    return REFERENCES.get(row.model) or (f"{row.model} (m={row.mc_samples})" if row.mc_samples else row.model)


def _difference(one: Row, other: Row, metric: str) -> Interval:
    """`one` less `other`. One of the two is a reference model."""
    if other.model in one.versus:
        return one.versus[other.model][metric]
    reverse = other.versus[one.model][metric]
    return Interval(-reverse.value, -reverse.high, -reverse.low)


def _best_by(evaluation: Evaluation, metric: str) -> tuple[Row, str]:
    best, *others = sorted(evaluation.rows, key=lambda row: METRICS[metric].badness(row.mean("test", metric)))
    form = FORMS[metric]
    rivals = [row for row in others if row.model in REFERENCES]
    if best.model in REFERENCES:
        rivals += [row for row in others if row.model not in REFERENCES][:1]
    comparisons = [
        f"{_name(rival)} ({rival.mean('test', metric):{form}}) is "
        + ("beyond noise" if _difference(best, rival, metric).high < 0 else "within noise")
        for rival in rivals
    ]
    lead = f" Its lead over {', and over '.join(comparisons)}." if comparisons else ""
    return (
        best,
        f"The lowest test {METRICS[metric].title} is that of {_name(best)}: {best.mean('test', metric):{form}}.{lead}",
    )


def verdict(evaluation: Evaluation) -> list[str]:
    (best, by_ece), (_, by_nll) = _best_by(evaluation, "ece"), _best_by(evaluation, "nll")
    sentences = [by_ece]
    if (change := best.versus.get(BASE_MODEL, {}).get("accuracy")) and change.excludes_zero:
        direction = "costs" if change.value < 0 else "gains"
        sentences[0] += f" It {direction} {abs(change.value):.2f} points of accuracy against the base model."
    sentences.append(by_nll)
    if floor := best.noise_floor:
        sentence = f"A perfectly calibrated model would show an ECE of about {floor.value:.2f}"
        sentence += f" on these {evaluation.images['test']:,} images"
        base = evaluation.row(BASE_MODEL)
        if base and base.noise_floor and base.mean("test", "ece") <= base.noise_floor.high:
            sentence += ", and the base model cannot be told from one"
        elif best.mean("test", "ece") <= floor.high:
            sentence += f", and {_name(best)} cannot be told from one"
        sentences.append(f"{sentence}.")
    if evaluation.shift:
        shifted = min(evaluation.rows, key=lambda row: row.mean("shift", "ece"))
        rivals = [row for row in evaluation.rows if row.model in (BASE_MODEL, TEMPERATURE) and row is not shifted]
        sentence = f"Under {shift_name(evaluation)}, the lowest ECE is that of {_name(shifted)}: "
        sentence += f"{shifted.mean('shift', 'ece'):.2f}"
        if rivals:
            sentence += ", against " + " and ".join(
                f"{row.mean('shift', 'ece'):.2f} for {_name(row)}" for row in rivals
            )
        sentences.append(f"{sentence}.")
    return sentences
