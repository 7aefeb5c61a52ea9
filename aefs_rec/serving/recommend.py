"""The best items for users, from a catalogue and a model's scores."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import chain, islice
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from aefs_rec.config.data import FieldConfig, with_parallel_lists
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block, assemble, concatenate
from aefs_rec.features.catalogue import Catalogue, Entities, Keys
from aefs_rec.features.cells import AS_WRITTEN, Cells, is_empty, whole, without_dictionaries
from aefs_rec.features.encoder import Encoder
from aefs_rec.features.schema import Schema, among, find_columns
from aefs_rec.features.stacked import NOT_CONVERTIBLE, Rows, StackedEncoder
from aefs_rec.features.vocabulary import hash_tokens
from aefs_rec.metrics import sigmoid
from aefs_rec.serving.scorer import SCORING_ROWS, Scores, blended
from aefs_rec.serving.shortlist import MANY_ITEMS, WIDTH, Logits, Places, best, shortlist

Parts = Sequence[tuple[Schema, Block]]
PANEL_USERS, PANEL_ROWS = 64, 250_000
"""The most users that stand for an unknown one, and the most rows scored for them."""
_TABLE_ROWS = 2**16


@dataclass(frozen=True)
class Listed:
    """Users or items that a caller has named, row by row."""

    ids: pa.Array
    """Users as they were given, and items as tokens."""
    keys: Keys
    places: Places
    """In the catalogue, or -1."""
    features: Block
    """Of this side's fields: what the rows say, or else what is stored."""
    described: bool
    """Whether the rows say more than the id."""


@dataclass(frozen=True)
class Candidates:
    items: Listed
    users: Keys | None
    """Each item's, if they are not for all users."""

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        """In the order of the users' and items' hashes. Of a repeated pair, the last row."""
        every = list(parts)
        if len({part.users is None for part in every}) > 1:
            raise UserError("Some files of the candidates have the user column, and some do not.")
        items = [part.items for part in every]
        keys, places = (np.hstack([getattr(one, n) for one in items]) for n in ("keys", "places"))
        own = [part.users for part in every if part.users is not None]
        users = np.hstack(own) if own else np.zeros_like(keys)
        order = np.lexsort((keys, users))
        last = order[np.append(np.diff(keys[order]) | np.diff(users[order]), 1)[: len(keys)] != 0]
        ids = pa.concat_arrays([one.ids for one in items]).take(last)
        features = concatenate([one.features for one in items]).take(last)
        listed = Listed(ids, keys[last], places[last], features, any(i.described for i in items))
        return cls(listed, users[last] if own else None)

    @property
    def new_items(self) -> int:
        return len(np.unique(self.items.keys[self.items.places < 0]))


