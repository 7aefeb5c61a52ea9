"""Sequences, from their columns to a block; and what is refused."""

import pyarrow as pa
import pytest

from aefs_rec.config.data import DataConfig, FieldConfig
from aefs_rec.errors import UserError
from aefs_rec.features.encoder import Encoder, Recipe
from aefs_rec.features.vocabulary import Vocabulary
from aefs_rec.health import UnknownCounter

ITEM = FieldConfig("item")
SEEN = FieldConfig("seen", "sequence", target="item", max_length=3, padding=0)
HOW = FieldConfig("how", "sequence", parallel_to="seen")


@pytest.fixture
def encoder():
    fields = DataConfig().with_table_settings([ITEM, SEEN, HOW])
    tables = {"item": Vocabulary(pa.array(["1"])), "how": Vocabulary(pa.array(["x"]))}
    return Encoder(Recipe(tuple(fields), "y"), tables, {}, {"seen": 3, "how": 3})


@pytest.mark.parametrize(
    ("seen", "how"),
    [
        ([[1, 1, 9, 0, 1], None, [9], []], [["x", "x", "x", "x", None], [], [None], None]),
        (["1|1|9|0|1", "", "9", None], ["x|x|x|x|", "", "", "[]"]),
    ],
)
def test_the_newest_items_stay_in_order_and_in_step_with_their_parallel_list(encoder, seen, how):
    block = encoder.encode(pa.table({"item": [1] * 4, "seen": seen, "how": how}))
    assert block.list_lengths.tolist() == [[3, 3], [0, 0], [1, 1], [0, 0]]
    assert block.list_ids.tolist() == [1, 0, 1, 1, 1, 0, 0, 0]
    assert UnknownCounter(encoder, [block]).rates()["seen"] == 0.75


@pytest.mark.parametrize("how", [["x"], None, ["x", "x", "x"]])
def test_parallel_lists_of_unequal_length_are_refused(encoder, how):
    with pytest.raises(UserError, match=r"row 2: column 'how' holds \d values, .* which holds 2"):
        encoder.encode(pa.table({"item": [1, 1], "seen": [[1], [1, 1]], "how": [["x"], how]}))


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ((ITEM, FieldConfig("seen", "sequence")), "'seen': a sequence needs a target"),
        ((SEEN,), "'seen': its target is 'item', but that is none of the model's sparse fields"),
        ((FieldConfig("item", "dense"), SEEN), "none of the model's sparse fields"),
        ((ITEM, HOW), "'how': its parallel_to is 'seen'"),
        ((ITEM, FieldConfig("a", "sequence", target="item", table="b")), "has its target's table"),
        ((ITEM, FieldConfig("a", "multi", target="item")), 'target needs kind = "sequence"'),
    ],
)
def test_a_sequence_without_its_target_or_its_leader_is_refused(fields, problem):
    with pytest.raises(UserError, match=problem):
        DataConfig(fields=fields).check()
        DataConfig().with_table_settings([*fields])
