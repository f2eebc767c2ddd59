"""Cut the demo's sample from Fashion-MNIST: `apt-get install dataset-fashion-mnist`, then run this file."""

import argparse
import gzip
from pathlib import Path

import numpy as np

CLASSES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
HELD_OUT = CLASSES.index("Bag")
PER_CLASS = {"train": 555, "test": 330, "held_out": 500}
TARGET = Path(__file__).parent.parent / "tst_utils/data/demo_sample/fashion-mnist.npz"


def read_idx(source: Path, prefix: str) -> tuple[np.ndarray, np.ndarray]:
    images = gzip.decompress((source / f"{prefix}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((source / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28), np.frombuffer(labels, np.uint8, offset=8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    source = parser.parse_args().source

    kept = [label for label in range(len(CLASSES)) if label != HELD_OUT]
    arrays = {"classes": np.array([CLASSES[label] for label in kept])}
    for part, prefix, wanted in [("train", "train", kept), ("test", "t10k", kept), ("held_out", "t10k", [HELD_OUT])]:
        images, labels = read_idx(source, prefix)
        rows = np.sort(np.concatenate([np.flatnonzero(labels == label)[: PER_CLASS[part]] for label in wanted]))
        arrays[f"{part}_images"] = images[rows]
        arrays[f"{part}_labels"] = np.searchsorted(wanted, labels[rows]).astype(np.uint8)
    np.savez_compressed(TARGET, allow_pickle=False, **arrays)
    print(f"{TARGET}: {TARGET.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
