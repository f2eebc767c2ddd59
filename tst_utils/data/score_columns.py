"""Which columns of a table hold the predictions. A choice that neither names nor values settle is refused."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tst_utils.console import warn
from tst_utils.data.class_columns import (
    Family,
    are_numbers,
    class_key,
    named_families,
    numbered_classes,
    numbered_families,
)
from tst_utils.data.columns import Column, names_of
from tst_utils.data.predictions import ABOUT_ONE, LEAST_SUM_TOLERANCE, SURELY_PROBABILITIES, sums_to
from tst_utils.data.vocabulary import (
    CONFIDENCE_WORDS,
    COUNTER_WORDS,
    FILLER_WORDS,
    GUESS_COLUMNS,
    LOGIT_WORDS,
    NOT_A_CLASS,
    PATH_COLUMNS,
    PROBABILITY_WORDS,
    SCORE_WORDS,
    SUMMARY_WORDS,
    words_of,
)
from tst_utils.errors import TstError, some
from tst_utils.metrics.outcomes import log_softmax

SAMPLE_ROWS = 2000
SPREAD_RATIO = 4
MOSTLY = 0.9
SAME_PROBABILITY = 0.011  # Two decimal places.
REMEDY = "Name the predictions with --score-columns"


@dataclass(frozen=True)
class Group:
    """Columns that could be the predictions."""

    name: str
    """As --score-columns takes it."""
    columns: list[Column]
    doubtful: list[Column]
    """Those of them that no label vouches for."""
    names_classes: bool = False

    @property
    def is_named_as_scores(self) -> bool:
        return bool(SCORE_WORDS.intersection(words_of(self.name))) or self.name.lower() in GUESS_COLUMNS

    @property
    def is_one_hot(self) -> bool:
        return bool(np.isin(_sample(self.columns), (0, 1)).all())


def _sample(columns: Sequence[Column]) -> np.ndarray:
    """Rows from all over the table, which may be sorted."""
    step = -(-len(columns[0]) // SAMPLE_ROWS)
    parts = [np.full(len(column), np.nan) if column.numbers is None else column.numbers for column in columns]
    return np.column_stack([part[::step].reshape(len(part[::step]), -1) for part in parts]).astype(np.float64)


def _finite(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values, posinf=0, neginf=0).clip(-1e30, 1e30)


def _distance_from_probabilities(values: np.ndarray) -> float:
    """How far a usual row's sum is from 1, or from 100. Infinite where rounding cannot explain it."""
    values = values[np.isfinite(values).all(1)]
    if values.shape[1] > 1 and len(values) and np.mean(values.min(1) >= 0) > 0.5:
        for total in (1, 100):
            if sums_to(values, total).mean() > 0.5:
                return float(np.abs(values.sum(1) / total - 1).mean()) + 1e-7
    return np.inf


def _is_other_measure(column: Column) -> bool:
    return column.key in NOT_A_CLASS or column.key.endswith(("_id", "_index", "_idx"))


def _is_summary(column: Column) -> bool:
    """As `logit_max` is of the other logits."""
    words = set(words_of(column.name))
    return bool(words & SUMMARY_WORDS and words & SCORE_WORDS)


def _summing_to_one(group: Group) -> list[Column] | None:
    """All of the group, or all but some doubtful ones, if those are probabilities."""
    values = _sample(group.columns)
    doubtful = np.array([column in group.doubtful for column in group.columns])
    named = doubtful & np.array([_is_other_measure(column) for column in group.columns])
    unfit = doubtful & ((values < 0) | (values > ABOUT_ONE) | np.isnan(values)).any(0)
    whole = doubtful & (values == values.round()).all(0)
    options = [np.zeros_like(named), named, named | unfit, named | unfit | whole, whole, doubtful]
    # The one more column that makes the sums too large by just its own values.
    finite = _finite(values)
    for left_out in options[1:4]:
        excess = finite[:, ~left_out].sum(1, keepdims=True) - 1
        misfit = np.where(doubtful & ~left_out, np.abs(finite - excess).mean(0), np.inf)
        options.append(left_out | (doubtful & (misfit == misfit.min())))
    distances = [_distance_from_probabilities(values[:, ~left_out]) for left_out in options]
    if min(distances) == np.inf:
        return None
    left_out = next(out for out, distance in zip(options, distances, strict=True) if distance <= 3 * min(distances))
    return [column for column, out in zip(group.columns, left_out, strict=True) if not out]


