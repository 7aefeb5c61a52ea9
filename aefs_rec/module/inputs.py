"""From TorchRec's tables and features to our schema and blocks, and from our vectors back."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor
from torchrec import DataType, EmbeddingBagConfig, KeyedJaggedTensor, KeyedTensor, PoolingType

from aefs_rec.embedding.lookup import Batcher
from aefs_rec.features.block import Block, ranges
from aefs_rec.features.schema import MAX_TABLE_ROWS, Field, Schema

OBEYED = {
    "num_embeddings", "embedding_dim", "name", "feature_names", "weight_init_max",
    "weight_init_min", "init_fn", "data_type", "pooling",
}  # fmt: skip


def check_tables(tables: Sequence[EmbeddingBagConfig]) -> None:
    if not tables or len({table.name for table in tables}) != len(tables):
        raise ValueError("There must be tables, and each needs a name of its own.")
    for table in tables:
        odd = [
            one.name
            for one in dataclasses.fields(table)
            if one.name not in OBEYED and getattr(table, one.name) != one.default
        ]
        odd += ["pooling"] * (table.pooling == PoolingType.NONE)
        odd += ["data_type"] * (table.data_type not in (DataType.FP32, DataType.FP16))
        if odd:
            value = getattr(table, odd[0])
            raise ValueError(
                f"The table {table.name} has {odd[0]}={value}, which is not supported."
            )


def outputs_of(tables: Sequence[EmbeddingBagConfig]) -> dict[str, tuple[str, EmbeddingBagConfig]]:
    """Each embedding's feature and table, by the name that TorchRec gives it, in its order."""
    pairs = [(name, table) for table in tables for name in table.feature_names or [table.name]]
    uses = Counter(name for name, _ in pairs)
    return {f"{name}@{t.name}" if uses[name] > 1 else name: (name, t) for name, t in pairs}


class KeyedInput:
    """For some of the `outputs_of` a collection, which have one width."""

    def __init__(
        self, outputs: dict[str, tuple[str, EmbeddingBagConfig]], single_valued: Collection[str]
    ) -> None:
        fields = [
            Field(name, "sparse" if feature in single_valued else "multi", t.name, t.num_embeddings)
            for name, (feature, t) in outputs.items()
        ]
        self.schema = Schema.of(fields)
        if self.schema.total_rows > MAX_TABLE_ROWS:
            raise ValueError(
                f"Tables of one width may have up to {MAX_TABLE_ROWS:,} rows together."
            )
        self._features, tables = zip(*map(outputs.get, self.schema.names), strict=True)
        self._means = np.array([table.pooling == PoolingType.MEAN for table in tables])

    def __call__(self, features: KeyedJaggedTensor) -> Block:
        """Of features on the host. The first ones that have one id a sample become single ids."""
        if features.weights_or_none() is not None or features.variable_stride_per_key():
            raise ValueError("Weighted features and variable batch sizes are not supported.")
        if missing := set(self._features) - set(features.keys()):
            raise ValueError(f"The input lacks these features: {sorted(missing)}.")
        samples, values = features.stride(), features.values().numpy()
        order = [features.keys().index(name) for name in self._features]
        all_lengths = features.lengths().numpy().reshape(len(features.keys()), samples)
        lengths, totals = all_lengths[order], all_lengths.sum(1)
        firsts = (totals.cumsum() - totals)[order]
        singles = int(np.append((lengths == 1).all(1), False).argmin())
        if singles < self.schema.count("sparse"):
            name = self._features[singles]
            raise ValueError(f"{name} is single_valued, but a sample has not one id.")
        ids = np.empty((samples, singles), np.int32)
        for index, field in enumerate(self.schema.fields):
            own = values[firsts[index] :][: totals[order[index]]]
            # Here a stray id would read another table's row.
            if len(own) and not 0 <= own.min() <= own.max() < field.rows:
                raise ValueError(f"{field.name} has an id outside its {field.rows:,} rows.")
            if index < singles:
                ids[:, index] = own
        lengths, means = lengths[singles:], self._means[singles:]
        starts = firsts[singles:, None] + lengths.cumsum(1) - lengths
        list_lengths = lengths.T.astype(np.int32, order="C")
        return Block(
            ids=ids,
            values=np.empty((samples, 0), np.float32),
            list_lengths=list_lengths,
            list_ids=values[ranges(starts.T.ravel(), list_lengths.ravel())].astype(np.int32),
            list_scales=np.where(means, 1 / list_lengths.clip(min=1), 1).astype(np.float32),
        )


class Batchers(dict[int, Batcher]):
    """One for each number of single ids that blocks have had."""

    def __init__(self, schema: Schema, make: Callable[[Schema], Batcher]) -> None:
        self._schema, self._make = schema, make

    def __missing__(self, singles: int) -> Batcher:
        fields = self._schema.fields
        schema = Schema((*(replace(f, kind="sparse") for f in fields[:singles]), *fields[singles:]))
        return self.setdefault(singles, self._make(schema))


def keyed(parts: list[tuple[list[str], Tensor]], order: Collection[str]) -> KeyedTensor:
    """From the names and the [samples, fields, width] vectors of each width."""
    if len(parts) == 1:
        ((names, vectors),) = parts
        return KeyedTensor(names, [vectors.shape[2]] * len(names), vectors.flatten(1))
    by_name = {n: v for names, one in parts for n, v in zip(names, one.unbind(1), strict=True)}
    columns = [by_name[name] for name in order]
    return KeyedTensor(list(order), [one.shape[1] for one in columns], torch.cat(columns, 1))
