"""Models from transformers, with their own preprocessing and class names."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tst_utils.data.preprocessing import Preprocessing
from tst_utils.errors import TstError, some
from tst_utils.models.backbones.adapters import Adapter, is_adapter
from tst_utils.models.backbones.feature_extractor import Backbone
from tst_utils.models.backbones.from_timm import tower_objection
from tst_utils.models.backbones.image_processors import from_processor, gives_bgr
from tst_utils.models.backbones.pretrained import Pretrained, check_size, loading
from tst_utils.models.backbones.probing import MULTI_LABEL
from tst_utils.models.backbones.supplied import NOTHING_SUPPLIED, Supplied

VIT_B16 = "google/vit-base-patch16-224-in21k"


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Its loading reports and bars would bury ours. What they would say is checked below."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _network(source: str, config: Any, **options: Any) -> tuple[Any, list[str]]:
    """With the keys that the checkpoint does not fill."""
    from transformers import AutoModelForImageClassification as Auto

    check_size(f"hf:{source}", lambda: Auto.from_config(config, trust_remote_code=False))
    network, report = Auto.from_pretrained(
        source, config=config, dtype=torch.float32, output_loading_info=True, trust_remote_code=False, **options
    )
    return network, sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])


def _config(source: str) -> Any:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    if model_args := getattr(config, "model_args", None):
        model_args.pop("num_classes", None)  # timm saves it there, and transformers would pass it twice.
    return config


def _merged(adapter: Adapter) -> tuple[Any, list[str]]:
    config = _config(adapter.place_of("config.json"))
    if adapter.outputs not in (None, config.num_labels):
        config.num_labels = adapter.outputs
    network, missing = _network(adapter.base, config, ignore_mismatched_sizes=True)
    return adapter.merged_into(network), [key for key in missing if not adapter.has(key)]


def _preprocessing(source: str, config: Any, supplied: Supplied, asks_order: bool) -> Preprocessing:
    gray = getattr(config, "num_channels", 3) == 1

    @functools.cache
    def processor() -> Any:
        from transformers import AutoImageProcessor

        with loading(f"hf:{source}"), quiet_transformers():
            return AutoImageProcessor.from_pretrained(source, trust_remote_code=False)

    preprocessing = supplied.preprocessing_over(lambda: from_processor(source, processor(), gray))
    with suppress(TstError):  # There is no processor that could say.
        if asks_order and not gray and gives_bgr(source, processor()):
            return replace(preprocessing, bgr=True)
    return preprocessing


def _objection(config: Any, classes: tuple[str, ...]) -> str | None:
    if config.problem_type == "regression":
        return "Its config.json has the problem_type regression, so its outputs are not classes."
    if config.problem_type == "multi_label_classification" and config.num_labels > 1:
        return f"Its config.json has the problem_type multi_label_classification. {MULTI_LABEL}"
    return tower_objection(getattr(config, "architecture", ""), getattr(config, "pretrained_cfg", {}), classes)


def load_transformers(
    source: str, supplied: Supplied = NOTHING_SUPPLIED, asks_order: bool = False, **options: Any
) -> Pretrained:
    """With `asks_order`, the image processor orders the channels even where the user supplies all else."""
    with loading(f"hf:{source}"), quiet_transformers():
        adapter = Adapter(source) if is_adapter(source) else None
        network, missing = _merged(adapter) if adapter else _network(source, _config(source), **options)
        processor = adapter.place_of("preprocessor_config.json") if adapter else source
    config = network.config
    preprocessing = _preprocessing(processor, config, supplied, asks_order)
    backbone = Backbone(network, preprocessing, hints=supplied.hints)
    if body := [key for key in missing if key.rpartition(".")[0] not in backbone.reading.layers]:
        raise TstError(f"The checkpoint of hf:{source} lacks {some(body)}, which would stay random.")
    if missing:
        return Pretrained(backbone, None)
    classes = tuple(str(config.id2label[label]) for label in sorted(config.id2label))
    lost_its_names = adapter and classes[0] == "LABEL_0"
    loaded = Pretrained.unnamed(backbone) if len(classes) == 1 or lost_its_names else Pretrained(backbone, classes)
    return replace(loaded, objection=_objection(config, supplied.classes or classes))


def vit_b16(classes: int) -> nn.Module:
    backbone = load_transformers(VIT_B16, Supplied(preprocessing=Preprocessing.of(224, [0.5] * 3, [0.5] * 3))).backbone
    backbone.replace_classifier(classes)
    return backbone.network


def is_transformers(backbone: Backbone) -> bool:
    """Never for a user's code, whose subclass transformers would not build again."""
    return not backbone.foreign and hasattr(backbone.network, "save_pretrained") and hasattr(backbone.network, "config")
