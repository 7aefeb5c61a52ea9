"""A bundle's model as one ONNX graph: both lookups, the selection and the backbone."""

import copy
import logging
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aefs_rec.embedding.vectors import DenseVectors
from aefs_rec.errors import UserError
from aefs_rec.features.block import assemble
from aefs_rec.selection.top_k import TopK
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
            output_names=["score", "selected"],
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
    """Without removing duplicates, which a graph cannot do quickly."""

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.method = copy.deepcopy(scorer.method)
        if isinstance(quota := getattr(self.method, "quota", None), TopK):
            # A subclass keeps its own rule, and reaches the graph's top k through super().
            own = () if type(quota) is TopK else (type(quota),)
            quota.__class__ = type("Quota", (*own, _GraphTopK), {})
        ids = np.arange(scorer.schema.total_rows)
        for name, table in scorer.tables.items():  # The id -1 finds the last row, of zeros.
            self.register_buffer(name, F.pad(table(ids), (0, 0, 0, 1)))

    def forward(
        self,
        factors: Tensor,
        digests: Tensor,
        ids: Tensor | None = None,
        list_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        def vectors(table: Tensor) -> Tensor:
            singles = [] if ids is None else [table[ids]]
            sums = [] if list_ids is None else [table[list_ids].sum(2)]
            return torch.cat(singles + sums, 1) * factors.unsqueeze(2)

        lengths = digests.unsqueeze(1)[:, :0] if list_ids is None else (list_ids >= 0).sum(2)
        batch: Any = _GraphBatch(digests, lengths)
        aux = vectors(self.get_buffer("aux")) if "aux" in self.method.table_widths else None
        choice = self.method.choose(batch, aux)
        selected = torch.ones_like(factors) * (1 if choice.mask is None else choice.mask.float())
        main = DenseVectors(vectors(self.get_buffer("main"))).scaled(selected)
        return self.method(batch, choice, main, aux)[0].sigmoid(), selected > 0


@dataclass(frozen=True)
class _GraphBatch:
    """What methods read of a batch when they score."""

    digests: Tensor
    list_lengths: Tensor

    def __len__(self) -> int:
        """A true length would be fixed in the graph. What is made for one row broadcasts."""
        return 1


class _GraphTopK(TopK):
    """Without NumPy. ONNX's TopK also gives ties to the earlier field."""

    def forward(self, worth: Tensor, batch: object) -> Tensor:
        best = (worth + self.pins).topk(self.k, dim=1).indices
        return torch.zeros_like(worth).scatter(1, best, 1.0) > 0
