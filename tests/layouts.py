"""Small data sets in the layouts of the real ones, and the one way in which tests look at what was read from any."""

import pickle
import tempfile
import zipfile

import datasets
import numpy as np
import scipy.io
from helpers import encode, random_images, refusal, training

from tst_utils.config.inputs import DataSettings
from tst_utils.data.preprocessing import Geometry
from tst_utils.data.splits import DatasetLoader

HUB = {
    "cifar10": ("plain_text", "img", "label", "test", 32),
    "cifar100": ("cifar100", "img", "fine_label", "test", 32),
    "svhn": ("cropped_digits", "image", "label", "test", 32),
    "tiny-imagenet": ("data", "image", "label", "valid", 64),
}
CLASSES = list("0123456789")


def sources_of(place, data_dir=None, **flags):
    """The splits that the data has. A command would have to run a model to show them."""
    return DatasetLoader(data_dir, layout=DataSettings(**flags)).sources(str(place))


def read(place, **flags):
    """Each split's images, by their names without an extension, with their classes."""
    return {
        split: sorted(
            (source.describe(row).rpartition("/")[2].partition(".")[0], source.classes[label])
            for row, label in enumerate(source.labels)
        )
        for split, source in sources_of(place, **flags).items()
    }


def refused(place, *words):
    """The message with which training refuses the data."""
    with tempfile.TemporaryDirectory() as scratch:
        return refusal(*training(place, f"{scratch}/run"), *words)


def load(place, data_dir=None, size=(8, 8), **options):
    """The decoded splits that training would get."""
    loader = DatasetLoader(data_dir, **options)
    return loader.load(str(place), loader.divide(str(place), loader.sources(str(place))), Geometry(size))


def pixels_of(source, size=(8, 8)):
    return np.concatenate([block.pixels for block in source.stream(Geometry(size))])


def split_of(name, side=32):
    count = 60 if name == "train" else 20
    return random_images(count, side, seed=count), np.arange(count) % 10


def write_hub_layout(root, name):
    folder, image, label, held_out, side = HUB[name]
    features = datasets.Features({image: datasets.Image(), label: datasets.ClassLabel(names=CLASSES)})
    (root / name / folder).mkdir(parents=True)
    for split, shards in (("train", 2), (held_out, 1)):
        images, labels = split_of(split, side)
        for shard, rows in enumerate(np.array_split(np.arange(len(labels)), shards)):
            columns = {image: [{"bytes": encode(images[row]), "path": None} for row in rows], label: labels[rows]}
            with (root / name / folder / f"{split}-{shard:05}-of-{shards:05}.parquet").open("wb") as file:
                datasets.Dataset.from_dict(columns, features).to_parquet(file)
    return root


def write_torchvision_layout(root, name):
    root.mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        images, labels = split_of(split)
        if name == "svhn":
            content = {
                "X": images.transpose(1, 2, 3, 0),
                "y": np.where(labels == 0, 10, labels).astype(np.uint8)[:, None],
            }
            scipy.io.savemat(root / f"{split}_32x32.mat", content)
            continue
        ten = name == "cifar10"
        folder, prefix = (root / "cifar-10-batches-py", "") if ten else (root / "cifar-100-python", "fine_")
        names = [split] if not ten else ["test_batch"] if split == "test" else [f"data_batch_{n}" for n in range(1, 6)]
        folder.mkdir(exist_ok=True)
        (folder / ("batches.meta" if ten else "meta")).write_bytes(pickle.dumps({f"{prefix}label_names": CLASSES}, 2))
        for file, rows in zip(names, np.array_split(np.arange(len(labels)), len(names)), strict=True):
            batch = {
                "data": images[rows].transpose(0, 3, 1, 2).reshape(-1, 3072),
                f"{prefix}labels": labels[rows].tolist(),
            }
            (folder / file).write_bytes(pickle.dumps(batch, 2))
    return root


def write_tiny_imagenet_zip(path, wnids=("n03", "n01", "n02")):
    """Every image of a class has one shade, 50 times its place in wnids.txt. Some are grayscale."""
    with zipfile.ZipFile(path, "w") as archive:
        annotations = []
        for label, wnid in enumerate(wnids):
            for number in range(6):
                image = encode(np.full((64, 64) if number % 2 else (64, 64, 3), 50 * label, np.uint8), "JPEG")
                archive.writestr(f"tiny-imagenet-200/train/{wnid}/images/{wnid}_{number}.JPEG", image)
                archive.writestr(f"tiny-imagenet-200/val/images/val_{number}{label}.JPEG", image)
                annotations.append(f"val_{number}{label}.JPEG\t{wnid}\t0\t0\t63\t63\n")
        archive.writestr("tiny-imagenet-200/test/images/test_0.JPEG", image)
        archive.writestr("tiny-imagenet-200/val/val_annotations.txt", "".join(annotations))
        archive.writestr("tiny-imagenet-200/wnids.txt", "\n".join(wnids) + "\n")
    return path
