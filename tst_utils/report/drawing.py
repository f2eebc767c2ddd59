"""The one way to draw: a chart lays itself out as lines, dots and texts.

A page prints those shapes as SVG, so it needs no plotting library. matplotlib only writes them to PNG and PDF files.
"""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from tst_utils.storage.files import write_atomically

# Lengths are in SVG units, and in points in a file.
WIDTH, BROAD_WIDTH, PLOT_HEIGHT = 250, 400, 190
LEFT, RIGHT, TOP, BOTTOM = 46, 14, 10, 42
LINE_HEIGHT, LETTER_WIDTH, DOT_RADIUS = 15, 6.5, 3.5
MOST_COLUMNS, DPI = 4, 144

Point = tuple[float, float]


class Style(NamedTuple):
    colour: str
    width: float = 1.5
    dashes: tuple[float, ...] = ()
    fill: str = "none"


GRID = Style("#E4E4E4", 1)


class Line(NamedTuple):
    points: Sequence[Point]
    style: Style


class Dot(NamedTuple):
    point: Point
    style: Style
    hint: str = ""
    """A page shows it under the pointer."""


class Text(NamedTuple):
    point: Point
    text: str
    anchor: Literal["start", "middle", "end"] = "middle"
    colour: str = "#444444"
    is_vertical: bool = False


class Drawing(NamedTuple):
    """A chart's shapes, with y running down from its top left corner."""

    width: float
    height: float
    lines: list[Line]
    dots: list[Dot]
    texts: list[Text]


def ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """Evenly spaced round numbers that take in `low` to `high`, in about five steps."""
    rough = max((high - low) / 5, least_step) or 0.1
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    first = math.floor(low / step)
    return [step * number for number in range(first, max(math.ceil(high / step), first + 1) + 1)]


@dataclass
class Chart:
    """One pair of axes, with lines, dots and labels in the axes' own units."""

    title: str
    x_label: str
    y_label: str
    subtitle: str = ""
    x_ticks: Sequence[float] = (0, 25, 50, 75, 100)
    y_ticks: Sequence[float] = (0, 25, 50, 75, 100)
    """An axis runs from its first tick to its last."""
    lines: list[Line] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)
    labels: list[Text] = field(default_factory=list)
    """Each stands just above its point."""
    key: dict[str, Style] = field(default_factory=dict)
    is_broad: bool = False

    @property
    def width(self) -> int:
        return BROAD_WIDTH if self.is_broad else WIDTH

    def fit_y_axis(self, from_zero: bool = True, headroom: float = 1) -> None:
        """Choose the y ticks so that all lines and dots show."""
        heights = [y for line in self.lines for _, y in line.points] + [dot.point[1] for dot in self.dots]
        self.y_ticks = ticks(
            min([*heights, 0] if from_zero else heights, default=0), headroom * max(heights, default=0)
        )

    def draw(self) -> Drawing:
        drawing = self._axes()
        drawing.lines.extend(Line([self._place(*point) for point in line.points], line.style) for line in self.lines)
        drawing.dots.extend(dot._replace(point=self._place(*dot.point)) for dot in self.dots)
        for label in self.labels:
            x, y = self._place(*label.point)
            is_left = x < self.width / 2
            drawing.texts.append(
                label._replace(point=(x + (4 if is_left else -4), y - 6), anchor="start" if is_left else "end")
            )
        return self._with_key(drawing)

    def _place(self, x: float, y: float) -> Point:
        across = (x - self.x_ticks[0]) / (self.x_ticks[-1] - self.x_ticks[0])
        up = (y - self.y_ticks[0]) / (self.y_ticks[-1] - self.y_ticks[0])
        return LEFT + across * (self.width - LEFT - RIGHT), TOP + (1 - up) * PLOT_HEIGHT

    def _axes(self) -> Drawing:
        right, bottom = self.width - RIGHT, TOP + PLOT_HEIGHT
        drawing = Drawing(self.width, bottom + BOTTOM, [], [], [])
        for tick in self.y_ticks:
            _, y = self._place(0, tick)
            drawing.lines.append(Line([(LEFT, y), (right, y)], GRID))
            drawing.texts.append(Text((LEFT - 5, y + 4), f"{tick:g}", "end"))
        drawing.texts.extend(Text((self._place(tick, 0)[0], bottom + 17), f"{tick:g}") for tick in self.x_ticks)
        drawing.texts.append(Text(((LEFT + right) / 2, bottom + 36), self.x_label))
        drawing.texts.append(Text((12, TOP + PLOT_HEIGHT / 2), self.y_label, is_vertical=True))
        return drawing

    def _with_key(self, drawing: Drawing) -> Drawing:
        """The drawing with the key's entries under it: a dot for a filled style, and a line for any other."""
        y = drawing.height
        for name, style in self.key.items():
            if style.fill == "none":
                drawing.lines.append(Line([(LEFT - 30, y + 8), (LEFT - 5, y + 8)], style))
            else:
                drawing.dots.append(Dot((LEFT - 17, y + 8), style))
            for part in _wrapped(name, self.width - LEFT):
                drawing.texts.append(Text((LEFT, y + 12), part, "start"))
                y += LINE_HEIGHT
        return drawing._replace(height=y)


