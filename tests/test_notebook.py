"""Run with `make test-notebook`."""

import contextlib
import json
import os
import signal
import sys
from importlib import metadata
from pathlib import Path

import pytest
from helpers import ROOT

from tst_utils.training.run import Run

pytestmark = pytest.mark.notebook

TEST_SIZE = """
SOURCE = {source!r}
RECIPE = {recipe!r}
NAME = "my run " + RECIPE
BASE_FLAGS += " --dataset demo --model wrn-10-1 --limit 64 --epochs {epochs}"
HEAD_FLAGS += " --seeds 0-1 --epochs 2"
EVALUATION_FLAGS += " --corruptions noise --resamples 100"
"""


def execute(place, epochs, last="report", recipe="paper"):
    """What each cell shows."""
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "notebooks/train_on_a_t4.ipynb", 4)
    names = [cell.id for cell in notebook.cells]
    notebook.cells[names.index("settings")].source += TEST_SIZE.format(source=str(ROOT), epochs=epochs, recipe=recipe)
    del notebook.cells[names.index(last) + 1 :]
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": place}}).execute()
    return {cell.id: json.dumps(cell.outputs) for cell in notebook.cells if cell.cell_type == "code"}


def installed():
    return {package.name: package.version for package in metadata.distributions()}


def test_the_notebook_runs_to_its_report_upgrades_nothing_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # TensorBoard lists its servers there.
    before = installed()
    try:
        shown = execute(tmp_path, epochs=1)
        resumed = execute(tmp_path, epochs=2, last="base")
        execute(tmp_path, epochs=1, last="base", recipe="quick")
    finally:
        for server in tmp_path.glob(".tensorboard-info/*.info"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(json.loads(server.read_text())["pid"], signal.SIGTERM)
    assert "tensorboard-frame" in shown["tensorboard"]
    assert "vtst-z128, m=10" in shown["evaluation"]
    assert "Reliability under synthetic shift" in shown["report"]
    assert "Going on from epoch 1" in resumed["base"]
    (quick,) = tmp_path.rglob("my run quick")
    assert Run.open(quick).config.recipe == "quick"
    assert installed() == before
