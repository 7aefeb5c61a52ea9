import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aefs_rec.config.data import DataConfig, FieldConfig
from aefs_rec.data import sorting
from aefs_rec.data.prepare import prepare
from aefs_rec.data.prepared import permute
from aefs_rec.data.source import encode_files

FIELDS = FieldConfig("n", "dense", transform="none"), FieldConfig("bag", "multi")
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=25)


def numbered(rows):
    """Each row holds its number, and a list whose length and values follow from it."""
    n = list(range(rows))
    bags = [[i % 5] * (i % 3) for i in n]
    return pa.table({"n": n, "label": [i % 2 for i in n], "bag": bags, "w": [i + 1 for i in n]})


def prepare_numbered(folder, **settings):
    path, cache = str(folder / "*.parquet"), str(folder / "cache")
    return prepare(
        DataConfig(path, label="label", weight="w", fields=FIELDS, cache=cache, **settings)
    )


def numbers(block, encoder):
    """The block's row numbers, after checking that each row's parts belong together."""
    n = block.values[:, 0].astype(int)
    assert (block.labels == n % 2).all() and (block.weights == n + 1).all()
    tokens = encoder.vocabularies["bag"].tokens.to_numpy(zero_copy_only=False).astype(int)
    assert block.list_lengths[:, 0].tolist() == (n % 3).tolist()
    assert tokens[block.list_ids - 1].tolist() == np.repeat(n % 5, n % 3).tolist()
    return n.tolist()


def global_batches(data, split, batch_size, world_size=1, **options):
    passes = [
        data.batches(split, batch_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    batches = []
    for shares in zip(*passes, strict=True):
        assert max(map(len, shares)) - min(map(len, shares)) <= 1
        batches.append([n for share in shares for n in numbers(share, data.encoder)])
    return batches


@SEEDED
@given(st.integers(1, 3000), st.integers(-(2**70), 2**70))
def test_permute_is_a_bijection(size, seed):
    assert sorted(permute(np.arange(size), size, seed)) == list(range(size))


@SEEDED
@given(
    rows=st.integers(200, 400),
    cuts=st.lists(st.integers(0, 200), max_size=3),
    row_group=st.integers(7, 500),
    task_bytes=st.integers(1000, 50_000),
    batch_size=st.integers(3, 450),
    ranks=st.integers(1, 6),
    seed=st.none() | st.integers(0, 9),
)
def test_every_row_exactly_once(
    tmp_path_factory, rows, cuts, row_group, task_bytes, batch_size, ranks, seed
):
    table, one, many = (
        numbered(rows),
        tmp_path_factory.mktemp("one"),
        tmp_path_factory.mktemp("many"),
    )
    pq.write_table(table, one / "all.parquet")
    edges = [0, *sorted(cuts), rows]
    for part in range(len(edges) - 1):
        pq.write_table(table[edges[part] : edges[part + 1]], many / f"{part}.parquet", row_group)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sorting, "TASK_BYTES", task_bytes)
        patch.setattr(sorting, "FAN_IN", 3)
        data = prepare_numbered(many)
    assert data.fingerprint == prepare_numbered(one).fingerprint
    assert data.rows == {"train": rows - rows // 10 * 2, "valid": rows // 10, "test": rows // 10}

    seen = []
    for split in data.rows:
        batches = global_batches(data, split, batch_size, ranks, shuffle_seed=seed)
        assert all(len(batch) == batch_size for batch in batches[:-1])
        seen += [n for batch in batches for n in batch]
    assert sorted(seen) == list(range(rows))
    blocks = encode_files(str(many / "*.parquet"), data.encoder, labelled=True)
    assert [n for block in blocks for n in numbers(block, data.encoder)] == list(range(rows))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Large enough for pages of several rows, and a short last page."""
    folder = tmp_path_factory.mktemp("large")
    pq.write_table(numbered(30_001), folder / "rows.parquet")
    pq.write_table(numbered(60_002)[30_001:], folder / "later.pq")
    return prepare_numbered(folder, test_path=str(folder / "later.pq"), valid_share=0.2)


@SEEDED
@given(st.integers(500, 30_000), st.integers(2, 7), st.integers(0, 99), st.integers(0, 3))
def test_batches_depend_on_neither_ranks_nor_resuming(large, batch_size, ranks, seed, done):
    alone = global_batches(large, "train", batch_size, shuffle_seed=seed)
    rows = [n for batch in alone for n in batch]
    assert len(rows) == len(set(rows)) == large.rows["train"]
    resumed = {"shuffle_seed": seed, "start_row": done * batch_size}
    assert global_batches(large, "train", batch_size, ranks, **resumed) == alone[done:]


def test_sorted_input_is_mixed_and_each_epoch_has_other_batches(large):
    first, second = (global_batches(large, "train", 1000, shuffle_seed=seed) for seed in (0, 1))
    for batch in first[:-1]:
        assert np.histogram(batch, 5, (0, 30_001))[0].min() > 150  # 200 expected, give or take 13.
        assert max(len(set(batch) & set(other)) for other in second) < 150


def test_a_given_split_keeps_its_order(large):
    assert global_batches(large, "test", 40_000) == [list(range(30_001, 60_002))]


def test_the_positive_rate_is_weighted(large):
    n = np.array(global_batches(large, "train", 40_000)[0])
    assert large.positive_rate == pytest.approx(np.average(n % 2, weights=n + 1))
