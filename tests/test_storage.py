import os
import signal
from pathlib import Path

import pytest

from aefs_rec.errors import UserError
from aefs_rec.storage import local_path, replacing, write_whole


def make_folder(path, text):
    with replacing(path) as new:
        new.mkdir()
        (new / "file").write_text(text)


@pytest.mark.parametrize("last_call", ["write_text", "rename", "replace"])
def test_the_next_writer_clears_up_after_a_killed_one(tmp_path, last_call):
    make_folder(tmp_path / "model", "old")
    if not (child := os.fork()):
        setattr(Path, last_call, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        make_folder(tmp_path / "model", "new")
        os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    assert list(tmp_path.glob(".*"))
    write_whole(tmp_path / "other", b"")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "other"]
    assert (tmp_path / "model/file").read_text() == "old"


def test_a_running_writer_is_left_alone_and_a_failed_one_changes_nothing(tmp_path):
    with replacing(tmp_path / "first") as new:
        new.write_text("whole")
        with pytest.raises(KeyError), replacing(tmp_path / "second") as other:
            other.write_text("half")
            raise KeyError
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"first": "whole"}


def test_only_a_local_files_uri_is_a_path():
    for uri in ("file:///a%20b/c", "file://localhost/a b/c", Path("file:///a%20b/c")):
        assert local_path(uri) == Path("/a b/c")
    assert local_path("runs/12:30/a%20b") == Path("runs/12:30/a%20b")
    for uri in ("s3://a/b", Path("s3://a/b"), "file://host/a"):
        with pytest.raises(UserError, match="is a URI"):
            local_path(uri)
