"""Dropping fields from prepared data, and counting vocabularies as the AEFS paper does."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from aefs_rec.config.data import DataConfig, FieldConfig
from aefs_rec.data.prepare import prepare
from aefs_rec.data.prepared import FieldSubset
from aefs_rec.features.encoder import Encoder
from tests.reference import slots

FIELDS = (
    FieldConfig("item"),
    FieldConfig("price", "dense"),
    FieldConfig("age", "dense"),
    FieldConfig("top", "multi", combiner="normal", max_length=3),
    FieldConfig("history", "multi", table="item"),
    FieldConfig("tags", "multi"),
)


def by_name(schema, block):
    """Each slot's ids within its own table, and its factor."""
    return {
        (sample, schema.names[field]): ([row - schema.first_rows[field] for row in rows], factor)
        for sample, field, rows, factor in slots(schema, block)
    }


@pytest.mark.parametrize(
    ("names", "columns"),
    [
        (["top_1", "top_3", "age", "history"], ["top", "age", "history"]),
        (["tags"], ["tags"]),
        (["item", "price"], ["item", "price"]),
    ],
)
def test_a_subset_reads_and_encodes_its_fields_as_the_whole_does(tmp_path, names, columns):
    random = np.random.default_rng(0)
    table = pa.table(
        {"click": random.integers(2, size=240), "item": random.integers(9, size=240)}
        | {name: random.normal(size=240) for name in ("price", "age")}
        | {
            name: [random.integers(9, size=length) for length in random.integers(5, size=240)]
            for name in ("top", "history", "tags")
        }
    )
    for at, split in enumerate(("train", "valid", "test")):
        pq.write_table(table[80 * at : 80 * at + 80], tmp_path / f"{split}.parquet")
    whole = prepare(DataConfig(str(tmp_path / "*.parquet"), label="click", fields=FIELDS))
    subset = FieldSubset(whole, names)
    subset.encoder.save(tmp_path / "encoder")
    encoder = Encoder.load(tmp_path / "encoder")
    everything = by_name(whole.schema, next(whole.batches("test", 80)))
    expected = {key: slot for key, slot in everything.items() if key[1] in names}
    assert by_name(subset.schema, next(subset.batches("test", 80))) == expected
    assert by_name(encoder.schema, encoder.encode(table[160:].select(columns))) == expected
    assert subset.schema.total_rows < whole.schema.total_rows
    assert subset.fingerprint != whole.fingerprint


@pytest.mark.parametrize("given", [False, True])
def test_the_papers_counting_includes_the_held_out_rows(tmp_path, given):
    file, rows = str(tmp_path / "log.parquet"), np.arange(400)
    pq.write_table(pa.table({"click": rows % 2, "ad": rows // 4}), file)
    valid = str(tmp_path / "valid.parquet")
    pq.write_table(pa.table({"click": rows % 3 == 0, "ad": rows // 4}), valid)
    splits = {"valid_path": valid, "min_count": 8} if given else {"min_count": 4}
    sizes = [
        prepare(
            DataConfig(file, label="click", count_held_out=held_out, **splits)
        ).schema.total_rows
        for held_out in (False, True)
    ]
    assert sizes[0] < sizes[1] == 100 + 1
