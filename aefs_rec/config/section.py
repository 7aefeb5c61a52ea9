"""What every section of the config shares."""

from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct, ValidationError, convert

from aefs_rec.errors import UserError

T = TypeVar("T")
Positive = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]
Rate = Annotated[float, Meta(gt=0, le=1e6)]
Weight = Annotated[float, Meta(ge=0, le=1e6)]
Share = Annotated[float, Meta(gt=0, le=1)]
Dtype = Literal["float32", "float16", "int8"]


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """A table of the config file. Unknown keys are refused."""


def checked(settings: object, kind: type[T], source: str) -> T:
    try:
        return convert(settings, kind)
    except ValidationError as error:
        raise UserError(f"{source}: {str(error).replace('`$.', '`')}") from None
