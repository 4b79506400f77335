"""The style of a study's figures, and how they display users' text. They are narrow, to be legible on a phone."""

import base64
import io
import itertools
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, Literal

from matplotlib import font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text
from matplotlib.textpath import text_to_path
from matplotlib.ticker import EngFormatter, MaxNLocator
from rich.cells import cell_len

from ..experiments.files import GENERATOR

# Okabe and Ito's palette, which colour-blind readers can distinguish. Line styles differ too.
COLORS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
LINE_STYLES = "-", "--", "-.", ":"
WIDTH = 4.8  # inches
LINE_HEIGHT = 0.18  # inches per line of text
MAX_LINES = 5


def make_axes(height: float = 3.2, width: float = WIDTH) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(width, height), dpi=150, layout="constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e6e6")
    axes.set_axisbelow(True)
    return figure, axes


def iterate_styles() -> Iterator[dict[str, Any]]:
    """Yield a colour and a line style for each line of a figure."""
    for color, line_style in zip(itertools.cycle(COLORS), itertools.cycle(LINE_STYLES)):
        yield {"color": color, "linestyle": line_style}


def format_label(text: str, width: int = 50) -> str:
    """Return the user's text in full, wrapped at ``width`` times an x, and not to be parsed as a formula."""
    text = escape_missing_glyphs(text)
    mean_width = sum(map(_measure_width, text)) / max(1, len(text))
    return textwrap.fill(text, max(1, int(width / max(1, mean_width)))).replace("$", r"\$")


@cache
def _measure_width(character: str) -> float:
    """Return the width of ``character`` as a multiple of that of an x."""
    if not _get_default_font().get_char_index(ord(character)):
        return cell_len(character)
    width, reference = (
        text_to_path.get_text_width_height_descent(10 * item, font_manager.FontProperties(), ismath=False)[0]
        for item in (character, "x")
    )
    return width / reference


def _get_default_font() -> FT2Font:
    return font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))


def escape_missing_glyphs(text: str) -> str:
    """Replace each character that no installed font has with its code point. It would be drawn as a box."""
    return "".join(
        character if character.isascii() or _find_font_family(character) else f"<{ord(character):04X}>"
        for character in text
    )


def add_height_for(figure: Figure, label: str) -> None:
    """Make the figure taller by the lines of ``label`` after its first."""
    figure.set_figheight(figure.get_figheight() + LINE_HEIGHT * label.count("\n"))


def set_title(figure: Figure, title: str) -> None:
    """Put the user's text above the figure."""
    label = format_label(title, int(9 * figure.get_figwidth()))
    figure.suptitle(label, x=0.02, ha="left", fontsize=10)
    add_height_for(figure, label)


def add_legend(figure: Figure, lines: list[tuple[str, Any]]) -> None:
    """Name each line below the figure, which grows to fit the legend."""
    labels = [format_label(name, 48) for name, _ in lines]
    column_count = max(1, int(figure.get_figwidth() * 10) // (max(map(cell_len, labels)) + 8))
    figure.legend([line for _, line in lines], labels, loc="outside lower center", ncols=column_count, frameon=False)
    line_count = sum(1 + label.count("\n") for label in labels) / column_count
    figure.set_figheight(figure.get_figheight() + 0.2 * line_count)


def set_time_axis(axes: Axes, label: str = "Step") -> None:
    """Label the horizontal axis with steps or episodes, from 0, in few characters."""
    axes.set(xlabel=label, xlim=(0, None))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def encode_figure(figure: Figure, file_format: Literal["png", "pdf"], signature: str = GENERATOR) -> bytes:
    """Return the figure as a file's bytes, with ``signature`` in its metadata. Equal figures give equal bytes."""
    all_families = set()
    for text in figure.findobj(Text):
        families = [_find_font_family(character) for character in text.get_text() if not character.isascii()]
        text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *filter(None, families)])))
        all_families.update(families)
    # Many conferences reject Type 3 fonts, but only they can embed a system font that is not TrueType.
    font_type = 42 if all_families <= {_find_font_family("a")} else 3
    metadata = {"Software": signature} if file_format == "png" else {"Creator": signature, "CreationDate": None}
    with rc_context({"pdf.fonttype": font_type}):
        figure.savefig(file := io.BytesIO(), format=file_format, metadata=metadata)
    figure.set_layout_engine("none")  # A second format reuses the layout, which takes half of the time.
    return file.getvalue()


@cache
def _find_font_family(character: str) -> str | None:
    """Return the family of the first font that has ``character``: Matplotlib's default, or else one of the system's."""
    default_font = _get_default_font()
    if default_font.get_char_index(ord(character)):
        return default_font.family_name
    return next((family for path, family in _list_system_fonts() if FT2Font(path).get_char_index(ord(character))), None)


@cache
def _list_system_fonts() -> list[tuple[str, str]]:
    """Return the path and family of each system font. Those that Matplotlib's cache lacks are added to its list."""
    manager, paths = font_manager.fontManager, set(font_manager.findSystemFonts())
    for path in paths - {entry.fname for entry in manager.ttflist}:
        with suppress(OSError, RuntimeError):  # Matplotlib cannot draw with it.
            manager.addfont(path)
    families = {entry.fname: entry.name for entry in reversed(manager.ttflist) if entry.fname in paths}
    return sorted(families.items())


def make_data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
