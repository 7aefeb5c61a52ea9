"""The collection that a user's model holds, and the call that puts it there."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import (
    Awaitable,
    ModuleSharder,
    NullShardedModuleContext,
    ShardedModule,
)

from aefs_rec.distributed.planner import JointTable, SelectiveSharder
from aefs_rec.embedding.lookup import Batch
from aefs_rec.module.group import Group
from aefs_rec.module.inputs import check_tables, keyed, outputs_of
from aefs_rec.training.checkpoint import local_rows
from aefs_rec.training.loader import BATCHES_AHEAD, Loader

T = TypeVar("T")
IN_BACKWARD = ("_in_backward_optimizers", "_optimizer_classes", "_optimizer_kwargs")
"""What `apply_optimizer_in_backward` leaves on a weight, and TorchRec reads."""


class SelectiveEmbeddingBagCollection(nn.Module):
    """Looks up each sample's most useful features in wide tables, and all in narrow ones.

    A feature's embedding is its wide row, or zero if it was skipped, with its narrow row added to
    the first columns. Shard it with `SelectiveSharder`. The controller learns from whatever loss
    is propagated back through the output, so there is no other loss to add.
    """

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        *,
        keep: float = 0.5,
        budget: float | None = None,
        pinned: Collection[str] = (),
        single_valued: Collection[str] = (),
        aux_dim: int = 4,
        warmup_steps: int = 200,
        wide_share: float = 1.0,
    ) -> None:
        super().__init__()
        check_tables(tables)
        self._configs, self._outputs = list(tables), outputs_of(tables)
        if unknown := {*pinned, *single_valued} - {name for name, _ in self._outputs.values()}:
            raise ValueError(f"These are no features of the tables: {sorted(unknown)}.")
        alike: dict[object, dict] = defaultdict(dict)
        for name, (feature, table) in self._outputs.items():
            alike[table.embedding_dim, table.data_type][name] = feature, table
        settings = {"keep": keep, "budget": budget, "pinned": pinned, "wide_share": wide_share}
        settings |= {"aux_dim": aux_dim, "warmup_steps": warmup_steps}
        self.groups = {
            f"_{number}" if number else "": Group(outputs, single_valued, settings)
            for number, outputs in enumerate(alike.values())
        }
        """By the ending of their modules' names."""
        self.tables, self._sharded = nn.ModuleDict(), dict[str, nn.Module]()
        for ending, group in self.groups.items():
            self.add_module(f"method{ending}", group.method)
            for name, joint in group.tables.items():
                self.tables[name + ending] = joint
                cast(JointTable, joint).on_sharded = partial(self._note_sharded, name + ending)
            del group.tables
        self.lookup = _Lookup(self)
        self.steps = torch.zeros((), dtype=torch.int64)  # no buffer, so that it stays on the host
        self.selected: dict[str, Tensor] = {}
        """For each feature, which samples of the last batch selected it."""
        self._trained: list[nn.Module] = []
        self._loader: Loader | None = None
        self._ready: tuple[KeyedJaggedTensor, _Started] | None = None

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return self._configs

    def is_weighted(self) -> bool:
        return False

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        """Collective."""
        return self.lookup(features)

    def prefetch(
        self, batches: Iterable[T], features: Callable[[T], KeyedJaggedTensor]
    ) -> Iterator[T]:
        """Yield `batches`, having removed their duplicate ids and sent them ahead, on a thread.

        Every rank must take the same number of batches, and call the module on them alike.
        """
        waiting: deque[tuple[T, KeyedJaggedTensor, _Started]] = deque()

        def hand_over() -> T:
            batch, sparse, started = waiting.popleft()
            self._ready = sparse, started
            return batch

        try:
            for batch in batches:
                if waiting:
                    waiting[-1][2].wait()
                waiting.append((batch, sparse := features(batch), self._start(sparse)))
                if len(waiting) > BATCHES_AHEAD:
                    yield hand_over()
            while waiting:
                yield hand_over()
        finally:
            self._ready = None

    def start_from(self, trained: nn.Module) -> None:
        """Take a collection's weights. It may be sharded. Collective."""
        self._check_sharded()
        state, weights = trained.state_dict(), {}
        for table in self._configs:
            weight = state.get(f"embedding_bags.{table.name}.weight")
            shape = table.num_embeddings, table.embedding_dim
            if weight is None or weight.size() != shape:
                raise ValueError(
                    f"The trained collection has no table {table.name} of shape {shape}."
                )
            weights[table.name] = weight
        for group in self.groups.values():
            group.start_from(weights)

    def _note_sharded(self, name: str, sharded: nn.Module, ranks: dist.ProcessGroup) -> None:
        self._sharded[name] = sharded
        if len(self._sharded) < len(self.tables):
            return
        loader_group: Any = ranks
        if sharded._device.type == "cpu":  # the loader's thread sends the ids
            members, some = dist.get_process_group_ranks(ranks), ranks is not dist.group.WORLD
            loader_group = dist.new_group(members, backend="gloo", use_local_synchronization=some)
        for ending, group in self.groups.items():
            own = {name: self._sharded[name + ending] for name in ("main", "aux")}
            group.start(own, loader_group, ranks)
        self._loader = Loader(group.store.device, ahead=True)
        while self._trained:
            self.start_from(self._trained.pop())

    def _check_sharded(self) -> None:
        if self._loader is None:
            raise RuntimeError("Wrap the model in DistributedModelParallel with SelectiveSharder.")

    def _start(self, features: KeyedJaggedTensor) -> "_Started":
        self._check_sharded()
        assert self._loader is not None
        features = features.to(torch.device("cpu"))

        def block_and_batcher(group: Group) -> tuple[Any, Any]:
            block = group.input(features)
            return block, group.batchers[block.ids.shape[1]]

        makers = (partial(block_and_batcher, group) for group in self.groups.values())
        return _Started([self._loader.start(make) for make in makers])

    def _take_or_start(self, features: KeyedJaggedTensor) -> "_Started":
        if self._ready is not None and _are_equal(self._ready[0], features):
            (_, started), self._ready = self._ready, None
            return started
        return self._start(features)  # such as a validation in the middle of an epoch

    def _embed(self, batches: list[Batch]) -> KeyedTensor:
        learning, step, parts = self.training and torch.is_grad_enabled(), int(self.steps), []
        self.steps += learning
        for group, batch in zip(self.groups.values(), batches, strict=True):
            embeddings, mask = group(batch, step, learning)
            parts.append((group.schema.names, embeddings))
            self.selected = self.selected | dict(
                zip(group.schema.names, mask.unbind(1), strict=True)
            )
        return keyed(parts, self._outputs)

    def _own_state(self) -> dict[str, Any]:
        parts = {n + e: one for e, g in self.groups.items() for n, one in g.state().items()}
        return parts | {"steps": self.steps}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: one for name, one in self._own_state().items()})

    def _load_from_state_dict(self, state: Any, prefix: str, *more: Any) -> None:
        others, missing = dict(state), more[2]
        for name, own in self._own_state().items():
            if (stored := others.pop(prefix + name, None)) is None:
                missing.append(prefix + name)
            else:
                local_rows(own)[1].copy_(local_rows(stored)[1])
        super()._load_from_state_dict(others, prefix, *more)


