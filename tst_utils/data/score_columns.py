"""Which columns of a table hold the predictions. A choice that neither names nor values settle is refused.

The candidates are arrays, and columns whose headers follow a pattern, such as `p_cat` and `p_dog`. The other columns
are loose. Throughout, `classes` is the least number of classes.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tst_utils.console import warn
from tst_utils.data.class_columns import HeaderPattern, are_numbers, class_key, named_patterns, numbered_patterns
from tst_utils.data.columns import Column, Table, names_of
from tst_utils.data.probabilities import ABOUT_ONE, ENOUGH_ROWS, bounded, sums_to
from tst_utils.data.vocabulary import (
    CONFIDENCE_WORDS,
    COUNTER_WORDS,
    FILLER_WORDS,
    GUESS_COLUMNS,
    NOT_A_CLASS,
    SCORE_WORDS,
    SUMMARY_WORDS,
    has_word,
    words_of,
)
from tst_utils.errors import TstError, some
from tst_utils.metrics.outcomes import log_softmax

SAMPLE_ROWS = 2000
SPREAD_RATIO = 4  # One class's logits spread hardly so much more or less than another's.
MOSTLY = 0.9
SAME_PROBABILITY = 0.011  # Two decimal places.
REMEDY = "Name the predictions with --score-columns"


def find_scores(table: Table, keys: Collection[str], guess: Column | None) -> list[Column]:
    """The columns with the predictions. `keys` are those of the labels that occur, or of a calibrator's classes."""
    source, count_from_zero = table.name, are_numbers(keys) and min(map(int, keys)) == 0
    classes = max(2, min(max(map(int, keys)) + 1, len(table.columns)) if count_from_zero else len(keys))
    numeric = [column for column in table.columns if _is_numeric(column) or class_key(column.name) in keys]
    arrays = [_Candidate(c.name, [c]) for c in numeric if c.width > 1 and not _is_named_as_features(c)]
    singles = [column for column in numeric if column.width <= 1]
    are_all_whole = all(column.is_whole for column in singles)
    singles = singles if len(set(map(len, singles))) == 1 else []  # Arrays of several lengths are no table.
    candidates = arrays + _candidates_by_pattern(singles, keys, classes)

    # First: probabilities of which any pattern is only a part, as type1 and type2 are beside normal.
    if not arrays and all(len(candidate.columns) < len(singles) for candidate in candidates):
        found = _summing_to_one(singles, singles)
        if found and all(set(candidate.columns) < set(found) for candidate in candidates):
            return found

    # Second: a convincing candidate. Beside other numbers, columns of 0 and 1 are labels.
    candidates = [c for c in candidates if c.is_named_as_scores or are_all_whole or not c.is_one_hot]
    if any(candidate.is_convincing for candidate in candidates):
        return _likeliest(candidates, source, classes)

    # Third: loose columns that are probabilities, or one for each class.
    in_candidates = {column for candidate in candidates for column in candidate.columns}
    loose = [column for column in singles if column not in in_candidates]
    if found := _summing_to_one(loose, loose) or ([] if candidates else _one_for_each_class(loose, guess, classes)):
        return found

    # Fourth: a single column such as `score`, unless it only repeats what a column for each class says.
    scores = list(filter(_is_named_as_score, loose))
    plain = [column for column in loose if not _is_named_as_other_measure(column)]
    if candidates:
        is_repeat = any(_is_confidence_of(c.columns, score) for c in candidates for score in scores)
        if not scores or is_repeat or not (guess or classes == 2):
            return _likeliest(candidates, source, classes)
    elif len(plain) >= classes and set(scores).isdisjoint(plain) and _give_the_guess(plain, guess):
        scores = []
    if len(scores) == classes and all(len(words_of(c.name)) > 1 and not _counts_runs(c.name) for c in scores):
        plain = scores if candidates else plain  # `score cat` and `score dog` are classes, unlike `score` and `prob`.
    elif scores:
        scores.sort(key=lambda score: -np.ptp(bounded(_sample([score]))))  # A logit first, if there is one.
        return _one_of([[score] for score in scores], [score.name for score in scores], source)

    # Last: all the loose columns, in the order of the classes.
    if not plain:
        raise TstError(f"{source} has no predictions among: {names_of(table.columns) or 'nothing'}. {REMEDY}.")
    if len(plain) == classes and _differ_in_kind(plain):
        raise TstError(f"The columns {names_of(plain)} of {source} are not of one kind. {REMEDY}.")
    return _without_strays(plain, plain, source, classes)


