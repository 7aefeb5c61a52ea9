"""Preparation: parse the input once into clean batches, split, fit, encode and shuffle.

This is the order of the stages, and what is decided between them. `pieces` has the work itself.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, compress, count, pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from aefs_rec.config.data import DataConfig
from aefs_rec.data import pieces, sorting
from aefs_rec.data.counting import Counting
from aefs_rec.data.history import SPLITS_FILE, History, Notes, histograms, write_history
from aefs_rec.data.infer_config import BY_TIME, make_recipe, with_defaults
from aefs_rec.data.ledger import NEW, Ledger, Reading
from aefs_rec.data.negatives import Negatives
from aefs_rec.data.prepared import (
    MANIFEST,
    SCRATCH,
    TEST_PAIRS,
    Manifest,
    Prepared,
    cached,
    measuring_as,
)
from aefs_rec.data.rows import RowFile, RowStore, as_records
from aefs_rec.data.source import Source, check_labels, grouped, training_sources
from aefs_rec.data.splitting import FREE, SKIPPED, SPLITS, Repeats, Spilled, plan_split
from aefs_rec.data.workers import Workers, workers_at
from aefs_rec.errors import UserError
from aefs_rec.features.block import Block
from aefs_rec.features.catalogue import Catalogue, Collector, id_columns, id_positions, with_ids
from aefs_rec.features.cells import AS_WRITTEN
from aefs_rec.features.encoder import FORMAT_VERSION, Encoder, Recipe
from aefs_rec.features.fitting import fit_encoder
from aefs_rec.features.schema import among, name_some
from aefs_rec.features.vocabulary import Calendar, Keys, Vocabulary
from aefs_rec.storage import local_path

_log = logging.getLogger(__name__)
_CACHE_VERSION = 21
"""Raise it with any change to what preparation writes for the same input and settings."""
_CATALOGUED_ROWS = 2**24
"""A larger first run stores no catalogue, which takes memory for each row."""
SCORED_ROWS = 2**20
"""The most rows of a sample on which a warm start measures the earlier model."""


def cache_folder(config: DataConfig) -> Path:
    if config.cache:
        return local_path(config.cache).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "aefs-rec"


def prepare(
    config: DataConfig,
    earlier: History | None = None,
    stored: Recipe | None = None,
    first_rows: int | None = None,
    cluster: str | None = None,
) -> Prepared:
    """Encode the input, or reuse the result of an earlier call with the same files and settings.

    A warm start goes on from `earlier`. `stored` is the recipe of a run of format version 1, whose
    rows must come out as they did: nothing is inferred, moved or refused. `first_rows` repeats the
    earlier run's own preparation, from files that have since grown beyond so many rows. `cluster`
    is the address of a Dask scheduler, whose workers then do the work.
    """
    config = with_defaults(config)
    sources = training_sources(config, as_given=bool(stored))

    def write(folder: Path) -> None:
        _log.info("Preparing %s in %s", config.path, folder.with_suffix(""))
        with workers_at(cluster, folder / SCRATCH) as workers:
            _Build(config, sources, folder, workers, earlier, stored, first_rows).run()
        pa.default_memory_pool().release_unused()  # Training follows in the same process.

    settings = replace(config, path=None, valid_path=None, test_path=None, cache=None)
    files = {split: source.identity() for split, source in sources.items()}
    identity = [_CACHE_VERSION, FORMAT_VERSION, settings, files, stored, first_rows]
    if earlier:
        old = earlier.encoder
        keys = [_with_keys(hashlib.sha256(), one).digest() for one in old.vocabularies.values()]
        identity += [old.recipe, old.transforms, old.slots, old.changes, keys, earlier.notes]
    load = partial(Prepared.open, earlier=earlier)
    return cached(cache_folder(config), msgspec.json.encode(identity), write, load)


def catalogue_of(
    config: DataConfig, data: Prepared, encoder: Encoder, columns: tuple[str, str]
) -> Catalogue:
    """Of the training rows of `data`, whose files are read again."""
    source = training_sources(with_defaults(config), as_given=True)["train"]
    paths, collector = set(data.split_files), Collector(encoder, columns)
    source = source.of_files(file for file in source.files if file.path in paths)
    splits = np.load(data.folder / SPLITS_FILE, mmap_mode="r")
    for batch in source.clean(with_ids(encoder.recipe, columns), "train", lambda batch: batch):
        own, splits = splits[: len(batch)], splits[len(batch) :]
        ids = batch.schema.names[-2:]
        collector.add(*pieces.collected(batch, encoder.encode_clean(batch), own, ids))
    if not (catalogue := collector.catalogue()):
        raise UserError(f"The column {columns[1]!r} is empty, so there are no items.")
    return catalogue


def _with_keys(digest: Any, vocabulary: Vocabulary) -> Any:
    for keys in vocabulary.key_pieces():
        digest.update(keys.data)
    return digest


class _Output:
    """One split's files, with their checksums and the weight of each class."""

    def __init__(self, stem: Path, record: np.dtype) -> None:
        self._stem, self._record, self.rows, self._list_ids = stem, record, 0, 0
        self.files: list[RowFile] = []
        self.digests = hashlib.sha256(), hashlib.sha256()
        self.class_weights = np.zeros(2)
        self.other_weights: Any = 0
        """[2, tasks - 1]"""

    def append(self, file: RowFile) -> Block:
        """Returns its rows."""
        store = RowStore(self._stem, self._record, [file])
        block = store.read(np.array([0]), np.array([file.rows]))
        assert block.labels is not None
        self.digests[0].update(as_records(block, self._record, self._list_ids).view(np.uint8).data)
        self.digests[1].update(block.list_ids.data)
        self.files.append(file)
        self.rows, self._list_ids = self.rows + file.rows, self._list_ids + file.list_ids
        self.class_weights += np.bincount(block.labels > 0, block.weights, minlength=2)
        if block.other_labels is not None:
            weights = np.ones(len(block)) if block.weights is None else block.weights.astype(float)
            self.other_weights += np.array(
                [weights @ (block.other_labels == one) for one in (0, 1)]
            )
        return block


