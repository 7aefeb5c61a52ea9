"""A trained model in one process, for serving."""

import copy
from functools import partial
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import ShardedModule

from aefs_rec.config.section import Dtype
from aefs_rec.distributed.planner import TABLE
from aefs_rec.embedding.host_lookup import HostBatcher
from aefs_rec.embedding.layout import NO_WAY, SET_PLACES
from aefs_rec.model import Model
from aefs_rec.module.collection import SelectiveEmbeddingBagCollection
from aefs_rec.module.group import Embeddings, Group, weight_blocks
from aefs_rec.module.inputs import Batchers, keyed, outputs_of
from aefs_rec.serving.bundle import as_float32, as_stored, stored_dtype


def unshard(model: DistributedModelParallel, dtype: Dtype = "float32") -> nn.Module:
    """A copy on the CPU, in evaluation mode, with our tables in `dtype`. Collective."""
    if dtype not in get_args(Dtype):
        raise ValueError(f"dtype is {dtype!r}, not one of {', '.join(get_args(Dtype))}.")
    replaced: dict[int, Any] = {}

    def replace_in(module: nn.Module, path: str) -> None:
        if isinstance(module, SelectiveEmbeddingBagCollection):
            replaced[id(module)] = ServedCollection(module, dtype)
        elif isinstance(module, ShardedEmbeddingBagCollection):
            replaced[id(module)] = _whole_collection(module, model.device)
        elif isinstance(module, ShardedModule):
            raise ValueError(f"{path} is a {type(module).__name__}, which cannot be unsharded.")
        else:
            for name, child in module.named_children():
                replace_in(child, f"{path}.{name}")

    replace_in(model.module, "model")
    return copy.deepcopy(model.module, replaced).cpu().eval()


def _whole_collection(sharded: Any, device: torch.device) -> EmbeddingBagCollection:
    whole = EmbeddingBagCollection(sharded._embedding_bag_configs, sharded._is_weighted)
    trained = sharded.state_dict()
    for name, weight in whole.state_dict().items():
        for row, column, block in weight_blocks(trained[name], device):
            weight[row : row + len(block), column : column + block.shape[1]] = block
    return whole


class ServedCollection(nn.Module):
    def __init__(self, trained: SelectiveEmbeddingBagCollection, dtype: Dtype) -> None:
        super().__init__()
        self._configs = trained.embedding_bag_configs()
        self._order = list(outputs_of(self._configs))
        self.groups = nn.ModuleList(
            _ServedGroup(group, {n: trained.tables[n + ending] for n in ("main", "aux")}, dtype)
            for ending, group in trained.groups.items()
        )

    def embedding_bag_configs(self) -> list:
        return self._configs

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        return keyed([group(features) for group in self.groups], self._order)


class _ServedGroup(nn.Module):
    way_of: Tensor | None

    def __init__(self, group: Group, tables: dict[str, nn.Module], dtype: Dtype) -> None:
        super().__init__()
        self._input, self._layout, device = group.input, group.store.layout, group.store.device
        self._batchers = Batchers(group.schema, HostBatcher)
        self.method = Embeddings(group.schema, group.method.config)
        self.method.load_state_dict(group.method.state_dict())
        for name, width in group.method.table_widths.items():
            blocks = weight_blocks(
                tables[name].state_dict()[f"embedding_bags.{TABLE}.weight"], device
            )
            rows = (block[:, :width].float().cpu().numpy() for *_, block in blocks)
            stored = np.concatenate([as_stored(one, stored_dtype(dtype, width)) for one in rows])
            self.register_buffer(name, torch.from_numpy(stored))
        ways = group.state().get("ways")
        parts = [] if ways is None else [block.cpu() for *_, block in weight_blocks(ways, device)]
        self.register_buffer("way_of", torch.cat(parts).flatten() if parts else None)

    @torch.no_grad()
    def forward(self, features: KeyedJaggedTensor) -> tuple[list[str], Tensor]:
        block = self._input(features)
        model = Model(self.method.eval(), lambda name, one: partial(self._rows, name, one.ids))
        return self._input.schema.names, model(self._batchers[block.ids.shape[1]](block))[0]

    def _rows(self, name: str, ids: NDArray[np.int64]) -> Tensor:
        rows = self._layout.place_of(ids)
        if name != "aux" and self.way_of is not None:
            ways = self.way_of.numpy()[rows]
            if name == "wide":
                return torch.from_numpy(ways != NO_WAY).float().unsqueeze(1)
            rows = rows // SET_PLACES * (self.method.ways or 0) + ways
        return torch.from_numpy(as_float32(self.get_buffer(name).numpy().take(rows, axis=0)))
