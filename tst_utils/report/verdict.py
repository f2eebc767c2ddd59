"""A few plain sentences on which method is best, computed from the results."""

from statistics import NormalDist

from tst_utils.calibrators.selection import TRIFLE
from tst_utils.decisions.ood import TITLES, Neighbours
from tst_utils.evaluation.results import Evaluation, Row
from tst_utils.metrics.intervals import LOW, Interval
from tst_utils.metrics.scores import METRICS, TRIFLE_POINTS, TRIFLE_SCORE
from tst_utils.registry import BASE_MODEL, TEMPERATURE
from tst_utils.report.tables import REFERENCES, model_name, shift_name

FORMS = {"accuracy": "{:.2f}%", "ece": "{:.2f}%", "nll": "{:.4f}"}
BEYOND_NOISE = "beyond noise"


def verdict(evaluation: Evaluation) -> list[str]:
    """All the sentences that a command prints, the finding first."""
    sentences = [finding(evaluation), *clean_sentences(evaluation)]
    if evaluation.shift:
        sentences.append(shift_sentence(evaluation))
    return sentences + served_ood_sentences(evaluation)


def finding(evaluation: Evaluation) -> str:
    """The sentence that says whether anything lowers the ECE, and whether more than a temperature is needed."""
    base, row = evaluation.row(BASE_MODEL), featured(evaluation)
    assert base is not None
    if not _beats(evaluation, row, BASE_MODEL):
        return f"No method lowers the base model's ECE of {figure_text(base, 'ece')} by more than noise or a trifle."
    change = f"With {model_name(row)}, the ECE falls from {figure_text(base, 'ece')} to {figure_text(row, 'ece')}"
    if (scaled := evaluation.row(TEMPERATURE)) and scaled is not row:
        change += f" ({figure_text(scaled, 'ece')} with temperature scaling)"
    before, after = figure_text(base, "accuracy"), figure_text(row, "accuracy")
    if before != after:  # A model that only guesses has a low ECE too.
        change += f", and the accuracy goes from {before} to {after}"
    if _beats(evaluation, row, TEMPERATURE):
        return f"{change}. That ECE beats temperature scaling beyond noise."
    if len(evaluation.rows) > 2 and not any(_beats(evaluation, other, TEMPERATURE) for other in evaluation.rows):
        return f"{change}. No other method beats temperature scaling's ECE by more than noise or a trifle."
    return f"{change}."


def featured(evaluation: Evaluation) -> Row:
    """The row that the finding is about: of those that beat the base model, a temperature unless it is beaten too."""
    rows = ranked(evaluation, "ece")
    better = [row for row in rows if _beats(evaluation, row, BASE_MODEL)]
    ahead = [row for row in better if _beats(evaluation, row, TEMPERATURE)]
    scaled = [row for row in better if row.model == TEMPERATURE]
    return (ahead or scaled or better or rows)[0]


def clean_sentences(evaluation: Evaluation) -> list[str]:
    """The sentences on the clean test set: its ECE, its NLL and the noise floor."""
    best = ranked(evaluation, "ece")[0]
    sentences = [_lowest_sentence(evaluation, "ece"), _lowest_sentence(evaluation, "nll")]
    change = best.versus.get(BASE_MODEL, {}).get("accuracy")
    if change and (change.high < 0 or (change.low > 0 and change.value > TRIFLE_POINTS)):
        direction = "costs" if change.value < 0 else "gains"
        sentences[0] += f" It {direction} {abs(change.value):.2f} points of accuracy against the base model."
    floors = [(row, row.noise_floor) for row in (evaluation.row(BASE_MODEL), best) if row and row.noise_floor]
    if floors:
        alike = [(row, floor) for row, floor in floors if row.mean("test", "ece") <= floor.high]
        row, floor = alike[0] if alike else floors[-1]
        sentence = f"A perfectly calibrated model would show an ECE of about {floor.value:.2f}%"
        sentence += f" on these {evaluation.images['test']:,} images"
        sentences.append(f"{sentence}, and {model_name(row)} cannot be told from one." if alike else f"{sentence}.")
    return sentences