class Recommender:
    """Joins users to items, and scores the pairs."""

    def __init__(
        self,
        catalogue: Catalogue,
        encoder: Encoder,
        score: Callable[[Block], Scores],
        narrow: Logits | None = None,
    ) -> None:
        self.catalogue, self.narrow, self._encoder, self._score = catalogue, narrow, encoder, score
        self._user_fields = encoder.schema.subset(~catalogue.of_item)
        self._item_fields = encoder.schema.subset(catalogue.of_item)
        self._blending = lru_cache(8)(self._with_shares)

    def by(self, shares: tuple[float, ...] | None) -> "Recommender":
        """One that ranks by the tasks' rates in these shares, or else this one."""
        return self if shares is None else self._blending(shares)

    def _with_shares(self, shares: tuple[float, ...]) -> "Recommender":
        def score(block: Block) -> Scores:
            rates = blended(self._score(block), shares).clip(1e-30, 1 - 1e-15)
            return Scores((np.log(rates) - np.log1p(-rates)).astype(np.float32))

        return Recommender(self.catalogue, self._encoder, score)

    @property
    def columns(self) -> list[str]:
        """Those that rows of users or candidates may have."""
        ids = self.catalogue.users.column, self.catalogue.items.column
        return [*dict.fromkeys((*ids, "user", "item", *self._encoder.recipe.columns[1:]))]

    def users(self, given: Iterable[object] | Rows) -> Listed:
        users, table = self.catalogue.users, _as_table(given)
        ids, cells = self._ids(given if table is None else table, users.column, "user")
        return self._listed(users, self._user_fields, ids, cells, table)

    def candidates(self, given: Iterable[object] | Rows) -> Candidates:
        items, table, users = self.catalogue.items, _as_table(given), None
        cells = self._ids(given if table is None else table, items.column, "item")[1]
        cells.refuse(is_empty(cells.values), "but every candidate needs an item.")
        ids = cells.values.take(cells.indices).cast(pa.large_string())
        if table is not None and self._has(table, self.catalogue.users.column, "user"):
            own = self._ids(table, self.catalogue.users.column, "user")[1]
            users = hash_tokens(own.values)[own.indices]
        listed = self._listed(items, self._item_fields, ids, cells, table)
        return Candidates.join([Candidates(listed, users)])

    def _has(self, table: pa.Table, column: str, side: str) -> str | None:
        """Our own output's name for the column will do, unless it is another of the model's."""
        names = [column] + [side] * (not among(side, self._encoder.recipe.columns))
        return next(iter(find_columns(table.column_names, (), names)), None)

    def _ids(self, given: Any, column: str, side: str) -> tuple[pa.Array, Cells]:
        """As they were given, and as tokens."""
        if isinstance(given, pa.Table):
            name = self._has(given, column, side) or column
            at = find_columns(given.column_names, [name])[name]
            ids = whole(without_dictionaries(given.select([at]))[0])
            cells = Cells.of(name, ids, self._encoder.recipe.spellings.get(column, AS_WRITTEN))
        else:
            values = given.to_pylist() if hasattr(given, "to_pylist") else list(given)
            if odd := [one for one in values if isinstance(one, list | tuple | set | np.ndarray)]:
                raise UserError(f"{odd[0]!r:.80} is not the id of one {side}.")
            ids = pa.array(["" if one is None else str(one) for one in values], pa.string())
            cells = Cells.of(side, ids)
            with suppress(*NOT_CONVERTIBLE):
                ids = pa.array(values)
        return ids, Cells(cells.name, cells.tokens() if len(ids) else cells.text(), cells.indices)

    def _listed(
        self, stored: Entities, fields: Schema, ids: pa.Array, cells: Cells, table: pa.Table | None
    ) -> Listed:
        keys = hash_tokens(cells.values)[cells.indices]
        known = (places := stored.find(keys)) >= 0
        features = concatenate([stored.features.take(places[known]), assemble(fields, 1, [])])
        features = features.take(np.where(known, known.cumsum() - 1, known.sum()))
        described = False
        if table is not None and len(table) and fields:
            side = self._encoder.only(fields.names)
            given = [
                one
                for one in side.recipe.fields
                if all(among(name, table.column_names) for name in one.sources)
            ]
            if described := any(not among(stored.column, one.sources) for one in given):
                side = side.of_fields(self._whole(given))
                parts = [(fields, features), (side.schema, side.encode(table))]
                features = assemble(fields, len(table), parts)
        return Listed(ids, keys, places, features, described)

    def encode(self, features: Mapping[str, Any]) -> Parts:
        if not features:
            return []
        fields = self._encoder.recipe.fields
        columns = list(dict.fromkeys(name for field in fields for name in field.sources))
        try:
            given = {
                columns[at]: features[n] for n, at in find_columns(columns, [*features]).items()
            }
        except UserError as error:
            raise UserError(f"The model has {error}") from None
        encoder = self._encoder.of_fields(
            self._whole([f for f in fields if given.keys() & f.sources])
        )
        return [(encoder.schema, StackedEncoder(encoder)([dict.fromkeys(columns) | given]))]

    def _whole(self, given: list[FieldConfig]) -> list[FieldConfig]:
        """Refuses a list without those that are parallel to it: the stored ones would not fit."""
        for group in with_parallel_lists(self._encoder.recipe.fields):
            if 0 < sum(one in given for one in group) < len(group):
                names = " and ".join(repr(one.sources[0]) for one in group)
                raise UserError(f"The lists {names} are parallel: give all of them, or none.")
        return given

    def logits(
        self, users: Block, items: Block, overrides: Parts, user: Places | int, item: Places
    ) -> Logits:
        """For the pairs of rows `user` of `users` and `item` of `items`."""
        logits, user = [np.zeros(0, np.float32)], np.broadcast_to(user, item.shape)
        for start in range(0, len(item), SCORING_ROWS):
            some = slice(start, start + SCORING_ROWS)
            sides = (
                (self._user_fields, users.take(user[some])),
                (self._item_fields, items.take(item[some])),
            )
            block = assemble(self._encoder.schema, len(item[some]), [*sides, *overrides])
            logits.append(self._score(block).logits)
        return np.concatenate(logits)

    def _panel(self, count: int, items: Block, rows: Places) -> Logits:
        """[users, rows]. The users lie in the order of their hashes, so the first are a sample."""
        users = self.catalogue.users.features
        logits = np.empty((min(count, len(users)), len(rows)), np.float32)
        for user in range(len(logits)):
            logits[user] = self.logits(users, items, [], user, rows)
        return logits

    def narrow_rows(self) -> Logits:
        """[width, items]. Unless they came with the bundle, each of the width takes a full pass."""
        if self.narrow is None:
            items = self.catalogue.items.features
            self.narrow = self._panel(WIDTH, items, np.arange(len(items)))
        return self.narrow

    def mean_scores(self, items: Block, rows: Places) -> NDArray[np.float64]:
        """For an unknown user, whose rows were never trained where every value was common."""
        count = min(max(PANEL_ROWS // max(len(rows), 1), 1), PANEL_USERS)
        return sigmoid(self._panel(count, items, rows)).mean(0)

    @cached_property
    def whole(self) -> Candidates:
        items = self.catalogue.items
        places = np.arange(len(items))
        return Candidates(Listed(items.ids, items.keys, places, items.features, False), None)

    @cached_property
    def whole_mean_scores(self) -> NDArray[np.float64]:
        if self.narrow is None:
            return self.mean_scores(self.whole.items.features, self.whole.items.places)
        return sum(map(sigmoid, self.narrow), np.zeros(1)) / len(self.narrow)


def _as_table(given: Any) -> pa.Table | None:
    """None for ids."""
    if isinstance(given, pa.Table):
        return given
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise UserError(f"Give a list of ids, or rows with the id's column, not {given!r:.80}.")
    try:
        if isinstance(given, list | tuple) and given and isinstance(given[0], Mapping):
            return pa.Table.from_struct_array(pa.array(given))
        return pa.table(given) if isinstance(given, Mapping) or hasattr(given, "columns") else None
    except NOT_CONVERTIBLE as error:
        raise UserError(f"Give ids, a table, a DataFrame or a list of dicts: {error}") from None


class Ranking:
    """One question, for any number of users. It holds nothing of those that it has answered."""

    def __init__(
        self,
        recommender: Recommender,
        top: int,
        features: Mapping[str, Any],
        include_seen: bool = False,
        candidates: Candidates | None = None,
        exact: bool = False,
    ) -> None:
        if top < 1:
            raise UserError(f"The number of items must be at least 1, not {top}.")
        self._recommender, self._top, self._include_seen = recommender, top, include_seen
        self._overrides, self._given = recommender.encode(features), candidates is not None
        candidates = candidates or recommender.whole
        self._items, self._owners = candidates.items, candidates.users
        self._all = np.arange(len(self._items.ids)) if self._given else self._items.places
        # Narrow rows describe the items as they are stored.
        changed = self._given and (self._items.described or (self._items.places < 0).any())
        many = len(self._all) >= max(MANY_ITEMS, 20 * top) and self._owners is None
        self._may_shortlist = many and not (exact or changed)

    def __call__(self, users: Listed) -> Iterator[pa.Table]:
        """At least one table of `user`, `rank`, `item` and `score`, in the users' order."""
        count, step = len(users.places), max(_TABLE_ROWS // self._top, 1)
        ranked = self.ranked(users)
        for first in range(0, max(count, 1), step):
            found = [(self._all[:0], np.zeros(0)), *islice(ranked, step)]
            rows, scores = map(np.concatenate, zip(*found, strict=True))
            sizes = np.array([len(one) for one, _ in found])
            user = np.repeat(np.arange(len(found)), sizes)
            columns = {
                "user": users.ids.take(first + user - 1),
                "rank": np.arange(1, len(rows) + 1) - (sizes.cumsum() - sizes)[user],
                "item": self._items.ids.take(rows),
            }
            yield pa.table(columns | {"score": scores})

    def ranked(self, users: Listed) -> Iterator[tuple[Places, NDArray[np.float64]]]:
        """For each user, the best rows of the candidates, and their scores."""
        recommender, count = self._recommender, len(users.places)
        pays = recommender.narrow is not None or count > 2 * WIDTH
        logits = partial(recommender.logits, users.features, self._items.features, self._overrides)
        waiting: dict[int, Places] = {}

        def together() -> Iterator[tuple[Places, NDArray[np.float64]]]:
            """Users with few candidates share a pass of the model."""
            if waiting:
                sizes = [*map(len, waiting.values())]
                joined = logits(np.repeat([*waiting], sizes), np.concatenate([*waiting.values()]))
                parts = np.split(sigmoid(joined), np.cumsum(sizes))
                yield from map(self._best, waiting.values(), parts)
                waiting.clear()

        pairs = 0
        for user in range(count):
            rows = self._allowed(users.keys[user], users.places[user])
            if users.places[user] < 0 and not (users.described or self._overrides):
                yield from chain(together(), [self._best(rows, self._mean_scores(rows))])
            elif self._may_shortlist and pays:
                rows, found = shortlist(self._narrow, rows, self._top, partial(logits, user))
                yield self._best(rows, sigmoid(found))
            else:
                pairs, waiting[user] = len(rows) + pairs * bool(waiting), rows
                if pairs + len(rows) > SCORING_ROWS:
                    yield from together()
        yield from together()

    def _best(self, rows: Places, scores: NDArray) -> tuple[Places, NDArray[np.float64]]:
        chosen = best(scores, self._top)
        return rows[chosen], scores[chosen]

    def _allowed(self, key: np.uint64, place: int) -> Places:
        rows, catalogue = self._all, self._recommender.catalogue
        if self._owners is not None:
            rows = rows[self._owners.searchsorted(key) : self._owners.searchsorted(key, "right")]
        if self._include_seen:
            return rows
        seen = catalogue.seen_by(place)
        return (
            rows[~np.isin(self._items.places[rows], seen)] if self._given else np.delete(rows, seen)
        )

    def _mean_scores(self, rows: Places) -> NDArray[np.float64]:
        if self._owners is not None:
            return self._recommender.mean_scores(self._items.features, rows)
        return self._shared_means if self._given else self._recommender.whole_mean_scores

    @cached_property
    def _shared_means(self) -> NDArray[np.float64]:
        return self._recommender.mean_scores(self._items.features, self._all)

    @cached_property
    def _narrow(self) -> Logits:
        narrow = self._recommender.narrow_rows()
        return narrow.take(self._items.places, axis=1) if self._given else narrow