@dataclass
class _Build:
    """Writes a prepared data set into `folder`. `sources` has "train" and any given splits.

    A restarted build runs all of this again, and gets at once what the workers have done before.
    """

    config: DataConfig
    sources: dict[str, Source]
    folder: Path
    workers: Workers
    earlier: History | None
    stored: Recipe | None
    first_rows: int | None
    recipe: Recipe = field(init=False)
    training: list[Spilled] = field(init=False)
    before: Encoder | None = None
    """The earlier encoder, with its vocabularies in files that workers can search."""
    latest: float | None = None
    ids: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def run(self) -> None:
        config, earlier, self._scans = self.config, self.earlier, count()
        self.notes = earlier.notes if earlier else Notes()
        self.sources = {split: self.sources[split] for split in SPLITS if split in self.sources}
        shares = [getattr(config, f"{one}_share") * (one not in self.sources) for one in SPLITS[1:]]
        self.reused = [
            s for s in SPLITS[1:] if s not in self.sources and not shares[SPLITS.index(s) - 1]
        ]
        if self.reused and not earlier:
            raise UserError(
                f"data.{self.reused[0]}_share is 0, which needs train.warm_start: only an earlier "
                "model can be measured on rows that are all trained on."
            )
        self._read(earlier.ledger() if earlier else Ledger())
        timed, warm = replace(config, time=self.recipe.time), bool(earlier and earlier.folder)
        self.splitter = plan_split(timed, shares, self.training, not self.stored, warm, self._scan)
        if not self.splitter.by_time:
            self.assumptions = [line for line in self.assumptions if not line.startswith(BY_TIME)]
            if any(shares) and not (self.stored or self.first_rows):
                self._keep_copies_together()
        self.dealer = pieces.Dealer(self.recipe, self.splitter, self.workers.scratch)
        outputs = self._write(encoder := self._fit())
        if "valid" in self.reused:
            self.assumptions.append(
                "No validation rows: one pass. Its closing check is on training rows, to calibrate"
            )
        if config.count_held_out:
            self.assumptions.append("The vocabularies count validation and test rows too")
        if empty := [name for name, known in encoder.vocabularies.items() if known.rows == 1]:
            self.assumptions.append(f"No value occurs min_count times in: {name_some(empty)}")
        weights = outputs["train"].class_weights
        manifest = Manifest(
            {split: outputs[split].rows for split in SPLITS},
            float(weights[1] / weights.sum()),
            float(weights.sum() / outputs["train"].rows),
            _fingerprint(encoder, [outputs[split] for split in SPLITS]),
            self.assumptions,
            list(self.sources["train"].rows),
            self.reused,
            {name: one.rows for name, one in outputs.items() if name not in SPLITS and one.rows},
            self.warnings,
            self._other_rates(outputs["train"].other_weights),
            {name: one.files for name, one in outputs.items()},
        )
        (self.folder / MANIFEST).write_bytes(msgspec.json.encode(manifest))

    def _other_rates(self, weights: NDArray) -> list[float]:
        """One day of a rare label may well lack a class, and a warm start has learned it before."""
        for at, name in enumerate(self.recipe.other_labels):
            if not weights[:, at].all():
                missing = "negative" if weights[1, at] else "positive"
                problem = f"{self.config.path}: no training row is {missing} in column {name!r}."
                if not self.earlier:
                    raise UserError(problem)
                self.warnings.append(f"{problem} If that is not chance, keep the earlier model.")
        return (weights[1] / weights.sum(0).clip(1e-300)).tolist() if self.recipe.tasks else []

    @property
    def copies(self) -> int:
        """Rows that one of the log becomes."""
        return 1 + (self.config.negatives or 0)

    def _tasks(self, spills: list[Spilled]) -> list[list[Spilled]]:
        return grouped(spills, lambda one: one.size * self.copies, sorting.TASK_BYTES)

    def _scan(self, work: Callable[[Spilled], Any], spills: list[Spilled]) -> Iterator[Any]:
        name, each = f"Scanning-{next(self._scans)}", partial(pieces.each_spill, work)
        return chain.from_iterable(self.workers.map(name, each, self._tasks(spills)))

    def _read(self, ledger: Ledger) -> None:
        """Makes the recipe, and spills the files that can hold rows to use."""
        sources, everything = self.sources, self.sources["train"]
        new, last, held_out = ledger.sort(everything.files)
        if not (new or last):
            raise self._no_new_rows()
        sources["train"] = everything.of_files(new or last)
        self._choose_recipe()
        recipe, self.columns = self.recipe, sources["train"].header(last=True)
        needed = filter(
            None, (*recipe.columns, *recipe.tasks, recipe.weight, recipe.user, recipe.time)
        )
        if new and all(among(name, self.notes.columns or ()) for name in needed):
            paths = {file.path for file in new + held_out}
            sources["train"] = everything.of_files(f for f in everything.files if f.path in paths)
        if passed := len(everything.files) - len(sources["train"].files):
            self.assumptions.append(f"Passed over {passed:,} file(s) that earlier runs have read")
        self.spills: list[Spilled] = []
        for split in reversed(sources):  # The smaller ones' faults are found before the long read.
            self.spills = self._spill(split) + self.spills
            if split != "train" and not getattr(self.config, f"{split}_path"):
                names = name_some([file.name for file in sources[split].files], 3)
                self.assumptions.append(f"Took as data.{split}_path, for their names: {names}")
        for previous, spill in pairwise(self.spills):
            spill.first_row = previous.first_row + previous.rows
        self.training = [spill for spill in self.spills if spill.split == "train"]
        for split in reversed(sources) if ledger.index.files else ["train"]:
            self._compare(ledger, split)

    def _choose_recipe(self) -> None:
        before, config = self.earlier.encoder.recipe if self.earlier else None, self.config
        if recipe := self.stored or (before if self.first_rows else None):
            self.recipe = recipe
            return
        make = partial(make_recipe, config, self.sources, before, self.notes.columns)
        self.recipe, self.assumptions = self.workers.once("recipe", make)
        names = [one.name for one in config.fields or (before.fields if before else ())]
        kept = [*config.ignore, *(one.name for one in self.recipe.fields)]
        had = {one.name for one in before.fields} if before else set()
        if lost := [name for name in names if name in had and not among(name, kept)]:
            self.warnings.append(
                f"The model has lost the field(s) {name_some(lost)}, which the new rows lack or "
                "which now give the label away. If that is meant, name them in data.ignore."
            )

    def _spill(self, split: str) -> list[Spilled]:
        source, workers, spills = self.sources[split], self.workers, list[Spilled]()
        shares = source.shares(workers.size, workers.parsing_threads)
        work = partial(pieces.spill, self.recipe, split, workers.scratch)
        done = workers.map(f"Reading-{split}-{len(shares)}", work, shares, parses=True)
        source.rows.update(dict.fromkeys((file.path for file in source.files), 0))
        left = room = (self.first_rows if split == "train" else None) or 2**62
        for _, rows, batches in sorted(chain.from_iterable(done), key=lambda piece: piece[0]):
            source.rows.update({path: source.rows[path] + n for path, n in rows.items()})
            for spill in batches:
                if left > 0:
                    whole = spill.rows <= left
                    spills.append(spill if whole else workers.once("cut", partial(spill.cut, left)))
                left -= spill.rows
        source.require_rows(len(spills))
        check_labels(self.recipe, set().union(*(one.labels for one in spills)))
        for file in source.files:
            if source.rows[file.path] > room:  # It was another file then.
                source.rows[file.path], vars(file)["signature"] = room, ""
            room -= source.rows[file.path]
        return spills

    def _compare(self, ledger: Ledger, split: str) -> None:
        """Decides what becomes of the rows that earlier runs have read. None of theirs may test."""
        spills, source = [one for one in self.spills if one.split == split], self.sources[split]

        def scan(work: Callable[[int, pa.RecordBatch], Any]) -> Iterator[Any]:
            return self._scan(partial(pieces.from_row, spills[0].first_row, work), spills)

        scratch = self.workers.scratch / split
        self.reading = reading = Reading(ledger, self.recipe, source, scan, scratch)
        if not ledger.index.files:
            self.new_rows = len(reading.earlier)
            return
        self.new_rows = int(np.count_nonzero(reading.earlier == NEW))
        trained = int(np.count_nonzero(reading.earlier == 0))
        rule, lines = (SKIPPED, *[SPLITS.index(split)] * 3), self.assumptions
        if split != "train" and trained == len(reading.earlier):
            raise UserError(
                f"An earlier run has trained on every row of {source.location}, so they would "
                f"flatter the model. Give other rows as data.{split}_path."
            )
        if split == "train" and self.new_rows:
            rule = (SKIPPED, 0, 0, FREE)
            if held_out := len(reading.earlier) - self.new_rows - trained:
                lines.append(f"{held_out:,} rows that are not new, and were held out, now train")
        elif split == "train":
            rule, trained = (0, *(at * (SPLITS[at] not in self.sources) for at in (1, 2))), 0
            if self.reused or any(at and at not in reading.earlier for at in rule):
                raise self._no_new_rows()
            lines.append("No row is new: this run goes over the last run's, in the same splits")
        if trained:
            lines.append(
                f"Left out {trained:,} rows of {source.location}: earlier runs trained on them"
            )
        if split == "train" and not reading.can_compare:
            lines.append("A field is gone, so only files and times tell which rows are not new")
        for spill in spills:
            spill.earlier = reading.earlier[spill.first_row - spills[0].first_row :][: spill.rows]
            spill.rule = rule
        known = [spill for spill in spills if (spill.earlier != NEW).any()]
        for spill, classes in zip(known, self._scan(Spilled.free_classes, known), strict=True):
            spill.classes = classes

    def _keep_copies_together(self) -> None:
        if not (copies := self.reading.copies()):
            return
        if self.reading.is_sampled:
            self.warnings.append(
                f"Rows of {self.config.path} repeat one another, too many to keep in one split, "
                "so the test flatters the model. Remove the copies."
            )
            return
        self.splitter = replace(self.splitter, copies=copies)
        self.assumptions.append(f"{len(copies[0]):,} rows repeat another, and share its split")

    def _no_new_rows(self) -> UserError:
        return UserError(f"{self.config.path} has no new rows: earlier runs have trained on them.")

    def _fit(self) -> Encoder:
        config, earlier, recipe = self.config, self.earlier, self.recipe
        times = np.array([one.times for one in self.training if len(one.times)]).reshape(-1, 2)
        time, self.latest = times.max(0).tolist() if len(times) else (None, None)
        time = time if recipe.spellings.get(recipe.time or "", AS_WRITTEN).kind == "time" else None
        day = self.notes.day_at(time) if earlier and self.new_rows else self.notes.day
        self.notes = replace(self.notes, day=day, time=time, columns=self.columns)
        self.calendar = Calendar(day, config.forget_after)

        _log.info("Fitting vocabularies and transforms")
        workers, scratch = self.workers, self.workers.scratch
        if earlier:
            self.before = workers.once("earlier", partial(earlier.encoder.indexed, scratch / "old"))

        def fit() -> Encoder:
            tasks = self._tasks(self.spills if config.count_held_out else self.training)
            work = partial(self.dealer.count, config.count_held_out)
            runs, summaries = zip(*workers.map("Summarising", work, tasks), strict=True)
            kept = self.before.vocabularies if self.before else {}
            counts = earlier.counts() if earlier else None
            counting = Counting(recipe, self.calendar, kept, counts, scratch)
            vocabularies = counting.vocabularies(workers, runs, self.folder)
            encoder = fit_encoder(recipe, chain(*summaries), self.before, vocabularies)
            encoder.save(self.folder)
            return encoder.indexed(scratch / "index")

        return workers.once("encoder", fit)

    def _collector(self, encoder: Encoder) -> Collector | None:
        """If the log has a field for its users and one for its items, which `ids` then names."""
        old, sampled = self.earlier and self.earlier.catalogue(), self.config.negatives
        with suppress(UserError):
            named = (old.users.column, old.items.column) if old else (None, None)
            columns = id_columns(encoder, *named)
            self.ids = id_positions(self.recipe, columns) or []
            if self.ids and (old or sampled or self.splitter.rows <= _CATALOGUED_ROWS):
                before = (old, self.before) if old and self.before else None
                return Collector(encoder, columns, self.calendar, before)
        self.ids = []
        if sampled:
            raise UserError(
                "data.negatives needs a sparse field for the users and one for the items. Name "
                'them user and item, or list them with side = "user" and side = "item".'
            )
        return None

    def _negatives(self, encoder: Encoder, collector: Collector) -> Negatives:
        """They need the whole catalogue first, and so a pass of their own."""
        held_out: list[list[Keys]] = []
        work = partial(pieces.positives, self.dealer, encoder, self.ids)
        for rows, pairs in self._scan(work, self.spills):
            collector.add(*rows)
            held_out += pairs
        if not (catalogue := collector.catalogue()):
            raise UserError(f"{self.config.path} has no positive training row with an item.")
        np.save(self.folder / TEST_PAIRS, np.hstack(held_out[1::2]))
        moving = name_some([*compress(encoder.schema.names, catalogue.of_item)], 40)
        self.assumptions.append(f"A sampled negative brings its own: {moving}")
        return Negatives(catalogue, held_out, self.copies - 1, self.config.split_seed)

    def _encoding(self, encoder: Encoder, negatives: Negatives | None) -> pieces.Encoding:
        start, items = measuring_as(self.before, encoder) if self.before else None, []
        if negatives:
            catalogue = negatives.catalogue
            items.append((encoder.schema.subset(catalogue.of_item), catalogue.items.features))
            items += [start.block_from(encoder, *items[0])] if start else []
        return pieces.Encoding(
            self.dealer,
            encoder,
            self.folder,
            Repeats(self.sources.values(), encoder),
            self.reused,
            SCORED_ROWS * self.splitter.rows // max(self.new_rows * self.copies, 1),
            start,
            self.ids,
            negatives,
            tuple(items),
        )

    def _encode(
        self, encoding: pieces.Encoding, outputs: dict[str, _Output], collector: Collector | None
    ) -> list[sorting.Run]:
        """All but the training rows are then in their outputs."""
        runs, repeats, tasks = [], [], self._tasks(self.spills)
        header = {"descr": "|i1", "fortran_order": False, "shape": (self.splitter.rows,)}
        with (self.folder / SPLITS_FILE).open("wb") as splits:
            np.lib.format.write_array_header_1_0(splits, header)
            for spills, done in zip(
                tasks, self.workers.map("Encoding", encoding, tasks), strict=True
            ):
                runs.append(done.train)
                repeats += done.repeats
                splits.write(done.splits)
                for name, file in done.files.items():
                    if name != "start-test" or outputs[name].rows < SCORED_ROWS:
                        outputs[name].append(file)
                    else:
                        (self.folder / file.name).unlink(missing_ok=True)
                for rows in done.collected:
                    assert collector
                    collector.add(*rows)
                for spill in spills:
                    spill.path.unlink(missing_ok=True)
        if not self.stored:
            encoding.repeats.refuse(repeats)
        return runs

    def _write(self, encoder: Encoder) -> dict[str, _Output]:
        _log.info("Encoding and shuffling %s rows", f"{self.splitter.rows:,}")
        collector, negatives = self._collector(encoder), None
        if collector and self.config.negatives:
            negatives, collector = self._negatives(encoder, collector), None
        encoding = self._encoding(encoder, negatives)
        names = [*SPLITS, *(("start-new", "start-test") if encoding.start else ())]
        outputs = {name: _Output(self.folder / name, encoding.record(name)) for name in names}
        runs, places = self._encode(encoding, outputs, collector), self.splitter.rows * self.copies
        files = sorting.in_ranges(self.workers, "Shuffling", runs, range(places), encoding.shuffled)
        for at, block in enumerate(map(outputs["train"].append, filter(None, files))):
            if not at:
                usual = histograms(encoder.schema, [block.slice(0, pieces.NUMBER_SAMPLE // 2)])
                self.notes = replace(self.notes, histograms=usual)
        for split in SPLITS:
            _check_classes(
                outputs[split], split, self.sources.get(split, self.sources["train"]), self.recipe
            )
        catalogue = (
            collector.catalogue() if collector else negatives.catalogue if negatives else None
        )
        ledger = self.reading.ledger(np.load(self.folder / SPLITS_FILE, mmap_mode="r"), self.latest)
        if self.new_rows:
            days = [*self.notes.trained, (self.notes.day, outputs["train"].rows)]
            days = [one for one in days if self.calendar.remembers(np.array(one[0]))]
            self.notes = replace(self.notes, trained=days)
        write_history(self.folder, self.notes, ledger, catalogue)
        return outputs


def _check_classes(output: _Output, split: str, source: Source, recipe: Recipe) -> None:
    if output.class_weights.all():
        return
    role = {"train": "training", "valid": "validation", "test": "test"}[split]
    if not output.rows:
        raise UserError(f"{source.location} has too few rows to set any aside as {role} rows.")
    missing = "negative" if output.class_weights[1] else "positive"
    rule = " with a weight above 0" * bool(recipe.weight)
    if recipe.positive or recipe.label_threshold is not None:
        rule += f" (positive is {recipe.positive or f'above {recipe.label_threshold:g}'})"
    advice = f' data.split = "random" would not split at {recipe.time!r}.' * bool(recipe.time)
    if missing == "negative":
        advice += " For a log of positives only, set data.negatives."
        if recipe.negatives:
            raise UserError(
                f"{source.location}: its users have had every item, so none is a negative."
            )
    raise UserError(
        f"{source.location}: column {recipe.label!r} has one class only in the {output.rows:,} "
        f"{role} rows: there is no {missing} row{rule}. Each split needs both classes.{advice}"
    )


def _fingerprint(encoder: Encoder, outputs: list[_Output]) -> str:
    schema = encoder.schema
    shape = [(field.kind, field.rows) for field in schema.fields], schema.first_rows
    digest = hashlib.sha256(msgspec.json.encode([shape, list(encoder.transforms.values())]))
    if schema.sequences or schema.tasks:
        digest.update(msgspec.json.encode([schema.sequences, schema.tasks]))
    for vocabulary in encoder.vocabularies.values():
        _with_keys(digest, vocabulary)
    for output in outputs:
        digest.update(b"".join(part.digest() for part in output.digests))
    return digest.hexdigest()[:32]
