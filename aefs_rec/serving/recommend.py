"""The users and items of the training rows, and the best items for a user."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from safetensors.numpy import save_file
from safetensors.torch import load_file

from aefs_rec.errors import UserError
from aefs_rec.features.block import FEATURES, Block, assemble
from aefs_rec.features.cells import Cells, whole
from aefs_rec.features.encoder import Encoder
from aefs_rec.features.schema import Schema, find_columns
from aefs_rec.features.stacked import StackedEncoder
from aefs_rec.features.vocabulary import Vocabulary
from aefs_rec.metrics import sigmoid
from aefs_rec.serving.bundle import CATALOGUE, CATALOGUE_IDS, Bundle
from aefs_rec.serving.scorer import SCORING_ROWS, Scorer


@dataclass(frozen=True)
class Entities:
    ids: pa.Array
    """As tokens, in the order of their hashes."""
    features: Block
    """One row for each id, of this side's fields only."""


@dataclass(frozen=True)
class Catalogue:
    of_item: NDArray[np.bool_]
    """For each of the model's fields, whether it is stored with the items or with the users."""
    users: Entities
    items: Entities
    seen: NDArray[np.int32]
    """Places in `items`, user by user."""
    seen_offsets: NDArray[np.int64]

    def save(self, folder: Path) -> None:
        arrays = {"of_item": self.of_item, "seen": self.seen, "seen_offsets": self.seen_offsets}
        for side, file in zip(("users", "items"), CATALOGUE_IDS, strict=True):
            entities = getattr(self, side)
            pq.write_table(pa.table({"id": entities.ids}), folder / file, use_dictionary=False)
            for name in FEATURES:
                arrays[f"{side}.{name}"] = np.ascontiguousarray(getattr(entities.features, name))
        save_file(arrays, folder / CATALOGUE)

    @classmethod
    def load(cls, bundle: Bundle) -> Self | None:
        if CATALOGUE not in bundle.entries:
            return None
        arrays = {name: one.numpy() for name, one in bundle.read(CATALOGUE, load_file).items()}

        def entities(side: str, file: str) -> Entities:
            with bundle.read(file, pq.ParquetFile) as parquet:
                tokens = whole(parquet.read(use_threads=False)["id"])
            return Entities(tokens, Block(*(arrays[f"{side}.{name}"] for name in FEATURES)))

        users, items = map(entities, ("users", "items"), CATALOGUE_IDS)
        return cls(arrays["of_item"], users, items, arrays["seen"], arrays["seen_offsets"])


def some_fields(schema: Schema, mask: NDArray[np.bool_]) -> Schema:
    return Schema(tuple(field for field, wanted in zip(schema.fields, mask, strict=True) if wanted))


PANEL_USERS, PANEL_ROWS = 64, 250_000
"""The most users that stand for an unknown one, and the most rows scored for them."""


class Recommender:
    def __init__(self, catalogue: Catalogue, encoder: Encoder, scorer: Scorer) -> None:
        self._catalogue, self._encoder, self._scorer = catalogue, encoder, scorer
        self._users = Vocabulary(catalogue.users.ids)
        self._user_fields = some_fields(encoder.schema, ~catalogue.of_item)
        self._item_fields = some_fields(encoder.schema, catalogue.of_item)

    def place_of(self, user: object) -> int | None:
        token = Cells.of("user", pa.array(["" if user is None else str(user)])).tokens()
        row = int(self._users.ids(token)[0])
        return row - 1 if row else None

    def recommend(
        self, user: object, top: int, features: Mapping[str, Any], include_seen: bool
    ) -> pa.Table:
        """An unknown user gets the mean scores of some known ones, or is scored on `features`."""
        if top < 1:
            raise UserError(f"The number of items must be at least 1, not {top}.")
        catalogue, place = self._catalogue, self.place_of(user)
        allowed = np.ones(len(catalogue.items.ids), bool)
        if place is not None and not include_seen:
            first, last = catalogue.seen_offsets[place : place + 2]
            allowed[catalogue.seen[first:last]] = False
        candidates = np.flatnonzero(allowed)
        if place is None and not features:
            scores = self._mean_scores
        else:
            scores = self._score(place, candidates, self._encode(features))
        best = np.argsort(-scores, kind="stable")[:top]
        return pa.table({"item": catalogue.items.ids.take(candidates[best]), "score": scores[best]})

    @cached_property
    def _mean_scores(self) -> NDArray[np.float64]:
        """The unknown rows would not do: where every value was common, they were never trained."""
        items = np.arange(len(self._catalogue.items.ids))
        count = min(len(self._catalogue.users.ids), max(PANEL_ROWS // len(items), 1), PANEL_USERS)
        # The users lie in the order of their hashes, so the first are a random sample.
        return np.mean([self._score(place, items, []) for place in range(count)], axis=0)

    def _score(
        self, user: int | None, items: NDArray[np.int64], overrides: list[tuple[Schema, Block]]
    ) -> NDArray[np.float64]:
        users, logits = self._catalogue.users.features, []
        stored = [] if user is None else [(self._user_fields, users.slice(user, user + 1))]
        for part in np.array_split(items, len(items) // SCORING_ROWS + 1):
            parts = [*stored, (self._item_fields, self._catalogue.items.features.take(part))]
            block = assemble(self._encoder.schema, len(part), parts + overrides)
            logits.append(self._scorer.score(block).logits)
        return sigmoid(np.concatenate(logits))

    def _encode(self, features: Mapping[str, Any]) -> list[tuple[Schema, Block]]:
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
        encoder = self._encoder.of_fields(field for field in fields if given.keys() & field.sources)
        return [(encoder.schema, StackedEncoder(encoder)([dict.fromkeys(columns) | given]))]
