"""Each command's settings and its action."""

from collections.abc import Callable
from typing import Any

from tst_utils.cli import engineering, research
from tst_utils.config import commands, stages
from tst_utils.config.options import Settings

COMMANDS: dict[str, tuple[type[Settings], Callable[[Any], None]]] = {
    "demo": (commands.DemoConfig, research.demo),
    "train-base": (stages.BaseConfig, research.stage1),
    "train-head": (stages.HeadConfig, research.stage2),
    "evaluate": (stages.EvalConfig, research.evaluate),
    "study": (commands.StudyConfig, research.study),
    "calibrate": (commands.CalibrateConfig, engineering.calibrate),
    "predict": (commands.PredictConfig, engineering.predict),
    "check": (commands.CheckConfig, engineering.check),
    "export": (commands.ExportConfig, engineering.export),
    "features": (commands.FeaturesConfig, engineering.features),
    "score": (commands.ScoreConfig, engineering.score),
    "cache": (commands.CacheConfig, engineering.cache),
}
