import importlib.util
import json
import sys

import pytest

from tst_utils import TstError
from tst_utils.console import ignore
from tst_utils.data.classes import imagenet_names, match_classes, match_further, read_classes

TENCH, CRANE_BIRD, CRANE_MACHINE, TISSUE = "n01440764", "n02012849", "n03126707", "n15075141"
needs_timm = pytest.mark.skipif(not importlib.util.find_spec("timm"), reason="ImageNet's list is timm's")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ufeffcat\r\n big dog \r\n\r\n", ("cat", "big dog")),
        ("0 cat\n1: Ba\u0308r", ("cat", "Bär")),
        ("1 euro\n2 euro", ("1 euro", "2 euro")),
        ('["cat", 7]', ("cat", "7")),
        ('{"1": "dog", "0": "cat"}', ("cat", "dog")),
        ('{"dog": 1, "cat": 0}', ("cat", "dog")),
        (json.dumps({"id2label": {number: f"c{number}" for number in range(11)}}), tuple(f"c{n}" for n in range(11))),
        ('{"0": ["n01440764", "tench"], "1": ["n01443537", "goldfish"]}', ("n01440764, tench", "n01443537, goldfish")),
        ("n01440764 tench\nn01443537 goldfish", ("n01440764, tench", "n01443537, goldfish")),
    ],
)
def test_class_files(tmp_path, text, expected):
    (tmp_path / "classes").write_text(text)
    assert read_classes(tmp_path / "classes") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cat\n\ndog", "Class 1 .* has no name"),
        ("cat,dog", "two classes or more"),
        ('{"cat": 1, "dog": 2}', "not numbered from 0 to 1"),
        ('{"cat": 0, "dog": 0}', "not numbered"),
        ('["cat", null]', "not a name"),
        ('["cat"', "Cannot read"),
    ],
)
def test_faulty_class_files(tmp_path, text, message):
    (tmp_path / "classes").write_text(text)
    with pytest.raises(TstError, match=message):
        read_classes(tmp_path / "classes")


@pytest.fixture
def without_timm(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm.data", None)
    imagenet_names.cache_clear()
    yield
    imagenet_names.cache_clear()


def test_without_timm_folder_ids_match_only_themselves(without_timm):
    with pytest.raises(TstError, match="pip install timm"):
        match_classes([TENCH, TISSUE], [str(number) for number in range(1000)], ignore)
    assert match_classes([TENCH, TISSUE], [TISSUE, TENCH], ignore) == [1, 0]


@needs_timm
@pytest.mark.parametrize("background", [[], ["background"]])
@pytest.mark.parametrize("library", ["timm", "torchvision", "unnamed"])
def test_imagenets_folder_ids_match_an_imagenet_model(library, background):
    from torchvision.models import ResNet18_Weights

    names = ResNet18_Weights.DEFAULT.meta["categories"] if library == "torchvision" else imagenet_names().values()
    outputs = [*background, *names]
    if library == "unnamed":
        outputs = [str(number) for number in range(len(outputs))]
    expected = [position + len(background) for position in (0, 134, 517)]
    assert match_classes([TENCH, CRANE_BIRD, CRANE_MACHINE], outputs, ignore) == expected
    assert match_further([TENCH, TISSUE], {TENCH: expected[0]}, outputs)[TISSUE] == len(outputs) - 1
    assert match_classes([TENCH, "n99999999"], outputs, ignore) is None


@needs_timm
def test_folder_ids_match_other_models_by_name_alone():
    assert match_classes([TENCH, TISSUE], ["toilet tissue", "cat", "Tench"], ignore) == [2, 0]
    assert match_classes([TENCH, TISSUE], [f"species {number}" for number in range(1000)], ignore) is None


@needs_timm
def test_numbered_classes_pass_over_a_background_class():
    numbers = [str(number) for number in range(1000)]
    assert match_classes(numbers, ["background", *imagenet_names().values()], ignore) == list(range(1, 1001))
