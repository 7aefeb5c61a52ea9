"""The one forward pass: narrow lookup, choice, wide lookup and backbone.

Training, scoring, ONNX, the profiler and the public module differ only in the `Lookup` that their
batches carry, and in the `Tables` that answer it.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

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
                aux = computed("aux", lookup.embed(aux_rows()), batch).dense()
        with self._phase("selection"):
            choice = self.method.choose(batch, aux)
            if (mask := choice.mask) is not None:
                if computed and has_wide is not None:
                    mask = mask & has_wide
                lookup = lookup.keep(mask, wide)
        return Selected(batch, choice, lookup, aux_rows)

    def fetch(self, selected: Selected[Rows]) -> Rows:
        with self._phase("main lookup"):
            return self._tables("main", selected.lookup)

    def embed(self, selected: Selected[Rows], main_rows: Tensor) -> Vectors:
        looked_up = selected.lookup.embed(self.method.gate_rows(main_rows, selected.lookup))
        return self.method.computed("main", looked_up, selected.batch)

    def predict(self, selected: Selected[Rows], main_rows: Tensor) -> Prediction:
        with self._phase("forward"):
            main = self.embed(selected, main_rows)
            return self.method(selected.batch, selected.choice, main)
