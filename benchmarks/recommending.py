"""How fast a shortlist finds the top 10 of a large catalogue, and how much of it.

python -m benchmarks.recommending
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import tyro

from aefs_rec import Predictor
from aefs_rec.config.commands import ExportOptions
from aefs_rec.config.run import Config
from aefs_rec.distributed.process import keep_freed_memory
from aefs_rec.export.bundling import export
from aefs_rec.training.job import train


def shop_log(items: int, users: int, rows: int, taste: int = 8) -> pa.Table:
    """Clicks follow an item's appeal and, more, its match with the user's taste.

    Both come from the item's category, its brand and itself. Each item has five rows or more.
    """
    random = np.random.default_rng(0)
    category, brand = random.integers(200, size=items), random.integers(3000, size=items)
    of_category, of_brand, own = (random.normal(size=(n, taste + 1)) for n in (200, 3000, items))
    traits = (of_category[category] + of_brand[brand] + own) / 3**0.5
    country, price = random.integers(20, size=users), random.lognormal(3, 1, items).round(2)
    tastes = (
        random.normal(size=(20, taste))[country] + random.normal(size=(users, taste))
    ) / 2**0.5
    shares = 1 / np.arange(100, 100 + items)
    drawn = random.choice(items, rows - 5 * items, p=shares / shares.sum())
    item = random.permutation(np.concatenate([np.arange(items).repeat(5), drawn]))
    user = random.integers(users, size=rows)
    match = np.einsum("ij,ij->i", tastes[user], traits[item, 1:]) / taste**0.5
    click = random.logistic(size=rows) < 2 * match + 0.7 * traits[item, 0] - 1
    columns = {"click": click, "user": user, "country_id": country[user], "item": item}
    of_item = {"category": category[item], "brand_id": brand[item], "price": price[item]}
    return pa.table(columns | of_item)


def shortlisting(bundle: Path, users: int) -> str:
    """One call for each user and way, in turn. These users' scores are not in the narrow rows."""
    predictor, seconds, held = Predictor(bundle), {True: [], False: []}, []
    for user in predictor.recommender.catalogue.users.ids[-users:].to_pylist():
        found = {}
        for exact, times in seconds.items():
            start = time.process_time()
            found[exact] = predictor.recommend(user, exact=exact)["item"]
            times.append(time.process_time() - start)
        held.append(np.isin(found[True], found[False]).mean())
    full, short = np.mean(seconds[True]) * 1e3, np.mean(seconds[False]) * 1e3
    return f"{full:.0f} | {short:.1f} | {full / short:.0f} | {np.mean(held):.1%}"


def main(
    methods: tuple[str, ...] = ("aefs", "none"),
    items: int = 100_000,
    rows: int = 1_000_000,
    users: int = 100,
) -> None:
    """`users` are timed, of the log's 2,000. Times are CPU times, on one thread."""
    keep_freed_memory()
    torch.set_num_threads(1)
    print(
        "| Method | Test AUC | Export, s | All items, ms | Shortlist, ms | Times as fast | Held |"
    )
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pq.write_table(shop_log(items, 2000, rows), log := folder / "log.parquet")
        data = {"path": str(log), "label": "click", "cache": str(folder / "cache")}
        for method in methods:
            config = Config().updated({"data": data, "model": {"method": method}})
            auc, start = train(config, folder / method)["test"]["auc"], time.process_time()
            export(folder / method, folder / "bundle", ExportOptions(catalogue=True))
            figures = f"{auc:.4f} | {time.process_time() - start:.0f}"
            print(
                f"| {method} | {figures} | {shortlisting(folder / 'bundle', users)} |", flush=True
            )


if __name__ == "__main__":
    tyro.cli(main)
