"""A run with one of its rows, as a calibrated model to serve or export."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tst_utils.calibrators.base import fit_calibrator, reads_layers, weights_of, without_statistics
from tst_utils.commands.calibrate_fit import with_image_signals
from tst_utils.config.commands import DEFAULT_ERROR_RATE, Promise, ServingOptions
from tst_utils.config.names import row_name, split_row_name
from tst_utils.config.stages import EvalConfig
from tst_utils.console import say, warn
from tst_utils.data.feature_set import in_chunks
from tst_utils.decisions.guarantee import ThresholdSetter
from tst_utils.decisions.ood import OodDetector, fit_ood_scores
from tst_utils.decisions.thresholds import OOD_SCORE, HeldOut
from tst_utils.errors import TstError, unknown_name
from tst_utils.evaluation.run_models import fit_inputs_of_run, needs_head, reestimates_bn, usable_heads
from tst_utils.models.devices import checked_device
from tst_utils.parallel import one_thread_after_a_fork
from tst_utils.registry import CALIBRATORS, ENSEMBLE, FIRST_SEED, TEMPERATURE
from tst_utils.serving.model import CalibratedModel
from tst_utils.serving.postprocess import Postprocessor
from tst_utils.serving.torch_backend import TorchBackend
from tst_utils.training.features import LoadedRun
from tst_utils.training.run import Run
from tst_utils.training.runtime import Runtime
from tst_utils.training.stored_head import stored_heads


def serve_run(folder: Path, options: ServingOptions, runtime: Runtime, device_name: str) -> CalibratedModel:
    """The run's validation images fit the calibrator. Its test images picked nothing, so they prove the promise."""
    one_thread_after_a_fork()
    run, device = Run.open(folder), checked_device(device_name)
    row = options.head or TEMPERATURE
    head_name, calibrator = _head_and_calibrator(run, row)
    if options.head is None:
        say(f"Serving {run.folder} with its temperature. --head picks another row.")
    config = EvalConfig(
        run=run.folder,
        heads=(head_name,) if head_name else (),
        data_dir=options.data_dir,
        cache_dir=options.cache_dir,
        precision=options.precision or "fp32",
    )
    head = next(iter(usable_heads(run, config, options.trust, warn)), None)
    loaded_run = LoadedRun(run, config, runtime, options.trust, for_testing=True)
    fit_inputs = fit_inputs_of_run(loaded_run, head, calibrator)
    fitted = fit_calibrator(calibrator, fit_inputs, warn)
    if device.type != runtime.device.type:
        fitted = fitted.rebuilt()
    store = loaded_run.store(reestimates_bn(head), reads_layers(calibrator))
    [score] = fit_ood_scores(loaded_run.reference(reestimates_bn(head)), False, weights_of(fit_inputs.classifier))
    ood = OodDetector.of(score, without_statistics(fit_inputs.data, fit_inputs.channels))

    if not len(rows := loaded_run.held_out_rows()):
        raise TstError(
            f"Every test image of {run.folder} is in a group with an image that it learnt from. "
            f"Give it new ones: `tst calibrate --model {run.folder} --data DATA --out NEW`."
        )
    images = loaded_run.splits.sets["test"]
    test = store.of(images, "test").subset(rows)
    held_out = HeldOut.of(in_chunks(fitted, test.values), test.labels, "set-aside", len(test))
    ood_scores = in_chunks(score, without_statistics(test, fit_inputs.channels).values)
    held_out = with_image_signals(
        held_out.with_signals({OOD_SCORE: ood_scores}), fitted, images, rows, loaded_run.geometry
    )
    held_out = replace(
        held_out, fingerprints=np.union1d(held_out.fingerprints, loaded_run.splits.sets["val"].fingerprints)
    )
    setter = ThresholdSetter(options.promise(Promise(DEFAULT_ERROR_RATE)), held_out, run.classes, warn)

    postprocessor = Postprocessor(fitted, setter.applied_to(ood.thresholds), score)
    backend = TorchBackend(store.backbone.to(device), postprocessor, run.architecture, loaded_run.precision)
    return CalibratedModel(backend, run.classes, row if row == head_name else row_name(head_name, calibrator), held_out)


def _head_and_calibrator(run: Run, row: str) -> tuple[str | None, str]:
    """What a row's name stands for."""
    heads = stored_heads(run)
    if row in heads:
        return row, FIRST_SEED
    head, calibrator = split_row_name(row)
    if head in heads and (calibrator in CALIBRATORS or CALIBRATORS.reference(calibrator)) and needs_head(calibrator):
        return head, CALIBRATORS.located(calibrator)
    if CALIBRATORS.reference(row):
        return None, CALIBRATORS.located(row)
    if row in CALIBRATORS and not needs_head(row):
        return None, row
    alone = [name for name in CALIBRATORS if not needs_head(name)]
    raise unknown_name("--head", row, [*alone, *heads, *(row_name(name, ENSEMBLE) for name in heads)])
