"""Memory must not grow with the number of steps. Each case needs a fresh heap, and so a process of its own."""

import sys

import pytest
from forked import Script

SCRIPT = """
import sys
from functools import partial
import numpy as np, torch
from tst_utils.config.stages import HeadConfig
from tst_utils.data.feature_set import FeatureSet
from tst_utils.evaluation.run_models import sampled_logits
from tst_utils.evaluation.scoring import EvaluationSets, Predictor, score_model
from tst_utils.models.heads import HeadShape
from tst_utils.scripts.train_head import HeadTrainer, epochs
from tst_utils.training.runtime import Runtime, tune_process

tune_process()
for images in (2048, 20_480):
    data = FeatureSet(np.ones((images, 8), np.float32), np.arange(images) % 1000)
    shape, val = HeadShape("tst", 8, 1000, 8, 3), data.subset(np.arange(1))
    trainer = HeadTrainer(HeadConfig(base=""), shape, range(5), [data], val, Runtime())
    if sys.argv[1] == "training":
        next(epochs(trainer))
    else:
        predictor = Predictor("head", trainer.seeds, lambda: [partial(sampled_logits, trainer.stack, None)])
        score_model(predictor, EvaluationSets(data), 10)
    print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("work", ["training", "scoring"])
@pytest.mark.slow
def test_ten_times_the_images_with_a_thousand_classes_need_little_more_memory(tmp_path, work):
    (tmp_path / "measure.py").write_text(SCRIPT)
    usual, tenfold = map(int, Script(tmp_path / "measure.py", work).finish().split())
    assert tenfold - usual < 200, "megabytes"
