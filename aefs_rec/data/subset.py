"""A prepared data set without some of its fields, read from the same files."""

import hashlib
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from aefs_rec.data.prepared import Prepared
from aefs_rec.features.block import Block


class FieldSubset(Prepared):
    def __init__(self, whole: Prepared, names: Collection[str]) -> None:
        vars(self).update(vars(whole))
        self.encoder = whole.encoder.only(names)
        self.schema = self.encoder.schema
        identity = msgspec.json.encode([whole.fingerprint, self.schema.names])
        self.fingerprint = hashlib.sha256(identity).hexdigest()[:32]
        self.assumptions = []
        self._whole = whole
        kept = np.array([name in names for name in whole.schema.names])
        self._singles, self._lists = np.split(kept, [len(kept) - whole.schema.count("multi")])
        self._dense = self._singles[whole.schema.count("sparse") :]

    def batches(self, *arguments: Any, **options: Any) -> Iterator[Block]:
        return map(self._narrow, self._whole.batches(*arguments, **options))

    def _narrow(self, block: Block) -> Block:
        in_kept_list = np.tile(self._lists, len(block)).repeat(block.list_lengths.ravel())
        return replace(
            block,
            ids=block.ids.compress(self._singles, axis=1),
            values=block.values.compress(self._dense, axis=1),
            list_lengths=block.list_lengths.compress(self._lists, axis=1),
            list_ids=block.list_ids[in_kept_list],
            list_scales=block.list_scales.compress(self._lists, axis=1),
        )
