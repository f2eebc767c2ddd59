"""Several bases side by side: each over its seeds, with paired tests. All of it follows from stored evaluations."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from tst_utils.config.names import format_seeds, row_name, split_row_name
from tst_utils.errors import unknown_name
from tst_utils.evaluation.results import COMPARED, Evaluation, Result, Row
from tst_utils.metrics.intervals import Interval
from tst_utils.metrics.scores import METRICS, TRIFLE_POINTS, TRIFLE_SCORE
from tst_utils.metrics.significance import LEVEL, Estimate, holm, image_noise, seed_noise
from tst_utils.registry import BASE_MODEL, CALIBRATORS, DEEP_ENSEMBLE, TEMPERATURE

Column = tuple[str, str]
"""A set of images and a metric, such as ("shift", "ece")."""


@dataclass(frozen=True)
class SeededBase:
    """Runs that differ only in their seed."""

    name: str
    of_seeds: Mapping[int, Evaluation]
    ensemble: Evaluation | None = None

    @property
    def first(self) -> Evaluation:
        return next(iter(self.of_seeds.values()))

    @cached_property
    def pooled(self) -> Evaluation:
        """An evaluation whose seeds are the base's. Each of its values is a mean over a head's own seeds."""
        by_label: dict[str, dict[int, Row]] = {}
        for seed, evaluation in self.of_seeds.items():
            for row in evaluation.rows:
                by_label.setdefault(row.label, {})[seed] = row
        rows = [*map(_pooled_row, by_label.values()), *(self.ensemble.rows if self.ensemble else ())]
        return replace(self.first, title=self.name, rows=rows)

    @property
    def summary(self) -> Evaluation:
        """The pooled evaluation or, of a single run, its own, which keeps the seeds of its heads apart."""
        return self.pooled if len(self.of_seeds) > 1 else self.first

    def missing_heads(self) -> list[str]:
        lacking = {row.model: sorted({*self.of_seeds} - {*row.seeds}) for row in self.pooled.rows}
        return [
            f"{model} is missing on seeds {format_seeds(seeds)}, so its row has fewer, and it has no deep ensemble."
            for model, seeds in lacking.items()
            if seeds and split_row_name(model)[1] != DEEP_ENSEMBLE
        ]

    def results(self) -> Iterator[tuple[Any, ...]]:
        """Its lines of results.csv."""
        return ((self.name, *result) for result in self.summary.results())


def results_of(bases: Sequence[SeededBase]) -> list[tuple[Any, ...]]:
    return [("base", *Result._fields), *(line for base in bases for line in base.results())]


def warnings_of(bases: Sequence[SeededBase]) -> list[str]:
    """Each warning once, after the names of its bases unless all have it."""
    names_of: dict[str, list[str]] = {}
    for base in bases:
        lines = [line for own in base.of_seeds.values() for line in own.warnings]
        for warning in dict.fromkeys(lines + base.missing_heads()):
            names_of.setdefault(warning, []).append(base.name)
    return [line if len(names) == len(bases) else f"{', '.join(names)}: {line}" for line, names in names_of.items()]


def _pooled_row(of_seeds: Mapping[int, Row]) -> Row:
    rows = list(of_seeds.values())
    figures = {
        data: {metric: [row.mean(data, metric) for row in rows] for metric in by_metric}
        for data, by_metric in rows[0].figures.items()
        if all(data in row.figures for row in rows)
    }
    if len(rows) == 1:
        return replace(rows[0], seeds=list(of_seeds), figures=figures)
    averaged = ("reliability", "severity_ece", "roc", "left_out")
    means = {name: _mean([getattr(row, name) for row in rows]) for name in averaged}
    thinnest = min(row.images_behind_mce for row in rows)
    first = rows[0]
    return Row(
        first.model, first.mc_samples, list(of_seeds), first.settings, figures, **means, images_behind_mce=thinnest
    )


def _mean(parts: list[Any]) -> Any:
    """The mean of lists of numbers, or of nested dictionaries of such, over the keys that all have."""
    if isinstance(parts[0], dict):
        return {key: _mean([part[key] for part in parts]) for key in parts[0] if all(key in part for part in parts)}
    return np.mean(parts, 0).tolist() if all(parts) else []


def model_names(calibrators: Iterable[str], heads: Iterable[str]) -> list[str]:
    """The models that a reference may name, which are known before any is evaluated."""
    labels = [*map(CALIBRATORS.label, calibrators), DEEP_ENSEMBLE]
    of_heads = [row for head in heads for row in (head, *(row_name(head, label) for label in labels))]
    return list(dict.fromkeys([BASE_MODEL, TEMPERATURE, *labels, *of_heads]))


class Reference(NamedTuple):
    """What each row is tested against. A part that is None is the row's own."""

    base: str | None
    model: str | None

    @classmethod
    def parse(cls, text: str | None, bases: Sequence[str], models: Collection[str]) -> Self:
        """From BASE, MODEL or BASE/MODEL. By default the first base, or the temperature where there is no other."""
        if text is None:
            return cls(bases[0], None) if len(bases) > 1 else cls(None, TEMPERATURE)
        base, slash, model = text.partition("/")
        if slash and base in bases and model in models:
            return cls(base, model)
        if text in bases or text in models:
            return cls(text, None) if text in bases else cls(None, text)
        rows = [f"{base if base in bases else bases[0]}/{model}" for model in models]
        raise unknown_name("reference", text, rows if slash else [*bases, *models])


