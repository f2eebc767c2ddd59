"""Models from transformers, timm and torchvision, with their own preprocessing and class names."""

import copy
import functools
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import nn

from tst_utils import limits
from tst_utils.console import Description, Note
from tst_utils.data.preprocessing import Geometry, Preprocessing
from tst_utils.errors import NotAvailable, TstError, first_line, reading, some, unknown_name
from tst_utils.models.backbone import Backbone
from tst_utils.models.probing import MULTI_LABEL
from tst_utils.models.supplied import NOTHING_SUPPLIED, PretrainedModel, SuppliedSettings, for_each_channel
from tst_utils.models.weights import narrow_to_gray, with_given_weights

VIT_B16 = "google/vit-base-patch16-224-in21k"
USUAL_CROP = 224 / 256
PROBE_SIZES = ((421, 300), (251, 333), (64, 64))  # A processor's output may depend on the image's shape.
EMBEDDING_STEP = 128  # Every CLIP embedding's width is a multiple of it.
TORCHVISION_ARGS = ("aux_logits", "transform_input", "image_size")
"""The arguments that a torchvision builder sets by its pretrained weights. A network keeps each as an attribute."""


# transformers


def load_transformers(
    source: str, supplied: SuppliedSettings, asks_order: bool = False, **options: Any
) -> PretrainedModel:
    """The model that hf:SOURCE names, with any PEFT adapter merged into it.

    With `asks_order`, its image processor orders the channels even where all else is supplied.
    """
    output_folder, source = source, _trainer_checkpoint(source, supplied.note)
    with _loading(f"hf:{source}"), quiet_transformers():
        if is_adapter := _is_adapter(source):
            network, missing, processor = _merged_adapter(source)
        else:
            network, missing = _transformers_network(source, _transformers_config(source), **options)
            processor = source
    # Trainer's checkpoints may lack it.
    places = (place for place in (source, output_folder) if Path(place, "preprocessor_config.json").is_file())
    processor = next(places, processor)
    config = network.config
    preprocessing = transformers_preprocessing(processor, config, supplied, asks_order)
    backbone = Backbone(network, preprocessing, hints=supplied.hints)
    if body := [key for key in missing if key.rpartition(".")[0] not in backbone.interface.layers]:
        raise TstError(f"The checkpoint of hf:{source} lacks {some(body)}, which would stay random.")
    if missing:
        return PretrainedModel(backbone, None)
    classes = transformers_classes(config)
    is_unnamed = len(classes) == 1 or (is_adapter and classes[0] == "LABEL_0")
    loaded = PretrainedModel.unnamed(backbone) if is_unnamed else PretrainedModel(backbone, classes)
    return replace(loaded, why_no_classifier=problem_in_config(config, supplied.classes or classes))


def _trainer_checkpoint(source: str, note: Note) -> str:
    """The best or last checkpoint, where `source` is an output folder of Trainer's with no model of its own."""
    folder = Path(source)
    # Trainer writes this file last, so a checkpoint that has it is whole.
    states = [file for file in folder.glob("checkpoint-*/trainer_state.json") if file.parent.name[11:].isdecimal()]
    if not states:
        return source
    if any((folder / name).exists() for name in ("config.json", "adapter_config.json")):
        note(Description(f"Using the model that was saved in {source}, and none of the checkpoints beside it."))
        return source
    last, newest = max(states, key=lambda file: int(file.parent.name[11:])), max(states, key=os.path.getmtime)
    with reading(last, "Name one of the checkpoints."):
        state, other = (json.loads(file.read_bytes()) for file in (last, newest))
        history = other.get("log_history", [])
        is_one_run = (
            other.get("max_steps") == state.get("max_steps") and history == state.get("log_history", [])[: len(history)]
        )
        best = PureWindowsPath(state.get("best_model_checkpoint") or "").name  # It knows both slashes.
    if not is_one_run:
        raise TstError(
            f"{newest.parent} is newer than {last.parent.name}, and from another run. Name the one you mean."
        )
    if best and (folder / best).is_dir():
        note(Description(f"Using {best} of {source}, which Trainer found the best."))
        return str(folder / best)
    reason = f"its best, {best}, is gone" if best else "Trainer recorded no best one"
    note(Description(f"Using {last.parent.name}, the last checkpoint of {source}, since {reason}."))
    return str(last.parent)


