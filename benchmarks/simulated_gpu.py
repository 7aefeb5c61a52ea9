"""A simulated GPU for CPU builds of torch: tensors of another device type that wrap CPU tensors.

Their values are real, so results can be compared with a CPU's. As CUDA does, it refuses `.numpy()`
and mixed devices. It also refuses what CUDA would get wrong in silence: a tensor that is used on a
second stream without a wait or without `record_stream`, and a copy to the host that is read before
its event. A graph replays the recorded ops, with whatever host values they were given.

It knows nothing of NCCL, of FBGEMM's CUDA kernels, of autocast, or of how long anything takes.
"""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch.utils import backend_registration

from aefs_rec.distributed.store import TableStore, TrainerStore
from aefs_rec.distributed.world import World
from aefs_rec.embedding.all_to_all import Owned

NO_KERNEL = {
    "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view",
    "lift_fresh", "detach_", "set_", "is_pinned",
}  # fmt: skip
WAITS = {
    "nonzero", "_local_scalar_dense", "masked_select", "equal", "_unique2", "unique_consecutive",
    "bincount",
}  # fmt: skip
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class Entry(NamedTuple):
    kind: str
    """launch, collective, copy, wait (for all that a stream holds), or late read (of an event
    behind which the stream has more to do)."""
    name: str
    shapes: tuple
    on_side_stream: bool


LOG: list[Entry] = []


@dataclass(eq=False)
class Stream:
    device: object = None
    launched: int = 0
    waited_for: dict = field(default_factory=dict)
    downloads: list = field(default_factory=list)

    def record_event(self):
        event = Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self.waited_for[event.stream] = event.launched


class Event:
    def record(self, stream=None):
        self.stream = stream or _current.stream
        self.launched = self.stream.launched
        self._downloads, self.stream.downloads = self.stream.downloads, []

    def query(self):
        return True

    def synchronize(self):
        _log("wait" if self.launched == self.stream.launched else "late read", "event")
        for target, values in self._downloads:
            target.copy_(values)


class Graph:
    def __init__(self):
        self.calls, self._overwritten = [], []

    @contextmanager
    def capturing(self):
        """The ops do run, to give their results' shapes. What they changed is then put back."""
        with _within(graph=self):
            yield
        while self._overwritten:
            tensor, before = self._overwritten.pop()
            tensor.data.copy_(before)

    def remember(self, tensors):
        self._overwritten += [(tensor, tensor.detach().clone()) for tensor in tensors]

    def pool(self):
        return None

    def replay(self):
        _log("launch", "graph")
        for call in self.calls:
            call()


COMPUTE = Stream()


class _Current(threading.local):
    stream, graph = COMPUTE, None


_current = _Current()


@contextmanager
def _within(**changes):
    before = {name: getattr(_current, name) for name in changes}
    vars(_current).update(changes)
    try:
        yield
    finally:
        vars(_current).update(before)


