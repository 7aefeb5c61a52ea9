import tomllib

import msgspec
import numpy as np
import pandas as pd
import pytest

from aefs_rec.config.data import DataConfig, FieldConfig
from aefs_rec.data.draft import draft_config
from aefs_rec.data.prepare import prepare

ODD_NAME = 'a "b"\n[c] = \\d'


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_a_draft_finds_the_fields_and_prepares(tmp_path, extension):
    rng, rows = np.random.default_rng(0), 400
    stars = np.tile([1, 2, 4, 5], rows // 4)
    slots = rng.choice([["a", "-"], ["b", "a"], ["b", "-"]], rows)
    frame = pd.DataFrame(
        {
            "stars": stars,
            "row": np.arange(rows),
            "user_id": rng.permutation([*range(40), *[99] * 360]),
            "price": rng.lognormal(size=rows),
            "tags": rng.choice(["x|y", "y", "z"], rows),
            "seen": [[n % 3, 7] for n in range(rows)],
            "genre1": slots[:, 0],
            "genre2": slots[:, 1],
            ODD_NAME: rng.choice(["Lee, A", "Ray, B"], rows),
            "version\nx = 1": "v1",
            "verdict": np.where(stars > 3, "good", "bad"),
            "seconds": stars + rng.random(rows),
        }
    )
    path = tmp_path / f"log.{extension}"
    getattr(frame, f"to_{extension}")(path, index=False)
    text = draft_config(DataConfig(str(path), label="stars", cache=str(tmp_path / "cache")))

    config = msgspec.convert(tomllib.loads(text)["data"], DataConfig)
    assert (config.label_threshold, config.user) == (2, "user_id")
    assert config.fields == (
        FieldConfig("user_id", side="user"),
        FieldConfig("price", "dense"),
        FieldConfig("tags", "multi", separator="|"),
        FieldConfig("seen", "multi"),
        FieldConfig("genre", "multi", columns=("genre1", "genre2"), padding="-"),
        FieldConfig(ODD_NAME),
    )
    for remark in (
        "400 rows, 50.0% positive",
        "41 distinct values; about 10.0% unknown",
        "'row' differs in nearly every row",
        "'version\\nx = 1' is constant",
        "'verdict' gives the label away",
        "'seconds' gives the label away",
    ):
        assert remark in text
    assert len(prepare(config).schema) == 6