def _are_equal(one: KeyedJaggedTensor, other: KeyedJaggedTensor) -> bool:
    """On whatever devices."""
    return one is other or (
        one.keys() == other.keys()
        and one.values().cpu().equal(other.values().cpu())
        and one.lengths().cpu().equal(other.lengths().cpu())
    )


class _Started(Awaitable):
    """Batches on their way. A pipeline waits twice: after the step before, and before their own."""

    def __init__(self, stages: list[Callable[[], Any]]) -> None:
        super().__init__()
        self._stages, self._sent = stages, False

    def _wait_impl(self) -> "_Started":
        if not self._sent:
            self._stages, self._sent = [send() for send in self._stages], True
        return self

    def batches(self) -> list[Batch]:
        return [take() for take in self._stages]

    def record_stream(self, stream: object) -> None:
        """The loader does that."""


class _Lookup(ShardedModule):
    """The collection's stages, as TorchRec's pipelines look for them in a model."""

    def __init__(self, collection: SelectiveEmbeddingBagCollection) -> None:
        super().__init__()
        self._owners = [collection]  # in a list, or it would be its own child's child

    def create_context(self) -> Any:
        return NullShardedModuleContext()

    def input_dist(self, context: Any, features: KeyedJaggedTensor) -> Any:
        return KJTListSplitsAwaitable([self._owners[0]._take_or_start(features)], context)

    def compute(self, context: Any, started: Any) -> KeyedTensor:
        return self._owners[0]._embed(started[0].batches())

    def output_dist(self, context: Any, embeddings: KeyedTensor) -> KeyedTensor:
        return embeddings

    def sharded_parameter_names(self, prefix: str = "") -> Iterator[str]:
        """DDP leaves these alone, as the controllers keep themselves alike on all ranks."""
        owner, parent = self._owners[0], prefix.rpartition(".")[0]
        for ending, group in owner.groups.items():
            named = group.method.named_parameters(f"{parent}.method{ending}".lstrip("."))
            yield from (name for name, _ in named)

    @property
    def unsharded_module_type(self) -> type[nn.Module]:
        return SelectiveEmbeddingBagCollection


