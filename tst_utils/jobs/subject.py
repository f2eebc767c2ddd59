"""The model that `tst calibrate` or `tst features` works on."""

import copy
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from tst_utils.config.names import check_trained_model, is_library_model
from tst_utils.data.preprocessing import Preprocessing
from tst_utils.errors import TstError
from tst_utils.models.backbones.building import load_pretrained
from tst_utils.models.backbones.feature_extractor import Backbone
from tst_utils.system.processes import Processes
from tst_utils.system.user_code import Trust
from tst_utils.training.run import Run


@dataclass(frozen=True)
class Subject:
    backbone: Backbone
    outputs: tuple[str, ...] | None
    name: str | None
    """What `save_backbone` stores it as. None for a user's own network."""
    run: Run | None = None

    @classmethod
    def named(cls, model: str, trust: Trust, processes: Processes) -> "Subject":
        check_trained_model(model)
        if is_library_model(model):
            loaded = load_pretrained(model, processes)
            if loaded.classes is None:  # Its stand-in classifier is random, and the cache's keys cover all weights.
                for parameter in loaded.backbone.classifier.parameters():
                    nn.init.zeros_(parameter)
            return cls(loaded.backbone, loaded.classes, model)
        run = Run.open(Path(model))
        return cls(run.load_backbone(trust), run.classes, run.architecture, run)

    @classmethod
    def of_module(cls, module: nn.Module, outputs: tuple[str, ...] | None, preprocessing: Preprocessing) -> "Subject":
        # A copy, so that the caller's module keeps its mode and device.
        backbone = Backbone(copy.deepcopy(module), preprocessing, foreign=True)
        if outputs is not None and len(outputs) != backbone.classifier.out_features:
            raise TstError(f"The model has {backbone.classifier.out_features} outputs, but {len(outputs)} class names.")
        return cls(backbone, outputs, None)