class _Backend(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to a GPU."""

    Stream, Event, CUDAGraph = Stream, Event, Graph

    def stream(self, stream):
        return _within(stream=stream)

    def graph(self, graph, **options):
        return graph.capturing()

    def current_stream(self, device=None):
        return _current.stream

    def set_device(self, device):
        pass

    def manual_seed_all(self, seed):
        pass


def _leaves(value):
    """As torch's pytree does, but several times as fast."""
    if isinstance(value, (list, tuple, dict)):
        parts = value.values() if isinstance(value, dict) else value
        return [leaf for part in parts for leaf in _leaves(part)]
    return [value]


def _mapped(function, value):
    if isinstance(value, dict):
        return {key: _mapped(function, part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)([_mapped(function, part) for part in value])
    return function(value)


def _log(kind, name, tensors=()):
    if kind in ("wait", "copy") and _current.graph:
        raise RuntimeError(f"{name} needs the host while a graph is captured")
    shapes = tuple(tuple(tensor.shape) for tensor in tensors)
    LOG.append(Entry(kind, name, shapes, _current.stream is not COMPUTE))
    _current.stream.launched += kind in ("launch", "collective")


def _check_stream(name, tensors):
    stream = _current.stream
    for tensor in tensors:
        made = getattr(tensor.host.untyped_storage(), "made", None)
        if made and made.stream is not stream and tensor.numel():
            if stream.waited_for.get(made.stream, -1) < made.launched:
                raise RuntimeError(f"{name} reads another stream's tensor without waiting")
            if stream not in made.users:
                raise RuntimeError(f"{name} reads another stream's tensor without record_stream")


def _run(call):
    """Do `call()` on CPU tensors, and again at each replay of a graph that is being captured."""
    results = call()

    def again():
        for old, new in zip(_leaves(results), _leaves(call()), strict=True):
            if isinstance(new, torch.ScriptObject):
                torch.distributed.Work.unbox(new).wait()
            elif isinstance(new, torch.Tensor) and old.data_ptr() != new.data_ptr():
                old.data.copy_(new)

    if _current.graph:
        _current.graph.calls.append(again)
    return results


class Simulated(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, new=False):
        self = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device="sim:0"
        )
        self.host = host
        if new:
            made = {"stream": _current.stream, "launched": _current.stream.launched, "users": []}
            host.untyped_storage().made = SimpleNamespace(**made)
        return self

    def __repr__(self):
        return f"Simulated({self.host!r})"

    def tolist(self):
        _log("wait", "tolist")
        return self.host.tolist()

    def numpy(self):
        raise TypeError("can't convert a device tensor to numpy")

    def data_ptr(self):
        return self.host.data_ptr()

    def record_stream(self, stream):
        if made := getattr(self.host.untyped_storage(), "made", None):
            made.users.append(stream)

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), op.overloadpacket.__name__
        tensors = [one for one in _leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        ours = [one for one in tensors if isinstance(one, Simulated)]
        to_host = getattr(kwargs.get("device"), "type", None) == "cpu"
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("cpu")
        idle = op.is_view or name in NO_KERNEL
        if name == "copy_" and len(ours) == 1:
            blocking = args[2:] != (True,) or args[0] is not ours[0]
            _log("wait" if blocking else "copy", name, tensors)
            if blocking and args[0] is ours[0]:  # any stream may read it now
                args[0].host.untyped_storage().made = None
        elif to_host and name == "_to_copy":
            _log("copy" if kwargs.get("non_blocking") else "wait", "download", tensors)
        elif any(one.dim() for one in tensors if not isinstance(one, Simulated)):
            if name not in INDEXING or args[0] is not ours[0]:
                raise RuntimeError(f"Expected all tensors to be on the same device in {op}")
            _log("wait", name, tensors)
        elif op.namespace == "c10d":
            _log("collective", name, tensors)
        elif _waits(name, args, kwargs):
            _log("wait", name, tensors)
        elif not idle:
            _log("launch", name, tensors)
        if not idle:
            _check_stream(name, ours)
        args, kwargs = _mapped(lambda one: getattr(one, "host", one), (args, kwargs))
        if _current.graph:
            _current.graph.remember(_written(op, args, kwargs))
        results = op(*args, **kwargs) if op.is_view else _run(lambda: op(*args, **kwargs))
        if to_host and kwargs.get("non_blocking"):
            _current.stream.downloads.append((torch.full_like(results, torch.nan), results))
            return _current.stream.downloads[-1][0]
        given = {id(getattr(one, "host", one)): one for one in tensors if op._schema.is_mutable}
        new = not op.is_view and name != "_unsafe_view" and op.namespace != "c10d"

        def wrap(result):
            if to_host or not isinstance(result, torch.Tensor):
                return result
            return given[id(result)] if id(result) in given else Simulated(result, new)

        return _mapped(wrap, results)


def _waits(name, args, kwargs):
    if name in INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return name in WAITS or (name == "repeat_interleave" and "output_size" not in kwargs)


def _written(op, args, kwargs):
    given = dict(zip((one.name for one in op._schema.arguments), args, strict=False)) | kwargs
    names = (one.name for one in op._schema.arguments if one.is_write)
    return [one for one in _leaves([given.get(name) for name in names]) if one is not None]


@cache
def _install():
    backend_registration._setup_privateuseone_for_python_backend("sim", _Backend())
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    library, aten = torch.library.Library("aten", "IMPL"), torch.ops.aten

    def factory(op):
        def make(*args, **kwargs):
            if op.overloadpacket.__name__ not in NO_KERNEL:
                _log("launch", op.overloadpacket.__name__)
            return Simulated(op(*args, **kwargs | {"device": "cpu", "pin_memory": None}), True)

        return make

    def upload(source, target, non_blocking=False):  # `torch.tensor(..., device=)` comes this way
        _log("wait", "tensor", [source])
        target.host.copy_(source).untyped_storage().made = None
        return target

    for op in (aten.empty.memory_format, aten.empty_strided.default):
        library.impl(op, factory(op), "PrivateUse1")
    for op in (aten.arange.default, aten.arange.start, aten.arange.start_step):
        library.impl(op, factory(op), "PrivateUse1")
    library.impl("_copy_from", upload, "PrivateUse1")
    _stand_in_for_fbgemm()
    return library


def _stand_in_for_fbgemm():
    """The tables stay TorchRec's CPU ones."""
    build, look_up = TrainerStore.__init__, TableStore._look_up

    def on_cpu(store, ids, widths, config, world, ways=None, blank=False):
        store.simulated = world.device.type == "sim"
        build(store, ids, widths, config, replace(world, device=torch.device("cpu")), ways, blank)

    def simulated(read):
        def on_device(store, name):
            rows = read(store, name)
            return _mapped(Simulated, rows) if getattr(store, "simulated", True) else rows

        return on_device

    def simulated_look_up(store, name, owned):
        if store.device.type == "cpu":
            return look_up(store, name, owned)
        on_host, last = Owned(owned.rows.host, None, owned.offsets.host), []

        def forward():
            with torch.enable_grad():
                last[:] = [look_up(store, name, on_host)]
            return last[0].detach()

        def backward(gradient, retain_graph=False):
            _log("launch", "fbgemm backward", [gradient])
            run = _current.graph.calls.append if _current.graph else _run
            run(lambda: last[0].backward(gradient.host, retain_graph=retain_graph))

        _log("launch", "fbgemm forward", [owned.rows])
        _check_stream("fbgemm", [owned.rows, owned.offsets])
        sums = Simulated(_run(forward), True)
        return SimpleNamespace(detach=lambda: sums, backward=backward)

    by_set = TableStore.by_set
    TableStore.by_set = lambda store, own: by_set(store, getattr(own, "host", own))
    TrainerStore.__init__, TableStore._states = on_cpu, simulated(TableStore._states)
    TableStore._shard, TableStore._look_up = simulated(TableStore._shard), simulated_look_up


def simulate(world: World) -> World:
    """The same ranks on simulated GPUs. This process cannot forget the device type afterwards."""
    _install()
    return replace(world, device=torch.device("sim", 0))
