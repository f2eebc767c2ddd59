"""An epoch's figures: collecting them on the device, and reading them back from TensorBoard's files."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tst_utils.config.stages import DEFAULT_BINS
from tst_utils.metrics.outcomes import Outcomes
from tst_utils.metrics.scores import Tally, accuracy, expected_error
from tst_utils.models.losses import log_probabilities, of_true_class
from tst_utils.parallel import ALONE, Processes

Curves = dict[str, dict[int, float]]
"""Values by tag and epoch."""


class Figures(dict[str, float]):
    """One model's means over an epoch, by name."""

    reliability: dict[str, np.ndarray]
    """The sums in each bin of confidence, as a reliability diagram takes them."""


class Meter:
    """Collects each image's figures over an epoch, so that no step waits for the device."""

    def __init__(self, images: int) -> None:
        """Make room for the `images` of all processes."""
        self.images, self._added = images, 0
        # Allocated once: a small tensor kept from every step splits the heap, and memory grows by a step's logits.
        self._columns: dict[str, Tensor] = {}

    @torch.no_grad()
    def add(self, logits: Tensor, labels: Tensor, **others: Tensor) -> None:
        """Add a batch. `logits` are (..., images, classes), and each of `others` is (..., images)."""
        log_probs = log_probabilities(logits)
        top, predicted = log_probs.max(-1)
        self.extend({"top": top, "accuracy": predicted == labels, "nll": -of_true_class(log_probs, labels), **others})

    def extend(self, columns: dict[str, Tensor]) -> None:
        top = columns["top"]
        start, self._added = self._added, self._added + top.shape[-1]
        for name, values in columns.items():
            if name not in self._columns:
                self._columns[name] = top.new_empty(*top.shape[:-1], self.images)
            self._columns[name][..., start : self._added] = values

    def columns(self, processes: Processes = ALONE) -> dict[str, np.ndarray]:
        """Each image's figures, from all processes so far. Only this waits for the device."""
        added = {name: column[..., : self._added].cpu().numpy() for name, column in self._columns.items()}
        shares = [share for share in processes.gather(added) if share]
        return {name: np.concatenate([share[name] for share in shares], -1) for name in shares[0]}

    def figures(self, processes: Processes = ALONE) -> list[Figures]:
        """The means and the ECE of the images that all processes added: for each seed of a stack, or for one model."""
        columns = {name: np.atleast_2d(column).astype(float) for name, column in self.columns(processes).items()}
        confidence = np.nan_to_num(np.exp(columns.pop("top")))
        if confidence.shape[-1] != self.images:
            raise RuntimeError(f"Counted {confidence.shape[-1]} images of {self.images}")
        outcomes = Outcomes(confidence, columns["accuracy"], columns["nll"], brier=np.zeros_like(confidence))
        tally = Tally.of(outcomes, DEFAULT_BINS)
        means = {name: column.mean(-1) for name, column in columns.items()}
        means |= {"accuracy": accuracy(tally), "ece": expected_error(tally)}
        of_seeds = [Figures((name, float(own[seed])) for name, own in means.items()) for seed in range(len(confidence))]
        for seed, figures in enumerate(of_seeds):
            figures.reliability = {name: sums[seed] for name, sums in vars(tally).items()}
        return of_seeds


def read_curves(folder: Path) -> Curves:
    """Every scalar by tag and step, with the last value of a repeated step. Empty if the events are gone."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    files = folder.glob("events.out.tfevents.*")
    events = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
    curves: Curves = {}
    for event in sorted(events, key=lambda event: event.wall_time):
        for value in event.summary.value:
            if value.HasField("simple_value"):
                curves.setdefault(value.tag, {})[event.step] = value.simple_value
    return curves
