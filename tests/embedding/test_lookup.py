import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from aefs_rec.embedding.batch import Batcher
from aefs_rec.embedding.vectors import FEW_SAMPLES
from aefs_rec.features.schema import Schema
from tests.reference import MIXED, SPARSE, full_lookup, random_block, selected_rows, slots

LISTS_ONLY = Schema(MIXED.fields[-2:])
OPERATIONS = {
    "linear": (lambda v, w: v.linear(w), lambda e, w: torch.einsum("bfd,fdh->bh", e, w)),
    "sum": (lambda v, w: v.sum(), lambda e, w: e.sum(1)),
    "square_sum": (lambda v, w: v.square_sum(), lambda e, w: (e * e).sum((1, 2))),
    "dense": (lambda v, w: v.dense(), lambda e, w: e),
}


@pytest.mark.parametrize("operation", OPERATIONS)
@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    schema=st.sampled_from([MIXED, SPARSE, LISTS_ONLY]),
    rows=st.sampled_from([0, 1, 7, FEW_SAMPLES + 5]),
    share=st.sampled_from([None, 0.0, 0.1, 0.5, 1.0]),
    seed=st.integers(0, 1000),
)
def test_selective_lookup_equals_a_full_lookup_with_a_mask(operation, schema, rows, share, seed):
    torch.manual_seed(seed)
    block = random_block(schema, rows, seed)
    table = torch.randn(schema.total_rows, 6, requires_grad=True)
    weight = torch.randn(len(schema), 6, 3, requires_grad=True)
    gates = torch.rand(rows, len(schema), requires_grad=True)
    mask = torch.rand(rows, len(schema)) < (1 if share is None else share)

    batch, ids = Batcher(schema)(block)
    lookup, ids = batch.lookup, torch.from_numpy(ids)
    if share is not None:
        lookup, needed = lookup.keep(mask)
        ids = ids[needed]
    fast, plain = OPERATIONS[operation]
    actual = fast(lookup.embed(table[ids]).scaled(gates), weight)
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
    assert len(ids) == len({(field, row) for field, rows in chosen for row in rows})
    assert lookup.id_count == sum(len(rows) for _, rows in chosen)


def test_each_id_takes_the_greatest_value_of_its_slots():
    block = random_block(MIXED, 30, 0)
    batch, _ = Batcher(MIXED)(block)
    values = torch.randn(30, len(MIXED))
    best = {}
    for sample, field, rows, _ in slots(MIXED, block):
        for row in rows:
            best[field, row] = max(best.get((field, row), -9), values[sample, field].item())
    assert batch.lookup.id_maximum(values).tolist() == [best[key] for key in sorted(best)]


def test_a_digest_belongs_to_its_row():
    block = random_block(MIXED, 30, 0)
    whole, part = (Batcher(MIXED)(rows)[0].digests for rows in (block, block.slice(10, 20)))
    assert whole[10:20].tolist() == part.tolist()
    assert len(set(whole.tolist())) == 30
