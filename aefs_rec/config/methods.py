"""Every method's name, and its class in `aefs_rec.selection`. Naming them imports no torch."""

from typing import TYPE_CHECKING, Literal

SINGLE_STAGE = {
    "aefs": "adaptive:with_controller",
    "none": "method:Method",
    "static": "static:Static",
    "random": "at_random:AtRandom",
    "adafs": "adafs:HardAdaFS",
    "adafs-soft": "adafs:SoftAdaFS",
    "mvfs": "mvfs:MvFS",
}
SEARCH_STAGES = {
    "autofield": "autofield:AutoFieldSearch",
    "autofss": "autofss:AutoFSSSearch",
    "optfs": "optfs:OptFSSearch",
    "lpfs": "lpfs:LPFSSearch",
    "shark": "shark:SharkSearch",
    "sfs": "sfs:SFSSearch",
}
"""The first stage of each method that searches and then retrains."""

if TYPE_CHECKING:
    MethodName = str
    ComparedMethod = str
else:
    MethodName = Literal[*SINGLE_STAGE, *SEARCH_STAGES]
    # `narrow` is `none` at the width that looks up as many values for a sample as AEFS does.
    ComparedMethod = Literal[MethodName, "narrow"]
