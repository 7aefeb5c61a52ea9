"""Vocabularies from counts that are sorted by their tokens' hashes, a range of hashes at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa

from aefs_rec.data.history import COUNTS, map_seen, write_seen
from aefs_rec.data.sorting import KEY, Run, in_ranges, map_batch, span_of, write_batch, write_run
from aefs_rec.data.workers import Workers
from aefs_rec.features.encoder import Recipe
from aefs_rec.features.fitting import Summary
from aefs_rec.features.vocabulary import (
    Calendar,
    Counts,
    Seen,
    StoredVocabulary,
    Vocabulary,
    admit,
    write_tokens,
)

_ALL_KEYS = range(2**64)
_TOKEN_BYTES = 48
"""About what an earlier token takes while it is merged."""


def write_counts(path: Path, recipe: Recipe, summaries: Iterable[Summary]) -> Run:
    """Takes the counts out of the summaries, and adds them up."""
    parts, numbers = defaultdict(list), {name: at for at, name in enumerate(recipe.min_counts)}
    for summary in summaries:
        for table, counts in summary.counts:
            parts[numbers[table]].append(counts)
        summary.counts = []
    batches = []
    for number in sorted(parts):
        total = Counts.merge(parts.pop(number))
        tables = np.full(len(total.keys), number, np.int16)
        columns = {KEY: total.keys, "table": tables, "count": total.counts, "token": total.tokens}
        batches.append(pa.record_batch(columns))
    return write_run(path, pa.concat_batches(batches) if batches else None)


@dataclass(frozen=True)
class _Range:
    """What came of one range of hashes. Its two files hold all tables, one after another."""

    stem: Path
    edges: dict[str, list[int]]
    """By file: where each table's rows start, and where the last one's end."""

    def column(self, file: str, table: int, name: str) -> pa.Array:
        first, last = self.edges[file][table : table + 2]
        return map_batch(self.stem.with_suffix(f".{file}"))[name][first:last]


@dataclass(frozen=True)
class Counting:
    recipe: Recipe
    calendar: Calendar
    kept: dict[str, Vocabulary]
    """An earlier run's vocabularies."""
    earlier_counts: Path | None
    scratch: Path

    def vocabularies(
        self, workers: Workers, runs: Sequence[Run], folder: Path
    ) -> dict[str, Vocabulary]:
        """Also writes the counts that the next day goes on from, into `folder`."""
        tables = list(self.recipe.min_counts)
        earlier = sum(one.rows for one in self.kept.values()) * _TOKEN_BYTES
        earlier += 2 * self.earlier_counts.stat().st_size if self.earlier_counts else 0
        ranges = list(in_ranges(workers, "Counting", runs, _ALL_KEYS, self._finish, earlier))

        def pieces(file: str, table: str, name: str) -> Iterator[pa.Array]:
            return (one.column(file, tables.index(table), name) for one in ranges)

        def sizes(file: str) -> dict[str, int]:
            each = sum(np.diff(one.edges[file]) for one in ranges)
            return dict(zip(tables, np.asarray(each).tolist(), strict=True))

        write_seen(folder / COUNTS, sizes("seen"), partial(pieces, "seen"))
        tokens = (piece for table in tables for piece in pieces("rows", table, "token"))
        write_tokens(file := self.scratch / "tokens.parquet", tokens, pa.large_string())
        return StoredVocabulary.all_in(file, sizes("rows"))

    def _finish(self, keys: range, batch: pa.RecordBatch | None) -> _Range:
        before = map_seen(self.earlier_counts) if self.earlier_counts else {}
        files: dict[str, list[pa.RecordBatch]] = {"rows": [], "seen": []}
        tables = self.recipe.min_counts
        for (table, least), total in zip(
            tables.items(), _by_table(batch, len(tables)), strict=True
        ):
            kept, seen = self.kept.get(table), before.get(table)
            if seen is not None:
                span = span_of(seen.keys, keys)
                seen = Seen(seen.keys[span], seen.counts[span], seen.days[span])
            own = None if kept is None else kept.tokens_in(span_of(kept.keys[:-1], keys))
            tokens, seen = admit(total, least, self.calendar, own, seen)
            files["rows"].append(pa.record_batch({"token": tokens}))
            files["seen"].append(pa.record_batch(seen._asdict()))
        stem = self.scratch / f"counted-{keys.start:016x}"
        for file, batches in files.items():
            if batches:
                write_batch(stem.with_suffix(f".{file}"), pa.concat_batches(batches))
        edges = {file: [0, *accumulate(map(len, batches))] for file, batches in files.items()}
        return _Range(stem, edges)


def _by_table(batch: pa.RecordBatch | None, tables: int) -> Iterator[Counts]:
    numbers = np.zeros(0, np.int16) if batch is None else batch["table"].to_numpy()
    order = numbers.argsort(kind="stable")
    for rows in np.split(order, numbers[order].searchsorted(np.arange(1, tables)))[:tables]:
        if batch is None:
            yield Counts.of(pa.array([], pa.large_string()), np.zeros(0, np.int64))
            continue
        keys, counts = (batch[name].to_numpy()[rows] for name in (KEY, "count"))
        yield Counts.merge([Counts(batch["token"].take(rows), keys, counts)])
