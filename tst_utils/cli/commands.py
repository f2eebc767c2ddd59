"""Each command's settings and its action."""

from collections.abc import Callable
from typing import Any

from tst_utils.cli import engineering, research
from tst_utils.config import products, stages
from tst_utils.config.settings import Settings

COMMANDS: dict[str, tuple[type[Settings], Callable[[Any], None]]] = {
    "demo": (products.DemoConfig, research.demo),
    "train-base": (stages.BaseConfig, research.train_base),
    "train-head": (stages.HeadConfig, research.train_head),
    "evaluate": (stages.EvalConfig, research.evaluate),
    "study": (products.StudyConfig, research.study),
    "calibrate": (products.CalibrateConfig, engineering.calibrate),
    "predict": (products.PredictConfig, engineering.predict),
    "export": (products.ExportConfig, engineering.export),
    "score": (products.ScoreConfig, engineering.score),
    "cache": (products.CacheConfig, engineering.cache),
}
