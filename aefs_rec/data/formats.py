"""The public click logs: their columns, and the preprocessing customary for each."""

from dataclasses import dataclass

from aefs_rec.config.data import FieldConfig, Format, Side


@dataclass(frozen=True)
class RawFormat:
    columns: tuple[str, ...]
    """In file order."""
    label: str
    fields: tuple[FieldConfig, ...]
    min_count: int
    label_threshold: float | None = None
    user: str | None = None


def _sparse(names: str, side: Side = "context") -> tuple[FieldConfig, ...]:
    return tuple(FieldConfig(name, side=side) for name in names.split())


def _numbered(prefix: str, first: int, last: int) -> str:
    return " ".join(f"{prefix}{number}" for number in range(first, last + 1))


_CRITEO = (
    *(
        FieldConfig(name, "dense", transform="log_squared")
        for name in _numbered("I", 1, 13).split()
    ),
    *_sparse(_numbered("C", 1, 26)),
)
_AVAZU = _sparse(
    "hour C1 banner_pos site_id site_domain site_category app_id app_domain app_category "
    f"device_id device_ip device_model device_type device_conn_type {_numbered('C', 14, 21)}"
)
_KDD12 = _sparse(
    "Impression DisplayURL AdID AdvertiserID Depth Position QueryID KeywordID TitleID "
    "DescriptionID UserID"
)
_MOVIELENS = (
    *_sparse("user", "user"),
    *_sparse("item", "item"),
    *_sparse("sex age occupation zip", "user"),
    FieldConfig("genres", "multi", "item"),
    *_sparse("year", "item"),
)

RAW_FORMATS: dict[Format | None, RawFormat] = {
    "criteo": RawFormat(("label", *(f.name for f in _CRITEO)), "label", _CRITEO, 10),
    "avazu": RawFormat(("id", "click", *(f.name for f in _AVAZU)), "click", _AVAZU, 4),
    "kdd12": RawFormat(("Click", *(f.name for f in _KDD12)), "Click", _KDD12, 10, 0),
    "movielens": RawFormat(("user", "item", "rating", "time"), "rating", _MOVIELENS, 1, 3, "user"),
}