def transformers_classes(config: Any) -> tuple[str, ...]:
    return tuple(str(config.id2label[label]) for label in sorted(config.id2label))


def empty_transformers(config: Any) -> nn.Module:
    """The classifier that a config describes, with random weights."""
    from transformers import AutoModelForImageClassification as Auto

    return Auto.from_config(copy.deepcopy(config), dtype=torch.float32, trust_remote_code=False)


def vit_b16(classes: int) -> nn.Module:
    """The paper's ViT, pretrained on ImageNet-21k, with a new classifier."""
    supplied = SuppliedSettings(preprocessing=Preprocessing.of(224, [0.5] * 3, [0.5] * 3))
    backbone = load_transformers(VIT_B16, supplied).backbone
    backbone.replace_classifier(classes)
    return backbone.network


def is_transformers(backbone: Backbone) -> bool:
    """Whether transformers can save the network and build it again, as it cannot a user's subclass."""
    network = backbone.network
    return not backbone.is_users_code and hasattr(network, "save_pretrained") and hasattr(network, "config")


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence transformers' loading reports and bars. What they would say is checked here."""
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


def _transformers_config(source: str) -> Any:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    if model_args := getattr(config, "model_args", None):
        model_args.pop("num_classes", None)  # timm saves it there, and transformers would pass it twice.
    return config


def _transformers_network(source: str, config: Any, **options: Any) -> tuple[Any, list[str]]:
    """The network, and the keys of its weights that the checkpoint does not fill."""
    from transformers import AutoModelForImageClassification as Auto

    _check_size(f"hf:{source}", lambda: empty_transformers(config))
    network, report = Auto.from_pretrained(
        source, config=config, dtype=torch.float32, output_loading_info=True, trust_remote_code=False, **options
    )
    return network, sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])


def transformers_preprocessing(source: str, config: Any, supplied: SuppliedSettings, asks_order: bool) -> Preprocessing:
    gray = getattr(config, "num_channels", 3) == 1

    @functools.cache
    def processor() -> Any:
        from transformers import AutoImageProcessor

        with _loading(f"hf:{source}"), quiet_transformers():
            return AutoImageProcessor.from_pretrained(source, trust_remote_code=False)

    preprocessing = supplied.preprocessing_over(lambda: from_processor(source, processor(), gray))
    with suppress(TstError):  # There is no processor that could say.
        if asks_order and not gray and _gives_bgr(source, processor()):
            return replace(preprocessing, bgr=True)
    return preprocessing


def problem_in_config(config: Any, classes: tuple[str, ...]) -> str | None:
    """Why the config shows that the outputs are not the scores of exclusive classes, if it does."""
    if config.problem_type == "regression":
        return "Its config.json has the problem_type regression, so its outputs are not classes."
    if config.problem_type == "multi_label_classification" and config.num_labels > 1:
        return f"Its config.json has the problem_type multi_label_classification. {MULTI_LABEL}"
    return problem_of_tower(getattr(config, "architecture", ""), getattr(config, "pretrained_cfg", {}), classes)


def _is_adapter(source: str) -> bool:
    from transformers.utils import find_adapter_config_file

    return find_adapter_config_file(source) is not None


