"""The backbone's one pass over a calibration's images."""

from collections.abc import Collection, Mapping
from functools import cached_property

from tst_utils.calibrators.base import without_statistics
from tst_utils.data.feature_set import FeatureSet
from tst_utils.data.images import ImageSet
from tst_utils.training.features import FeatureStore


class OnePass:
    def __init__(self, store: FeatureStore, sets: Mapping[str, ImageSet], with_statistics: Collection[str]) -> None:
        """The sets `with_statistics` go through the backbone with its taps. Nothing runs until it is asked for."""
        self.plain = store
        self.tapped = store.tapped if with_statistics else store
        self._sets, self._with_statistics = sets, with_statistics

    @cached_property
    def stored(self) -> dict[str, FeatureSet]:
        tapped = {name: images for name, images in self._sets.items() if name in self._with_statistics}
        others = {name: images for name, images in self._sets.items() if name not in tapped}
        return self.tapped.of_all(tapped) | self.plain.of_all(others)

    def channels(self, name: str) -> tuple[int, ...]:
        """Of the statistics that are stored for this set."""
        return self.tapped.backbone.channels if name in self._with_statistics else ()

    def features(self, name: str) -> FeatureSet:
        return without_statistics(self.stored[name], self.channels(name))
