"""The one forward pass: narrow lookup, choice, wide lookup and backbone.

Training, scoring, ONNX, the profiler and the public module differ only in the `Lookup` that their
batches carry, and in the `Tables` that answer it.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from aefs_rec.backbones.attention import Attended
from aefs_rec.backbones.inputs import Shortlist
from aefs_rec.embedding.lookup import Batch, Lookup
from aefs_rec.embedding.vectors import Vectors
from aefs_rec.selection.base import Choice, Method, Prediction

Rows = TypeVar("Rows", bound=Callable[[], Tensor])
"""Rows that may still be on their way. Called, it waits for them: [bags, width]."""
Tables = Callable[[str, Any], Rows]
"""Starts to fetch what a `Lookup` needs from the table "main" or "aux". Where ids must earn their
main rows, the table "wide" has one column, which is 1 for those that have."""


def first_and_others(logits: Tensor) -> tuple[Tensor, Tensor | None]:
    """The first task's, [samples], and any others', [samples, tasks - 1]."""
    return (logits, None) if logits.dim() == 1 else (logits[:, 0], logits[:, 1:])


class Phases:
    """Named phases of a step: timed on the host and, while `traced`, labelled for the profiler."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.traced = False

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        with torch.profiler.record_function(name) if self.traced else nullcontext():
            yield
        self.seconds[name] += time.perf_counter() - start


@dataclass(frozen=True)
class Selected(Generic[Rows]):
    """A batch whose fields have been chosen, and which now needs its main rows."""

    batch: Batch
    choice: Choice
    lookup: Lookup
    """Of the chosen slots alone."""
    aux_rows: Rows | None
    shortlists: Sequence[Shortlist] = ()
    """Of each history, if narrow rows have chosen its items."""

    @property
    def ids(self) -> Any:
        """Of the main rows. An id may occur more than once."""
        return self.lookup.ids


class Model(Generic[Rows]):
    """A method and its tables. Callers that overlap or split the stages call them one by one."""

    def __init__(self, method: Method, tables: Tables[Rows], phases: Phases | None = None) -> None:
        self.method, self._tables, self._phase = method, tables, phases or nullcontext

    def __call__(self, batch: Batch) -> tuple[Tensor, Selected[Rows], Rows]:
        """The logits, with the selection and the main rows behind them."""
        selected = self.select(batch)
        main = self.fetch(selected)
        return self.predict(selected, main())[0], selected, main

    def select(self, batch: Batch) -> Selected[Rows]:
        batch, lookup, computed = self.method.weighted(batch), batch.lookup, self.method.computed
        aux = aux_rows = wide = has_wide = None
        attended: list[Attended] = []
        if "aux" in self.method.table_widths:
            with self._phase("auxiliary lookup"):
                counts = self._tables("wide", lookup) if self.method.ways else None
                aux_rows = self._tables("aux", lookup)
                if counts is not None:
                    wide = (held := counts())[:, 0]
                    has_wide = lookup.embed(held).dense()[:, :, 0] != 0
                    batch = replace(
                        batch, has_wide=has_wide | computed.mask if computed else has_wide
                    )
                attended = computed.attend("aux", rows := aux_rows(), lookup)
                aux = computed("aux", lookup.embed(rows), batch, attended).dense()
        with self._phase("selection"):
            choice = self.method.choose(batch, aux)
            shortlists, histories = computed.shortlist(attended, lookup.histories)
            if (mask := choice.mask) is None and shortlists:
                mask = computed.looked_up.expand(batch.digests.shape[0], -1)
            if mask is not None:
                if computed:  # they count as selected, though their slots need no row
                    mask = mask & (computed.looked_up if has_wide is None else has_wide)
                lookup = lookup.keep(mask, wide, histories)
        return Selected(batch, choice, lookup, aux_rows, shortlists)

    def fetch(self, selected: Selected[Rows]) -> Rows:
        with self._phase("main lookup"):
            return self._tables("main", selected.lookup)

    def embed(self, selected: Selected[Rows], main_rows: Tensor) -> Vectors:
        return self.embed_and_attend(selected, main_rows)[0]

    def embed_and_attend(
        self, selected: Selected[Rows], main_rows: Tensor
    ) -> tuple[Vectors, list[Attended]]:
        lookup, computed = selected.lookup, self.method.computed
        rows = self.method.gate_rows(main_rows, lookup)
        attended = computed.attend("main", rows, lookup, selected.shortlists)
        return computed("main", lookup.embed(rows), selected.batch, attended), attended

    def predict(self, selected: Selected[Rows], main_rows: Tensor) -> Prediction:
        with self._phase("forward"):
            main = self.embed(selected, main_rows)
            return self.method(selected.batch, selected.choice, main)
