"""A figure that becomes a file. Names come from users' files, and are drawn as they are."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from aefs_rec.errors import UserError
from aefs_rec.storage import replacing


@contextmanager
def figure_at(path: Path, width: float, height: float) -> Iterator[Figure]:
    """Sizes are in inches. The file is written after the block, in its extension's format."""
    style = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    with rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield (figure := Figure((width, height), layout="constrained"))
        try:
            with replacing(path) as new:
                figure.savefig(new, dpi=100)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot write {path}: {error}") from None