def _merged_adapter(source: str) -> tuple[Any, list[str], str]:
    """A PEFT adapter merged into its base model, the keys that neither fills, and where the image processor is."""
    try:
        import peft
    except ImportError:
        raise TstError(f"hf:{source} is a PEFT adapter, and merging it needs `pip install peft`.") from None
    from transformers.utils import cached_file

    adapter, weights = peft.PeftConfig.from_pretrained(source), peft.load_peft_weights(source, "cpu")
    base = adapter.base_model_name_or_path
    if not base or _is_adapter(base):
        raise TstError(f"The adapter hf:{source} names no base model. Set base_model_name_or_path in its config.")

    def place_of(file: str) -> str:
        return source if cached_file(source, file, _raise_exceptions_for_missing_entries=False) else base

    config = _transformers_config(place_of("config.json"))
    heads = [tensor for key, tensor in weights.items() if re.search(r"classifier(\.\w+)?\.weight$", key)]
    outputs = [len(tensor) for tensor in heads if tensor.ndim > 1]
    if outputs and adapter.modules_to_save and outputs[-1] != config.num_labels:
        config.num_labels = outputs[-1]  # The adapter brings a classifier for other classes.
    network, missing = _transformers_network(base, config, ignore_mismatched_sizes=True)
    adapted: Any = peft.PeftModel(network, adapter)
    with warnings.catch_warnings(action="ignore"):  # They are about the keys that are checked next.
        report = adapted.load_adapter(source, "default", torch_device="cpu")
    if unmatched := [*report.unexpected_keys, *report.missing_keys]:
        raise TstError(f"The adapter hf:{source} does not fit its base, {base}: {some(unmatched)}.")
    missing = [key for key in missing if f"base_model.model.{key}" not in weights]
    return adapted.merge_and_unload(safe_merge=True), missing, place_of("preprocessor_config.json")


# A transformers image processor, restated as plain values and checked against the processor itself


def from_processor(source: str, processor: Any, gray: bool = False) -> Preprocessing:
    """The preprocessing that gives the processor's own pixels. `source` names its model in a refusal."""
    if hasattr(processor, "data_config"):  # It wraps a timm model's.
        return _from_timm_settings(f"hf:{source}", processor.data_config)
    mode, bgr = "L" if gray else "RGB", not gray and _gives_bgr(source, processor)
    order = slice(None, None, -1 if bgr else 1)
    probes = [photo.convert(mode) for photo in probe_photos(PROBE_SIZES)]
    with _refusing(source, processor):
        mean, std = _normalisation(processor, mode, order)
        theirs = np.stack([(_processed(processor, probe)[..., order] * std + mean) * 255 for probe in probes])
        for geometry in _geometries(processor.to_dict(), (theirs.shape[1], theirs.shape[2])):
            ours = np.stack([geometry.apply(probe.convert("RGB")) for probe in probes])
            if np.abs(ours - theirs).mean((1, 2, 3)).max() <= 0.5:
                return Preprocessing(geometry, mean, std, bgr)
        raise ValueError("No resize and crop gives its pixels.")


def probe_photos(sizes: Sequence[tuple[int, int]]) -> list[Image.Image]:
    """One made-up photo at each width and height."""
    tiles = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 17, 3), dtype=np.uint8))
    return [tiles.resize(size, Image.Resampling.BILINEAR) for size in sizes]


def given_processor(processor: Any, network: Any) -> Preprocessing:
    """The preprocessing of an image processor that a program gave, perhaps with its `network`."""
    processor = getattr(processor, "image_processor", processor)
    if not (callable(processor) and hasattr(processor, "to_dict")):
        raise TstError(
            f"`preprocessing` takes a transformers image processor or a Preprocessing, not {type(processor).__name__}. "
            "For torchvision's transforms, give their values to tst_utils.Preprocessing.of."
        )
    return from_processor("MODEL", processor, getattr(getattr(network, "config", None), "num_channels", 3) == 1)


def _gives_bgr(source: str, processor: Any) -> bool:
    """Whether the processor puts red last."""
    with _refusing(source, processor):
        return bool((_centre(processor, "RGB", "red") - _centre(processor, "RGB", "black")).argmax() == 2)


@contextmanager
def _refusing(source: str, processor: Any) -> Iterator[None]:
    """Turn any failure into a refusal, since a processor that makes patches or tokens fails in ways of its own."""
    try:
        yield
    except Exception as error:
        raise TstError(
            f"The image processor of hf:{source}, {type(processor).__name__}, does more than resize, crop and "
            "normalise images to one size. Calibrate the model's stored outputs with --predictions, or run it on "
            "other pixels than its own with --image-size, --mean and --std."
        ) from error


