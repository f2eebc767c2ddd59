"""Survey the new data, and write what was asked for."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from tst_utils.commands.check.new_data import NewData
from tst_utils.commands.check.new_predictions import predictions_in_file, predictions_in_memory
from tst_utils.config.commands import CheckConfig, PromiseSettings
from tst_utils.config.inputs import LABEL_FLAGS, DataSettings
from tst_utils.config.names import printable
from tst_utils.console import Notes, progress, say, warn
from tst_utils.data.groups import FEW_GROUPS
from tst_utils.decisions.thresholds import CONFIDENCE, promise_sentences
from tst_utils.errors import TstError, some
from tst_utils.evaluation.monitor import Findings, StreamingStats
from tst_utils.libraries import require
from tst_utils.serving.fitted_calibrator import ServedLogits
from tst_utils.serving.model_folder import save_as_asked
from tst_utils.serving.revision import reweighted, with_promise
from tst_utils.serving.shipped import NO_HELD_OUT, RECALIBRATE, Shipped, held_out_for
from tst_utils.storage.files import is_free, sole_writer, write_atomically
from tst_utils.storage.ownership import CHECK, CHECK_FIGURES, check_new_model, check_owner

FEW_IMAGES = 50


def _new_data(model: Any, config: CheckConfig, values: Any, labels: Any, groups: Any, notes: Notes) -> NewData:
    if isinstance(model, ServedLogits):
        if config.split:
            raise TstError("--split applies to labelled images, and this model takes predictions.")
        DataSettings.refuse(config, "applies to images, and this model takes predictions", but=LABEL_FLAGS)
        if values is None:
            return predictions_in_file(model, config)
        return predictions_in_memory(model, values, labels, config.kind, groups)
    from tst_utils.commands.check.new_images import images_in_memory, images_in_place

    if values is None:
        return images_in_place(model, config, notes)
    return images_in_memory(model, values, labels, groups, config.skip_damaged, notes)


def _examine(model: Shipped, data: NewData, notes: Notes) -> Findings:
    if not data.has_labels:
        held_out_for("a check without labels", model)
    elif model.held_out is None:
        notes.warn(f"{NO_HELD_OUT}, so drift is not tested. {RECALIBRATE}")
    survey = StreamingStats(model, data.count, data.groups)
    with progress("checking", data.count) as bar:
        for batch in data.batches:
            survey.add(batch)
            bar.advance(len(batch.labels))
    if not survey.independent:
        raise TstError("The image that was drawn of each group is damaged, or calibrated the model. Give new images.")
    if survey.from_calibration == survey.images:
        notes.warn("All the images also calibrated the model, so they cannot test it, and no label is counted.")
    elif survey.from_calibration:
        notes.warn(f"{survey.from_calibration:,} of the images also calibrated the model, so the tests leave them out.")
    if survey.independent + survey.from_calibration < survey.images:
        say(f"A group or a repeated image counts once, so the tests and intervals have {survey.independent:,} images.")
    if survey.independent < FEW_IMAGES:
        notes.warn(f"With fewer than {FEW_IMAGES} images, only a large drift shows, and the estimates are rough.")
    findings = Findings.of(survey, notes.lines)
    if data.is_rounded and findings.comparison and CONFIDENCE in findings.comparison.drifted:
        notes.warn(
            "Many probabilities were rounded to 0, which alone can show as drift, and changes the calibrated ones. "
            "Save them as precisely as those that were calibrated, or save logits."
        )
    return findings


def check_model(
    model: Shipped, config: CheckConfig, values: Any = None, labels: Any = None, groups: Any = None
) -> Findings:
    """A program's own `values`, which are images or predictions, take the place of `config.data`."""
    _check_requests(model, config)
    notes = Notes()
    data = _new_data(model, config, values, None if config.unlabelled else labels, groups, notes)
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
        _write_report(config.out, f"Check of {config.folder} on {config.data}", findings)
    return findings


def _check_requests(model: Shipped, config: CheckConfig) -> None:
    """Before the long pass."""
    source = opened.folder if (opened := getattr(model, "opened", None)) else config.folder
    if config.fail_on_drift:
        held_out_for("--fail-on-drift", model)
    if config.reweight:
        held_out_for("--reweight", model)
        if not isinstance(model, ServedLogits):
            require("--reweight", "onnx")
        check_new_model(config.reweight, config.overwrite, source)
        if not (config.overwrite or is_free(config.reweight)):
            raise TstError(f"{config.reweight} is not empty. Choose a new folder for --reweight, or pass --overwrite.")
    if config.out:
        inputs = [Path(place).expanduser() for place in (config.data, config.labels, config.images) if place]
        check_owner(config.out, CHECK, config.overwrite, inputs)


def _write_report(folder: Path, title: str, findings: Findings) -> None:
    from tst_utils.report.check_page import write_check_page

    with sole_writer(folder):
        write_atomically(folder / CHECK_FIGURES, json.dumps(findings.to_dict()))  # First: it marks the folder as ours.
        write_check_page(folder, printable(title), findings)


def write_reweighted(findings: Findings, config: CheckConfig) -> Shipped:
    model, change, folder = findings.survey.model, findings.share_change, config.reweight
    assert folder is not None
    unproved_rate = None if model.thresholds.guaranteed else model.thresholds.promise.error_rate
    held_out = held_out_for("--reweight", model)
    settings = PromiseSettings(error_rate=config.error_rate or unproved_rate)
    causes = [f"the {name} changed" for name in findings.drifted_within_classes(held_out)]
    if findings.survey.labelled.of_other_classes:
        causes.append("some images are of a class that the model lacks")
    if findings.breaks_promise and not change:
        causes.append("the promise is broken")
    if causes:
        raise TstError(
            f"--reweight mends a change of the class shares, and that does not explain why {some(causes)}. "
            "Calibrate on new labelled images instead."
        )
    adjusted = reweighted(model, change, settings, warn) if change else with_promise(model, settings, warn)
    save_as_asked(adjusted, folder, config.overwrite)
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