def _unlike_logits(columns: Sequence[Column]) -> np.ndarray:
    """For each column, whether it stands out from the others as a duration or a count does from logits."""
    values = _finite(_sample(columns))
    whole = (values == values.round()).all(0)
    unlike = whole & (whole.mean() <= 0.5) & (not whole.all())
    if len(values) < SURELY_PROBABILITIES:
        return unlike
    negative, spread = (values < 0).mean(0), values.std(0)
    unlike |= (negative == 0) & (np.median(negative) > 0.1)
    unlike |= (spread < np.median(spread) / SPREAD_RATIO) & (negative < 1)  # An unused class has a low, flat logit.
    return unlike | (spread > SPREAD_RATIO * np.median(spread))


def _often_the_top(columns: Sequence[Column]) -> np.ndarray:
    """More often than an average class, which a class without an example is not."""
    values = np.nan_to_num(_sample(columns))
    wins = np.bincount(values.argmax(1), minlength=len(columns))
    return (wins >= SURELY_PROBABILITIES / 2) & (wins > wins.mean()) & (len(columns) < 20)


def _without_strays(group: Group, source: str, needed: int) -> list[Column]:
    """A column of other numbers would pass for one more class, and spoil every figure."""
    if not group.doubtful:
        return group.columns
    if probabilities := _summing_to_one(group):
        return probabilities
    measures = [column for column in group.doubtful if _is_other_measure(column) or _is_summary(column)]
    columns = [column for column in group.columns if column not in measures]
    doubtful = np.array([column in group.doubtful for column in columns])
    if len(columns) <= needed or not doubtful.any():
        return columns
    unseen = np.arange(len(columns)) >= needed if doubtful.all() else doubtful
    odd = (_unlike_logits(columns) & doubtful) | (_often_the_top(columns) & unseen)
    if strays := list(itertools.compress(columns, odd)):
        raise TstError(
            f"The column {names_of(strays)} of {source} does not look like a class's predictions. "
            f"{REMEDY}, from: {names_of(columns, 12)}."
        )
    names = names_of(list(itertools.compress(columns, unseen)))
    warn(f"No row has the label of {names}, which counts as a class. If it is none: {REMEDY.lower()}.")
    return columns


def _family_group(family: Family, columns: Sequence[Column], keys: Collection[str]) -> Group:
    members = [columns[position] for position in family.classes]
    is_numbered = are_numbers(family.classes.values())
    doubtful = [columns[at] for at, key in family.classes.items() if key not in keys and not is_numbered]
    counts_classes = family.words <= FILLER_WORDS and "0" in family.classes.values()
    names_classes = counts_classes if is_numbered else len(doubtful) < len(members)
    return Group(f"{family.prefix}*{family.suffix}", members, doubtful, names_classes)


def _family_groups(columns: Sequence[Column], keys: Collection[str], needed: int) -> list[Group]:
    """By the classes' names, else by numbers, else by a word such as `prob` in front of other names."""
    headers = [column.name for column in columns]
    families = [] if are_numbers(keys) else named_families(headers, keys)
    families = families or [family for family in numbered_families(headers) if len(family.classes) >= needed]
    if not families:
        frames = {(f"{word}{mark}", "") for header in headers for word in words_of(header)[:1] for mark in "_.( "}
        frames |= {("", f"{mark}{word}") for header in headers for word in words_of(header)[-1:] for mark in "_. "}
        families = [Family(*frame, _framed(headers, *frame)) for frame in sorted(frames)]
        families = [family for family in families if family.words <= SCORE_WORDS and len(family.classes) >= needed]
        keys = ()
    taken = {position for family in families if family.prefix or family.suffix for position in family.classes}
    for family in families:
        if not (family.prefix or family.suffix):  # Bare names, which every other header would pass for.
            for position in [at for at in taken if at in family.classes and family.classes[at] not in keys]:
                del family.classes[position]
    return [_family_group(family, columns, keys) for family in families]


