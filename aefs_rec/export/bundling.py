"""How a bundle's scores and selections differ from the trained model's."""

import logging
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from msgspec import Struct
from safetensors import SafetensorError
from safetensors.torch import save_file

from aefs_rec.config.commands import Dtype, ExportOptions
from aefs_rec.data.prepared import Prepared
from aefs_rec.data.source import encode_files
from aefs_rec.errors import UserError
from aefs_rec.export.catalogue import collect, id_columns
from aefs_rec.export.onnx_graph import require_onnx, write_onnx
from aefs_rec.features.block import Block
from aefs_rec.metrics import auc, sigmoid
from aefs_rec.serving import bundle
from aefs_rec.serving.bundle import stored_dtype, write_table
from aefs_rec.serving.predictor import Predictor
from aefs_rec.serving.scorer import SCORING_ROWS, Scorer, drop_training_parts, selectable_fields
from aefs_rec.storage import sync
from aefs_rec.training.saved_model import SavedModel, sample


class Change(Struct, frozen=True):
    rows: int
    trained_auc: float | None
    exported_auc: float | None
    largest_score_change: float
    flipped: float
    """The share of the selections that the bundle drops or, if they are more, that it adds."""


def measure_change(trained: Scorer, exported: Scorer, blocks: Sequence[Block]) -> Change:
    logits: list[list] = [[], []]
    selections = dropped = added = 0
    for pair in zip(trained.score(blocks, True), exported.score(blocks, True), strict=True):
        before, after = (np.isfinite(scores.weights) for scores in pair)  # type: ignore[arg-type]
        selections += int(before.sum())
        dropped += int((before & ~after).sum())
        added += int((after & ~before).sum())
        for side, scores in zip(logits, pair, strict=True):
            side.append(scores.logits)
    old, new = map(np.concatenate, logits)
    labels = np.concatenate([block.labels for block in blocks])
    weights = [block.weights for block in blocks if block.weights is not None]
    joined = np.concatenate(weights, dtype=np.float64) if weights else None
    return Change(
        len(labels),
        auc(old, labels, joined),
        auc(new, labels, joined),
        float(np.abs(sigmoid(old) - sigmoid(new)).max()),
        max(dropped, added) / max(selections, 1),
    )


logger = logging.getLogger(__name__)


class StoredTable(Struct, frozen=True):
    dtype: Dtype
    rows: int
    bytes: int


class CatalogueSize(Struct, frozen=True):
    users: int
    items: int
    item_fields: list[str]


class Report(Struct):
    total_rows: int
    plain_table_bytes: int
    """What all main rows take in float32, as with the method `none`."""
    tables: dict[str, StoredTable]
    bytes: int = 0
    catalogue: CatalogueSize | None = None
    change: Change | None = None


def export(run: Path | str, out: Path | str, options: ExportOptions | None = None) -> Report:
    """Write the run's best model to the folder `out`, replacing any bundle that is there."""
    options, out = options or ExportOptions(), Path(out).resolve()
    _check_destination(out)
    if options.onnx:
        require_onnx()
    model = SavedModel(Path(run))
    columns, blocks = None, []
    if not options.no_catalogue:
        columns = id_columns(model.encoder, options.user_column, options.item_column)
    if options.data:
        blocks = sample(encode_files(options.data, model.encoder, labelled=True))
    if columns or not blocks:  # Opening the run's data may prepare all of it again.
        try:
            data = _data_of(model)
        except UserError as error:
            if columns and (options.user_column or options.item_column):
                raise
            logger.warning("%s%s", error, " The bundle has no catalogue." if columns else "")
            columns = None
        else:
            blocks = blocks or sample(data.batches("valid", SCORING_ROWS))
    with _replacing(out) as folder:
        report = _write_model(model, folder, options.dtype)
        if columns:
            report.catalogue = _write_catalogue(model, folder, columns)
        bundle.seal(folder)
        exported = Predictor(folder, verify=False).scorer
        if blocks:
            report.change = measure_change(model.scorer(blocks), exported, blocks)
        if options.onnx:
            write_onnx(exported, folder)
            bundle.seal(folder)
        report.bytes = sum(path.stat().st_size for path in folder.iterdir())
    return report


