import json
from collections import Counter
from statistics import NormalDist

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aefs_rec.config.data import FieldConfig
from aefs_rec.errors import UserError
from aefs_rec.features.encoder import Encoder, Recipe, log_squared_tokens
from aefs_rec.features.fitting import fit_encoder, summarise


def fit(columns, *fields, step=1000):
    recipe = Recipe(fields, "label")
    batches = pa.table(columns).to_batches(step)
    clean = [recipe.clean(pa.table(batch), "predict") for batch in batches]
    everything = [np.ones(len(batch), bool) for batch in clean]
    return fit_encoder(recipe, map(summarise, [recipe] * len(clean), clean, everything, everything))


def spell(encoder, table, ids):
    tokens = [None, *encoder.vocabularies[table].tokens.to_pylist()]
    return [tokens[id] for id in ids]


TOKENS = st.sampled_from(["a", "b", "c", "007", "7", "a token of several words", "é"])
LISTS = st.lists(TOKENS, max_size=4)
ROWS = st.lists(st.tuples(st.none() | TOKENS, LISTS, LISTS), min_size=1, max_size=15)


def as_columns(rows):
    types = [pa.string(), pa.list_(pa.string()), pa.list_(pa.string())]
    return dict(zip("spq", map(pa.array, zip(*rows, strict=True), types), strict=True))


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(ROWS, ROWS, st.integers(1, 3), st.integers(1, 8))
def test_encoding_matches_plain_python(training, rows, min_count, step):
    fields = [
        FieldConfig(name, kind, table="t", min_count=min_count)
        for name, kind in (("p", "multi"), ("s", "sparse"), ("q", "multi"))
    ]
    encoder = fit(as_columns(training), *fields, step=step)
    counts = Counter(token for s, p, q in training for token in [s or "", *p, *q])
    known = {token for token, count in counts.items() if count >= min_count}
    assert encoder.schema.tables == {"t": len(known) + 1}

    block = encoder.encode(pa.table(as_columns(rows)))
    singles = [s or "" for s, _, _ in rows]
    assert spell(encoder, "t", block.ids[:, 0]) == [s if s in known else None for s in singles]
    kept = [[[token for token in bag if token in known] for bag in row[1:]] for row in rows]
    assert block.list_lengths.tolist() == [[len(bag) for bag in row] for row in kept]
    assert spell(encoder, "t", block.list_ids) == [t for p, q in kept for t in p + q]
    assert spell(encoder, "t", block.slice(1, 3).list_ids) == [
        t for p, q in kept[1:3] for t in p + q
    ]


@pytest.mark.parametrize(("combiner", "scale"), [("sum", 1), ("mean", 0.25), (None, 0.5)])
def test_combiners_count_duplicates_but_not_padding_or_unknown_values(combiner, scale):
    encoder = fit({"g": ["a|b|pad"]}, FieldConfig("g", "multi", combiner=combiner, padding="pad"))
    block = encoder.encode(pa.table({"g": ["a|pad|a|new|b|b", "pad"]}))
    assert block.list_lengths.tolist() == [[4], [0]]
    assert block.list_scales.tolist() == [[scale], [1]]


def test_normal_makes_each_slot_a_field_of_one_table():
    columns = {"g1": ["a", "-"], "g2": ["b", "a"]}
    field = FieldConfig("g", "multi", columns=("g1", "g2"), combiner="normal", padding="-")
    encoder = fit(columns, field)
    assert (encoder.schema.names, encoder.schema.tables) == (["g1", "g2"], {"g": 3})
    assert spell(encoder, "g", encoder.encode(pa.table(columns)).ids.ravel()) == [
        "a",
        "b",
        None,
        "a",
    ]

    encoder = fit({"g": ["a|b", "c"]}, FieldConfig("g", "multi", combiner="normal"))
    ids = encoder.encode(pa.table({"g": ["c|a|b", "b"]})).ids
    assert encoder.schema.names == ["g_1", "g_2"]
    assert spell(encoder, "g", ids.ravel()) == ["c", "a", "b", None]


def dense(transform, training, numbers, **settings):
    field = FieldConfig("x", "dense", transform=transform, min_count=None, **settings)
    encoder = fit({"x": pa.array(training, pa.float64())}, field)
    return encoder.encode(pa.table({"x": pa.array(numbers, pa.float64())}))


@pytest.mark.parametrize(
    ("transform", "training", "numbers", "expected"),
    [
        ("none", [1], [-2.5, 1e300], [-2.5, 1e6]),
        ("log", [1], [np.e - 1, 1 - np.e], [1, -1]),
        ("standard", [1, 5], [3, 7, 1000], [0, 2, 10]),
        (None, [1, 10, 100, 1e9], [10, 1e12], [NormalDist().inv_cdf(p) for p in (3 / 8, 7 / 8)]),
    ],
)
def test_dense_values(transform, training, numbers, expected):
    block = dense(transform, training, numbers)
    assert block.values[:, 0] == pytest.approx(expected)
    assert (block.ids == 1).all()


def test_a_missing_number_has_its_own_row_only_if_training_met_one():
    for training, factor in (([1, None], 1), ([1, 2], 0)):
        block = dense(None, training, [None])
        assert (block.ids.item(), block.values.item()) == (0, factor)


def test_buckets():
    numbers = np.array([0, 1, 2, 3, 4, 10, 100, np.nan])
    assert log_squared_tokens(numbers).to_pylist() == ["-2", "-1", "0", "1", "1", "5", "21", ""]
    ids = dense("quantiles", range(8), [None, -9, 1, 2, 5, 6, 99], buckets=4).ids
    assert ids[:, 0].tolist() == [0, 1, 1, 2, 3, 4, 4]
    mostly_zero = dense("quantiles", [0] * 9 + [5], [0, 5], buckets=4).ids
    assert mostly_zero[:, 0].tolist() == [1, 2]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "transform", ["rank", "standard", "log", "none", "quantiles", "log_squared"]
)
@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(st.lists(st.none() | st.floats(), min_size=1, max_size=8))
def test_any_number_gives_a_finite_result(transform, training):
    block = dense(transform, training, [*training, None, -np.inf, np.inf, 1.7e308, 0])
    assert (np.abs(block.values) <= 1e6).all()


def test_a_saved_encoder_encodes_the_same(tmp_path):
    columns = {"s": ["a", "b"], "h": [1, 2], "x": [0.5, 2.0], "g": ["c|d", "e"]}
    fields = FieldConfig("h", hash_rows=50), FieldConfig("x", "dense"), FieldConfig("g", "multi")
    encoder = fit(columns, FieldConfig("s"), *fields)
    encoder.save(tmp_path)
    loaded = Encoder.load(tmp_path)
    assert loaded.schema == encoder.schema
    table = pa.table(columns)
    np.testing.assert_equal(vars(loaded.encode(table)), vars(encoder.encode(table)))
    assert loaded.encode(table.slice(0, 0)).ids.shape == (0, 3)

    (tmp_path / "encoder.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(UserError, match="format 99"):
        Encoder.load(tmp_path)