@dataclass(frozen=True, eq=False)
class ComparedRow:
    """One base with one calibrator."""

    base: str
    row: Row
    members: Row
    """The row whose seeds show this one's noise: itself, or the members of an ensemble."""

    def interval(self, column: Column) -> Interval | None:
        """The 95% interval over images."""
        data, metric = column
        if data == "test":
            return self.row.intervals.get(metric)
        if not (left_out := self.row.left_out.get(data, {}).get(metric)):
            return None
        found = Estimate(self.row.mean(*column), [image_noise(left_out)]).interval
        most = np.inf if metric == "nll" else 100 if METRICS[metric].unit == "percent" else 1
        return Interval(found.value, max(found.low, 0), min(found.high, most))

    def minus(self, other: "ComparedRow", column: Column) -> Estimate | None:
        """The difference, paired by image and, where both have the same seeds, by seed. None without two seeds each."""
        data, metric = column
        blocks = [own.row.left_out.get(data, {}).get(metric, []) for own in (self, other)]
        if not 0 < len(blocks[0]) == len(blocks[1]) or min(len(self.members.seeds), len(other.members.seeds)) < 2:
            return None
        ours, theirs = (np.array(own.members.figures[data][metric]) for own in (self, other))
        is_paired = self.row.seeds == other.row.seeds == self.members.seeds
        noises = [seed_noise(ours - theirs)] if is_paired else [seed_noise(ours), seed_noise(theirs)]
        noises.append(image_noise(np.subtract(blocks[0], blocks[1])))
        return Estimate(self.gap(other, column), noises)

    def gap(self, other: "ComparedRow", column: Column) -> float:
        """This figure less the other's. Below what a table shows it is 0, since rounding has hardly any noise."""
        gap = self.row.mean(*column) - other.row.mean(*column)
        return gap if abs(gap) >= 10 ** -METRICS[column[1]].digits / 2 else 0.0


def _is_real(difference: Estimate, p_value: float, column: Column) -> bool:
    """Whether a difference is beyond noise, and more than a trifle."""
    trifle = TRIFLE_POINTS if METRICS[column[1]].unit == "percent" else TRIFLE_SCORE
    return p_value < LEVEL and abs(difference.value) > trifle


class Test(NamedTuple):
    """A row less its reference."""

    difference: Interval
    p_value: float
    """Corrected for the number of tests within one calibrator and column."""
    verdict: str
    """better, worse, or empty for noise or a trifle."""


class Comparison:
    """Bases that were evaluated on the same images."""

    def __init__(self, bases: Sequence[SeededBase], reference: Reference) -> None:
        self.bases, self.reference = bases, reference
        self.rows = [ComparedRow(base.name, row, _members(base, row)) for base in bases for row in base.pooled.rows]
        self.unshared = [data for data in ("shift", "ood") if len({_sets_of(base, data) for base in bases}) > 1]
        """The kinds of images that differ between the bases, since --limit cuts them too. They get no column."""
        columns = [(data, metric) for data in COMPARED if data not in self.unshared for metric in COMPARED[data]]
        self.columns = [column for column in columns if all(own.row.has(*column) for own in self.rows)]

    def reference_of(self, compared: ComparedRow) -> ComparedRow | None:
        base, model = self.reference.base or compared.base, self.reference.model or compared.row.model
        found = [own for own in self.rows if (own.base, own.row.model) == (base, model)]
        found = [own for own in found if own.row.mc_samples == compared.row.mc_samples] or found
        return found[-1] if found and found[-1] is not compared else None

    @cached_property
    def tests(self) -> dict[tuple[ComparedRow, Column], Test]:
        families: dict[tuple[str, Column], dict[ComparedRow, Estimate]] = {}
        for compared in self.rows:
            other = self.reference_of(compared)
            for column in self.columns:
                if other and (difference := compared.minus(other, column)):
                    families.setdefault((compared.row.label, column), {})[compared] = difference
        tests = {}
        for (_, column), family in families.items():
            corrected = holm([difference.p_value for difference in family.values()])
            for (compared, difference), p_value in zip(family.items(), corrected, strict=True):
                verdict = "better" if METRICS[column[1]].badness(difference.value) < 0 else "worse"
                verdict = verdict if _is_real(difference, p_value, column) else ""
                tests[compared, column] = Test(difference.interval, p_value, verdict)
        return tests

    def leader(self, column: Column) -> ComparedRow:
        return min(self.rows, key=lambda own: METRICS[column[1]].badness(own.row.mean(*column)))

    def _leaders(self, column: Column) -> list[ComparedRow]:
        """The leader, with the rows of its base that share its figure, as a temperature shares the accuracy."""
        leader = self.leader(column)
        return [own for own in self.rows if own.base == leader.base and not own.gap(leader, column)]

    def rivals(self, column: Column) -> list[ComparedRow]:
        """The other rows that the leader is not shown to beat."""
        leader, leaders = self.leader(column), self._leaders(column)
        leads = {own: leader.minus(own, column) for own in self.rows if own not in leaders}
        return [own for own, lead in leads.items() if not (lead and _is_real(lead, lead.p_value, column))]

    def best(self, column: Column) -> list[ComparedRow]:
        """The leaders, if they beat every other row. All those tests must pass, so none is corrected."""
        leaders = self._leaders(column)
        return [] if self.rivals(column) or len(leaders) == len(self.rows) else leaders


def _sets_of(base: SeededBase, kind: str) -> frozenset[tuple[str, int]]:
    return frozenset((data, size) for data, size in base.first.images.items() if data.startswith(f"{kind}/"))


def _members(base: SeededBase, row: Row) -> Row:
    """An ensemble is trained once. It is taken to vary between seeds as the mean of its members does."""
    head, calibrator = split_row_name(row.model)
    members = base.pooled.row(head or BASE_MODEL, row.mc_samples)
    return members if members and calibrator == DEEP_ENSEMBLE else row
