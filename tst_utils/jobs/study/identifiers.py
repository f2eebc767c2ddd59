"""The names of a study's bases, heads and evaluations, by which a later release finds an earlier one's work.

A name covers the settings listed here, and any other only where it departs from its default. So a new setting renames
nothing. Never change these lists.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from tst_utils.config.settings import Settings
from tst_utils.config.stage_settings import BaseConfig, EvalConfig, HeadConfig
from tst_utils.storage.digests import digest, file_digest
from tst_utils.training.run import FREE_SETTINGS

BASE_SETTINGS = (
    *("dataset", "model", "loss", "epochs", "batch_size", "lr", "seed", "limit", "init_weights", "select", "precision"),
    *("optimizer", "weight_decay", "schedule", "label_smoothing", "augment", "bn_momentum", "image_size"),
    *("split_seed", "skip_damaged", "grad_accum", "compile"),
)
# `HeadConfig.label` shows the first kind, and leaves out the second.
HEAD_LABEL_SETTINGS = ("name", "method", "latent_dim", "layers", "loss", "train_samples", "kl_weight", "reestimate_bn")
HEAD_TRAINING_SETTINGS = ("epochs", "batch_size", "lr", "views", "select", "patience")
HEAD_SETTINGS = (*HEAD_LABEL_SETTINGS, *HEAD_TRAINING_SETTINGS, "seeds", "precision")
EVALUATION_SETTINGS = (
    *("shift", "corruptions", "ood", "mc_samples", "bins", "calibrators", "heads", "seeds", "resamples", "precision"),
)
# These change no result.
UNNAMED = ("data_dir", "cache_dir", "out", "base", "run", "checkpoint_minutes", "trust_code", "compile")
# What a later setting was in effect before it existed, where that is not its default.
EARLIER_VALUES = {"init": "torch"}


def _later_settings(config: Settings, listed: Collection[str]) -> list[str]:
    """Those that are not listed, and depart from their default and their earlier value."""
    fields = (field for field in dataclasses.fields(config) if field.name not in (*listed, *UNNAMED))
    usual = {field.name: (field.default, EARLIER_VALUES.get(field.name, field.default)) for field in fields}
    return [name for name, values in usual.items() if getattr(config, name) not in values]


def _named_values(config: Settings, listed: Collection[str]) -> dict[str, Any]:
    values = config.to_dict()
    return {name: values[name] for name in (*listed, *_later_settings(config, listed))}


def base_digest(base: BaseConfig) -> str:
    values = _named_values(base, BASE_SETTINGS)
    settings = {name: value for name, value in values.items() if name not in (*FREE_SETTINGS, "init_weights")}
    settings |= base.code_digests()  # So an edit to the code makes a new base, and a move does not.
    return digest(settings, base.epochs, base.init_weights and file_digest(base.init_weights))


def head_name(head: HeadConfig, papers: HeadConfig) -> str:
    """The head's own label, and each other setting in which it departs from the paper's head."""
    departures = [name for name in HEAD_TRAINING_SETTINGS if getattr(head, name) != getattr(papers, name)]
    departures += _later_settings(head, HEAD_SETTINGS)
    return head.label + "".join(f"-{name.replace('_', '')}{getattr(head, name)}" for name in departures)


def evaluation_key(base: BaseConfig, evaluation: EvalConfig, heads: Sequence[HeadConfig], code: Sequence[str]) -> str:
    values = [_named_values(base, BASE_SETTINGS), _named_values(evaluation, EVALUATION_SETTINGS)]
    values += [_named_values(head, HEAD_SETTINGS) for head in heads]
    return digest(values, base.folder.name, *code)
