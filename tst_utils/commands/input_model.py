"""The model that `tst calibrate` or `tst features` works on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from tst_utils.config.commands import CalibrateConfig, FeaturesConfig
from tst_utils.config.inputs import ModelSettings, PixelSettings
from tst_utils.config.names import check_trained_model, is_network_name
from tst_utils.console import Notes
from tst_utils.data.classes import BACKGROUND, IMAGENET_CLASSES, read_classes
from tst_utils.data.preprocessing import Preprocessing
from tst_utils.errors import TstError
from tst_utils.models.backbone import Backbone
from tst_utils.models.build import load_pretrained
from tst_utils.models.modules import library_module, plain_copy
from tst_utils.models.onnx_classifier import OnnxClassifier
from tst_utils.models.pretrained import given_processor
from tst_utils.models.supplied import NOTHING_SUPPLIED, PretrainedModel, SuppliedSettings
from tst_utils.parallel import Processes
from tst_utils.plugins import Trust
from tst_utils.training.run import Run

TAKES_WEIGHTS = ("torchvision:", "timm:", "py:")


@dataclass(frozen=True)
class LoadedModel:
    """A user's model as the flags name it, before any calibration."""

    backbone: Backbone
    outputs: tuple[str, ...] | None
    """The class of each output. None where it has no classifier, or is to get a new one."""
    name: str | None
    """What `save_backbone` stores it as. None for a user's own network."""
    run: Run | None = None
    needs_names: bool = False
    why_no_classifier: str | None = None
    """Both as in `PretrainedModel`."""
    notes: tuple[str, ...] = ()
    """What was assumed in loading it."""

    @classmethod
    def of(
        cls,
        config: CalibrateConfig | FeaturesConfig,
        processes: Processes,
        module: nn.Module | None = None,
        classes: Sequence[str] | None = None,
        preprocessing: Any = None,
    ) -> "LoadedModel":
        """The model that the settings name and complete. The last three arguments are for a call from Python."""
        model, notes = str(config.model), Notes()
        if config.weights and not model.startswith(TAKES_WEIGHTS):
            raise TstError(f"{model} brings its own weights. --weights is for torchvision:, timm: and py: models.")
        names = read_classes(config.classes) if config.classes else classes
        names = None if names is None else tuple(map(str, names))
        if not isinstance(preprocessing, Preprocessing | None):
            preprocessing = given_processor(preprocessing, module)
        supplied = SuppliedSettings(ModelSettings.of(config), names, preprocessing, notes.warn)
        if module is None:
            loaded = cls.named(model, config.trust, processes, supplied)
        elif known := library_module(network := plain_copy(module), supplied):
            loaded = replace(cls._pretrained(model, known[0], supplied), name=known[1])
        else:
            backbone = Backbone(network, supplied.whole_preprocessing(), True, supplied.hints)
            loaded = cls(backbone, _checked_names(backbone, supplied), None)
        backbone = loaded.backbone
        if isinstance(backbone.network, OnnxClassifier) and config.precision not in ("auto", "fp32"):
            raise TstError(f"{model} runs in the precision that it was exported with. Drop --precision.")
        if loaded.run:
            check_same_pixels(model, backbone.preprocessing, config)
        backbone.preprocessing = backbone.preprocessing.with_pixels(config)
        if backbone.interface.gray:
            notes.warn("The model takes one channel, so images are turned gray.")
        elif config.channel_order:
            backbone.preprocessing = replace(backbone.preprocessing, bgr=config.channel_order == "bgr")
        if config.new_classifier:
            if not backbone.has_features:
                raise TstError(f"--new-classifier needs features, and {model} gives none.")
            loaded = replace(loaded, outputs=None, needs_names=False, why_no_classifier=None)
        return replace(loaded, notes=tuple(notes.lines))

    @classmethod
    def named(
        cls, model: str, trust: Trust, processes: Processes, supplied: SuppliedSettings = NOTHING_SUPPLIED
    ) -> "LoadedModel":
        check_trained_model(model)
        if is_network_name(model):
            return cls._pretrained(model, load_pretrained(model, processes, supplied), supplied)
        reason = f"does not go with {model}, since a run records its own model"
        ModelSettings.refuse(supplied.flags, reason, but=("new_classifier",))
        if supplied.classes is not None or supplied.preprocessing:
            raise TstError(f"{model} brings its own classes and preprocessing. Drop those arguments.")
        run = Run.open(Path(model))
        return cls(run.load_backbone(trust), run.classes, run.architecture, run)

    @classmethod
    def _pretrained(cls, model: str, loaded: PretrainedModel, supplied: SuppliedSettings) -> "LoadedModel":
        backbone = loaded.backbone
        if loaded.classes is None:
            if supplied.classes:
                raise TstError(f"{model} has no classifier, so there are no outputs for --classes to name.")
            # Its stand-in classifier is random, and the cache's keys cover all weights.
            for parameter in nn.ModuleList(backbone.layers).parameters():
                nn.init.zeros_(parameter)
        names = _checked_names(backbone, supplied)
        stored_as = None if model.startswith("py:") else model
        needs_names = loaded.needs_names and not names
        return cls(backbone, names or loaded.classes, stored_as, None, needs_names, loaded.why_no_classifier)


def _checked_names(backbone: Backbone, supplied: SuppliedSettings) -> tuple[str, ...] | None:
    names = supplied.classes
    if names is None or len(names) == backbone.classes:
        return names
    if (len(names), backbone.classes) == (IMAGENET_CLASSES, IMAGENET_CLASSES + 1):
        supplied.note("The model has 1,001 outputs for 1,000 names, so its first is taken for a background class.")
        return (BACKGROUND, *names)
    raise TstError(
        f"The model has {backbone.interface.columns} outputs, but {len(names)} class names. Name each output, or two "
        "classes for a single one. A tower that gives an embedding is no classifier, and cannot be calibrated."
    )


def check_same_pixels(model: str, stored: Preprocessing, flags: PixelSettings) -> None:
    """A stored model must see images as it did when it was made."""
    if stored.with_pixels(flags) != stored:
        geometry = stored.geometry
        raise TstError(
            f"{model} has its own value range ({geometry.value_range or 'by the type of image'}) and background "
            f"({geometry.background or 'white'}). Drop --value-range and --background."
        )
