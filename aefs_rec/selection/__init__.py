"""Ways to choose the fields of a sample. None of them knows where the tables are."""

from collections.abc import Callable

from aefs_rec.config.model import ModelConfig
from aefs_rec.features.schema import Schema
from aefs_rec.selection.adafs import HardAdaFS, SoftAdaFS
from aefs_rec.selection.adaptive import Adaptive
from aefs_rec.selection.at_random import AtRandom
from aefs_rec.selection.autofield import AutoFieldSearch
from aefs_rec.selection.autofss import AutoFSSSearch
from aefs_rec.selection.lpfs import LPFSSearch
from aefs_rec.selection.method import Method
from aefs_rec.selection.mvfs import MvFS
from aefs_rec.selection.optfs import OptFSRetraining, OptFSSearch
from aefs_rec.selection.published import Published
from aefs_rec.selection.sfs import SFSSearch
from aefs_rec.selection.shark import SharkSearch
from aefs_rec.selection.static import Static

Builder = Callable[[Schema, ModelConfig], Method]

SEARCHES: dict[str, Builder] = {
    "autofield": AutoFieldSearch,
    "autofss": AutoFSSSearch,
    "lpfs": LPFSSearch,
    "optfs": OptFSSearch,
    "sfs": SFSSearch,
    "shark": SharkSearch,
}
"""The first stage of each method that searches and then retrains."""


def _aefs(schema: Schema, config: ModelConfig) -> Method:
    return (Adaptive if config.controller == "gain" else Published)(schema, config)


def _staged(schema: Schema, config: ModelConfig) -> Method:
    if config.stage == "search":
        return SEARCHES[config.method](schema, config)
    return (OptFSRetraining if config.method == "optfs" else Method)(schema, config)


METHODS: dict[str, Builder] = {
    "aefs": _aefs,
    "none": Method,
    "static": Static,
    "random": AtRandom,
    "adafs": HardAdaFS,
    "adafs-soft": SoftAdaFS,
    "mvfs": MvFS,
    **dict.fromkeys(SEARCHES, _staged),
}
