"""Settings of the three scripts. The defaults are the paper's."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from annotated_types import Ge, Lt

from tst_utils import limits
from tst_utils.config import flags, names
from tst_utils.config.flags import Count, NonNegative, Positive, Rate, Seed
from tst_utils.config.inputs import DataSettings, PixelSettings
from tst_utils.config.options import Settings, coerce
from tst_utils.errors import TstError
from tst_utils.plugins import Trust
from tst_utils.registry import BACKBONES, CALIBRATORS, DEEP_ENSEMBLE, HEADS, LOSSES, OKO, Registry

DEFAULT_VIEWS = 8
DEFAULT_BINS = 10
DEFAULT_RESAMPLES = 1000

Optimizer = Literal["adam", "sgd", "muon"]
Augment = Literal["on", "off", "trivial", "augmix"]
Schedule = Literal["constant", "cosine", "one-cycle", "linear"]


def checked_bins(bins: object) -> int:
    return coerce("bins", bins, flags.Bins)


@dataclass(frozen=True, kw_only=True)
class Locations(Settings):
    """Where data is looked for and cached."""

    GROUP = flags.MACHINE

    data_dir: Path | None = None
    """Looked in before any download. Default: the run's, or TST_DATA_DIR."""
    cache_dir: flags.CacheDir = None


@dataclass(frozen=True, kw_only=True)
class FolderSettings(Locations):
    """The settings of any command that opens stored folders."""

    GROUP = flags.MACHINE

    trust_code: bool = False
    """Run the code that a stored folder names, such as a head from your own file."""

    @property
    def trust(self) -> Trust:
        return Trust(self.trust_code, self.named_code())


@dataclass(frozen=True)
class Recipe:
    """How stage 1 trains. Each field is also a flag, which wins over it."""

    epochs: int
    batch_size: int
    optimizer: Optimizer
    lr: float
    weight_decay: float
    schedule: Schedule
    bn_momentum: float


RECIPES = {
    "paper": Recipe(600, 256, "adam", lr=1e-4, weight_decay=0.0, schedule="constant", bn_momentum=0.01),
    "quick": Recipe(20, 256, "muon", lr=0.2, weight_decay=0.02, schedule="linear", bn_momentum=0.1),
}
FINE_TUNING = replace(RECIPES["paper"], epochs=5, batch_size=64)


