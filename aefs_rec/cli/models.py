"""What the commands that take a MODEL share: it is a run folder or a bundle."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import tyro

from aefs_rec.compatibility import check_installation
from aefs_rec.config.data import Format
from aefs_rec.errors import UserError
from aefs_rec.parallel.allocator import keep_freed_memory

if TYPE_CHECKING:
    from aefs_rec.features.encoder import Encoder
    from aefs_rec.serving.predictor import Predictor
    from aefs_rec.serving.scorer import Scorer
    from aefs_rec.training.inference import TrainedRun

ModelPath = Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL")]


class ScoringFlags(msgspec.Struct):
    model: ModelPath
    """A run folder or a bundle."""
    data: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="DATA")]
    """File, folder or glob."""
    format: Format | None = None
    """Without it, the extension's or else the training data's."""


def check_run(path: Path, wanted: str = "a run folder or a bundle") -> None:
    """That `path` is a run, and that the libraries which open one are installed."""
    check_installation()
    from aefs_rec.serving.bundle import is_bundle
    from aefs_rec.training.run_folder import RunFolder

    if not path.is_dir():
        found = "it is a file" if path.exists() else "it does not exist"
    elif not RunFolder(path).is_run():
        found = "it is a bundle" if is_bundle(path) else "it holds no run.json"
    else:
        return
    raise UserError(f"{path} is not {wanted}: {found}.")


@contextmanager
def open_model(path: Path) -> Iterator[tuple["Encoder", "Scorer | TrainedRun"]]:
    """A run is sharded over the job's ranks. A bundle needs neither them nor TorchRec."""
    from aefs_rec.serving.bundle import is_bundle

    if is_bundle(path):
        predictor = open_predictor(path)
        yield predictor.encoder, predictor.scorer
        return
    check_run(path)
    from aefs_rec.training.inference import open_run

    with open_run(path) as run:
        yield run.encoder, run


def open_predictor(path: Path, catalogue: bool = False) -> "Predictor":
    from aefs_rec.serving.bundle import is_bundle
    from aefs_rec.serving.predictor import Predictor

    keep_freed_memory()
    if is_bundle(path):
        return Predictor(path)
    check_run(path)
    from aefs_rec.export.bundling import predictor_of_run

    return predictor_of_run(path, catalogue)
