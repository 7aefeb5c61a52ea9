"""Recall and NDCG of the top items, over the whole catalogue, beside those of the most popular."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from aefs_rec.features.vocabulary import Keys
from aefs_rec.serving.recommend import Ranking, Recommender

TOP, MOST_USERS = 10, 1000


class RankingQuality(Struct, frozen=True):
    """Means over users. An item outside the catalogue counts as missed."""

    k: int
    users: int
    recall: float
    ndcg: float
    popular_recall: float
    popular_ndcg: float
    """Of the items that the most users have had."""

    def __str__(self) -> str:
        return (
            f"recall at {self.k} {self.recall:.4f}, NDCG {self.ndcg:.4f}, for {self.users:,} "
            f"users; the most popular items reach {self.popular_recall:.4f} and "
            f"{self.popular_ndcg:.4f}"
        )


def measure_ranking(
    recommender: Recommender, users: Keys, items: Keys, k: int = TOP, most: int = MOST_USERS
) -> RankingQuality | None:
    """For pairs that are positive. Users need training rows, and an item that is new to them."""
    catalogue = recommender.catalogue
    users_at = catalogue.users.find(users)
    order = users_at.argsort(kind="stable")
    known, starts = np.unique(users_at[order], return_index=True)
    wanted: dict[int, Keys] = {}
    # The catalogue's users lie in the order of their hashes, so the first are a random sample.
    for user, rows in zip(known.tolist(), np.split(order, starts[1:]), strict=False):
        own = np.setdiff1d(items[rows], catalogue.items.keys[catalogue.seen_by(user)])
        if user >= 0 and len(own):
            wanted[user] = own
        if len(wanted) == most:
            break
    if not wanted:
        return None
    popular = np.argsort(-np.bincount(catalogue.seen), kind="stable")
    gains = 1 / np.log2(np.arange(min(k, max(len(items), len(catalogue.items)))) + 2)

    def quality(best: NDArray[np.int64], relevant: Keys) -> tuple[float, float]:
        hits = np.isin(catalogue.items.keys[best], relevant)
        return hits.sum() / len(relevant), gains[: len(hits)] @ hits / gains[: len(relevant)].sum()

    figures = []
    ranked = Ranking(recommender, k, {}).ranked(
        recommender.users(catalogue.users.ids.take([*wanted]))
    )
    for (user, relevant), (best, _) in zip(wanted.items(), ranked, strict=True):
        first = popular[: k + len(seen := catalogue.seen_by(user))]
        figures.append(
            quality(best, relevant) + quality(first[~np.isin(first, seen)][:k], relevant)
        )
    return RankingQuality(k, len(wanted), *np.mean(figures, 0).tolist())