def _framed(headers: Sequence[str], prefix: str, suffix: str) -> dict[int, str]:
    if not SCORE_WORDS.intersection(words_of(prefix + suffix)):
        return {}
    keys = {position: header.lower() for position, header in enumerate(headers) if not _counts_runs(header)}
    return {position: key for position, key in keys.items() if key.startswith(prefix) and key.endswith(suffix)}


def _counts_runs(header: str) -> bool:
    """As `p_fold0` and `score seed 2` do."""
    return any(word in COUNTER_WORDS and after.isdecimal() for word, after in itertools.pairwise(words_of(header)))


def _probabilities(columns: Sequence[Column]) -> np.ndarray:
    values = np.nan_to_num(_sample(columns), neginf=-1e30).clip(-1e30, 1e30)
    if values.shape[1] == 1:
        is_share = values.min() >= 0 and values.max() <= ABOUT_ONE
        values = np.hstack([1 - values if is_share else 0 * values, values])
    if _distance_from_probabilities(values) < np.inf:
        return values / values.sum(1, keepdims=True).clip(1e-12)
    return np.exp(log_softmax(values))


def _agree(one: Sequence[Column], other: Sequence[Column]) -> bool:
    """Whatever the order of their columns, as logits and their own probabilities do."""
    ours, theirs = np.sort(_probabilities(one)), np.sort(_probabilities(other))
    return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=0, atol=SAME_PROBABILITY)


def _one_of(groups: list[Group], source: str, needed: int) -> list[Column]:
    groups = [group for group in groups if not group.is_one_hot] or groups
    groups = [group for group in groups if group.is_named_as_scores] or list(filter(_is_evident, groups)) or groups
    readings = [_without_strays(group, source, needed) for group in groups]
    if all(_agree(readings[0], other) for other in readings[1:]):
        return max(readings, key=lambda columns: _distance_from_probabilities(_sample(columns)))  # Logits lose less.
    names = some([f"'{group.name}'" for group in groups], 6)
    raise TstError(f"{source} has predictions that differ: {names}. Choose with --score-columns.")


def _give_the_guess(columns: Sequence[Column], guess: Column) -> bool:
    """Whether the largest of them tells which class was guessed."""
    tops = np.column_stack([_finite(column.numbers) for column in columns if column.numbers is not None]).argmax(1)
    likeliest: Counter[int] = Counter()
    for (top, _), count in Counter(zip(tops, guess.texts, strict=False)).items():
        likeliest[top] = max(likeliest[top], count)
    return likeliest.total() >= MOSTLY * len(tops)


def _has_a_scores_name(column: Column) -> bool:
    if column.key in (*GUESS_COLUMNS, "confidence"):
        return column.has_fractions
    return not _is_other_measure(column) and not (SCORE_WORDS | CONFIDENCE_WORDS).isdisjoint(words_of(column.name))


def _named_as_scores(columns: list[Column], guess: Column | None, needed: int) -> list[Column]:
    """Beside a column for each class, a `confidence` or a `pred` only repeats them."""
    plain, named = [c for c in columns if not _is_other_measure(c)], list(filter(_has_a_scores_name, columns))
    has_each_class = len(plain) >= needed and (guess is None or _give_the_guess(plain, guess))
    return [] if has_each_class and not set(named) & set(plain) else named


def _one_for_each_class(columns: list[Column], guess: Column | None, needed: int) -> list[Column]:
    """Where the count fits, a few classes may have names such as `target` or `P`."""
    columns = [column for column in columns if column.has_fractions]
    named = [column for column in columns if _is_other_measure(column) or _has_a_scores_name(column)]
    fits = len(columns) == needed > 2 * len(named) > 0 and not _unlike_logits(columns).any()
    return columns if fits and (guess is None or _give_the_guess(columns, guess)) else []


