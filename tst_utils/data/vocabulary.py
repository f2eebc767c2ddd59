"""What people call their splits and columns, in order of preference."""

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
