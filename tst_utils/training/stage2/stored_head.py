"""A head's folder: its settings, one file of weights a seed, and the checkpoints of groups of seeds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tst_utils.config.stage_settings import HeadConfig
from tst_utils.errors import TstError, reading
from tst_utils.storage.files import read_record, write_record
from tst_utils.training.run import Run

if TYPE_CHECKING:
    from tst_utils.models.heads.stack import HeadShape, HeadStack

HEAD_FORMAT = ("tst head", 1)
FREE_SETTINGS = ("base", "data_dir", "cache_dir", "precision", "seeds", "epochs", "name", "checkpoint_minutes")
GROUP_SEEDS = 10
GROUP_PARAMETERS = 25_000_000  # With gradients, Adam's moments and the best copy, half a gigabyte.


def group_size(shape: "HeadShape") -> int:
    return max(1, min(GROUP_SEEDS, GROUP_PARAMETERS // shape.parameters))


@dataclass(frozen=True)
class StoredHead:
    folder: Path
    config: HeadConfig
    features: int
    classes: int
    base_digest: str
    """The weights that its features came from. Extending the base run can change them."""
    environment: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "StoredHead":
        record = read_record(folder / "config.yaml", *HEAD_FORMAT)
        with reading(folder / "config.yaml"):
            return cls(folder, HeadConfig.from_dict(record.pop("settings")), **record)

    def save(self) -> None:
        facts = {name: value for name, value in vars(self).items() if name not in ("folder", "config")}
        write_record(self.folder / "config.yaml", *HEAD_FORMAT, {"settings": self.config.to_dict(), **facts})

    @property
    def name(self) -> str:
        return self.config.label

    @property
    def shape(self) -> "HeadShape":
        from tst_utils.models.heads.stack import HeadShape

        return HeadShape(
            self.features, self.classes, self.config.latent_dim, self.config.layers, self.config.variational
        )

    def seed_file(self, seed: int) -> Path:
        return self.folder / f"seed-{seed}.safetensors"

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    def seed_info(self) -> dict[int, dict[str, Any]]:
        """For each seed that has weights: `epochs`, and its `selection`."""
        from tst_utils.storage.tensors import load_info

        files = {seed: self.seed_file(seed) for seed in self.config.seed_list}
        return {seed: load_info(file) for seed, file in files.items() if file.exists()}

    def unfinished(self) -> list[int]:
        info = self.seed_info()
        return [seed for seed in self.config.seed_list if info.get(seed, {}).get("epochs") != self.config.epochs]

    def load(self, seeds: Sequence[int]) -> "HeadStack":
        import torch

        from tst_utils.models.heads.stack import HeadStack
        from tst_utils.storage.tensors import load_tensors, load_weights

        stack = HeadStack(self.shape, seeds)
        weights = [load_tensors(self.seed_file(seed)) for seed in seeds]
        with reading(self.folder):
            stacked = {name: torch.stack([own[name] for own in weights]) for name in weights[0]}
        load_weights(stack, stacked, self.folder)
        return stack.requires_grad_(False)


def head_folder(run: Path, name: str) -> Path:
    return run / "heads" / name


def head_events(run: Run, name: str, seed: int) -> Path:
    return run.events / "heads" / name / f"seed-{seed}"


def _z32_before_z128(folder: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), folder.name)


def stored_heads(run: Run) -> dict[str, StoredHead]:
    heads = {}
    for folder in sorted(run.folder.glob("heads/[!.]*/"), key=_z32_before_z128):
        if (folder / "config.yaml").exists():
            head = StoredHead.open(folder)
            if head.name != folder.name:
                raise TstError(f"{folder} holds the head '{head.name}'. Give the folder that name, or move it away.")
            heads[head.name] = head
        elif any(folder.glob("*.safetensors")):
            raise TstError(f"{folder} has weights but no config.yaml. Restore that file, or move the folder away.")
    return heads
