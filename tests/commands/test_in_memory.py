"""Models and images that a program holds give what the same ones on disk give."""

import json
import os
import shutil

import datasets
import numpy as np
import pandas
import pytest
import timm
import torch
from helpers import NO_ONNX, NO_PROMISE, record_of, refusal, run_tst, write_class_folders
from PIL import Image
from safetensors.numpy import load_file
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)
from torchvision import transforms
from torchvision.datasets import ImageFolder
from transformers import AutoImageProcessor, AutoModelForImageClassification

import tst_utils
from tst_utils import Preprocessing, TstError

CROPPING = Preprocessing.of(32, [0.4, 0.5, 0.6], [0.2, 0.25, 0.3], resize=40)
QUICK = {"error_rate": "none", "precision": "bf16"}


def transform(preprocessing=CROPPING, *first):
    steps = transforms.Resize(40), transforms.CenterCrop(32), transforms.ToTensor()
    return transforms.Compose([*first, *steps, transforms.Normalize(preprocessing.mean, preprocessing.std)])


def hugging_face(folder, **columns):
    files = ImageFolder(folder)
    rows = {"image": [path for path, _ in files.samples], "label": files.targets} | columns
    dataset = datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image())
    return dataset.cast_column("label", datasets.ClassLabel(names=files.classes))


def pixels_of(folder):
    return np.stack([image for image, _ in ImageFolder(folder)])


def names_of(folder):
    return [path.parent.name for path in sorted(folder.glob("*/*"))]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, folder):
        self.items = [{"img": path, "label": path.parent.name} for path in sorted(folder.glob("*/*"))]

    def __iter__(self):
        return iter(self.items)


FORMS = {
    "torch": ImageFolder,
    "0 to 1": lambda folder: ImageFolder(folder, transforms.Compose([transforms.Resize(40), transforms.ToTensor()])),
    "joined": lambda folder: ConcatDataset([Subset(ImageFolder(folder), rows) for rows in (range(9), range(9, 36))]),
    "frame": lambda folder: pandas.DataFrame({"path": sorted(map(str, folder.glob("*/*"))), "label": names_of(folder)}),
    "unzipped": lambda folder: tuple(zip(*zip(pixels_of(folder), names_of(folder), strict=True), strict=True)),
    "other column": lambda folder: hugging_face(folder).rename_column("image", "scan"),
    "normalised": lambda folder: ImageFolder(folder, transform()),
    "float16": lambda folder: ImageFolder(folder, lambda image: transform()(image).half()),
    "loader": lambda folder: DataLoader(ImageFolder(folder, transform()), 7, shuffle=True, drop_last=True),
    "stream": lambda folder: DataLoader(Stream(folder), 7),
    "datasets": hugging_face,
    "transformed": lambda folder: hugging_face(folder).with_transform(lambda rows: {"pixel_values": 0}),
    "mapped": lambda folder: hugging_face(folder).map(
        lambda row: {"pixel_values": transform()(row["image"])}, remove_columns="image"
    ),
    "streaming": lambda folder: hugging_face(folder).to_iterable_dataset(),
    "arrays": lambda folder: (pixels_of(folder), names_of(folder)),
    "paths": lambda folder: (sorted(folder.glob("*/*")), np.array(names_of(folder))),
    "tensors": lambda folder: (torch.tensor(pixels_of(folder)).permute(0, 3, 1, 2), names_of(folder)),
}


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return timm.create_model("test_resnet", num_classes=3)


@pytest.fixture(scope="module")
def from_folders(network, tmp_path_factory):
    place = tmp_path_factory.mktemp("folders")
    photos = write_class_folders(place / "photos", 12)
    return photos, tst_utils.calibrate(network, photos, place / "model", preprocessing=CROPPING, **QUICK)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_model_and_the_answers_of_the_folder(network, from_folders, tmp_path, form):
    photos, model = from_folders
    data = FORMS[form](photos)
    # The folder takes it for a repeat only if the pixels, the labels, the classes and the weights are the same.
    shutil.copytree(model.source, tmp_path / "model")
    assert (
        tst_utils.calibrate(network, data, tmp_path / "model", preprocessing=CROPPING, **QUICK).identity
        == model.identity
    )
    assert model.predict_many(data) == model.predict_many(sorted(photos.glob("*/*")))


@pytest.mark.parametrize("form", ["loader", "datasets", "arrays"])
def test_a_check_reads_the_labels_of_a_data_set(from_folders, tmp_path, form):
    model, new = from_folders[1], write_class_folders(tmp_path / "new", 20, skip=12)
    ours, expected = tst_utils.check(model, FORMS[form](new)), tst_utils.check(model, new)
    assert ours["labelled"] == 60
    assert ours | {"notes": []} == expected | {"notes": []}
    assert ("already normalised" in str(ours["notes"])) == (form == "loader")
    assert "accuracy" not in tst_utils.check(model, TensorDataset(torch.tensor(pixels_of(new))))


