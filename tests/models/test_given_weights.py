import argparse
import collections
import enum
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tst_utils import TstError
from tst_utils.config.inputs import ModelSettings
from tst_utils.models.supplied import SuppliedSettings
from tst_utils.models.weights import with_given_weights


class HyperParameters(dict):
    pass


class Colour(enum.Enum):
    RED = 1


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def build(outputs):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, outputs or 10))


STATE, OTHER = build(3).state_dict(), build(3).state_dict()


def under(prefix, state=STATE):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.fixture
def load(tmp_path):
    def load(content, name="weights.pth", notes=None, **flags):
        if content is not None:
            (save_file if name.endswith(".safetensors") else torch.save)(content, tmp_path / name)
        supplied = SuppliedSettings(
            ModelSettings(weights=tmp_path / name, **flags), note=([] if notes is None else notes).append
        )
        return with_given_weights(build, supplied).state_dict()

    return load


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (STATE, "plain.pt"),
        (under("module."), "parallel.safetensors"),
        ({"state_dict": under("model._orig_mod."), "epoch": 3, "best": torch.tensor(0.9)}, "lightning.ckpt"),
        ({"model": under("_orig_mod.module."), "optimizer": {"state": {0: {"step": torch.ones(1)}}}}, "last.pth.tar"),
        ({name.replace("0.", "0._orig_mod."): tensor for name, tensor in STATE.items()}, "part-compiled.pth"),
        ({name: tensor for name, tensor in STATE.items() if "num_batches" not in name}, "early.pth"),
        ({"model": STATE, "best": STATE}, "twice.pth"),
    ],
)
def test_wrappers_are_taken_off_and_the_class_count_comes_from_the_weights(load, content, name):
    torch.testing.assert_close(load(content, name), STATE, atol=0, rtol=0)


def test_objects_beside_the_weights_are_passed_over_and_never_run(load, tmp_path):
    settings = HyperParameters(
        args=argparse.Namespace(lr=0.1, folder=tmp_path),
        loss=nn.CrossEntropyLoss(),
        numbers=[np.float64(0.5), np.arange(3), Colour.RED, collections.defaultdict(list)],
        trap=Touches(tmp_path / "touched"),
    )
    torch.testing.assert_close(load({"state_dict": under("net."), "hyper_parameters": settings}), STATE)
    assert not (tmp_path / "touched").exists()


def test_half_precision_is_widened_and_said(load):
    halves, notes = {name: tensor.half() for name, tensor in STATE.items()}, []
    assert torch.equal(load(halves, notes=notes)["3.weight"], halves["3.weight"].float())
    assert "float16" in notes[0]


@pytest.mark.parametrize(
    ("content", "key"),
    [
        ({"state_dict": OTHER, "state_dict_ema": under("module.")}, "state_dict_ema"),
        ({"state_dict": under("model.", OTHER) | under("ema.module.")}, "state_dict.ema.module"),
        (STATE | under("ema.", OTHER), "."),
    ],
)
def test_one_of_several_sets_of_weights_must_be_named(load, content, key):
    with pytest.raises(TstError, match=r"several sets.*--weights-key"):
        load(content)
    with pytest.raises(TstError, match="Unknown --weights-key"):
        load(content, weights_key="teacher")
    torch.testing.assert_close(load(content, weights_key=key), STATE)


def test_averaged_weights_of_another_form_are_not_passed_over_in_silence(load):
    notes = []
    load({"model": STATE, "ema": {"shadow_params": list(OTHER.values())}}, notes=notes)
    assert "the weights in model are used, and not ema" in notes[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (STATE | {"4.weight": torch.ones(1)}, "extra: 4.weight"),
        ({name: tensor for name, tensor in STATE.items() if not name.startswith("3.")}, "missing: 3.bias"),
        (STATE | {"3.weight": torch.ones(3, 7)}, "wrong shape"),
        (under("model.") | {"head.weight": torch.ones(1)}, "lacks: head.weight.*--weights-key model"),
        ({"fc.kernel": torch.ones(1)}, "No key"),
        (build(3), "whole pickled module.*state_dict"),
        ({"model": build(3), "epoch": torch.ones(1)}, "whole pickled module"),
        ([1, 2], "no named tensors"),
        (None, "does not exist"),
    ],
)
def test_what_does_not_fit_is_named(load, content, message):
    with pytest.raises(TstError, match=message):
        load(content)


def test_torchscript_and_other_files_are_named(load, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(nn.Linear(2, 2)).save(tmp_path / "script.pt")
    (tmp_path / "page.pth").write_text("<html>Not found</html>")
    for name, message in {"script.pt": "TorchScript", "page.pth": "no checkpoint"}.items():
        with pytest.raises(TstError, match=message):
            load(None, name)
