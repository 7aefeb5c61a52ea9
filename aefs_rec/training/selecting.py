"""The pipeline's second stage: auxiliary rows in, and a request for the chosen main rows out."""

from dataclasses import dataclass

from torch import Tensor

from aefs_rec.distributed.all_to_all import Request
from aefs_rec.distributed.store import Fetch, ShardedRows
from aefs_rec.embedding.lookup import Lookup
from aefs_rec.selection.base import Choice, Method
from aefs_rec.training.loader import Loaded
from aefs_rec.training.phases import Phases


@dataclass(frozen=True)
class Selected:
    loaded: Loaded
    choice: Choice
    lookup: Lookup
    request: Request
    """`lookup` and `request` are narrowed to the chosen slots."""
    aux: Tensor | None
    fetched: list[tuple[Fetch, Tensor]]


def select(loaded: Loaded, method: Method, tables: ShardedRows, phases: Phases) -> Selected:
    lookup, request, aux, fetched = loaded.batch.lookup, loaded.request, None, []
    if "aux" in tables.widths:
        with phases("auxiliary lookup"):
            fetch = tables.fetch("aux", request)
            rows = fetch.wait()
            aux, fetched = lookup.embed(rows).dense(), [(fetch, rows)]
    with phases("selection"):
        choice = method.choose(loaded.batch, aux)
        if choice.mask is not None:
            lookup, needed = lookup.keep(choice.mask)
            request = tables.router.narrow(request, needed)
    return Selected(loaded, choice, lookup, request, aux, fetched)
