"""The tables of docs/baselines.md: every method, and the published AEFS's ablations.

python -m benchmarks.baselines criteo --seeds 0 1 --out runs/baselines-criteo
"""

from pathlib import Path
from typing import Literal, get_args

import tyro

from aefs_rec.compare.comparison import compare
from aefs_rec.compare.report import render_text
from aefs_rec.config.commands import CompareConfig, ComparedMethod, Variant
from aefs_rec.config.model import EQUAL_MEMORY
from aefs_rec.config.run import Config
from benchmarks.datasets import NAMES, data_config

BOUNDS = {"model": {"search_epochs": 1}, "train": {"epochs": 2}}
PUBLISHED = {
    "AEFS (miniMvFS)": {"controller": "mvfs"},
    "AEFS (miniAdaFS)": {},
    "w/o EAL": {"embedding_alignment": 0.0},
    "w/o PAL": {"prediction_alignment": 0.0},
    "w/o EAL and PAL": {"embedding_alignment": 0.0, "prediction_alignment": 0.0},
    "w/o top-k reweight": {"reweight": False},
    "with pretraining": {"pretrain_epochs": 1},
    "auxiliary width 16": {"aux_dim": 16},
}
VARIANTS = (
    Variant("optfs", {"method": "optfs", "search_epochs": 3}),  # its gates close epoch by epoch
    *(Variant(name, {"controller": "adafs"} | model) for name, model in PUBLISHED.items()),
)


def main(
    data: Literal[*NAMES], /, out: Path, source: Path | None = None, seeds: tuple[int, ...] = (0, 1)
) -> None:
    config = Config(data_config(data, source)).updated(BOUNDS)
    methods = tuple(
        name for name in get_args(ComparedMethod) if name not in ("optfs", *EQUAL_MEMORY)
    )
    plan = CompareConfig(methods=methods, variants=VARIANTS, seeds=seeds)
    print(render_text(compare(config, plan, out)))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
