import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session")
def real_data():
    if "AEFS_DATA" not in os.environ:
        pytest.skip("AEFS_DATA names no folder of real click logs")
    return Path(os.environ["AEFS_DATA"])
