"""What people call their splits, columns and folders, in order of preference, and how classes are told apart."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence, Set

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
OTHER_SPLIT_NAMES = {
    **dict.fromkeys(("trn", "trainval"), "train"),
    **dict.fromkeys(("validate", "eval", "evaluation", "calib", "calibration"), "val"),
    **dict.fromkeys(("tst", "holdout", "heldout"), "test"),
}
SPLIT_COLUMNS = ("split", "set", "subset", "partition", "usage", "phase", "data_split", "fold", "kfold")


def _class_columns(*kinds: str) -> list[str]:
    """Names such as true_class_name and trueclassname, for the kind `true`."""
    ends = ("", "_name", "_id", "_index", "_idx")
    names = [f"{kind}_{noun}{end}" for kind in kinds for noun in ("class", "label", "category") for end in ends]
    names += [f"{kind}{end}" for kind in kinds for end in ("_name", "_index", "_idx")]  # A prediction_id numbers rows.
    return [*names, *(name.replace("_", "") for name in names)]


# The most usual names for the true classes, and then all of them.
LABEL_COLUMNS = ("label", "labels", "class", "fine_label", "target", "category", "class_name", "y_true")
TRUTH_COLUMNS = (
    *LABEL_COLUMNS,
    *("true_label", "true_labels", "true_class", "ground_truth", "groundtruth", "gt", "gt_label", "truth", "gold"),
    *("actual", "actual_label", "actual_class", "label_true", "label_name", "label_id", "label_ids", "class_id"),
    *("class_index", "class_idx", "class_label", "category_id", "targets", "y_test", "y_val", "test_labels"),
    *("val_labels", "references", "truelabel", "trueclass", "classid", "obs", "targs", "true", "y"),
    *_class_columns("true", "actual", "gt", "ground_truth", "target"),
)
GUESS_COLUMNS = (
    *("pred", "prediction", "predicted", "y_pred", "preds", "predictions", "pred_label", "predicted_label", "guess"),
    *("pred_class", "predicted_class", "label_pred", "y_hat", "yhat", "argmax", "top1", "top_class", "top_label"),
    *("predict", "prediction_label", "predictedlabel", "pred_idx", "predicted_idx", "pred_id", "predicted_index"),
    *_class_columns("pred", "predicted", "prediction", "top1"),
)
NO_LABEL = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "?", "unlabelled", "unlabeled")

IMAGE_COLUMNS = ("image", "img", "picture", "photo")
PATH_COLUMNS = ("path", "file", "filename", "file_name", "filepath", "file_path", "image_path", "image", "img")
ID_COLUMNS = ("image_id", "img_id", "image_name", "img_name", "fname", "id", "id_code", "name")
# In predictions: what names an image, the folder within which that name holds, and the array that names the classes.
IMAGE_IDS = (*PATH_COLUMNS, *ID_COLUMNS, "img_path", "sample_id", "uid", "uuid", "url", "image_url")
FOLDER_COLUMNS = ("folder", "dir", "directory", "split", "subset", "dataset", "source", "batch", "shard")
CLASS_LISTS = ("classes", "classes_", "class_names", "label_names", "target_names", "categories")

LOGIT_WORDS = frozenset({"logit", "logits"})
PROBABILITY_WORDS = frozenset(
    {"p", "pr", "prob", "probs", "proba", "probas", "probability", "probabilities", "softmax"}
)
SCORE_WORDS = LOGIT_WORDS | PROBABILITY_WORDS | {"score", "scores", "output", "outputs", "logprob", "logprobs"}
CONFIDENCE_WORDS = frozenset({"confidence", "confidences", "conf"})
RANK_WORDS = frozenset({"top", "topk", "rank", "ranked", "index", "indices", "idx"})
SUMMARY_WORDS = frozenset({"max", "min", "mean", "std", "sum", "margin", "entropy"})
# All that may stand beside a class's number in a header, as in `p_class_0`.
FILLER_WORDS = SCORE_WORDS | {"class", "label", "y", "of", "is", "pred", "predicted", "z"}
# A number after one of these counts something else than classes, as in p_fold0.
COUNTER_WORDS = frozenset(
    {"fold", "seed", "epoch", "run", "model", "member", "trial", "top", "rank", "step", "split", "batch", "set"}
    | {"part", "session", "site", "feature", "features", "feat", "embedding", "embeddings", "emb"}
)
# Columns that people keep beside their predictions.
NOT_A_CLASS = frozenset(
    {*PATH_COLUMNS, *GUESS_COLUMNS, *TRUTH_COLUMNS, *SPLIT_COLUMNS, *ID_COLUMNS}
    | {"index", "idx", "row", "epoch", "seed", "confidence", "correct", "loss", "weight", "sample_weight", "entropy"}
    | {"margin", "uncertainty", "time", "seconds", "ms", "latency", "duration", "width", "height", "age", "timestamp"}
    | {"features", "embeddings", "embedding", "is_correct", "latency_ms", "time_ms", "inference_time", "energy"}
)

MASK_WORDS = frozenset(
    {"mask", "masks", "seg", "segmentation", "segmentations", "gt", "groundtruth", "truth", "trimaps", "annotations"}
)
IMAGES_FOLDERS = ("images", "image", "imgs", "img", "photos", "pictures", "data")


def column_key(header: str) -> str:
    """A header as the lists above spell it: in lower case, with underscores."""
    return re.sub(r"[\s-]+", "_", header.strip().lower())


def letters_and_digits(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def folded(text: str) -> str:
    """The text without a final full stop, and with plain letters in place of full-width ones and the like."""
    return unicodedata.normalize("NFKC", text).removesuffix(".")


def words_of(name: str) -> list[str]:
    """The words and numbers of a name, in lower case: training, set and 2 for `TrainingSet2`."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def has_word(name: str, words: Set[str]) -> bool:
    return not words.isdisjoint(words_of(name))


def split_named(name: str) -> str | None:
    """The one split that a name such as `training_set`, `seg_test` or `val2017` speaks of."""
    known = SPLIT_NAMES | OTHER_SPLIT_NAMES
    words = [re.sub(r"(set|data|images)$", "", word) for word in words_of(name)]
    splits = {known[word] for word in (*words, "".join(words)) if word in known}
    return splits.pop() if len(splits) == 1 else None


def distinct_names(names: Sequence[str]) -> tuple[str, ...]:
    """The names of classes, with its number added to each that repeats, as ImageNet's crane does."""
    counts = Counter(names)
    return tuple(f"{name} ({label})" if counts[name] > 1 else name for label, name in enumerate(names))