def _is_numeric(column: Column) -> bool:
    return column.numbers is not None and column.numbers.size > 0 and np.isnan(column.numbers).mean() <= 0.5


@dataclass(frozen=True)
class _Candidate:
    """An array, or the columns of one pattern."""

    name: str
    """As --score-columns takes it."""
    columns: list[Column]
    unconfirmed: Sequence[Column] = ()
    """Those of its columns that no label shows to be a class."""
    names_classes: bool = False

    @property
    def is_named_as_scores(self) -> bool:
        return has_word(self.name, SCORE_WORDS) or self.name.lower() in GUESS_COLUMNS

    @property
    def is_one_hot(self) -> bool:
        return bool(np.isin(_sample(self.columns), (0, 1)).all())

    @property
    def is_convincing(self) -> bool:
        """Whether it has more than its shape in common with predictions, unlike features, boxes or PC1 and PC2."""
        are_probabilities = _distance_from_probabilities(_sample(self.columns)) < np.inf
        return self.is_named_as_scores or self.names_classes or are_probabilities


def _candidates_by_pattern(columns: Sequence[Column], keys: Collection[str], classes: int) -> list[_Candidate]:
    """The columns whose headers differ in a class's name, or else in a number, or else share a word such as `prob`."""
    headers = [column.name for column in columns]
    patterns = [] if are_numbers(keys) else named_patterns(headers, keys)
    patterns = patterns or [pattern for pattern in numbered_patterns(headers) if len(pattern.classes) >= classes]
    if not patterns:
        patterns, keys = [pattern for pattern in _score_word_patterns(headers) if len(pattern.classes) >= classes], ()
    in_other_patterns = {at for pattern in patterns if pattern.prefix or pattern.suffix for at in pattern.classes}
    candidates = []
    for pattern in patterns:
        if not (pattern.prefix or pattern.suffix):  # Every header would pass for a bare name.
            own = {at: key for at, key in pattern.classes.items() if key in keys or at not in in_other_patterns}
            pattern = replace(pattern, classes=own)
        name, members = f"{pattern.prefix}*{pattern.suffix}", [columns[at] for at in pattern.classes]
        if are_numbers(pattern.classes.values()):
            counts_classes = pattern.words <= FILLER_WORDS and "0" in pattern.classes.values()
            candidates.append(_Candidate(name, members, names_classes=counts_classes))
        else:
            unconfirmed = [columns[at] for at, key in pattern.classes.items() if key not in keys]
            candidates.append(_Candidate(name, members, unconfirmed, names_classes=len(unconfirmed) < len(members)))
    return candidates


def _score_word_patterns(headers: Sequence[str]) -> list[HeaderPattern]:
    """The patterns of headers that start or end with one word such as `prob`, whatever their other words."""
    first = {word for header in headers for word in words_of(header)[:1] if word in SCORE_WORDS}
    last = {word for header in headers for word in words_of(header)[-1:] if word in SCORE_WORDS}
    affixes = [(word + mark, "") for word in first for mark in "_.( "]
    affixes += [("", mark + word) for word in last for mark in "_. "]
    keys = {position: header.lower() for position, header in enumerate(headers) if not _counts_runs(header)}
    return [
        HeaderPattern(prefix, suffix, {at: k for at, k in keys.items() if k.startswith(prefix) and k.endswith(suffix)})
        for prefix, suffix in sorted(affixes)
    ]


def _likeliest(candidates: list[_Candidate], source: str, classes: int) -> list[Column]:
    """The columns of the candidate that is most like predictions."""
    candidates = [candidate for candidate in candidates if not candidate.is_one_hot] or candidates
    named = [candidate for candidate in candidates if candidate.is_named_as_scores]
    candidates = named or [candidate for candidate in candidates if candidate.is_convincing] or candidates
    options = [_without_strays(candidate.columns, candidate.unconfirmed, source, classes) for candidate in candidates]
    return _one_of(options, [candidate.name for candidate in candidates], source)


def _one_of(options: list[list[Column]], names: list[str], source: str) -> list[Column]:
    """One of several equally likely options, which must give the same probabilities. Logits win: they lose less."""
    if not all(_agree(options[0], other) for other in options[1:]):
        quoted = some([f"'{name}'" for name in names], 6)
        raise TstError(f"{source} has predictions that differ: {quoted}. Choose with --score-columns.")
    return max(options, key=lambda columns: _distance_from_probabilities(_sample(columns)))


