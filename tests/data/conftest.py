import pytest

from aefs_rec.config.data import DataConfig
from aefs_rec.data.prepare import prepare


@pytest.fixture
def prepared(tmp_path):
    """Prepares a path, with the cache in the test's folder."""

    def run(path, **settings):
        defaults = {} if settings.get("format") else {"label": "label"}
        return prepare(DataConfig(str(path), cache=str(tmp_path / "cache"), **defaults | settings))

    return run


@pytest.fixture
def write(tmp_path):
    def run(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return run


@pytest.fixture
def log():
    """CSV text with a sparse, a dense and a text column."""
    rows = [
        f"{n % 2},{n % 7:03},{n % 11 / 4},{('São Paulo', 'Oslo', '')[n % 3]}" for n in range(200)
    ]
    return "\n".join(["label,user_id,price,city", *rows, ""])
