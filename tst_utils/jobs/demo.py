"""All three steps in a few minutes, offline, on the sample of Fashion-MNIST that ships in the package."""

from tst_utils.config.job_settings import DemoConfig
from tst_utils.config.stage_settings import BaseConfig, EvalConfig, HeadConfig
from tst_utils.evaluation.results import Evaluation
from tst_utils.jobs.evaluate.publish import evaluate_and_publish
from tst_utils.system.console import say
from tst_utils.system.user_code import NO_TRUST
from tst_utils.training.runtime import Runtime
from tst_utils.training.stage1.train_base import train_base
from tst_utils.training.stage2.train_head import train_head


def run_demo(config: DemoConfig, runtime: Runtime) -> Evaluation:
    say("Step 1 of 3: train a small WRN until it overfits, as the paper's does in 600 epochs.")
    base = BaseConfig(
        dataset="demo",
        model="wrn-10-1",
        epochs=config.epochs,
        batch_size=64,
        lr=0.01,
        schedule="one-cycle",
        bn_momentum=0.1,
        select="last",
        limit=config.limit,
        out=config.out,
        cache_dir=config.cache_dir,
    )
    train_base(base, runtime)
    say("Step 2 of 3: freeze its features, and train a TST and a V-TST head on them.")
    for method in ("tst", "vtst"):
        train_head(
            HeadConfig(base=config.out, method=method, latent_dim=64, lr=3e-4, seeds=("0-4",)), runtime, NO_TRUST
        )
    say("Step 3 of 3: evaluate on clean images, on corrupted ones, and on a class that training never saw.")
    return evaluate_and_publish(EvalConfig(run=config.out), runtime)
