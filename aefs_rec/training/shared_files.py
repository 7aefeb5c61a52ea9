"""Scoring files on several ranks, each of which reads and holds only its share of them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import feather

from aefs_rec.data.source import encode_share
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block
from aefs_rec.health import UnknownCounter
from aefs_rec.metrics import Quality, ScoredRows, Selection, join
from aefs_rec.serving.scorer import Scores
from aefs_rec.storage import scratch_beside, writing
from aefs_rec.training.evaluate import TrainedRun


class SharedFiles:
    """Every method is collective. `counter` has all ranks' rows once they have been scored."""

    def __init__(self, run: TrainedRun, path: str, counter: UnknownCounter, **reading: Any) -> None:
        self._run, self._path, self._counter, self._reading = run, path, counter, reading
        self._world, self._schema = run.pipeline.world, run.encoder.schema

    def evaluate(self) -> tuple[Quality, Selection]:
        scored = self._scored((), labelled=True)
        rows = join(
            ScoredRows.of(block, it.logits, it.mask, it.others) for _, block, _, it in scored
        )
        world, schema = self._world, self._schema
        return rows.quality(world, schema.tasks), rows.selection(schema.names, world)

    def predict(self, keep: Sequence[str], out: Path) -> Iterator[pa.Table]:
        """On rank 0, the scores in the rows' order. They wait for their turn beside `out`."""
        world, places = self._world, list[tuple[int, ...]]()
        with ExitStack() as stack:

            def start() -> Path:
                with writing(out):
                    return stack.enter_context(scratch_beside(out))

            def store(arrived: list[tuple[tuple[int, ...], pa.Table | None]]) -> None:
                for place, table in (one for one in arrived if one[0]):
                    with writing(out):
                        feather.write_feather(table, scratch / str(place), "uncompressed")
                    places.append(place)

            scratch = world.on_first(start)
            for place, _, kept, scores in self._scored(keep, labelled=False):
                table = world.on_each(partial(scores.table, self._schema, kept))
                world.on_first(partial(store, world.gather_on_first((place, table))))
            yield from (feather.read_table(scratch / str(place)) for place in sorted(places))

    def _scored(
        self, keep: Sequence[str], labelled: bool
    ) -> Iterator[tuple[tuple[int, ...], Block, pa.Table | None, Scores]]:
        """A rank that has no more rows goes on with empty blocks, which have no place."""
        world, encoder = self._world, self._run.encoder
        share = world.rank, world.size
        pieces = encode_share(self._path, encoder, keep, labelled, *share, **self._reading)
        for turn in count():
            piece = world.on_each(lambda: next(pieces, None))
            empties = world.gather(piece and piece[1].slice(0, 0))
            if (empty := next((one for one in empties if one is not None), None)) is None:
                if not turn:
                    raise UserError(f"{self._path} has no rows.")
                break
            place, block, kept = piece or ((), empty, None)
            yield place, block, kept, self._run.score_own(self._counter.count(block))
        self._counter.add_up(world)
