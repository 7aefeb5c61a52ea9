from tests.runs import log  # noqa: F401
