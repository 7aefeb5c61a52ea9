"""Paragraphs and tables for a terminal. Names come from users' files, and may hold anything."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence

from tabulate import tabulate

WIDTH, TITLE_WIDTH = 100, 11


def printable(text: str) -> str:
    """With control codes spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def paragraph(text: str, first: str = "", indent: str = "") -> str:
    """`first` starts the first line, and `indent` the others. No line ends at a no-break space."""
    lines = textwrap.fill(
        "\N{NBSP}".join(map(printable, text.split("\N{NBSP}"))),
        WIDTH,
        initial_indent=first,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines.replace("\N{NBSP}", " ")


def titled(paragraphs: Mapping[str, str]) -> str:
    """Each paragraph beside its title."""
    return "\n".join(
        paragraph(text, title.ljust(TITLE_WIDTH), " " * TITLE_WIDTH)
        for title, text in paragraphs.items()
    )


def columns(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table of names, on the left, and figures."""
    cells = [[printable(cell) for cell in row] for row in rows]
    align = ["left", *["right"] * (len(header) - 1)]
    return tabulate(cells, header, disable_numparse=True, colalign=align)


def rates_text(rates: Mapping[str, float]) -> str:
    """Fields and how often they were selected, the most selected first."""
    ranked = sorted(rates.items(), key=lambda item: -item[1])
    return ", ".join(f"{name}\N{NBSP}{rate:.0%}" for name, rate in ranked)


def size_text(size: float) -> str:
    """In decimal units, as memory is sold."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.{2 if size < 10 * scale else 1}f} {unit}"
    return f"{size:.0f} B"
