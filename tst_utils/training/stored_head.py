"""A head's folder: its settings, one file of weights a seed, and the checkpoints of groups of seeds."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from tst_utils.config.stages import HeadConfig
from tst_utils.console import warn
from tst_utils.errors import TstError, reading
from tst_utils.models.heads import HeadShape, HeadStack
from tst_utils.plugins import Trust
from tst_utils.storage.arrays import load_info
from tst_utils.storage.files import numbered
from tst_utils.storage.formats import HEAD_FORMAT
from tst_utils.storage.provenance import Changes, Provenance, other_settings
from tst_utils.storage.stored_code import StoredCode, stored_code
from tst_utils.storage.tensors import load_tensors
from tst_utils.training.checkpoint import check_epochs, checkpoint_info
from tst_utils.training.run import FREE_IN_BOTH_STAGES, Run

HEAD_RECORD = "config.yaml"
FREE_SETTINGS = (*FREE_IN_BOTH_STAGES, "base", "name", "precision", "seeds")


@dataclass(frozen=True)
class StoredHead:
    """The folder that train_head.py writes. The fields after `folder` are its config.yaml."""

    folder: Path
    config: HeadConfig
    features: int
    classes: int
    base_digest: str
    """A digest of the weights that its features came from. Extending the base run can change them."""
    environment: dict[str, Any]
    code: dict[str, str] = field(default_factory=dict)
    """By setting, a digest of the user's code that it names."""

    @classmethod
    def open(cls, folder: Path) -> "StoredHead":
        record = HEAD_FORMAT.read(folder / HEAD_RECORD)
        with reading(folder / HEAD_RECORD):
            return cls(folder, HeadConfig.from_dict(record.pop("settings")), **record)

    @classmethod
    def find(cls, folder: Path) -> "StoredHead | None":
        return cls.open(folder) if (folder / HEAD_RECORD).exists() else None

    def changes(self, asked: HeadConfig) -> Changes:
        """The settings and the code that differ between the stored head and one that is `asked` for."""
        return Provenance.of(asked).changes_since(Provenance(self.config, self.code), FREE_SETTINGS)

    def why_outdated(self, run: Run, asked: HeadConfig | None = None) -> str | None:
        """The reason to train it again, if any. Its code is compared with that `asked` for, or else with its files."""
        if self.base_digest != run.weights_digest:
            return "it was trained on earlier weights of the base model"
        if self.changes(asked).code if asked else any(code.is_edited for code in self.stored_code.values()):
            return "its code has changed since it was trained"
        return None

    def save(self) -> None:
        facts = {name: value for name, value in vars(self).items() if name not in ("folder", "config")}
        for code in self.stored_code.values():
            code.keep_copy()
        HEAD_FORMAT.write(self.folder / HEAD_RECORD, {"settings": self.config.to_dict(), **facts})

    @property
    def name(self) -> str:
        return self.config.label

    @property
    def stored_code(self) -> dict[str, StoredCode]:
        return stored_code(self.config, self.code, self.folder)

    def shape(self, trust: Trust) -> HeadShape:
        code = self.stored_code.get("method")
        config = replace(self.config, method=code.open(trust)) if code else self.config
        return HeadShape.of(config, self.features, self.classes)

    def seed_file(self, seed: int) -> Path:
        return self.folder / f"seed-{seed}.safetensors"

    def checkpoint(self, seeds: Sequence[int]) -> Path:
        return self.folder / "checkpoints" / f"from-seed-{seeds[0]}.safetensors"

    def checkpoint_infos(self) -> list[dict[str, Any]]:
        return [checkpoint_info(file) for file in sorted(self.folder.glob("checkpoints/*.safetensors"))]

    def seed_info(self) -> dict[int, dict[str, Any]]:
        """By seed, the `epochs` and the best epoch (`selection`) that are stored with its weights."""
        files = {seed: self.seed_file(seed) for seed in self.config.seed_list}
        return {seed: load_info(file) for seed, file in files.items() if file.exists()}

    def unfinished(self, asked: HeadConfig | None = None) -> list[int]:
        """The seeds that lack epochs: of those that are `asked` for, or else of its own."""
        config, info = asked or self.config, self.seed_info()
        return [seed for seed in config.seed_list if info.get(seed, {}).get("epochs") != config.epochs]

    def groups_to_train(self, most_seeds: int, processes: int) -> list[tuple[int, ...]]:
        """The unfinished seeds, in groups that train as one model. Seeds that share a checkpoint stay together."""
        left = set(self.unfinished())
        begun = [tuple(info["seeds"]) for info in self.checkpoint_infos()]
        new = sorted(left.difference(*begun))
        size = min(most_seeds, max(1, math.ceil(len(new) / processes)))
        going_on = [seeds for seeds in begun if left & set(seeds)]
        return going_on + [tuple(new[start : start + size]) for start in range(0, len(new), size)]

    def load(self, seeds: Sequence[int], trust: Trust) -> HeadStack:
        stack = self.shape(trust).build(seeds)
        of_seeds = [load_tensors(self.seed_file(seed)) for seed in seeds]
        with reading(self.folder):
            stacked = {name: torch.stack([weights[name] for weights in of_seeds]) for name in of_seeds[0]}
        stack.load_stacked(stacked, self.folder)
        return stack.requires_grad_(False)


def head_folder(run: Path, name: str) -> Path:
    return run / "heads" / name


def head_events(run: Run, name: str, seed: int) -> Path:
    return run.events / "heads" / name / f"seed-{seed}"


def stored_heads(run: Run) -> dict[str, StoredHead]:
    """The run's heads by name, with numbers in natural order."""
    heads = {}
    for folder in sorted(run.folder.glob("heads/[!.]*/"), key=_natural_order):
        if head := StoredHead.find(folder):
            if head.name != folder.name:
                raise TstError(f"{folder} holds the head '{head.name}'. Give the folder that name, or move it away.")
            heads[head.name] = head
        elif any(folder.glob("*.safetensors")):
            raise TstError(f"{folder} has weights but no config.yaml. Restore that file, or move the folder away.")
    return heads


def _natural_order(folder: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), folder.name)


def head_to_continue(run: Run, config: HeadConfig) -> StoredHead | None:
    """The head of this name, or None if there is nothing to keep. Other settings than its own are an error."""
    folder = head_folder(run.folder, config.label)
    if (head := StoredHead.find(folder)) is None:
        return None
    done = [info["epoch"] for info in head.checkpoint_infos()] + [info["epochs"] for info in head.seed_info().values()]
    if not done:
        return None  # It failed in its first epoch: the settings that mend it are welcome.
    # A head of earlier weights gives way, whatever its settings.
    if head.base_digest == run.weights_digest and (differences := head.changes(config).settings):
        raise other_settings(folder, differences, "--name")
    if cause := head.why_outdated(run, config):
        _put_aside(run, head, cause)
        return None
    check_epochs(folder, max(done), config.epoch_count, "--name")
    return head


def _put_aside(run: Run, head: StoredHead, cause: str) -> None:
    places = numbered(run.folder / "outdated-heads" / head.base_digest / head.name)
    aside = next(place for place in places if not place.exists())
    aside.parent.mkdir(parents=True, exist_ok=True)
    head.folder.rename(aside)
    if (events := head_events(run, head.name, 0).parent).exists():
        events.rename(aside / "tensorboard")
    warn(f"{head.name} is trained again: {cause}. The old head is now in {aside}.")
