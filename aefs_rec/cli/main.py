"""The `aefs` command, which tunes its process and then imports only the subcommand's module."""

import atexit
import gc
import logging
import os
import signal
import sys
import time
from importlib import import_module, metadata

from aefs_rec.distributed.process import (
    keep_freed_memory,
    quiet_dependencies,
    terminate_with_parent,
)
from aefs_rec.errors import MISTAKE, JobFailure, UserError, exit_now

COMMANDS = {
    "init": ("training", "Draft a config from a data file"),
    "prepare": ("training", "Only prepare the data, on this host or on a Dask cluster"),
    "train": ("training", "Train a model, or resume its run"),
    "tune": ("tune", "Search for better settings, on the validation rows"),
    "compare": ("compare", "Train several methods, and say whether selection pays"),
    "evaluate": ("scoring", "Measure a model on labelled rows"),
    "predict": ("scoring", "Score rows"),
    "recommend": ("scoring", "List the best items for a user"),
    "profile": ("profile", "Estimate memory and traffic before training, or report them after"),
    "export": ("scoring", "Write a run's model as a small bundle for serving"),
}
USAGE = "\n".join(
    [
        "usage: aefs COMMAND [--help] ...\n",
        *(f"  {name:10} {summary}" for name, (_, summary) in COMMANDS.items()),
    ]
)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def main(arguments: list[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(metadata.version("aefs-rec") if command == "--version" else USAGE)
        return
    # FBGEMM 1.6 and 1.7 do not know their own versions. `check_installation` does.
    logging.root.addFilter(lambda record: "_fbgemm_torch_compat_table" not in str(record.msg))
    logger = logging.getLogger("aefs_rec")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO if is_first_rank() else logging.ERROR)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        terminate_with_parent()
    # Read when torch loads. Its idle threads would spin on the cores that read the input.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    keep_freed_memory()
    atexit.register(gc.freeze)  # or Python spends most of a second collecting torch's objects
    try:
        if command not in COMMANDS:
            raise UserError(f"There is no command {command!r}.\n{USAGE}")
        module = import_module(f"aefs_rec.cli.{COMMANDS[command][0]}")
        with quiet_dependencies():
            getattr(module, f"{command}_command")(rest)
        sys.stdout.flush()
    except UserError as error:
        if not is_first_rank():
            time.sleep(10)  # if rank 0 has the same error, it reports it and the job ends
        print(f"aefs: {error}", file=sys.stderr)
        sys.exit(MISTAKE)
    except JobFailure as failure:
        exit_now(str(failure), 1)
    except BrokenPipeError:  # as after `| head`
        exit_now(None, 128 + signal.SIGPIPE)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
