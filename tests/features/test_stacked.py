"""The route for requests, against the encoder that training uses."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from aefs_rec.config.data import FieldConfig
from aefs_rec.errors import UserError
from aefs_rec.features.block import FEATURES, concatenate
from aefs_rec.features.encoder import Recipe
from aefs_rec.features.fitting import fit_encoder, summarise
from aefs_rec.features.stacked import StackedEncoder

TOKENS = [
    None,
    7,
    7.0,
    "7",
    " 7.0",
    "007",
    -3,
    True,
    "TRUE",
    1,
    1.0,
    0.5,
    1e-7,
    np.nan,
    "é",
    "é",
    "",
]
NUMBERS = [None, 0, 3, -2.5, 1e9, np.inf, np.nan, True, "12", " 1e3", "NA", "", np.float32(4)]
CHOICES = {
    "a": TOKENS,
    "b": [*TOKENS, "a token of more than sixteen bytes", np.int64(7)],
    "count": NUMBERS,
    "amount": NUMBERS,
    "tags": [None, "", "x|y", "[y, z]", "z"],
}
RECIPE = Recipe(
    (
        FieldConfig("tags", "multi"),
        FieldConfig("amount", "dense"),
        FieldConfig("a"),
        FieldConfig("slots", "multi", columns=("tags",), combiner="normal", max_length=2),
        FieldConfig("band", "dense", columns=("amount",), transform="quantiles"),
        FieldConfig("count", "dense", transform="log_squared"),
        FieldConfig("b", hash_rows=1000),
    ),
    "label",
)


def fit():
    text = {"a": ["7", "007", "true", "1", "0.5", "é", "1e-7"], "tags": ["x|y|z"] * 7}
    table = pa.table(text | {name: np.arange(7) ** 2 for name in ("b", "count", "amount")})
    everything = np.ones(7, bool)
    summary = summarise(RECIPE, RECIPE.clean(table, "predict"), everything, everything)
    return fit_encoder(RECIPE, [summary])


ENCODER = fit()
STACKED = StackedEncoder(ENCODER)
ROW = st.fixed_dictionaries({name: st.sampled_from(values) for name, values in CHOICES.items()})


def assert_same(block, expected):
    for name in FEATURES:
        np.testing.assert_array_equal(getattr(block, name), getattr(expected, name), strict=True)


@settings(max_examples=40, deadline=None)
@given(st.lists(ROW, min_size=1, max_size=4), st.sampled_from([1, 10, 300]))
def test_dicts_of_mixed_types_encode_as_each_row_does_alone(rows, copies):
    alone = [ENCODER.encode(pa.Table.from_pylist([row])) for row in rows]
    assert_same(STACKED(rows * copies), concatenate(alone * copies))


@pytest.mark.parametrize("rows", [1, 30, 700])
def test_tables_encode_alike_whatever_their_types_and_chunks(rows):
    numbers = np.random.default_rng(0).integers(-2, 9, rows)
    text = pa.array(numbers, mask=numbers == 3).cast(pa.string())
    for one in (text, text.dictionary_encode(), text.cast(pa.float32()), text.cast(pa.int8())):
        table = pa.table({"a": one, "b": one[::-1], "count": one, "amount": text, "tags": text})
        table = pa.concat_tables([table[:0], table[rows // 2 :], table[: rows // 2]])
        assert_same(STACKED(table), ENCODER.encode(table))


@pytest.mark.parametrize(
    ("kind", "values"), [(np.array, ["x", "z"]), (np.array, [2**60 + 1]), (torch.tensor, [1, 2])]
)
def test_lists_may_be_arrays_or_tensors_of_which_some_are_empty(kind, values):
    row, lists = dict.fromkeys(CHOICES), [[], values, None]
    arrays = [row | {"tags": None if one is None else kind(one)} for one in lists]
    assert_same(STACKED(arrays), STACKED([row | {"tags": one} for one in lists]))


def test_mistakes_name_the_column_and_the_row():
    good = {"a": 2**70, "b": 1, "count": 1, "amount": 1, "tags": "x"}
    mistakes = {
        "row 2: column 'amount' holds 'much'": [good, good | {"amount": "much"}],
        r"row 2: column 'b' holds '1e\+30', which was rounded": [good, good | {"b": 1e30}],
        "column 'b' holds list": [good | {"b": [1]}],
        "no column 'b'": [{name: value for name, value in good.items() if name != "b"}],
        "A row has no": [good, {}],
        "must be a dict": [[1, 2]],
        "Give a table": good,
    }
    for message, rows in mistakes.items():
        with pytest.raises(UserError, match=message):
            STACKED(rows)
