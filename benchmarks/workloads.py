"""The speed benchmark's workloads: synthetic logs in the shapes of well-known ones."""

from dataclasses import dataclass

from msgspec.structs import replace

from aefs_rec.config.data import DataConfig
from aefs_rec.config.run import Config
from aefs_rec.data.prepare import cache_folder, prepare
from aefs_rec.data.prepared import Prepared
from aefs_rec.data.synthetic import SyntheticLog
from aefs_rec.features.schema import Schema

# Criteo Kaggle's ids per field, as the AEFS authors count them.
CRITEO = (
    49, 101, 126, 45, 223, 118, 84, 76, 95, 9, 30, 40, 75, 1458, 555, 193949, 138801, 306, 19,
    11970, 634, 4, 42646, 5178, 192773, 3175, 27, 11422, 181075, 11, 4654, 2032, 5, 189657, 18, 16,
    59697, 86, 45571,
)  # fmt: skip
# MLPerf DLRM's list lengths, and its table sizes cut off at a million rows.
MLPERF_LENGTHS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
MLPERF = (
    10**6, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 10**6, 10**6, 405282, 10, 2209, 11938,
    155, 4, 976, 14, 10**6, 10**6, 10**6, 590152, 12973, 108, 36,
)  # fmt: skip


@dataclass(frozen=True)
class Workload:
    sizes: tuple[int, ...]
    dim: int
    hidden: tuple[int, ...]
    lengths: tuple[int, ...] = ()
    keep: float = 0.5
    budget: float | None = None
    skew: float = 1.1
    batch_size: int = 2048
    """Rows per rank."""
    backbone: str = "mlp"
    table_scale: int = 1

    def config(self, method: str, ranks: int, train: dict) -> Config:
        model = {
            "method": method,
            "dim": self.dim,
            "hidden": self.hidden,
            "backbone": self.backbone,
        }
        model |= {"keep": self.keep, "budget": self.budget}
        train = train | {"batch_size": self.batch_size * ranks}
        return Config().updated({"model": model, "train": train})

    def log(self, rows: int) -> SyntheticLog:
        """A third of the fields, drawn without regard to size, carry the signal."""
        return SyntheticLog(
            sizes=tuple(size * self.table_scale for size in self.sizes),
            lengths=self.lengths,
            contexts=1,
            planted=len(self.sizes) // 3,
            skew=self.skew,
            rows=rows,
        )

    @property
    def list_lengths(self) -> dict[str, int]:
        """What TorchRec's planner is told, so that it can balance the ranks."""
        return dict(zip(self.log(0).names, self.lengths, strict=False))

    def data(self, rows: int) -> tuple[Prepared, Schema]:
        """The schema's tables have the fields' full sizes, though these rows use only part."""
        log, config = self.log(rows), DataConfig(min_count=1)
        data = prepare(log.write(cache_folder(config), config))
        sizes = dict(zip(log.names, log.sizes, strict=True))
        fields = (replace(field, rows=sizes[field.name] + 1) for field in data.schema.fields)
        return data, Schema(tuple(fields))


WORKLOADS = {
    "paper": Workload(CRITEO, 32, (16, 8)),
    "standard": Workload(CRITEO, 32, (400, 400, 400)),
    "wide": Workload(CRITEO, 128, (256, 128)),
    "multi-hot": Workload(MLPERF, 128, (256, 128), MLPERF_LENGTHS, budget=0.5),
    "300-fields": Workload((CRITEO * 8)[:300], 32, (256, 128)),
}