def _could_be_classes(scores: Sequence[Column], needed: int) -> bool:
    """As `score cat` and `score dog` could, unlike `score` and `prob`."""
    names = [column.name for column in scores]
    return len(names) == needed and all(len(words_of(name)) > 1 and not _counts_runs(name) for name in names)


def _of_loose_columns(columns: list[Column], guess: Column | None, source: str, needed: int) -> list[Column]:
    """No header names a class, so the columns are the classes in their order, or one column is the second of two."""
    if probabilities := _summing_to_one(Group("", columns, columns)):
        return probabilities
    if classes := _one_for_each_class(columns, guess, needed):
        return classes
    scores = _named_as_scores(columns, guess, needed)
    if scores and all(_agree(scores[:1], [other]) for other in scores[1:]):
        return [max(scores, key=lambda column: np.ptp(_finite(_sample([column]))))]  # The logit, or else a class's.
    if scores and not _could_be_classes(scores, needed):
        raise TstError(f"Each of {names_of(scores)} in {source} could be the predictions. Choose with --score-columns.")
    plain = [column for column in columns if not _is_other_measure(column)]
    if not plain:
        raise TstError(f"{source} has no column of predictions beside its labels. {REMEDY}.")
    if len(plain) == needed and _differ_in_kind(plain):
        raise TstError(f"The columns {names_of(plain)} of {source} are not of one kind. {REMEDY}.")
    return _without_strays(Group("", plain, plain), source, needed)


def _differ_in_kind(columns: Sequence[Column]) -> bool:
    if len(columns) > 2:
        return len({column.is_whole for column in columns}) > 1
    values = _finite(_sample(columns))
    if values.std(0).all() and np.corrcoef(values.T)[0, 1] < -MOSTLY:  # Two logits mirror each other.
        return False
    in_unit_range = ((values >= 0) & (values <= ABOUT_ONE)).all(0)
    return bool(_unlike_logits(columns).any() or (len(values) >= SURELY_PROBABILITIES and np.sum(in_unit_range) == 1))


def _is_numeric(column: Column) -> bool:
    return column.numbers is not None and column.numbers.size > 0 and np.isnan(column.numbers).mean() <= 0.5


def _is_evident(group: Group) -> bool:
    """Unlike features, boxes or PC1 and PC2, which have only their shape in common with predictions."""
    are_probabilities = _distance_from_probabilities(_sample(group.columns)) < np.inf
    return group.is_named_as_scores or group.names_classes or are_probabilities


def _evident_beside(groups: list[Group], vectors: list[Column], guess: Column | None, needed: int) -> list[Column]:
    """The columns outside the groups, if it is they that hold the predictions."""
    grouped = {column for group in groups for column in group.columns}
    others = [column for column in vectors if column not in grouped]
    if len({len(column) for column in others}) != 1 or any(map(_is_evident, groups)):
        return []
    if _summing_to_one(Group("", others, others)):
        return others
    named = list(filter(_has_a_scores_name, others)) if guess or needed == 2 else []
    for column, group in itertools.product(named, groups):
        given, top = _probabilities([column]).max(1), _probabilities(group.columns).max(1)
        if len(given) == len(top) and np.allclose(given, np.maximum(top, 1 - top), 0, SAME_PROBABILITY):
            return []  # It only repeats the group's confidence.
    return named


