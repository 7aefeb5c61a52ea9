"""Runs the parity tests on this host's GPUs, then times stock TorchRec against us.

    make gpu-check
    python -m benchmarks.gpu_check --rehearse

It installs nothing and needs no network. It exits 1 unless every stage passed in time.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import TextIO
from xml.etree import ElementTree

import psutil
import tyro

from aefs_rec.compatibility import check_installation
from aefs_rec.errors import UserError
from benchmarks.speed_report import is_accurate, ratios

ROOT = Path(__file__).parents[1]
PARITY_TESTS = (
    "tests/distributed",
    "tests/embedding/test_kernels.py",
    "tests/backbones",
    "tests/module",
)
RUN_TESTS = (
    "tests/training/test_gpu_runs.py",
    "tests/launch/test_library.py",
    "tests/training/test_stages.py",
)
ROWS = 2**20
"""At 8,192 a step, an epoch is as many steps as the CPUs' benchmark takes."""
PREPARE = "import sys; from benchmarks.workloads import WORKLOADS as all; all[sys.argv[1]].data({})"


@dataclass
class Flags:
    out: Path = Path(os.environ.get("OUT") or "runs/gpu-check")
    """Gets log.txt, summary.json and a folder for each timing, as they come. $OUT, if set."""
    seconds: int = 465
    """The deadline for everything."""
    stages: tuple[str, ...] = ()
    """Only these: parity, device, host, runs."""
    rehearse: bool = False
    """Run on the CPU at small sizes, to check this environment. Its timings mean nothing."""


@dataclass(frozen=True)
class Stage:
    """Tests, or else a timing with these [train] settings."""

    name: str
    reserve: float
    """The share of the time that earlier stages must leave for it."""
    tests: tuple[str, ...] = ()
    train: dict | None = None


# The most valuable first.
STAGES = (
    Stage("parity", 0.0, tests=PARITY_TESTS),
    Stage("device", 0.22, train={"table_memory": "device"}),
    Stage("host", 0.18, train={"table_memory": "host"}),
    Stage("runs", 0.15, tests=RUN_TESTS),
)


