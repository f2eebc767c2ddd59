"""Stored features: the backbone sees each image, in each view, once."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from tst_utils.config.options import flag
from tst_utils.config.stages import EvalConfig, HeadConfig
from tst_utils.console import Notes, progress
from tst_utils.data.augment import Augmentation
from tst_utils.data.batches import ToInput
from tst_utils.data.corruptions import VIEWS, CorruptedSet, distorted_views
from tst_utils.data.datasets import DATASETS
from tst_utils.data.feature_set import FeatureSet, chunk_rows
from tst_utils.data.groups import one_of_each
from tst_utils.data.images import ImageSet
from tst_utils.data.splits import Splits, data_warnings, shared_with_earlier, with_groups
from tst_utils.data.vocabulary import SPLITS
from tst_utils.errors import TstError
from tst_utils.models.backbone import Backbone
from tst_utils.models.devices import autocast, to_device
from tst_utils.plugins import Trust
from tst_utils.storage.arrays import cached_array, read_array, write_array
from tst_utils.storage.files import derive_seed, digest, require_disk
from tst_utils.storage.tensors import load_tensors, save_tensors
from tst_utils.training.run import Run
from tst_utils.training.run_images import load_splits, recorded_signatures, without_copies
from tst_utils.training.runtime import Runtime, explaining_out_of_memory

FEATURES_VERSION = 2
CPU_BATCH_BYTES = 32 << 20  # Of the largest activation: a CPU is fastest while that fits its last cache.
# The count for images of 32x32, and the least for larger ones.
BATCH_IMAGES = (1024, 64)
SHARD_IMAGES = (16384, 256)
BN_BATCH_IMAGES = (256, 32)


class FeatureStore:
    """A backbone's features of sets of images, cached under a digest of all that they depend on."""

    def __init__(self, backbone: Backbone, cache: Path, precision: str, runtime: Runtime, augment: str = "on") -> None:
        """`augment` is the kind of augmentation that its views have."""
        self.runtime, self._augment = runtime, augment
        self.backbone = backbone.place(runtime.device).eval()
        self._folder, self._precision = cache / "features", precision
        self._to_input = ToInput(backbone.preprocessing, runtime.device)
        self._model_key = digest(backbone.digest(), precision)

    def of(self, images: ImageSet, label: str, view: int | None = None) -> FeatureSet:
        """The features of the images as they are, or of their augmented `view`. All processes must call this."""
        values = read_array(self._path(images, view))
        if not all(self.runtime.gather(values is not None)):
            values = self._extract_and_store(images, label, view)
        assert values is not None
        return FeatureSet(values, images.labels, images.groups)

    def of_all(self, sets: Mapping[str, ImageSet], by_image: bool = False) -> dict[str, FeatureSet]:
        """The features of several sets, by name. `by_image` reuses those of any image that such a call has seen."""
        self.require_room([(images, None) for images in sets.values()])
        stored = {}
        with progress("all features", sum(map(len, sets.values()))) as bar:
            for name, images in sets.items():
                is_stored = not isinstance(images, CorruptedSet)  # Its fingerprints are those of the clean images.
                stored[name] = self._by_image(images, name) if by_image and is_stored else self.of(images, name)
                bar.advance(len(images))
        return stored

    def _by_image(self, images: ImageSet, label: str) -> FeatureSet:
        """As `of`, but only the images that are new to the cache pass the backbone."""
        path, suffix = self._path(images, None), f".{digest(FEATURES_VERSION, self._model_key)}.known"
        parts = [] if path.exists() else list(self._earlier_parts(images.fingerprints, suffix))
        known = np.zeros(len(images), bool)
        for _, rows in parts:
            known |= rows >= 0
        if (known := np.all(self.runtime.gather(known), 0)).any():
            if len(new := np.flatnonzero(~known)):
                parts.append((self.of(images.subset(new), label).values, np.where(known, -1, np.cumsum(~known) - 1)))
            cached_array(path, len(images), lambda: (_gathered(parts, rows) for rows in chunk_rows(len(images))))
        features = self.of(images, label)
        with suppress(OSError):  # The list only saves time, and a shared cache may be read-only.
            cached_array(path.with_suffix(suffix), len(images), lambda: [images.fingerprints])
        return features

    def _earlier_parts(self, fingerprints: np.ndarray, suffix: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Stored features that hold some of these images, each with every image's row there, or -1."""
        wanted = np.ones(len(fingerprints), bool)
        for file in sorted(self._folder.glob(f"*{suffix}")):
            if (theirs := read_array(file)) is None:
                continue
            order = theirs.argsort()
            rows = order[theirs.searchsorted(fingerprints, sorter=order) % len(theirs)]
            found = wanted & (theirs[rows] == fingerprints)
            if found.any() and (values := read_array(file.with_suffix("").with_suffix(".npy"))) is not None:
                wanted &= ~found
                yield values, np.where(found, rows, -1)

    def of_distorted(self, images: ImageSet, views: int = VIEWS) -> list[np.ndarray]:
        """The features of a few views of the images, each under random distortions."""
        return [view.values for view in self.of_all(distorted_views(images, views)).values()]

    def require_room(self, wanted: list[tuple[ImageSet, int | None]]) -> None:
        """Fail before the work, not hours into it, if the disk cannot hold these features."""
        sizes = [len(images) for images, view in wanted if not self._path(images, view).exists()]
        rows = sum(sizes) + max(sizes, default=0)  # A set's shards stay until they are joined.
        columns = self.backbone.width + 2 * sum(self.backbone.channels)
        require_disk(self._folder, 4 * rows * columns, "Storing features")

    def with_backbone(self, backbone: Backbone) -> "FeatureStore":
        return FeatureStore(backbone, self._folder.parent, self._precision, self.runtime, self._augment)

    @cached_property
    def hooked(self) -> "FeatureStore":
        """The store whose features also hold the statistics of the backbone's early layers."""
        return self.with_backbone(self.backbone.with_hooks())

    def with_fresh_batch_norm(self, train: ImageSet, file: Path) -> "FeatureStore":
        """A store for this backbone with BatchNorm statistics re-estimated on `train`, which `file` keeps."""
        if not any(isinstance(layer, nn.BatchNorm2d) for layer in self.backbone.modules()):
            raise TstError("--reestimate-bn needs a backbone with BatchNorm layers, and this one has none.")
        backbone = copy.deepcopy(self.backbone)
        layers = {name: layer for name, layer in backbone.named_modules() if isinstance(layer, nn.BatchNorm2d)}
        buffers = {f"{name}.{kind}": tensor for name, layer in layers.items() for kind, tensor in layer.named_buffers()}

        @torch.no_grad()
        def estimate() -> None:
            if file.exists():
                return
            for layer in layers.values():
                layer.reset_running_stats()
                layer.momentum = None  # A plain average over the batches.
                layer.train()
            order = np.random.default_rng(derive_seed("batch norm")).permutation(len(train))
            for batch in np.array_split(order, math.ceil(len(train) / self._scaled(BN_BATCH_IMAGES))):
                draws = self._draw(len(batch), "batch norm", int(batch[0]))
                pixels = self._input(train.subset(batch).read(0, len(batch)), draws)
                with autocast(self.runtime.device, self._precision):
                    backbone(pixels)
            save_tensors(file, buffers)

        with explaining_out_of_memory("Free the device of other jobs, or drop --reestimate-bn."):
            self.runtime.on_main(estimate)
        fresh = copy.deepcopy(self.backbone)
        fresh.load_state_dict(load_tensors(file), strict=False)
        return self.with_backbone(fresh)

    def _scaled(self, bounds: tuple[int, int]) -> int:
        """A number of images within the bounds, which falls as the images grow."""
        most, least = bounds
        return max(least, min(most, most * 32 * 32 // math.prod(self.backbone.preprocessing.geometry.size)))

    @cached_property
    def _batch_images(self) -> int:
        most = self._scaled(BATCH_IMAGES)
        if self.runtime.on_gpu:
            return most
        return min(max(CPU_BATCH_BYTES // self.backbone.largest_activation_bytes(), 8), most)

    def _path(self, images: ImageSet, view: int | None) -> Path:
        policy = [] if view is None or self._augment == "on" else [self._augment]
        return self._folder / f"{digest(FEATURES_VERSION, self._model_key, images.digest, view, *policy)}.npy"

    def _draw(self, images: int, *purpose: str | int) -> Augmentation | None:
        return None if self._augment == "off" else Augmentation.draw(self._augment, images, *purpose)

    def _extract_and_store(self, images: ImageSet, label: str, view: int | None) -> np.ndarray:
        """Extract in shards, which the processes share out and which outlive a kill, and then join them."""
        runtime, path = self.runtime, self._path(images, view)
        draws = None if view is None else self._draw(len(images), "view", view)
        size = min(self._scaled(SHARD_IMAGES), math.ceil(len(images) / runtime.world))
        spans = [range(start, min(start + size, len(images))) for start in range(0, len(images), size)]
        shards = {span: path.with_suffix(f".{span.start}-{span.stop}.shard") for span in spans}

        def extract_own_shards() -> None:
            missing = [span for span in runtime.share(spans) if not shards[span].exists()]
            with progress(f"features of {label}", sum(map(len, missing))) as bar:
                for span in missing:
                    if not path.exists():  # Another job may have finished the set meanwhile.
                        write_array(shards[span], len(span), self._extract(images, span, draws, bar.advance))

        def joined() -> Iterator[np.ndarray]:
            for span, file in shards.items():
                # A shard that is damaged, or on a machine that does not share this cache, is made here.
                shard = read_array(file)
                yield from self._extract(images, span, draws) if shard is None else [shard]

        runtime.together(extract_own_shards)
        values = cached_array(path, len(images), joined)
        for file in self._folder.glob(f"{path.stem}.*.shard"):
            file.unlink(missing_ok=True)
        return values

    def _input(self, pixels: np.ndarray, draws: Augmentation | None) -> Tensor:
        return self._to_input(to_device(pixels, self.runtime.device), draws)

    def _extract(
        self, images: ImageSet, span: range, draws: Augmentation | None, advance: Callable[[int], None] = lambda _: None
    ) -> Iterator[np.ndarray]:
        """The features of a span of the images, a batch at a time. The batch is halved while memory is short."""
        start = span.start
        while start < span.stop:
            stop = min(start + self._batch_images, span.stop)
            try:
                pixels = self._input(images.read(start, stop), None if draws is None else draws[start:stop])
                with torch.inference_mode(), autocast(self.runtime.device, self._precision):
                    features = self.backbone.features(pixels).float().cpu().numpy()
            except torch.OutOfMemoryError as error:
                if stop - start == 1:
                    raise TstError("Out of memory on a single image. Free the device of other jobs.") from error
                self._batch_images = (stop - start) // 2
                continue
            if not np.isfinite(features).all():
                raise TstError(f"The backbone's features are not finite in {self._precision}. Try --precision fp32.")
            yield features
            advance(stop - start)
            start = stop


def _gathered(parts: list[tuple[np.ndarray, np.ndarray]], chunk: slice) -> np.ndarray:
    """A chunk of the features that these parts hold between them."""
    block = np.empty((len(parts[0][1][chunk]), parts[0][0].shape[1]), np.float32)
    for values, rows in parts:
        block[rows[chunk] >= 0] = values[rows[chunk][rows[chunk] >= 0]]
    return block


class LoadedRun:
    """A finished run, opened for a later stage: its splits and their features."""

    def __init__(
        self, run: Run, config: HeadConfig | EvalConfig, runtime: Runtime, trust: Trust, for_testing: bool = False
    ) -> None:
        """Load the backbone and the splits. Only work `for_testing` needs the test split to be the run's own."""
        self.run, self.runtime = run, runtime
        self.backbone = run.load_backbone(trust)
        self.loader = run.dataset_loader(config, runtime)
        self.precision = runtime.precision(config.precision or run.config.precision)
        self.geometry = self.backbone.preprocessing.geometry
        self.notes = Notes()
        for name, code in run.stored_code.items():
            if code.is_edited:
                self.notes.warn(
                    f"The code of {flag(name)}, {code.reference}, has changed since {run.folder} was trained. "
                    "The base model is still that of the earlier code: train a new run to see the change."
                )
        self.splits = load_splits(run, self.loader, self.notes.warn, SPLITS if for_testing else ("train", "val"))
        if run.config.dataset not in DATASETS:
            self.notes.lines += data_warnings(self.splits)
        if run.sources:
            self.splits = self._grouped
        elif run.config.dataset not in DATASETS or run.config.init_weights:
            self.splits = without_copies(run, self.splits, self.notes.warn)
        self._plain = FeatureStore(self.backbone, self.loader.cache, self.precision, runtime, run.config.augmentation)

    @cached_property
    def _grouped(self) -> Splits:
        return with_groups(self.splits, recorded_signatures(self.run.folder))

    def held_out_rows(self) -> np.ndarray:
        """The test images that may prove a promise: one of each group that no training or validation image is in."""
        groups = self._grouped.sets["test"].grouping
        is_known = shared_with_earlier(self._grouped)["test"] | np.isin(groups, self._grouped.seen.get("val", ()))
        return np.setdiff1d(one_of_each(groups), np.flatnonzero(is_known))

    def store(self, reestimated_bn: bool = False, with_hooks: bool = False) -> FeatureStore:
        """The store of the run's backbone, or of that with fresh BatchNorm statistics or with hooks on its layers."""
        store = self._reestimated if reestimated_bn else self._plain
        return store.hooked if with_hooks else store

    def reference(self, reestimated_bn: bool) -> FeatureSet:
        """The features that the OOD scores compare with, in the report and in a served model."""
        return self.store(reestimated_bn).of(self.splits.sets["train"], "train")

    @cached_property
    def _reestimated(self) -> FeatureStore:
        return self._plain.with_fresh_batch_norm(self.splits.sets["train"], self.run.batch_norm_statistics)
