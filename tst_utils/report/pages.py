"""The page of an evaluation, which a run, a calibration and a score fill with topics, and the topics that recur."""

from collections.abc import Sequence

import numpy as np
import yaml

from tst_utils.config.names import printable
from tst_utils.decisions.thresholds import Thresholds, threshold_text
from tst_utils.evaluation.monitor import MISTAKES, Example, LabelledSums
from tst_utils.evaluation.results import Evaluation, Row, TrainingCurves
from tst_utils.metrics.intervals import share_interval
from tst_utils.registry import TEMPERATURE
from tst_utils.report.figures import RELIABILITY_KEY, before_and_after, evaluation_figures
from tst_utils.report.html import Page, Section, Topic
from tst_utils.report.tables import (
    FEW_IMAGES,
    Cell,
    Number,
    Table,
    detail_tables,
    evidence_tables,
    headline_tables,
    rate_cell,
)
from tst_utils.report.verdict import clean_sentences, featured, finding, ranked, served_ood_sentences, shift_sentence

SHOWN_CLASSES = 10
METRICS_KEY = (
    "ECE, the expected calibration error, is the mean gap between confidence and accuracy. "
    "NLL and Brier score the whole probabilities. An OOD image is out of distribution: of none of the classes. AUROC "
    "runs from 0.5 by chance to 1, and FPR95 is the share of OOD images that pass where 95% of test images do. For "
    'ECE, NLL, Brier and FPR95, lower is better. "Beyond noise" means that a paired 95% interval excludes 0.'
)
WITH_MCE = f"{METRICS_KEY} MCE is the largest gap of any bin."


def evaluation_page(
    evaluation: Evaluation,
    answers: dict[str, list[str]],
    topics: list[Topic],
    after: Row,
    *,
    facts: dict[str, str] | None = None,
    tables: Sequence[Table] = (),
    chosen: str | None = None,
    curves: Sequence[TrainingCurves] = (),
    tested: str = "test images",
) -> Page:
    """A page that opens with the answers, beside the reliability of the first row and of `after`.

    `tables` lead the folded tables, and in the others the row with the label `chosen` is marked.
    """
    section = evaluation_section(evaluation, topics, curves)
    section.tables = [*tables, *(table.marking(chosen, "chosen") if chosen else table for table in section.tables)]
    return Page(
        f"Calibration of {evaluation.title}",
        evaluation.warnings,
        answers,
        [section],
        WITH_MCE if after.has("test", "mce") else METRICS_KEY,
        charts=before_and_after(evaluation.rows[0], after),
        caption=f"On {evaluation.images['test']:,} {tested}. {RELIABILITY_KEY}",
        facts=facts or {},
    )


def evaluation_section(evaluation: Evaluation, topics: list[Topic], curves: Sequence[TrainingCurves] = ()) -> Section:
    """The topics, and folded below them the evaluation's other tables, its figures and its settings."""
    shown = {table.name for topic in topics for table in topic.tables}
    tables = [*headline_tables(evaluation), *evidence_tables(evaluation), *detail_tables(evaluation)]
    section = Section(
        topics=topics,
        tables=[table for table in tables if table.name not in shown],
        figures=evaluation_figures(evaluation, curves),
        descriptions=evaluation.descriptions,
    )
    models = {row.model: row.settings for row in evaluation.rows if row.settings}
    if settings := ({"models": models} if models else {}) | evaluation.settings:
        section.settings = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=None)
    return section


def run_page(evaluation: Evaluation, curves: Sequence[TrainingCurves]) -> Page:
    answers = {"The finding": [finding(evaluation)], "The evidence": clean_sentences(evaluation)}
    scaled = evaluation.row(TEMPERATURE)
    facts = {"Fitted temperature": f"{scaled.settings['temperature']:.4f}"} if scaled else {}
    topics = run_topics(evaluation)
    return evaluation_page(evaluation, answers, topics, featured(evaluation), facts=facts, curves=curves)


