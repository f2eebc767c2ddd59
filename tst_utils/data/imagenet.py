"""ImageNet's classes. The list is timm's."""

import functools
import re

from tst_utils.errors import TstError

IMAGENET_CLASSES = 1000
BACKGROUND = "background"


def is_imagenet_id(name: str) -> bool:
    return bool(re.fullmatch(r"n\d{8}", name))


@functools.cache
def imagenet_names() -> dict[str, str]:
    """The synonyms of each folder id, in the order of a model's outputs."""
    try:
        from timm.data import ImageNetInfo
    except ImportError:
        raise TstError("Matching ImageNet's folder ids to classes needs timm's list. Run `pip install timm`.") from None
    info = ImageNetInfo()
    return {folder: info.label_name_to_description(folder) for folder in info.label_names()}
