"""Which of the user's images may calibrate a model and test it."""

import numpy as np

from tst_utils.data.groups import one_of_each
from tst_utils.data.independence import repeated_in_val, shared_with_earlier
from tst_utils.data.splits import DataAccess, Splits
from tst_utils.system.console import Notes
from tst_utils.training.run import Run


def ineligible_images(splits: Splits, run: Run | None, access: DataAccess, notes: Notes) -> dict[str, np.ndarray]:
    """Masks that leave each group in one split, each image once in val, and one image of each group in test."""
    masks, test = shared_with_earlier(splits), splits.sets["test"]
    masks["val"] |= repeated_in_val(splits)
    masks["test"] |= ~np.isin(range(len(test)), one_of_each(test.grouping, access.split_seed))
    return masks
