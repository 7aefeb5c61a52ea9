"""The settings of an export."""

from typing import Literal

from msgspec import Struct

Dtype = Literal["float32", "float16", "int8"]


class ExportOptions(Struct, kw_only=True):
    dtype: Dtype = "float32"
    """Precision of the tables. int8 has one scale for each row."""
    data: str | None = None
    """Labelled rows on which to measure the change. Without it, the run's validation rows."""
    no_catalogue: bool = False
    """Leave out what `aefs recommend` needs: users' and items' features, and who saw what."""
    user_column: str | None = None
    """Without it, data.user or a field named like user_id."""
    item_column: str | None = None
    """Without it, a field named like item_id."""
    onnx: bool = False
    """Add model.onnx. Needs the `onnx` extra."""
