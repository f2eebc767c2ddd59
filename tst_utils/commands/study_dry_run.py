"""What a study has done and what is left, counted from settings and run folders without loading data."""

from dataclasses import dataclass

from tst_utils.commands.study_plan import Plan, PlannedBase
from tst_utils.config.names import SEVERITIES, shift_corruptions, wrn_parameters, wrn_shape
from tst_utils.config.stages import BaseConfig, HeadConfig
from tst_utils.console import size_on_disk
from tst_utils.data.datasets import dataset_spec
from tst_utils.evaluation.extra_data import ood_names
from tst_utils.models.heads import HeadShape, head_class
from tst_utils.registry import HEADS
from tst_utils.report.tables import Cell, Table
from tst_utils.training.checkpoint import STORED_BYTES_A_PARAMETER, checkpoint_info
from tst_utils.training.run import Run
from tst_utils.training.stored_head import StoredHead, head_folder

# Features and parameters.
MODEL_SIZES = {
    "cnn": (84, 62_000),
    "resnet50": (2048, 23_500_000),
    "efficientnet-b5": (2048, 28_400_000),
    "vit-b16": (768, 86_000_000),
}
USUAL_CLASSES = 10  # The last layer is a small part of a head.


@dataclass(frozen=True)
class Step:
    name: str
    state: str
    images: int = 0
    """Still to go through the backbone."""
    disk: int = 0


def model_size(model: str) -> tuple[int, int] | None:
    if shape := wrn_shape(model):
        return 64 * shape[1], wrn_parameters(*shape)
    return MODEL_SIZES.get(model)


def _sizes(dataset: str, limit: int | None) -> list[int]:
    return [min(size, limit or size) for size in dataset_spec(dataset).sizes or (0, 0, 0)]


def _base_step(base: PlannedBase, parameters: int) -> Step:
    config = base.config
    run = Run.find(config.folder)
    if base.adopted_run or (run and run.trained):
        return Step("base", "done")
    done = checkpoint_info(run.checkpoint)["epoch"] if run and run.checkpoint.exists() else 0
    train, val, _ = _sizes(config.dataset, config.limit)
    state = f"{done} of {config.epoch_count} epochs" if done else "to do"
    return Step("base", state, (config.epoch_count - done) * (train + val), STORED_BYTES_A_PARAMETER * parameters)


def _head_step(head: HeadConfig, features: int) -> Step:
    head_class(head.method).check_settings(head)
    run, stored = Run.find(head.base), StoredHead.find(head_folder(head.base, head.label))
    left = set(head.seed_list)
    if run and run.trained and stored and not stored.why_outdated(run, head):
        left = set(stored.unfinished(head))
    parameters = HeadShape.of(head, features, USUAL_CLASSES).parameters if head.method in HEADS else 0
    state = "done" if not left else f"{len(left)} of {len(head.seed_list)} seeds to do"
    return Step(f"head {head.label}", state, 0, STORED_BYTES_A_PARAMETER * parameters * len(left))


def _evaluation_images(base: PlannedBase) -> int:
    config, evaluation = base.config, base.evaluation
    sizes = _sizes(config.dataset, config.limit)
    kinds = shift_corruptions(evaluation.shift, evaluation.corruptions, config.dataset)
    ood = ood_names(config.dataset, evaluation.ood)
    return sum(sizes) + len(kinds) * len(SEVERITIES) * sizes[2] + sum(_sizes(name, config.limit)[2] for name in ood)


def _views(heads: list[HeadConfig], base: BaseConfig) -> set[tuple[bool, int]]:
    """The augmented ones. Evaluation counts the training images as they are."""
    return {(head.reestimate_bn, view) for head in heads for view in head.view_list(base) if view is not None}


def steps(plan: Plan, base: PlannedBase) -> list[Step]:
    features, parameters = model_size(base.config.model) or (0, 0)
    heads = [_head_step(head, features) for head in base.heads]
    finished = [head for head, step in zip(base.heads, heads, strict=True) if step.state == "done"]
    views = len(_views(base.heads, base.config) - _views(finished, base.config))
    viewed = views * _sizes(base.config.dataset, base.config.limit)[0]
    evaluated = 0 if (has_evaluation := plan.evaluation_file(base).exists()) else _evaluation_images(base)
    return [
        _base_step(base, parameters),
        Step(
            "augmented views",
            f"{views} {'views' if views > 1 else 'view'} to do" if views else "done",
            viewed,
            4 * features * viewed,
        ),
        *heads,
        Step("evaluation", "done" if has_evaluation else "to do", evaluated, 4 * features * evaluated),
    ]


def work_table(plan: Plan) -> Table:
    work = [(base, step) for base in plan.bases for step in steps(plan, base)]
    total = Step("", "", sum(step.images for _, step in work), sum(step.disk for _, step in work))
    rows: list[list[Cell]] = [
        [name, step.name, step.state, f"{step.images:,}", size_on_disk(step.disk)]
        for name, step in [*((base.name, step) for base, step in work), ("total", total)]
    ]
    notes = ["Backbone passes count images, and are upper bounds: features already in the cache cost none."]
    notes.append("Images are not read here. The study itself checks that those behind its finished work are unchanged.")
    if any(base.evaluation.shift == "official" for base in plan.bases):
        notes.append(
            "An official shift benchmark that is not at hand adds a download of 2.9 GB, twice that while it unpacks."
        )
    if any(not (model_size(base.config.model) and dataset_spec(base.config.dataset).sizes) for base in plan.bases):
        notes.append("The sizes of your own data and models are not known before they load, and count as 0 here.")
    return Table("work", plan.study.title, ["Base", "Step", "State", "Backbone passes", "Disk"], rows, notes)
