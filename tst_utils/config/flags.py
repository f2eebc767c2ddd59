"""The settings that several commands share: the type, the range, the help and the heading of each, given once.

A command takes one as `limit: flags.Limit = None`. A docstring under that line adds to the help.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Le, Lt

from tst_utils.config import names


@dataclass(frozen=True)
class Flag:
    help: str = ""
    group: str | None = None
    """Its heading in --help. None leaves that to the class that has the flag."""


# The headings in --help, in their order. A command's own come before them.
PROMISE, MODEL, DATA, PREDICTIONS, MACHINE = GROUPS = "promise", "model", "data", "predictions", "machine"

Count = Annotated[int, Ge(1)]
Seed = Annotated[int, Ge(0)]
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]
Rate = Annotated[float, Gt(0), Lt(1)]

ErrorRate = Annotated[
    Rate | Literal["none"], Flag("At most this share of the answers may be wrong. none asks for no promise.")
]
PerClass = Annotated[bool, Flag("Promise the error rate and the coverage for every class.")]

Split = Annotated[
    Literal["train", "val", "test"] | None, Flag("The part of the data to use. Default: the last of these that it has.")
]
Limit = Annotated[
    Count | None, Flag("Use a seeded, stratified sample of at most this many images from each split.", DATA)
]
SplitSeed = Annotated[Seed, Flag("Seeds the splits that the data lacks, any folds, and --limit.", DATA)]
SkipDamaged = Annotated[bool, Flag("Leave out image files that cannot be read, instead of ending in an error.", DATA)]

Loss = Annotated[str, Flag("Cross-entropy, focal, adaptive focal or OKO, or your function NAME(logits, labels).")]
Select = Annotated[names.Criterion, Flag("Keep the epoch that is best by this figure on the validation set.")]
Run = Annotated[Path, Flag("The run that train_base.py wrote.")]
Reference = Annotated[
    str | None, Flag("Test each row against this BASE, MODEL or BASE/MODEL. Default: its model on the first base.")
]

Bins = Annotated[int, Ge(1), Le(1000), Flag("Bins of ECE and MCE.")]
Json = Annotated[bool, Flag("Print JSON instead of text.")]
Overwrite = Annotated[bool, Flag("Replace a file that this command did not write. An input is never replaced.")]

CacheDir = Annotated[
    Path | None,
    Flag("Holds decoded images and features. Default: a run's own, TST_CACHE_DIR, or ~/.cache/tst.", MACHINE),
]
Device = Annotated[
    Literal["cpu", "cuda"] | None,
    Flag("Default: a GPU if there is one. For a few images, cpu starts much sooner.", MACHINE),
]
OF_THE_BACKBONE = Flag("The precision of the backbone's pass.", MACHINE)
Precision = Annotated[names.Precision, OF_THE_BACKBONE]
ServedPrecision = Annotated[Literal["fp32", "fp16", "bf16"], OF_THE_BACKBONE]
Compile = Annotated[bool, Flag(group=MACHINE)]
CheckpointMinutes = Annotated[
    NonNegative, Flag("Save the state this often, and on a stop signal. 0 saves it after every epoch.", MACHINE)
]