# Loose columns, whose headers name no class.


def _one_for_each_class(columns: list[Column], guess: Column | None, classes: int) -> list[Column]:
    """The columns with fractions, if their count fits although a few have names such as `target` or `P`."""
    columns = [column for column in columns if column.has_fractions]
    oddly_named = [column for column in columns if _is_named_as_other_measure(column) or _is_named_as_score(column)]
    fits = len(columns) == classes > 2 * len(oddly_named) > 0 and not _unlike_logits(columns).any()
    return columns if fits and _give_the_guess(columns, guess) else []


def _give_the_guess(columns: Sequence[Column], guess: Column | None) -> bool:
    """Whether the largest of these columns tells which class was guessed, if any was."""
    if guess is None:
        return True
    tops = np.column_stack([bounded(column.numbers) for column in columns if column.numbers is not None]).argmax(1)
    with_usual_guess: Counter[int] = Counter()
    for (top, _), count in Counter(zip(tops, guess.texts, strict=False)).items():
        with_usual_guess[top] = max(with_usual_guess[top], count)
    return with_usual_guess.total() >= MOSTLY * len(tops)


def _differ_in_kind(columns: Sequence[Column]) -> bool:
    if len(columns) > 2:
        return len({column.is_whole for column in columns}) > 1
    values = bounded(_sample(columns))
    if values.std(0).all() and np.corrcoef(values.T)[0, 1] < -MOSTLY:  # Two logits mirror each other.
        return False
    in_unit_range = ((values >= 0) & (values <= ABOUT_ONE)).all(0)
    return bool(_unlike_logits(columns).any() or (len(values) >= ENOUGH_ROWS and np.sum(in_unit_range) == 1))


# Stray columns of other numbers, which would pass for one more class and spoil every figure.


def _without_strays(columns: list[Column], unconfirmed: Sequence[Column], source: str, classes: int) -> list[Column]:
    """The columns without those that their sums or names show to be no class. One that only looks odd is refused."""
    if not unconfirmed:
        return columns
    if probabilities := _summing_to_one(columns, unconfirmed):
        return probabilities
    measures = [column for column in unconfirmed if _is_named_as_other_measure(column) or _is_named_as_summary(column)]
    columns = [column for column in columns if column not in measures]
    is_unconfirmed = np.array([column in unconfirmed for column in columns])
    if len(columns) <= classes or not is_unconfirmed.any():
        return columns
    has_no_label = np.arange(len(columns)) >= classes if is_unconfirmed.all() else is_unconfirmed
    is_odd = (_unlike_logits(columns) & is_unconfirmed) | (_often_the_top(columns) & has_no_label)
    if strays := list(itertools.compress(columns, is_odd)):
        raise TstError(
            f"The column {names_of(strays)} of {source} does not look like a class's predictions. "
            f"{REMEDY}, from: {names_of(columns, 12)}."
        )
    names = names_of(list(itertools.compress(columns, has_no_label)))
    warn(f"No row has the label of {names}, which counts as a class. If it is none: {REMEDY.lower()}.")
    return columns


def _summing_to_one(columns: Sequence[Column], optional: Sequence[Column]) -> list[Column]:
    """All of the columns, or all but some `optional` ones, if those are probabilities. Else nothing."""
    if len(columns) < 2:
        return []
    values = _sample(columns)
    finite, is_optional = bounded(values), np.array([column in optional for column in columns])
    by_name = is_optional & np.array([_is_named_as_other_measure(column) for column in columns])
    by_range = is_optional & ((values < 0) | (values > ABOUT_ONE) | np.isnan(values)).any(0)
    whole = is_optional & (values == values.round()).all(0)
    suspects = [by_name, by_name | by_range, by_name | by_range | whole]
    omissions = [np.zeros_like(by_name), *suspects, whole, is_optional]
    for omitted in suspects:  # And with each, the one more column whose values are what the sums have too much.
        excess = finite[:, ~omitted].sum(1, keepdims=True) - 1
        misfit = np.where(is_optional & ~omitted, np.abs(finite - excess).mean(0), np.inf)
        omissions.append(omitted | (is_optional & (misfit == misfit.min())))
    distances = np.array([_distance_from_probabilities(values[:, ~omitted]) for omitted in omissions])
    if distances.min() == np.inf:
        return []
    first_good = np.argmax(distances <= 3 * distances.min())
    return list(itertools.compress(columns, ~omissions[first_good]))