def convert(
    model: nn.Module,
    sharders: Sequence[ModuleSharder] | None = None,
    *,
    only: Collection[str] | None = None,
    wide_share: float = 0.25,
    **options: Any,
) -> list[ModuleSharder]:
    """Replace the model's `EmbeddingBagCollection`s, or `only` those at these paths, in place.

    Returns `sharders`, or TorchRec's defaults, with ours added. `options` are the collection's.
    """
    found = {
        path: module
        for path, module in model.named_modules(remove_duplicate=False)
        if path and type(module) is EmbeddingBagCollection
    }
    if not found or set(only or ()) - found.keys():
        raise ValueError(f"The model's EmbeddingBagCollections are at: {sorted(found)}.")
    sharders = list(get_default_sharders() if sharders is None else sharders)
    stock = next((one for one in sharders if one.module_type is EmbeddingBagCollection), None)
    if stock and stock.qcomm_codecs_registry:
        raise ValueError("A sharder's qcomm_codecs_registry is not supported.")
    chosen = {path: found[path] for path in (found if only is None else only)}
    options["wide_share"] = wide_share
    new = {old: _converted(path, old, options) for path, old in chosen.items()}
    for path, old in chosen.items():
        model.set_submodule(path, new[old])
    fused = stock.fused_params if isinstance(stock, EmbeddingBagCollectionSharder) else None
    return [*sharders, SelectiveSharder(fused or {})]


def _converted(path: str, old: EmbeddingBagCollection, options: dict[str, Any]) -> nn.Module:
    if old.is_weighted():
        raise ValueError(f"{path} is weighted, which is not supported. Leave it out with `only`.")
    if not all(weight.requires_grad for weight in old.parameters()):
        raise ValueError(f"{path} has frozen tables, which are not supported.")
    new = SelectiveEmbeddingBagCollection(old.embedding_bag_configs(), **options)
    for ending, group in new.groups.items():
        first, *others = (old.embedding_bags[table].weight for table in group.configs)
        for name in filter(partial(hasattr, first), IN_BACKWARD):
            for kind in ("main", "aux"):
                setattr(next(new.tables[kind + ending].parameters()), name, getattr(first, name))
        for name in IN_BACKWARD[1:]:
            if any(getattr(one, name, None) != getattr(first, name, None) for one in others):
                raise ValueError(f"Tables of one width in {path} have different optimizers.")
    if not next(old.parameters()).is_meta:
        new._trained.append(old)
    return new.train(old.training)