def find_scores(source: str, columns: Sequence[Column], classes: Collection[str], guess: Column | None) -> list[Column]:
    """`classes` are the labels that occur, or a calibrator's classes."""
    keys = {class_key(name) for name in classes}
    numbered = are_numbers(keys) and min(map(int, keys)) == 0
    needed = max(2, min(max(map(int, keys)) + 1, len(columns)) if numbered else 0, len(keys) * (not numbered))
    numeric = [column for column in columns if _is_numeric(column) or class_key(column.name) in keys]
    matrices = [column for column in numeric if column.width > 1]
    vectors = [column for column in numeric if column not in matrices]
    groups = [
        Group(column.name, [column], [])
        for column in matrices
        if not COUNTER_WORDS.intersection(words_of(column.name)) or SCORE_WORDS.intersection(words_of(column.name))
    ]
    if len({len(column) for column in vectors}) == 1:
        families = _family_groups(vectors, keys, needed)
        # Names of classes may look like a family, as type1 and type2 do beside normal.
        are_parts = families and not groups and all(len(group.columns) < len(vectors) for group in families)
        whole = _summing_to_one(Group("", vectors, vectors)) if are_parts else None
        if whole and all(set(group.columns) < set(whole) for group in families):
            return whole
        groups += families
    if not all(column.is_whole for column in vectors):  # Then marks of 0 and 1 are labels.
        groups = [group for group in groups if group.is_named_as_scores or not group.is_one_hot]
    if groups and (others := _evident_beside(groups, vectors, guess, needed)):
        return _of_loose_columns(others, guess, source, needed)
    if groups:
        return _one_of(groups, source, needed)
    if len({len(column) for column in vectors}) != 1:
        raise TstError(f"{source} has no predictions that go with its labels, among: {names_of(columns) or 'nothing'}.")
    return _of_loose_columns(vectors, guess, source, needed)


# Predictions that list each row's classes by rank, as timm's --topk writes them, put back in the classes' order.


RANK_WORDS = frozenset({"top", "topk", "rank", "ranked", "index", "indices", "idx"})
CLASS_WORDS = RANK_WORDS | {"class", "classes", "label", "labels", "name", "names", "pred", "preds", "id", "ids"}
QUOTED = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)["]""")


@dataclass(frozen=True)
class Ranks:
    scores: list[Column]
    taken: list[Column]
    """The scores, and the columns that give their classes."""
    columns: list[Column]
    """In their place: a score for each class, or with too few ranks for that, the guess and its confidence."""
    class_list: Column | None
    is_whole: bool


def _lists(columns: Sequence[Column]) -> list[list[Column]]:
    """All that could hold a list for each row: a column alone, or those whose names differ in a number."""
    families: dict[str, dict[int, Column]] = {}
    for column in columns:
        if column.width == 1 and (found := re.fullmatch(r"(\D*)(\d{1,9})(\D*)", column.name)):
            families.setdefault(f"{found[1]}*{found[3]}", {})[int(found[2])] = column
    numbered = [[family[rank] for rank in sorted(family)] for family in families.values() if len(family) > 1]
    alone = [[column] for column in columns if column.width > 1 or (column.numbers is None and len(column))]
    return numbered + alone


def _are_falling_scores(columns: Sequence[Column]) -> bool:
    numbers = [column.numbers for column in columns if column.numbers is not None and len(column) == len(columns[0])]
    if len(numbers) < len(columns) or numbers[0].ndim > 2 or len(columns[0]) == 0:
        return False
    parts = (np.column_stack([part[:rows] for part in numbers]) for rows in (20, None))
    is_named = bool((SCORE_WORDS | CONFIDENCE_WORDS) & set(words_of(columns[0].name)))
    falls = not any(np.any(values[:, :-1] < values[:, 1:]) for values in parts)
    return falls and (is_named or any(column.has_fractions for column in columns))


def _classes_in(columns: Sequence[Column], shape: tuple[int, int]) -> np.ndarray | None:
    """Of (rows, ranks), if that is what they hold. One-hot labels of two classes only look so."""
    words = set(words_of(columns[0].name))
    if (
        not words & CLASS_WORDS
        or words & {"true", "target", "gt"}
        or any(len(column) != shape[0] for column in columns)
    ):
        return None
    if all(column.is_whole for column in columns):
        classes = np.column_stack([np.asarray(column.numbers) for column in columns]).astype(np.int64)
        is_telling = len(classes) >= SURELY_PROBABILITIES and np.any(classes != classes[0])
        if classes.max() <= 1 and not (words & RANK_WORDS or is_telling):
            return None
    elif any(column.has_fractions for column in columns):
        return None
    elif len(columns) > 1:
        classes = np.column_stack([column.texts for column in columns])
    else:
        rows = [
            ["".join(name) for name in QUOTED.findall(cell)] if isinstance(cell, str) else cell
            for cell in columns[0].values()
        ]
        if not all(isinstance(row, list) and len(row) == shape[1] for row in rows):
            return None
        classes = np.array(rows, str)
    if classes.shape != shape:
        return None
    ordered = np.sort(classes)
    return None if np.mean((ordered[:, 1:] == ordered[:, :-1]).any(1)) > 0.5 else classes


