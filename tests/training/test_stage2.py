import shutil

import pytest
import torch
from helpers import (
    QUICK_EVALUATION,
    QUICK_HEAD,
    TINY,
    contents,
    load_run,
    refusal,
    results,
    run_tst,
    same_tensors,
    tensorboard_steps,
)
from safetensors.torch import load_file

from tst_utils.config.stages import BaseConfig, HeadConfig
from tst_utils.models import heads
from tst_utils.training.run import Run
from tst_utils.training.stored_head import stored_heads
from tst_utils.training.tracking import read_curves


def head(run, *flags):
    return run_tst("train-head", "--base", run, *QUICK_HEAD, *flags)


def test_defaults_are_the_papers():
    config = HeadConfig(base="run").resolved(BaseConfig())
    assert (config.epochs, config.batch_size, config.lr, config.layers, config.views) == (40, 256, 1e-4, 3, 8)
    assert config.seed_list == tuple(range(10))
    on_vit = HeadConfig(base="run").resolved(BaseConfig(model="vit-b16", dataset="tiny-imagenet"))
    assert (on_vit.epochs, on_vit.batch_size, on_vit.views) == (5, 64, 1)


def test_a_second_head_and_a_second_evaluation_run_no_backbone_pass(run, tmp_path, backbone_passes):
    cache, shifted = ("--cache-dir", tmp_path / "cache"), ("--corruptions", "noise", "--resamples", 100)
    head(run, *cache, "--views", 2)
    assert sum(backbone_passes) == 3 * 300
    run_tst("evaluate", run, *cache, *shifted)
    assert sum(backbone_passes) == (3 + 2 + 5 + 1) * 300
    backbone_passes.clear()
    head(run, *cache, "--views", 2, "--method", "vtst", "--seeds", "0-3", "--epochs", 3)
    run_tst("evaluate", run, *cache, *shifted, "--mc-samples", 3)
    assert backbone_passes == []


def test_more_seeds_and_epochs_extend_a_head(run, monkeypatch):
    head(run, "--method", "vtst", "--name", "once", "--seeds", "0-4", "--epochs", 4)
    monkeypatch.setattr(heads, "GROUP_SEEDS", 2)
    head(run, "--method", "vtst", "--name", "twice")
    head(run, "--method", "vtst", "--name", "twice", "--seeds", "2-4", "--epochs", 4)
    for seed in range(5):
        same_tensors(run / f"heads/once/seed-{seed}.safetensors", run / f"heads/twice/seed-{seed}.safetensors", 1e-5)
        assert tensorboard_steps(run / f"tensorboard/heads/twice/seed-{seed}") == [1, 2, 3, 4]
    tags = read_curves(run / "tensorboard/heads/once/seed-0").keys()
    assert tags >= {f"train/{name}" for name in ("loss", "accuracy", "ece", "kl", "variance", "images_per_second")}


def test_a_finished_head_is_left_alone(run):
    head(run)
    before = contents(run)
    assert "already trained" in head(run, "--seeds", 1).stderr
    assert "--lr is 0.003 there and 0.1 here" in refusal("train-head", "--base", run, *QUICK_HEAD, "--lr", 0.1)
    assert "already trained for 2" in refusal("train-head", "--base", run, *QUICK_HEAD, "--epochs", 1)
    assert contents(run) == before


def test_a_diverging_head_leaves_the_others_whole(run):
    head(run)
    assert "no longer finite" in refusal("train-head", "--base", run, *QUICK_HEAD, "--name", "wild", "--lr", 1e30)
    assert "wild has not finished" in run_tst("evaluate", run, *QUICK_EVALUATION).stderr
    assert {key[0] for key in results(run)} == {"base", "temperature", "tst-z8"}


def test_heads_of_earlier_base_weights_are_never_mixed_in(tmp_path):
    base = *TINY, "--limit", 50, "--select", "last", "--out", tmp_path
    run_tst("train-base", *base, "--epochs", 1)
    head(tmp_path)
    old = (tmp_path / "heads/tst-z8/seed-0.safetensors").read_bytes()
    run_tst("train-base", *base, "--epochs", 2)
    assert "earlier weights" in run_tst("evaluate", tmp_path, *QUICK_EVALUATION).stderr
    assert {key[0] for key in results(tmp_path)} == {"base", "temperature"}
    head(tmp_path)
    assert [path.read_bytes() for path in tmp_path.glob("outdated-heads/*/tst-z8/seed-0.safetensors")] == [old]
    assert (tmp_path / "heads/tst-z8/seed-0.safetensors").read_bytes() != old


def test_reestimated_batch_norm_has_the_datas_statistics_and_leaves_the_base_alone(tmp_path, stored_run):
    run_tst("train-base", *TINY, "--model", "wrn-10-1", "--limit", 60, "--epochs", 1, "--out", tmp_path)
    run_tst("evaluate", tmp_path, *QUICK_EVALUATION)
    before = results(tmp_path)
    head(tmp_path, "--reestimate-bn")
    run_tst("evaluate", tmp_path, *QUICK_EVALUATION)
    assert before.items() < results(tmp_path).items()

    run = Run.open(tmp_path)
    loaded_run = load_run(tmp_path)
    pixels = loaded_run.store()._input(loaded_run.splits.sets["train"].read(0, 60), None)
    statistics = load_file(run.batch_norm_statistics)
    torch.testing.assert_close(
        statistics["network.blocks.0.bn1.running_mean"],
        run.load_backbone().network.stem(pixels).mean((0, 2, 3)),
        atol=1e-4,
        rtol=0,
    )
    kept = stored_heads(run)["tst-z8-bn"].seed_info()[0]["selection"]["validation"]["nll"]
    assert results(tmp_path)["tst-z8-bn", "0", "", "val", "nll"] == pytest.approx(kept, rel=1e-5)
    assert "has none" in refusal("train-head", "--base", stored_run, "--reestimate-bn")


def test_a_setting_that_the_head_does_not_have_is_refused(stored_run):
    assert "latent layer" in refusal("train-head", "--base", stored_run, "--method", "vtst", "--layers", 1)
    assert "V-TST only" in refusal("train-head", "--base", stored_run, "--train-samples", 5)


@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler on a CPU")
def test_compiled_heads_equal_eager_ones(run):
    for name, flags in {"eager": [], "compiled": ["--compile"]}.items():
        head(run, "--method", "vtst", "--batch-size", 100, "--name", name, *flags)
    same_tensors(run / "heads/eager/seed-1.safetensors", run / "heads/compiled/seed-1.safetensors", 1e-4)
