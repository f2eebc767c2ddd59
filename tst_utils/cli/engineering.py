"""The commands that calibrate, serve and score. Imports wait until a command runs."""

import json
from dataclasses import asdict

from tst_utils.cli.printing import show, start_torch, tab_separated
from tst_utils.config.job_settings import CacheConfig, CalibrateConfig, ExportConfig, PredictConfig, ScoreConfig
from tst_utils.config.names import check_trained_model, locate_dataset, printable
from tst_utils.system.console import say, size_on_disk


def calibrate(config: CalibrateConfig) -> None:
    locate_dataset(config.data)
    check_trained_model(config.model)
    start_torch()
    from tst_utils.jobs.calibrate import from_images as job
    from tst_utils.jobs.calibrate.subject import Subject
    from tst_utils.report.result_tables import headline_tables

    result = job.calibrate(config, lambda: Subject.named(config.model))
    tables = (table.text() for table in headline_tables(result.evaluation))
    show(
        result.choice,
        *tables,
        "\n".join(result.sentences),
        f"Model: {config.out}\nReport: {config.out / 'report.html'}",
    )


def predict(config: PredictConfig) -> None:
    start_torch(repeatable=True)
    from tst_utils.data.decoding import DamagedImage
    from tst_utils.data.splits import report_damaged
    from tst_utils.serving.calibrated_model import images_to_predict, open_model

    paths = list(images_to_predict(config.images))
    model, problems = open_model(config.folder, config), []
    if not config.json:
        say("path\tlabel\tconfidence\taccept or abstain\tin-distribution or ood")
    for path in paths:
        try:
            answer = model.predict(path)
        except DamagedImage as error:
            problems.append(str(error))
            continue
        if config.json:
            show(json.dumps({"path": str(path), **asdict(answer)}))
        else:
            verdicts = "abstain" if answer.abstain else "accept", "ood" if answer.ood else "in-distribution"
            show(tab_separated(str(path), answer.label, f"{answer.confidence:.4f}", *verdicts))
    report_damaged(problems, config.skip_damaged)


def export(config: ExportConfig) -> None:
    start_torch()
    from tst_utils.serving.calibrated_model import open_model

    model = open_model(config.folder, config)
    if config.out:
        model.save(config.out)
        show(f"Wrote {config.out}.")
    if config.onnx:
        difference = model.export_onnx(config.onnx)
        check = (
            "" if difference is None else f" In onnxruntime its probabilities are within {difference:.1e} of PyTorch's."
        )
        show(f"Wrote {config.onnx}.{check}")


def score(config: ScoreConfig) -> None:
    from tst_utils.data.prediction_files import read_predictions
    from tst_utils.storage.ownership import SCORE, check_owner, default_score_folder

    out = config.out or (None if config.json else default_score_folder(config.predictions))
    if out:
        check_owner(out, SCORE)
    stored = read_predictions(config.predictions)
    start_torch()
    from tst_utils.jobs.score import score_predictions, write_score_report
    from tst_utils.report.result_tables import evidence_tables, headline_tables

    kind = stored.kind if config.kind == "auto" else config.kind
    result, evaluation = score_predictions(
        stored.values, stored.labels, kind, config.bins, printable(config.predictions.stem), stored.row
    )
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
    from tst_utils.storage.cache import KINDS, entries, prune
    from tst_utils.storage.files import cache_root

    root = cache_root(config.cache_dir)
    most = None if config.max_gb is None else config.max_gb * 1e9
    removed = prune(root, most, None if config.unused_days is None else config.unused_days * 86400)
    present = entries(root)
    groups = {kind: [entry for entry in present if entry.path.parent.name == kind] for kind in KINDS} | {
        "total": present
    }
    groups |= {"removed": removed} if removed else {}
    lines = [
        f"{name:<10}{size_on_disk(sum(e.size for e in own)):>10}  in {len(own)} entries" for name, own in groups.items()
    ]
    show("\n".join([str(root), *lines]))