def _wrapped(text: str, width: float) -> list[str]:
    return textwrap.wrap(text, int(width / LETTER_WIDTH))


@dataclass(frozen=True)
class Figure:
    """Charts that belong together. A page lets them flow, and their files hold them in a grid."""

    name: str
    title: str
    caption: str
    charts: Sequence[Chart]

    def _canvas(self) -> Any:
        import matplotlib.figure

        placed = list(self._grid())
        width = max(x + drawing.width for (x, _), drawing in placed)
        height = max(y + drawing.height for (_, y), drawing in placed)
        canvas = matplotlib.figure.Figure((width / 72, height / 72), DPI)
        for (x, y), drawing in placed:
            _paint(canvas, drawing, (x, height - y))
        return canvas

    def pixels(self) -> np.ndarray:
        """The figure in RGB, of (height, width, 3)."""
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        (painted := FigureCanvasAgg(self._canvas())).draw()
        return np.asarray(painted.buffer_rgba())[..., :3]

    def save(self, folder: Path) -> None:
        """Write NAME.png and NAME.pdf."""
        import matplotlib

        canvas = self._canvas()
        formats: dict[str, Any] = {
            "png": {"dpi": DPI, "pil_kwargs": {"compress_level": 4}},
            "pdf": {"metadata": {"CreationDate": None}},
        }
        # Publishers refuse matplotlib's default, Type 3 fonts.
        with matplotlib.rc_context({"pdf.fonttype": 42}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            for kind, options in formats.items():
                canvas.savefig(file := io.BytesIO(), format=kind, **options)
                write_atomically(folder / f"{self.name}.{kind}", file.getvalue())

    def _grid(self) -> Iterator[tuple[Point, Drawing]]:
        """Each chart's top left corner, and its drawing with its titles above that."""
        columns = math.ceil(len(self.charts) / math.ceil(len(self.charts) / MOST_COLUMNS))
        titles = [_wrapped(c.title or self.title, c.width) + _wrapped(c.subtitle, c.width) for c in self.charts]
        drawings = [chart.draw() for chart in self.charts]
        title_height = LINE_HEIGHT * max(map(len, titles)) + 10
        row_height = title_height + max(drawing.height for drawing in drawings)
        for position, (drawing, title) in enumerate(zip(drawings, titles, strict=True)):
            for above, part in enumerate(reversed(title)):
                drawing.texts.append(Text((drawing.width / 2, -4 - above * LINE_HEIGHT), part, colour="#000000"))
            row, column = divmod(position, columns)
            yield (column * drawing.width, title_height + row * row_height), drawing


def _paint(canvas: Any, drawing: Drawing, corner: Point) -> None:
    """Put the shapes on a matplotlib figure, as `svg` in templates/parts.html puts them on a page."""
    from matplotlib.patches import Circle, Polygon
    from matplotlib.transforms import Affine2D

    transform = Affine2D().scale(1, -1).translate(*corner).scale(1 / 72) + canvas.dpi_scale_trans

    def looks(style: Style) -> dict[str, Any]:
        dashes = (0, [length / style.width for length in style.dashes]) if style.dashes else "solid"
        return {"ec": style.colour, "fc": style.fill, "lw": style.width, "ls": dashes, "transform": transform}

    for line in drawing.lines:
        canvas.add_artist(Polygon(line.points, closed=False, joinstyle="round", **looks(line.style)))
    for dot in drawing.dots:
        canvas.add_artist(Circle(dot.point, DOT_RADIUS, **looks(dot.style)))
    for text in drawing.texts:
        canvas.text(
            *text.point,
            text.text,
            ha={"start": "left", "middle": "center", "end": "right"}[text.anchor],
            rotation=90 * text.is_vertical,
            rotation_mode="anchor",
            color=text.colour,
            size=10,
            parse_math=False,  # A $ in a user's name is text.
            transform=transform,
        )