def _unlike_logits(columns: Sequence[Column]) -> np.ndarray:
    """Whether each column stands out from the others, as a duration or a count does from logits."""
    values = bounded(_sample(columns))
    whole = (values == values.round()).all(0)
    unlike = whole & (whole.mean() <= 0.5)
    if len(values) < ENOUGH_ROWS:
        return unlike
    negative, spread = (values < 0).mean(0), values.std(0)
    unlike |= (negative == 0) & (np.median(negative) > 0.1)
    unlike |= (spread < np.median(spread) / SPREAD_RATIO) & (negative < 1)  # An unused class has a low, flat logit.
    return unlike | (spread > SPREAD_RATIO * np.median(spread))


def _often_the_top(columns: Sequence[Column]) -> np.ndarray:
    """Whether each column is the largest more often than the average one, as a class without an example is not."""
    wins = np.bincount(np.nan_to_num(_sample(columns)).argmax(1), minlength=len(columns))
    return (wins >= ENOUGH_ROWS / 2) & (wins > wins.mean()) & (len(columns) < 20)


# What a column's name says.


def _is_named_as_score(column: Column) -> bool:
    if column.key in (*GUESS_COLUMNS, "confidence"):
        return column.has_fractions
    return not _is_named_as_other_measure(column) and has_word(column.name, SCORE_WORDS | CONFIDENCE_WORDS)


def _is_named_as_other_measure(column: Column) -> bool:
    return column.key in NOT_A_CLASS or column.key.endswith(("_id", "_index", "_idx"))


def _is_named_as_summary(column: Column) -> bool:
    """Whether it sums up the scores, as `logit_max` does."""
    return has_word(column.name, SUMMARY_WORDS) and has_word(column.name, SCORE_WORDS)


def _is_named_as_features(array: Column) -> bool:
    return has_word(array.name, COUNTER_WORDS) and not has_word(array.name, SCORE_WORDS)


def _counts_runs(header: str) -> bool:
    """Whether its number counts something else than classes, as in `p_fold0` and `score seed 2`."""
    return any(word in COUNTER_WORDS and after.isdecimal() for word, after in itertools.pairwise(words_of(header)))


# What the values say.


def _sample(columns: Sequence[Column]) -> np.ndarray:
    """The numbers of rows from all over the table, which may be sorted."""
    step = -(-len(columns[0]) // SAMPLE_ROWS)
    parts = [np.full(len(column), np.nan) if column.numbers is None else column.numbers for column in columns]
    return np.column_stack([part[::step].reshape(len(part[::step]), -1) for part in parts]).astype(np.float64)


def _distance_from_probabilities(values: np.ndarray) -> float:
    """How far a usual row's sum is from 1, or from 100. Infinite where rounding cannot explain it."""
    values = values[np.isfinite(values).all(1)]
    if values.shape[1] > 1 and len(values) and np.mean(values.min(1) >= 0) > 0.5:
        for total in (1, 100):
            if sums_to(values, total).mean() > 0.5:
                return float(np.abs(values.sum(1) / total - 1).mean()) + 1e-7
    return np.inf


def _probabilities(columns: Sequence[Column]) -> np.ndarray:
    """The probabilities that a sample of the rows would have, if these columns were the predictions."""
    values = np.nan_to_num(_sample(columns), neginf=-1e30).clip(-1e30, 1e30)
    if values.shape[1] == 1:
        is_probability = values.min() >= 0 and values.max() <= ABOUT_ONE
        values = np.hstack([1 - values if is_probability else 0 * values, values])
    if _distance_from_probabilities(values) < np.inf:
        return values / values.sum(1, keepdims=True).clip(1e-12)
    return np.exp(log_softmax(values))


def _is_confidence_of(columns: Sequence[Column], score: Column) -> bool:
    """Whether a single column only repeats the largest of the probabilities that these columns give."""
    given, top = _probabilities([score]).max(1), _probabilities(columns).max(1)
    return len(given) == len(top) and np.allclose(given, np.maximum(top, 1 - top), 0, SAME_PROBABILITY)


def _agree(one: Sequence[Column], other: Sequence[Column]) -> bool:
    """Whether two sets of columns give the same probabilities in any order, as logits and their softmax do."""
    ours, theirs = np.sort(_probabilities(one)), np.sort(_probabilities(other))
    return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=0, atol=SAME_PROBABILITY)
