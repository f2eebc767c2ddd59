"""`tst check`: a calibrated model on new images or new predictions."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.commands.check_data import new_data
from tst_utils.commands.served_model import open_for_many_images
from tst_utils.config.commands import CheckConfig, PromiseSettings, ServingOptions
from tst_utils.config.names import locate_dataset, printable
from tst_utils.console import Notes, is_main_process, progress, say, show
from tst_utils.data.groups import FEW_GROUPS
from tst_utils.decisions.thresholds import CONFIDENCE, promise_sentences
from tst_utils.errors import AnswersNothing, CheckFailed, TstError, some
from tst_utils.evaluation.findings import FEW_IMAGES, Findings
from tst_utils.evaluation.monitor import NewData, StreamingStats
from tst_utils.libraries import require
from tst_utils.report.check_page import check_sentences, check_tables, write_check_page
from tst_utils.serving.folder import takes_predictions
from tst_utils.serving.hub import located
from tst_utils.serving.model import (
    NO_HELD_OUT,
    RECALIBRATE,
    AnyModel,
    CalibratedModel,
    FittedCalibrator,
    held_out_for,
    save_model,
    with_promise,
)
from tst_utils.storage.files import is_free, sole_writer, write_atomically
from tst_utils.storage.ownership import CHECK, CHECK_FIGURES, check_new_model, check_owner

PRINTED_ROWS = 21


def main(config: CheckConfig) -> None:
    model = model_to_check(config)
    if not is_main_process():  # Under a launcher, one process does it.
        return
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


def model_to_check(config: CheckConfig) -> AnyModel:
    if takes_predictions(folder := located(config.folder)):
        return FittedCalibrator.open(folder, config.trust)
    locate_dataset(config.data)
    options = ServingOptions(data_dir=config.data_dir, cache_dir=config.cache_dir, trust_code=config.trust_code)
    return open_for_many_images(folder, options, config.device)


def check_model(
    model: AnyModel, config: CheckConfig, values: Any = None, labels: Any = None, groups: Any = None
) -> Findings:
    """What the data shows. A program's own `values`, images or predictions, take the place of `config.data`."""
    _check_requests(model, config)
    notes = Notes()
    data = new_data(model, config, values, None if config.unlabelled else labels, groups, notes)
    count = data.count if data.groups is None else len(np.unique(data.groups))
    if count <= min(FEW_GROUPS, data.count / 2) and groups is None and not config.group_column:
        raise TstError(
            f"The {data.count:,} images count as only {count} by their groups, so a check could find nothing. "
            "If they do belong together, name their column with --group-column. If not, pass --group-column none."
        )
    if config.reweight and count < FEW_IMAGES:
        raise TstError(f"--reweight needs at least {FEW_IMAGES} images to tell the class shares, not {count}.")
    findings = _examine(model, data, notes)
    if config.out:
        with sole_writer(config.out):
            # The figures come first, since they mark the folder as ours.
            write_atomically(config.out / CHECK_FIGURES, json.dumps(findings.to_dict()))
            write_check_page(config.out, printable(f"Check of {config.folder} on {config.data}"), findings)
    return findings


def _check_requests(model: AnyModel, config: CheckConfig) -> None:
    """Refuse what cannot be done, before the long pass."""
    if config.fail_on_drift:
        held_out_for("--fail-on-drift", model)
    if config.reweight:
        held_out_for("--reweight", model)
        source = config.folder
        if isinstance(model, CalibratedModel):
            require("--reweight", "onnx")
            source = model.source or source
        check_new_model(config.reweight, config.overwrite, source)
        if not (config.overwrite or is_free(config.reweight)):
            raise TstError(f"{config.reweight} is not empty. Choose a new folder for --reweight, or pass --overwrite.")
    if config.out:
        inputs = [Path(place).expanduser() for place in (config.data, config.labels, config.images) if place]
        check_owner(config.out, CHECK, config.overwrite, inputs)


def _examine(model: AnyModel, data: NewData, notes: Notes) -> Findings:
    if not data.has_labels:
        held_out_for("a check without labels", model)
    elif model.held_out is None:
        notes.warn(f"{NO_HELD_OUT}, so drift is not tested. {RECALIBRATE}")
    stats = StreamingStats(model, data.count, data.groups)
    with progress("checking", data.count) as bar:
        for batch in data.batches:
            stats.add(batch)
            bar.advance(len(batch.labels))
    if not stats.independent:
        raise TstError("The image that was drawn of each group is damaged, or calibrated the model. Give new images.")
    if stats.from_calibration == stats.images:
        notes.warn("All the images also calibrated the model, so they cannot test it, and no label is counted.")
    elif stats.from_calibration:
        notes.warn(f"{stats.from_calibration:,} of the images also calibrated the model, so the tests leave them out.")
    if stats.independent + stats.from_calibration < stats.images:
        say(f"A group or a repeated image counts once, so the tests and intervals have {stats.independent:,} images.")
    if stats.independent < FEW_IMAGES:
        notes.warn(f"With fewer than {FEW_IMAGES} images, only a large drift shows, and the estimates are rough.")
    findings = Findings.of(stats, notes.lines)
    if data.is_rounded and findings.comparison and CONFIDENCE in findings.comparison.drifted:
        notes.warn(
            "Many probabilities were rounded to 0, which alone can show as drift, and changes the calibrated ones. "
            "Save them as precisely as those that were calibrated, or save logits."
        )
    return findings


def write_reweighted(findings: Findings, config: CheckConfig) -> AnyModel:
    model, change, folder = findings.stats.model, findings.share_change, config.reweight
    assert folder is not None
    unproved_rate = None if model.thresholds.guaranteed else model.thresholds.promise.error_rate
    held_out = held_out_for("--reweight", model)
    settings = PromiseSettings(error_rate=config.error_rate or unproved_rate)
    causes = [f"the {name} changed" for name in findings.drifted_within_classes(held_out)]
    if findings.stats.labelled.of_other_classes:
        causes.append("some images are of a class that the model lacks")
    if findings.breaks_promise and not change:
        causes.append("the promise is broken")
    if causes:
        raise TstError(
            f"--reweight mends a change of the class shares, and that does not explain why {some(causes)}. "
            "Calibrate on new labelled images instead."
        )
    adjusted = with_promise(model, settings, change)
    save_model(adjusted, folder, config.overwrite)
    if change:
        kept = len(adjusted.held_out or ())
        say(
            f"Wrote {folder}, adjusted to the new class shares. {kept:,} of {len(held_out):,} held-out images fit them."
        )
        if kept > 0.9 * change.worth and adjusted.thresholds.promise.error_rate:
            say("More new images would tell the shares more exactly, so that more held-out ones count in the proof.")
    else:
        say(f"The class shares have not changed significantly, so {folder} holds the model with no adjustment.")
    for sentence in promise_sentences(adjusted.thresholds, adjusted.held_out, adjusted.classes):
        say(sentence)
    return adjusted
