"""How the candidates of a calibration fared, as a table and sentences."""

from tst_utils.calibrators.selection import CVResult, Standing
from tst_utils.commands.calibrate.chosen import Choice
from tst_utils.metrics.intervals import Gain
from tst_utils.metrics.outcomes import Outcomes
from tst_utils.registry import TEMPERATURE
from tst_utils.report.tables import Cell, Number, Table

MIRRORED = "Every row averages an image's logits with its mirror image's."


def _table(name: str, title: str, standings: list[Standing], chosen: str, notes: list[str]) -> Table:
    rows: list[list[Cell]] = []
    for standing in standings:
        fate = f"stopped: 1 seed, {standing.stopped_after} epochs" if standing.stopped_after else ""
        figures = Number(standing.images, 0), Number(standing.nll, 4)
        gain = Number(standing.gain.value, 4, signed=True), Number(standing.gain.noise, 4)
        rows.append([standing.name, "chosen" if standing.name == chosen else fate, *figures, standing.rival, *gain])
    return Table(name, title, ["Candidate", "Choice", "Images", "NLL", "Rival", "Gain", "Noise"], rows, notes)


def choice_tables(choice: Choice) -> list[Table]:
    """The heads have their own, since they are judged on fewer images."""
    contest, chosen = choice.contest, choice.name
    notes = [
        "To replace its rival, a candidate must gain more NLL than noise could (one-sided 95%). The best such wins.",
    ]
    if TEMPERATURE in contest.fitted:
        notes.append("A temperature alone needs no such proof, unless its gain is a trifle.")
    if chosen not in contest.fitted:
        notes.append(f"None of these is served: {chosen} was asked for.")
    tables = [_table("choice", "The choice, on calibration images outside each fit", contest.standings, chosen, notes)]
    if contest.of_heads:
        title = "The heads against the best of those, on images that no head learnt from"
        tables.append(_table("choice-of-heads", title, contest.of_heads, chosen, []))
    return tables


def choice_text(choice: Choice) -> str:
    return "\n\n".join(table.text() for table in choice_tables(choice))


def race_sentences(contest: CVResult) -> list[str]:
    if not (stopped := [standing for standing in contest.of_heads if standing.stopped_after]):
        return []
    names, rival = ", ".join(standing.name for standing in stopped), stopped[0].rival
    return [f"Stopped early, with one seed, as out of reach of {rival}: {names}. --full-heads trains them in full."]


def mirror_sentence(mirrored: Outcomes, as_given: Outcomes) -> str:
    """Of the base model on the test images."""
    before, after = (100 * outcomes.correct.mean() for outcomes in (as_given, mirrored))
    sentence = f"{MIRRORED} That takes the base model's accuracy from {before:.2f}% to {after:.2f}%"
    if len(mirrored.correct) > 1 and Gain.of(mirrored.correct, over=as_given.correct).is_beyond_noise:
        return f"{sentence}, so left and right seem to matter here: drop --mirror."
    return f"{sentence}."