def test_a_loader_keeps_to_its_sampler_and_a_subset_to_its_rows(from_folders):
    photos, model = from_folders
    expected = model.predict_many(sorted(photos.glob("*/*"))[5:9])
    assert model.predict_many(DataLoader(ImageFolder(photos), sampler=SubsetRandomSampler(range(5, 9)))) == expected
    assert model.predict_many(Subset(ImageFolder(photos), range(5, 9))) == expected
    weighted = WeightedRandomSampler([5 <= row < 9 for row in range(36)], 99)
    assert model.predict_many(DataLoader(ImageFolder(photos), sampler=weighted)) == expected
    assert model.predict(pixels_of(photos)[5]) == expected[0]


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda own: ImageFolder(own, transform(Preprocessing.of(32, [0.5] * 3, [0.5] * 3))), "neither pixels of 0"),
        (lambda own: ImageFolder(own, transform(CROPPING, transforms.RandomHorizontalFlip())), "augmentation"),
        (lambda own: (pixels_of(own).astype(np.float32), names_of(own)), "floats from 0 to 255"),
        (lambda own: (pixels_of(own).astype(np.int64), names_of(own)), "must be uint8"),
        (lambda own: (pixels_of(own), names_of(own)[1:]), "36 images and 35 labels"),
        (lambda own: ImageFolder(own, transforms.ToTensor()), "may or may not be cropped"),
        (
            lambda own: ConcatDataset([ImageFolder(own), TensorDataset(torch.tensor(pixels_of(own)), torch.ones(36))]),
            "differently",
        ),
        (pixels_of, "no labels"),
        (lambda own: {"first": hugging_face(own)}, "train, val and test"),
        (lambda own: [], "no images"),
    ],
)
def test_what_could_be_misread_is_refused(network, from_folders, tmp_path, form, message):
    torch.manual_seed(0)
    with pytest.raises(TstError, match=message):
        tst_utils.calibrate(network, form(from_folders[0]), tmp_path / "model", preprocessing=CROPPING, **QUICK)