def predictor_of_run(run: Path, catalogue: bool) -> Predictor:
    """By way of a temporary float32 bundle, whose mapped files outlive their names."""
    model = SavedModel(run)
    columns = id_columns(model.encoder, None, None) if catalogue else None
    if catalogue and not columns:
        raise UserError(
            f"{run} has no fields that are named like a user and an item. Name their columns "
            "to `aefs export`, with --user-column and --item-column, and use its bundle."
        )
    with tempfile.TemporaryDirectory() as name:
        if columns:
            _write_catalogue(model, Path(name), columns)
        _write_model(model, Path(name), "float32")
        bundle.seal(Path(name))
        return Predictor(name, verify=False)


def _data_of(model: SavedModel) -> Prepared:
    try:
        return model.data
    except UserError as error:
        relative = not Path(model.config.data.path or "/").is_absolute()
        hint = " Its path is relative to the folder in which it was trained." if relative else ""
        raise UserError(f"The run's training data cannot be read. {error}{hint}") from None


def _write_model(model: SavedModel, folder: Path, dtype: Dtype) -> Report:
    schema, method = model.schema, drop_training_parts(model.method)
    model.encoder.save(folder)
    description = bundle.Description(model.config.model, model.config.train.seed, model.layouts)
    bundle.write_json(folder / bundle.DESCRIPTION, description)
    weights = {name: tensor.contiguous() for name, tensor in method.state_dict().items()}
    save_file(weights, folder / bundle.DENSE)

    fields = zip(schema.fields, selectable_fields(method, len(schema)), strict=True)
    selectable = {field.table for field, possible in fields if possible}
    tables = {}
    for name, layout in model.layouts.items():
        wanted = np.array([name != "main" or table in selectable for table in schema.tables])

        def pieces(name: str = name, wanted: np.ndarray = wanted) -> Iterator:
            for places, ids, rows in model.changed_rows(name):
                keep = wanted[model.table_of(ids)]
                yield places[keep], rows[keep]

        path, stored = folder / bundle.table_file(name), stored_dtype(dtype, layout.initial.width)
        count = write_table(path, layout, stored, pieces())
        tables[name] = StoredTable(stored, count, path.stat().st_size)
    return Report(schema.total_rows, 4 * schema.total_rows * model.config.model.dim, tables)


def _write_catalogue(model: SavedModel, folder: Path, columns: tuple[str, str]) -> CatalogueSize:
    catalogue = collect(model.config.data, _data_of(model).rows, model.encoder, columns)
    catalogue.save(folder)
    item_fields = [model.schema.names[at] for at in np.flatnonzero(catalogue.of_item)]
    return CatalogueSize(len(catalogue.users.ids), len(catalogue.items.ids), item_fields)


def _check_destination(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. A bundle is a folder: choose another --out.")
    if any(out.glob("*")) and not bundle.is_bundle(out):
        raise UserError(f"{out} holds files, but no bundle. Choose another --out.")
    if others := sorted({path.name for path in out.glob("*")} - bundle.ALL_FILES):
        raise UserError(
            f"{out} holds {others[0]}, which is no part of a bundle. Choose another --out."
        )


@contextmanager
def _replacing(out: Path) -> Iterator[Path]:
    """A new folder, which takes the place of `out` if the block succeeds."""
    partial = out.with_name(f".{out.name}.{uuid.uuid4().hex[:8]}.partial")
    old = partial.with_suffix(".old")
    try:
        partial.mkdir(parents=True)
        yield partial
        for path in partial.iterdir():  # safetensors makes its files private, whatever the umask
            path.chmod(partial.stat().st_mode & 0o666)
        sync(*partial.iterdir(), partial)
        _check_destination(out)
        if out.exists():
            out.rename(old)
        partial.rename(out)
        sync(out.parent)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {out}: {error}") from None
    finally:
        if old.exists() and not out.exists():
            old.rename(out)
        for leftover in (partial, old):
            shutil.rmtree(leftover, ignore_errors=True)
