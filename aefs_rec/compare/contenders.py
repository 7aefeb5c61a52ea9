"""From methods, variants and lists of settings to the distinct models that a comparison trains."""

import hashlib
import re
from collections.abc import Iterator
from itertools import product

from msgspec import Struct

from aefs_rec.config.commands import CompareConfig, Variant
from aefs_rec.config.model import EQUAL_MEMORY, KEEP, ModelConfig
from aefs_rec.config.run import Config, Settings
from aefs_rec.errors import UserError
from aefs_rec.features.schema import Schema
from aefs_rec.selection import method_class
from aefs_rec.selection.top_k import TopK

NETWORK = (
    "backbone",
    "dim",
    "hidden",
    "interaction_layers",
    "dropout",
    "batch_norm",
    "multi_task",
    "experts",
    "task_weights",
)


class Contender(Struct, frozen=True):
    name: str
    """The method's or the variant's."""
    label: str
    """The name, and the settings that the comparison varies."""
    folder: str
    """The same however the lists of settings grow, so that finished runs are found again."""
    config: Config
    min_count: int | None = None
    """Where it is above the other models', so that its data is prepared apart."""


def list_contenders(
    base: Config, plan: CompareConfig, schema: Schema, aefs_keep: float = KEEP
) -> list[Contender]:
    """All but the controls of equal memory, which wait for AEFS's first run.

    `aefs_keep` is the default AEFS's share of the fields, where none is set.

    Refuses a faulty one now, and not after the ones before it have trained.
    """
    if base.model.stage == "search":
        raise UserError("A comparison needs whole runs: leave model.stage out.")
    names = [*dict.fromkeys(plan.methods), *(variant.name for variant in plan.variants)]
    if not names or len(set(names)) < len(names):
        raise UserError("A comparison needs methods or variants, each with a name of its own.")
    names = [name for name in names if name not in EQUAL_MEMORY]
    if not names:
        raise UserError("The controls of equal memory need aefs among the methods.")
    if plan.reference not in (None, *names):
        raise UserError(f"compare.reference is {plan.reference!r}, not one of: {', '.join(names)}.")
    found: dict[str, Contender] = {}
    for backbone in plan.backbones or [base.model.backbone]:
        config = base.updated({"model": {"backbone": backbone}})
        methods = [Variant(name, {"method": name}) for name in plan.methods if name in names]
        for variant in (*methods, *plan.variants):
            made = _settings_of(variant, config, plan, schema, aefs_keep)
            found |= {one.folder: one for one in made}
    return list(found.values())


def _settings_of(
    variant: Variant, base: Config, plan: CompareConfig, schema: Schema, aefs_keep: float
) -> Iterator[Contender]:
    keeps, aux_dims = plan.keeps or [base.model.keep], plan.aux_dims or [base.model.aux_dim]
    narrow = variant.model.get("method") == "narrow"
    for keep, aux_dim in product(keeps, aux_dims):
        own: Settings = {"keep": keep, "aux_dim": aux_dim} | variant.model
        own |= {"method": "none"} if narrow else {}
        config = base.updated({"model": own, "train": variant.train}, f"variant {variant.name!r}")
        if config.model.keep is None and not config.train.warm_start:
            usual = aefs_keep if config.model.earns_rows else KEEP
            config = config.updated({"model": {"keep": usual}})
        model = config.model
        # A setting that the method ignores neither makes a second run nor changes the first.
        unused: Settings = {}
        settings: list[tuple[str, bool]] = []
        if narrow:
            unused["dim"] = _equal_width(model, schema)
            settings.append((f"width {unused['dim']}", True))
        if not method_class(model).keeps_share:
            unused |= {"keep": KEEP, "budget": None, "pinned": ()}
        else:
            settings.append((f"keep {model.kept_share}", len(set(keeps)) > 1))
        if not model.earns_rows:
            unused |= {"memory": None, "wide_share": None, "narrow_only": None}
        model = config.updated({"model": unused}).model
        method = method_class(model)(schema, model)  # checks it
        if "aux" in method.table_widths:
            settings.append((f"aux {model.aux_dim}", len(set(aux_dims)) > 1))
        else:
            unused |= {"aux_dim": ModelConfig().aux_dim, "history_top": ModelConfig().history_top}
        yield _named(variant.name, config.updated({"model": unused}), plan, settings)


def with_all_fields(
    name: str, like: Config, plan: CompareConfig, key: str, value: int
) -> Contender:
    """`none` with another method's network, data and schedule."""
    network = {one: getattr(like.model, one) for one in NETWORK}
    config = Config(like.data, ModelConfig(method="none", **network), like.train)
    return _named(name, config, plan, [(f"{key} {value}", True)])


def _named(
    name: str, config: Config, plan: CompareConfig, settings: list[tuple[str, bool]]
) -> Contender:
    """Each setting comes with whether the label shows it."""
    settings = [(config.model.backbone, len(set(plan.backbones)) > 1), *settings]
    label = ", ".join([name, *(text for text, shown in settings if shown)])
    folder = "-".join([_slug(name), *(text.replace(" ", "") for text, _ in settings)])
    return Contender(name, label, folder, config)


def _equal_width(model: ModelConfig, schema: Schema) -> int:
    share = min(TopK(schema, model).k / len(schema), model.budget or 1)
    return min(round(share * model.dim) + model.aux_dim, model.dim)


def _slug(name: str) -> str:
    """Safe as a folder's name, and different for different names."""
    plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:40]
    digest = hashlib.sha256(name.encode()).hexdigest()[:6]
    return plain if plain == name else f"{plain}-{digest}".lstrip("-")
