"""How many images a promise takes, and which are set aside for it."""

import math

import numpy as np

from tst_utils.config.promise import Promise
from tst_utils.decisions.abstention import images_to_prove
from tst_utils.decisions.statements import percent
from tst_utils.storage.digests import derive_seed

ALWAYS_DIVIDED = 118  # From here on, half is set aside even if it cannot prove this rate. It may prove a later one.
FAMILIAR_SHARE = 0.88  # 5% of the images are rejected on average, and among few it can well be more.


def risk_of(promise: Promise, classes: int) -> float:
    """Classes share it, so that all keep the rate at once. Then the whole does too."""
    return (1 - promise.confidence) / (classes if promise.per_class else 1)


def usable_share(rejects: bool) -> float:
    return FAMILIAR_SHARE if rejects else 1.0


def too_few(promise: Promise, classes: int, pool: int, usable: float, of_a_run: bool = False) -> str:
    """`usable` is the share of the `pool` that counts in a proof."""
    assert promise.error_rate is not None
    needed = math.ceil(round(images_to_prove(promise.error_rate, risk_of(promise, classes)) / usable, 6))
    goal = f"an error rate of {percent(promise.error_rate)} at {percent(promise.confidence)} confidence"
    images = f"{needed:,} independent {'test images' if of_a_run else 'calibration images beside any test images'}"
    if promise.per_class:
        return f"To promise {goal}, each class needs {images}, and none has so many."
    times = math.ceil(10 * needed / pool) / 10
    return f"To promise {goal} takes {images}, and there are {pool:,}. Give at least {times:,.1f} times as many."


def divide_pool(promise: Promise, may_prove: np.ndarray, seed: int, always: bool = False) -> tuple[np.ndarray, ...]:
    """The rows that fit and choose the calibrator, and those that are set aside: half, unless that proves nothing.

    Only those that `may_prove` are set aside. The draw ignores the labels, so that the halves are independent.
    """
    pool = len(may_prove)
    provable = promise.error_rate and pool // 2 >= images_to_prove(promise.error_rate, 1 - promise.confidence)
    divided = always or promise.coverage or provable or (promise.error_rate and pool >= ALWAYS_DIVIDED)
    order = np.random.PCG64(derive_seed("split", seed, "set aside")).random_raw(pool).argsort(kind="stable")
    aside = np.sort(order[may_prove[order]][: pool // 2 if divided else 0])
    return np.setdiff1d(order, aside), aside
