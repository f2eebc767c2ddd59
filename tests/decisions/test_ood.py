"""Images of a known class are rejected at about the usual rate, and others still are."""

import numpy as np
import torch
from helpers import encode, mean_result, run_tst
from torch import nn

import tst_utils

SIDE, UNKNOWN = 8, 120
PATTERNS = np.random.default_rng(0).choice([-1, 1], (UNKNOWN + 20, SIDE, SIDE, 3))
PLAIN = tst_utils.Preprocessing.of(SIDE, mean=[0.5] * 3, std=[0.25] * 3)


def draw(labels, seed):
    """A class is a pattern under noise, whose strength differs between images."""
    random = np.random.default_rng(seed)
    noise = random.uniform(20, 50, (len(labels), 1, 1, 1)) * random.normal(size=PATTERNS[labels].shape)
    return (128 + 40 * PATTERNS[labels] + noise).clip(0, 255).astype(np.uint8)


def write(folder, counts, seed=0):
    labels = np.repeat(np.arange(len(counts)), counts)
    for row, (label, pixels) in enumerate(zip(labels, draw(labels, seed), strict=True)):
        (folder / f"c{label:03}").mkdir(parents=True, exist_ok=True)
        (folder / f"c{label:03}/{row}.png").write_bytes(encode(pixels))
    return folder


def calibrated(data, out, classes, with_own_classifier=True, **settings):
    """The network's features are the pixels, and its weights the patterns."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * SIDE**2, classes, bias=False))
    network[1].weight.data = torch.tensor(PATTERNS[:classes]).permute(0, 3, 1, 2).flatten(1) / 20
    names = [f"c{label:03}" for label in range(classes)] if with_own_classifier else None
    settings |= {"classes": names, "preprocessing": PLAIN, "error_rate": None}
    return tst_utils.calibrate(network, data, out, **settings)


def rejected(model, labels):
    return np.mean([model.predict(encode(pixels)).ood for pixels in draw(labels, 99)])


def strangers(count=60):
    return UNKNOWN + np.arange(count) % 20


def test_a_known_class_is_familiar_however_rare(tmp_path):
    counts = [150, 150, 150, 150, 30, 12, 3, 1, 0]
    model = calibrated(write(tmp_path / "data", counts), tmp_path / "model", len(counts))
    assert model.classes[-1] == "c008"
    assert max(rejected(model, [label] * 100) for label in range(len(counts))) <= 0.15
    assert rejected(model, np.arange(400) % 4) >= 0.01
    assert rejected(model, strangers()) >= 0.95


def test_many_classes_of_a_few_images_are_familiar(tmp_path):
    model = calibrated(write(tmp_path / "data", [4, 8, 12, 12] * 25), tmp_path / "model", 100)
    assert rejected(model, np.arange(200) % 25 * 4) <= 0.15
    assert rejected(model, strangers()) >= 0.95


def test_copies_of_each_photo_do_not_make_new_photos_unfamiliar_to_a_new_classifier(tmp_path):
    labels, random, lines = np.repeat([0, 1, 2], [50, 50, 10]), np.random.default_rng(0), ["path,label,patient_id"]
    for patient, (label, pixels) in enumerate(zip(labels, draw(labels, 0), strict=True)):
        for copy in range(12):
            (tmp_path / f"{patient}-{copy}.png").write_bytes(
                encode(pixels ^ random.integers(0, 2, pixels.shape, np.uint8))
            )
            lines.append(f"{patient}-{copy}.png,c{label:03},{patient}")
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    model = calibrated(tmp_path / "labels.csv", tmp_path / "model", 3, with_own_classifier=False, members=1)
    assert max(rejected(model, [label] * 100) for label in range(3)) <= 0.3  # Only 35 patients set the threshold.
    assert rejected(model, strangers()) >= 0.95


def test_a_run_reports_and_serves_scores_under_which_its_rare_class_is_familiar(tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    for seed, (split, counts) in enumerate(
        {"train": [60, 60, 60, 5], "val": [30, 30, 30, 1], "test": [10] * 4}.items()
    ):
        write(data / split, counts, seed)
    write(tmp_path / "ood", [0] * UNKNOWN + [2] * 20)
    (tmp_path / "net.py").write_text(
        f"from torch import nn\nflat = lambda classes: nn.Sequential(nn.Flatten(), nn.Linear({3 * SIDE**2}, classes))"
    )
    flags = "--dataset", data, "--image-size", SIDE, "--augment", "off", "--epochs", 5, "--lr", 0.01, "--out", run
    run_tst("train-base", "--model", f"py:{tmp_path}/net.py:flat", *flags)
    run_tst("evaluate", run, "--shift", "none", "--ood", tmp_path / "ood", "--resamples", 100, "--trust-code")
    assert min(mean_result(run, "base", "ood", f"auroc_{score}") for score in ("knn", "mahalanobis")) > 0.99
    model = tst_utils.load(run, trust_code=True)
    assert rejected(model, [3] * 100) <= 0.15
    assert rejected(model, strangers()) >= 0.95
