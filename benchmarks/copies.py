"""Both errors of the search for copies, and its time: `python -m benchmarks.copies --data-dir DIR`.

DIR holds CIFAR-10 and flowers.zip. Some photos of each set get a copy: rescaled by 0.5 to 2, saved as JPEG or WebP at a
quality of 50 to 95, or both. A data set may have true copies of its own, so `--pairs` draws those that were merged.
"""

import argparse
import io
import time
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from tst_utils.data.datasets import built_in_source, demo_source
from tst_utils.data.groups import copies_among, thumbnails_of
from tst_utils.data.images import ImageSet, Source
from tst_utils.data.preprocessing import Geometry

COPIES, PAIRS_A_ROW, PAIR_SIDE = 1000, 8, 64
SMALL, LARGE = Geometry((32, 32)), Geometry((224, 224), 256)


def altered(photo: Image.Image, random: np.random.Generator) -> tuple[Image.Image, bool]:
    """A copy, and whether it is both smaller and compressed."""
    scale, kind = random.choice([0.5, 0.75, 1, 1, 1.5, 2]), random.choice(["JPEG", "JPEG", "WEBP", "PNG"])
    method = random.choice([Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS])
    file, size = io.BytesIO(), (round(photo.width * scale), round(photo.height * scale))
    photo.resize(size, int(method)).save(file, kind, quality=int(random.integers(50, 96)))
    return Image.open(file).convert("RGB"), scale < 1 and kind != "PNG"


def groups_of(pixels: np.ndarray) -> np.ndarray:
    blocks = ImageSet.whole(pixels, np.zeros(len(pixels))).blocks()
    return copies_among(np.concatenate([thumbnails_of(block) for block in blocks]))


def draw_pairs(pixels: np.ndarray, groups: np.ndarray, file: Path) -> None:
    merged = np.flatnonzero(np.bincount(groups) > 1)
    sheet = Image.new("RGB", (PAIRS_A_ROW * (2 * PAIR_SIDE + 8), (len(merged) // PAIRS_A_ROW + 1) * (PAIR_SIDE + 8)))
    for number, group in enumerate(merged):
        pair = Image.fromarray(np.hstack([*pixels[groups == group][:2]])).resize((2 * PAIR_SIDE, PAIR_SIDE))
        sheet.paste(pair, (number % PAIRS_A_ROW * (2 * PAIR_SIDE + 8), number // PAIRS_A_ROW * (PAIR_SIDE + 8)))
    sheet.save(file)


def measure(name: str, photos: list[Image.Image], geometry: Geometry, pairs: Path | None) -> None:
    random, pixels = np.random.default_rng(0), np.stack([geometry.apply(photo) for photo in photos])
    start = time.process_time()
    groups = groups_of(pixels)
    seconds = time.process_time() - start
    if pairs:
        draw_pairs(pixels, groups, pairs / f"{name}.png")
    rows = random.choice(len(photos), COPIES, replace=False)
    copies, harsh = zip(*(altered(photos[row], random) for row in rows), strict=True)
    both = groups_of(np.concatenate([pixels, [geometry.apply(copy) for copy in copies]]))
    missed, is_harsh = both[rows] != both[len(photos) :], np.array(harsh)
    print(
        f"| {name} | {len(photos):,} | {missed[~is_harsh].sum()} of {np.sum(~is_harsh)} "
        f"| {missed[is_harsh].sum()} of {is_harsh.sum()} | {len(groups) - groups.max() - 1} "
        f"| {np.bincount(groups).max()} | {seconds:.2f} |"
    )


def photos_of(*sources: Source) -> list[Image.Image]:
    return [Image.fromarray(image) for source in sources for block in source.stream(SMALL) for image in block.pixels]


def on_white(photo: Image.Image) -> Image.Image:
    ground = Image.new("RGB", (160, 160), "white")
    ground.paste(photo.resize((40, 40)), (60, 60))
    return ground


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--pairs", type=Path, help="A folder for pictures of the photos that were merged.")
    args = parser.parse_args()
    with zipfile.ZipFile(args.data_dir / "flowers.zip") as archive:
        names = [name for name in archive.namelist() if name.endswith(".jpg")]
        flowers = [Image.open(io.BytesIO(archive.read(name))).convert("RGB") for name in names]
    # As in X-rays, one layout that all share, and faint details of their own.
    grey = [flower.convert("L").convert("RGB").resize((160, 160)) for flower in flowers]
    cifar = photos_of(*(built_in_source("cifar10", split, args.data_dir, False) for split in ("test", "train")))
    print("| Photos | Count | Copies missed | Smaller and compressed, missed | Merged | Largest group | CPU seconds |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, photos, geometry in (
        ("Flowers at 224", flowers, LARGE),
        ("Flowers at 32", flowers, SMALL),
        ("Flowers, small on white", [on_white(flower) for flower in flowers], SMALL),
        ("Flowers, faint over one picture", [Image.blend(grey[3], flower, 0.12) for flower in grey], SMALL),
        ("Fashion-MNIST", photos_of(demo_source("train"), demo_source("test")), SMALL),
        ("CIFAR-10, a quarter", cifar[:15_000], SMALL),
        ("CIFAR-10", cifar, SMALL),
    ):
        measure(name, photos, geometry, args.pairs)


if __name__ == "__main__":
    main()
