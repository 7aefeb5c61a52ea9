"""Writing a run's best model as a bundle, and measuring how their scores differ."""

import logging
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import save_file

from aefs_rec.config.commands import ExportOptions
from aefs_rec.config.section import Dtype
from aefs_rec.data.files import check_not_input, exists
from aefs_rec.data.prepare import catalogue_of
from aefs_rec.data.source import encode_files
from aefs_rec.errors import UserError
from aefs_rec.export.onnx_graph import require_onnx, write_onnx
from aefs_rec.features.block import Block
from aefs_rec.features.catalogue import Catalogue, id_columns
from aefs_rec.features.schema import among
from aefs_rec.metrics import ScoredRows, join, sample, sigmoid
from aefs_rec.serving import bundle
from aefs_rec.serving.bundle import Description, stored_dtype, write_table
from aefs_rec.serving.predictor import Predictor
from aefs_rec.serving.scorer import SCORING_ROWS, Scorer
from aefs_rec.serving.shortlist import MANY_ITEMS
from aefs_rec.storage import local_path, replacing, scratch_beside, write_json
from aefs_rec.text import size_text, titled
from aefs_rec.training.saved_model import SavedModel

logger = logging.getLogger(__name__)


class Change(Struct, frozen=True):
    rows: int
    trained_auc: float | None
    exported_auc: float | None
    largest_score_change: float
    flipped: float
    """The share of the selections that the bundle drops or, if they are more, that it adds."""

    def __str__(self) -> str:
        old, new = self.trained_auc, self.exported_auc
        auc = "" if old is None or new is None else f"AUC {new:.5f} ({new - old:+.5f}); "
        return (
            f"{auc}{self.flipped:.3%} of the selections flip; a score moves by at most "
            f"{self.largest_score_change:.2g}; on {self.rows:,} rows"
        )


def measure_change(trained: Scorer, exported: Scorer, blocks: Sequence[Block]) -> Change:
    def scored_by(scorer: Scorer) -> tuple[float | None, NDArray, NDArray[np.bool_]]:
        scores = [scorer.score(block, explain=True) for block in blocks]
        rows = join(map(ScoredRows.of, blocks, (one.logits for one in scores)))
        selected = np.isfinite(np.asarray(join(scores).weights))
        return rows.quality().auc, sigmoid(rows.logits), selected

    (old_auc, old, before), (new_auc, new, after) = scored_by(trained), scored_by(exported)
    flipped = max(np.sum(before & ~after), np.sum(after & ~before)) / max(before.sum(), 1)
    return Change(len(old), old_auc, new_auc, float(np.abs(old - new).max()), float(flipped))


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

    def text(self, out: Path) -> str:
        size = sum(table.bytes for table in self.tables.values())
        kept = "; ".join(
            f"{name} keeps {table.rows:,} of {self.total_rows:,} rows, in {table.dtype}"
            for name, table in self.tables.items()
            if name != "wide"
        )
        share = f"{size / self.plain_table_bytes:.1%} of all main rows in float32"
        lines = {
            "Bundle": f"{out}, {size_text(self.bytes)}",
            "Tables": f"{size_text(size)}, {share}; {kept}",
            "Change": str(self.change or "not measured: name labelled rows with --data"),
        }
        if catalogue := self.catalogue:
            lines["Catalogue"] = (
                f"{catalogue.users:,} users with their features and histories; "
                f"{catalogue.items:,} items with {', '.join(catalogue.item_fields)}"
            )
        return titled(lines)