def run(command: list[str], environment: dict[str, str], seconds: float, log: TextIO) -> str:
    """Run `command`, copying its output to `log`. Returns passed, failed or out of time."""
    process = psutil.Popen(
        command,
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )

    def copy_output() -> None:
        for line in process.stdout:
            say(line.rstrip("\n"), log)

    copier = threading.Thread(target=copy_output, daemon=True)
    copier.start()
    try:
        return "failed" if process.wait(max(seconds, 0)) else "passed"
    except psutil.TimeoutExpired:
        return "out of time"
    finally:
        with suppress(psutil.NoSuchProcess):  # ranks have process groups of their own
            for one in [process, *process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    one.kill()
        copier.join(1)


def say(text: str, log: TextIO) -> None:
    for stream in (log, sys.stdout):
        print(text, file=stream, flush=True)


def run_tests(stage: Stage, environment: dict[str, str], seconds: float, log: TextIO) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [sys.executable, "-m", "pytest", "-v", "--tb=short", f"--junitxml={report}"]
        if find_spec("xdist"):  # most of a test's time goes on starting its ranks
            workers = min(10, 2 * len(os.sched_getaffinity(0)) // 3)
            command += ["-n", str(workers), "--dist", "worksteal"]
        status = run([*command, *stage.tests], environment, seconds, log)
        if not report.exists():
            return {"status": status}
        counts = ElementTree.parse(report).getroot()[0].attrib
    failed, skipped = int(counts["failures"]) + int(counts["errors"]), int(counts["skipped"])
    passed = int(counts["tests"]) - failed - skipped
    if status == "passed" and not passed:
        status = "all skipped"
    return {"status": status, "passed": passed, "failed": failed, "skipped": skipped}


def run_timing(
    stage: Stage, environment: dict[str, str], seconds: float, log: TextIO, flags: Flags, ranks: int
) -> dict:
    folder = flags.out.resolve() / stage.name
    results = folder / f"ranks-{ranks}.json"
    results.unlink(missing_ok=True)
    train = stage.train | {"device": environment["AEFS_TEST_DEVICE"], "cuda_graph": True}
    sizes = f"--batch-size 8192 --rows {ROWS} --rounds 3 --steps 64"
    if flags.rehearse:
        train |= {"lookup": "device"}
        sizes = "--batch-size 256 --rounds 2 --steps 2 --rows 4096 --dim 8"
    command = [
        sys.executable,
        "-m",
        "benchmarks.speed",
        "--contenders",
        "stock",
        "aefs",
    ]
    command += ["none"] * (train["table_memory"] == "device")
    command += ["--ranks", str(ranks), "--train", json.dumps(train), "--out", str(folder)]
    summary = {"status": run(command + sizes.split(), environment, seconds, log)}
    with suppress(FileNotFoundError, json.JSONDecodeError):  # it may have been stopped
        for case in json.loads(results.read_text()):
            speed_up = median(ratios(case["results"], "aefs", "stock"))
            note = "" if is_accurate(case["results"], "aefs") else ", AUC too low"
            summary[case["workload"].split()[0]] = f"{speed_up:.2f} x stock{note}"
    return summary


def describe_host(rehearse: bool) -> dict:
    import torch

    check_installation()
    if not rehearse and not torch.cuda.is_available():
        raise UserError("torch sees no GPU. --rehearse runs this check on the CPU.")
    gpus = range(0 if rehearse else torch.cuda.device_count())
    return {
        "gpus": [torch.cuda.get_device_name(gpu) for gpu in gpus],
        "cores": len(os.sched_getaffinity(0)),
        "python": sys.version.split()[0],
        "torch": torch.__version__,
    }


def check(flags: Flags) -> bool:
    deadline = time.monotonic() + flags.seconds
    known = {stage.name: stage for stage in STAGES}
    if unknown := set(flags.stages) - known.keys():
        raise UserError(f"There is no stage {min(unknown)!r}. Choose from {', '.join(known)}.")
    stages = [known[name] for name in flags.stages or known]
    host = describe_host(flags.rehearse)
    results = {stage.name: {"status": "not run"} for stage in stages}
    environment = os.environ | {
        "AEFS_TEST_DEVICE": "cpu" if flags.rehearse else "cuda",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "PYTHONDONTWRITEBYTECODE": "",  # where an image sets it, each rank would compile torch
    }

    def save() -> str:
        text = json.dumps({"machine": host, "stages": results}, indent=1)
        (flags.out / "summary.json").write_text(text)
        return text

    flags.out.mkdir(parents=True, exist_ok=True)
    with (flags.out / "log.txt").open("w") as log, ExitStack() as stack:
        if not flags.rehearse and any(stage.train for stage in stages):
            for name in ("paper", "multi-hot"):  # their logs take a minute, while the tests run
                command = [sys.executable, "-c", PREPARE.format(ROWS), name]
                process = stack.enter_context(subprocess.Popen(command, cwd=ROOT, env=environment))
                stack.callback(process.kill)
        for number, stage in enumerate(stages, 1):
            save()
            start = time.monotonic()
            reserved = flags.seconds * sum(later.reserve for later in stages[number:])
            seconds = deadline - start - reserved
            say(f"\n=== {stage.name}, in at most {seconds:.0f} s ===", log)
            if stage.tests:
                result = run_tests(stage, environment, seconds, log)
            else:
                result = run_timing(stage, environment, seconds, log, flags, len(host["gpus"]) or 1)
            results[stage.name] = result | {"seconds": round(time.monotonic() - start)}
        say(save(), log)
    return all(result["status"] == "passed" for result in results.values())


def main() -> None:
    flags = tyro.cli(Flags, description=__doc__)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # ends its ranks too
    try:
        sys.exit(0 if check(flags) else 1)
    except UserError as error:
        sys.exit(f"gpu-check: {error}")


if __name__ == "__main__":
    main()
