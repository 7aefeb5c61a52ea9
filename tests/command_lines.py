"""Takes a shell line as far as its real parsers go, and starts nothing."""

import functools
import inspect
import io
import os
import re
import runpy
import shlex
import socket
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest
import tyro

from tests.harness import ROOT


class _Parsed(Exception):
    pass


def refusals(folder, lines):
    """Why each of the wrong lines is wrong, when it is typed in `folder`."""
    os.chdir(folder)
    found = {}
    for line in lines:
        try:
            with patch.dict(os.environ):
                _check(shlex.split(line, comments=True))
        except (Exception, SystemExit) as error:
            found[line] = repr(error)
    return found


def _check(words):
    match words:
        case [first, *rest] if "=" in first:
            os.environ.update([first.split("=", 1)])
            _check(rest)
        case ["make", target]:
            assert re.search(f"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        case ["torchx", "run", *flags]:
            _check(_dry_run(flags))
        case ["python" | "python3", "-m", "aefs_rec.launcher", *flags]:
            from torch.distributed.run import parse_args

            job = parse_args(flags)
            _check(["python", *["-m"] * job.module, job.training_script, *job.training_script_args])
        case ["benchmarks/slow_link.sh", _, *flags]:
            _check(["python", "-m", "benchmarks.speed", *flags])
        case ["aefs", *flags]:
            _check(["python", "-m", "aefs_rec", *flags])
        case ["python", "-m", module, *flags]:
            _parse(runpy.run_module, module, flags)
        case ["python", script]:
            assert Path(script).is_file()
        case ["python", script, *flags]:
            _parse(runpy.run_path, script, flags)
        case _:
            raise ValueError("an unknown program")


def _dry_run(flags):
    """The command that TorchX would give a replica. It can open no socket and find no program."""
    from torchx.cli.argparse_util import torchxconfig
    from torchx.cli.main import main
    from torchx.runner.api import Runner

    assert Path(os.environ.get("TORCHXCONFIG", ".torchxconfig")).is_file()
    with (
        patch.dict(os.environ, PATH="", TORCHX_CONTEXT_NAME="test"),
        patch.object(socket.socket, "connect", side_effect=AssertionError),
        patch.object(torchxconfig, "_subcmd_configs", {}),
        patch.object(Runner, "dryrun", autospec=True, side_effect=Runner.dryrun) as dryrun,
        redirect_stdout(io.StringIO()),
    ):
        main(["run", "--dryrun", *flags])
    (role,) = dryrun.call_args.args[1].roles
    words = shlex.split(role.args[-1])
    return words[words.index("exec") + 1 :]


def _parse(run, program, flags):
    """Run a program up to the end of its call to `tyro.cli`."""
    cli = tyro.cli

    def parse_only(target, **options):
        if inspect.isfunction(target):  # tyro would call it
            target = functools.wraps(target)(lambda *_, **__: None)
        cli(target, **options)
        raise _Parsed

    with (
        patch.object(sys, "argv", [program, *flags]),
        patch.object(tyro, "cli", parse_only),
        pytest.raises(_Parsed),
    ):
        run(program, run_name="__main__")
