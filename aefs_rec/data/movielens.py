"""MovieLens's `::` files: each rating, joined with its user and its movie."""

from collections.abc import Iterator
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from aefs_rec.data.delimited import read_delimited
from aefs_rec.data.files import File
from aefs_rec.data.formats import RAW_FORMATS, RawFormat
from aefs_rec.data.piece import Piece
from aefs_rec.errors import UserError
from aefs_rec.features.cells import Cells
from aefs_rec.features.recipe import Dialect

SIDE_FILES = {
    "users.dat": ("user", "sex", "age", "occupation", "zip"),
    "movies.dat": ("item", "title", "genres"),
}


def find_ratings(files: list[File]) -> list[File]:
    """Beside a `.dat` file of ratings, other files are notes or converted copies."""
    ratings = [file for file in files if file.name not in SIDE_FILES]
    return [file for file in ratings if file.extension == ".dat"] or ratings


def read_movielens(ratings: File, labelled: bool) -> Iterator[Piece]:
    sides = {name: _read_side(ratings.sibling(name), names) for name, names in SIDE_FILES.items()}
    titles = sides["movies.dat"]["title"]
    years = pc.struct_field(pc.extract_regex(titles, r"\((?P<year>\d{4})\)\s*$"), "year")
    sides["movies.dat"] = sides["movies.dat"].append_column("year", years)
    dialect = Dialect("movielens", "::")
    for piece in read_delimited(ratings, dialect, RAW_FORMATS["movielens"], labelled):
        yield Piece(partial(_join, piece, sides), piece.size, piece.line_of)


def _read_side(file: File, names: tuple[str, ...]) -> pa.Table:
    try:
        if not file.exists():
            raise UserError("no such file.")
        dialect = Dialect("movielens", "::", "iso-8859-1")
        pieces = read_delimited(file, dialect, RawFormat(names, "", (), 1), labelled=True)
        text = pa.schema(dict.fromkeys(names, pa.string()))
        table = pa.concat_tables(piece.load().select(names).cast(text) for piece in pieces)
    except (UserError, KeyError) as error:
        raise UserError(f"in {file.path}, {error}") from error
    keys = Cells.of(names[0], table[0])
    tokens = keys.tokens().take(keys.indices)
    if len(tokens.unique()) < len(tokens):
        raise UserError(f"{file.path} lists the same {names[0]} twice.")
    return table.set_column(0, names[0], tokens)


def _join(ratings: Piece, sides: dict[str, pa.Table]) -> pa.Table:
    table = ratings.load()
    for name, side in sides.items():
        key, *others = side.column_names
        keys = Cells.of(key, table[key])
        rows = pc.index_in(keys.tokens(), side[key])
        keys.refuse(rows.is_null().to_numpy(zero_copy_only=False), f"which is not in {name}.")
        for other in others:
            table = table.append_column(other, side[other].take(rows.take(keys.indices)))
    return table
