"""The commands that calibrate, serve and score. Imports wait until a command runs."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from tst_utils.cli.printing import show, tab_separated
from tst_utils.cli.startup import new_runtime, start_runtime, tune_torch
from tst_utils.config.job_settings import (
    CacheConfig,
    CalibrateConfig,
    ExportConfig,
    FeaturesConfig,
    PredictConfig,
    ScoreConfig,
)
from tst_utils.config.names import check_trained_model, locate_dataset, printable
from tst_utils.system.console import say, size_on_disk, speaks

if TYPE_CHECKING:
    from tst_utils.jobs.calibrate.flow import Calibrated

OOD_WORDS = {True: "ood", False: "in-distribution", None: "ood-unknown"}


def _calibrate_images(config: CalibrateConfig) -> "Calibrated":
    model = str(config.model)
    locate_dataset(str(config.data))
    check_trained_model(model)
    runtime = start_runtime()
    from tst_utils.jobs.calibrate.from_images import calibrate_images
    from tst_utils.jobs.subject import Subject

    return calibrate_images(config, lambda: Subject.named(model, config.trust, runtime), runtime)


def calibrate(config: CalibrateConfig) -> None:
    if config.predictions is None:
        result = _calibrate_images(config)
    elif speaks():  # Under a launcher, one process does it.
        from tst_utils.jobs.calibrate.from_predictions import calibrate_predictions

        result = calibrate_predictions(config)
    else:
        return
    from tst_utils.report.tabulation import headline_tables

    tables = (table.text() for table in headline_tables(result.evaluation))
    show(
        result.choice,
        *tables,
        "\n".join(result.sentences),
        f"Model: {config.out}\nReport: {config.out / 'report.html'}",
    )


def predict(config: PredictConfig) -> None:
    from tst_utils.jobs.predict import answer_images, answer_rows
    from tst_utils.serving.decider_files import takes_predictions

    if takes_predictions(config.folder):
        answers = answer_rows(config)
    else:
        tune_torch(repeatable=True)
        answers = answer_images(config, new_runtime)
    if not config.json:
        say("path\tlabel\tconfidence\taccept or abstain\tin-distribution or ood")
    for path, answer in answers:
        if config.json:
            show(json.dumps({"path": path, **vars(answer)}))
        else:
            verdicts = "abstain" if answer.abstain else "accept", OOD_WORDS[answer.ood]
            show(tab_separated(path, answer.label, f"{answer.confidence:.4f}", *verdicts))


def features(config: FeaturesConfig) -> None:
    runtime = start_runtime()
    from tst_utils.jobs.features import write_features

    shapes = write_features(config, runtime)
    show(f"Wrote {config.out}: {', '.join(f'{name} {shape}' for name, shape in shapes.items())}.")


def export(config: ExportConfig) -> None:
    tune_torch()
    from tst_utils.jobs.export import export_model

    for line in export_model(config, new_runtime):
        show(line)


def score(config: ScoreConfig) -> None:
    from tst_utils.data.prediction_files import read_predictions
    from tst_utils.jobs.score import score_predictions, write_score_report
    from tst_utils.report.tabulation import evidence_tables, headline_tables
    from tst_utils.storage.ownership import SCORE, check_owner, default_score_folder

    out = config.out or (None if config.json else default_score_folder(config.predictions))
    if out:
        check_owner(out, SCORE)
    given = read_predictions(config.predictions, config.kind)
    result, evaluation = score_predictions(given, config.bins, printable(config.predictions.stem))
    for note in evaluation.notes:
        say(note)
    if out:
        write_score_report(out, result, evaluation, config.predictions)
    if config.json:
        show(json.dumps(asdict(result)))
    else:
        show(
            *(table.text() for table in headline_tables(evaluation) + evidence_tables(evaluation)),
            f"Report: {out}/report.html",
        )


def cache(config: CacheConfig) -> None:
    from tst_utils.storage.cache import KINDS, cache_root, entries, prune

    root = cache_root(config.cache_dir)
    most = None if config.max_gb is None else config.max_gb * 1e9
    removed = prune(root, most, None if config.unused_days is None else config.unused_days * 86400)
    present = entries(root)
    groups = {kind: [entry for entry in present if entry.path.parent.name == kind] for kind in KINDS}
    groups["total"] = present
    if removed:
        groups["removed"] = removed
    lines = []
    for name, group in groups.items():
        size = size_on_disk(sum(entry.size for entry in group))
        lines.append(f"{name:<10}{size:>10}  in {len(group)} entries")
    show("\n".join([str(root), *lines]))
