"""What a model selected, and what that saved by the paper's formulas."""

from msgspec import Struct

HARDLY_VARIES = 0.1
NEVER = 0.01


class Selection(Struct, frozen=True):
    rates: dict[str, float]
    """For each field, the share of the samples that selected it."""
    variation: float
    """The share of all selections that the best-matching fixed set of fields would not make."""
    unused: list[str]
    """Fields that almost no sample selected."""

    @property
    def per_sample(self) -> float:
        return sum(self.rates.values())

    @property
    def hardly_varies(self) -> bool:
        return self.variation < HARDLY_VARIES


def measure_selection(names: list[str], counts: list[int], samples: int) -> Selection:
    rates = {name: count / samples for name, count in zip(names, counts, strict=True)}
    # The fixed set is as large as the mean selection, so its last field may count in part.
    total, matched = sum(counts), 0
    for place, count in enumerate(sorted(counts, reverse=True)):
        matched += min(count, max(total - place * samples, 0))
    return Selection(
        rates=rates,
        variation=1 - matched / total if total else 0.0,
        unused=[name for name, rate in rates.items() if rate < NEVER],
    )


def paper_savings(selection: Selection, widths: dict[str, int]) -> dict[str, float]:
    """Lookups by field, and the falls in main lookups and activated parameters (ΔEL and ΔPaE)."""
    fields, selected = len(selection.rates), round(selection.per_sample, 9)
    return {
        "main_lookups_per_sample": selected,
        "aux_lookups_per_sample": float(fields if "aux" in widths else 0),
        "delta_el": 1 - selected / fields,
        "delta_pae": 1 - selected / fields - widths.get("aux", 0) / widths["main"],
    }