@dataclass(frozen=True, kw_only=True)
class BaseConfig(PixelSettings, DataSettings, FolderSettings):
    """Stage 1: train a base classifier. With no flags, the paper's WRN-28-10 on CIFAR-10."""

    FIRST = ("dataset", "model", "recipe", "out", "epochs", "limit")
    GROUP = "training"
    REGISTRIES: ClassVar[Mapping[str, Registry]] = {"model": BACKBONES, "loss": LOSSES}

    dataset: str = "cifar10"
    """cifar10, cifar100, svhn, tiny-imagenet, demo, a folder, a table of paths and labels, or a Hub id[:CONFIG]."""
    model: str = "wrn-28-10"
    """A built-in network, a pretrained one, or your function NAME(classes) that returns an nn.Module."""
    recipe: Literal["paper", "quick"] = "paper"
    """paper: 600 epochs of Adam. quick: 20 epochs of Muon on a schedule. Any other flag wins over it."""
    out: Path | None = None
    """The run's folder. Default: runs/DATASET-MODEL-LOSS, and any of -trivial, -augmix, -mixup and -quick."""
    loss: flags.Loss = "ce"
    epochs: Annotated[int, Ge(0)] | None = None
    """Default: 600; quick: 20; a pretrained model: 5. With --init-weights, 0 adopts the weights as they are."""
    batch_size: Count | None = None
    """Images a step, over all processes. Default: 256, or 64 for a pretrained model."""
    lr: Positive | None = None
    """The learning rate; with a schedule, its peak. Default: 1e-4; quick: 0.2."""
    seed: Seed = 1
    """Seeds the initial weights, the order and the augmentation."""
    limit: flags.Limit = None
    init: Literal["paper", "torch"] | None = None
    """How the random weights of a WRN or resnet50 are drawn. Default: as in the paper, or as the run was begun."""
    init_weights: Path | None = None
    """Start from this .safetensors file. A missing or extra key is an error."""
    select: flags.Select = "loss"
    precision: flags.Precision = "auto"
    """auto: the launcher's choice, else bf16 on a GPU that has it, fp16 on other GPUs, and fp32 on a CPU."""
    optimizer: Optimizer | None = None
    """SGD and Muon use Nesterov momentum of 0.9. Default: adam; quick: muon."""
    weight_decay: NonNegative | None = None
    """On weight matrices and kernels only. Decoupled with Adam and Muon. Default: 0; quick: 0.02."""
    schedule: Schedule | None = None
    """one-cycle and linear warm up, then fall to 0 along a cosine or a line. Default: constant; quick: linear."""
    label_smoothing: Annotated[float, Ge(0), Lt(1)] = 0.0
    """The share of each target that is spread over all classes."""
    augment: Literal["auto", Augment] = "auto"
    """on: pad, crop and flip. trivial and augmix: those, then TrivialAugment or AugMix. auto: on only for CIFAR."""
    mixup: NonNegative = 0.0
    """Blend pairs of images and their losses, by a share from Beta(this, this). 0.2 is usual."""
    bn_momentum: Rate | None = None
    """BatchNorm momentum of a WRN. Default: 0.01, which lags in a short run; quick: 0.1."""
    image_size: Annotated[int, Ge(8)] | None = None
    """The side of the model's input. Default: the model's own, else the data set's, else 32."""
    split_seed: flags.SplitSeed = 0
    skip_damaged: flags.SkipDamaged = False
    grad_accum: Count = 1
    """Run each batch in this many pieces, to need less memory. The global batch stays the same."""
    compile: flags.Compile = False
    """Compile the network, and on one GPU replay each step as a CUDA graph."""
    checkpoint_minutes: flags.CheckpointMinutes = 10.0

    def validate(self) -> None:
        names.check_model(self.model)
        LOSSES.check(self.loss)
        if self.label_smoothing and LOSSES.reference(self.loss):
            raise TstError("--label-smoothing applies to the built-in losses. Smooth the labels inside your own.")
        if self.mixup and self.loss == OKO:
            raise TstError("--loss oko needs sets of images of one class, and --mixup blends classes. Choose one.")
        if self.recipe == "quick" and self.pretrained:
            raise TstError(f"--recipe quick trains from scratch, and would wreck the weights of {self.model}. Drop it.")
        changes_muon = self.optimizer is not None and (self.optimizer == "muon") != (self.recipe == "quick")
        if changes_muon and None in (self.lr, self.weight_decay):
            raise TstError(
                f"The {self.recipe} recipe's rate and decay do not suit --optimizer {self.optimizer}. "
                "Give --lr and --weight-decay too."
            )
        if self.epochs == 0 and self.init_weights is None:
            raise TstError("--epochs 0 adopts trained weights, so it needs --init-weights FILE.")

    def check_limits(self) -> None:
        names.check_model_size(self.model)
        limits.IMAGE_SIDE.check("--image-size", self.image_size)
        limits.BATCH.check("--batch-size", self.batch_size)

    @property
    def pretrained(self) -> bool:
        return self.model == "vit-b16" or names.is_library_model(self.model)

    @property
    def full_recipe(self) -> Recipe:
        """The named recipe, with the flags that were given in place of its values."""
        recipe = FINE_TUNING if self.pretrained else RECIPES[self.recipe]
        return replace(recipe, **{name: given for name in vars(recipe) if (given := getattr(self, name)) is not None})

    @property
    def epoch_count(self) -> int:
        return self.full_recipe.epochs

    @property
    def augmentation(self) -> Augment:
        if self.augment != "auto":
            return self.augment
        return "on" if self.dataset in ("cifar10", "cifar100") else "off"

    @property
    def augmented(self) -> bool:
        return self.augmentation != "off"

    @property
    def folder(self) -> Path:
        model = Path(BACKBONES.label(self.model).replace(":", "/")).name
        extras = [self.augment, "mixup" if self.mixup else "", self.recipe]
        shown = [extra for extra in extras if extra in ("trivial", "augmix", "mixup", "quick")]
        return self.out or Path("runs") / "-".join([Path(self.dataset).name, model, LOSSES.label(self.loss), *shown])

    def resolved(self) -> "BaseConfig":
        """These settings, with every default that depends on another one written out."""
        images = self.images and names.locate_images(self.images, Path(self.dataset))
        init_matters = self.init_weights is None and (self.model == "resnet50" or names.wrn_shape(self.model))
        init = (self.init or "paper") if init_matters else None
        recipe = vars(self.full_recipe)
        return replace(self, **recipe, init=init, augment=self.augmentation, out=self.folder, images=images)