def _normalisation(processor: Any, mode: str, order: slice) -> list[tuple[float, ...]]:
    """The mean and deviation that the processor states if it keeps to them, and else those of black and white."""
    settings = processor.to_dict()
    black, white = (_centre(processor, mode, colour)[order] for colour in ("black", "white"))
    std = 1 / (white - black)
    chosen = np.broadcast_to([-black * std, std], (2, 3))
    scale = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
    stated = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize") else (0, 1)
    exact = np.array([np.broadcast_to(values, 3) for values in stated]) / scale
    chosen = exact if np.allclose(exact, chosen, atol=1e-5) else chosen.round(6)
    return [tuple(round(float(value), 12) for value in values) for values in chosen]


def _geometries(settings: dict[str, Any], final: tuple[int, int]) -> Iterator[Geometry]:
    """The ways in which processors read their `size`: as it stands, or as the crop out of a larger image."""
    size, interpolation = settings["size"], Image.Resampling(settings["resample"]).name.lower()
    shorter = size.get("shortest_edge")
    yield Geometry(final, shorter or (size["height"], size["width"]), interpolation)
    for share in (settings.get("crop_pct") or USUAL_CROP, USUAL_CROP):
        yield Geometry(final, int((shorter or size["height"]) / share), interpolation)
    yield Geometry(final, final, interpolation)


