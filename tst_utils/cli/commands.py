"""Each command's settings and its action."""

from collections.abc import Callable
from typing import Any

from tst_utils.cli import engineering, research
from tst_utils.config import calibrate_settings, job_settings, stage_settings
from tst_utils.config.settings import Settings

COMMANDS: dict[str, tuple[type[Settings], Callable[[Any], None]]] = {
    "demo": (job_settings.DemoConfig, research.demo),
    "train-base": (stage_settings.BaseConfig, research.stage1),
    "train-head": (stage_settings.HeadConfig, research.stage2),
    "evaluate": (stage_settings.EvalConfig, research.evaluate),
    "study": (job_settings.StudyConfig, research.study),
    "calibrate": (calibrate_settings.CalibrateConfig, engineering.calibrate),
    "predict": (job_settings.PredictConfig, engineering.predict),
    "check": (job_settings.CheckConfig, engineering.check),
    "export": (job_settings.ExportConfig, engineering.export),
    "features": (calibrate_settings.FeaturesConfig, engineering.features),
    "score": (job_settings.ScoreConfig, engineering.score),
    "cache": (job_settings.CacheConfig, engineering.cache),
}
