"""Known predictions, and the ways in which people write them down."""

import csv
import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from helpers import run_tst
from scipy.special import softmax

NAMES = ["bird", "cat", "dog", "hot dog", "eel", "fox", "gnu", "hen", "ibis", "jay", "koi", "lynx"]


def draw(classes, rows=120, seed=0):
    """Logits, their probabilities, and the labels."""
    labels = np.arange(rows) % classes
    logits = (1.5 * np.random.default_rng(seed).normal(size=(rows, classes)) + 2.5 * np.eye(classes)[labels]).round(6)
    return logits, softmax(logits, 1), labels


def plain_figures(probs, labels):
    """Accuracy, ECE and NLL, with none of the product's code."""
    confidence, correct = probs.max(1), probs.argmax(1) == labels
    gaps = np.bincount(np.ceil(10 * confidence).astype(int), confidence - correct)
    return (
        100 * correct.mean(),
        100 * np.abs(gaps).sum() / len(labels),
        -np.log(probs[range(len(labels)), labels]).mean(),
    )


def scored(path, *flags):
    return json.loads(run_tst("score", path, "--json", *flags).stdout)


def named(pattern, classes, values):
    return {pattern.format(name): column for name, column in zip(classes, np.transpose(values), strict=True)}


def _rows(columns):
    return [list(columns), *zip(*(np.asarray(cells).tolist() for cells in columns.values()), strict=True)]


def write_table(path, columns, delimiter=",", encoding="utf-8", title="", decimal="."):
    """In the format that the path's extension names."""
    lists = {name: np.asarray(cells).tolist() for name, cells in columns.items()}
    if path.suffix == ".parquet":
        pq.write_table(pa.table(lists), path)
    elif path.suffix in (".jsonl", ".json"):
        records = pa.table(lists).to_pylist()
        path.write_text(json.dumps(records) if path.suffix == ".json" else "\n".join(map(json.dumps, records)))
    elif path.suffix == ".xlsx":
        import openpyxl

        book = openpyxl.Workbook()
        for row in [[title], *_rows(columns)]:
            book.active.append([str(cell) if isinstance(cell, list) else cell for cell in row])
        book.save(path)
    else:
        text = io.StringIO(title and f"{title}\n\n")
        text.seek(0, io.SEEK_END)
        rows = [
            [str(cell).replace(".", decimal) if type(cell) is float else cell for cell in row] for row in _rows(columns)
        ]
        csv.writer(text, delimiter=delimiter).writerows(rows)
        content = text.getvalue().encode(encoding)
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def _pick(random, *options):
    return options[random.integers(len(options))]


def _random_scores(random, logits, probs, names, labels_are_names):
    count = len(names)
    values, word = _pick(random, (logits, "logit"), (probs, "prob"), (np.log(probs), "score"))
    form = _pick(random, "named", "named", "numbered", "list", "both", "single", "guess")
    order = random.permutation(count)
    if form == "single" and count == 2:
        header = _pick(random, "p", "probability", "p_fold0", "score", f"p_{names[1]}" if labels_are_names else "p_1")
        return _pick(
            random,
            {header: probs[:, 1]},
            {"logit": logits @ [-1, 1]},
            {f"p_{names[0] if labels_are_names else 0}": probs[:, 0]},
        )
    if form == "guess":
        guess = np.array(names)[probs.argmax(1)] if labels_are_names else probs.argmax(1)
        return {
            _pick(random, "predicted", "pred", "y_pred"): guess,
            _pick(random, "confidence", "score", "prob"): probs.max(1),
        }
    if form == "list":
        return {_pick(random, f"{word}s", "output"): values}
    if form == "numbered":
        order = _pick(random, order, sorted(range(count), key=str))
        return named(_pick(random, "{}", "p{}", "p({})", word + "_{}", "class {}", "{}_score"), order, values[:, order])
    order = order if labels_are_names else np.arange(count)  # With numbers as labels, only the order says.
    ordered = [names[position] for position in order]
    if form == "both":
        return named("logit_{}", ordered, logits[:, order]) | named("prob_{}", ordered, probs[:, order])
    return named(_pick(random, "{}", "{}", "P({})", word + "_{}", "{} " + word), ordered, values[:, order])


def random_predictions(folder, seed):
    """A file in a random mix of forms, and its true figures."""
    random = np.random.default_rng(seed)
    count, rows = _pick(random, 2, 2, 3, 12), 96
    logits, probs, labels = draw(count, rows, seed)
    names, are_names = NAMES[:count], random.random() < 0.5
    written = np.array(names)[labels] if are_names else _pick(random, labels, labels * 1.0)
    columns = _random_scores(random, logits, probs, names, are_names)
    if not are_names and count == 2 and len(columns) == 1 and "p_0" not in columns and random.random() < 0.3:
        written = 2 * labels - 1
    elif not are_names and random.random() < 0.15:
        written = np.eye(count, dtype=int)[labels]
    truth = {_pick(random, "label", "True Label", "y_true", "target", "ground_truth", "species"): written}
    strays = {
        "path": [f"images/{row}.png" for row in range(rows)],
        "id": np.arange(rows),
        "seconds": random.uniform(0.5, 4, rows),
        "exposure": random.uniform(20, 80, rows),
        "glare": random.random(rows),
        "camera": random.integers(0, 4, rows),
        "weight": random.uniform(0.5, 3, rows),
        "note": ["fine"] * rows,
        "label": np.array(names)[probs.argmax(1)] if are_names else probs.argmax(1),
    }
    extras = [{name: cells} for name, cells in strays.items() if random.random() < 0.15 and name not in truth]
    parts = [truth, columns, *extras]
    table = {name: cells for position in random.permutation(len(parts)) for name, cells in parts[position].items()}
    suffix = _pick(random, ".csv", ".csv", ".csv", ".txt", ".csv.gz", ".parquet", ".jsonl", ".json", ".xlsx")
    delimiter, decimal = _pick(random, ",.", ",.", ";,", ";.", "\t.", "|.", " .")
    options = {
        "encoding": _pick(random, "utf-8", "utf-8-sig", "utf-16"),
        "title": _pick(random, "", "", "Run 3, final"),
    }
    path = write_table(folder / f"{seed}{suffix}", table, delimiter, decimal=decimal, **options)
    return path, plain_figures(probs, labels)
