"""A figure as a grid of equal panels: whole as PDF and PNG, and cut apart so that a page can reflow it."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from tst_utils.storage.files import write_atomically

PANEL_INCHES, DPI, MOST_COLUMNS = 3.2, 150, 4
# Okabe and Ito's colours, which colour-blind readers can tell apart. Lines differ in dash and marker as well.
BLUE, VERMILION, GREY = "#0072B2", "#D55E00", "#767676"
COLOURS = ("#000000", "#E69F00", BLUE, "#009E73", VERMILION, "#CC79A7", "#56B4E9")
STYLE: Any = {
    "text.parse_math": False,  # A $ in a user's name is text.
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,
}


def _png(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=4)
    return file.getvalue()


@dataclass
class Sheet:
    name: str
    title: str
    caption: str
    panels: int

    def __post_init__(self) -> None:
        self._rows = math.ceil(self.panels / MOST_COLUMNS)
        self._columns = math.ceil(self.panels / self._rows)
        self._figure = Figure((self._columns * PANEL_INCHES, self._rows * PANEL_INCHES), DPI)
        self._titles = [self.title] * self.panels

    @contextmanager
    def drawing(self) -> Iterator[None]:
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            yield
            canvas = FigureCanvasAgg(self._figure)
            canvas.draw()
            self.pixels = np.asarray(canvas.buffer_rgba())[..., :3].copy()
            pdf = io.BytesIO()
            self._figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
            self._pdf = pdf.getvalue()

    def axes(self, panel: int, title: str = "", bottom: float = 0.15, top: float = 0.84) -> Axes:
        """Axes between these shares of the panel's height."""
        row, column = divmod(panel, self._columns)
        left, low = (column + 0.19) / self._columns, (self._rows - 1 - row + bottom) / self._rows
        axes = self._figure.add_axes((left, low, 0.76 / self._columns, (top - bottom) / self._rows))
        if title:
            self._titles[panel] = title
            axes.set_title("\n".join(part for line in title.splitlines() for part in textwrap.wrap(line, 36)))
        return axes

    def tiles(self) -> Iterator[tuple[str, bytes]]:
        """Each panel's title and PNG."""
        side = round(PANEL_INCHES * DPI)
        for panel, title in enumerate(self._titles):
            top, left = (side * place for place in divmod(panel, self._columns))
            yield title, _png(self.pixels[top : top + side, left : left + side])

    def save(self, folder: Path) -> None:
        write_atomically(folder / f"{self.name}.png", _png(self.pixels))
        write_atomically(folder / f"{self.name}.pdf", self._pdf)
