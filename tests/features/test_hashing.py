import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from aefs_rec.features.vocabulary import Hashed, hash_tokens

GOLDEN = 0x9E3779B97F4A7C15


def mix(word):
    word %= 2**64
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


def reference(token):
    data = token.encode()
    words = [int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data) or 1, 8)]
    return mix(len(data) * GOLDEN + sum(mix(w + (i + 1) * GOLDEN) for i, w in enumerate(words)))


def test_the_reference_mixes_as_splitmix64_does():
    assert mix(GOLDEN) == 0xE220A8397B1DCDAF  # The generator's first output from seed 0.


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.text(max_size=30)), st.integers(0, 2))
def test_hashes_and_hashed_rows_match_plain_python(tokens, skip):
    array = pa.array(tokens, pa.string())[skip:]
    expected = [reference(token) for token in tokens[skip:]]
    assert hash_tokens(array).tolist() == expected
    assert Hashed(100).ids(array).tolist() == [1 + key % 99 for key in expected]
