"""The recipes under TorchX's dry run, which here can open no socket and find no program."""

import shlex
import socket
from dataclasses import asdict

import pytest
import yaml
from torchx.cli.main import main as torchx
from torchx.components import dist
from torchx.specs.builders import materialize_appdef
from torchx.specs.finder import get_component

from tests.harness import ROOT


@pytest.fixture
def dry_run(monkeypatch, capsys, tmp_path):
    def refuse(*arguments):
        pytest.fail(f"the dry run tried to connect: {arguments}")

    def request(recipe, *flags):
        monkeypatch.setattr(socket.socket, "connect", refuse)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setenv("TORCHXCONFIG", str(ROOT / "launch" / f"{recipe}.torchxconfig"))
        monkeypatch.setenv("TORCHX_CONTEXT_NAME", "test")
        monkeypatch.setattr("torchx.cli.argparse_util.torchxconfig._subcmd_configs", {})
        monkeypatch.setattr("torchx.schedulers.local_scheduler.signal.signal", lambda *_: None)
        torchx(["run", "--dryrun", "dist.ddp", *flags, "aefs_rec/train.py", "--model.dim", "8"])
        return capsys.readouterr().out.partition("=== SCHEDULER REQUEST ===")[2]

    return request


def test_one_host(dry_run):
    request = dry_run("host")
    assert "aefs_rec.launcher" in request
    assert "local_cwd://" in request
    assert "'PET_MAX_RESTARTS': '3'" in request


def test_slurm(dry_run):
    script = dry_run("slurm", "-j", "3x4")
    replicas = [line for line in script.splitlines() if line.startswith("#SBATCH --job-name")]
    assert len(replicas) == 3
    for line in replicas:
        assert {"--gpus-per-task=4", "--cpus-per-task=16", "--mem=65536"} < set(line.split())
        assert {"--ntasks=1", "--signal=TERM@300"} < set(line.split())
    assert script.count("exec python3 -m aefs_rec.launcher --rdzv") == 3
    assert "max_restarts" not in script.lower()  # or each of Slurm's retries would have its own
    assert script.index("if [ $exitcode -eq 2 ]; then exit 2") < script.index("scontrol requeue")
    assert script.count("aefs_rec/train.py --model.dim 8") == 3
    assert "TORCHX_MAX_RETRIES=3" in script


@pytest.mark.filterwarnings("ignore:\\s*Role train configured with restarts")
def test_kubernetes(dry_run):
    pytest.importorskip("kubernetes")
    tasks = yaml.safe_load(dry_run("kubernetes"))["spec"]["tasks"]
    assert len(tasks) == 2
    for task in tasks:
        pod = task["template"]["spec"]
        (container,) = pod["containers"]
        limits = {"cpu": "32000m", "memory": "131072M", "nvidia.com/gpu": "8"}
        assert container["resources"]["limits"] == limits
        assert shlex.split(container["command"][-1])[-3:] == [
            "aefs_rec/train.py",
            "--model.dim",
            "8",
        ]
        assert container["volumeMounts"][-1]["mountPath"] == "/app/runs"
        assert pod["volumes"][-1]["persistentVolumeClaim"] == {"claimName": "aefs-rec"}
        assert pod["securityContext"]["fsGroup"] == 1000
        assert pod["terminationGracePeriodSeconds"] == 300
        assert {"name": "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "value": "300"} in container["env"]
        assert task["policies"][0] == {"exitCode": 2, "action": "TerminateJob"}
        assert {"event": "PodEvicted", "action": "RestartJob"} in task["policies"]


def test_too_few_gpus_are_refused_before_the_job_queues(dry_run, capsys):
    with pytest.raises(SystemExit) as exit:
        dry_run("slurm", "-j", "2x8", "--gpu", "4")
    assert exit.value.code == 2
    assert "needs 8 GPUs" in capsys.readouterr().err


def job(line, component=None):
    return asdict(materialize_appdef(component or get_component("dist.ddp").fn, line.split()))


@pytest.mark.parametrize(
    "line",
    [
        "--script other.py",
        "-j 2x4 -m other.main -- --rate 1",
        "-j 2x4 --gpu 2 --cpu 0 --memMB 5 --rdzv_port 0 --max_retries 2 --script train.py",
        "-m benchmarks.speed",
        "--script examples/dlrm.py",
    ],
)
def test_other_projects_jobs_are_launched_as_torchx_does(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert job(line) == job(line, dist.ddp)


def test_another_script_in_this_checkout_is_launched_as_torchx_does(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert job("--script other.py") == job("--script other.py", dist.ddp)


@pytest.mark.parametrize(
    "line",
    [
        "-j 2x4 aefs_rec/train.py",
        "-j 2x4 --script ./aefs_rec/train.py",
        "-m aefs_rec compare",
        "examples/dlrm.py",
        "--script examples/dlrm.py",
        "-m benchmarks.speed",
        "calls_train.py",
        "--gpu -1 --script calls_train.py",
    ],
)
def test_our_jobs_get_our_launcher(line, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert "-m aefs_rec.launcher" in job(line)["roles"][0]["args"][-1]
