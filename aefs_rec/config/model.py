"""The `[model]` section: what selects the fields, and what predicts from them."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta

from aefs_rec.config.section import Count, Positive, Rate, Section, Share, Weight
from aefs_rec.errors import UserError

# Each method's class in `aefs_rec.selection`. Naming them imports no torch.
METHODS = {
    "aefs": "aefs:Adaptive",
    "none": "base:Method",
    "static": "controls:Static",
    "random": "controls:AtRandom",
    "adafs": "gating:HardAdaFS",
    "adafs-soft": "gating:SoftAdaFS",
    "mvfs": "gating:MvFS",
    "autofield": "field_search:AutoFieldSearch",
    "autofss": "field_search:AutoFSSSearch",
    "optfs": "optfs:OptFSSearch",
    "lpfs": "field_search:LPFSSearch",
    "shark": "field_search:SharkSearch",
    "sfs": "field_search:SFSSearch",
}
EQUAL_MEMORY = ("equal-dim", "equal-min-count")
"""In a comparison: `none` with the width, or the `min_count`, that gives AEFS's table memory."""

if TYPE_CHECKING:
    MethodName = str
    ComparedMethod = str
else:
    MethodName = Literal[*METHODS]
    # `narrow` is `none` at the width that looks up as many values for a sample as AEFS does.
    ComparedMethod = Literal[MethodName, "narrow", *EQUAL_MEMORY]


KEEP = 0.5
ControllerName = Literal["gain", "adafs", "mvfs"]
BACKBONE_NAMES = ("mlp", "deepfm", "dcn", "dcnv2", "fm", "autoint")
# FBGEMM's kernels take rows of up to 2,048 values.
Width = Annotated[int, Meta(ge=1, le=2048)]
Layers = Annotated[tuple[Annotated[int, Meta(ge=1, le=16384)], ...], Meta(min_length=1)]


class ModelConfig(Section, frozen=True):
    """Field selection and the network."""

    method: MethodName = "aefs"
    """aefs selects for each sample. none, static and random are controls, the rest baselines."""
    controller: ControllerName = "gain"
    """What scores the fields for AEFS. adafs and mvfs give the published method."""
    backbone: str = "deepfm"
    """mlp, deepfm, dcn, dcnv2, fm, autoint, or your own as package.module:Class."""
    dim: Width = 32
    """Width of the main tables."""
    aux_dim: Width = 4
    """Width of the auxiliary tables."""
    hidden: Layers = (128, 64)
    """The backbone's layer widths."""
    interaction_layers: Positive = 3
    """Cross layers of DCN and DCNv2, or attention layers of AutoInt."""
    dropout: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    """Dropout after each hidden layer."""
    batch_norm: bool = False
    """Normalise hidden layers, and the published method's embeddings, over all ranks' rows."""
    multi_task: Literal["shared-bottom", "mmoe"] = "shared-bottom"
    """Several tasks share the first hidden layer, or each mixes several such, the experts."""
    experts: Annotated[int, Meta(ge=2, le=64)] = 4
    """mmoe: their number."""
    task_weights: tuple[Rate, ...] = ()
    """Of each label's loss, in their order. Without them, a rare label counts for more."""
    keep: Share | None = None
    """Share of the fields selected for each sample: 0.5, or more where aefs finds that too few."""
    budget: Share | None = None
    """A limit on cost as well: the share of all fields' main rows that a step may read."""
    history_top: Count = 32
    """The items of each sequence that narrow rows choose for a main row. 0 is all."""
    memory: Share | None = None
    """aefs: the most that all tables and their optimizer state may take, as a share of none's."""
    wide_share: Share | None = None
    """aefs: the share of the ids that can hold a main row. Without it, a new run finds it."""
    narrow_only: tuple[str, ...] | None = None
    """aefs: fields whose tables get no main rows. Without it, those that repeat another's id."""
    pinned: tuple[str, ...] = ()
    """Fields that are always selected. They count towards keep or budget."""
    fill: bool = True
    """Give the backbone every field's auxiliary row too, so that no field is lost."""
    direct: bool | None = None
    """With fill, add a column of each auxiliary row to the logit. New runs do for several tasks."""
    warmup_steps: Count | None = None
    """Steps of random selection that measure the fields. Without it, a part of the first epoch."""
    pretrain_epochs: Count = 0
    """Published method, adafs and mvfs: epochs on all fields before selection starts."""
    reweight: bool = True
    """Published method and adafs: divide the selected scores by their sum."""
    embedding_alignment: Weight = 1.0
    """Published method: weight of the embedding alignment loss."""
    prediction_alignment: Weight = 1.0
    """Published method: weight of the prediction alignment loss."""
    aux_backbone: str | None = None
    """Published method: the auxiliary model's backbone. Without it, the main one's kind."""
    stage: Literal["both", "search"] = "both"
    """Methods that search and then retrain: search trains the searching model only."""
    search_epochs: Positive | None = None
    """Most epochs of a search. Without it, train.epochs, or 20 for optfs."""
    lpfs_penalty: Weight = 0.01
    """lpfs: each step shrinks the gates' strengths by this times the learning rate."""
    optfs_penalty: Weight | None = None
    """optfs: the loss for each kept value. Without it, 0.4 over the number of training rows."""
    optfs_sharpness: Annotated[float, Meta(ge=1, le=1e6)] = 200.0
    """optfs: the gates' inverse temperature in the last epoch of the search."""
    optfs_rewind_epoch: Count = 1
    """optfs: retraining starts from the weights after this many epochs of the search."""

    def __post_init__(self) -> None:
        if self.multi_task == "mmoe" and self.backbone in ("fm", "autoint"):
            raise ValueError(f"mmoe mixes hidden layers, and the backbone {self.backbone} has none")
        for name in self.backbones:
            if name not in BACKBONE_NAMES and ":" not in name:
                choices = ", ".join(BACKBONE_NAMES)
                raise ValueError(f"The backbone {name!r} is not {choices} or package.module:Class")

    @property
    def backbones(self) -> list[str]:
        return [name for name in (self.backbone, self.aux_backbone) if name is not None]

    @property
    def kept_share(self) -> float:
        return self.keep or KEEP

    @property
    def fills(self) -> bool:
        """Whether a skipped field still reaches the backbone, through its auxiliary row."""
        return self.earns_rows or (self.fill and self.method in ("static", "random"))

    @property
    def adds_directly(self) -> bool:
        """Models that were stored without the setting all do."""
        return self.direct is not False

    @property
    def earns_rows(self) -> bool:
        """Whether ids can do without a main row, and so must earn one."""
        return self.method == "aefs" and self.controller == "gain" and self.fill


def check_named(stored: Iterable[str], named: Collection[str], model: object) -> None:
    """Importing a class runs its module, so a stored model alone must never cause that."""
    outside = [name for name in dict.fromkeys(stored) if name not in BACKBONE_NAMES]
    if not set(outside) <= set(named):
        raise UserError(
            f"{model} needs the backbone {' and '.join(map(repr, outside))}, and importing that "
            "runs its code. If you trust it, name it too: pass it to --model.backbone, or as "
            "Predictor's `backbone`."
        )
