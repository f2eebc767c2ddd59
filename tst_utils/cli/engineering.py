"""The commands that calibrate, serve and score. Imports wait until a command runs."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tst_utils.cli.startup import launched_processes, start_runtime, tune_torch
from tst_utils.config.commands import (
    CacheConfig,
    CalibrateConfig,
    CheckConfig,
    ExportConfig,
    FeaturesConfig,
    PredictConfig,
    ScoreConfig,
    ServingOptions,
)
from tst_utils.config.inputs import PredictionSettings
from tst_utils.config.names import check_trained_model, locate_dataset, printable
from tst_utils.console import reader_left, say, show, size_on_disk, speaks, tab_separated
from tst_utils.errors import AnswersNothing, CheckFailed

if TYPE_CHECKING:
    from tst_utils.commands.calibrate.flow import Calibrated
    from tst_utils.commands.predict import Answered
    from tst_utils.serving.served import Served
    from tst_utils.serving.shipped import Shipped

OOD_WORDS = {True: "ood", False: "in-distribution", None: "ood-unknown"}
PRINTED_ROWS = 21


def calibrate_images(config: CalibrateConfig) -> "Calibrated":
    model = str(config.model)
    locate_dataset(str(config.data))
    check_trained_model(model)
    runtime = start_runtime()
    from tst_utils.commands.calibrate import from_images
    from tst_utils.commands.load import LoadedModel

    return from_images.calibrate_images(config, lambda: LoadedModel.of(config, runtime), runtime)


def calibrate(config: CalibrateConfig) -> None:
    if config.predictions is None:
        result = calibrate_images(config)
    elif speaks():  # Under a launcher, one process does it.
        from tst_utils.commands.calibrate.from_predictions import calibrate_predictions

        result = calibrate_predictions(config)
    else:
        return
    from tst_utils.report.tables import headline_tables

    tables = (table.text() for table in headline_tables(result.evaluation))
    show(
        "\n".join(result.sentences),
        result.choice,
        *tables,
        f"Model: {config.out}\nReport: {config.out / 'report.html'}",
    )
    if result.is_unproved:
        raise AnswersNothing


def _teller(output: Path | None) -> Callable[[str], None]:
    """What prints the lines about a file. They keep out of standard output where the file itself goes there."""
    from tst_utils.storage.files import standard_stream

    return say if output and standard_stream(output) == 1 else show


def _print_answers(answers: "Answered", as_json: bool, needs_reader: bool) -> None:
    if not as_json:
        say("path\tlabel\tconfidence\taccept or abstain\tin-distribution or ood")
    decisions: Counter[str] = Counter()
    for path, answer in answers:
        decisions[answer.decision] += 1
        if as_json:
            show(json.dumps({"path": path, **vars(answer)}))
        else:
            verdicts = "accept" if answer.decision == "answer" else "abstain", OOD_WORDS[answer.ood]
            show(tab_separated(path, answer.label, f"{answer.confidence:.4f}", *verdicts))
        if needs_reader and reader_left():
            raise BrokenPipeError
    if decisions and not as_json:
        say(f"Decisions: {', '.join(f'{name} {count:,}' for name, count in sorted(decisions.items()))}.")


def _open_images_model(config: PredictConfig | CheckConfig, options: ServingOptions) -> "Served":
    from tst_utils.commands.open_folder import open_served
    from tst_utils.serving.onnx import OnnxNetwork

    start = partial(start_runtime, repeatable=True, cpu=config.device == "cpu")
    served = open_served(config.folder, options, config.trust, start, config.device, cores=1)
    if not isinstance(served.network, OnnxNetwork):
        tune_torch(repeatable=True)
    return served


def predict(config: PredictConfig, needs_reader: bool = True) -> None:
    from tst_utils.commands.predict import answer_images, answer_rows, check_csv, csv_rows
    from tst_utils.data.pixels import report_damaged
    from tst_utils.serving.model_record import takes_predictions
    from tst_utils.storage.files import write_csv

    check_csv(config)
    problems: list[str] = []
    if takes_predictions(config.folder):
        answers = answer_rows(config)
    else:
        answers = answer_images(config, partial(_open_images_model, config, config), launched_processes(), problems)
    if config.csv and speaks():
        write_csv(config.csv, csv_rows(answers))
        _teller(config.csv)(f"Wrote {config.csv}.")
    else:  # Under a launcher, the other processes print nothing.
        _print_answers(answers, config.json, needs_reader)
    report_damaged(problems, config.skip_damaged)


def model_to_check(config: CheckConfig) -> "Shipped":
    from tst_utils.serving.fitted_calibrator import ServedLogits
    from tst_utils.serving.model_record import takes_predictions

    if takes_predictions(config.folder):
        return ServedLogits.open(config.folder, config.trust)
    locate_dataset(config.data)
    return _open_images_model(config, ServingOptions(data_dir=config.data_dir, cache_dir=config.cache_dir))


def check(config: CheckConfig) -> None:
    model = model_to_check(config)
    if not speaks():  # Under a launcher, one process does it.
        return
    from tst_utils.commands.check.checkup import check_model, write_reweighted
    from tst_utils.report.check_page import check_sentences, check_tables

    findings = check_model(model, config)
    adjusted = write_reweighted(findings, config) if config.reweight else None
    if config.json:
        show(json.dumps(findings.to_dict()))
    else:
        tables = (table.head(PRINTED_ROWS).text() for table in check_tables(findings))
        show("\n".join(check_sentences(findings)), *tables, f"Report: {config.out}/report.html" if config.out else "")
    if config.fail_on_drift and findings.fails:
        raise CheckFailed
    if adjusted and adjusted.thresholds.answers_nothing:
        raise AnswersNothing


def features(config: FeaturesConfig) -> None:
    runtime = start_runtime()
    from tst_utils.commands.features import write_features

    shapes = write_features(config, runtime)
    _teller(config.out)(f"Wrote {config.out}: {', '.join(f'{name} {shape}' for name, shape in shapes.items())}.")


def export(config: ExportConfig) -> None:
    from tst_utils.commands.export import export_calibrator, export_model
    from tst_utils.serving.model_record import takes_predictions

    lines = export_calibrator(config) if takes_predictions(config.folder) else export_model(config, start_runtime)
    for line in lines:
        _teller(config.onnx)(line)


def score(config: ScoreConfig) -> None:
    from tst_utils.commands.score import score_predictions, score_sentences, write_score_report
    from tst_utils.data.prediction_files import read_predictions
    from tst_utils.report.tables import evidence_tables, headline_tables
    from tst_utils.storage.ownership import SCORE, check_owner, default_score_folder

    if not speaks():  # Under a launcher, one process does it.
        return
    out = config.out or (None if config.json else default_score_folder(config.predictions))
    if out:
        check_owner(out, SCORE, inputs=[config.predictions, *filter(None, [config.labels])])
    given = read_predictions(config.predictions, PredictionSettings.of(config))
    result, evaluation = score_predictions(given, config.bins, printable(config.predictions.stem))
    for note in evaluation.notes:
        say(note)
    if out:
        write_score_report(out, result, evaluation, config.predictions)
    if config.json:
        show(json.dumps(asdict(result)))
    else:
        show(
            "\n".join(score_sentences(result, evaluation)),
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