def _centre(processor: Any, mode: str, colour: str) -> np.ndarray:
    """What a plain colour becomes in the centre, since a corner may be padding."""
    image = _processed(processor, Image.new(mode, PROBE_SIZES[0], colour))
    return image[image.shape[0] // 2, image.shape[1] // 2]


def _processed(processor: Any, image: Image.Image) -> np.ndarray:
    return processor(image, return_tensors="pt")["pixel_values"][0].permute(1, 2, 0).double().numpy()


# timm


def load_timm(name: str, supplied: SuppliedSettings = NOTHING_SUPPLIED) -> PretrainedModel:
    """The model that timm:NAME names, with timm's weights or the user's."""
    timm = _timm()
    with _loading(f"timm:{name}"):
        if model_args := _model_args(name):  # Without them it is one of timm's own, which are within the limits.
            _check_size(f"timm:{name}", lambda: timm.create_model(name, pretrained=False))
        sized = _size_args(name, supplied)
        build = functools.partial(timm.create_model, name, pretrained=not supplied.flags.weights, **sized)
        if supplied.flags.weights:
            network: Any = with_given_weights(lambda outputs: _with_classifier(build, outputs), supplied)
        else:
            network = build()
        has_classifier = bool(network.num_classes)
        if not has_classifier:
            network = build(num_classes=2)
        network.model_args = model_args | sized
    backbone = Backbone(network, timm_preprocessing(f"timm:{name}", network, supplied), hints=supplied.hints)
    if ":" in name:
        _check_rebuilt(name, backbone)
    if not has_classifier:
        return PretrainedModel(backbone, None)
    config = network.pretrained_cfg
    if supplied.flags.weights:
        loaded = _with_library_classes(backbone, _imagenet_classes(network), supplied)
    elif backbone.interface.columns == 1:
        loaded = PretrainedModel.unnamed(backbone)
    else:
        loaded = PretrainedModel(backbone, timm_classes(network))
    why_no_classifier = problem_of_tower(config["architecture"], config, loaded.classes or ())
    return replace(loaded, why_no_classifier=None if supplied.classes else why_no_classifier)


def empty_timm(architecture: str, classes: int, model_args: dict[str, Any]) -> nn.Module:
    """A timm network with random weights, for stored ones to be loaded into."""
    ours = {"pretrained": False, "checkpoint_path": None, "num_classes": classes}
    with _loading(f"timm:{architecture}"):
        build = functools.partial(_timm().create_model, architecture, **model_args | ours)
        if model_args:
            _check_size(f"timm:{architecture}", build)
        network = build()
    network.model_args = model_args
    return network


def timm_architecture(name: str, network: Any) -> str:
    """A name that builds the network again without the Hub or the folder that it came from."""
    return network.pretrained_cfg["architecture"] if ":" in name else name


def _timm() -> Any:
    try:
        import timm
    except ImportError:
        raise TstError("timm: models need the timm library. Run `pip install timm`.") from None
    return timm


def _model_args(name: str) -> dict[str, Any]:
    """How a published or saved model departs from its architecture, such as in its pooling."""
    source, place = _timm().models.parse_model_name(name)
    if source == "hf-hub":
        return _timm().models.load_model_config_from_hf(place)[2]
    return json.loads((Path(place) / "config.json").read_text()).get("model_args", {}) if source else {}


def _size_args(name: str, supplied: SuppliedSettings) -> dict[str, Any]:
    """The arguments for the user's image size, where the network is built for one size, as a transformer is."""
    if not supplied.size:
        return {}
    with torch.device("meta"):
        config = _timm().create_model(name, pretrained=False).pretrained_cfg
    is_other_size = config.get("fixed_input_size") and tuple(config["input_size"][1:]) != supplied.size
    return {"img_size": list(supplied.size)} if is_other_size else {}


def _with_classifier(build: Callable[..., Any], outputs: int | None) -> nn.Module:
    """The network with a classifier, even where its name is that of weights without one."""
    network = build(num_classes=outputs)
    return network if network.num_classes else build(num_classes=2)


def timm_classes(network: Any) -> tuple[str, ...]:
    numbers = map(str, range(network.num_classes))
    return tuple(network.pretrained_cfg.get("label_names") or _imagenet_classes(network) or numbers)


def timm_preprocessing(model: str, network: Any, supplied: SuppliedSettings) -> Preprocessing:
    settings = _timm().data.resolve_model_data_config(network)
    return supplied.preprocessing_over(lambda: _from_timm_settings(model, settings))


def _from_timm_settings(model: str, settings: dict[str, Any]) -> Preprocessing:
    _, height, width = settings["input_size"]
    crop_mode = settings["crop_mode"]
    if crop_mode != "squash" and (crop_mode != "center" or height != width):
        raise TstError(
            f"{model} uses a kind of crop that is not supported: {crop_mode}, {height}x{width}. "
            "To calibrate it with another, pass --image-size, --mean and --std."
        )
    sides = int(height / settings["crop_pct"]), int(width / settings["crop_pct"])
    resize = sides if crop_mode == "squash" else sides[0]
    geometry = Geometry((height, width), resize, settings["interpolation"], round_crop=True)
    return Preprocessing(geometry, for_each_channel(tuple(settings["mean"])), for_each_channel(tuple(settings["std"])))


def _imagenet_classes(network: Any) -> tuple[str, ...]:
    subset = _timm().data.infer_imagenet_subset(network)
    info = _timm().data.ImageNetInfo(subset) if subset else None
    return tuple(info.index_to_description(label) for label in range(network.num_classes)) if info else ()


@torch.no_grad()
def _check_rebuilt(name: str, backbone: Backbone) -> None:
    """Refuse a model that its name and arguments do not build again, since that is how it is stored."""
    network: Any = backbone.network
    rebuilt = empty_timm(timm_architecture(name, network), network.num_classes, network.model_args)
    narrow_to_gray(rebuilt, network.state_dict())
    probe = torch.randn(1, 3, *backbone.preprocessing.geometry.size, generator=torch.Generator().manual_seed(0))
    with _loading(f"timm:{name}"):
        rebuilt.load_state_dict(network.state_dict())
        ours, theirs = (backbone.interface.scores(module, probe) for module in (rebuilt.eval(), network))
        if not torch.allclose(ours, theirs, 1e-4, 1e-5):
            raise TstError(f"timm:{name} cannot be stored: its architecture and model_args build another network.")


def problem_of_tower(architecture: str, config: dict[str, Any], classes: tuple[str, ...]) -> str | None:
    """Why it is no classifier, if it is a CLIP tower. timm keeps its projection where a classifier would be."""
    is_tower = re.search("clip|pe_core", f"{architecture}.{config.get('tag')}")
    is_unnamed = all(re.fullmatch(r"(LABEL_)?\d+", name) for name in classes)
    if not (is_tower and is_unnamed and len(classes) % EMBEDDING_STEP == 0):
        return None
    return (
        f"It is an image tower without a classifier: its {len(classes)} outputs are an embedding. "
        "Use a fine-tuned model, or train one with train_base.py. If they are classes, name them with --classes."
    )


# torchvision


def load_torchvision(name: str, supplied: SuppliedSettings) -> PretrainedModel:
    """The model that torchvision:NAME names, with torchvision's weights or the user's."""
    choices = _torchvision(name).get_model_weights(name)
    weights = choices.DEFAULT
    if not supplied.flags.weights:
        preprocessing = supplied.preprocessing_over(functools.partial(_torchvision_preprocessing, weights))
        backbone = Backbone(_with_pretrained_weights(name, weights), preprocessing, hints=supplied.hints)
        return PretrainedModel(backbone, tuple(weights.meta["categories"]))
    if name in ("googlenet", "inception_v3"):
        raise TstError(
            f"Weights do not show whether torchvision:{name} was built with transform_input. "
            "Build it as you trained it, in a function for --model py:FILE.py:NAME."
        )
    # The first weights have the recipe that fine-tuning usually follows, such as a crop of 224 from 256.
    preprocessing = supplied.preprocessing_over(functools.partial(_torchvision_preprocessing, next(iter(choices))))
    model_args = {"image_size": preprocessing.geometry.size[0]} if name.startswith("vit_") else {}
    network = with_given_weights(lambda outputs: empty_torchvision(name, outputs, model_args), supplied)
    backbone = Backbone(network, preprocessing, hints=supplied.hints)
    return _with_library_classes(backbone, weights.meta["categories"], supplied)


def empty_torchvision(name: str, outputs: int | None, model_args: dict[str, Any]) -> nn.Module:
    """A torchvision network with random weights, for others to be loaded into."""
    arguments = {key: model_args[key] for key in TORCHVISION_ARGS if key in model_args}
    if "aux_logits" in arguments:
        arguments["init_weights"] = False  # Or it warns.
    network = _torchvision(name).get_model(name, weights=None, num_classes=outputs or 1000, **arguments)
    network.model_args = model_args
    return network


def _torchvision(name: str) -> Any:
    """The module torchvision.models, once it is known to have a classifier of this name."""
    from torchvision import models

    if name not in (classifiers := models.list_models(models)):
        raise unknown_name("torchvision classifier", name, classifiers)
    return models


def _with_pretrained_weights(name: str, weights: Any) -> nn.Module:
    # The variable is torch's own way to make a load weights-only whose call is in another library.
    with _loading(f"torchvision:{name}"), mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
        network = _torchvision(name).get_model(name, weights=weights, progress=False)
    network.model_args = {key: getattr(network, key) for key in TORCHVISION_ARGS if hasattr(network, key)}
    return network


def _torchvision_preprocessing(weights: Any) -> Preprocessing:
    own = weights.transforms()
    resize, interpolation = own.resize_size[0], own.interpolation.value
    return Preprocessing.of(own.crop_size[0], own.mean, own.std, resize=resize, interpolation=interpolation)


# Shared by the libraries


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Turn a library's failure to fetch or build a model into an error that says what to do."""
    try:
        yield
    except (TstError, MemoryError):
        raise
    except Exception as error:
        raise NotAvailable(
            f"Cannot load the model {name}: {first_line(error)}.\nCheck the name. Without a network, "
            "save the model elsewhere and pass hf:FOLDER, timm:local-dir:FOLDER or --weights."
        ) from error


def _check_size(name: str, build: Callable[[], object]) -> None:
    """Build the network without memory, and stop as soon as it passes a limit."""
    tensors = parameters = 0

    def count(module: nn.Module, key: str, parameter: nn.Parameter) -> None:
        nonlocal tensors, parameters
        if parameter.is_meta:  # The hook sees other threads' modules too.
            tensors, parameters = tensors + 1, parameters + parameter.numel()
            limits.PRETRAINED_TENSORS.check(name, tensors)
            limits.PRETRAINED_PARAMETERS.check(name, parameters)

    with torch.device("meta"), nn.modules.module.register_module_parameter_registration_hook(count):
        build()


def _with_library_classes(backbone: Backbone, classes: Sequence[str], supplied: SuppliedSettings) -> PretrainedModel:
    """A library's network with the user's weights. It keeps ImageNet's `classes` if it has that many outputs."""
    if supplied.classes or backbone.classes != len(classes):
        return PretrainedModel.unnamed(backbone)
    supplied.note(f"The {len(classes):,} outputs are taken for ImageNet's classes. If they are not, pass --classes.")
    return PretrainedModel(backbone, tuple(classes))