def _top_one(columns: Sequence[Column]) -> Ranks | None:
    """timm's `filename, index, prob`. Row numbers would come before the file's name, or count on."""
    keys = [column.key for column in columns]
    if keys[1:] not in (["index", "prob"], ["index", "label", "prob"]) or keys[0] not in PATH_COLUMNS:
        return None
    index, score = columns[1], columns[-1]
    if index.numbers is None or not index.is_whole or score.width > 1 or np.all(np.diff(index.numbers.ravel()) == 1):
        return None
    if (distinct := len(set(index.texts))) == len(index) >= SURELY_PROBABILITIES:  # The numbers of shuffled rows.
        return None
    # A label that follows from the index is its name. Any other is the true class.
    spelt = [column for column in columns[1:-1] if len(set(zip(index.texts, column.texts, strict=True))) == distinct]
    guesses = [replace(column, name="the first rank") for column in spelt]
    return Ranks([score], [*spelt, score], [*guesses, score], None, False)


def find_ranks(columns: Sequence[Column], chosen: Collection[Column], source: str) -> Ranks | None:
    """Among the `chosen` columns, if --score-columns has chosen any."""
    lists = _lists(columns)
    for scores in filter(_are_falling_scores, lists):
        shape = len(scores[0]), sum(column.width for column in scores)
        if chosen and not set(scores) & set(chosen):
            continue
        named = [(other, _classes_in(other, shape)) for other in lists if other is not scores]
        if found := [(other, classes) for other, classes in named if classes is not None]:
            taken = [*scores, *(column for other, _ in found for column in other)]
            return _undone(scores, taken, [classes for _, classes in found], source)
    return _top_one(columns)


def _undone(scores: list[Column], taken: list[Column], classes: list[np.ndarray], source: str) -> Ranks:
    """`classes` may be there both as numbers and as names."""
    values, place = np.column_stack([column.checked_numbers() for column in scores]), scores[0].place
    classes.sort(key=lambda spelt: spelt.dtype.kind != "i")
    order = classes[0].argsort(1)
    ordered = np.take_along_axis(classes[0], order, 1)
    if len(twice := np.flatnonzero((ordered[:, 1:] == ordered[:, :-1]).any(1) & (classes[0].dtype.kind == "i"))):
        raise scores[0].error(twice[0], "a class has two ranks")
    names = np.take_along_axis(classes[-1], order, 1)[0].astype(str)
    if np.all(ordered == ordered[0]) and (not are_numbers(ordered[0].astype(str)) or _count_on(ordered[0])):
        name = re.sub(r"\d+", "*", scores[0].name) if len(scores) > 1 else scores[0].name
        class_list = None if tuple(names) == numbered_classes(len(names)) else Column("classes", names, place)
        return Ranks(scores, taken, [Column(name, np.take_along_axis(values, order, 1), place)], class_list, True)
    words, sums = set(words_of(scores[0].name)), values.sum(1)
    total = 100 if words & (PROBABILITY_WORDS | CONFIDENCE_WORDS) and np.median(sums) > 2 else 1
    if words & LOGIT_WORDS or values.min() < 0 or sums.max() > total * (1 + values.shape[1] * LEAST_SUM_TOLERANCE):
        raise TstError(
            f"{source} has only the top {values.shape[1]} classes, and {names_of(scores)} are no probabilities, so "
            "they give no confidence. Save probabilities, or every class."
        )
    guesses = [Column("the first rank", spelt[:, 0], place) for spelt in classes]
    return Ranks(scores, taken, [*guesses, Column(scores[0].name, values[:, 0] / total, place)], None, False)


def _count_on(numbers: np.ndarray) -> bool:
    return sorted(map(int, numbers)) in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))