def _lowest_sentence(evaluation: Evaluation, metric: str) -> str:
    """The sentence on the best row by a metric, and on its lead."""
    best, *others = ranked(evaluation, metric)
    rivals = [row for row in others if row.model in REFERENCES]
    if best.model in REFERENCES:
        rivals += [row for row in others if row.model not in REFERENCES][:1]
    comparisons = [
        f"{model_name(rival)} ({figure_text(rival, metric)}) is {_lead(evaluation, best, rival, metric)}"
        for rival in rivals
    ]
    lead = f" Its lead over {', and over '.join(comparisons)}." if comparisons else ""
    return f"The lowest test {METRICS[metric].title} is that of {model_name(best)}: {figure_text(best, metric)}.{lead}"


def shift_sentence(evaluation: Evaluation) -> str:
    """The sentence on shift. It names a method only if that leads both reference models by more than a trifle."""
    rows = sorted(evaluation.rows, key=lambda row: row.mean("shift", "ece"))
    best, plain = rows[0], next(row for row in rows if row.model in REFERENCES)
    figure = plain.mean("shift", "ece")
    if best is not plain and is_trifle(figure - best.mean("shift", "ece"), "ece", figure):
        return (
            f"Under {shift_name(evaluation)}, the ECE of {model_name(plain)} is {figure_text(plain, 'ece', 'shift')}, "
            "and no method lowers it by more than a trifle."
        )
    rivals = [row for row in evaluation.rows if row.model in REFERENCES and row is not best]
    against = " and ".join(f"{figure_text(row, 'ece', 'shift')} for {model_name(row)}" for row in rivals)
    lowest = f"the lowest ECE is that of {model_name(best)}: {figure_text(best, 'ece', 'shift')}"
    return f"Under {shift_name(evaluation)}, {lowest}" + (f", against {against}." if rivals else ".")


def served_ood_sentences(evaluation: Evaluation) -> list[str]:
    """The sentence on the OOD score that a run would be served with, if it was measured. The first row has it."""
    if not evaluation.rows[0].has("ood", f"auroc_{Neighbours.name}"):
        return []
    area, accepted = (evaluation.rows[0].mean("ood", f"{metric}_{Neighbours.name}") for metric in ("auroc", "fpr95"))
    return [
        f"A model that is served from this run rejects OOD images by {TITLES[Neighbours.name]}. On "
        f"{' and '.join(evaluation.ood_sets)} that has an AUROC of {area:.4f}, and it catches {1 - accepted:.1%} of "
        "them where it rejects 5% of the test images."
    ]


def ranked(evaluation: Evaluation, metric: str) -> list[Row]:
    """The rows, the best on the test set first."""
    return sorted(evaluation.rows, key=lambda row: METRICS[metric].badness(row.mean("test", metric)))


def figure_text(row: Row, metric: str, data: str = "test") -> str:
    return FORMS[metric].format(row.mean(data, metric))


def _beats(evaluation: Evaluation, row: Row, reference: str) -> bool:
    rival = evaluation.row(reference)
    return rival is not None and rival is not row and _lead(evaluation, row, rival, "ece") == BEYOND_NOISE


def _lead(evaluation: Evaluation, row: Row, rival: Row, metric: str) -> str:
    """A row's lead over a rival, in words.

    One of many methods leads by chance more often, so its interval is widened (Bonferroni).
    """
    difference, quantile = _difference(row, rival, metric), NormalDist().inv_cdf
    tried = 1 if row.model in REFERENCES else sum(other.model not in REFERENCES for other in evaluation.rows)
    if difference.value + (difference.high - difference.value) * quantile(LOW / tried) / quantile(LOW) >= 0:
        return "within noise"
    return "a trifle" if is_trifle(-difference.value, metric, rival.mean("test", metric)) else BEYOND_NOISE


def _difference(one: Row, other: Row, metric: str) -> Interval:
    """The paired difference of `one` less `other`. One of the two must be a reference model."""
    if other.model in one.versus:
        return one.versus[other.model][metric]
    reverse = other.versus[one.model][metric]
    return Interval(-reverse.value, -reverse.high, -reverse.low)


def is_trifle(gain: float, metric: str, rivals_figure: float) -> bool:
    """Whether a gain is too small to claim.

    Nearly equal models differ with hardly any noise, so an interval alone would find gains too small to print.
    """
    return gain <= (max(TRIFLE_SCORE, TRIFLE * rivals_figure) if metric == "nll" else TRIFLE_POINTS)
