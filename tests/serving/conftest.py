import pytest

from tests import shop
from tests.harness import on_ranks


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return shop.write(tmp_path_factory.mktemp("shop"))


@pytest.fixture(scope="session")
def exported(files):
    return on_ranks(2, shop.train_and_export, files)[0]


@pytest.fixture(scope="session")
def bundle(files, exported):
    return files / "float32"
