"""The Slurm recipe on a real Slurm of two nodes, in a network namespace that has only loopback.

This needs root and Slurm's programs: Debian's slurmctld, slurmd, slurm-client and munge.
"""

import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.harness import ROOT, launch, launched, made, system, until
from tests.runs import metrics, saved_steps, train_flags

pytestmark = pytest.mark.faults

# Each node claims a GPU, so that the recipe is submitted as it is. The ranks then use the CPU.
CONFIG = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SchedulerParameters=bf_interval=1,sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=60
MpiDefault=none
MailProg=/bin/true
GresTypes=gpu
NodeName=DEFAULT CPUs=4 RealMemory=20000 Gres=gpu:1
NodeName=127.0.0.1 Port=7001
NodeName=127.0.0.2 Port=7002
PartitionName=gpu Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=off
"""


class Slurm:
    def __init__(self, folder, namespace):
        self.folder = folder
        self.inside = ("ip", "netns", "exec", namespace, "env", f"--chdir={folder}")
        self.inside += (f"SLURM_CONF={folder}/slurm.conf", f"PYTHONPATH={ROOT}")

    def run(self, *command):
        return launch(*self.inside, *command, timeout=60)

    def submit(self, shape, *flags):
        recipe = f"TORCHXCONFIG={ROOT}/launch/slurm.torchxconfig"
        script = ROOT / "aefs_rec/train.py"
        done = self.run(recipe, "torchx", "run", "dist.ddp", "-j", shape, script, *flags)
        # TorchX then asks for the job's state, which fails on a Slurm without accounting.
        assert done.stdout.startswith("slurm://"), done.stderr
        return done.stdout.split("/")[-1].strip()

    def state(self, job):
        """Of its first replica."""
        words = self.run("scontrol", "show", "job", job).stdout.split("\n\n")[0].split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def until_over(self, job):
        def is_over():
            if (state := self.state(job))["JobState"] == "PENDING":
                # A requeued job would otherwise wait for up to two minutes.
                self.run("scontrol", "update", f"JobId={job}", "StartTime=now")
            return state["JobState"] in ("COMPLETED", "FAILED")

        until(is_over, 240, pause=1)
        return self.state(job)

    def log(self, job):
        return "".join(file.read_text() for file in sorted(self.folder.glob(f"slurm-{job}*")))


@pytest.fixture(scope="module")
def slurm():
    if not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        pytest.skip("needs Slurm and munge")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, for sockets
        name = f"aefs-{os.getpid()}-slurm"
        stack.enter_context(made(f"ip netns add {name}", f"ip netns delete {name}"))
        system(f"ip -n {name} link set lo up")
        system(f"ip -n {name} address add 127.0.0.2/8 dev lo")  # or Slurm resolves no name
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\n")
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(64))
        slurm = Slurm(folder, name)

        def start(log, *command):
            stack.enter_context(launched(*slurm.inside, *command, log=folder / f"{log}.log"))

        files = (
            ("socket", "socket"),
            ("key-file", "key"),
            ("pid-file", "pid"),
            ("seed-file", "seed"),
        )
        start("munge", "munged", "-Ff", *(f"--{flag}={folder}/munge.{end}" for flag, end in files))
        until((folder / "munge.socket").exists, 20)
        start("controller", "slurmctld", "-D")
        for node in ("127.0.0.1", "127.0.0.2"):
            start(node, "slurmd", "-D", "-N", node)
        try:
            until(lambda: slurm.run("sinfo", "-hpgpu", "-o%D %T").stdout == "2 idle\n", 20, 1)
        finally:
            print(*(file.read_text() for file in folder.glob("*.log")))
        yield slurm


def test_a_job_trains_is_preempted_is_requeued_and_resumes(slurm, log, tmp_path):
    run, only_a_stop_saves = tmp_path / "run", ("--train.checkpoint-every", 10**9)
    job = slurm.submit("2x1", *train_flags(log, run, "--train.epochs", 16, *only_a_stop_saves))
    until(lambda: saved_steps(run, "models"))
    urgent = slurm.run("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true")
    assert urgent.returncode == 0, urgent.stderr
    (stopped_at,) = saved_steps(run)
    state = slurm.until_over(job)
    assert (state["JobState"], state["Restarts"]) == ("COMPLETED", "1"), slurm.log(job)
    assert f"Stopped and saved at step {stopped_at}." in slurm.log(job)
    assert f"from step {stopped_at}." in slurm.log(job)
    assert (metrics(run)["world_size"], metrics(run)["steps"]) == (2, 400)


def test_a_mistake_is_not_requeued(slurm):
    job = slurm.submit("2x1", "--data.path", "nowhere.csv", "--data.label", "click")
    state = slurm.until_over(job)
    assert (state["JobState"], state["Restarts"], state["ExitCode"]) == ("FAILED", "0", "2:0")
    assert "nowhere.csv: no such file" in slurm.log(job)
