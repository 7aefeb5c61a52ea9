"""A bundle's model as one ONNX graph: both lookups, the selection and the backbone."""

import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aefs_rec.embedding.lookup import Batch
from aefs_rec.embedding.vectors import DenseVectors
from aefs_rec.errors import UserError
from aefs_rec.features.block import assemble
from aefs_rec.model import Model, first_and_others
from aefs_rec.serving.bundle import ONNX
from aefs_rec.serving.scorer import Scorer, graph_inputs

ONE_FILE_BYTES = 2**30
"""Larger tables go into a second file, since an ONNX file ends at 2 GiB."""


def require_onnx() -> None:
    if not find_spec("onnxscript"):
        raise UserError("--onnx needs an extra: in the checkout, pip install '.[onnx]'")


def write_onnx(scorer: Scorer, folder: Path) -> None:
    graph = _Graph(scorer).eval()
    # Sizes of 0 and 1 would be taken as fixed.
    example = graph_inputs(scorer.schema, assemble(scorer.schema, 3, []))
    sizes = {name: {0: "rows"} for name in example}
    if "list_ids" in example:
        example["list_ids"] = example["list_ids"].repeat(2, axis=2)
        sizes["list_ids"][2] = "longest"
    for chatty in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            graph,
            kwargs={name: torch.from_numpy(array) for name, array in example.items()},
            output_names=["score", "selected", *(f"score_{task}" for task in scorer.schema.tasks)],
            dynamic_shapes=sizes,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They quote this machine's paths.
    large = sum(table.nbytes for table in graph.buffers()) > ONE_FILE_BYTES
    program.save(folder / ONNX, external_data=large)


class _Graph(nn.Module):
    main_rows: Tensor | None

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.method = scorer.method
        self._history_sizes = [1 + field.length for field in scorer.schema.sequences]
        ids = np.arange(scorer.schema.total_rows)
        rows, with_row = None, {}
        if "wide" in scorer.tables:
            wide = scorer.tables["wide"](ids)[:, 0] > 0
            rows = F.pad(wide.cumsum(0) * wide - 1, (0, 1), value=-1).int()
            with_row = {"main": ids[wide.numpy()]}
        self.register_buffer("main_rows", rows)
        for name, table in scorer.tables.items():  # The id -1 finds the last row, of zeros.
            self.register_buffer(name, F.pad(table(with_row.get(name, ids)), (0, 0, 0, 1)))

    def forward(
        self,
        factors: Tensor,
        digests: Tensor,
        ids: Tensor | None = None,
        vectors: Tensor | None = None,
        history_ids: Tensor | None = None,
        list_ids: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        lengths = digests.unsqueeze(1)[:, :0] if list_ids is None else (list_ids >= 0).sum(2)
        histories = () if history_ids is None else history_ids.split(self._history_sizes, 1)
        lookup = PaddedLookup(ids, list_ids, factors, self.main_rows, histories)
        batch = Batch(lookup, lengths, digests, vectors=vectors)
        model = Model(self.method, lambda name, _: partial(self.get_buffer, name))
        logits, selected, _ = model(batch)
        mask = selected.choice.mask
        mask = torch.ones_like(factors).bool() if mask is None else mask
        tasks = logits.sigmoid().unbind(1) if logits.dim() == 2 else ()
        return first_and_others(logits)[0].sigmoid(), mask, *tasks


@dataclass(frozen=True)
class PaddedLookup:
    """A graph cannot remove duplicates quickly, so its bags are all rows of a table."""

    ids: Tensor | None
    """[samples, single fields]"""
    list_ids: Tensor | None
    """[samples, list fields, longest]"""
    factors: Tensor
    """[samples, fields]"""
    main_rows: Tensor | None
    """Each id's, or -1, if not all have one."""
    histories: Sequence[Tensor]

    def keep(
        self, mask: Tensor, wide: Tensor | None = None, histories: Sequence[Tensor] = ()
    ) -> "PaddedLookup":
        ids, list_ids, *kept = (
            one if one is None or self.main_rows is None else self.main_rows[one].long()
            for one in (self.ids, self.list_ids, *histories)
        )
        return PaddedLookup(ids, list_ids, self.factors * mask, None, cast(list[Tensor], kept))

    def embed(self, bags: Tensor) -> DenseVectors:
        singles = [] if self.ids is None else [bags[self.ids]]
        sums = [] if self.list_ids is None else [bags[self.list_ids].sum(2)]
        return DenseVectors(torch.cat(singles + sums, 1)).scaled(self.factors)
