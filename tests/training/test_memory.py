"""Memory must not grow with the number of steps. Each case needs a fresh heap, and so a process of its own."""

import sys

import pytest
from helpers import finish, start

SCRIPT = """
import sys
import numpy as np, torch
from tst_utils.config.stage_settings import HeadConfig
from tst_utils.evaluation.predictors import sampling
from tst_utils.evaluation.rows import outcomes_and_gaps
from tst_utils.training.feature_store import FeatureSet
from tst_utils.models.heads.stack import HeadShape
from tst_utils.training.runtime import tune_process
from tst_utils.training.stage2.head_loop import HeadTrainer

tune_process()
for images in (2048, 20_480):
    data = FeatureSet(np.ones((images, 8), np.float32), np.arange(images) % 1000)
    shape, val = HeadShape(8, 1000, 8, 3, False), data.subset(np.arange(1))
    trainer = HeadTrainer(HeadConfig(base=""), shape, range(5), [data], val)
    if sys.argv[1] == "training":
        trainer.advance()
    else:
        outcomes_and_gaps(sampling(trainer.stack.requires_grad_(False), None), "test", data, 10)
    print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("work", ["training", "scoring"])
def test_ten_times_the_images_with_a_thousand_classes_need_little_more_memory(work):
    usual, tenfold = map(int, finish(start(sys.executable, "-c", SCRIPT, work)).stdout.split())
    assert tenfold - usual < 200, "megabytes"