def run_topics(evaluation: Evaluation) -> list[Topic]:
    """The models side by side, then shift and OOD if either was measured."""
    best = ranked(evaluation, "ece")[0]
    test, *shift_and_ood = headline_tables(evaluation)
    topics = [Topic("The models side by side", tables=[test.marking(best.label, "lowest ECE")])]
    if shift_and_ood:
        topic = Topic("Shift and OOD", served_ood_sentences(evaluation), tables=shift_and_ood)
        if evaluation.shift:
            topic.sentences.append(shift_sentence(evaluation))
            topic.charts = before_and_after(evaluation.rows[0], featured(evaluation), "shift")
            topic.caption = "The same models as above, on the shifted images."
        topics.append(topic)
    return topics


# The topics that a calibration's page and a check's share.


def classes_topic(sums: LabelledSums, classes: Sequence[str], thresholds: Thresholds) -> Topic:
    """Each class's figures: the lowest accuracy first, of equals the larger class, and those without images last."""
    accuracy = np.where(sums.images > 0, sums.right / np.maximum(sums.images, 1), np.inf)
    order = np.lexsort((-sums.images, accuracy)).tolist()
    cells = [_class_row(sums, label, thresholds) for label in order]
    rows = [[classes[label], *of_class.values()] for label, of_class in zip(order, cells, strict=True)]
    note = "Accuracy is of a class's own images, and answers are those that name the class. Brackets are 95% intervals."
    table = Table("classes", "Classes, worst first", ["Class", *cells[0]], rows, [note])
    worst, overall = order[0], sums.right.sum() / sums.images.sum()
    sentences = [
        f"The lowest accuracy is that of {classes[worst]}: {accuracy[worst]:.1%}, against {overall:.1%} overall."
    ]
    if np.median(sums.images[sums.images > 0]) < FEW_IMAGES:
        sentences.append(f"Most classes have fewer than {FEW_IMAGES} images here, so their order is largely chance.")
    if not (thresholds.promise.is_empty or thresholds.promise.per_class):
        sentences.append("The promise is for all classes together, so a single class may miss it. See --per-class.")
    return Topic(table.title, sentences, tables=[table], most_rows=SHOWN_CLASSES)


def _class_row(sums: LabelledSums, label: int, thresholds: Thresholds) -> dict[str, Cell]:
    images, answered = sums.images[label], sums.answered[label]
    cells: dict[str, Cell] = {
        "Accuracy": rate_cell(share_interval(sums.right[label], images)),
        "Images": Number(int(images), 0),
        "Answers": Number(int(answered), 0),
        "Wrong answers": rate_cell(share_interval(sums.wrong[label], answered)),
    }
    if thresholds.promise.coverage:
        cells["Coverage"] = rate_cell(share_interval(sums.covered[label], images))
    if isinstance(thresholds.abstain_below, list):
        cells["Answers from"] = threshold_text(thresholds.abstain_below[label])
    return cells


def mistakes_topic(mistakes: Sequence[Example]) -> Topic:
    title = "The most confident mistakes"
    if not mistakes:
        return Topic(title, ["The model made no mistake on these images."])
    rows = [[str(example.truth), *_answer_cells(example), printable(example.name)] for example in mistakes]
    table = Table("mistakes", title, ["Labelled", "Predicted", "Confidence", "Decision", "Image"], rows)
    return _examples_topic("The surest first. Some may be mistakes in the labels.", mistakes, table)


def unusual_topic(unusual: Sequence[Example]) -> Topic:
    rows = [[printable(example.name), *_answer_cells(example)] for example in unusual]
    table = Table("unusual", "The most unusual images", ["Image", "Label", "Confidence", "Decision"], rows)
    order = "confident" if unusual[0].prediction.ood_score is None else "familiar"
    return _examples_topic(f"The least {order} first.", unusual, table)


def _examples_topic(sentence: str, examples: Sequence[Example], table: Table) -> Topic:
    """A topic of pictures with the table folded away or, for predictions, of the table's first rows."""
    pictures = [example for example in examples if example.pixels is not None]
    return Topic(table.title, [sentence], pictures=pictures, tables=[table], most_rows=0 if pictures else MISTAKES)


def _answer_cells(example: Example) -> list[Cell]:
    answer = example.prediction
    return [answer.label, Number(answer.confidence, 4, unit="share"), answer.decision]
