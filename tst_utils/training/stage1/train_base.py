"""Stage 1: train a base classifier into a run's folder, or go on with one."""

from dataclasses import replace

import torch

from tst_utils.config.names import locate_dataset
from tst_utils.config.stage_settings import BaseConfig
from tst_utils.data.catalog import DATASETS
from tst_utils.data.flaws import data_warnings
from tst_utils.data.splits import DataAccess, Splits, fitted_classes
from tst_utils.errors import TstError
from tst_utils.models.backbones.building import new_backbone
from tst_utils.models.backbones.saving import save_backbone
from tst_utils.models.losses import load_loss
from tst_utils.storage.digests import derive_seed, file_digest
from tst_utils.storage.files import remove, remove_partial_files, require_disk, writing
from tst_utils.storage.ownership import RUN, check_owner
from tst_utils.storage.tensors import load_tensors, load_weights
from tst_utils.system.console import say
from tst_utils.training.run import Run, Trained, remembering_locations
from tst_utils.training.run_images import check_same_images, check_unchanged, describe_split, save_split
from tst_utils.training.runtime import Runtime, explaining_out_of_memory
from tst_utils.training.stage1.base_loop import Trainer
from tst_utils.training.stage1.continuation import is_finished, model_files_digest, run_to_continue


def train_base(config: BaseConfig, runtime: Runtime) -> Run:
    config = remembering_locations(replace(config, dataset=locate_dataset(config.dataset)).resolved())
    config = config.with_located_code()
    with writing(config.folder, runtime):
        check_owner(config.folder, RUN)
        earlier = runtime.on_main(lambda: run_to_continue(config))
        if earlier:
            config = replace(config, as_is=config.as_is or earlier.config.as_is, **vars(earlier.locations(config)))
        if earlier and runtime.on_main(lambda: is_finished(earlier, config)):
            skip_damaged = config.skip_damaged or earlier.config.skip_damaged
            check_unchanged(replace(earlier, config=replace(config, skip_damaged=skip_damaged)), config, runtime)
            if (moved := earlier.config.with_code_of(config)) != earlier.config:
                runtime.on_main(replace(earlier, config=moved).save)  # So that an edit in its new place is seen.
            say(f"{config.folder} is already trained for {config.epoch_count} epochs.")
            return earlier
        with explaining_out_of_memory(f"Pass --grad-accum {2 * config.grad_accum}, which keeps the global batch."):
            return _train(config, earlier, runtime)


def _new_run(config: BaseConfig, splits: Splits, files: dict[str, str]) -> Run:
    return Run(
        config.folder,
        config,
        splits.classes,
        describe_split(splits),
        init_weights_digest=file_digest(config.init_weights) if config.init_weights else None,
        environments=[],
        files=files,
        model_files=model_files_digest(config),
    )


def _train(config: BaseConfig, earlier: Run | None, runtime: Runtime) -> Run:
    precision = runtime.precision(config.precision)
    access = DataAccess.of(config, runtime)
    parts = access.divide(config.dataset, access.sources(config.dataset))
    classes = earlier.classes if earlier else fitted_classes(parts)
    if len(classes) < 2:
        raise TstError(f"{config.dataset} has a single class, '{classes[0]}'. A classifier needs at least two.")

    code = config.code_digests()
    loss = load_loss(config.loss, len(classes), runtime.device, config.label_smoothing)
    torch.manual_seed(derive_seed(config.seed, "initial weights"))
    backbone = new_backbone(config, classes, runtime)
    if config.init_weights and not earlier:
        load_weights(backbone.network, load_tensors(config.init_weights), config.init_weights)
    # A checkpoint holds the weights four times over, and is written beside the one that it replaces.
    weight_bytes = sum(tensor.nbytes for tensor in backbone.state_dict().values())
    require_disk(config.folder, weight_bytes * (5 if earlier else 9), "Training")

    files = access.digests(parts)
    splits = access.load(config.dataset, parts, backbone.preprocessing.geometry, classes)
    if earlier:
        check_same_images(earlier, splits, files)
    if config.dataset not in DATASETS:
        data_warnings(splits)
    run = replace(earlier, config=config, files=files) if earlier else _new_run(config, splits, files)
    run = replace(run, code=code)
    environment = {"precision": precision, **runtime.describe()}
    if run.environments[-1:] != [environment]:
        run = replace(run, environments=[*run.environments, environment])

    def begin() -> None:
        remove_partial_files(run.folder)
        if not earlier:
            remove(run.checkpoint)  # Part of a first epoch, under other settings.
            save_split(run, splits)
        for stored in run.stored_code.values():
            stored.keep_copy()
        run.save()

    runtime.on_main(begin)
    say(
        f"{config.model} on {config.dataset}: {len(splits.sets['train']):,} training and {len(splits.sets['val']):,} "
        f"validation images, {precision} on {runtime.world} x {environment['hardware']['device']}."
    )
    selection = Trainer(run, backbone, loss, splits, precision, runtime).train()

    def finish() -> Run:
        replace(run, trained=None).save()  # A kill must not leave new weights under the old record.
        model = save_backbone(backbone, config.model, run.folder)
        finished = replace(run, trained=Trained(config.epoch_count, selection.epoch, selection.validation, model))
        finished.save()
        return finished

    return runtime.on_main(finish)