@dataclass(frozen=True, kw_only=True)
class HeadConfig(FolderSettings):
    """Stage 2: train a TST or V-TST head on a run's frozen features, all seeds at once."""

    FIRST = ("base", "method", "latent_dim", "seeds", "epochs", "name")
    GROUP = "training"
    REGISTRIES: ClassVar[Mapping[str, Registry]] = {"method": HEADS, "loss": LOSSES}

    base: flags.Run
    method: str = "tst"
    """TST, its variational form, or your function NAME(features, classes) that returns an nn.Module."""
    latent_dim: Count = 128
    """Z, the width of the last hidden layer."""
    layers: Literal[1, 3, 4] = 3
    """1: D > classes. 3: D > 3Z > Z > classes. 4: D > 6Z > 3Z > Z > classes."""
    loss: flags.Loss = "ce"
    train_samples: Count = 1
    """n, the samples of z an image in V-TST's training."""
    kl_weight: NonNegative = 1.0
    """V-TST's weight on KL / Z. A weight of Z gives the plain ELBO."""
    seeds: tuple[str, ...] = ("0-9",)
    """Numbers and ranges. More seeds extend an existing head."""
    epochs: Count | None = None
    """Default: 40, or 5 on a pretrained model. More epochs extend an existing head."""
    batch_size: Count | None = None
    """Images a step for each seed. Default: 256, or 64 on a pretrained model."""
    lr: Positive = 1e-4
    """Adam's learning rate."""
    views: Annotated[int, Ge(0)] | None = None
    """K augmented views of the training set to cycle through; 0 for none. Default: 8, or 1 without augmentation."""
    select: flags.Select = "loss"
    """Each seed keeps its own."""
    patience: Count | None = None
    """Stop a seed after this many epochs without a better one. Default: never."""
    reestimate_bn: bool = False
    """Re-estimate BatchNorm statistics on the training set once, before features are taken."""
    name: str | None = None
    """The head's name in the run. Default: from the settings, such as vtst-z128."""
    precision: flags.Precision | None = None
    """The head itself is float32. Default: the run's setting, which may be auto."""
    compile: flags.Compile = False
    """On a GPU, replay each step as a CUDA graph. On a CPU, compile the head."""
    checkpoint_minutes: flags.CheckpointMinutes = 10.0
    """A head is saved only at an epoch's end."""

    def validate(self) -> None:
        HEADS.check(self.method)
        LOSSES.check(self.loss)
        names.parse_seeds(self.seeds)
        names.check_folder_name("head", self.label)

    def check_limits(self) -> None:
        # Not in `validate`: a stored head must still open once a later calibrator has taken its name.
        if names.split_row_name(self.label)[1] in (*CALIBRATORS, DEEP_ENSEMBLE):
            raise TstError(f"'{self.label}' names another row of the results. Choose another --name.")
        limits.BATCH.check("--batch-size", self.batch_size)
        limits.LATENT_DIM.check("--latent-dim", self.latent_dim)
        limits.SAMPLES.check("--train-samples", self.train_samples)
        limits.VIEWS.check("--views", min(self.views or 0, self.epoch_count))

    @property
    def seed_list(self) -> tuple[int, ...]:
        return names.parse_seeds(self.seeds)

    @property
    def label(self) -> str:
        if self.name is not None:
            return self.name
        parts = [HEADS.label(self.method)]
        # A user's head may have no latent layer, so its name shows only a size that was asked for.
        if self.layers != 1 and (self.method in HEADS or self.latent_dim != HeadConfig.latent_dim):
            parts.append(f"z{self.latent_dim}")
        if self.layers != 3:
            parts.append(f"l{self.layers}")
        if self.loss != "ce":
            parts.append(LOSSES.label(self.loss))
        if self.train_samples != 1:
            parts.append(f"n{self.train_samples}")
        if self.kl_weight != 1:
            parts.append(f"kl{self.kl_weight!r}")
        if self.reestimate_bn:
            parts.append("bn")
        return "-".join(parts)

    @property
    def epoch_count(self) -> int:
        return self.epochs or 40

    @property
    def batch(self) -> int:
        return self.batch_size or 256

    def view_list(self, base: BaseConfig) -> list[int | None]:
        """The views that training will reach. None is the images as they are."""
        if not (base.augmented and self.views):
            return [None]
        return [*range(min(self.views, self.epoch_count))]

    def resolved(self, base: BaseConfig) -> "HeadConfig":
        """These settings, with every default that depends on the base run written out."""
        views = DEFAULT_VIEWS if self.views is None else self.views
        return replace(
            self,
            name=self.label,
            seeds=(names.format_seeds(self.seed_list),),
            epochs=self.epochs or (5 if base.pretrained else self.epoch_count),
            batch_size=self.batch_size or (64 if base.pretrained else self.batch),
            views=views if base.augmented else 1,
        )


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings(FolderSettings):
    """What is measured of a run."""

    GROUP = "evaluation"
    REGISTRIES: ClassVar[Mapping[str, Registry]] = {"calibrators": CALIBRATORS}

    shift: str = "auto"
    """none, synthetic, your own labelled images, or official, which downloads 2.9 GB. auto: official if at hand."""
    corruptions: tuple[str, ...] = ("paper",)
    """Which corruptions: paper, standard (the usual 15), all, or their names."""
    ood: tuple[str, ...] = ("auto",)
    """none, or data sets and folders to detect as out of distribution. auto: the paper's sets."""
    mc_samples: tuple[Count, ...] = (1, 10)
    """Each m at which to evaluate the V-TST heads."""
    bins: flags.Bins = DEFAULT_BINS
    calibrators: tuple[str, ...] = ()
    """More rows to fit on the validation set and show."""
    heads: tuple[str, ...] | None = None
    """Only these heads. Default: all."""
    seeds: tuple[str, ...] | None = None
    """Only these seeds of each head. Default: all."""
    resamples: Annotated[int, Ge(100)] = DEFAULT_RESAMPLES
    """Bootstrap resamples of the test set."""
    precision: flags.Precision | None = None
    """Default: the run's setting, which may be auto."""
    save_predictions: bool = False
    """Write each model's test logits to RUN/predictions, in the form that `tst score` reads."""

    def validate(self) -> None:
        names.check_calibrators(self.calibrators)
        names.locate_shift(self.shift)
        names.parse_seeds(self.seeds or "0")
        if not self.mc_samples:
            raise TstError("--mc-samples needs a value, such as 1 10.")
        if not self.corruptions:
            raise TstError("--corruptions needs a value: paper, standard, all, or names.")
        if not self.ood or (len(self.ood) > 1 and {"auto", "none"} & set(self.ood)):
            raise TstError("--ood takes none, auto, or the names of data sets, and does not mix them.")
        for name in self.ood:
            names.locate_dataset(name, ("auto", "none", *names.OOD_SETS))

    def check_limits(self) -> None:
        limits.SAMPLES.check("--mc-samples", *self.mc_samples)
        limits.CANDIDATE_VALUES.check("--mc-samples", len(self.mc_samples))
        limits.RESAMPLES.check("--resamples", self.resamples)
        limits.RESAMPLED_BINS.check("--resamples with --bins", self.resamples * self.bins)


@dataclass(frozen=True, kw_only=True)
class EvalConfig(EvaluationSettings):
    """Evaluate a run: the base model, a fitted temperature and every head."""

    POSITIONAL = ("run",)
    FIRST = ("shift", "ood", "calibrators")
    GROUP = "evaluation"

    run: flags.Run


@dataclass(frozen=True, kw_only=True)
class CompareConfig(EvaluationSettings):
    """Compare runs in one table: means over their seeds, deep ensembles and paired tests."""

    POSITIONAL = ("runs",)
    FIRST = ("out", "reference", *EvalConfig.FIRST)
    GROUP = "evaluation"

    runs: tuple[Path, ...]
    """Runs on the same test images. Those that differ only in their seed are one base."""
    out: Path = Path("runs/comparison")
    """The folder for the tables and the report."""
    reference: flags.Reference = None

    def validate(self) -> None:
        super().validate()
        if not self.runs:
            raise TstError("Name the runs to compare, before any flags.")

    def check_limits(self) -> None:
        super().check_limits()
        limits.COMPARED_RUNS.check("tst compare", len(self.runs))

    def for_run(self, folder: Path) -> EvalConfig:
        return EvalConfig(run=folder, **vars(EvaluationSettings.of(self)))
