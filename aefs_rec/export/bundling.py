"""Writing a run's best model as a bundle, and measuring how their scores differ."""

import logging
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from msgspec import Struct
from safetensors import SafetensorError
from safetensors.torch import save_file

from aefs_rec.config.commands import Dtype, ExportOptions
from aefs_rec.data.prepared import Prepared
from aefs_rec.data.readers import check_not_input
from aefs_rec.data.source import encode_files
from aefs_rec.errors import UserError
from aefs_rec.export.catalogue import collect, id_columns
from aefs_rec.export.onnx_graph import require_onnx, write_onnx
from aefs_rec.features.block import Block
from aefs_rec.metrics import ScoredRows, sample, sigmoid
from aefs_rec.serving import bundle
from aefs_rec.serving.bundle import stored_dtype, write_table
from aefs_rec.serving.predictor import Predictor
from aefs_rec.serving.scorer import SCORING_ROWS, Scorer, in_slices
from aefs_rec.storage import replacing, scratch_beside, write_json
from aefs_rec.training.saved_model import SavedModel

logger = logging.getLogger(__name__)


class Change(Struct, frozen=True):
    rows: int
    trained_auc: float | None
    exported_auc: float | None
    largest_score_change: float
    flipped: float
    """The share of the selections that the bundle drops or, if they are more, that it adds."""


def measure_change(trained: Scorer, exported: Scorer, blocks: Sequence[Block]) -> Change:
    sides: list[list[ScoredRows]] = [[], []]
    selections = dropped = added = 0
    for block in in_slices(blocks):
        pair = [next(scorer.score([block], explain=True)) for scorer in (trained, exported)]
        before, after = (np.isfinite(scores.weights) for scores in pair)  # type: ignore[arg-type]
        selections += int(before.sum())
        dropped += int((before & ~after).sum())
        added += int((after & ~before).sum())
        for side, scores in zip(sides, pair, strict=True):
            side.append(ScoredRows.of(block, scores.logits))
    old, new = map(ScoredRows.join, sides)
    moved = float(np.abs(sigmoid(old.logits) - sigmoid(new.logits)).max())
    flipped = max(dropped, added) / max(selections, 1)
    return Change(len(old.labels), old.quality().auc, new.quality().auc, moved, flipped)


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
    warnings: list[str] = []
    """The run's, which the bundle keeps."""


def export(
    run: Path | str,
    out: Path | str,
    options: ExportOptions | None = None,
    backbones: Collection[str] = (),
) -> Report:
    """Write the run's best model to the folder `out`, replacing any bundle that is there."""
    options, out = options or ExportOptions(), Path(out).resolve()
    if (options.user_column or options.item_column) and not options.catalogue:
        raise UserError("--user-column and --item-column describe the catalogue: add --catalogue.")
    _check_destination(out)
    if options.onnx:
        require_onnx()
    model = SavedModel(Path(run), backbones)
    if options.catalogue:
        _data_of(model)  # Without it there is no catalogue: an error, and not the warning below.
    blocks = _labelled_sample(model, options.data)
    check_not_input(out, options.data)
    if options.catalogue or (blocks and not options.data):
        check_not_input(out, *model.config.data.locations)
    try:
        with replacing(out) as folder:
            report = _write(model, folder, options)
            exported = Predictor(folder, verify=False, backbone=backbones).scorer
            if blocks:
                report.change = measure_change(model.scorer(blocks), exported, blocks)
            if options.onnx:
                write_onnx(exported, folder)
                bundle.seal(folder)
            for path in folder.iterdir():  # safetensors makes private files, whatever the umask
                path.chmod(folder.stat().st_mode & 0o666)
                report.bytes += path.stat().st_size
            _check_destination(out)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {out}: {error}") from None
    return report


def predictor_of_run(run: Path, backbones: Collection[str], catalogue: bool) -> Predictor:
    """By way of a temporary float32 bundle, whose mapped files outlive their names."""
    model = SavedModel(run, backbones)
    with scratch_beside(Path(tempfile.gettempdir(), "bundle")) as scratch:
        _write(model, scratch / "bundle", ExportOptions(catalogue=catalogue))
        return Predictor(scratch / "bundle", verify=False, backbone=backbones)


def _labelled_sample(model: SavedModel, location: str | None) -> list[Block]:
    if location:
        return sample(encode_files(location, model.encoder, labelled=True))
    try:
        return sample(_data_of(model).batches("valid", SCORING_ROWS))
    except UserError as error:
        logger.warning("%s", error)
        return []


def _write(model: SavedModel, folder: Path, options: ExportOptions) -> Report:
    folder.mkdir()
    catalogue = _write_catalogue(model, folder, options) if options.catalogue else None
    report = _write_model(model, folder, options.dtype)
    report.catalogue, report.warnings = catalogue, model.folder.warnings()
    bundle.seal(folder)
    return report


def _data_of(model: SavedModel) -> Prepared:
    try:
        return model.data
    except UserError as error:
        relative = not Path(model.config.data.path or "/").is_absolute()
        hint = " Its path is relative to the folder in which it was trained." if relative else ""
        raise UserError(f"The run's training data cannot be read. {error}{hint}") from None


def _write_model(model: SavedModel, folder: Path, dtype: Dtype) -> Report:
    schema, method = model.schema, model.method.for_export()
    model.encoder.save(folder, hashed=True)
    config, notes = model.config, (model.folder.identity().unknown, model.folder.warnings())
    description = bundle.Description(config.model, config.train.seed, model.layouts, *notes)
    write_json(folder / bundle.DESCRIPTION, description)
    weights = {name: tensor.contiguous() for name, tensor in method.state_dict().items()}
    save_file(weights, folder / bundle.DENSE)

    fixed = method.fixed_choice()
    selectable = {one.table for at, one in enumerate(schema.fields) if fixed is None or fixed[at]}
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


def _write_catalogue(model: SavedModel, folder: Path, options: ExportOptions) -> CatalogueSize:
    columns = id_columns(model.encoder, options.user_column, options.item_column)
    catalogue = collect(model.config.data, _data_of(model), model.encoder, columns)
    catalogue.save(folder)
    item_fields = [model.schema.names[at] for at in np.flatnonzero(catalogue.of_item)]
    return CatalogueSize(len(catalogue.users.ids), len(catalogue.items.ids), item_fields)


def _check_destination(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. A bundle is a folder: choose another --out.")
    if any(out.glob("*")) and not bundle.is_bundle(out):
        raise UserError(f"{out} holds files, but no bundle. Choose another --out.")
    own = bundle.MODEL_FILES
    with suppress(bundle.BundleError):
        own = {bundle.MANIFEST, *bundle.Bundle(out).names}
    if others := sorted({path.name for path in out.glob("*")} - own):
        raise UserError(
            f"{out} holds {others[0]}, which its bundle does not list. Choose another --out."
        )
