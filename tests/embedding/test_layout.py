import numpy as np

from aefs_rec.embedding.layout import InitialRows


def test_rows_are_uniform_independent_and_a_function_of_the_id():
    ids = np.arange(20_000)
    rows, others = (InitialRows(key, 6, 0.1)(ids) for key in (0, 1))
    assert rows.dtype == np.float32
    assert np.abs(rows).max() < 0.1
    assert np.allclose(np.quantile(rows, [0.1, 0.5, 0.75]), [-0.08, 0, 0.05], atol=1e-3)
    columns = np.hstack([rows[:-1], rows[1:], others[:-1]])
    assert np.abs(np.corrcoef(columns.T) - np.eye(18)).max() < 0.03
    assert np.array_equal(InitialRows(0, 6, 0.1)(np.array([77, 5])), rows[[77, 5]])
