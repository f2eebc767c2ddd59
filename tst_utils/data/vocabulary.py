"""What people call their splits and columns, in order of preference, and how classes are told apart."""

from collections import Counter
from collections.abc import Sequence

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}
LABEL_COLUMNS = ("label", "labels", "class", "fine_label", "target", "category", "class_name", "y_true")
IMAGE_COLUMNS = ("image", "img", "picture", "photo")
PATH_COLUMNS = ("path", "file", "filename", "file_name", "filepath", "file_path", "image_path", "image", "img")


def distinct_names(names: Sequence[str]) -> tuple[str, ...]:
    """Two classes of one name, as ImageNet's two cranes, get their numbers added."""
    counts = Counter(names)
    return tuple(f"{name} ({label})" if counts[name] > 1 else name for label, name in enumerate(names))
