"""`tst push`: a calibrated model on the Hugging Face Hub, with a card."""

import tempfile
from pathlib import Path

from tst_utils.commands.served_model import open_any, with_local_folder
from tst_utils.config.commands import PushConfig
from tst_utils.config.stages import DEFAULT_BINS
from tst_utils.console import is_main_process, show
from tst_utils.decisions.thresholds import HeldOut, promise_sentences
from tst_utils.errors import some
from tst_utils.libraries import require
from tst_utils.metrics.intervals import ece_interval, share_interval
from tst_utils.metrics.scores import Tally
from tst_utils.report.tables import Cell, Number, Table, markdown_text, rate_cell
from tst_utils.serving.hub import upload
from tst_utils.serving.model import AnyModel, CalibratedModel
from tst_utils.storage.files import write_atomically
from tst_utils.version import VERSION

NAMED_CLASSES = 20
CARD = """\
---
library_name: tst-calibration
pipeline_tag: image-classification
tags: [calibration]
---

# A calibrated image classifier

It has {count:,} classes: {classes}. Its calibrator is {method}.

```python
import tst_utils

{use}
```

## The promise

{promise}

## The evidence

{evidence}

The files hold no images. They do hold numbers that come from the calibration images: their logits, labels and digests,
and for the out-of-distribution score their features. Made by tst {version}.
"""


def main(config: PushConfig) -> None:
    require("`tst push`", "huggingface_hub")
    model = open_any(with_local_folder(config).folder, config)
    if not is_main_process():
        return
    with tempfile.TemporaryDirectory() as scratch:
        model.save(folder := Path(scratch, "model"))  # A copy has neither the report nor paths of this machine.
        write_atomically(folder / "README.md", model_card(model, config.repository))
        for hidden in folder.glob(".*"):  # Such as a lock.
            hidden.unlink()
        address = upload(folder, config.repository, config.public, config.overwrite)
    show(
        f"Pushed to {address}, which is {'public' if config.public else 'private'}. Open it as hf:{config.repository}."
    )


def model_card(model: AnyModel, repository: str) -> str:
    use = f'probabilities = tst_utils.load_calibrator("hf:{repository}").predict_proba(predictions)'
    if isinstance(model, CalibratedModel):
        use = f'answer = tst_utils.load("hf:{repository}").predict("photo.jpg")'
    promise = " ".join(promise_sentences(model.thresholds, model.held_out, model.classes))
    return CARD.format(
        count=len(model.classes),
        classes=markdown_text(some(model.classes, NAMED_CLASSES)),
        method=markdown_text(model.method),
        use=use,
        promise=markdown_text(promise or "It promises no error rate."),
        evidence=_evidence(model, model.held_out) if model.held_out else "Its release kept no figures.",
        version=VERSION,
    )


def _evidence(model: AnyModel, held_out: HeldOut) -> str:
    outcomes, images = held_out.outputs.outcomes(held_out.labels), len(held_out)
    rows: list[list[Cell]] = [
        ["Accuracy, %", rate_cell(share_interval(held_out.correct.sum(), images))],
        ["Expected calibration error, %", rate_cell(ece_interval(Tally.of(outcomes, DEFAULT_BINS)))],
        ["Negative log-likelihood", Number(float(outcomes.nll.mean()), 4)],
        ["Answered, %", rate_cell(share_interval(held_out.answered(model.thresholds).sum(), images))],
    ]
    role = {
        "set-aside": "which set the thresholds and did not fit the calibrator",
        "shared": "each by a fit that left it out, although they chose the calibrator",
        "resampled": "which were drawn to match other class shares",
    }[held_out.role]
    title = (
        f"It was calibrated on {held_out.pool:,} independent images. The figures are from {images:,} of them, {role}."
    )
    return Table("card", title, ["Figure", "With its 95% interval"], rows).markdown().strip()
