import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from aefs_rec.embedding.host_lookup import HostBatcher
from aefs_rec.embedding.inverse_index import InverseIndex
from aefs_rec.embedding.vectors import FEW_SAMPLES
from aefs_rec.features.schema import Schema
from tests.reference import (
    LONG,
    LONGEST,
    MIXED,
    SPARSE,
    full_lookup,
    random_block,
    selected_rows,
    slots,
)

LISTS_ONLY = Schema(LONG.fields[-3:])
LONG_ONLY = Schema(LONG.fields[-3:-2])
OPERATIONS = {
    "linear": (
        lambda v, w: v.linear(w, w[0, 0]),
        lambda e, w: torch.einsum("bfd,fdh->bh", e, w) + w[0, 0],
    ),
    "pairs": (
        lambda v, w: v.pair_products(0.3, v.dense()[:, 0, 0]),
        lambda e, w: 0.3 * (e @ e.mT).triu(1).sum((1, 2)) + e[:, 0, 0],
    ),
    "dense": (lambda v, w: v.dense(), lambda e, w: e),
}


def bag_sizes(lookup):
    ones = torch.ones(sum(lookup.field_bags), dtype=torch.int32)
    return ones if lookup.bag_sizes is None else lookup.bag_sizes


@pytest.mark.parametrize("operation", OPERATIONS)
@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    schema=st.sampled_from([LONG, SPARSE, LISTS_ONLY, LONG_ONLY]),
    owners=st.sampled_from([None, 2]),
    rows=st.sampled_from([0, 1, 7, FEW_SAMPLES + 5]),
    share=st.sampled_from([None, 0.0, 0.1, 0.5, 1.0]),
    seed=st.integers(0, 1000),
)
def test_selective_lookup_equals_a_full_lookup_with_a_mask(
    operation, schema, owners, rows, share, seed
):
    torch.manual_seed(seed)
    block = random_block(schema, rows, seed, LONGEST)
    table = torch.randn(schema.total_rows, 6, requires_grad=True)
    weight = torch.randn(len(schema), 6, 3, requires_grad=True)
    gates = torch.rand(rows, len(schema), requires_grad=True)
    mask = torch.rand(rows, len(schema)) < (1 if share is None else share)

    lookup = HostBatcher(schema, owners).lookup(block)
    if share is not None:
        lookup = lookup.keep(mask)
    ids = torch.from_numpy(lookup.ids)
    bags = torch.segment_reduce(table[ids], "sum", lengths=bag_sizes(lookup), unsafe=True)
    fast, plain = OPERATIONS[operation]
    actual = fast(lookup.embed(bags).scaled(gates), weight)
    expected = plain(full_lookup(schema, block, table) * (gates * mask)[:, :, None], weight)

    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    direction = torch.randn_like(expected)
    gradients = [
        torch.autograd.grad(output, [table, weight, gates], direction, materialize_grads=True)
        for output in (actual, expected)
    ]
    assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert set(ids.tolist()) == selected_rows(schema, block, mask)
    chosen = [
        (field, rows) for sample, field, rows, _ in slots(schema, block) if mask[sample, field]
    ]
    assert len(ids) == sum(lookup.field_rows)
    if owners is None:
        assert len(ids) == len({(field, row) for field, rows in chosen for row in rows})
    assert lookup.id_count == sum(len(rows) for _, rows in chosen)


def test_many_samples_may_have_no_row_at_all_as_a_bundles_new_ids_do():
    block = random_block(SPARSE, FEW_SAMPLES + 5, 0)
    lookup = HostBatcher(SPARSE).lookup(block).keep(torch.zeros(len(block), len(SPARSE)).bool())
    vectors, bias = lookup.embed(torch.from_numpy(np.zeros((0, 8), np.float32))), torch.randn(4)
    assert_close(vectors.linear(torch.randn(len(SPARSE), 8, 4), bias), bias.expand(len(block), 4))


def test_each_id_takes_the_greatest_value_of_its_slots():
    block = random_block(MIXED, 30, 0)
    batch = HostBatcher(MIXED)(block)
    values = torch.randn(30, len(MIXED))
    best = {}
    for sample, field, rows, _ in slots(MIXED, block):
        for row in rows:
            best[field, row] = max(best.get((field, row), -9), values[sample, field].item())
    assert batch.lookup.bag_costs(values)[0].tolist() == [best[key] for key in sorted(best)]


def test_a_digest_belongs_to_its_row():
    block = random_block(MIXED, 30, 0)
    whole, part = (HostBatcher(MIXED)(rows).digests for rows in (block, block.slice(10, 20)))
    assert whole[10:20].tolist() == part.tolist()
    assert len(set(whole.tolist())) == 30


def test_only_lists_that_could_outnumber_their_owners_sums_are_left_to_them():
    block = random_block(LONG, 100, 0, LONGEST)
    few, many = (HostBatcher(LONG, owners)(block).lookup for owners in (2, 16))
    assert few.field_bags[-3:] == [100, 40, 9]
    assert few.field_rows[-3:] == [block.list_lengths[:, 0].sum(), 40, 9]
    assert many.bag_sizes is None


def test_lists_of_few_ids_are_multiplied_before_they_are_summed():
    block, schema = random_block(LISTS_ONLY, 100, 0, 2), LISTS_ONLY
    table = torch.randn(schema.total_rows, 64, requires_grad=True)
    weight = torch.randn(len(schema), 64, 3, requires_grad=True)
    batch = HostBatcher(schema)(block)
    vectors = batch.lookup.embed(table[batch.lookup.ids])
    actual = vectors.linear(weight, torch.zeros(3))
    assert "rows" not in vars(vectors)
    expected = torch.einsum("bfd,fdh->bh", full_lookup(schema, block, table), weight)
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(y.sin().sum(), [table, weight]) for y in (actual, expected)]
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_ids_too_large_to_pack_into_32_bits_stay_distinct():
    keys = np.array([[2**31 - 1, 0], [5, 2**31 - 1], [2**31 - 1, 0]], np.int32)
    slots, distinct, counts = InverseIndex.of_columns(keys)
    assert (distinct.tolist(), counts) == ([5, 2**31 - 1, 0, 2**31 - 1], [2, 2])
    assert slots.row.tolist() == [1, 2, 0, 3, 1, 2]
