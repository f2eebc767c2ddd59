"""The heads that `tst calibrate` trains and tries."""

from dataclasses import dataclass, replace
from pathlib import Path

from tst_utils.calibrators.choice import Candidates
from tst_utils.calibrators.fitting import Material, fit_calibrator
from tst_utils.config.calibrate_settings import CalibrateConfig
from tst_utils.config.names import row_name
from tst_utils.config.stage_settings import HeadConfig
from tst_utils.data.feature_set import FeatureSet
from tst_utils.data.sampling import stratified_split
from tst_utils.models.heads.stack import HeadShape, HeadStack
from tst_utils.registry import ENSEMBLE, FIRST_SEED
from tst_utils.system.console import Note, Progress
from tst_utils.training.runtime import Runtime
from tst_utils.training.stage2.head_loop import HeadTrainer

STOPPING_SHARE = 0.2
MOST_EPOCHS, PATIENCE = 100, 8


def head_configs(latent_dims: tuple[int, ...], images: int, with_linear: bool) -> list[HeadConfig]:
    """From the simplest on."""
    batch = 256 if images >= 10_000 else min(64, max(4, images // 8))
    # About the paper's progress in an epoch, whatever the size of the data.
    lr = min(max(0.01 * batch / images, 1e-4), 1e-3)
    common = HeadConfig(base=Path(), epochs=MOST_EPOCHS, patience=PATIENCE, batch_size=batch, lr=lr)
    heads = [replace(common, method=method, latent_dim=z) for z in sorted(latent_dims) for method in ("tst", "vtst")]
    return [replace(common, layers=1, lr=10 * lr), *heads] if with_linear else heads


@dataclass(frozen=True)
class HeadCandidates:
    config: CalibrateConfig
    heads: list[HeadConfig]
    train: FeatureSet | None
    """Without it, heads train on most of the calibration images and stop on the rest."""
    runtime: Runtime
    bar: Progress

    def fit(self, material: Material, note: Note) -> Candidates:
        """Each head's first seed, then each head's ensemble. The processes share the training."""
        train, stopping = self.train, material.data
        if train is None:
            rows = stratified_split(stopping.labels, STOPPING_SHARE, self.config.split_seed, "stopping")
            stopping, train = map(material.data.subset, rows)
        local_heads = self.runtime.share(self.heads)
        shares = self.runtime.together(
            lambda: {head.label: self._train(head, train, stopping, material.classes) for head in local_heads}
        )
        stacks = {label: stack for share in shares for label, stack in share.items()}
        offered = {head.label: replace(material, data=stopping, head=stacks[head.label]) for head in self.heads}
        singles = {label: fit_calibrator(FIRST_SEED, trained, note) for label, trained in offered.items()}
        ensembles = {
            row_name(label, ENSEMBLE): fit_calibrator(ENSEMBLE, trained, note) for label, trained in offered.items()
        }
        return singles | ensembles

    def _train(self, head: HeadConfig, train: FeatureSet, stopping: FeatureSet, classes: int) -> HeadStack:
        shape = HeadShape.of(head, train.values.shape[1], classes)
        trainer = HeadTrainer(head, shape, range(self.config.members), [train], stopping, self.runtime)
        while not trainer.finished:
            trainer.advance()
        trainer.stack.load_stacked(trainer.best)
        self.bar.advance()
        return trainer.stack.cpu()
