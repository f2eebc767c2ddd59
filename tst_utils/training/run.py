"""A run's folder: what stage 1 recorded, and the way back to its model and its data."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tst_utils.config.names import RUN_RECORD, check_classes, holds_a_run
from tst_utils.config.stages import BaseConfig, Locations
from tst_utils.errors import TstError, checking, reading
from tst_utils.parallel import ALONE, Processes
from tst_utils.plugins import NO_TRUST, Trust
from tst_utils.storage.formats import RUN_FORMAT
from tst_utils.storage.stored_code import StoredCode, stored_code

if TYPE_CHECKING:
    from tst_utils.data.splits import DatasetLoader
    from tst_utils.models.backbone import Backbone

# These say where and how a run computes, not what: they may change when it goes on.
FREE_IN_BOTH_STAGES = ("data_dir", "cache_dir", "compile", "epochs", "checkpoint_minutes")
FREE_SETTINGS = (*FREE_IN_BOTH_STAGES, "out", "grad_accum", "skip_damaged", "as_is")
INCIDENTAL = tuple(name for name in FREE_SETTINGS if name != "epochs")  # Two finished runs may differ in these.
# The fields of `Run` that follow its settings in config.yaml, in that file's order.
RECORDED = (
    "trained",
    "environments",
    "init_weights_digest",
    "split",
    "sources",
    "files",
    "model_files",
    "code",
    "classes",
)


@dataclass(frozen=True)
class TrainingResult:
    """What a finished run kept: its best epoch, and the weights of that epoch."""

    epochs: int
    selected_epoch: int
    validation: dict[str, float]
    model: dict[str, Any]
    """What `save_backbone` returned."""


@dataclass(frozen=True)
class Run:
    """The folder that train_base.py writes. The fields after `folder` are its config.yaml."""

    folder: Path
    config: BaseConfig
    classes: tuple[str, ...]
    split: dict[str, dict[str, Any]]
    """By split, the number of `images`, and digests of their `rows` and `pixels`."""
    init_weights_digest: str | None
    environments: list[dict[str, Any]]
    """The precision, hardware and versions of each stretch of training that differed from the one before."""
    trained: TrainingResult | None = None
    """None until training has finished."""
    files: dict[str, str] = field(default_factory=dict)
    """By split, a digest of its files and labels. Without it, images are decoded to be compared."""
    model_files: str | None = None
    """A digest of the local `hf:` or `timm:` folder that it started from."""
    code: dict[str, str] = field(default_factory=dict)
    """By setting, a digest of the user's code that it names."""
    sources: dict[str, str] = field(default_factory=dict)
    """By split, a digest of the labels that its stored rows were cut from by groups. Empty if the seed alone cut."""

    @classmethod
    def open(cls, folder: Path) -> "Run":
        path = folder / RUN_RECORD
        if not holds_a_run(folder):
            raise TstError(
                f"{folder} is not a run: it has no config.yaml. Train one with train_base.py --out {folder}."
            )
        record = RUN_FORMAT.read(path)
        with checking(path):
            facts = {name: record[name] for name in RECORDED}
            facts["classes"], facts["sources"] = check_classes(facts["classes"]), dict(facts["sources"])
            facts["trained"] = TrainingResult(**facts["trained"]) if facts["trained"] else None
            return cls(folder, BaseConfig.from_dict(record["settings"]), **facts)

    @classmethod
    def find(cls, folder: Path) -> "Run | None":
        return cls.open(folder) if holds_a_run(folder) else None

    def save(self) -> None:
        facts = {name: getattr(self, name) for name in RECORDED}
        facts["classes"], facts["trained"] = list(self.classes), self.trained and vars(self.trained)
        RUN_FORMAT.write(self.folder / RUN_RECORD, {"settings": self.config.to_dict(), **facts})

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint.safetensors"

    @property
    def events(self) -> Path:
        return self.folder / "tensorboard"

    @property
    def predictions(self) -> Path:
        return self.folder / "predictions"

    @property
    def batch_norm_statistics(self) -> Path:
        return self.folder / "batch-norm" / f"{self.weights_digest}.safetensors"

    @property
    def result(self) -> TrainingResult:
        if self.trained is None:
            raise TstError(f"Training of {self.folder} has not finished. Run its train_base.py command again to go on.")
        return self.trained

    @property
    def weights_digest(self) -> str:
        return self.result.model["digest"]

    @property
    def architecture(self) -> str | None:
        """What a calibrated model stores its network as. None for a user's code."""
        return None if self.config.references("model") else self.result.model["architecture"]

    @property
    def stored_code(self) -> dict[str, StoredCode]:
        return stored_code(self.config, self.code, self.folder)

    def has_test_images_of(self, other: "Run") -> bool:
        """Their files tell where their pixels cannot, since two models may take different sizes."""
        ours, theirs = self.split["test"], other.split["test"]
        same_files = "test" in self.files and self.files["test"] == other.files.get("test")
        return (self.classes, ours["rows"]) == (other.classes, theirs["rows"]) and (ours == theirs or same_files)

    def model_code(self, trust: Trust) -> str | None:
        """The user's function that builds its network, if there is one."""
        code = self.stored_code.get("model")
        return code.open(trust) if code else None

    def load_backbone(self, trust: Trust = NO_TRUST) -> "Backbone":
        from tst_utils.models.build import load_backbone

        with reading(self.folder / RUN_RECORD):
            return load_backbone(self.result.model, self.folder, self.model_code(trust))

    def locations(self, given: Locations) -> Locations:
        """The folders of data and cache: those given, else those that the run remembers, if they still exist."""
        data, cache = self.config.data_dir, self.config.cache_dir
        return Locations(
            data_dir=given.data_dir or (data if data and data.exists() else None),
            cache_dir=given.cache_dir or (cache if cache and cache.parent.exists() else None),
        )

    def dataset_loader(self, given: Locations, processes: Processes = ALONE) -> "DatasetLoader":
        from tst_utils.data.splits import DatasetLoader

        return DatasetLoader.of(replace(self.config, **vars(self.locations(given))), processes)