def test_a_dataset_dict_keeps_its_splits_and_its_groups(network, from_folders, tmp_path):
    test = write_class_folders(tmp_path / "test", 5, skip=12)
    splits = {
        "validation": hugging_face(from_folders[0], patient_id=[row // 2 for row in range(36)]),
        "test": hugging_face(test, patient_id=[0, *range(100, 114)]),
    }
    out = tmp_path / "model"
    tst_utils.calibrate(network, datasets.DatasetDict(splits), out, preprocessing=CROPPING, **QUICK)
    assert record_of(out)["held_out"]["pool"] == 18
    assert json.loads((out / "evaluation.json").read_text())["images"] == {"val": 36, "test": 14}


def test_a_transformers_model_brings_its_classes_and_is_stored_with_its_weights(tiny_vit, from_folders, tmp_path):
    photos, network = from_folders[0], AutoModelForImageClassification.from_pretrained(tiny_vit).train()
    run_tst("calibrate", "--model", f"hf:{tiny_vit}", "--data", photos, *NO_PROMISE, *NO_ONNX, "--out", tmp_path / "a")
    for name, processor in {"b": None, "c": AutoImageProcessor.from_pretrained(tiny_vit)}.items():
        model = tst_utils.calibrate(network, hugging_face(photos), tmp_path / name, preprocessing=processor, **QUICK)
        assert (model.classes, network.training) == (("Trouser", "Sandal", "Coat"), True)
        assert record_of(tmp_path / name)["backbone"] == record_of(tmp_path / "a")["backbone"]
        np.testing.assert_equal(*(load_file(tmp_path / own / "held-out.safetensors") for own in ("a", name)))
    network.name_or_path = ""
    with pytest.raises(TstError, match="image processor as `preprocessing`"):
        tst_utils.calibrate(network, photos, tmp_path / "d", **QUICK)


@pytest.mark.slow
def test_a_timm_model_with_changed_layers_is_stored_as_it_runs(from_folders, tmp_path):
    network = timm.create_model("test_resnet", num_classes=3)
    network.act1 = torch.nn.Tanh()
    classes, photos = ["Coat", "Sandal", "Trouser"], from_folders[0]
    model = tst_utils.calibrate(network, photos, tmp_path / "model", classes=classes, error_rate="none")
    assert record_of(tmp_path / "model")["backbone"]["architecture"] == "onnx"
    photo = Image.open(next(photos.glob("*/*")))
    own = timm.data.create_transform(**timm.data.resolve_model_data_config(network))(photo)
    np.testing.assert_allclose(model.preprocess(photo), own, atol=1e-5)


@pytest.mark.parametrize(
    ("best", "taken", "said"),
    [("/else/checkpoint-9", 9, "found the best"), (None, 10, "no best"), ("checkpoint-3", 10, "is gone")],
)
def test_an_output_folder_of_trainer_gives_its_best_or_last_whole_checkpoint(
    tiny_vit, images, tmp_path, best, taken, said
):
    out = tmp_path / "out"
    for step in (9, 10, 11):
        (out / f"checkpoint-{step}").mkdir(parents=True)
    shutil.copytree(tiny_vit, out / f"checkpoint-{taken}", dirs_exist_ok=True)
    (out / f"checkpoint-{taken}/preprocessor_config.json").rename(out / "preprocessor_config.json")
    for step in (9, 10):
        (out / f"checkpoint-{step}/trainer_state.json").write_text(json.dumps({"best_model_checkpoint": best}))
    log = run_tst("features", f"hf:{out}", "--data", images, "--limit", 3, "--out", tmp_path / "a.npz").stderr
    assert f"Using checkpoint-{taken}" in log
    assert said in log


def test_a_check_takes_a_programs_numbers_for_outputs_and_passes_over_damage(from_folders, tmp_path):
    model, new = from_folders[1], write_class_folders(tmp_path / "new", 20, ["Sandal"], skip=12)
    expected, label = tst_utils.check(model, new)["per_class"], model.classes.index("Sandal")
    assert tst_utils.check(model, (pixels_of(new), [label] * 20))["per_class"] == expected
    (new / "Sandal").rename(new / "Coat")
    assert tst_utils.check(model, ImageFolder(new, target_transform=lambda _: label))["per_class"] == expected
    assert tst_utils.check(model, (pixels_of(new), [-1] * 20), unlabelled=True)["n"] == 20
    (new / "Coat/0.png").write_bytes(b"junk")
    assert model.predict_many(ImageFolder(new))[0] is None
    with pytest.raises(TstError, match="cannot read its row 0"):
        model.predict_many(ImageFolder(new, transform()))


def test_only_a_librarys_classifier_is_taken_for_one():
    from tst_utils.models.modules import library_module
    from tst_utils.models.supplied import NOTHING_SUPPLIED

    own = torch.nn.Linear(2, 2)
    own.config, own.save_pretrained = {}, print
    for network in (own, timm.create_model("test_resnet", num_classes=0)):
        assert library_module(network, NOTHING_SUPPLIED) is None
    network = timm.create_model("test_vit", img_size=32)
    network.head = torch.nn.Linear(network.num_features, 3)
    loaded, name = library_module(network, NOTHING_SUPPLIED)
    assert (name, loaded.classes, loaded.backbone.preprocessing.geometry.size) == (
        "timm:test_vit",
        tuple("012"),
        (32, 32),
    )


def test_checkpoints_of_two_runs_are_refused(images, tmp_path):
    for step in (8, 4):
        (folder := tmp_path / f"out/checkpoint-{step}").mkdir(parents=True)
        (folder / "trainer_state.json").write_text(json.dumps({"max_steps": step}))
        os.utime(folder / "trainer_state.json", (100 - step,) * 2)
    assert "another run" in refusal("features", f"hf:{tmp_path}/out", "--data", images, "--out", tmp_path / "a.npz")


def test_a_compiled_adapter_is_merged_in_a_copy(tiny_vit):
    from peft import LoraConfig, get_peft_model

    from tst_utils.models.modules import library_module, plain_copy
    from tst_utils.models.supplied import NOTHING_SUPPLIED

    lora = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(AutoModelForImageClassification.from_pretrained(tiny_vit), lora).eval()
    loaded, name = library_module(plain_copy(torch.compile(adapted)), NOTHING_SUPPLIED)
    pixels = torch.rand(1, 3, 224, 224)
    assert (name, any("lora" in key for key in adapted.state_dict())) == ("hf:ViTForImageClassification", True)
    torch.testing.assert_close(loaded.backbone(pixels), adapted(pixels).logits, atol=1e-4, rtol=0)


def test_a_checkpoints_own_processor_wins_over_the_one_beside_it(tiny_vit, tmp_path):
    from tst_utils.models.build import load_pretrained

    (shutil.copytree(tiny_vit, tmp_path / "checkpoint-1") / "trainer_state.json").write_text("{}")
    AutoImageProcessor.from_pretrained(tiny_vit, image_mean=[0.1] * 3).save_pretrained(tmp_path)
    assert load_pretrained(f"hf:{tmp_path}").backbone.preprocessing.mean == (0.5,) * 3
