"""Serve one of a run's rows."""

from pathlib import Path

from torch import nn

from tst_utils.calibrators.ensemble import HeadEnsemble
from tst_utils.calibrators.fitting import FITTED, fit_calibrator, tempered_ensemble
from tst_utils.config.job_settings import DEFAULT_ERROR_RATE, ServingOptions
from tst_utils.config.names import BASE_MODEL, TEMPERATURE
from tst_utils.config.stage_settings import EvalConfig
from tst_utils.errors import unknown_name
from tst_utils.evaluation.predictors import outcomes_of
from tst_utils.jobs.evaluate.run_predictors import usable_heads
from tst_utils.serving.assembly import assemble
from tst_utils.serving.model_folder import Served
from tst_utils.system.console import say, warn
from tst_utils.training.run import Run
from tst_utils.training.runtime import runtime
from tst_utils.training.stage2.stored_head import stored_heads
from tst_utils.training.workspace import Workspace


def serve_run(folder: Path, options: ServingOptions) -> Served:
    """The thresholds come from the validation set, so this needs the run's data."""
    run, name = Run.open(folder), options.head or TEMPERATURE
    heads = stored_heads(run)
    known = [BASE_MODEL, *FITTED, *heads, *(f"{head}+ensemble" for head in heads)]
    if name not in known:
        raise unknown_name("--head", name, known)
    if options.head is None:
        say(f"Serving {folder} with its temperature. --head picks another row.")
    head = heads.get(name.removesuffix("+ensemble"))
    config = EvalConfig(
        run=folder,
        heads=(head.name,) if head else (),
        data_dir=options.data_dir,
        cache_dir=options.cache_dir,
        precision="fp32",
    )
    usable = usable_heads(run, config, warn)
    workspace = Workspace(run, config)
    store, sets = workspace.store(bool(head and head.config.reestimate_bn)), workspace.splits.sets
    val = store.of(sets["val"], "val")
    calibrator: nn.Module
    if head is None:
        calibrator, _ = fit_calibrator(name, workspace, warn)
    elif name == head.name:
        calibrator = HeadEnsemble(head.load(usable[0][1][:1])).to(runtime().device)
    else:
        calibrator = tempered_ensemble(head.load(usable[0][1]), val, warn)
    outcomes = outcomes_of(calibrator, val)
    reference = store.of(sets["train"], "train").reference()
    error_rate = options.error_rate or DEFAULT_ERROR_RATE
    network = assemble(store.backbone, calibrator, reference, val, outcomes, error_rate, warn)
    return Served(network, run.classes, store.backbone.preprocessing, name, run.result.model["architecture"])
