"""From TorchRec's table configs and jagged tensors to our schema and blocks."""

from collections.abc import Collection, Sequence

import numpy as np
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

from aefs_rec.features.block import Block, ranges
from aefs_rec.features.limits import MAX_TABLE_ROWS
from aefs_rec.features.schema import Field, Schema


def same_features(one: KeyedJaggedTensor, other: KeyedJaggedTensor) -> bool:
    """On whatever devices."""
    return one is other or (
        one.keys() == other.keys()
        and one.values().cpu().equal(other.values().cpu())
        and one.lengths().cpu().equal(other.lengths().cpu())
    )


class KeyedInput:
    def __init__(
        self, tables: Sequence[EmbeddingBagConfig], single_valued: Collection[str]
    ) -> None:
        owners = [(name, table) for table in tables for name in table.feature_names or [table.name]]
        names = [name for name, _ in owners]
        if len({table.embedding_dim for table in tables}) != 1:
            raise ValueError("All tables need the same embedding_dim; keep the others apart.")
        if len(set(names)) != len(names) or len({table.name for table in tables}) != len(tables):
            raise ValueError("Each table and each feature may be named only once.")
        if unknown := set(single_valued) - set(names):
            raise ValueError(f"single_valued names no feature of these tables: {sorted(unknown)}.")
        self.schema = Schema.of(
            [
                Field(
                    name, "sparse" if name in single_valued else "multi", t.name, t.num_embeddings
                )
                for name, t in owners
            ]
        )
        if self.schema.total_rows > MAX_TABLE_ROWS:
            raise ValueError(f"The tables may have up to {MAX_TABLE_ROWS:,} rows together.")
        self._singles = self.schema.count("sparse")
        means = {name for name, table in owners if table.pooling == PoolingType.MEAN}
        self._means = np.array([name in means for name in self.schema.names[self._singles :]], bool)

    def __call__(self, features: KeyedJaggedTensor) -> Block:
        if features.weights_or_none() is not None or features.variable_stride_per_key():
            raise ValueError("Weighted features and variable batch sizes are not supported.")
        if missing := set(self.schema.names) - set(features.keys()):
            raise ValueError(f"The input lacks these features: {sorted(missing)}.")
        samples, singles = features.stride(), self._singles
        values = features.values().cpu().numpy()
        order = [features.keys().index(name) for name in self.schema.names]
        all_lengths = features.lengths().cpu().numpy().reshape(len(features.keys()), samples)
        starts = (all_lengths.cumsum().reshape(all_lengths.shape) - all_lengths)[order]
        lengths = all_lengths[order]
        for index, field in enumerate(self.schema.fields):
            if index < singles and (lengths[index] != 1).any():
                raise ValueError(f"{field.name} is single_valued, but a sample has not one id.")
            first = starts[index, 0] if samples else 0
            ids = values[first : first + lengths[index].sum()]
            # Here a stray id would read another table's row.
            if len(ids) and not 0 <= ids.min() <= ids.max() < field.rows:
                raise ValueError(f"{field.name} has an id outside its {field.rows:,} rows.")
        list_lengths = lengths[singles:].T.astype(np.int32, order="C")
        source = ranges(starts[singles:].T.ravel(), list_lengths.ravel())
        return Block(
            ids=values[starts[:singles].T].astype(np.int32, order="C"),
            values=np.empty((samples, 0), np.float32),
            list_lengths=list_lengths,
            list_ids=values[source].astype(np.int32),
            list_scales=np.where(self._means, 1 / list_lengths.clip(min=1), 1).astype(np.float32),
        )