def export(
    run: Path | str,
    out: Path | str,
    options: ExportOptions | None = None,
    backbones: Collection[str] = (),
) -> Report:
    """Write the run's best model to the folder `out`, replacing any bundle that is there."""
    options, out = options or ExportOptions(), local_path(out).resolve()
    if (options.user_column or options.item_column) and not options.catalogue:
        raise UserError("--user-column and --item-column describe the catalogue: add --catalogue.")
    _check_destination(out)
    if options.onnx:
        require_onnx()
    model = SavedModel(local_path(run), backbones)
    check_not_input(out, options.data)
    blocks = _labelled_sample(model, options)
    check_not_input(out, *filter(exists, model.config.data.locations))
    try:
        with replacing(out) as folder:
            report = _write(model, folder, options)
            exported = Predictor(folder, verify=False, backbone=backbones)
            if blocks:
                report.change = measure_change(model.scorer(blocks), exported.scorer, blocks)
                if not options.data and "valid" in model.data.reused:  # It trained on those rows.
                    report.change = replace(report.change, trained_auc=None, exported_auc=None)
            if options.onnx:
                write_onnx(exported.scorer, folder)
            if options.catalogue and len(exported.recommender.catalogue.items) >= MANY_ITEMS:
                narrow = torch.from_numpy(exported.recommender.narrow_rows())
                save_file({"narrow_rows": narrow}, folder / bundle.SHORTLIST)
            if options.onnx or (folder / bundle.SHORTLIST).exists():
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


def _labelled_sample(model: SavedModel, options: ExportOptions) -> list[Block]:
    if options.data:
        return sample(encode_files(options.data, model.encoder, labelled=True))
    try:
        return sample(model.data.batches("valid", SCORING_ROWS))
    except UserError as error:
        logger.warning("%s", error)
        return []


def _catalogue(model: SavedModel, options: ExportOptions) -> Catalogue:
    """The run's own, which holds its ancestors' too, or else one from its files."""
    named = options.user_column, options.item_column
    if stored := model.folder.history().catalogue():
        own = stored.users.column, stored.items.column
        if all(not name or among(name, [one]) for name, one in zip(named, own, strict=True)):
            return stored
    columns = id_columns(model.encoder, *named)
    return catalogue_of(model.config.data, model.data, model.encoder, columns)


def _write(model: SavedModel, folder: Path, options: ExportOptions) -> Report:
    schema, config, warnings = model.schema, model.config, model.folder.warnings()
    report = Report(schema.total_rows, 4 * schema.total_rows * config.model.dim, {})
    folder.mkdir()
    if options.catalogue:
        catalogue = _catalogue(model, options)
        catalogue.save(folder)
        users, items = len(catalogue.users), len(catalogue.items)
        report.catalogue = CatalogueSize(users, items, [*compress(schema.names, catalogue.of_item)])
    model.encoder.save(folder, hashed=True)
    report.warnings, unknown = warnings, model.folder.identity().unknown
    description = Description(config.model, config.train.seed, model.layouts, unknown, warnings)
    write_json(folder / bundle.DESCRIPTION, description)
    method = model.method.for_export()
    weights = {name: tensor.contiguous() for name, tensor in method.state_dict().items()}
    save_file(weights, folder / bundle.DENSE)
    fixed = method.fixed_choice()
    selectable = {one.table for at, one in enumerate(schema.fields) if fixed is None or fixed[at]}
    for name, layout in model.layouts.items():
        pieces = model.changed_rows(name, selectable if name == "main" else schema.tables)
        path = folder / bundle.TABLES[name]
        dtype = stored_dtype("float16" if name == "wide" else options.dtype, layout.initial.width)
        count = write_table(path, layout, dtype, pieces)
        report.tables[name] = StoredTable(dtype, count, path.stat().st_size)
    bundle.seal(folder)
    return report


def _check_destination(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. A bundle is a folder: choose another --out.")
    if any(out.glob("*")) and not bundle.is_bundle(out):
        raise UserError(f"{out} holds files, but no bundle. Choose another --out.")
    own = bundle.MODEL_FILES
    with suppress(bundle.BundleError):
        own = {bundle.MANIFEST, *bundle.Bundle(out).entries}
    if others := sorted({path.name for path in out.glob("*")} - own):
        raise UserError(
            f"{out} holds {others[0]}, which its bundle does not list. Choose another --out."
        )
