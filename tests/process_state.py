"""What a library could change in its caller's process. As a script, it records a caller's."""

import ctypes
import logging
import os
import pickle
import random
import signal
import sys
import threading
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch


class _MallocInfo(ctypes.Structure):
    _fields_ = [("before", ctypes.c_int * 3), ("mapped", ctypes.c_int), ("after", ctypes.c_int * 6)]


def maps_large_blocks():
    """True of glibc's allocator until it is tuned."""
    libc = ctypes.CDLL(None)
    libc.mallinfo.restype, libc.malloc.restype = _MallocInfo, ctypes.c_void_p
    before = libc.mallinfo().mapped
    block = ctypes.c_void_p(libc.malloc(250 * 2**20))
    mapped = libc.mallinfo().mapped > before
    libc.free(block)
    return mapped


def gloo_threads():
    count = 0
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread has ended
            count += "gloo" in name.read_text()
    return count


def process_state():
    loggers = ["", "aefs_rec", "torchrec.distributed.planner", "torch.fx._symbolic_trace"]
    if gpu := torch.cuda.is_available():
        torch.cuda.init()
    return {
        "threads": (torch.get_num_threads(), gloo_threads(), threading.active_count()),
        "affinity": os.sched_getaffinity(0),
        "allocator": maps_large_blocks(),
        "environment": dict(os.environ),
        "seeds": (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            torch.get_rng_state().tolist(),
            [state.tolist() for state in torch.cuda.get_rng_state_all()] if gpu else None,
        ),
        "device": torch.cuda.current_device() if gpu else None,
        "precision": (
            torch.backends.cuda.matmul.fp32_precision,
            torch.backends.mkldnn.matmul.fp32_precision,
        ),
        "handlers": [repr(sys.excepthook), *map(repr, map(signal.getsignal, signal.Signals))],
        # SymPy, which torch imports late, adds a filter for a warning class of its own.
        "warnings": [repr(one) for one in warnings.filters if "sympy" not in repr(one)],
        "loggers": [
            (one.level, one.propagate, repr(one.handlers))
            for one in map(logging.getLogger, loggers)
        ],
        "group": torch.distributed.is_initialized(),
    }


def record(data, folder):
    states = {"start": process_state()}
    from aefs_rec import Predictor, load_config, train

    states["import"] = process_state()
    settings = {"data": {"path": data, "label": "click"}, "train": {"max_steps": 4}}
    train(load_config().updated(settings | {"model": {"dropout": 0.1}}), folder / "run")
    states["train"] = process_state()
    Predictor(Path(__file__).with_name("serving") / "version-1").recommend(1)
    states["Predictor"] = process_state()
    (folder / "states").write_bytes(pickle.dumps(states))


if __name__ == "__main__":
    record(sys.argv[1], Path(sys.argv[2]))
